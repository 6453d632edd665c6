//! Quick checksums of a mirror's pieces, since SHA-256 is slower than an SSD.
//!
//! Each is the XXH3 of bytes that have passed the pack's SHA-256, which is also its seed. They only save time: one that
//! is missing, damaged or another pack's leaves the verdict to the SHA-256.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::Result;
use crate::formats::pack::blocks::write_own;
use crate::formats::pack::chunks::{Checksum, Chunk};

const MAGIC: [u8; 32] = *b"particle quick sums, version 1\n\0";

pub struct QuickSums {
    checksums: Vec<Checksum>,
    /// One for each of `checksums`.
    known: Vec<AtomicU64>,
}

impl QuickSums {
    /// With none known yet.
    pub fn new(checksums: Vec<Checksum>) -> QuickSums {
        QuickSums { known: checksums.iter().map(|_| AtomicU64::new(0)).collect(), checksums }
    }

    /// With those in `path`, if it can be read.
    pub fn open(checksums: Vec<Checksum>, path: &Path) -> QuickSums {
        let mut sums = QuickSums::new(checksums);
        let mut bytes = Vec::new();
        let _ = File::open(path)
            .and_then(|file| file.take((MAGIC.len() + 8 * sums.known.len()) as u64).read_to_end(&mut bytes));
        let stored = bytes.strip_prefix(&MAGIC).unwrap_or_default().as_chunks().0;
        sums.known.iter_mut().zip(stored).for_each(|(known, &stored)| *known.get_mut() = u64::from_le_bytes(stored));
        sums
    }

    pub fn save(&self, path: &Path) -> Result<()> {
        let known = self.known.iter().flat_map(|known| known.load(Ordering::Relaxed).to_le_bytes());
        write_own(path, &Vec::from_iter(MAGIC.into_iter().chain(known)))
    }

    /// Whether `bytes` start with this chunk.
    pub fn matches(&self, chunk: &Chunk, bytes: &[u8]) -> bool {
        chunk.split().all(|piece| {
            let bytes = &bytes[piece.bytes.start - chunk.bytes.start..][..piece.bytes.len()];
            let index = piece.pieces.start;
            let quick = xxh3_64_with_seed(bytes, u64::from_le_bytes(self.checksums[index].as_chunks().0[0]));
            if quick == self.known[index].load(Ordering::Relaxed) {
                return true;
            }
            let matches = piece.matches(bytes, &self.checksums);
            if matches {
                self.known[index].store(quick, Ordering::Relaxed);
            }
            matches
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::formats::pack::chunks::{PIECE, checksums};

    #[test]
    fn stored_sums_vouch_only_for_the_pack_that_they_were_made_from() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("sums");
        let chunk = Chunk { tensor: 0, bytes: 0..PIECE + 5, pieces: 0..2 };
        let ours = vec![1; PIECE + 5];
        let theirs = [&ours[..PIECE], &[2; 5]].concat();
        let made = QuickSums::new(checksums(&ours));
        assert!(made.matches(&chunk, &ours) && !made.matches(&chunk, &theirs));
        made.save(&path).unwrap();

        let other = QuickSums::open(checksums(&theirs), &path);
        assert!(!other.matches(&chunk, &ours) && other.matches(&chunk, &theirs));
        // With all but its seed wiped, a SHA-256 can no longer be what passes a piece.
        let mut seeds = checksums(&ours);
        seeds.iter_mut().for_each(|checksum| checksum[8..].fill(0));
        assert!(!QuickSums::new(seeds.clone()).matches(&chunk, &ours));
        assert!(QuickSums::open(seeds, &path).matches(&chunk, &ours));
    }
}
