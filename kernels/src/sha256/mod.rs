//! The SHA-256 of each 16 KiB leaf of a buffer.
//!
//! One SHA-256 is a serial chain that hashes slower than an SSD reads. Leaves are independent, so vector units can
//! hash several at once. The reference is the `sha2` crate.

#[cfg(target_arch = "x86_64")]
mod x86;

use std::sync::LazyLock;

use sha2::{Digest, Sha256};

pub const LEAF: usize = 16384;
pub type Hash = [u8; 32];

/// Appends the hashes of some of the first leaves, and returns how many.
type Kernel = fn(&[[u8; LEAF]], &mut Vec<Hash>) -> usize;

/// A way to hash that this processor has.
#[derive(Clone, Copy)]
pub struct Hasher {
    pub name: &'static str,
    kernel: Kernel,
}

impl Hasher {
    /// The reference first, and the fastest last.
    pub fn available() -> Vec<Hasher> {
        let all = [Hasher { name: "reference", kernel: |_, _| 0 }].into_iter();
        #[cfg(target_arch = "x86_64")]
        let all = all.chain(x86::available());
        all.collect()
    }

    pub fn fastest() -> Hasher {
        static FASTEST: LazyLock<Hasher> = LazyLock::new(|| Hasher::available().pop().expect("the reference"));
        *FASTEST
    }

    /// The last leaf may be short.
    pub fn leaves(self, bytes: &[u8]) -> Vec<Hash> {
        let mut hashes = Vec::with_capacity(bytes.len().div_ceil(LEAF));
        let done = (self.kernel)(bytes.as_chunks().0, &mut hashes);
        hashes.extend(bytes[done * LEAF..].chunks(LEAF).map(|leaf| Hash::from(Sha256::digest(leaf))));
        hashes
    }
}
