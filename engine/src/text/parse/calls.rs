//! Reads tool calls in each family's syntax, and writes their arguments as JSON.
//!
//! What is read from a part of a text is always the start of what is read from all of it, so it can be streamed.

use serde_json::Value;

use super::dialect::{Body, CallSyntax};
use super::scan::{Halt, Read, Scan};

const GEMMA_QUOTE: &str = "<|\"|>";
const LONGEST_NAME: usize = 256;

pub struct Call {
    pub name: String,
    pub arguments: String,
}

pub struct Reader<'a> {
    pub scan: Scan<'a>,
    pub calls: Vec<Call>,
    /// As OpenAI's API describes them. They give the types that some syntaxes leave out.
    tools: &'a [Value],
}

impl<'a> Reader<'a> {
    /// `text` is what follows the opening marker.
    pub fn new(text: &'a str, tools: &'a [Value]) -> Self {
        Reader { scan: Scan { rest: text }, calls: Vec::new(), tools }
    }

    pub fn read(&mut self, syntax: &CallSyntax) -> Read {
        match syntax.body {
            Body::Json => return self.json_calls(syntax.closer),
            Body::Harmony => return self.harmony(),
            Body::Glm => self.glm()?,
            Body::Gemma => self.gemma()?,
            Body::QwenXml => self.qwen_xml()?,
            Body::Invoke(prefix) => self.invokes(prefix)?,
            Body::DeepSeek => self.deepseek()?,
        }
        self.scan.expect(syntax.closer)
    }

    fn begin(&mut self, name: &str) -> Read {
        if name.is_empty() || name.len() > LONGEST_NAME || name.contains(char::is_whitespace) {
            return Err(Halt::Malformed);
        }
        self.calls.push(Call { name: name.into(), arguments: String::new() });
        Ok(())
    }

    fn write(&mut self, json: &str) {
        if let Some(call) = self.calls.last_mut() {
            call.arguments += json;
        }
    }

    fn write_string(&mut self, (text, outcome): (&str, Read)) -> Read {
        let quoted = Value::from(text).to_string();
        self.write(&quoted[..quoted.len() - usize::from(outcome.is_err())]);
        outcome
    }

    fn write_key(&mut self, key: &str) {
        let is_first = self.calls.last().is_some_and(|call| call.arguments.is_empty());
        self.write(&format!("{}{}:", if is_first { '{' } else { ',' }, Value::from(key)));
    }

    fn close_object(&mut self) {
        let is_empty = self.calls.last().is_some_and(|call| call.arguments.is_empty());
        self.write(if is_empty { "{}" } else { "}" });
    }

    fn copy_json(&mut self) -> Read {
        let (json, outcome) = self.scan.json();
        self.write(json);
        outcome
    }

    fn json_calls(&mut self, closer: &str) -> Read {
        let is_list = self.scan.eat("[")?;
        self.json_call()?;
        while is_list && !self.scan.eat("]")? {
            self.scan.expect(",")?;
            self.json_call()?;
        }
        self.scan.eat(closer).map(drop)
    }

    fn json_call(&mut self) -> Read {
        self.scan.expect("{")?;
        let mut is_named = false;
        let mut arguments = None;
        loop {
            let key = self.scan.json_string()?;
            self.scan.expect(":")?;
            if key == "name" && !is_named {
                let name = self.scan.json_string()?;
                self.begin(&name)?;
                is_named = true;
            } else if arguments.is_some() || !["arguments", "parameters"].contains(&key.as_str()) {
                self.scan.json().1?;
            } else if self.scan.rest.trim_start().starts_with('"') {
                arguments = Some(self.scan.json_string()?);
            } else if is_named {
                self.copy_json()?;
                arguments = Some(String::new());
            } else {
                let (json, outcome) = self.scan.json();
                arguments = Some(outcome.map(|()| json.into())?);
            }
            if !self.scan.eat(",")? {
                break;
            }
        }
        self.scan.expect("}")?;
        is_named.then(|| self.write(arguments.as_deref().unwrap_or("{}"))).ok_or(Halt::Malformed)
    }

    /// From the recipient's name in a message's header.
    fn harmony(&mut self) -> Read {
        let name = self.scan.word(&[' ', '<'])?;
        self.scan.until(super::dialect::harmony::MESSAGE)?;
        self.begin(name)?;
        self.copy_json()
    }

    fn deepseek(&mut self) -> Read {
        while self.scan.eat("<｜tool▁call▁begin｜>")? {
            let name = self.scan.until("<｜tool▁sep｜>")?;
            // V3 and R1 write the type first, and fence the arguments.
            let is_fenced = name == "function";
            let name = if is_fenced { self.scan.until("```json")? } else { name };
            self.begin(name.trim())?;
            self.copy_json()?;
            self.scan.until("<｜tool▁call▁end｜>")?;
        }
        Ok(())
    }

    fn qwen_xml(&mut self) -> Read {
        while self.scan.eat("<function=")? {
            let name = self.scan.until(">")?;
            self.begin(name)?;
            while self.scan.eat("<parameter=")? {
                let key = self.scan.until(">")?;
                // A line break on either side belongs to the tags.
                let (text, outcome) = self.scan.so_far("</parameter>");
                let text = text.strip_prefix('\n').unwrap_or(text);
                self.argument(key, None, (text.strip_suffix('\n').unwrap_or(text), outcome))?;
            }
            self.scan.expect("</function>")?;
            self.close_object();
        }
        Ok(())
    }

    fn glm(&mut self) -> Read {
        let name = self.scan.word(&['<'])?;
        self.begin(name)?;
        while self.scan.eat("<arg_key>")? {
            let key = self.scan.until("</arg_key>")?;
            self.scan.expect("<arg_value>")?;
            let value = self.scan.so_far("</arg_value>");
            self.argument(key, None, value)?;
        }
        self.close_object();
        Ok(())
    }

    fn invokes(&mut self, prefix: &str) -> Read {
        while self.scan.eat(&format!("<{prefix}invoke name=\""))? {
            let name = self.scan.until("\">")?;
            self.begin(name)?;
            while self.scan.eat(&format!("<{prefix}parameter name=\""))? {
                let key = self.scan.until("\"")?;
                let attribute = self.scan.until(">")?.trim().strip_prefix("string=");
                let value = self.scan.so_far(&format!("</{prefix}parameter>"));
                self.argument(key, attribute.map(|flag| flag == "\"true\""), value)?;
            }
            self.scan.expect(&format!("</{prefix}invoke>"))?;
            self.close_object();
        }
        Ok(())
    }

    /// A value that is written without quotes. Unless the syntax says whether it is a string, the tool's schema does.
    fn argument(&mut self, key: &str, is_string: Option<bool>, (text, outcome): (&str, Read)) -> Read {
        let types = self.types_of(key);
        self.write_key(key);
        if is_string.unwrap_or(types == ["string"]) {
            return self.write_string((text, outcome));
        }
        outcome?;
        // Qwen's templates print Python's constants.
        let json = match text.trim() {
            "True" => "true",
            "False" => "false",
            "None" => "null",
            json => json,
        };
        let is_allowed = |value: &Value| !types.contains(&"string") || types.iter().any(|name| has_type(value, name));
        let value = serde_json::from_str(json).ok().filter(|value: &Value| !value.is_string() && is_allowed(value));
        self.write(&value.unwrap_or_else(|| text.into()).to_string());
        Ok(())
    }

    /// The JSON types that the current tool's schema names for an argument.
    fn types_of(&self, key: &str) -> Vec<&'a str> {
        let name = self.calls.last().map_or("", |call| &call.name);
        let Some(tool) = self.tools.iter().find(|tool| tool["function"]["name"] == name) else { return Vec::new() };
        let schema = &tool["function"]["parameters"]["properties"][key];
        let options = ["anyOf", "oneOf"].into_iter().filter_map(|key| schema[key].as_array()).flatten();
        let types = options.chain([schema]).map(|schema| &schema["type"]);
        let types = types.flat_map(|names| names.as_array().map_or(std::slice::from_ref(names), Vec::as_slice));
        types.filter_map(Value::as_str).collect()
    }

    /// Gemma's objects are JSON's, but for bare keys and their own quotes.
    fn gemma(&mut self) -> Read {
        self.scan.expect("call:")?;
        let name = self.scan.word(&['{'])?;
        self.begin(name)?;
        let mut depth = 0;
        loop {
            if self.scan.eat(GEMMA_QUOTE)? {
                let text = self.scan.so_far(GEMMA_QUOTE);
                self.write_string(text)?;
                continue;
            }
            let word = self.scan.word(&['{', '}', '[', ']', ',', ':'])?;
            let (mark, rest) = self.scan.rest.split_at(1);
            self.scan.rest = rest;
            let is_literal = word.is_empty() || mark != ":" && serde_json::from_str::<Value>(word).is_ok();
            self.write(&if is_literal { word.into() } else { Value::from(word).to_string() });
            self.write(mark);
            depth += i32::from("{[".contains(mark)) - i32::from("}]".contains(mark));
            if depth == 0 {
                return Ok(());
            }
        }
    }
}

fn has_type(value: &Value, name: &str) -> bool {
    match value {
        Value::Null => name == "null",
        Value::Bool(_) => name == "boolean",
        Value::Number(_) => name == "number" || name == "integer",
        Value::String(_) => name == "string",
        Value::Array(_) => name == "array",
        Value::Object(_) => name == "object",
    }
}
