//! The prefix cache on disk: a file for each long prompt, which outlasts the server.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use particle_engine::{Error, Result, Runner, Saved, Sequence, Size, common_prefix, disk};
use xxhash_rust::xxh3::xxh3_64;

const EXTENSION: &str = "prefix";
/// A file is written or read only to spare the computing of so many tokens.
const LEAST_GAIN: usize = 256;
/// Each file holds its whole prefix, so a conversation is written again only once it has grown by this part.
const GROWTH: usize = 8;
/// By this age, a partial file has lost its writer.
const ABANDONED: Duration = Duration::from_secs(3600);

struct Entry {
    path: PathBuf,
    tokens: Vec<u32>,
}

pub struct Folder {
    path: PathBuf,
    bound: Size,
    /// Starts the names of the files that this model and these kernels can load.
    tag: String,
    entries: Vec<Entry>,
}

impl Folder {
    pub fn open(path: &Path, bound: Size, runner: &Runner) -> Result<Folder> {
        let tag = format!("{:016x}-", runner.saved_identity()?);
        let mut folder = Folder { path: path.into(), bound, tag, entries: Vec::new() };
        for path in folder.evict(0)?.into_iter().filter(|path| name(path).starts_with(&folder.tag)) {
            match Saved::open(&path) {
                Ok(saved) => folder.entries.push(Entry { path, tokens: saved.notes }),
                Err(cause) => discard(&path, &cause),
            }
        }
        Ok(folder)
    }

    /// The sequence that has most in common with `prompt`, if that is much more than the `known` tokens.
    pub fn load(
        &mut self,
        prompt: &[u32],
        known: usize,
        runner: &mut Runner,
        make_room: impl FnOnce(usize) -> bool,
    ) -> Option<Sequence> {
        let (common, best) = self.best(prompt)?;
        if common < known + LEAST_GAIN || !make_room(self.entries[best].tokens.len()) {
            return None;
        }
        let path = self.entries[best].path.clone();
        match Saved::<Vec<u32>>::open(&path).and_then(|mut saved| saved.read(|input| runner.load(input))) {
            Ok(sequence) => {
                // The time orders evictions, and nothing else depends on it.
                let _ = File::open(&path).and_then(|file| file.set_modified(SystemTime::now()));
                Some(sequence)
            }
            Err(cause) => {
                discard(&self.entries.swap_remove(best).path, &cause);
                None
            }
        }
    }

    /// Writes `sequence` unless the folder has most of it. With `is_exact`, a longer one does not count.
    pub fn save(&mut self, sequence: &Sequence, is_exact: bool, runner: &mut Runner) {
        let tokens = sequence.tokens();
        let counts = |entry: &&Entry| !is_exact || tokens.starts_with(&entry.tokens);
        let known = self.entries.iter().filter(counts).map(|entry| common_prefix(&entry.tokens, tokens)).max();
        if tokens.len() - known.unwrap_or(0) >= LEAST_GAIN.max(tokens.len() / GROWTH)
            && let Err(cause) = self.write(sequence, runner)
        {
            log::warn!("a prefix was not saved: {cause}");
        }
    }

    /// The tokens in common, and the index of the entry. Of equals, the shortest is the quickest to read.
    fn best(&self, prompt: &[u32]) -> Option<(usize, usize)> {
        let matches = self.entries.iter().map(|entry| common_prefix(&entry.tokens, prompt)).zip(0..);
        matches.max_by_key(|&(common, index): &(usize, usize)| (common, usize::MAX - self.entries[index].tokens.len()))
    }

    fn write(&mut self, sequence: &Sequence, runner: &mut Runner) -> Result<()> {
        let tokens = sequence.tokens().to_vec();
        let plan = runner.plan();
        let most_bytes = (tokens.len().div_ceil(particle_kernels::PAGE) + plan.reserved_pages) as u64 * plan.page_bytes;
        if most_bytes > self.bound.0 {
            return Err(Error::file(
                &self.path,
                format!("it needs {}, beyond the bound of {}", Size(most_bytes), self.bound),
            ));
        }
        self.evict(most_bytes)?;
        disk::ensure_space(&self.path, most_bytes)?;
        let path = self.path.join(format!("{}{:016x}.{EXTENSION}", self.tag, xxh3_64(bytemuck::cast_slice(&tokens))));
        Saved::write(&path, &tokens, |out| runner.save(sequence, out))?;
        self.entries.push(Entry { path, tokens });
        self.evict(0).map(drop)
    }

    /// Removes the files that were used longest ago, of any model, until `room` bytes more fit. Returns the rest.
    fn evict(&mut self, room: u64) -> Result<Vec<PathBuf>> {
        let listing = fs::read_dir(&self.path).map_err(|cause| Error::io(&self.path, cause))?;
        let describe = |file: fs::DirEntry| {
            let metadata = file.metadata().ok()?;
            Some((metadata.modified().ok()?, metadata.len(), file.path()))
        };
        let mut files = Vec::from_iter(listing.flatten().filter_map(describe));
        files.sort_unstable();
        let mut total = room;
        let mut kept = Vec::new();
        for (used, bytes, path) in files.into_iter().rev() {
            let is_cached = is_cache_name(&name(&path));
            let is_partial = name(&path).starts_with(".sequence") && name(&path).ends_with(".partial");
            total += if is_cached { bytes } else { 0 };
            if is_cached && total <= self.bound.0 {
                kept.push(path);
            } else if is_cached || is_partial && used.elapsed().is_ok_and(|age| age > ABANDONED) {
                // Another server may have been quicker.
                let _ = fs::remove_file(path);
            }
        }
        self.entries.retain(|entry| kept.contains(&entry.path));
        Ok(kept)
    }
}

fn name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into()
}

/// Nothing else in the folder is ever removed.
fn is_cache_name(name: &str) -> bool {
    let is_hash = |part: &str| part.len() == 16 && u64::from_str_radix(part, 16).is_ok();
    matches!(name.split(['-', '.']).collect::<Vec<_>>()[..], [tag, hash, EXTENSION] if is_hash(tag) && is_hash(hash))
}

fn discard(path: &Path, cause: &Error) {
    log::warn!("a saved prefix is dropped: {cause}");
    let _ = fs::remove_file(path);
}
