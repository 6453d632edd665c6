//! A model's Jinja chat template, rendered as Hugging Face's `apply_chat_template` renders it.

mod jinja2;
mod json;
mod values;

use jiff::fmt::strtime::{BrokenDownTime, Config, PosixCustom};
use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, ErrorKind};
use serde_json::{Map, Value, json};

use crate::{Error, Result};

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, serde::Deserialize, serde::Serialize)]
pub struct Message {
    /// `system`, `user` or `assistant`.
    pub role: String,
    pub content: String,
}

impl Message {
    pub fn new(role: &str, content: &str) -> Self {
        Self { role: role.into(), content: content.into() }
    }
}

const NAME: &str = "chat template";

/// Template steps allowed for one rendering: far more than any conversation takes, yet about a second's worth.
const FUEL: u64 = 20_000_000;

/// A compiled chat template.
pub struct Template {
    jinja: Environment<'static>,
    source: String,
}

impl Template {
    /// Compiles `source`, which may refer to `bos_token` and `eos_token`.
    pub fn new(source: &str, bos_token: &str, eos_token: &str) -> Result<Self> {
        let mut jinja = Environment::new();
        jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().map_err(failure)?);
        jinja.set_fuel(Some(FUEL));
        jinja2::imitate(&mut jinja);
        jinja.add_global("bos_token", bos_token);
        jinja.add_global("eos_token", eos_token);
        jinja.add_global("tools", ());
        jinja.add_global("documents", ());
        jinja.add_filter("tojson", json::tojson);
        let invalid = |message: String| minijinja::Error::new(ErrorKind::InvalidOperation, message);
        jinja.add_function("raise_exception", move |message: String| Err::<String, _>(invalid(message)));
        // One time for the whole conversation, or midnight would rewrite its first lines and discard its KV rows.
        let now = jiff::ZonedDateTime::now();
        jinja.add_function("strftime_now", move |format: String| {
            let like_c = Config::new().custom(PosixCustom::new()).lenient(true);
            BrokenDownTime::from(&now)
                .to_string_with_config(&like_c, format)
                .map_err(|cause| invalid(cause.to_string()))
        });
        jinja.add_template_owned(NAME, jinja2::rewritten(source)).map_err(failure)?;
        Ok(Self { jinja, source: source.into() })
    }

    pub fn source(&self) -> &str {
        &self.source
    }

    /// The text of `messages`, followed by the opening of the assistant's turn if `add_generation_prompt` is set.
    pub fn render(&self, messages: &[Message], enable_thinking: bool, add_generation_prompt: bool) -> Result<String> {
        self.render_with(&Map::from_iter([
            ("messages".into(), json!(messages)),
            ("enable_thinking".into(), enable_thinking.into()),
            ("add_generation_prompt".into(), add_generation_prompt.into()),
        ]))
    }

    /// The text for any `variables`, `messages` among them. It does not tell the template's control tokens from those
    /// in a message, as [`crate::Tokenizer::encode_chat`] does.
    pub fn render_with(&self, variables: &Map<String, Value>) -> Result<String> {
        self.jinja.get_template(NAME).and_then(|template| template.render(values::from_map(variables))).map_err(failure)
    }
}

fn failure(error: minijinja::Error) -> Error {
    Error::Invalid(format!("the model's chat template failed: {error}"))
}
