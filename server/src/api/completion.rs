//! A request to `/v1/completions`.

use serde::Deserialize;
use serde_json::{Value, json};

use super::context::Context;
use super::fields::Fields;
use super::generating::{Generating, MOST_ALTERNATIVES, Request, check_tokens};
use super::tokens::encode;
use crate::failure::{Failure, Outcome, require};

/// The specification's default for `max_tokens`.
const USUAL_LIMIT: usize = 16;
/// Prompts times `n`.
const MOST_CHOICES: usize = 4096;
/// Of echoed prompts, with their alternatives.
const MOST_LOGPROBS: usize = 1 << 19;

pub fn completion(mut fields: Fields, context: &Context) -> Outcome<Request> {
    let mut generating = Generating::read(&mut fields, context)?;
    generating.logprobs = fields.within("logprobs", 0..=MOST_ALTERNATIVES)?;
    generating.echo = fields.take("echo")?.unwrap_or(false);
    fields.only("best_of", json!(generating.choices))?;
    fields.only("suffix", json!(""))?;
    let add_special_tokens = fields.take("add_special_tokens")?.unwrap_or(true);
    let prompts = match fields.required("prompt")? {
        Value::Array(prompts) if prompts.first().is_some_and(|first| !first.is_number()) => prompts,
        prompt => vec![prompt],
    };
    fields.finish()?;

    let choices = prompts.len() * generating.choices;
    require(choices <= MOST_CHOICES, "prompt", format!("{choices} choices are beyond the limit of {MOST_CHOICES}"))?;
    let tokens = |prompt: Value| match prompt {
        Value::String(text) => encode(&text, add_special_tokens, &context.served),
        ids => Vec::deserialize(ids)
            .map_err(|cause| Failure::field("prompt", format!("it must be text or token IDs: {cause}"))),
    };
    let prompts = prompts.into_iter().map(tokens).collect::<Outcome<Vec<_>>>()?;
    check_tokens("prompt", prompts.iter().flatten(), context.served.vocabulary)?;
    let per_token = generating.logprobs.filter(|_| generating.echo).map_or(0, |top| 1 + top);
    let logprobs = per_token * generating.choices * prompts.iter().map(Vec::len).sum::<usize>();
    require(
        logprobs <= MOST_LOGPROBS,
        "echo",
        format!("{logprobs} log-probabilities are beyond the limit of {MOST_LOGPROBS}"),
    )?;
    generating.request("prompt", &prompts, USUAL_LIMIT, context, || None)
}
