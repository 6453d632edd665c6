//! How a runner divides its memory.

mod cpu;
mod gpu;
mod sizes;

use particle_kernels::Device;

use crate::{Model, Result, Settings};
pub(crate) use cpu::{host_memory, shape};
pub use gpu::keep_gpu_kernels;
pub(crate) use gpu::{choose_device, metal_wins};
pub use sizes::Plan;

impl Plan {
    pub fn new(model: &Model, settings: &Settings) -> Result<Plan> {
        Plan::on(choose_device(model, settings)?, model, settings, host_memory(settings))
    }

    /// The plan for `device`, in a machine whose host has `available` bytes free.
    pub(crate) fn on(device: Device, model: &Model, settings: &Settings, available: Option<u64>) -> Result<Plan> {
        match device {
            Device::Cpu => Plan::within(model, settings, available),
            _ => gpu::plan(device, model, settings, available),
        }
    }
}
