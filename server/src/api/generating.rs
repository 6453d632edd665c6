//! The fields that chats and completions share.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};

use particle_engine::{Penalties, Sampler, Sampling, StopStrings};
use serde_json::Value;

use super::context::Context;
use super::fields::Fields;
use crate::failure::{Failure, Outcome, require};
use crate::work::{Generation, Markup, Order};

pub const MOST_ALTERNATIVES: usize = 20;
const MOST_CHOICES: usize = 128;
const MOST_STOPS: usize = 64;
const LONGEST_STOP: usize = 1024;
const MOST_BIASES: usize = 1024;
/// Over all choices of a request.
pub const MOST_PROMPT_TOKENS: usize = 1 << 20;

/// A request that has been read and checked.
pub struct Request {
    /// One for each choice, with those of one prompt together.
    pub orders: Vec<Order>,
    pub choices_per_prompt: usize,
    pub is_chat: bool,
    pub stream: bool,
    pub stream_usage: bool,
}

pub struct Generating {
    pub choices: usize,
    pub max_new: Option<usize>,
    pub logprobs: Option<usize>,
    pub echo: bool,
    sampling: Sampling,
    biases: Vec<(u32, f32)>,
    stops: StopStrings,
    ignore_eos: bool,
    stream: bool,
    stream_usage: bool,
}

pub fn random() -> u64 {
    RandomState::new().hash_one(0)
}

impl Generating {
    pub fn read(fields: &mut Fields, context: &Context) -> Outcome<Generating> {
        fields.ignore(&["model", "user", "metadata", "store", "service_tier", "safety_identifier", "cache_prompt"]);
        fields.ignore(&["prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"]);
        let stream_options: Value = fields.take("stream_options")?.unwrap_or_default();
        Ok(Generating {
            choices: fields.within("n", 1..=MOST_CHOICES)?.unwrap_or(1),
            max_new: fields.take("max_tokens")?,
            logprobs: None,
            echo: false,
            sampling: sampling(fields, context)?,
            biases: biases(fields, context.served.vocabulary)?,
            stops: StopStrings::new(&stops(fields)?),
            ignore_eos: fields.take("ignore_eos")?.unwrap_or(false),
            stream: fields.take("stream")?.unwrap_or(false),
            stream_usage: stream_options["include_usage"] == true,
        })
    }

    /// `name` is the field that the prompts came from. A reply has at most `usual_limit` tokens unless the request says.
    pub fn request(
        self,
        name: &str,
        prompts: &[Vec<u32>],
        usual_limit: usize,
        context: &Context,
        markup: impl Fn() -> Option<Markup>,
    ) -> Outcome<Request> {
        let total = self.choices * prompts.iter().map(Vec::len).sum::<usize>();
        require(
            total <= MOST_PROMPT_TOKENS,
            name,
            format!("{total} tokens over all choices are beyond the limit of {MOST_PROMPT_TOKENS}"),
        )?;
        let mut orders = Vec::new();
        for prompt in prompts {
            let max_new = self.allowance(name, prompt.len(), usual_limit, context)?;
            for choice in 0..self.choices as u64 {
                let sampling = Sampling { seed: self.sampling.seed.wrapping_add(choice), ..self.sampling };
                let mut sampler = Sampler::new(sampling).map_err(Failure::internal)?;
                sampler.set_biases(self.biases.clone());
                sampler.begin(prompt);
                let generation = Generation::new(sampler, self.stops.clone(), self.ignore_eos, markup());
                orders.push(Order {
                    prompt: prompt.clone(),
                    max_new,
                    logprobs: self.logprobs,
                    echo: self.echo,
                    generation,
                });
            }
        }
        let Generating { choices, stream, stream_usage, .. } = self;
        Ok(Request { orders, choices_per_prompt: choices, is_chat: name == "messages", stream, stream_usage })
    }

    fn allowance(&self, name: &str, length: usize, usual_limit: usize, context: &Context) -> Outcome<usize> {
        require(length > 0, name, "it is empty")?;
        let limit = context.served.context;
        let least = self.max_new.unwrap_or(1);
        let cause = format!("a prompt of {length} tokens and {least} new exceed the maximum context length of {limit}");
        require(length.saturating_add(least) <= limit, name, cause)
            .map_err(|it| it.with_code("context_length_exceeded"))?;
        Ok(self.max_new.unwrap_or(context.defaults.max_new.unwrap_or(usual_limit).min(limit - length)))
    }
}

fn sampling(fields: &mut Fields, context: &Context) -> Outcome<Sampling> {
    let usual = context.defaults.sampling;
    // llama.cpp's name and vLLM's.
    let repetition = fields.within("repeat_penalty", 0.01..=100.0)?;
    let repetition = fields.within("repetition_penalty", 0.01..=100.0)?.or(repetition);
    let seed = fields.within("seed", i64::MIN.into()..=i128::from(u64::MAX))?.map(|seed| seed as u64);
    Ok(Sampling {
        temperature: fields.within("temperature", 0.0..=100.0)?.unwrap_or(usual.temperature),
        top_k: fields.within("top_k", -1..=i64::MAX)?.map_or(usual.top_k, |count| count.max(0) as usize),
        // The specification allows 0, which leaves the likeliest token.
        top_p: fields.within("top_p", 0.0..=1.0)?.unwrap_or(usual.top_p).max(f32::MIN_POSITIVE),
        min_p: fields.within("min_p", 0.0..=1.0)?.unwrap_or(usual.min_p),
        penalties: Penalties {
            repetition: repetition.unwrap_or(usual.penalties.repetition),
            presence: fields.within("presence_penalty", -2.0..=2.0)?.unwrap_or(usual.penalties.presence),
            frequency: fields.within("frequency_penalty", -2.0..=2.0)?.unwrap_or(usual.penalties.frequency),
        },
        seed: seed.or(context.defaults.seed).unwrap_or_else(random),
    })
}

fn biases(fields: &mut Fields, vocabulary: usize) -> Outcome<Vec<(u32, f32)>> {
    const NAME: &str = "logit_bias";
    let biases: BTreeMap<u32, f32> = fields.take(NAME)?.unwrap_or_default();
    require(biases.len() <= MOST_BIASES, NAME, format!("it may name at most {MOST_BIASES} tokens"))?;
    check_tokens(NAME, biases.keys(), vocabulary)?;
    require(biases.values().all(|bias| bias.abs() <= 100.0), NAME, "each bias must be from -100 to 100")?;
    Ok(biases.into_iter().collect())
}

fn stops(fields: &mut Fields) -> Outcome<Vec<String>> {
    let stops = match fields.take("stop")? {
        Some(Value::String(stop)) => vec![stop],
        Some(stops) => serde_json::from_value(stops).map_err(|cause| Failure::field("stop", cause))?,
        None => Vec::new(),
    };
    let fits = stops.len() <= MOST_STOPS && stops.iter().all(|stop| stop.len() <= LONGEST_STOP);
    require(fits, "stop", format!("there may be {MOST_STOPS} strings of up to {LONGEST_STOP} bytes")).map(|()| stops)
}

pub fn check_tokens<'a>(name: &str, tokens: impl IntoIterator<Item = &'a u32>, vocabulary: usize) -> Outcome<()> {
    match tokens.into_iter().find(|&&token| token as usize >= vocabulary) {
        Some(token) => Err(Failure::field(name, format!("token ID {token} is outside the vocabulary of {vocabulary}"))),
        None => Ok(()),
    }
}
