//! What happened inside a forward pass, as `logits --operations` writes it. Other builds write it too.
//!
//! The first line is a [`Header`] in JSON. Each record after it is four little-endian `u32` (position, layer, an index
//! into the header's `kinds`, and a count) and that many 32-bit words.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytemuck::Pod;
use particle_engine::{Error, Observer, Operation, Plan, Result, Session};
use particle_kernels::{AttentionShape, Device, PAGE};
use rand::SeedableRng;
use rand_xoshiro::Xoshiro256PlusPlus;
use serde::{Deserialize, Serialize};

use crate::os::FileExt;
use crate::{At, checksum, to_json};

const VERSION: u32 = 1;
const MAX_HEADER_BYTES: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    /// The router's is its ranking. That and the n-grams' gate are there for every position.
    Output(Operation),
    /// What later positions need of `qkv`'s output, at every position: all but attention's queries.
    KeysValues,
    /// The experts that the router chose, as `u32`, at every position.
    Picks,
}

impl Kind {
    fn all() -> impl Iterator<Item = Kind> {
        Operation::ALL.iter().copied().map(Kind::Output).chain([Kind::KeysValues, Kind::Picks])
    }

    fn name(self) -> &'static str {
        match self {
            Kind::Output(operation) => operation.name(),
            Kind::KeysValues => "keys-values",
            Kind::Picks => "picks",
        }
    }
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Header {
    version: u32,
    kinds: Vec<String>,
    /// With `auto` resolved.
    pub settings: BTreeMap<String, String>,
    pub footprint: Footprint,
}

/// What a session takes of the machine, in bytes.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Footprint {
    pub is_streamed: bool,
    pub host: u64,
    /// The part of `host` that sessions of one model share.
    pub shared: u64,
    /// What it takes of a GPU, and what the GPU had to give.
    pub gpu: u64,
    pub gpu_budget: u64,
}

impl Footprint {
    pub(crate) fn of(plan: &Plan) -> Footprint {
        let on_gpu = |bytes| if plan.device == Device::Cpu { 0 } else { bytes };
        Footprint {
            is_streamed: plan.slots.is_some(),
            host: plan.host_bytes(),
            shared: plan.shared_bytes(),
            gpu: on_gpu(plan.total()),
            gpu_budget: on_gpu(plan.budget),
        }
    }
}

/// At most `most` of the prompt's positions and as many of the steps': the last, the first and a seeded choice of the
/// others. An even spacing could keep missing one place in a kernel's tile.
pub fn sample_positions(prompt: usize, steps: usize, most: usize) -> BTreeSet<usize> {
    let mut random = Xoshiro256PlusPlus::seed_from_u64(0);
    let mut positions = BTreeSet::new();
    for phase in [0..prompt, prompt..prompt + steps].into_iter().filter(|phase| !phase.is_empty()) {
        let between = phase.len().saturating_sub(2);
        let others = rand::seq::index::sample(&mut random, between, between.min(most.saturating_sub(2)));
        let others = others.into_iter().map(|index| phase.start + 1 + index);
        positions.extend([phase.end - 1, phase.start].into_iter().chain(others).take(most));
    }
    positions
}

/// A copy writes to the same file.
#[derive(Clone)]
pub struct Recorder(Arc<Mutex<Writer>>);

struct Writer {
    path: PathBuf,
    file: BufWriter<File>,
    positions: BTreeSet<usize>,
    /// Of each layer.
    query_widths: Vec<usize>,
    pinned: Option<Recording>,
    /// An observer has no way to return an error.
    first_error: Option<Error>,
}

impl Recorder {
    /// Records all operations at `positions`, and the routing everywhere. With `pinned`, the session repeats that
    /// recording's picks, while its own are what is recorded.
    pub fn attach(
        session: &mut Session,
        path: &Path,
        positions: BTreeSet<usize>,
        pinned: Option<Recording>,
    ) -> Result<Recorder> {
        let header = Header {
            version: VERSION,
            kinds: Kind::all().map(|kind| kind.name().into()).collect(),
            settings: session.settings().pairs().into_iter().collect(),
            footprint: Footprint::of(session.plan()),
        };
        let mut file = BufWriter::with_capacity(1 << 20, File::create(path).at(path)?);
        writeln!(file, "{}", to_json(&header)).at(path)?;
        let mixers = session.model().config.shape.mixers.iter();
        let query_widths = mixers.map(|mixer| mixer.attention().map_or(0, AttentionShape::query_width)).collect();
        let writer = Writer { path: path.into(), file, positions, query_widths, pinned, first_error: None };
        let recorder = Recorder(Arc::new(Mutex::new(writer)));
        session.set_observer(Some(Box::new(recorder.clone())));
        Ok(recorder)
    }

    pub fn finish(self) -> Result<()> {
        let writer = &mut *self.writer();
        writer.first_error.take().map_or_else(|| writer.file.flush().at(&writer.path), Err)
    }

    fn writer(&self) -> MutexGuard<'_, Writer> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Writer {
    fn store<T: Pod>(&mut self, position: usize, layer: usize, kind: Kind, words: &[T]) {
        let kind = Kind::all().position(|other| other == kind).expect("all kinds are listed");
        let head = [position, layer, kind, words.len()].map(|field| field as u32);
        for bytes in [bytemuck::cast_slice(&head), bytemuck::cast_slice(words)] {
            if let Err(error) = self.file.write_all(bytes).at(&self.path) {
                self.first_error.get_or_insert(error);
            }
        }
    }
}

impl Observer for Recorder {
    fn operation(&mut self, position: usize, layer: usize, operation: Operation, values: &[f32]) {
        let writer = &mut *self.writer();
        // Such a row is as long as its batch's longest sequence makes it.
        let values = if operation == Operation::Selection { &values[..=position / PAGE] } else { values };
        let is_needed_later = operation == Operation::NgramGate && !writer.positions.is_empty();
        if operation == Operation::Router || is_needed_later || writer.positions.contains(&position) {
            writer.store(position, layer, Kind::Output(operation), values);
        }
        if operation == Operation::Qkv && !writer.positions.is_empty() {
            writer.store(position, layer, Kind::KeysValues, &values[writer.query_widths[layer]..]);
        }
    }

    fn routing(&mut self, position: usize, layer: usize, ranking: &[f32], picks: &mut [u32]) {
        let writer = &mut *self.writer();
        writer.store(position, layer, Kind::Picks, picks);
        let Some(recording) = writer.pinned.as_ref().filter(|pinned| pinned.has(position, layer, Kind::Picks)) else {
            return;
        };
        match recording.read::<u32>(position, layer, Kind::Picks) {
            Ok(pinned) if pinned.len() >= picks.len() && pinned.iter().all(|&pick| (pick as usize) < ranking.len()) => {
                picks.copy_from_slice(&pinned[..picks.len()]);
            }
            Ok(_) => {}
            Err(error) => drop(writer.first_error.get_or_insert(error)),
        }
    }
}

/// Only the records' places are kept in memory.
pub struct Recording {
    pub header: Header,
    path: PathBuf,
    file: File,
    /// Where the records begin.
    start: u64,
    /// By position, layer and kind: the offset and count of the words.
    places: HashMap<(usize, usize, Kind), (u64, usize)>,
}

impl Recording {
    pub fn open(path: &Path) -> Result<Recording> {
        let file = File::open(path).at(path)?;
        let mut reader = BufReader::with_capacity(512, &file);
        let mut line = Vec::new();
        let start = reader.by_ref().take(MAX_HEADER_BYTES).read_until(b'\n', &mut line).at(path)? as u64;
        let header: Header = serde_json::from_slice(&line)
            .map_err(|cause| Error::file(path, format!("is not a recording of operations: {cause}")))?;
        if header.version != VERSION {
            return Err(Error::file(
                path,
                format!("is a recording of version {}; this build reads {VERSION}", header.version),
            ));
        }
        let kinds = Vec::from_iter(header.kinds.iter().map(|name| Kind::all().find(|kind| kind.name() == name)));
        let length = file.metadata().at(path)?.len();
        let mut places = HashMap::new();
        let mut offset = start;
        while offset < length {
            let mut head = [0u32; 4];
            reader.read_exact(bytemuck::cast_slice_mut(&mut head)).at(path)?;
            let [position, layer, kind, count] = head.map(|field| field as usize);
            offset += size_of_val(&head) as u64;
            if let Some(&Some(kind)) = kinds.get(kind) {
                places.insert((position, layer, kind), (offset, count));
            }
            offset += 4 * count as u64;
            reader.seek_relative(4 * count as i64).at(path)?;
        }
        if offset > length {
            return Err(Error::file(path, "is cut short"));
        }
        Ok(Recording { header, path: path.into(), file, start, places })
    }

    pub fn has(&self, position: usize, layer: usize, kind: Kind) -> bool {
        self.places.contains_key(&(position, layer, kind))
    }

    /// The positions and layers that have `kind`, in that order.
    pub fn list(&self, kind: Kind) -> BTreeSet<(usize, usize)> {
        self.places.keys().filter(|place| place.2 == kind).map(|place| (place.0, place.1)).collect()
    }

    pub fn read<T: Pod>(&self, position: usize, layer: usize, kind: Kind) -> Result<Vec<T>> {
        let &(offset, count) = self.places.get(&(position, layer, kind)).ok_or_else(|| {
            Error::file(&self.path, format!("it lacks `{}` of layer {layer} at position {position}", kind.name()))
        })?;
        let mut words = vec![T::zeroed(); count];
        self.file.read_exact_at(bytemuck::cast_slice_mut(&mut words), offset).at(&self.path)?;
        Ok(words)
    }

    /// Of the records alone, so equal for two arms that computed the same bits everywhere.
    pub fn checksum(&self) -> Result<String> {
        (&self.file).seek(io::SeekFrom::Start(self.start)).and_then(|_| checksum(&self.file)).at(&self.path)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sample_holds_both_ends_of_both_phases() {
        assert_eq!(Vec::from_iter(sample_positions(3, 1, 80)), [0, 1, 2, 3]);
        assert_eq!(Vec::from_iter(sample_positions(1000, 500, 2)), [0, 999, 1000, 1499]);
        assert!(sample_positions(9, 9, 0).is_empty());
        let sample = sample_positions(4096, 0, 80);
        assert_eq!(sample.len(), 80);
        assert_eq!(BTreeSet::from_iter(sample.iter().map(|position| position % 8)).len(), 8);
    }
}
