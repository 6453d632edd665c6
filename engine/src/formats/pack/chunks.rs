//! A pass over tensors in small chunks, with reads, hashes and writes overlapped. Packing, verifying and mirroring
//! are each such a pass.

use std::ops::Range;
use std::sync::mpsc;

use sha2::{Digest, Sha256};

use super::blocks::BlockFile;
use super::manifest::{ALIGNMENT, padded};
pub use super::manifest::{Checksum, PIECE};
use crate::formats::gguf::Tensor;
use crate::{Error, Result};

const LEAF: usize = 16384;
const CHUNK: usize = 5 * PIECE;
/// Enough to keep a disk busy while some of them hash.
const WORKERS: usize = 6;
/// The room beyond a chunk is for a source that is not aligned.
const BUFFER: usize = CHUNK + ALIGNMENT;
/// The results that a worker may be ahead by.
const LEAD: usize = 6;
const _: () = assert!(WORKERS * BUFFER <= 8 << 20, "the documented scratch");

/// A few consecutive pieces of one tensor.
#[derive(Clone, Debug)]
pub struct Chunk {
    pub tensor: usize,
    /// Where it lies in its file of the pack.
    pub bytes: Range<usize>,
    /// Its place among all checksums.
    pub pieces: Range<usize>,
}

impl Chunk {
    pub fn all(tensors: &[Tensor]) -> Vec<Chunk> {
        let mut chunks: Vec<Chunk> = Vec::new();
        for (index, tensor) in tensors.iter().enumerate() {
            let end = tensor.offset + tensor.size();
            for start in (tensor.offset..end).step_by(CHUNK) {
                let bytes = start..end.min(start + CHUNK);
                let first = chunks.last().map_or(0, |last| last.pieces.end);
                chunks.push(Chunk { tensor: index, pieces: first..first + bytes.len().div_ceil(PIECE), bytes });
            }
        }
        chunks
    }

    /// A chunk for each of its pieces.
    pub fn split(&self) -> impl Iterator<Item = Chunk> {
        self.bytes.clone().step_by(PIECE).zip(self.pieces.clone()).map(|(start, piece)| Chunk {
            tensor: self.tensor,
            bytes: start..self.bytes.end.min(start + PIECE),
            pieces: piece..piece + 1,
        })
    }

    /// Its size with the zeros that follow it.
    pub fn padded_len(&self) -> usize {
        padded(self.bytes.len())
    }

    /// Whether `bytes` start with this chunk, given all checksums.
    pub fn matches(&self, bytes: &[u8], all: &[Checksum]) -> bool {
        checksums(&bytes[..self.bytes.len()]) == all[self.pieces.clone()]
    }

    /// Reads it into `buffer` with its padding, and tells whether it `matches` and the padding is zero.
    pub fn is_intact(&self, file: &BlockFile, buffer: &mut [u8], matches: impl Fn(&[u8]) -> bool) -> Result<bool> {
        file.read(self.bytes.start..self.bytes.start + self.padded_len(), buffer)?;
        Ok(matches(buffer) && buffer[self.bytes.len()..self.padded_len()].iter().all(|&byte| byte == 0))
    }
}

/// For each piece, the SHA-256 of the SHA-256s of its leaves.
pub fn checksums(bytes: &[u8]) -> Vec<Checksum> {
    let leaves =
        |piece: &[u8]| piece.chunks(LEAF).fold(Sha256::new(), |all, leaf| all.chain_update(Sha256::digest(leaf)));
    bytes.chunks(PIECE).map(|piece| leaves(piece).finalize().into()).collect()
}

pub fn total_bytes(chunks: &[Chunk]) -> u64 {
    chunks.iter().map(|chunk| chunk.padded_len() as u64).sum()
}

/// Runs `work` on every chunk, on several threads with an aligned buffer each, and gives the results to `done` in
/// order. It stops at the first error.
pub fn pass<T: Send>(
    chunks: &[Chunk],
    work: impl Fn(&Chunk, &mut [u8]) -> Result<T> + Sync,
    mut done: impl FnMut(&Chunk, T) -> Result<()>,
) -> Result<()> {
    let mut scratch = crate::os::io::aligned_buffer(WORKERS * BUFFER)
        .map_err(|cause| Error::Invalid(format!("cannot reserve memory to copy with: {cause}")))?;
    std::thread::scope(|scope| {
        let work = &work;
        let mut results = Vec::new();
        for (worker, buffer) in scratch.chunks_mut(BUFFER).enumerate() {
            let (sender, receiver) = mpsc::sync_channel(LEAD);
            let mut share = chunks.iter().skip(worker).step_by(WORKERS);
            scope.spawn(move || share.all(|chunk| sender.send(work(chunk, buffer)).is_ok()));
            results.push(receiver);
        }
        let mut turns = chunks.iter().zip(results.iter().cycle());
        turns.try_for_each(|(chunk, results)| done(chunk, results.recv().expect("a worker answers each chunk")?))
    })
}
