//! Turns a prompt into streamed text.

mod candidates;
mod logprobs;
mod penalties;
mod sampling;
mod speculation;
mod stops;

use std::ops::ControlFlow;
use std::time::Instant;

pub use candidates::Candidates;
pub use logprobs::Logprobs;
pub use penalties::Penalties;
pub use sampling::{Sampler, Sampling};
use speculation::Speculator;
pub use stops::StopStrings;
pub(crate) use stops::before_partial;

use crate::text::tokenizer::TextStream;
use crate::{Error, Metrics, Result, Session, Tokenizer};

/// Why a reply ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Stop {
    /// The model ended its text or its turn.
    End,
    /// The text came to a stop string.
    String,
    /// The reply has as many tokens as it may.
    Limit,
    /// The context is full, before the default limit.
    Context,
    /// The session's cancel flag was set, or the reader of the text broke off.
    #[default]
    Cancelled,
}

/// Generated text, and what it took.
#[derive(Debug, Default, serde::Serialize)]
pub struct Reply {
    #[serde(skip)]
    pub text: String,
    /// With the token that ended the reply, if one did.
    pub tokens: Vec<u32>,
    pub stop: Stop,
    pub prompt_tokens: usize,
    /// How many of them the session already held.
    pub reused_tokens: usize,
    /// Tokens guessed by prompt lookup, and how many of them were right.
    pub guessed_tokens: usize,
    pub right_guesses: usize,
    /// From the text's arrival, so with its template and tokenizing in a chat.
    pub first_token_s: Option<f64>,
    pub prefill_s: f64,
    pub decode_s: f64,
    /// Over the tokens that were not reused.
    pub prefill_tps: Option<f64>,
    /// Over the tokens after the first, which the prompt's pass gives.
    pub decode_tps: Option<f64>,
    pub prefill: Metrics,
    pub decode: Metrics,
}

/// A session with what it takes to speak text.
pub struct Generator {
    pub session: Session,
    pub tokenizer: Tokenizer,
    pub sampler: Sampler,
    /// The most tokens in a reply. If it is stated, a prompt must leave room for all of them.
    pub max_new: Option<usize>,
    /// A reply ends before the first of these.
    pub stops: Vec<String>,
    /// Whether to try prompt lookup, which changes the speed and never the tokens.
    pub speculate: bool,
}

impl Generator {
    /// A reply with no stated limit ends after this many tokens, or with the context.
    pub const DEFAULT_MAX_NEW: usize = 1024;

    /// Greedy, with the default limit.
    pub fn new(session: Session, tokenizer: Tokenizer) -> Self {
        Self { session, tokenizer, sampler: Sampler::default(), max_new: None, stops: Vec::new(), speculate: true }
    }

    /// Continues `prompt`, and hands `on_text` whole characters as they come.
    pub fn complete(&mut self, prompt: &[u32], mut on_text: impl FnMut(&str) -> ControlFlow<()>) -> Result<Reply> {
        let limit = self.allowance(prompt)?;
        let mut reply = Reply { prompt_tokens: prompt.len(), ..Reply::default() };
        let mut stream = TextStream::default();
        let mut stops = StopStrings::new(&self.stops);
        let mut text = String::new();
        let mut emit = |piece: String| {
            text += &piece;
            if piece.is_empty() { ControlFlow::Continue(()) } else { on_text(&piece) }
        };
        self.sampler.begin(prompt);
        self.session.take_metrics();
        let start = Instant::now();
        // The last token is always fed, for its logits.
        reply.reused_tokens = self.keep_common(&prompt[..prompt.len() - 1]);
        let mut next =
            self.session.feed(&prompt[reply.reused_tokens..]).and_then(|row| Ok(vec![self.sampler.sample(row)?]));
        (reply.prefill_s, reply.prefill) = (start.elapsed().as_secs_f64(), self.session.take_metrics());
        reply.first_token_s = next.is_ok().then_some(reply.prefill_s);
        reply.prefill_tps = reply.first_token_s.map(|seconds| (prompt.len() - reply.reused_tokens) as f64 / seconds);

        let mut all = prompt.to_vec();
        let mut speculator = Speculator::default();
        let at_limit = if limit < self.max_new.unwrap_or(Self::DEFAULT_MAX_NEW) { Stop::Context } else { Stop::Limit };
        reply.stop = 'reply: loop {
            let tokens = match next {
                Err(Error::Cancelled) => break Stop::Cancelled,
                Err(Error::NotFinite) => return Err(self.session.explain_non_finite()),
                tokens => tokens?,
            };
            for token in tokens {
                all.push(token);
                if self.tokenizer.is_end(token) {
                    break 'reply Stop::End;
                }
                if emit(stops.push(&stream.push(self.tokenizer.bytes(token)))).is_break() {
                    break 'reply Stop::Cancelled;
                }
                if stops.is_hit() {
                    break 'reply Stop::String;
                }
            }
            let Some(spare) = (prompt.len() + limit - 1).checked_sub(all.len()) else { break at_limit };
            // Guesses would change the cache, and through a route policy the tokens.
            let guesses =
                if self.speculate && !self.session.settings().steers() { speculator.guess(&all) } else { &[] };
            let usable = guesses.iter().take(spare).take_while(|&&token| !self.tokenizer.is_end(token)).count();
            let step = Instant::now();
            next = self.step(all[all.len() - 1], &guesses[..usable]);
            if let Ok(tokens) = &next {
                speculator.record(usable, tokens.len() - 1, step.elapsed().as_secs_f64());
                reply.guessed_tokens += usable;
                reply.right_guesses += tokens.len() - 1;
            }
        };
        if reply.stop != Stop::Cancelled {
            let _ = emit(stops.push(&stream.finish()) + &stops.finish());
        }
        (reply.decode_s, reply.decode) = (start.elapsed().as_secs_f64() - reply.prefill_s, self.session.take_metrics());
        let tokens = all.split_off(prompt.len());
        let decode_tps = (tokens.len() > 1).then(|| (tokens.len() - 1) as f64 / reply.decode_s);
        Ok(Reply { text, tokens, decode_tps, ..reply })
    }

    /// Makes the session hold exactly `tokens`, computing only what follows the prefix that it has.
    pub fn prepare(&mut self, tokens: &[u32]) -> Result<()> {
        match &tokens[self.keep_common(tokens)..] {
            [] => Ok(()),
            rest => self.session.prepare(rest),
        }
    }

    /// How many tokens may follow `prompt`.
    pub(crate) fn allowance(&self, prompt: &[u32]) -> Result<usize> {
        let length = prompt.len();
        let context = self.session.plan().context;
        let least = self.max_new.unwrap_or(1);
        if length == 0 || least == 0 {
            return Err(Error::Invalid(if length == 0 { "the prompt is empty" } else { "max-new is zero" }.into()));
        }
        if length.saturating_add(least) > context {
            let advice = self.session.context_advice();
            return Err(Error::Invalid(format!(
                "a prompt of {length} tokens and {least} new do not fit the context of {context}; {advice}"
            )));
        }
        Ok(self.max_new.unwrap_or(Self::DEFAULT_MAX_NEW.min(context - length)))
    }

    fn keep_common(&mut self, tokens: &[u32]) -> usize {
        let common = common_prefix(self.session.tokens(), tokens);
        self.session.rewind(common);
        self.session.rewind(self.session.computed());
        self.session.computed()
    }

    /// Feeds `last` and the `guesses` after it, and draws tokens for as long as they confirm the guesses. Logits do
    /// not depend on the batch, and nothing is drawn after a wrong guess, so plain steps would draw the same.
    fn step(&mut self, last: u32, guesses: &[u32]) -> Result<Vec<u32>> {
        if guesses.is_empty() {
            let output = self.session.feed_for_draw(last, self.sampler.next_draw())?;
            let drawn = output.drawn.inspect(|_| self.sampler.skip_draw());
            return Ok(vec![drawn.map_or_else(|| self.sampler.sample(output.logits), Ok)?]);
        }
        let held = self.session.tokens().len();
        let mut drawn = Vec::new();
        let mut on_track = Ok(true);
        self.session.feed_all(&[&[last], guesses].concat(), |_, logits| {
            if let Ok(true) = on_track {
                on_track = self.sampler.sample(logits).map(|token| {
                    drawn.push(token);
                    guesses.get(drawn.len() - 1) == Some(&token)
                });
            }
        })?;
        // The token that led to an error stays, so that the error can be traced.
        self.session.rewind(held + drawn.len() + usize::from(on_track.is_err()));
        on_track.map(|_| drawn)
    }
}

/// How many tokens two texts begin with alike.
pub fn common_prefix(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}
