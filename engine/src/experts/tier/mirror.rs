//! The `mirror` tier: a prepared copy of a pack's common weights and experts, checked against the pack's checksums.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use particle_kernels::Matrix;
use particle_kernels::grouping::Job;
use serde::{Deserialize, Serialize};

use super::folder::{Folder, QUICK_SUMS, RECEIPT};
use super::quick::QuickSums;
use super::request::{Request, SOURCE_NAME};
use crate::experts::health::{Health, lock};
use crate::experts::source::{ExpertId, Extent, Source, Unchecked};
use crate::formats::gguf::Gguf;
use crate::formats::pack::Pack;
use crate::formats::pack::blocks::BlockFile;
use crate::formats::pack::chunks::{self, Chunk};
use crate::formats::pack::manifest::{Part, describe, part_bytes};
use crate::os::mapped::MappedFile;
use crate::settings::Io;
use crate::{Error, Model, Result, Size, machine};

/// It is written last, and says which pack the folder holds a whole copy of.
#[derive(PartialEq, Serialize, Deserialize)]
pub struct Receipt {
    version: u32,
    /// [`Pack::identity`].
    pack: String,
    pub bytes: u64,
}

/// What a mirror of some model holds.
pub struct Contents<'a> {
    pub pack: &'a Pack,
    pub parts: Vec<Part>,
    pub receipt: Receipt,
}

impl Contents<'_> {
    pub fn of<'a>(model: &'a Model, request: &Request) -> Result<Contents<'a>> {
        let pack = model.pack.as_ref().ok_or_else(|| {
            Error::file(
                &model.gguf.metadata.path,
                "is a GGUF, but a mirror needs a pack; make one with `particle pack`",
            )
        })?;
        // Embeddings are read a row a token, unless they are also the output head.
        let is_tied = model.shard_of(&model.weights.head) == Part::Embeddings as usize;
        let parts: Vec<_> = Part::ALL.into_iter().filter(|&part| part != Part::Embeddings || is_tied).collect();
        let bytes: u64 = parts.iter().map(|&part| part_bytes(&pack.tensors, part)).sum();
        if bytes > request.cap {
            let cap = request.cap >> 20;
            let mib = bytes.div_ceil(1 << 20);
            let needs = format!("the mirror takes {bytes} bytes ({}), so it needs {mib}", Size(bytes));
            return Err(Error::Invalid(format!("`ssd-cache-mib`: {cap} is too little: {needs}")));
        }
        Ok(Contents { pack, parts, receipt: Receipt { version: 1, pack: pack.identity.clone(), bytes } })
    }

    pub fn has_receipt_in(&self, folder: &Folder) -> bool {
        let text = crate::read_text(folder.path.join(RECEIPT), 4096).unwrap_or_default();
        serde_json::from_str(&text).is_ok_and(|found: Receipt| found == self.receipt)
    }

    pub fn chunks(&self) -> Vec<Chunk> {
        let mut chunks = Chunk::all(&self.pack.tensors);
        chunks.retain(|chunk| self.parts.contains(&self.part_of(chunk)));
        chunks.sort_by_key(|chunk| (self.part_of(chunk) as usize, chunk.bytes.start));
        chunks
    }

    pub fn part_of(&self, chunk: &Chunk) -> Part {
        Part::ALL[self.pack.tensors[chunk.tensor].shard]
    }
}

struct Mirror {
    model: Arc<Model>,
    origin: Arc<dyn Source>,
    experts: BlockFile,
    /// Those of the experts, by their offset.
    pieces: BTreeMap<usize, Chunk>,
    sums: QuickSums,
    /// Whether reads leave their checks to [`Source::check`].
    defers: AtomicBool,
    /// Those reads, by the address that they filled, which is always a matrix's.
    unchecked: Mutex<HashMap<usize, (ExpertId, Extent)>>,
    cores: usize,
    repair: String,
    health: Health,
    _lease: Folder,
}

/// Verifies the mirror's common weights, and returns the model with them in place of the pack's.
pub fn open(model: &Model, request: &Request, origin: Arc<dyn Source>) -> Result<(Arc<Model>, Arc<dyn Source>)> {
    let contents = Contents::of(model, request)?;
    let pack = contents.pack;
    let paths =
        [&pack.path, &request.folder].map(|path| format!("'{}'", path.display().to_string().replace('\'', r"'\''")));
    let repair = format!("run `particle prepare-cache --model {} --ssd-cache {}`", paths[0], paths[1]);
    let unprepared = || Error::file(&request.folder, format!("holds no finished mirror of this pack; {repair}"));
    if !Folder::path_of(request).exists() {
        return Err(unprepared());
    }
    let folder = Folder::lease(request)?;
    if !contents.has_receipt_in(&folder) {
        return Err(unprepared());
    }

    let sums = QuickSums::open(pack.checksums()?, &folder.path.join(QUICK_SUMS));
    let damaged = |cause: Error| Error::Invalid(format!("the mirror is damaged: {cause}; to repair it, {repair}"));
    let (experts, common): (Vec<_>, Vec<_>) =
        contents.chunks().into_iter().partition(|it| contents.part_of(it) == Part::Experts);
    let mut files = model.gguf.files.clone();
    for &part in contents.parts.iter().filter(|&&part| part != Part::Experts) {
        let copy = MappedFile::open(&folder.path.join(part.file_name())).map_err(damaged)?;
        if copy.size() != files[part as usize].size() {
            return Err(damaged(Error::file(&copy.path, "has the wrong size")));
        }
        files[part as usize] = copy;
    }
    // Through the mapping, so that the pages that are checked are the pages that are used.
    let check = |chunk: &Chunk, _: &mut [u8]| {
        let tensor = &pack.tensors[chunk.tensor];
        let file = &files[contents.part_of(chunk) as usize];
        file.load(chunk.bytes.clone(), true);
        let matches = sums.matches(chunk, file.memory.bytes(chunk.bytes.clone()));
        matches
            .then_some(())
            .ok_or_else(|| Error::file(&file.path, format!("{} does not match its checksum", describe(tensor))))
    };
    chunks::pass(&common, check, |_, ()| Ok(())).map_err(damaged)?;

    let model = Model::of_pack(Gguf::new(model.gguf.metadata.clone(), pack.tensors.clone(), files)?, pack.clone())?;
    let mirror = Mirror {
        model: model.clone(),
        origin,
        experts: BlockFile::open(&folder.path.join(Part::Experts.file_name())).map_err(damaged)?,
        pieces: experts.iter().flat_map(Chunk::split).map(|piece| (piece.bytes.start, piece)).collect(),
        sums,
        defers: false.into(),
        unchecked: Mutex::default(),
        cores: machine::cores(),
        repair: format!("to repair the mirror, end this run and {repair}"),
        health: Health::default(),
        _lease: folder,
    };
    Ok((model, Arc::new(mirror)))
}

impl Mirror {
    /// The pieces of an extent that has been read into `bytes`.
    fn pieces<'a>(&'a self, extent: &Extent, bytes: &'a [u8]) -> impl Iterator<Item = (&'a Chunk, &'a [u8])> {
        let start = extent.start();
        self.pieces.range(extent.bytes.clone()).map(move |(offset, piece)| (piece, &bytes[offset - start..]))
    }

    fn first_damaged<'a>(&'a self, extent: &Extent, bytes: &'a [u8]) -> Option<&'a Chunk> {
        self.pieces(extent, bytes).find(|(piece, bytes)| !self.sums.matches(piece, bytes)).map(|found| found.0)
    }

    fn mismatch(&self) -> Error {
        Error::file(&self.experts.path, "its copy does not match its checksum")
    }

    /// Reads from the origin what the mirror could not supply.
    fn fall_back(&self, id: ExpertId, extent: &Extent, out: &mut [u8], cause: &Error) -> Result<&'static str> {
        self.health.damaged(id, cause, &self.repair);
        let name = self.origin.read(id, extent, out)?;
        let Some(piece) = self.first_damaged(extent, out) else { return Ok(name) };
        let problem = format!("{} is damaged here as in the mirror", describe(&self.model.gguf.tensors[piece.tensor]));
        Err(Error::file(&self.model.gguf.files[extent.shard].path, problem))
    }
}

impl Source for Mirror {
    fn read(&self, id: ExpertId, extent: &Extent, out: &mut [u8]) -> Result<&'static str> {
        self.health.count(|metrics| metrics.hits += u64::from(extent.span.start == 0));
        if let Err(cause) = self.experts.read(extent.bytes.clone(), out) {
            return self.fall_back(id, extent, out, &cause);
        }
        if self.defers.load(Ordering::Relaxed) {
            lock(&self.unchecked).insert(out.as_ptr().addr(), (id, extent.clone()));
        } else if self.first_damaged(extent, out).is_some() {
            return self.fall_back(id, extent, out, &self.mismatch());
        }
        Ok(SOURCE_NAME)
    }

    /// When kernels have every core, a read worker that hashes stalls them all at their next barrier. Hashing here
    /// also spares the wrong guesses, and leaves each expert in the processor's cache.
    fn check(&self, Unchecked { layer, jobs, pool, metrics }: Unchecked) -> Result<()> {
        self.defers.store(pool.threads() >= self.cores, Ordering::Relaxed);
        let matrices = jobs.iter().flat_map(|job| job.matrices().map(move |matrix| (job, matrix)));
        let unchecked = |(job, matrix): (&Job, &Matrix)| {
            let (id, extent) = lock(&self.unchecked).get(&matrix.bytes().as_ptr().addr())?.clone();
            let span = matrix.offset..matrix.offset + extent.span.len();
            (id == ExpertId { layer, expert: job.expert? }).then(|| (id, extent, matrix.memory.clone(), span))
        };
        let reads: Vec<_> = matrices.filter_map(unchecked).collect();

        let mut pieces = Vec::new();
        for (read, (_, extent, memory, span)) in reads.iter().enumerate() {
            pieces.extend(self.pieces(extent, memory.bytes(span.clone())).map(|(piece, bytes)| (read, piece, bytes)));
        }
        let mut damaged = vec![None; pieces.len()];
        pool.for_chunks(&mut damaged, 1, |index, damaged| {
            let (read, piece, bytes) = pieces[index];
            damaged[0] = (!self.sums.matches(piece, bytes)).then_some(read);
        });
        let damaged: HashSet<_> = damaged.into_iter().flatten().collect();

        for (read, (id, extent, memory, span)) in reads.iter().enumerate() {
            if damaged.contains(&read) {
                // SAFETY: the span's read is over, and no kernel has been given it yet.
                let name = self.fall_back(*id, extent, unsafe { memory.bytes_mut(span.clone()) }, &self.mismatch())?;
                *metrics.bytes_by_source.entry(name.into()).or_default() += extent.bytes.len() as u64;
            }
            lock(&self.unchecked).remove(&memory.bytes(span.clone()).as_ptr().addr());
        }
        Ok(())
    }

    fn io(&self) -> Io {
        self.origin.io()
    }

    fn health(&self) -> Option<&Health> {
        Some(&self.health)
    }
}
