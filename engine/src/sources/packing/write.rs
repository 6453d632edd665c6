//! Writes a pack so that a crash at any moment leaves either no pack and a journal to resume from, or a whole pack.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use super::Layout;
use crate::formats::pack::Pack;
use crate::formats::pack::blocks::{BlockFile, allocated, sync_folder, write_own};
use crate::formats::pack::chunks::{self, Checksum, Chunk, total_bytes};
use crate::formats::pack::journal::{self, Heading, Journal};
use crate::formats::pack::manifest::{
    self, Asset, CHECKSUMS, MANIFEST, MANIFEST_SUM, METADATA, Manifest, Part, TOKENIZER, describe,
};
use crate::progress::Progress;
use crate::{Error, Model, Result, disk};

const CHECKPOINT_BYTES: usize = 64 << 20;
/// Inside the staging folder.
const DRAFT: &str = "pack";
const RESTART: &str = "remove it to start again";

pub struct Outcome {
    pub pack: Pack,
    /// Payload that an earlier run had written.
    pub resumed_bytes: u64,
}

impl Layout {
    /// Fails unless the disk has room for what is left to write.
    pub fn check_space(&self, output: &Path) -> Result<()> {
        let output = absolute(output)?;
        let draft = journal::staging(&output).join(DRAFT);
        let held: u64 = Part::ALL.iter().map(|part| allocated(&draft.join(part.file_name()))).sum();
        // The journal holds the checksums a second time, and each small file is rounded up to blocks.
        let extra = self.manifest.checksums.bytes + (256 << 10);
        let folder = output.ancestors().skip(1).find(|folder| folder.exists()).unwrap_or(&output);
        disk::ensure_space(folder, (self.sizes().total + extra).saturating_sub(held))
    }

    /// Writes the pack. With `resume` it continues an unfinished one, and accepts a finished one of this very source.
    pub fn write(&self, output: &Path, resume: bool, progress: Progress) -> Result<Outcome> {
        let _turn = lock_source(&self.model, File::lock_shared);
        self.write_in_turn(output, resume, progress)
    }

    /// For a caller that holds [`lock_source`].
    pub(super) fn write_in_turn(&self, output: &Path, resume: bool, progress: Progress) -> Result<Outcome> {
        let staging = journal::staging(&absolute(output)?);
        let chunks = Chunk::all(&self.tensors);
        if resume && Pack::is_at(output) {
            return self.accept_finished(output, &staging, &chunks, progress);
        }
        if output.symlink_metadata().is_ok() && !is_empty_folder(output) {
            return Err(Error::file(
                output,
                "already exists, and is never overwritten; remove it or choose another name",
            ));
        }
        if !resume && staging.join(journal::NAME).exists() {
            return Err(Error::file(staging, format!("is an unfinished pack; add --resume, or {RESTART}")));
        }
        self.check_space(output)?;

        let mut journal = Journal::open(&staging)?;
        let draft = staging.join(DRAFT);
        let heading = self.heading()?;
        match &journal.heading {
            None if draft.exists() => return Err(Error::file(staging, format!("has a damaged journal; {RESTART}"))),
            None => journal.begin(&heading)?,
            Some(old) if (old.version, &old.source) != (heading.version, &heading.source) => {
                let problem = "was begun from another source, or the source has been modified since";
                return Err(Error::file(staging, format!("{problem}; {RESTART}")));
            }
            Some(_) => {}
        }
        disk::create_folder(&draft)?;
        let files = Part::ALL.map(|part| BlockFile::create(&draft.join(part.file_name())));
        let files = files.into_iter().collect::<Result<Vec<_>>>()?;
        let (committed, rest) = chunks.split_at(chunks.partition_point(|it| it.pieces.end <= journal.checksums.len()));
        if committed.last().map_or(0, |last| last.pieces.end) != journal.checksums.len() {
            return Err(Error::file(staging, format!("was begun by another version of Particle; {RESTART}")));
        }
        let check_source = journal.heading.as_ref().is_some_and(|old| *old != heading);
        if let Some(problem) = self.mismatch(committed, &files, &journal.checksums, check_source, progress)? {
            return Err(Error::file(staging, format!("cannot be resumed: {problem}; {RESTART}")));
        }

        let mut finish = || {
            for (file, part) in files.iter().zip(Part::ALL) {
                file.preallocate(manifest::part_bytes(&self.tensors, part))?;
            }
            sync_folder(&draft).and_then(|()| sync_folder(&staging))?;
            self.copy(rest, total_bytes(committed), &files, &mut journal, progress)?;
            self.write_indexes(&draft, &journal.checksums)
        };
        finish().map_err(|error| match error {
            Error::Io { .. } => {
                Error::Invalid(format!("{error}; once that is put right, repeat the command with --resume"))
            }
            other => other,
        })?;
        // A rename replaces nothing but an empty directory.
        fs::rename(&draft, absolute(output)?).map_err(|cause| Error::io(output, cause))?;
        sync_folder(&staging.with_file_name(""))?;
        journal.remove()?;
        Ok(Outcome { pack: Pack::open(output)?, resumed_bytes: total_bytes(committed) })
    }

    fn heading(&self) -> Result<Heading> {
        Ok(Heading { version: manifest::VERSION, source: self.model.identity()?, changed: self.model.change_times()? })
    }

    fn sources(&self) -> Result<Vec<BlockFile>> {
        self.model.gguf.files.iter().map(|file| BlockFile::reopen(file)).collect()
    }

    /// Reads a chunk from the source to the start of `buffer`.
    fn read_source(&self, sources: &[BlockFile], chunk: &Chunk, buffer: &mut [u8]) -> Result<()> {
        let (shard, offset) = self.origins[chunk.tensor];
        let start = offset + chunk.bytes.start - self.tensors[chunk.tensor].offset;
        let found = sources[shard].read(start..start + chunk.bytes.len(), buffer);
        buffer.copy_within(self.model.check_unchanged().and(found)?, 0);
        Ok(())
    }

    /// The first way in which `files`, or the source, differ from the checksums of `chunks`.
    fn mismatch(
        &self,
        chunks: &[Chunk],
        files: &[BlockFile],
        checksums: &[Checksum],
        check_source: bool,
        progress: Progress,
    ) -> Result<Option<String>> {
        let sources = self.sources()?;
        let total = total_bytes(chunks);
        let mut done = 0;
        let check = |chunk: &Chunk, buffer: &mut [u8]| {
            let tensor = &self.tensors[chunk.tensor];
            if !chunk.is_intact(&files[tensor.shard], buffer, |bytes| chunk.matches(bytes, checksums))? {
                return Err(Error::Invalid(format!("its copy of {} is damaged", describe(tensor))));
            }
            if check_source && !self.read_source(&sources, chunk, buffer).map(|()| chunk.matches(buffer, checksums))? {
                return Err(Error::Invalid(format!("{} is different in the source", describe(tensor))));
            }
            Ok(())
        };
        let outcome = chunks::pass(chunks, check, |chunk, ()| {
            done += chunk.padded_len() as u64;
            progress("checking", done, total);
            Ok(())
        });
        Ok(outcome.err().map(|problem| problem.to_string()))
    }

    fn copy(
        &self,
        chunks: &[Chunk],
        mut done: u64,
        files: &[BlockFile],
        journal: &mut Journal,
        progress: Progress,
    ) -> Result<()> {
        let sources = self.sources()?;
        let total = done + total_bytes(chunks);
        let copy = |chunk: &Chunk, buffer: &mut [u8]| {
            self.read_source(&sources, chunk, buffer)?;
            buffer[chunk.bytes.len()..chunk.padded_len()].fill(0);
            let checksums = chunks::checksums(&buffer[..chunk.bytes.len()]);
            files[self.tensors[chunk.tensor].shard].write(chunk.bytes.start, &buffer[..chunk.padded_len()])?;
            Ok(checksums)
        };
        let (mut pending, mut pending_bytes, mut written) = (Vec::new(), 0, [false; 3]);
        chunks::pass(chunks, copy, |chunk, checksums| {
            pending.extend(checksums);
            pending_bytes += chunk.padded_len();
            written[self.tensors[chunk.tensor].shard] = true;
            done += chunk.padded_len() as u64;
            if pending_bytes >= CHECKPOINT_BYTES || done == total {
                let mut dirty = files.iter().zip(std::mem::take(&mut written)).filter(|&(_, written)| written);
                dirty.try_for_each(|(file, _)| file.sync())?;
                journal.commit(&std::mem::take(&mut pending))?;
                pending_bytes = 0;
            }
            progress("packing", done, total);
            Ok(())
        })
    }

    fn finished_manifest(&self, checksums: &[Checksum]) -> Vec<u8> {
        Manifest { checksums: Asset::new(CHECKSUMS, checksums.as_flattened()), ..self.manifest.clone() }.to_bytes()
    }

    fn write_indexes(&self, draft: &Path, checksums: &[Checksum]) -> Result<()> {
        // An earlier run may have been given other tokenizer files.
        let folder = draft.join(TOKENIZER);
        if folder.exists() {
            fs::remove_dir_all(&folder).map_err(|cause| Error::io(&folder, cause))?;
        }
        if !self.tokenizer.is_empty() {
            disk::create_folder(&folder)?;
            for (original, asset) in self.tokenizer.iter().zip(&self.manifest.tokenizer) {
                let bytes = crate::formats::pack::read(original)?;
                if manifest::sha256(&bytes) != asset.sha256 {
                    return Err(Error::file(original, "was changed during packing; repeat the command with --resume"));
                }
                write_own(&draft.join(&asset.path), &bytes)?;
            }
            sync_folder(&folder)?;
        }
        let manifest = self.finished_manifest(checksums);
        write_own(&draft.join(METADATA), &self.metadata)?;
        write_own(&draft.join(CHECKSUMS), checksums.as_flattened())?;
        write_own(&draft.join(MANIFEST), &manifest)?;
        write_own(&draft.join(MANIFEST_SUM), manifest::sum_line(&manifest).as_bytes())?;
        sync_folder(draft)
    }

    /// A run can be killed after it has published the pack, so resuming may find nothing left to write.
    fn accept_finished(&self, output: &Path, staging: &Path, chunks: &[Chunk], progress: Progress) -> Result<Outcome> {
        let pack = Pack::open(output)?;
        let checksums = pack.checksums()?;
        let problem = if manifest::sha256(&self.finished_manifest(&checksums)) == pack.identity {
            Model::of_pack(pack.gguf()?, pack.clone())?;
            let files = Part::ALL.iter().map(|&part| BlockFile::open(&pack.file(part)?)).collect::<Result<Vec<_>>>()?;
            self.mismatch(chunks, &files, &checksums, true, progress)?
        } else {
            Some("it was made from another source".into())
        };
        if let Some(problem) = problem {
            return Err(Error::file(output, format!("is a finished pack, which is never overwritten, but {problem}")));
        }
        if is_empty_folder(staging) || (staging.join(journal::NAME).exists() && !staging.join(DRAFT).exists()) {
            Journal::open(staging)?.remove()?;
        }
        Ok(Outcome { pack, resumed_bytes: total_bytes(chunks) })
    }
}

/// Waits until [`super::beside`] and other packers of `model` are out of each other's way. Locking the source leaves
/// no file behind. Where it cannot be locked, the journal's own lock still refuses a second writer.
pub(super) fn lock_source(model: &Model, lock: fn(&File) -> io::Result<()>) -> Option<File> {
    File::open(model.path()).ok().filter(|file| lock(file).is_ok())
}

fn absolute(path: &Path) -> Result<PathBuf> {
    std::path::absolute(path.components().as_path()).map_err(|cause| Error::io(path, cause))
}

fn is_empty_folder(path: &Path) -> bool {
    !path.is_symlink() && path.read_dir().is_ok_and(|mut entries| entries.next().is_none())
}
