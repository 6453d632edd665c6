//! A sequence as a file.
//!
//! After [`MAGIC`] come little-endian `u64`: the version, a hash of the model and kernels, the number of tokens, and the
//! number of places that it can go on from. Then the tokens as `u32`, and the full KV pages. Each place has its number
//! of tokens and its first window page, then those pages and its recurrent state. An XXH3-64 of all that ends the file.

use std::io::{self, Read, Write};
use std::sync::Arc;

use particle_kernels::{PAGE, PageKind};
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use super::pages::Page;
use super::sequence::{Recent, Sequence};
use super::steps::Runner;
use crate::{Error, Result};

const MAGIC: &[u8; 16] = b"particle tokens\n";
const VERSION: u64 = 1;
/// The settings that a page's bits depend on.
const ARITHMETIC: [&str; 8] =
    ["backend", "activations", "projection", "ffn-vector", "attention", "kv-type", "active-experts", "route-policy"];

/// A stream, and the hash of what has passed.
struct Hashed<S> {
    stream: S,
    hash: Xxh3,
}

fn refusal(problem: impl std::fmt::Display) -> Error {
    Error::Invalid(format!("the saved sequence {problem}"))
}

impl<W: Write> Hashed<W> {
    fn put(&mut self, bytes: &[u8]) -> Result<()> {
        self.hash.update(bytes);
        self.stream.write_all(bytes).map_err(|cause| refusal(format!("cannot be written: {cause}")))
    }
}

impl<R: Read> Hashed<R> {
    fn fill(&mut self, bytes: &mut [u8]) -> Result<()> {
        self.stream.read_exact(bytes).map_err(|cause| match cause.kind() {
            io::ErrorKind::UnexpectedEof => refusal("is cut short"),
            _ => refusal(format!("cannot be read: {cause}")),
        })?;
        self.hash.update(bytes);
        Ok(())
    }

    fn numbers<const N: usize>(&mut self) -> Result<[usize; N]> {
        let mut numbers = [0; N];
        self.fill(bytemuck::cast_slice_mut(&mut numbers)).map(|()| numbers)
    }
}

impl Runner {
    /// Differs between runners that cannot load each other's sequences.
    pub fn saved_identity(&self) -> Result<u64> {
        if let Some(&identity) = self.saved_identity.get() {
            return Ok(identity);
        }
        let mut settings = self.settings.pairs();
        settings.retain(|(name, _)| ARITHMETIC.contains(&name.as_str()));
        let text = format!("{} {} {settings:?}", env!("CARGO_PKG_VERSION"), self.model.identity()?);
        Ok(*self.saved_identity.get_or_init(|| xxh3_64(text.as_bytes())))
    }

    /// Writes a sequence, with its last prompt's checkpoint.
    pub fn save(&mut self, sequence: &Sequence, out: &mut impl Write) -> Result<()> {
        if !sequence.is_in(&self.pages) {
            return Err(Error::Invalid("a sequence belongs to another runner".into()));
        }
        let mut out = Hashed { stream: out, hash: Xxh3::new() };
        let (full, places) = sequence.contents();
        out.put(MAGIC)?;
        out.put(bytemuck::cast_slice(&[
            VERSION,
            self.saved_identity()?,
            sequence.tokens().len() as u64,
            places.len() as u64,
        ]))?;
        out.put(bytemuck::cast_slice(sequence.tokens()))?;
        for page in full {
            out.put(self.backend.read_page(PageKind::Full, page.number)?)?;
        }
        for place in places {
            out.put(bytemuck::cast_slice(&[place.len, place.first]))?;
            for page in place.window.iter().chain(&place.state) {
                out.put(self.backend.read_page(page.kind, page.number)?)?;
            }
        }
        out.put(&out.hash.digest().to_le_bytes())
    }

    /// Reads what [`Runner::save`] wrote for the same model and kernels.
    pub fn load(&mut self, input: &mut impl Read) -> Result<Sequence> {
        let mut input = Hashed { stream: input, hash: Xxh3::new() };
        let mut magic = [0; MAGIC.len()];
        input.fill(&mut magic)?;
        let [version, identity, len, places] = input.numbers()?;
        match version as u64 {
            _ if magic != *MAGIC => return Err(refusal("is not one: it starts with other bytes")),
            VERSION if identity as u64 == self.saved_identity()? => {}
            VERSION => return Err(refusal("is of another model, or of other kernels or settings")),
            _ => return Err(refusal(format!("has version {version}; this build reads {VERSION}"))),
        }
        if len > self.plan.context || !(1..=2).contains(&places) {
            return Err(refusal(format!(
                "of {len} tokens is damaged, or longer than the context of {}",
                self.plan.context
            )));
        }
        let mut tokens = vec![0u32; len];
        input.fill(bytemuck::cast_slice_mut(&mut tokens))?;
        let full = self.load_pages(&mut input, PageKind::Full, len.div_ceil(PAGE))?;
        let places = (0..places).map(|_| self.load_place(&mut input, len)).collect::<Result<Vec<_>>>()?;
        let expected = input.hash.digest();
        if input.numbers()? != [expected as usize] || places[0].len != len {
            return Err(refusal("is damaged: its checksum differs"));
        }
        Ok(self.sequence().with_contents(tokens, full, places))
    }

    fn load_place(&mut self, input: &mut Hashed<impl Read>, most: usize) -> Result<Recent> {
        let shape = &self.model.config.shape;
        let has_state = shape.state_len() > 0;
        let window = shape.window();
        let [len, first] = input.numbers()?;
        if len > most || first > window.map_or(0, |window| (len + 1).saturating_sub(window) / PAGE) {
            return Err(refusal("is damaged: a checkpoint lies outside it"));
        }
        let window = self.load_pages(input, PageKind::Window, window.map_or(0, |_| len.div_ceil(PAGE) - first))?;
        let state = self.load_pages(input, PageKind::State, usize::from(has_state && len > 0))?.pop();
        Ok(Recent { len, window, first, state })
    }

    fn load_pages(&mut self, input: &mut Hashed<impl Read>, kind: PageKind, count: usize) -> Result<Vec<Arc<Page>>> {
        let mut counts = self.pages.in_use();
        counts[kind as usize] += count;
        let needed = self.plan.in_full_pages(counts);
        self.check_room(needed)?;
        self.lend_slots(0, needed)?;
        let mut load = |_| {
            let page = self.pages.take(&mut *self.backend, kind, None)?;
            let mut bytes = vec![0; self.plan.bytes_by_kind[kind as usize] as usize];
            input.fill(&mut bytes)?;
            self.backend.write_page(kind, page.number, &bytes)?;
            Ok(page)
        };
        (0..count).map(&mut load).collect()
    }
}
