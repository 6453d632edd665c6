//! Takes the fields of a request one by one, so that an error can name its field, and none goes unread.

use hyper::StatusCode;
use particle_engine::suggest;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::failure::{Failure, Outcome, require};

const DEEPEST: usize = 48;
/// A value takes some thirty times the memory of its shortest text.
const MOST_VALUES: usize = 1 << 19;

pub struct Fields {
    unread: Map<String, Value>,
    known: Vec<&'static str>,
}

impl Fields {
    pub fn parse(body: &[u8]) -> Outcome<Fields> {
        let refuse = |cause| Failure::new(StatusCode::BAD_REQUEST, format!("the body {cause}"));
        check_size(body).map_err(refuse)?;
        match serde_json::from_slice(body) {
            Ok(Value::Object(unread)) => Ok(Fields { unread, known: Vec::new() }),
            Ok(_) => Err(refuse("must be a JSON object".into())),
            Err(cause) => Err(refuse(format!("is not JSON: {cause}"))),
        }
    }

    /// A field that is `null` counts as absent.
    pub fn take<T: DeserializeOwned>(&mut self, name: &'static str) -> Outcome<Option<T>> {
        self.known.push(name);
        serde_json::from_value(self.unread.remove(name).unwrap_or_default())
            .map_err(|cause| Failure::field(name, cause))
    }

    /// A field, which stays unread.
    pub fn peek(&self, name: &str) -> &Value {
        self.unread.get(name).unwrap_or(&Value::Null)
    }

    pub fn required<T: DeserializeOwned>(&mut self, name: &'static str) -> Outcome<T> {
        self.take(name)?.ok_or_else(|| Failure::field(name, "it is missing"))
    }

    /// A number in `range`.
    pub fn within<T>(&mut self, name: &'static str, range: std::ops::RangeInclusive<T>) -> Outcome<Option<T>>
    where
        T: DeserializeOwned + PartialOrd + std::fmt::Display,
    {
        match self.take(name)? {
            Some(value) if !range.contains(&value) => {
                Err(Failure::field(name, format!("it must be from {} to {}, not {value}", range.start(), range.end())))
            }
            value => Ok(value),
        }
    }

    /// For fields that cannot change the answer.
    pub fn ignore(&mut self, names: &[&'static str]) {
        self.known.extend(names);
        self.unread.retain(|name, _| !names.contains(&name.as_str()));
    }

    /// For a field that is supported only at the value that asks for nothing.
    pub fn only(&mut self, name: &'static str, neutral: Value) -> Outcome<()> {
        let is_neutral = self.take::<Value>(name)?.is_none_or(|value| value == neutral);
        require(is_neutral, name, format!("only {neutral} is supported"))
    }

    /// Refuses whatever is left, since it might have been meant to change the answer.
    pub fn finish(self) -> Outcome<()> {
        let Some((name, _)) = self.unread.iter().find(|(_, value)| !value.is_null()) else { return Ok(()) };
        let cause = format!("this field is not supported{}", suggest(name, &self.known));
        Err(Failure::field(name, cause).with_code("unsupported_parameter"))
    }
}

/// Measures JSON text before anything is built from it.
pub fn check_size(json: &[u8]) -> Result<(), String> {
    let mut depth = 0usize;
    let mut values = 0;
    let mut is_quoted = false;
    let mut bytes = json.iter();
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => is_quoted = !is_quoted,
            b'\\' if is_quoted => _ = bytes.next(),
            _ if is_quoted => {}
            b'{' | b'[' => {
                depth += 1;
                values += 1;
            }
            b'}' | b']' => depth = depth.saturating_sub(1),
            b',' => values += 1,
            _ => {}
        }
        if depth > DEEPEST {
            return Err(format!("is nested more than {DEEPEST} deep"));
        }
    }
    if values > MOST_VALUES { Err(format!("holds more than {MOST_VALUES} values")) } else { Ok(()) }
}
