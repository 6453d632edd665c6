//! A hash of all that a model holds.

use std::path::PathBuf;

use xxhash_rust::xxh3::{Xxh3, xxh3_128};

use crate::formats::gguf::{self, Tensor};
use crate::formats::pack::blocks::BlockFile;
use crate::formats::pack::chunks::{self, Chunk};
use crate::{Error, Model, Result, Stamp, cache_dir, disk, read_text};

const HEX_DIGITS: usize = 32;

impl Model {
    /// An XXH3-128, in hex, of the metadata and every weight. A GGUF, its copies, its shards and its pack share it.
    /// The first call reads the whole model; the cache folder then has the answer until one of its files changes.
    pub fn digest(&self) -> Result<String> {
        let mut tensors = self.unstacked_tensors();
        tensors.sort_by(|a, b| a.name.cmp(&b.name));
        let header = self.neutral_header(&tensors)?;
        let stamps = self.stamps()?;
        let entry = cache_entry(&header, &stamps);
        let cached = entry.as_ref().and_then(|entry| read_text(entry, HEX_DIGITS as u64).ok());
        if let Some(digest) = cached.filter(|text| text.len() == HEX_DIGITS && hex::decode(text).is_ok()) {
            return Ok(digest);
        }

        let digest = self.hash(&header, &tensors)?;
        if self.stamps()? != stamps {
            return Err(Error::file(self.path(), "was changed while it was being read"));
        }
        if let Some(entry) = entry {
            // A cache that cannot be written costs only time. An entry that is cut short fails the check above.
            let _ = disk::create_folder(&entry.with_file_name("")).map(|_| std::fs::write(&entry, &digest));
        }
        Ok(digest)
    }

    /// A GGUF header without what depends on how the model is laid out in files.
    fn neutral_header(&self, tensors: &[Tensor]) -> Result<Vec<u8>> {
        let mut metadata = self.gguf.metadata.clone();
        metadata.entries.retain(|key, _| !key.starts_with("split.") && key != "general.alignment");
        gguf::header(&metadata, tensors, 1).map_err(|cause| Error::io(&metadata.path, cause))
    }

    fn stamps(&self) -> Result<Vec<Stamp>> {
        self.check_unchanged()?;
        self.gguf.files.iter().map(|file| file.stamp()).collect()
    }

    /// Reads past the page cache, so that neither the footprint nor a later run's warmth changes.
    fn hash(&self, header: &[u8], tensors: &[Tensor]) -> Result<String> {
        let files = self.gguf.files.iter().map(|file| BlockFile::reopen(file)).collect::<Result<Vec<_>>>()?;
        let hash_chunk = |chunk: &Chunk, buffer: &mut [u8]| {
            let place = files[tensors[chunk.tensor].shard].read(chunk.bytes.clone(), buffer)?;
            Ok(xxh3_128(&buffer[place]))
        };
        let mut hash = Xxh3::new();
        hash.update(header);
        chunks::pass(&Chunk::all(tensors), hash_chunk, |_, chunk_hash| {
            hash.update(&chunk_hash.to_le_bytes());
            Ok(())
        })?;
        Ok(format!("{:032x}", hash.digest128()))
    }
}

/// Where the digest of files with these stamps is kept, if the stamps can be trusted.
fn cache_entry(header: &[u8], stamps: &[Stamp]) -> Option<PathBuf> {
    let key = xxh3_128(format!("{:x} {stamps:?}", xxh3_128(header)).as_bytes());
    let folder = cache_dir().ok()?.join("digests");
    stamps.iter().all(Stamp::is_settled).then(|| folder.join(format!("{key:032x}")))
}
