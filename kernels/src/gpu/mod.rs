//! The GPU back ends. One scheduler and one kernel source serve CUDA and Metal, over a small [`Driver`] trait.

mod attention;
mod backend;
mod buffers;
mod cuda;
mod driver;
mod experts;
mod kernel;
#[cfg(target_os = "macos")]
mod metal;
mod products;
mod queue;
mod routing;
#[cfg(test)]
mod tests;
mod tiling;
mod variants;
mod weights;

use std::path::PathBuf;
use std::sync::OnceLock;

use crate::{Backend, Capacity, Choice, Device, Error, KvType, Result, Shape};
pub use driver::Bus;
use driver::Driver;
pub(crate) use variants::variants;

/// Batches of more tokens than this use tensor cores, if those are chosen. Smaller ones have the bits of decoding.
pub const SMALL_BATCH: usize = Capacity::LOGIT_ROWS;

static KERNEL_FOLDER: OnceLock<PathBuf> = OnceLock::new();

/// Keeps compiled CUDA kernels in `folder` for later processes. The first call counts. Metal has a cache of its own.
pub fn keep_kernels_in(folder: PathBuf) {
    let _ = KERNEL_FOLDER.set(folder);
}

/// What a GPU has room for, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Room {
    pub free: u64,
    /// Whether the GPU works in the host's memory, so that what it holds is the process's footprint too.
    pub is_host_memory: bool,
}

fn connect(device: Device) -> Result<Box<dyn Driver>> {
    let driver: Result<Box<dyn Driver>> = match device {
        Device::Cuda => cuda::Cuda::new().map(|driver| Box::new(driver) as _),
        #[cfg(target_os = "macos")]
        Device::Metal => metal::Metal::new().map(|driver| Box::new(driver) as _),
        _ => Err(Error("it needs macOS".into())),
    };
    driver.map_err(|cause| Error(format!("the {device} back end is not available: {cause}")))
}

/// Whether the machine has such a GPU. It may still lack a compiler or the memory to start.
pub(crate) fn is_present(device: Device) -> bool {
    if device == Device::Cuda { cuda::is_present() } else { connect(device).is_ok() }
}

pub fn room(device: Device) -> Result<Room> {
    connect(device)?.room()
}

/// Fails if `device` lacks one of the chosen kernels, or cannot run a model of this shape.
pub fn supports(device: Device, shape: &Shape, choice: &Choice) -> Result<()> {
    variants::Chosen::new(connect(device)?.traits(), shape, choice).map(drop)
}

/// The GPU memory that a back end takes besides weights: its KV cache, and its working memory.
pub fn footprint(shape: &Shape, capacity: Capacity, kv_type: KvType) -> [u64; 2] {
    [attention::Cache::new(shape, capacity, kv_type, 0).bytes(), buffers::Buffers::new(shape, capacity, 0).bytes]
}

pub(crate) fn open(device: Device, shape: &Shape, capacity: Capacity, choice: &Choice) -> Result<Box<dyn Backend>> {
    Ok(Box::new(backend::Gpu::new(connect(device)?, shape, capacity, choice)?))
}
