//! Compiles kernels with NVRTC, and keeps the results on disk.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use sha2::{Digest, Sha256};

use super::nvrtc::Nvrtc;
use crate::gpu::driver::Traits;
use crate::{Device, Result};

pub static KERNEL_FOLDER: OnceLock<PathBuf> = OnceLock::new();

/// Keeps compiled CUDA kernels in `folder` for later processes. The first call counts. Metal has a cache of its own.
pub fn keep_kernels_in(folder: PathBuf) {
    let _ = KERNEL_FOLDER.set(folder);
}

/// What kernels for compute capability `architecture` may use.
pub fn traits(architecture: i32, units: usize) -> Traits {
    // Half of a Hopper multiprocessor's, so that the next kernel can fill the other half.
    let ring_bytes = if architecture == 90 { 113 << 10 } else { 0 };
    let tensor_cores = architecture >= 80;
    Traits { device: Device::Cuda, units, shared_bytes: 48 << 10, ring_bytes, tensor_cores, most_threads: usize::MAX }
}

/// Code of a `kind`, `CUBIN` or `PTX`, for compute capability `architecture` (90 for 9.0), from `folder` if it is there.
///
/// A file is named after all that its code depends on, and starts with the code's SHA-256. One that is damaged is
/// compiled again, and a folder that cannot be written only costs time.
pub fn cached(nvrtc: &Nvrtc, source: &str, architecture: i32, kind: &str, folder: Option<&Path>) -> Result<Vec<u8>> {
    let compile = || nvrtc.compile(source, &options(architecture), kind);
    let Some(folder) = folder else { return compile() };
    let [major, minor] = nvrtc.version;
    let key = Sha256::digest(format!("{major}.{minor} {kind} {:?} {source}", options(architecture)));
    let path = folder.join(key[..16].iter().map(|byte| format!("{byte:02x}")).collect::<String>());
    let stored = std::fs::read(&path).unwrap_or_default();
    if let Some((_, code)) = stored.split_at_checked(32).filter(|(digest, code)| **digest == Sha256::digest(code)[..]) {
        return Ok(code.to_vec());
    }
    let code = compile()?;
    let file = std::fs::create_dir_all(folder).and_then(|()| std::fs::File::create(&path));
    let _ = file.and_then(|mut file| file.write_all(&[&Sha256::digest(&code)[..], &code].concat()));
    Ok(code)
}

/// Only the source's own `fma` calls may fuse, so that every specialization of a sum has the same bits.
fn options(architecture: i32) -> [String; 4] {
    // Code for Hopper alone may declare more than 48 KiB of shared memory.
    let suffix = if architecture == 90 { "a" } else { "" };
    [format!("--gpu-architecture=sm_{architecture}{suffix}"), "--std=c++17".into(), "--fmad=false".into(), "-w".into()]
}
