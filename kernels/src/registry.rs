//! Every kernel variant, and the back ends that run them.
//!
//! A line in its axis's table gives a variant its property tests, its benchmark, its `validate-kernels` and its name in
//! settings. The first line of a table is the reference, and the second is the default. The GPUs' tables are in
//! gpu/variants.rs.

pub use crate::attention::ATTENTIONS;
pub use crate::choice::Axis;
use crate::cpu::Cpu;
pub use crate::grouping::GROUPINGS;
pub use crate::projection::PROJECTIONS;
pub use crate::routing::ROUTINGS;
pub use crate::variant::{Table, Variant, close, describe, exact, find};
use crate::{Backend, Capacity, Choice, Device, Result, Shape, gpu};

/// The variants that a back end has on one axis, without their code.
pub fn variants(device: Device, axis: Axis) -> Vec<Variant<()>> {
    match (device, axis) {
        (_, Axis::Grouping) => describe(GROUPINGS.all()),
        (Device::Cpu, Axis::Projection) => describe(PROJECTIONS.all()),
        (Device::Cpu, Axis::Attention) => describe(ATTENTIONS.all()),
        (Device::Cpu, Axis::Routing) => describe(ROUTINGS.all()),
        (_, Axis::Projection) => gpu::offered(device, gpu::PROJECTIONS),
        (_, Axis::Attention) => gpu::offered(device, gpu::ATTENTIONS),
        (_, Axis::Routing) => gpu::offered(device, gpu::ROUTINGS),
    }
}

/// The back ends that this machine can run.
pub fn devices() -> Vec<Device> {
    Device::ALL.iter().copied().filter(|&device| device == Device::Cpu || gpu::is_present(device)).collect()
}

pub fn open(device: Device, shape: &Shape, capacity: Capacity, choice: &Choice) -> Result<Box<dyn Backend>> {
    match device {
        Device::Cpu => Ok(Box::new(Cpu::new(shape, capacity, choice)?)),
        Device::Cuda | Device::Metal => gpu::open(device, shape, capacity, choice),
    }
}
