//! Conversations, in the model's own chat template.

use std::ops::ControlFlow;
use std::time::Instant;

use serde_json::{Map, json};

pub use super::template::{Message, Template};

use crate::text::generate::common_prefix;
use crate::{Generator, Reply, Result, Stop, Tokenizer};

/// A conversation. Each turn renders all of it afresh, since templates rewrite earlier turns, and the session
/// keeps whatever prefix of tokens is unchanged.
pub struct Chat {
    template: Template,
    /// Only finished turns.
    pub messages: Vec<Message>,
    /// The template's `enable_thinking`.
    pub thinking: bool,
}

impl Chat {
    pub fn new(tokenizer: &Tokenizer, system: Option<&str>) -> Result<Self> {
        let messages = system.map(|text| Message::new("system", text)).into_iter().collect();
        Ok(Self { template: tokenizer.template()?, messages, thinking: false })
    }

    /// The IDs of the conversation with `text` as the user's next message, up to where the reply begins.
    pub fn prompt(&self, tokenizer: &Tokenizer, text: &str) -> Result<Vec<u32>> {
        let turns = Vec::from_iter(self.messages.iter().chain([&Message::new("user", text)]).map(|turn| json!(turn)));
        let variables = Map::from_iter([("enable_thinking".into(), self.thinking.into())]);
        tokenizer.encode_in(&self.template, &turns, &variables, true)
    }

    /// Replies to `text`. A turn that fails or is cancelled leaves the conversation as it was.
    pub fn say(
        &mut self,
        generator: &mut Generator,
        text: &str,
        mut on_text: impl FnMut(&str) -> ControlFlow<()>,
    ) -> Result<Reply> {
        let start = Instant::now();
        let prompt = self.prompt(&generator.tokenizer, text)?;
        let framing_s = start.elapsed().as_secs_f64();
        let mut space = if generator.tokenizer.adds_space() { " " } else { "" };
        let mut content = String::new();
        let reply = generator.complete(&prompt, |piece| {
            let piece = piece.strip_prefix(std::mem::take(&mut space)).unwrap_or(piece);
            content += piece;
            on_text(piece)
        })?;
        if reply.stop != Stop::Cancelled {
            self.messages.extend([Message::new("user", text), Message::new("assistant", answer(&content))]);
        }
        Ok(Reply { text: content, first_token_s: reply.first_token_s.map(|seconds| framing_s + seconds), ..reply })
    }

    /// Computes ahead the tokens that the next prompt will begin with, whatever the user says.
    pub fn prepare(&self, generator: &mut Generator) -> Result<()> {
        let one = self.prompt(&generator.tokenizer, "a")?;
        let other = self.prompt(&generator.tokenizer, "?")?;
        generator.allowance(&one)?;
        generator.prepare(&one[..common_prefix(&one, &other)])
    }

    /// Forgets all but the system message.
    pub fn clear(&mut self) {
        self.messages.retain(|message| message.role == "system");
    }
}

/// What a reply leaves in the history. One in Harmony's format is several messages, and only the final one stays.
fn answer(reply: &str) -> &str {
    if !reply.starts_with("<|channel|>") {
        return reply;
    }
    let last = reply.rsplit_once("<|channel|>final").and_then(|(_, message)| message.split_once("<|message|>"));
    last.map_or("", |(_, text)| text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_final_channel_is_remembered() {
        let analysis = "<|channel|>analysis<|message|>Add.";
        assert_eq!(answer(&format!("{analysis}<|end|><|start|>assistant<|channel|>final<|message|>4")), "4");
        assert_eq!(answer(analysis), "");
        assert_eq!(answer("<think>Add.</think>4"), "<think>Add.</think>4");
    }
}
