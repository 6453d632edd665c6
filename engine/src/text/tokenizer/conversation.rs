//! Encodes a conversation so that only its template makes control tokens.

use serde_json::{Map, Value, json};

use super::literals::Controls;
use super::shield::{self, Shield};
use super::{Tokenizer, bad_vocabulary};
use crate::text::messages;
use crate::text::template::Template;
use crate::{Error, Result};

/// Templates look for these in a past reply, to drop its reasoning. None of them ends a turn.
const REASONING_TAGS: [&str; 4] = ["<think>", "</think>", "<|channel>", "<channel|>"];

impl Tokenizer {
    /// The IDs of `messages`, which have OpenAI's shape, in the model's chat template. `variables` are the template's
    /// others, such as `tools` and `enable_thinking`. A control token that any of them spells stays text.
    pub fn encode_chat(
        &self,
        messages: &[Value],
        variables: &Map<String, Value>,
        add_generation_prompt: bool,
    ) -> Result<Vec<u32>> {
        let has_tools = variables.get("tools").is_some_and(|tools| !tools.is_null());
        let template = match &self.framing.tool_template {
            Some(source) if has_tools => self.compile(source)?,
            _ => self.template()?,
        };
        self.encode_in(&template, messages, variables, add_generation_prompt)
    }

    pub(in crate::text) fn encode_in(
        &self,
        template: &Template,
        messages: &[Value],
        variables: &Map<String, Value>,
        add_generation_prompt: bool,
    ) -> Result<Vec<u32>> {
        let shield = self.shield.get_or_init(|| Shield::new(self.encoder.controls()));
        let shield = shield.as_ref().map_err(|cause| bad_vocabulary(&self.origin, cause))?;
        let encode = |messages: &[Value]| {
            let no_mark = || Error::Invalid("the messages hold every ideograph of CJK Extension B; drop one".into());
            // Writing JSON doubles each backslash.
            let given = json!([messages, variables]).to_string().replace(r"\\", r"\");
            let mark = shield::unused_mark(&[&given, template.source()]).ok_or_else(no_mark)?;
            let mut context: Map<_, _> =
                variables.iter().map(|(name, value)| (name.clone(), shield.value(value, mark))).collect();
            context.insert("messages".into(), messages.iter().map(|message| marked(shield, message, mark)).collect());
            context.insert("add_generation_prompt".into(), add_generation_prompt.into());
            let text = template.render_with(&context)?.replace(&shield::escaped(mark), &mark.to_string());
            self.encode_with(&text, Controls::Unmarked(mark))
        };
        let messages = messages::normalized(messages, template.source().contains("developer"))?;
        match messages::with_parsed_arguments(&messages) {
            // A few templates paste the arguments as text, and fail on an object.
            Some(parsed) => encode(&parsed).or_else(|error| encode(&messages).map_err(|_| error)),
            None => encode(&messages),
        }
    }
}

fn marked(shield: &Shield, message: &Value, mark: char) -> Value {
    let mut marked = shield.value(message, mark);
    if let (Some("assistant"), Some(content)) = (message["role"].as_str(), message["content"].as_str()) {
        marked["content"] = shield.text_between(content, &REASONING_TAGS, mark).into();
    }
    marked
}
