//! Models by name: `hf:OWNER/REPO[:QUANT]` from the Hugging Face hub, through its standard cache.

mod cache;
mod choose;
mod client;
mod header;
mod http;
mod place;

use std::fs;
use std::path::PathBuf;

use cache::HubCache;
pub use choose::DEFAULT_QUANT;
use choose::{Choice, Listing, checkpoint, choose};
use client::{Client, Entry, failure};
pub use place::Hub;

use crate::Result;
use crate::formats::gguf::Gguf;
use crate::formats::safetensors;
use crate::os::disk::make_once;
use crate::progress::Progress;
use crate::sources::convert::{Recipe, config, convert};

impl Hub {
    /// The GGUF for `OWNER/REPO[:QUANT]`. The network is used only if it is not already here, whole.
    pub fn resolve(&self, name: &str, progress: Progress) -> Result<PathBuf> {
        let (repo, quant) = parse(name)?;
        // With no type named, a cached file of another type serves only if the hub cannot be asked.
        let cached = match self.cached(repo, quant.or(Some(DEFAULT_QUANT)), progress) {
            Some(Ok(path)) if Gguf::open(&path).is_ok() => return Ok(path),
            absent_or_damaged => absent_or_damaged,
        };
        match Client::new(self, repo).list() {
            Ok(listing) => self.fetch(repo, quant, listing, progress),
            Err(error) => cached.or_else(|| self.cached(repo, quant, progress)).unwrap_or(Err(error)),
        }
    }

    fn cached(&self, repo: &str, quant: Option<&str>, progress: Progress) -> Option<Result<PathBuf>> {
        let cache = HubCache::new(&self.cache, repo);
        let recipe = quant.and_then(|quant| quant.parse::<Recipe>().ok());
        let in_snapshot = |commit: String| Some((choose(&cache.files(&commit), quant).ok()?, commit));
        if let Some((choice, commit)) = cache.commits().into_iter().find_map(in_snapshot) {
            return Some(self.finish(repo, &commit, choice, progress));
        }
        // A conversion outlives its checkpoint, which users may delete.
        let files = fs::read_dir(self.converted.join(repo)).ok()?.flatten().map(|file| file.path());
        let ending = format!("-{}.gguf", recipe?);
        let matching = files.filter(|path| path.to_string_lossy().ends_with(&ending));
        matching.max_by_key(|path| path.metadata().and_then(|file| file.modified()).ok()).map(Ok)
    }

    /// The GGUF for `OWNER/REPO[:QUANT]` at the hub's newest commit.
    pub fn pull(&self, name: &str, progress: Progress) -> Result<PathBuf> {
        let (repo, quant) = parse(name)?;
        self.fetch(repo, quant, Client::new(self, repo).list()?, progress)
    }

    /// The folder with the safetensors checkpoint of `OWNER/REPO`, fetched if it is not already here.
    pub fn checkpoint(&self, name: &str, progress: Progress) -> Result<PathBuf> {
        let (repo, None) = parse(name)? else { return Err(failure(name, "a checkpoint is named without a type")) };
        let cache = HubCache::new(&self.cache, repo);
        let cached = cache.commits().into_iter().find(|commit| checkpoint(&cache.files(commit)).is_ok());
        let cached = cached.map(|commit| cache.snapshot(&commit));
        if let Some(folder) = cached.as_ref().filter(|folder| safetensors::open(folder).is_ok()) {
            return Ok(folder.clone());
        }
        let (commit, entries) = match Client::new(self, repo).list() {
            Ok(listing) => listing,
            Err(error) => return cached.ok_or(error),
        };
        let files = checkpoint(&listing(&entries)).map_err(|lack| failure(repo, lack))?;
        self.download(repo, &commit, &entries, &files, progress)?;
        Ok(cache.snapshot(&commit))
    }

    fn fetch(
        &self,
        repo: &str,
        quant: Option<&str>,
        (commit, entries): (String, Vec<Entry>),
        progress: Progress,
    ) -> Result<PathBuf> {
        let choice = choose(&listing(&entries), quant).map_err(|lack| failure(repo, lack))?;
        self.download(repo, &commit, &entries, choice.files(), progress)?;
        self.finish(repo, &commit, choice, progress)
    }

    fn download(
        &self,
        repo: &str,
        commit: &str,
        entries: &[Entry],
        files: &[String],
        progress: Progress,
    ) -> Result<()> {
        let cache = HubCache::new(&self.cache, repo);
        let client = Client::new(self, repo);
        let wanted: Vec<_> = files.iter().filter_map(|file| entries.iter().find(|entry| &entry.path == file)).collect();
        let missing = Vec::from_iter(wanted.iter().copied().filter(|entry| !cache.has(commit, entry)));
        cache.ensure_room(&missing)?;
        if files[0] == "config.json" {
            // A model that cannot be converted is refused before its weights are fetched.
            cache.fill(&client, commit, &wanted[..1], &mut |_, _, _| ())?;
            config::read(&cache.snapshot(commit))?;
        } else if !missing.is_empty() {
            header::check(&client, commit, &wanted)?;
        }
        cache.fill(&client, commit, &wanted, progress)
    }

    /// The path of a choice whose files are all in the cache, after converting it if need be.
    fn finish(&self, repo: &str, commit: &str, choice: Choice, progress: Progress) -> Result<PathBuf> {
        let snapshot = HubCache::new(&self.cache, repo).snapshot(commit);
        match choice {
            Choice::Gguf(shards) => Ok(snapshot.join(&shards[0])),
            Choice::Checkpoint(_, recipe) => {
                let path = self.converted_path(repo, commit, recipe);
                make_once(&path, || convert(&snapshot, &path, repo, recipe, progress, &false.into()))?;
                Ok(path)
            }
        }
    }

    fn converted_path(&self, repo: &str, commit: &str, recipe: Recipe) -> PathBuf {
        self.converted.join(repo).join(format!("{}-{recipe}.gguf", &commit[..12]))
    }
}

/// What follows `hf:`, if `spec` starts with that.
pub fn name_in(spec: &str) -> Option<&str> {
    spec.split_once(':').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("hf")).map(|(_, name)| name)
}

fn listing(entries: &[Entry]) -> Listing {
    entries.iter().map(|entry| (entry.path.clone(), entry.size)).collect()
}

/// Splits `OWNER/REPO[:QUANT]`. The names become parts of paths and addresses, so they are held to the hub's rules.
fn parse(name: &str) -> Result<(&str, Option<&str>)> {
    let (repo, quant) = name.split_once(':').map_or((name, None), |(repo, quant)| (repo, Some(quant)));
    let is_name = |part: &str| {
        part.starts_with(|first: char| first != '.')
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    match repo.split_once('/') {
        Some((owner, model)) if is_name(owner) && is_name(model) && quant != Some("") => Ok((repo, quant)),
        _ => Err(failure(name, "expected hf:OWNER/REPO or hf:OWNER/REPO:QUANT")),
    }
}
