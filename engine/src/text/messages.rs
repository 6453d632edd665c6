//! Brings messages in OpenAI's shape to the one that chat templates are written for.

use serde_json::{Map, Value};

use crate::{Error, Result};

/// Templates build control tokens out of a role, so it cannot be any text.
const ROLES: [&str; 8] = ["system", "developer", "user", "assistant", "tool", "function", "ipython", "observation"];
/// Clients and templates differ on the name of an assistant's reasoning.
const REASONING: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

/// Each message has a known role, text as its content and no null field. `developer` becomes `system` unless the
/// template knows it.
pub fn normalized(messages: &[Value], knows_developer: bool) -> Result<Vec<Value>> {
    let fault = |index: usize, cause: String| Error::Invalid(format!("messages[{index}]{cause}"));
    let each = |(index, message)| one(message, knows_developer).map_err(|cause| fault(index, cause));
    messages.iter().enumerate().map(each).collect()
}

fn one(message: &Value, knows_developer: bool) -> std::result::Result<Value, String> {
    let given = message.as_object().ok_or(" is not an object")?;
    let mut fields: Map<_, _> = given.clone().into_iter().filter(|(_, value)| !value.is_null()).collect();
    match message["role"].as_str() {
        Some("developer") if !knows_developer => fields["role"] = "system".into(),
        Some(role) if ROLES.contains(&role) => {}
        _ => return Err(format!(".role is {:.80}, not one of {}", message["role"].to_string(), ROLES.join(", "))),
    }
    fields.insert("content".into(), text(&message["content"])?.into());
    if let Some(reasoning) = REASONING.iter().find_map(|&name| fields.get(name).cloned()) {
        fields.entry("thinking").or_insert(reasoning.clone());
        fields.insert("reasoning_content".into(), reasoning);
    }
    match fields.get("tool_calls").map(Value::as_array) {
        // Many templates take the mere presence of the key for a call.
        Some(Some(calls)) if calls.is_empty() => drop(fields.shift_remove("tool_calls")),
        Some(None) => return Err(".tool_calls is not a list".into()),
        _ => {}
    }
    Ok(fields.into())
}

fn text(content: &Value) -> std::result::Result<String, String> {
    let part = |(index, part): (usize, &Value)| match part["text"].as_str() {
        Some(text) => Ok(text.to_owned()),
        None => Err(format!(".content[{index}] has the type {:.80} and no text", part["type"].to_string())),
    };
    match content {
        Value::Null => Ok(String::new()),
        Value::String(text) => Ok(text.clone()),
        Value::Array(parts) => {
            let texts: std::result::Result<Vec<_>, _> = parts.iter().enumerate().map(part).collect();
            Ok(texts?.join("\n"))
        }
        _ => Err(".content is neither text nor a list of parts".into()),
    }
}

/// OpenAI gives a call's arguments as JSON text, where most templates expect an object. `None` if there are none such.
pub fn with_parsed_arguments(messages: &[Value]) -> Option<Vec<Value>> {
    let mut parsed = messages.to_vec();
    let calls = parsed.iter_mut().filter_map(|message| message.get_mut("tool_calls")?.as_array_mut()).flatten();
    for arguments in calls.filter_map(|call| call.pointer_mut("/function/arguments")) {
        let text = arguments.as_str().map(|text| if text.trim().is_empty() { "{}" } else { text });
        if let Some(Ok(object)) = text.map(serde_json::from_str::<Map<_, _>>) {
            *arguments = object.into();
        }
    }
    (parsed != messages).then_some(parsed)
}
