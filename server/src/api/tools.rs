//! The fields of a chat that shape its reply: tools, the choice among them, and the response format.

use std::sync::LazyLock;

use particle_engine::Size;
use particle_engine::parse::Dialect;
use serde_json::{Value, json};

use super::fields::Fields;
use crate::failure::{Failure, Outcome, require};
use crate::grammar::{Answer, Form};

const MOST_TOOLS: usize = 256;
/// Of all schemas that one request has enforced.
const LARGEST_SCHEMAS: usize = 64 << 10;
/// Of one object. The time to compile grows with their square.
const MOST_PROPERTIES: usize = 256;
const MOST_REFERENCES: usize = 512;
static ANY_OBJECT: LazyLock<Value> = LazyLock::new(|| json!({"type": "object"}));

enum Choice {
    None,
    Auto,
    Required,
    Named(String),
}

/// Whether reading a request may take the compiling of a schema.
pub fn may_need_grammar(fields: &Fields) -> bool {
    let choice = fields.peek("tool_choice");
    let has_strict = fields.peek("tools").as_array().is_some_and(|tools| tools.iter().any(is_strict));
    has_strict || choice.is_object() || choice == "required" || !fields.peek("response_format").is_null()
}

pub struct Tools {
    /// What the prompt shows.
    pub offered: Vec<Value>,
    choice: Choice,
    is_parallel: bool,
    schema: Option<Value>,
}

impl Tools {
    pub fn read(fields: &mut Fields, dialect: &Dialect) -> Outcome<Tools> {
        let mut offered: Vec<Value> = fields.take("tools")?.unwrap_or_default();
        require(offered.len() <= MOST_TOOLS, "tools", format!("there may be at most {MOST_TOOLS}"))?;
        offered.iter().enumerate().try_for_each(|(index, tool)| check(tool, &format!("tools[{index}]")))?;
        let choice = choice(fields.take("tool_choice")?.unwrap_or(json!("auto")), &offered)?;
        if matches!(choice, Choice::None) {
            offered.clear();
        }
        let can_call = offered.is_empty() || dialect.calls.is_some();
        require(can_call, "tools", "this model's chat template has no syntax for calls that Particle knows")?;
        let can_enforce = !offered.iter().any(is_strict) || dialect.calls.is_some_and(|it| it.after_json.is_some());
        require(
            can_enforce,
            "tools",
            "`strict` is not supported for this model, which does not write arguments as JSON",
        )?;
        let is_parallel = fields.take("parallel_tool_calls")?.unwrap_or(true);
        Ok(Tools { offered, choice, is_parallel, schema: schema(fields.take("response_format")?)? })
    }

    pub fn most_calls(&self) -> usize {
        if self.is_parallel && !matches!(self.choice, Choice::Named(_)) { usize::MAX } else { 1 }
    }

    /// What a grammar must enforce, if anything, and the field that asks for it.
    pub fn form(&self, is_reasoning: bool) -> Outcome<Option<(Form<'_>, &'static str)>> {
        let (answer, field) = match (&self.choice, &self.schema) {
            (Choice::Required | Choice::Named(_), _) => (Answer::None, "tools"),
            (_, Some(schema)) => (Answer::Json(schema), "response_format"),
            _ if self.offered.iter().any(is_strict) => (Answer::Text, "tools"),
            _ => return Ok(None),
        };
        let is_chosen = |tool: &&Value| !matches!(&self.choice, Choice::Named(chosen) if chosen != name(tool));
        let tools = self.offered.iter().filter(is_chosen).map(|tool| {
            let is_enforced = is_strict(tool) || matches!(answer, Answer::None);
            let schema =
                Some(&tool["function"]["parameters"]).filter(|schema| is_enforced && schema["type"] == "object");
            (name(tool), schema.unwrap_or(&ANY_OBJECT))
        });
        let tools = Vec::from_iter(tools);
        let schemas = || tools.iter().map(|tool| tool.1).chain(&self.schema);
        let is_narrow = schemas().all(|schema| most_properties(schema) <= MOST_PROPERTIES);
        require(is_narrow, field, format!("an object may have at most {MOST_PROPERTIES} properties"))?;
        let text: String = schemas().map(Value::to_string).collect();
        let cause = format!("schemas of {} bytes are beyond the limit of {}", text.len(), Size(LARGEST_SCHEMAS as u64));
        require(text.len() <= LARGEST_SCHEMAS, field, cause)?;
        let references = text.matches("\"$ref\"").count();
        require(references <= MOST_REFERENCES, field, format!("there may be at most {MOST_REFERENCES} of `$ref`"))?;
        Ok(Some((Form { answer, tools, is_reasoning }, field)))
    }
}

fn most_properties(schema: &Value) -> usize {
    let named = schema["properties"].as_object().map_or(0, |properties| properties.len());
    let required = schema["required"].as_array().map_or(0, Vec::len);
    let members = schema.as_object().into_iter().flat_map(|members| members.values());
    members.chain(schema.as_array().into_iter().flatten()).map(most_properties).fold(named.max(required), usize::max)
}

fn name(tool: &Value) -> &str {
    tool["function"]["name"].as_str().unwrap_or_default()
}

fn is_strict(tool: &Value) -> bool {
    tool["function"]["strict"] == true
}

fn check(tool: &Value, field: &str) -> Outcome<()> {
    require(tool["type"] == "function", field, "only the type `function` is supported")?;
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"_-.:".contains(&byte);
    let is_name = (1..=128).contains(&name(tool).len()) && name(tool).bytes().all(is_plain);
    require(is_name, field, "`function.name` must be 1 to 128 letters, digits, or any of `_-.:`")?;
    let parameters = &tool["function"]["parameters"];
    require(parameters.is_null() || parameters.is_object(), field, "`function.parameters` must be a JSON schema")
}

fn choice(given: Value, tools: &[Value]) -> Outcome<Choice> {
    let refuse = |cause| Err(Failure::field("tool_choice", cause));
    match given.as_str() {
        Some("none") => Ok(Choice::None),
        Some("auto") => Ok(Choice::Auto),
        Some("required") if tools.is_empty() => refuse("there are no tools"),
        Some("required") => Ok(Choice::Required),
        _ if given["type"] != "function" => refuse("it must be none, auto, required, or a function"),
        _ if tools.iter().any(|tool| name(tool) == name(&given)) => Ok(Choice::Named(name(&given).into())),
        _ => refuse("it names a function that is not among the tools"),
    }
}

fn schema(format: Option<Value>) -> Outcome<Option<Value>> {
    let Some(format) = format else { return Ok(None) };
    let (schema, place) = match format["type"].as_str() {
        Some("text") => return Ok(None),
        // llama.cpp takes a schema here too.
        Some("json_object") => (format.get("schema").unwrap_or(&ANY_OBJECT), "schema"),
        Some("json_schema") => (&format["json_schema"]["schema"], "json_schema.schema"),
        _ => return Err(Failure::field("response_format", "its type must be text, json_object or json_schema")),
    };
    require(schema.is_object(), "response_format", format!("`{place}` must be an object"))
        .map(|()| Some(schema.clone()))
}
