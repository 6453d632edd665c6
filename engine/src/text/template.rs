//! A model's Jinja chat template, rendered as Hugging Face's `apply_chat_template` renders it.

use std::ffi::CString;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde, ValueKind};
use minijinja::{Environment, ErrorKind, Value, context};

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

type Rendered<T> = std::result::Result<T, minijinja::Error>;

/// A compiled chat template.
pub struct Template(Environment<'static>);

impl Template {
    /// Compiles `source`, which may refer to `bos_token` and `eos_token`.
    pub fn new(source: &str, bos_token: &str, eos_token: &str) -> Result<Self> {
        let mut jinja = Environment::new();
        jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().map_err(failure)?);
        jinja.set_fuel(Some(FUEL));
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        jinja.add_global("bos_token", bos_token);
        jinja.add_global("eos_token", eos_token);
        jinja.add_filter("tojson", tojson);
        jinja.add_function("raise_exception", |message: String| -> Rendered<String> { Err(invalid(message)) });
        // One time for the whole conversation, or midnight would rewrite its first lines and discard its KV rows.
        let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        jinja.add_function("strftime_now", move |format: String| strftime(&format, now));
        jinja.add_template_owned(NAME, without_generation_tags(source)).map_err(failure)?;
        Ok(Self(jinja))
    }

    /// The text of `messages`, followed by the opening of the assistant's turn if `add_generation_prompt` is set.
    pub fn render(&self, messages: &[Message], enable_thinking: bool, add_generation_prompt: bool) -> Result<String> {
        let variables = context! {
            messages => Serde(messages), tools => (), documents => (), enable_thinking, add_generation_prompt,
        };
        self.0.get_template(NAME).and_then(|template| template.render(variables)).map_err(failure)
    }
}

fn failure(error: minijinja::Error) -> Error {
    Error::Invalid(format!("the model's chat template failed: {error}"))
}

fn invalid(message: impl ToString) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, message.to_string())
}

/// `{% generation %}` only marks text for training, so a block that always renders stands in for it.
fn without_generation_tags(source: &str) -> String {
    let rewrite = |part: &str| match part.split_once("%}").map(|(tag, _)| tag.trim_matches([' ', '-', '+'])) {
        Some("generation") => part.replacen("generation", "if true", 1),
        Some("endgeneration") => part.replacen("endgeneration", "endif", 1),
        _ => part.to_owned(),
    };
    source.split("{%").map(rewrite).collect::<Vec<_>>().join("{%")
}

/// Python's `json.dumps`. Jinja's own filter escapes HTML and takes other options.
fn tojson(value: &Value, options: Kwargs) -> Rendered<String> {
    let text = dump(value, options.get("indent")?, 0)?;
    let ascii_only = options.get::<Option<bool>>("ensure_ascii")? == Some(true);
    options.assert_all_used()?;
    let escape = |unit: u16| if unit < 128 { char::from(unit as u8).to_string() } else { format!("\\u{unit:04x}") };
    Ok(if ascii_only { text.encode_utf16().map(escape).collect() } else { text })
}

fn dump(value: &Value, indent: Option<u8>, depth: usize) -> Rendered<String> {
    let (open, close) = match value.kind() {
        _ if depth > 64 => return Err(invalid("a value for tojson is nested more than 64 deep")),
        ValueKind::Map => ('{', '}'),
        ValueKind::Seq | ValueKind::Iterable => ('[', ']'),
        _ => return serde_json::to_string(value).map_err(invalid),
    };
    let nested = |item: &Value| dump(item, indent, depth + 1);
    let entry = |item: Value| match open {
        '{' => Ok(format!("{}: {}", nested(&item)?, nested(&value.get_item(&item)?)?)),
        _ => nested(&item),
    };
    let entries = value.try_iter()?.map(entry).collect::<Rendered<Vec<_>>>()?;
    Ok(match indent.filter(|_| !entries.is_empty()) {
        None => format!("{open}{}{close}", entries.join(", ")),
        Some(width) => {
            let line = |depth| format!("\n{}", " ".repeat(usize::from(width) * depth));
            format!("{open}{}{}{}{close}", line(depth + 1), entries.join(&format!(",{}", line(depth + 1))), line(depth))
        }
    })
}

fn strftime(format: &str, unix_seconds: u64) -> Rendered<String> {
    Ok(crate::os::clock::local_time(&CString::new(format).map_err(invalid)?, unix_seconds))
}
