//! The metadata under an architecture's prefix, and which of it has been read.

use std::cell::RefCell;
use std::collections::HashSet;
use std::fmt::Display;
use std::ops::RangeInclusive;

use super::family::{FAMILIES, Family};
use crate::Result;
use crate::formats::gguf::{FromValue, Metadata, Value};

pub const MAX_LAYERS: usize = 1024;
pub const MAX_HEADS: usize = 4096;
pub const MAX_WIDTH: usize = 1 << 18;

/// Keys, or their beginnings, that only repeat what the tensors tell, or that apply only together with another.
const DESCRIPTIVE: &[&str] = &[
    "vocab_size",
    "feed_forward_length",
    "expert_used_count",
    "expert_feed_forward_length",
    "expert_shared_",
    "expert_group_",
    "pooling_type",
    "rope.scal",
    "rope.dimension_count_swa",
    "rope.freq_base_swa",
    "attention.key_length_swa",
    "attention.value_length_swa",
    "full_attention_interval",
    "ple.image_token_id",
];

pub struct Keys<'a> {
    metadata: &'a Metadata,
    pub family: &'static Family,
    read: RefCell<HashSet<String>>,
}

impl<'a> Keys<'a> {
    pub fn new(metadata: &'a Metadata) -> Result<Keys<'a>> {
        let architecture: &str = metadata.require("general.architecture")?;
        let Some(family) = Family::named(architecture) else {
            let known = Vec::from_iter(FAMILIES.iter().map(|family| family.name)).join(", ");
            let problem = format!("is `{architecture:.80}`, which is not supported; supported: {known}");
            return Err(metadata.error("general.architecture", problem));
        };
        if let Some(key) = metadata.entries.keys().find(|key| key.starts_with("prism.")) {
            return Err(
                metadata.error(key, "says that the weights need a transform of their inputs, which is not supported")
            );
        }
        Ok(Keys { metadata, family, read: RefCell::default() })
    }

    fn name(&self, key: &str) -> String {
        format!("{}.{key}", self.family.name)
    }

    fn value(&self, key: &str) -> Option<&'a Value> {
        let value = self.metadata.entries.get(&self.name(key)).filter(|_| self.family.may_have(key))?;
        self.read.borrow_mut().insert(key.into());
        Some(value)
    }

    pub fn has(&self, key: &str) -> bool {
        self.value(key).is_some()
    }

    pub fn is_list(&self, key: &str) -> bool {
        matches!(self.value(key), Some(Value::Array(_)))
    }

    pub fn get<T: FromValue<'a>>(&self, key: &str) -> Result<Option<T>> {
        self.value(key).map_or(Ok(None), |_| self.metadata.get(&self.name(key)))
    }

    pub fn refuse<T>(&self, key: &str, problem: impl Display) -> Result<T> {
        Err(self.metadata.error(&self.name(key), problem))
    }

    /// A whole number, or a flag as 0 or 1. It is given once, or in a list of which this takes entry `index`.
    pub fn entry(&self, key: &str, index: usize) -> Result<Option<usize>> {
        let Some(value) = self.value(key) else { return Ok(None) };
        let entry = if let Value::Array(list) = value { list.get(index) } else { Some(value.clone()) };
        match entry {
            None => self.refuse(key, format!("has no entry {index}")),
            Some(Value::Bool(flag)) => Ok(Some(flag.into())),
            Some(entry) => match usize::from_value(&entry) {
                None => self.refuse(key, format!("should be a whole number, not {:.80}", entry.to_string())),
                number => Ok(number),
            },
        }
    }

    /// All entries of a list of whole numbers. It is empty if the key is missing.
    pub fn list(&self, key: &str) -> Result<Vec<usize>> {
        let len = match self.value(key) {
            Some(Value::Array(list)) => (0..MAX_HEADS).take_while(|&index| list.get(index).is_some()).count(),
            value => value.into_iter().count(),
        };
        (0..len).filter_map(|index| self.entry(key, index).transpose()).collect()
    }

    pub fn count(&self, key: &str, range: RangeInclusive<usize>, default: Option<usize>) -> Result<usize> {
        self.within(key, range, self.get(key)?.or(default))
    }

    /// A count that may be given for each layer.
    pub fn count_in(
        &self,
        layer: usize,
        key: &str,
        range: RangeInclusive<usize>,
        default: Option<usize>,
    ) -> Result<usize> {
        self.within(key, range, self.entry(key, layer)?.or(default))
    }

    fn within(&self, key: &str, range: RangeInclusive<usize>, count: Option<usize>) -> Result<usize> {
        match count {
            None => self.refuse(key, "is missing"),
            Some(count) if range.contains(&count) => Ok(count),
            Some(count) => self.refuse(key, format!("is {count}, outside {} to {}", range.start(), range.end())),
        }
    }

    /// Like [`Keys::count`], for a size that has no default and is a multiple of `step`.
    pub fn multiple(&self, key: &str, step: usize, most: usize) -> Result<usize> {
        match self.count(key, step..=most, None)? {
            count if count.is_multiple_of(step) => Ok(count),
            count => self.refuse(key, format!("is {count}, not a multiple of {step}")),
        }
    }

    /// Writers store 0 for a factor that does not apply.
    pub fn optional_factor(&self, key: &str) -> Result<Option<f32>> {
        match self.get::<f32>(key)? {
            None | Some(0.0) => Ok(None),
            Some(factor) if factor.is_finite() && factor > 0.0 => Ok(Some(factor)),
            Some(factor) => self.refuse(key, format!("is {factor}, not a positive number")),
        }
    }

    pub fn factor(&self, key: &str, default: f32) -> Result<f32> {
        Ok(self.optional_factor(key)?.unwrap_or(default))
    }

    /// Tells of the keys that have changed nothing, though they look as if they should.
    pub fn warn_of_unread(&self) {
        let prefix = self.name("");
        let is_descriptive = |key: &str| DESCRIPTIVE.iter().any(|start| key.starts_with(start));
        for key in self.metadata.entries.keys().filter_map(|key| key.strip_prefix(&prefix)) {
            if !self.read.borrow().contains(key) && !is_descriptive(key) {
                log::warn!(
                    "{}",
                    self.metadata.error(&format!("{prefix}{key:.80}"), "means nothing for this family, and is ignored")
                );
            }
        }
    }
}
