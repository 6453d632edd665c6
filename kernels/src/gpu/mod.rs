//! The GPU back ends. One scheduler and one kernel source serve CUDA and Metal, over a small [`Driver`] trait.

mod answered;
mod arguments;
mod attention;
mod backend;
mod buffers;
mod cuda;
mod driver;
#[cfg(feature = "emulator")]
pub mod emulator;
mod experts;
mod fused;
mod head;
mod helped;
mod inputs;
mod kernel;
mod maps;
#[cfg(target_os = "macos")]
mod metal;
mod method;
mod overlap;
mod pages;
mod product;
mod products;
mod queue;
mod recurrent;
mod relay;
mod routing;
mod stalls;
mod state;
mod step;
mod tiling;
mod variants;
mod weights;

use crate::{Backend, Capacity, Choice, Device, Error, Result, Shape};
pub use cuda::compiler::keep_kernels_in;
use driver::Driver;
pub use driver::Room;
pub use pages::{SLAB_PAGES, page_bytes};
pub(crate) use variants::{ATTENTIONS, PROJECTIONS, ROUTINGS, offered};

/// For tests, which put a back end together over a driver of their choice.
#[cfg(feature = "emulator")]
pub mod parts {
    pub use super::cuda::nvrtc::Target;
    pub use super::driver::Driver;
    pub use super::kernel::{Kernel, Program, preamble};
    pub use super::state::Gpu;
}

pub fn connect(device: Device) -> Result<Box<dyn Driver>> {
    let driver: Result<Box<dyn Driver>> = match device {
        #[cfg(feature = "emulator")]
        Device::Cuda if emulator::stands_in_for_cuda() => Ok(emulator::Emulator::standing_in(true)),
        Device::Cuda => cuda::Cuda::new().map(|driver| Box::new(driver) as _),
        #[cfg(feature = "emulator")]
        Device::Metal if emulator::stands_in() => Ok(emulator::Emulator::standing_in(false)),
        #[cfg(target_os = "macos")]
        Device::Metal => metal::Metal::new().map(|driver| Box::new(driver) as _),
        _ => Err(Error("it needs macOS".into())),
    };
    driver.map_err(|cause| Error(format!("the {device} back end is not available: {cause}")))
}

/// Whether the machine has such a GPU. It may still lack a compiler or the memory to start.
pub fn is_present(device: Device) -> bool {
    if device == Device::Cuda { cuda::is_present() } else { connect(device).is_ok() }
}

pub fn room(device: Device) -> Result<Room> {
    connect(device)?.room()
}

/// Fails if `device` lacks one of the chosen kernels, or cannot run a model of this shape.
pub fn supports(device: Device, shape: &Shape, choice: &Choice) -> Result<()> {
    variants::Chosen::new(connect(device)?.traits(), shape, choice).map(drop)
}

/// The working memory that a back end takes of a GPU.
pub fn scratch_bytes(shape: &Shape, capacity: Capacity) -> u64 {
    buffers::Buffers::new(shape, capacity, 0).bytes
}

pub(crate) fn open(device: Device, shape: &Shape, capacity: Capacity, choice: &Choice) -> Result<Box<dyn Backend>> {
    Ok(Box::new(state::Gpu::new(connect(device)?, shape, capacity, choice)?))
}
