//! Gathers the events of a request's choices, and writes them as one reply or as a stream's chunks.

use std::sync::Arc;

use particle_engine::parse::Piece;
use serde::Serialize;
use serde_json::{Value, json};

use super::generating::{Request, random};
use super::logprobs::{Scores, Written};
use crate::failure::Outcome;
use crate::served::Served;
use crate::work::{Event, Finish, Usage};

/// What has come of a choice since it was last written.
#[derive(Default)]
struct Unsent {
    content: String,
    reasoning: String,
    /// Only the first may go on from a call that was written before, and it then has no name.
    calls: Vec<(Option<String>, String)>,
    scores: Scores,
    finish: Option<Finish>,
}

#[derive(Default)]
struct Choice {
    unsent: Unsent,
    has_begun: bool,
    /// Of what has been written.
    calls: usize,
    characters: usize,
}

pub struct Replier {
    served: Arc<Served>,
    id: u64,
    created: u64,
    is_chat: bool,
    has_logprobs: bool,
    stream: bool,
    stream_usage: bool,
    choices_per_prompt: usize,
    choices: Vec<Choice>,
    unfinished: usize,
    usage: Usage,
}

#[derive(Serialize)]
struct WrittenChoice<'a> {
    index: usize,
    #[serde(flatten)]
    text: Value,
    logprobs: Option<Written<'a>>,
    finish_reason: Option<Finish>,
}

#[derive(Serialize)]
struct Envelope<'a> {
    id: String,
    object: &'a str,
    created: u64,
    model: &'a str,
    choices: Vec<WrittenChoice<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Value>,
}

impl Replier {
    pub fn new(request: &Request, served: Arc<Served>) -> Replier {
        let &Request { is_chat, stream, stream_usage, choices_per_prompt, .. } = request;
        Replier {
            served,
            id: random(),
            created: std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
            is_chat,
            has_logprobs: request.orders.iter().any(|order| order.logprobs.is_some()),
            stream,
            stream_usage,
            choices_per_prompt,
            choices: request.orders.iter().map(|_| Choice::default()).collect(),
            unfinished: request.orders.len(),
            usage: Usage::default(),
        }
    }

    pub fn is_complete(&self) -> bool {
        self.unfinished == 0
    }

    pub fn add(&mut self, index: usize, event: Event) -> Outcome<()> {
        let unsent = &mut self.choices[index].unsent;
        let pieces = match event {
            Event::Failed(failure) => return Err(failure),
            Event::Prompt(tokens, scored) => {
                unsent.scores = Scores { unscored: tokens.first().copied().filter(|_| self.has_logprobs), scored };
                // With log-probabilities, the text is what their tokens spell, so that the offsets hold.
                let opening = self.served.tokenizer.framing().bos.filter(|_| self.served.tokenizer.framing().add_bos);
                let own = tokens.strip_prefix(opening.as_slice()).unwrap_or(&tokens);
                vec![Piece::Content(if self.has_logprobs {
                    self.served.text(&tokens)
                } else {
                    self.served.prompt_text(own)
                })]
            }
            Event::Token(pieces, score) => {
                unsent.scores.scored.extend(score);
                pieces
            }
            Event::End(pieces, finish, usage) => {
                unsent.finish = Some(finish);
                self.unfinished -= 1;
                self.usage.generated += usage.generated;
                if index.is_multiple_of(self.choices_per_prompt) {
                    self.usage.prompt += usage.prompt;
                    self.usage.cached += usage.cached;
                }
                pieces
            }
        };
        for piece in pieces {
            match (piece, unsent.calls.last_mut()) {
                (Piece::Content(text), _) => unsent.content += &text,
                (Piece::Reasoning(text), _) => unsent.reasoning += &text,
                (Piece::Call(name), _) => unsent.calls.push((Some(name), String::new())),
                (Piece::Arguments(text), Some((_, arguments))) => *arguments += &text,
                (Piece::Arguments(text), None) => unsent.calls.push((None, text)),
            }
        }
        Ok(())
    }

    /// The whole reply, once it is complete.
    pub fn whole(&self) -> Vec<u8> {
        self.write((0..self.choices.len()).map(|index| self.choice(index)).collect(), true)
    }

    /// What is new of a choice, if anything is.
    pub fn chunk(&mut self, index: usize) -> Option<Vec<u8>> {
        let Unsent { content, reasoning, calls, scores, finish } = &self.choices[index].unsent;
        let has_text = !content.is_empty() || !reasoning.is_empty() || !calls.is_empty();
        // The first chunk also tells the client that its prompt is done.
        if !has_text && scores.scored.is_empty() && finish.is_none() && self.choices[index].has_begun {
            return None;
        }
        let chunk = self.write(vec![self.choice(index)], false);
        let choice = &mut self.choices[index];
        let sent = std::mem::take(&mut choice.unsent);
        choice.has_begun = true;
        choice.calls += sent.calls.iter().filter(|(name, _)| name.is_some()).count();
        choice.characters += sent.scores.characters(&self.served);
        Some(chunk)
    }

    /// The chunk that follows all choices, if it was asked for.
    pub fn usage_chunk(&self) -> Option<Vec<u8>> {
        self.stream_usage.then(|| self.write(Vec::new(), true))
    }

    fn choice(&self, index: usize) -> WrittenChoice<'_> {
        let Choice { unsent, characters, .. } = &self.choices[index];
        let text = match (self.is_chat, self.stream) {
            (false, _) => json!({"text": unsent.content}),
            (true, false) => json!({"message": self.message(index)}),
            (true, true) => json!({"delta": self.message(index)}),
        };
        let logprobs =
            Written { scores: &unsent.scores, served: &self.served, is_chat: self.is_chat, offset: *characters };
        WrittenChoice { index, text, logprobs: self.has_logprobs.then_some(logprobs), finish_reason: unsent.finish }
    }

    fn message(&self, index: usize) -> Value {
        let Choice { unsent: Unsent { content, reasoning, calls, .. }, has_begun, calls: written, .. } =
            &self.choices[index];
        let mut message = match has_begun {
            false => json!({"role": "assistant", "content": calls.is_empty().then_some(""), "refusal": null}),
            true => json!({}),
        };
        for (key, text) in [("content", content), ("reasoning_content", reasoning)] {
            if !text.is_empty() {
                message[key] = text.as_str().into();
            }
        }
        let first = written - usize::from(matches!(calls[..], [(None, _), ..]));
        let call = |((name, arguments), number): (&(Option<String>, String), usize)| {
            let id = format!("call_{:016x}_{index}_{number}", self.id);
            let mut call = match name {
                Some(name) => json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}),
                None => json!({"function": {"arguments": arguments}}),
            };
            if self.stream {
                call["index"] = number.into();
            }
            call
        };
        if !calls.is_empty() {
            message["tool_calls"] = calls.iter().zip(first..).map(call).collect();
        }
        message
    }

    fn write(&self, choices: Vec<WrittenChoice>, with_usage: bool) -> Vec<u8> {
        let (kind, object) = match (self.is_chat, self.stream) {
            (false, _) => ("cmpl", "text_completion"),
            (true, false) => ("chatcmpl", "chat.completion"),
            (true, true) => ("chatcmpl", "chat.completion.chunk"),
        };
        let Usage { prompt, cached, generated } = self.usage;
        let usage = with_usage.then(|| {
            json!({
                "prompt_tokens": prompt,
                "completion_tokens": generated,
                "total_tokens": prompt + generated,
                "prompt_tokens_details": {"cached_tokens": cached},
            })
        });
        let id = format!("{kind}-{:016x}", self.id);
        let envelope = Envelope { id, object, created: self.created, model: &self.served.name, choices, usage };
        serde_json::to_vec(&envelope).expect("all keys are strings")
    }
}
