//! The fields of a `config.json`, as its `model_type` reads them.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::{Path, PathBuf};

use serde_json::Value as Json;

use super::model_types::ModelType;
use crate::{Error, Result};

struct Field {
    /// As the file spells it.
    name: String,
    value: Json,
    is_given: bool,
}

/// One object of the file. Null and absent are the same to every getter: defaults have been filled in.
pub struct Fields {
    path: PathBuf,
    /// The objects around it, each with a dot.
    prefix: String,
    entries: BTreeMap<String, Field>,
}

impl Fields {
    /// All the fields of `object`.
    pub fn new(path: &Path, prefix: String, object: &Json) -> Fields {
        let field = |(name, value): (&String, &Json)| {
            (name.clone(), Field { name: name.clone(), value: value.clone(), is_given: true })
        };
        Fields { path: path.into(), prefix, entries: object.as_object().into_iter().flatten().map(field).collect() }
    }

    /// The fields of the object under `key`, of which there are none if that is null.
    pub fn object(&self, key: &str) -> Result<Fields> {
        match self.value(key) {
            value @ (Json::Null | Json::Object(_)) => Ok(Fields::new(&self.path, self.name(key) + ".", value)),
            _ => self.expected(key, "an object"),
        }
    }

    /// Only those that `model_type` reads, with its defaults. Refuses a value that a GGUF cannot stand for.
    pub fn read_as(&self, model_type: &ModelType) -> Result<Fields> {
        let ModelType { defaults, supported, implied, .. } = model_type;
        let mut read = Fields::new(&self.path, self.prefix.clone(), &Json::Null);
        for (key, default) in supported.iter().map(|(key, values)| (key, &values[0])).chain(defaults) {
            let own = [key.as_str()];
            let spellings = model_type.spellings.get(key.as_str()).copied().unwrap_or(&own);
            let given = Vec::from_iter(spellings.iter().filter_map(|&spelling| self.entries.get(spelling)));
            if let Some(other) = given.iter().find(|other| other.value != given[0].value) {
                return self.refuse(&other.name, format!("but `{}` is {}", given[0].name, given[0].value));
            }
            // transformers fills in such an object even if it is null.
            let field = match given.first().filter(|field| !(field.value.is_null() && default.is_object())) {
                Some(field) => Field { name: field.name.clone(), value: field.value.clone(), is_given: true },
                None => Field { name: spellings[0].into(), value: default.clone(), is_given: false },
            };
            read.entries.insert(key.clone(), field);
        }
        for (key, value) in implied {
            read.entries.insert(key.clone(), Field { name: key.clone(), value: value.clone(), is_given: false });
        }
        if let Some(key) = model_type.required.iter().find(|key| !read.is_given(key)) {
            return Err(self.error(&read.name(key), "is missing"));
        }
        for (key, values) in supported {
            let values = values.as_array().map_or(&[][..], Vec::as_slice);
            let found = read.value(key);
            if !values.iter().any(|value| value == found || value.is_number() && value.as_f64() == found.as_f64()) {
                let listed = Vec::from_iter(values.iter().map(Json::to_string)).join(" or ");
                return read.refuse(key, format!("and only {listed} is supported"));
            }
        }
        Ok(read)
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.entries.keys().map(String::as_str)
    }

    /// Whether the field means anything here, even if it is null.
    pub fn knows(&self, key: &str) -> bool {
        self.entries.contains_key(key)
    }

    pub fn is_given(&self, key: &str) -> bool {
        self.entries.get(key).is_some_and(|field| field.is_given)
    }

    pub fn has(&self, key: &str) -> bool {
        !self.value(key).is_null()
    }

    pub fn value(&self, key: &str) -> &Json {
        self.entries.get(key).map_or(&Json::Null, |field| &field.value)
    }

    /// For messages.
    pub fn name(&self, key: &str) -> String {
        format!("{}{:.80}", self.prefix, self.entries.get(key).map_or(key, |field| &field.name))
    }

    fn error(&self, name: &str, problem: impl Display) -> Error {
        Error::file(&self.path, format!("`{name}` {problem}"))
    }

    /// "FILE: `field` is VALUE, problem".
    pub fn refuse<T>(&self, key: &str, problem: impl Display) -> Result<T> {
        let state = match self.value(key) {
            value if self.is_given(key) => format!("is {:.80}", value.to_string()),
            Json::Null => "is missing".into(),
            value => format!("is absent, which means {value}"),
        };
        Err(self.error(&self.name(key), format!("{state}, {problem}")))
    }

    fn expected<T>(&self, key: &str, kind: &str) -> Result<T> {
        self.refuse(key, format!("but should be {kind}"))
    }

    fn optional<'a, T>(&'a self, key: &str, kind: &str, get: impl Fn(&'a Json) -> Option<T>) -> Result<Option<T>> {
        match self.value(key) {
            Json::Null => Ok(None),
            value => get(value).map_or_else(|| self.expected(key, kind), |value| Ok(Some(value))),
        }
    }

    pub fn optional_count(&self, key: &str) -> Result<Option<u32>> {
        self.optional(key, "a whole number below 2^32", whole_number)
    }

    pub fn count(&self, key: &str) -> Result<u32> {
        let count = self.optional_count(key)?.filter(|&count| count > 0);
        count.map_or_else(|| self.expected(key, "a whole number above 0"), Ok)
    }

    pub fn count_or(&self, key: &str, otherwise: u32) -> Result<u32> {
        if self.has(key) { self.count(key) } else { Ok(otherwise) }
    }

    /// A single number counts as a list of one.
    pub fn counts(&self, key: &str) -> Result<Vec<u32>> {
        let all = |value: &Json| match value {
            Json::Array(list) => list.iter().map(whole_number).collect(),
            single => Some(vec![whole_number(single)?]),
        };
        Ok(self.optional(key, "a list of whole numbers", all)?.unwrap_or_default())
    }

    pub fn optional_factor(&self, key: &str) -> Result<Option<f64>> {
        self.optional(key, "a positive number", |value| value.as_f64().filter(|&x| x > 0.0 && (x as f32).is_normal()))
    }

    pub fn factor(&self, key: &str) -> Result<f64> {
        self.optional_factor(key)?.map_or_else(|| self.expected(key, "a positive number"), Ok)
    }

    pub fn optional_flag(&self, key: &str) -> Result<Option<bool>> {
        self.optional(key, "true or false", Json::as_bool)
    }

    pub fn flag(&self, key: &str) -> Result<bool> {
        Ok(self.optional_flag(key)?.unwrap_or(false))
    }

    pub fn text(&self, key: &str) -> Result<Option<&str>> {
        self.optional(key, "text", Json::as_str)
    }

    /// For each of `layers`, whether the list under `key` calls it `kinds[0]` rather than one of the other `kinds`.
    pub fn layer_flags(&self, key: &str, layers: usize, kinds: &[&str]) -> Result<Option<Vec<bool>>> {
        let flag = |kind: &Json| kinds.iter().position(|known| kind == known).map(|index| index == 0);
        let all = |value: &Json| value.as_array().filter(|list| list.len() == layers)?.iter().map(flag).collect();
        self.optional(key, &format!("a list of {layers} layers, each {}", kinds.join(" or ")), all)
    }
}

fn whole_number(value: &Json) -> Option<u32> {
    value.as_u64()?.try_into().ok()
}
