//! The numbers, strings and lists that a header is made of.

use std::io::{self, Write};

const MAX_ARRAY_LEN: u64 = 1 << 22;

pub(super) struct Cursor<'a> {
    pub rest: &'a [u8],
    /// A field went past the end.
    pub ran_out: bool,
}

impl<'a> Cursor<'a> {
    pub fn take(&mut self, len: u64) -> Parsed<&'a [u8]> {
        self.rest.split_off(..len as usize).ok_or_else(|| self.too_long(len))
    }

    fn too_long(&mut self, len: u64) -> String {
        self.ran_out = true;
        format!("needs {len} bytes where the header has {} left; the file is truncated or damaged", self.rest.len())
    }

    pub fn count(&mut self, limit: u64, bytes_each: usize) -> Parsed<usize> {
        match u64::read(self)? {
            count if count > limit => Err(format!("the count {count} is above the limit of {limit}")),
            count if count * bytes_each as u64 > self.rest.len() as u64 => {
                Err(self.too_long(count * bytes_each as u64))
            }
            count => Ok(count as usize),
        }
    }

    pub fn list<T: Field>(&mut self) -> Parsed<Vec<T>> {
        (0..self.count(MAX_ARRAY_LEN, T::MIN_BYTES)?).map(|_| T::read(self)).collect()
    }
}

/// The error is the cause; the caller adds the file and the field.
pub(super) type Parsed<T> = std::result::Result<T, String>;

/// Something with a little-endian form in a GGUF header.
pub(super) trait Field: Sized {
    const MIN_BYTES: usize = size_of::<Self>();
    fn read(cursor: &mut Cursor) -> Parsed<Self>;
    fn write(&self, out: &mut impl Write) -> io::Result<()>;
}

macro_rules! numbers {
    ($($type:ty),*) => {$(
        impl Field for $type {
            fn read(cursor: &mut Cursor) -> Parsed<Self> {
                cursor.take(size_of::<Self>() as u64).map(bytemuck::pod_read_unaligned)
            }

            fn write(&self, out: &mut impl Write) -> io::Result<()> {
                out.write_all(&self.to_le_bytes())
            }
        }
    )*};
}
numbers!(u8, i8, u16, i16, u32, i32, u64, i64, f32, f64);

impl Field for bool {
    fn read(cursor: &mut Cursor) -> Parsed<bool> {
        Ok(u8::read(cursor)? != 0)
    }

    fn write(&self, out: &mut impl Write) -> io::Result<()> {
        u8::from(*self).write(out)
    }
}

impl Field for String {
    const MIN_BYTES: usize = 8;

    fn read(cursor: &mut Cursor) -> Parsed<String> {
        let len = u64::read(cursor)?;
        Ok(String::from_utf8_lossy(cursor.take(len)?).into_owned())
    }

    fn write(&self, out: &mut impl Write) -> io::Result<()> {
        (self.len() as u64).write(out)?;
        out.write_all(self.as_bytes())
    }
}
