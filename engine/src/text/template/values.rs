//! JSON as a template sees it in Python.

use std::fmt;
use std::sync::Arc;

use minijinja::Value;
use minijinja::value::{Enumerator, Object, ObjectRepr, Serde};

/// Python writes numbers of these sizes without an exponent.
const PLAIN: std::ops::Range<f64> = 1e-4..1e16;

pub fn from_json(json: &serde_json::Value) -> Value {
    match json {
        serde_json::Value::Array(items) => items.iter().map(from_json).collect(),
        serde_json::Value::Object(map) => Value::from_object(Dict(from_map(map))),
        _ => match json.as_f64().filter(|number| json.is_f64() && *number != 0.0 && !PLAIN.contains(&number.abs())) {
            Some(number) => Value::from_object(Scientific(number)),
            None => Serde(json).into(),
        },
    }
}

pub fn from_map(map: &serde_json::Map<String, serde_json::Value>) -> Value {
    Value::from_pairs(map.iter().map(|(key, value)| (key.as_str(), from_json(value))))
}

/// In Jinja2, `schema.items` is the dictionary's method, even where `schema["items"]` exists.
#[derive(Debug)]
struct Dict(Value);

impl Object for Dict {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        self.0.as_object()?.get_value(key)
    }

    fn get_value_by_str(self: &Arc<Self>, key: &str) -> Option<Value> {
        match key {
            "items" | "keys" | "values" | "get" => Some(Value::from_object(Method)),
            _ => self.0.as_object()?.get_value_by_str(key),
        }
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        self.0.as_object().map_or(Enumerator::Empty, |map| map.enumerate())
    }
}

#[derive(Debug)]
struct Method;

impl Object for Method {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }
}

/// A number that Python writes like `1e-07`. MiniJinja has no other way to change how a number is written.
#[derive(Debug)]
struct Scientific(f64);

impl Object for Scientific {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn render(self: &Arc<Self>, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = format!("{:e}", self.0);
        let (digits, exponent) = text.split_once('e').ok_or(fmt::Error)?;
        write!(out, "{digits}e{:+03}", exponent.parse::<i32>().map_err(|_| fmt::Error)?)
    }
}

pub fn is_scientific(value: &Value) -> bool {
    value.downcast_object_ref::<Scientific>().is_some()
}
