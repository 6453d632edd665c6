//! The metadata under an architecture's prefix, while it is being written.

use std::collections::HashMap;
use std::path::Path;

use super::fields::Fields;
use crate::formats::gguf::{Metadata, Value};
use crate::model::{Config, Family};
use crate::{Error, Result};

pub struct Header {
    pub metadata: Metadata,
    pub family: &'static Family,
    /// The field that a key came from.
    origins: HashMap<String, String>,
}

impl Header {
    /// `path` is that of the `config.json`.
    pub fn new(path: &Path, family: &'static Family) -> Header {
        let mut metadata = Metadata { path: path.into(), ..Metadata::default() };
        metadata.set("general.architecture", family.name);
        Header { metadata, family, origins: HashMap::new() }
    }

    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.metadata.set(format!("{}.{key}", self.family.name), value);
    }

    /// Sets a key whose value follows from `field`.
    pub fn derive(&mut self, key: &str, value: impl Into<Value>, fields: &Fields, field: &str) {
        self.set(key, value);
        self.origins.insert(format!("`{}.{key}`", self.family.name), fields.name(field));
    }

    pub fn copy_count(&mut self, key: &str, fields: &Fields, field: &str) -> Result<u32> {
        let count = fields.count(field)?;
        self.derive(key, count, fields, field);
        Ok(count)
    }

    /// Copies nothing if the field is null.
    pub fn copy_factor(&mut self, key: &str, fields: &Fields, field: &str) -> Result<()> {
        if let Some(factor) = fields.optional_factor(field)? {
            self.derive(key, factor as f32, fields, field);
        }
        Ok(())
    }

    /// What the loader makes of the keys so far. Its limits are the converter's.
    pub fn load(&self) -> Result<Config> {
        Config::read(&self.metadata, |_| false).map_err(|error| {
            let Error::File { path, message } = &error else { return error };
            match self.origins.iter().find(|(key, _)| message.starts_with(*key)) {
                Some((_, field)) => Error::file(path, format!("`{field}` is not supported: {message}")),
                None => error,
            }
        })
    }
}
