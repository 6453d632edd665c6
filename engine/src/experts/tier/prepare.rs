//! Makes, finishes or repairs a mirror. All three are one pass: a chunk that is not intact is copied.

use std::path::PathBuf;

use super::folder::{ENTRIES, ENTRY_INDEX, Folder, QUICK_SUMS, RECEIPT};
use super::mirror::Contents;
use super::quick::QuickSums;
use super::request::Request;
use crate::experts::throttle::Throttle;
use crate::formats::pack::blocks::{BlockFile, allocated, sync_folder, write_own};
use crate::formats::pack::chunks::{self, Chunk};
use crate::formats::pack::manifest::{Part, describe, part_bytes};
use crate::progress::Progress;
use crate::settings::Policy;
use crate::{Error, Model, Outputs, Result, Settings, disk};

pub struct Prepared {
    /// The `ssd-cache` directory.
    pub folder: PathBuf,
    pub copied_bytes: u64,
    /// Those that were intact already.
    pub kept_bytes: u64,
}

/// Mirrors a pack into the cache directory of `settings`, in place of whatever cache Particle had there.
pub fn prepare(model: &Model, settings: &Settings, progress: Progress) -> Result<Prepared> {
    let ssd_cache_policy = settings.ssd_cache_policy.or(Some(Policy::Mirror));
    let request = match Request::of(&Settings { ssd_cache_policy, ..settings.clone() })? {
        Some(request) if request.policy == Policy::Mirror => request,
        Some(Request { policy, .. }) => {
            return Err(Error::Invalid(format!(
                "`ssd-cache-policy`: only a mirror is prepared; {policy} fills as it runs"
            )));
        }
        None => return Err(Error::Invalid("`no-ssd-cache` leaves nothing to prepare".into())),
    };
    let contents = Contents::of(model, &request)?;
    Outputs::folder(&request.folder)?;
    let pack = contents.pack;
    // Those that are stored are not used: here every piece must pass its SHA-256.
    let sums = QuickSums::new(pack.checksums()?);
    let folder = Folder::lease(&request)?;

    // The old cache goes only once it is clear that the new one fits.
    let payload = Part::ALL.map(Part::file_name);
    let held: u64 = payload.iter().chain(&[ENTRIES]).map(|name| allocated(&folder.path.join(name))).sum();
    disk::ensure_space(&folder.path, contents.receipt.bytes.saturating_sub(held))?;
    let had_receipt = contents.has_receipt_in(&folder);
    let is_foreign = |part: &Part| {
        let size = folder.path.join(part.file_name()).metadata().map_or(0, |found| found.len());
        !contents.parts.contains(part) || size > part_bytes(&pack.tensors, *part)
    };
    let outdated = (!had_receipt).then_some(RECEIPT).into_iter().chain([ENTRY_INDEX, ENTRIES]);
    outdated
        .chain(Part::ALL.into_iter().filter(is_foreign).map(Part::file_name))
        .try_for_each(|it| folder.remove(it))?;

    let mut files: [_; 3] = Default::default();
    for &part in &contents.parts {
        let copy = BlockFile::create(&folder.path.join(part.file_name()))?;
        let old_size = copy.size()? as usize;
        copy.preallocate(part_bytes(&pack.tensors, part))?;
        files[part as usize] = Some((BlockFile::reopen(&model.gguf.files[part as usize])?, copy, old_size));
    }
    let throttle = Throttle::new(settings.emulated_origin_mbps.0);
    let mend = |chunk: &Chunk, buffer: &mut [u8]| {
        let (original, copy, old_size) = files[contents.part_of(chunk) as usize].as_ref().expect("a mirrored part");
        let matches = |bytes: &[u8]| sums.matches(chunk, bytes);
        if chunk.bytes.start < *old_size && chunk.is_intact(copy, buffer, matches).unwrap_or(false) {
            return Ok(false);
        }
        if !throttle.read(chunk.padded_len(), || chunk.is_intact(original, buffer, matches))? {
            let tensor = describe(&pack.tensors[chunk.tensor]);
            return Err(Error::file(&original.path, format!("{tensor} is damaged in the pack; copy or pack it again")));
        }
        copy.write(chunk.bytes.start, &buffer[..chunk.padded_len()]).map(|()| true)
    };
    let mut prepared = Prepared { folder: request.folder.clone(), copied_bytes: 0, kept_bytes: 0 };
    chunks::pass(&contents.chunks(), mend, |chunk, copied| {
        *(if copied { &mut prepared.copied_bytes } else { &mut prepared.kept_bytes }) += chunk.padded_len() as u64;
        progress("mirroring", prepared.copied_bytes + prepared.kept_bytes, contents.receipt.bytes);
        Ok(())
    })?;

    files.iter().flatten().try_for_each(|(_, copy, _)| copy.sync())?;
    sums.save(&folder.path.join(QUICK_SUMS))?;
    if !had_receipt {
        write_own(&folder.path.join(RECEIPT), &serde_json::to_vec(&contents.receipt).expect("only text keys"))?;
    }
    sync_folder(&folder.path).map(|()| prepared)
}
