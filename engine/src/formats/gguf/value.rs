//! A GGUF file's metadata.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::PathBuf;

use super::cursor::{Cursor, Field, Parsed};
use crate::{Error, Result};

macro_rules! values {
    ($($variant:ident($type:ty) = $id:literal),*) => {
        #[derive(Clone, Debug, PartialEq)]
        pub enum Value { $($variant($type),)* Array(Array) }

        /// Arrays do not nest: the format allows it, but no model does it and llama.cpp refuses it.
        #[derive(Clone, Debug, PartialEq)]
        pub enum Array { $($variant(Vec<$type>)),* }

        $(
            impl From<$type> for Value {
                fn from(value: $type) -> Value { Value::$variant(value) }
            }

            impl From<Vec<$type>> for Value {
                fn from(values: Vec<$type>) -> Value { Value::Array(Array::$variant(values)) }
            }
        )*

        impl Array {
            pub fn get(&self, index: usize) -> Option<Value> {
                match self { $(Array::$variant(values) => values.get(index).cloned().map(Value::$variant)),* }
            }
        }

        impl Value {
            pub(super) fn read(cursor: &mut Cursor) -> Parsed<Value> {
                match u32::read(cursor)? {
                    $($id => Field::read(cursor).map(Value::$variant),)*
                    ARRAY => match u32::read(cursor)? {
                        $($id => cursor.list().map(|values| Value::Array(Array::$variant(values))),)*
                        id => Err(format!("an array has the unsupported element type {id}")),
                    },
                    id => Err(format!("the value type {id} is unknown")),
                }
            }

            pub(super) fn write(&self, out: &mut impl Write) -> io::Result<()> {
                match self {
                    $(Value::$variant(value) => u32::write(&$id, out).and_then(|()| Field::write(value, out)),)*
                    $(Value::Array(Array::$variant(values)) => {
                        [ARRAY, $id].iter().try_for_each(|id| id.write(out))?;
                        (values.len() as u64).write(out)?;
                        values.iter().try_for_each(|value| Field::write(value, out))
                    })*
                }
            }
        }

        impl std::fmt::Display for Value {
            fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                match self {
                    $(Value::$variant(value) => write!(formatter, "{value:?}"),)*
                    $(Value::Array(Array::$variant(values)) => {
                        write!(formatter, "{} × {}", values.len(), stringify!($type))
                    })*
                }
            }
        }
    };
}

const ARRAY: u32 = 9;

values!(
    U8(u8) = 0,
    I8(i8) = 1,
    U16(u16) = 2,
    I16(i16) = 3,
    U32(u32) = 4,
    I32(i32) = 5,
    F32(f32) = 6,
    Bool(bool) = 7,
    String(String) = 8,
    U64(u64) = 10,
    I64(i64) = 11,
    F64(f64) = 12
);

impl From<&str> for Value {
    fn from(text: &str) -> Value {
        Value::String(text.into())
    }
}

/// A type that [`Metadata::get`] can return.
pub trait FromValue<'a>: Sized {
    const EXPECTED: &'static str;
    fn from_value(value: &'a Value) -> Option<Self>;
}

macro_rules! from_value {
    ($($type:ty, $expected:literal, { $($pattern:pat => $result:expr),* })*) => {$(
        impl<'a> FromValue<'a> for $type {
            const EXPECTED: &'static str = $expected;

            fn from_value(value: &'a Value) -> Option<Self> {
                match value { $($pattern => $result,)* _ => None }
            }
        }
    )*};
}

from_value! {
    usize, "a whole number", {
        &Value::U8(n) => Some(n.into()), &Value::U16(n) => Some(n.into()),
        &Value::U32(n) => n.try_into().ok(), &Value::U64(n) => n.try_into().ok(),
        &Value::I8(n) => n.try_into().ok(), &Value::I16(n) => n.try_into().ok(),
        &Value::I32(n) => n.try_into().ok(), &Value::I64(n) => n.try_into().ok()
    }
    f32, "a number", { &Value::F32(x) => Some(x), &Value::F64(x) => Some(x as f32) }
    bool, "true or false", { &Value::Bool(flag) => Some(flag) }
    &'a str, "text", { Value::String(text) => Some(text) }
    &'a [String], "a list of text", { Value::Array(Array::String(list)) => Some(list) }
    &'a [f32], "a list of f32", { Value::Array(Array::F32(list)) => Some(list) }
    &'a [i32], "a list of i32", {
        Value::Array(Array::I32(list)) => Some(list), Value::Array(Array::U32(list)) => Some(bytemuck::cast_slice(list))
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Metadata {
    /// The file to name in errors.
    pub path: PathBuf,
    pub entries: BTreeMap<String, Value>,
}

impl Metadata {
    pub fn set(&mut self, key: impl Into<String>, value: impl Into<Value>) {
        self.entries.insert(key.into(), value.into());
    }

    /// `None` if the key is missing; an error if its value has another type.
    pub fn get<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<Option<T>> {
        let convert = |value| {
            T::from_value(value)
                .ok_or_else(|| self.error(key, format!("should be {}, not {:.80}", T::EXPECTED, value.to_string())))
        };
        self.entries.get(key).map(convert).transpose()
    }

    pub fn require<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| self.error(key, "is missing"))
    }

    /// "FILE: `key` problem".
    pub fn error(&self, key: &str, problem: impl std::fmt::Display) -> Error {
        Error::file(&self.path, format!("`{key}` {problem}"))
    }

    /// Of the tensor data and of each tensor.
    pub(super) fn alignment(&self) -> Result<usize> {
        match self.get::<usize>("general.alignment")?.unwrap_or(32) {
            alignment if alignment.is_power_of_two() && (4..=1 << 21).contains(&alignment) => Ok(alignment),
            other => Err(self.error("general.alignment", format!("is {other}, not a power of two from 4 to 2097152"))),
        }
    }
}
