//! A request to `/v1/chat/completions`.

use particle_engine::parse::Parser;
use serde_json::{Map, Value, json};

use super::context::Context;
use super::fields::Fields;
use super::generating::{Generating, MOST_ALTERNATIVES, Request};
use super::messages;
use super::tools::Tools;
use crate::failure::{Failure, Outcome, require};
use crate::work::Markup;

const EFFORTS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];
/// Enough tokens to spell any marker that opens reasoning.
const ENDING: usize = 24;

pub fn chat(mut fields: Fields, context: &Context) -> Outcome<Request> {
    let served = &*context.served;
    let mut generating = Generating::read(&mut fields, context)?;
    generating.max_new = fields.take("max_completion_tokens")?.or(generating.max_new);
    require(generating.max_new != Some(0), "max_tokens", "it must be at least 1")?;
    let top = fields.within("top_logprobs", 0..=MOST_ALTERNATIVES)?.unwrap_or(0);
    generating.logprobs = fields.take("logprobs")?.unwrap_or(false).then_some(top);
    require(top == 0 || generating.logprobs.is_some(), "top_logprobs", "it needs `logprobs` to be true")?;
    fields.ignore(&["prediction"]);
    fields.only("modalities", json!(["text"]))?;
    fields.only("verbosity", json!("medium"))?;
    let tools = Tools::read(&mut fields, &served.dialect)?;
    let variables = variables(&mut fields, &tools, context.defaults.thinking)?;
    let mut messages: Vec<Value> = fields.required("messages")?;
    fields.finish()?;
    messages::prepare(&mut messages, served)?;

    let has_system = messages[0]["role"] == "system" || messages[0]["role"] == "developer";
    if let Some(system) = context.defaults.system.as_ref().filter(|_| !has_system) {
        messages.insert(0, json!({"role": "system", "content": system}));
    }
    let prompt =
        served.tokenizer.encode_chat(&messages, &variables, true).map_err(|cause| Failure::field("messages", cause))?;
    let ending = served.text(&prompt[prompt.len().saturating_sub(ENDING)..]);
    let form = tools.form(served.dialect.is_reasoning_after(&ending))?;
    let compile = |(form, field)| context.grammars.compile(served, &form).map_err(|cause| Failure::field(field, cause));
    let grammar = form.map(compile).transpose()?;
    let parser = Parser::new(&served.dialect, &ending, &tools.offered);
    let markup = || {
        let parser = parser.clone();
        Some(Markup { parser, grammar: grammar.as_ref().map(|it| it.deep_clone()), most_calls: tools.most_calls() })
    };
    generating.request("messages", &[prompt], usize::MAX, context, markup)
}

/// What the template sees beside the messages.
fn variables(fields: &mut Fields, tools: &Tools, usually_thinks: bool) -> Outcome<Map<String, Value>> {
    const NAME: &str = "chat_template_kwargs";
    let mut variables: Map<String, Value> = fields.take(NAME)?.unwrap_or_default();
    for name in ["messages", "tools", "add_generation_prompt"] {
        require(!variables.contains_key(name), NAME, format!("it may not set `{name}`"))?;
    }
    let effort: Option<String> = fields.take("reasoning_effort")?;
    let is_known = effort.as_deref().is_none_or(|effort| EFFORTS.contains(&effort));
    require(is_known, "reasoning_effort", format!("it must be one of {}", EFFORTS.join(", ")))?;
    let thinks = effort.as_deref().map_or(usually_thinks, |effort| effort != "none");
    // DeepSeek's and Granite's templates have the shorter name.
    let thinks = variables.get("enable_thinking").or(variables.get("thinking")).cloned().unwrap_or(thinks.into());
    for name in ["enable_thinking", "thinking"] {
        variables.entry(name).or_insert_with(|| thinks.clone());
    }
    variables.extend(effort.map(|effort| ("reasoning_effort".into(), effort.into())));
    if !tools.offered.is_empty() {
        variables.insert("tools".into(), tools.offered.clone().into());
    }
    Ok(variables)
}
