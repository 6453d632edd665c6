//! One repository in the Hugging Face cache, whose layout other tools share:
//! `blobs/CHECKSUM` holds the bytes, `snapshots/COMMIT/PATH` links to them, and `refs/main` names a commit.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use sha2::digest::DynDigest;

use super::choose::Listing;
use super::client::{Client, Entry, is_digest};
use crate::os::disk::{create_folder, ensure_space, lock};
use crate::progress::Progress;
use crate::{Error, Result};

/// A download is given up once this many connections in a row have brought nothing.
const ATTEMPTS: usize = 3;

pub struct HubCache {
    folder: PathBuf,
    locks: PathBuf,
}

impl HubCache {
    pub fn new(root: &Path, repo: &str) -> Self {
        let name = format!("models--{}", repo.replace('/', "--"));
        Self { folder: root.join(&name), locks: root.join(".locks").join(name) }
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    /// The cached commits: that of `refs/main`, then the others, which may hold types fetched before it.
    pub fn commits(&self) -> Vec<String> {
        let main = fs::read_to_string(self.folder.join("refs/main")).unwrap_or_default();
        let mut commits: Vec<_> = names(&self.folder.join("snapshots")).filter(|name| is_digest(name)).collect();
        commits.sort_by_key(|commit| (commit != main.trim(), commit.clone()));
        commits
    }

    /// The files that a snapshot has.
    pub fn files(&self, commit: &str) -> Listing {
        let root = self.snapshot(commit);
        let mut files = Listing::new();
        let mut folders = vec![String::new()];
        while let Some(folder) = folders.pop() {
            for path in names(&root.join(&folder)).map(|name| format!("{folder}{name}")) {
                match root.join(&path) {
                    full if let Some(size) = size_of_file(&full) => drop(files.insert(path, size)),
                    full if !full.is_symlink() => folders.push(path + "/"),
                    _ => {}
                }
            }
        }
        files
    }

    /// Whether the snapshot has all the bytes of `entry`.
    pub fn has(&self, commit: &str, entry: &Entry) -> bool {
        size_of_file(&self.snapshot(commit).join(&entry.path)) == Some(entry.size)
    }

    /// Fails if the disk has no room for what is missing of `entries`.
    pub fn ensure_room(&self, entries: &[&Entry]) -> Result<()> {
        let blobs = self.folder.join("blobs");
        let lacking = entries.iter().map(|entry| {
            let blob = blobs.join(entry.checksum());
            let held = size_of_file(&blob).or_else(|| size_of_file(&blob.with_extension("incomplete")));
            entry.size.saturating_sub(held.unwrap_or(0))
        });
        create_folder(&blobs)?;
        ensure_space(&blobs, lacking.fold(0, u64::saturating_add))
    }

    /// Downloads what is missing of `entries`, and makes `commit` the main one.
    pub fn fill(&self, client: &Client, commit: &str, entries: &[&Entry], progress: Progress) -> Result<()> {
        let blobs = self.folder.join("blobs");
        let snapshot = self.snapshot(commit);
        let missing: Vec<_> = entries.iter().filter(|entry| !self.has(commit, entry)).collect();
        let total = missing.iter().fold(0u64, |total, entry| total.saturating_add(entry.size));
        create_folder(&blobs)?;
        let mut done = 0;
        for entry in missing {
            let blob = blobs.join(entry.checksum());
            let link = snapshot.join(&entry.path);
            let _lock = lock(&self.locks.join(format!("{}.lock", entry.checksum())))?;
            if size_of_file(&blob) != Some(entry.size) {
                let label = format!("fetching {}", client.repo);
                download(client, commit, entry, &blob, &mut |held| progress(&label, done + held, total))?;
            }
            done += entry.size;
            create_folder(link.parent().unwrap_or(&snapshot))?;
            let target = format!("{}blobs/{}", "../".repeat(2 + entry.path.matches('/').count()), entry.checksum());
            // What is already there led to the blob that was just mended, or is a damaged copy of it.
            if !self.has(commit, entry) {
                fs::remove_file(&link).ok();
                crate::os::symlink(target, &link).map_err(|error| Error::io(&link, error))?;
            }
        }
        let main = create_folder(&self.folder.join("refs"))?.join("main");
        fs::write(&main, commit).map_err(|error| Error::io(&main, error))
    }
}

/// Continues `BLOB.incomplete`, and gives it the blob's name once its checksum is right. A blob of the wrong
/// size counts as incomplete.
fn download(client: &Client, commit: &str, entry: &Entry, blob: &Path, progress: &mut dyn FnMut(u64)) -> Result<()> {
    let partial = blob.with_extension("incomplete");
    let on_disk = |error| Error::io(&partial, error);
    if blob.is_file() {
        fs::rename(blob, &partial).map_err(on_disk)?;
    }
    let mut file = File::options().read(true).append(true).create(true).open(&partial).map_err(on_disk)?;
    let mut digest: Box<dyn DynDigest> = match entry.checksum().len() {
        64 => Box::new(sha2::Sha256::default()),
        _ => Box::new(<sha1::Sha1 as sha1::Digest>::new_with_prefix(format!("blob {}\0", entry.size))),
    };
    let mut buffer = vec![0; 1 << 20];
    let mut held = 0;
    let mut failures = 0;
    while let count @ 1.. = file.read(&mut buffer).map_err(on_disk)? {
        digest.update(&buffer[..count]);
        held += count as u64;
        progress(held.min(entry.size));
    }
    let is_resumed = held > 0;
    while held < entry.size {
        let mut body = client.read(commit, entry, held..entry.size)?;
        let cause = loop {
            let count = match body.read(&mut buffer) {
                Ok(0) => break io::ErrorKind::UnexpectedEof.into(),
                Ok(count) => count,
                Err(error) => break error,
            };
            file.write_all(&buffer[..count]).map_err(on_disk)?;
            digest.update(&buffer[..count]);
            held += count as u64;
            failures = 0;
            progress(held);
        };
        failures += 1;
        if failures > ATTEMPTS {
            let Entry { path, size, .. } = entry;
            return Err(
                client.error(format!("{path} stopped at {held} of {size} bytes ({cause}); run again to resume"))
            );
        }
    }
    let found = hex::encode(digest.finalize());
    if !found.eq_ignore_ascii_case(entry.checksum()) {
        fs::remove_file(&partial).map_err(on_disk)?;
        if is_resumed {
            return download(client, commit, entry, blob, progress);
        }
        let path = &entry.path;
        let expected = entry.checksum();
        return Err(
            client.error(format!("{path} has checksum {found}, not {expected}; it was discarded, so run again"))
        );
    }
    file.sync_all().and_then(|()| fs::rename(&partial, blob)).map_err(on_disk)
}

fn size_of_file(path: &Path) -> Option<u64> {
    fs::metadata(path).ok().filter(fs::Metadata::is_file).map(|file| file.len())
}

fn names(folder: &Path) -> impl Iterator<Item = String> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().filter_map(|entry| entry.file_name().into_string().ok())
}
