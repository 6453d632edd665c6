//! What a chat's messages need before the tokenizer, which checks their roles and content, takes them.

use serde_json::{Value, json};

use super::fields::check_size;
use crate::failure::{Outcome, require};
use crate::served::Served;

pub fn prepare(messages: &mut [Value], served: &Served) -> Outcome<()> {
    require(!messages.is_empty(), "messages", "it is empty")?;
    for (index, message) in messages.iter_mut().enumerate() {
        let field = |key: &str| format!("messages[{index}]{key}");
        require(message.is_object(), &field(""), "it must be an object")?;
        for key in ["audio", "function_call"] {
            require(message[key].is_null(), &field(&format!(".{key}")), "this field is not supported")?;
        }
        let calls = message["tool_calls"].as_array().into_iter().flatten().map(function);
        let calls: Option<Vec<_>> = calls.collect();
        require(calls.is_some(), &field(".tool_calls"), "each needs a function with a name, and arguments")?;
        if let Some(calls) = calls.filter(|calls| !calls.is_empty()) {
            fit_calls(message, calls, served);
        }
    }
    Ok(())
}

/// A call's name and arguments. Those that a limit on tokens has cut short stay text.
fn function(call: &Value) -> Option<Value> {
    let arguments = match &call["function"]["arguments"] {
        Value::String(text) => {
            check_size(text.as_bytes()).ok()?;
            serde_json::from_str(text).unwrap_or_else(|_| json!(text))
        }
        object => object.as_object()?.clone().into(),
    };
    Some(json!({"name": call["function"]["name"].as_str()?, "arguments": arguments}))
}

/// For the templates that cannot take a message with calls as it is.
fn fit_calls(message: &mut Value, calls: Vec<Value>, served: &Served) {
    let content = message["content"].as_str().unwrap_or_default().to_owned();
    // Harmony's takes reasoning or content beside a call, but not both.
    if served.dialect.is_harmony && !content.is_empty() {
        message["reasoning_content"] = Value::Null;
        message["reasoning"] = Value::Null;
    }
    // Granite 3's shows only the content.
    if let Some(syntax) = served.dialect.calls.filter(|_| !served.template().contains("tool_calls")) {
        message["content"] = format!("{content}{}{}", syntax.openers[0], Value::from(calls)).into();
    }
}
