//! Checks a back end's kernels against the scalar CPU reference, on seeded data and with no model.

mod operations;
pub mod sample;

use crate::registry::{self, Axis};
use crate::{Activations, Choice, Device, Format, Isa, KvType, Result, gpu};
use sample::{Outputs, Sample, capacity};

/// The largest error allowed of a variant that reorders sums, relative to the largest reference value.
const TOLERANCE: f32 = 2e-4;
/// The same with quantized activations or a rounded KV cache, where a last-bit difference can move a rounding.
const ROUNDED_TOLERANCE: f32 = 2e-2;

/// One variant, run on one weight format.
pub struct Check {
    pub device: Device,
    pub choice: Choice,
    /// The setting under test, and its value.
    pub setting: (&'static str, &'static str),
    pub format: Format,
    /// Whether the reference's bits are required.
    pub exact: bool,
}

pub struct Outcome {
    /// The operation with the largest error.
    pub operation: &'static str,
    /// Relative to the largest reference value; infinite if a value is NaN.
    pub error: f32,
    pub passed: bool,
}

/// Every variant of `device`, on each instruction set, format and arithmetic that it depends on.
pub fn checks(device: Device) -> Vec<Check> {
    let on_cpu = device == Device::Cpu;
    let isas = if on_cpu { Isa::available().into_iter().map(|isa| Some(isa.name())).collect() } else { vec![None] };
    let mut checks = Vec::new();
    for isa in isas {
        let base = Choice { isa, ..Choice::reference(3) };
        let mut add = |setting, choice, format, exact: bool| {
            checks.push(Check { device, choice, setting, format, exact: exact && on_cpu });
        };
        // On the CPU, the references are the yardstick itself.
        let variants = |axis| registry::variants(device, axis).into_iter().skip(usize::from(on_cpu));
        for variant in variants(Axis::Projection) {
            for (&format, &activations) in Format::ALL.iter().flat_map(|f| Activations::ALL.iter().map(move |a| (f, a)))
            {
                let choice = Choice { projection: Some(variant.name), ffn: Some(variant.name), activations, ..base };
                if activations.with(format) == activations {
                    add(("projection", variant.name), choice, format, variant.exact);
                }
            }
        }
        for variant in variants(Axis::Attention) {
            for &kv_type in KvType::ALL {
                let activations = if variant.name == "tensor" { Activations::Q8 } else { base.activations };
                let choice = Choice { attention: Some(variant.name), kv_type, activations, ..base };
                add(("attention", variant.name), choice, Format::Q4_K, variant.exact);
            }
        }
        for variant in variants(Axis::Routing) {
            add(("routing", variant.name), Choice { routing: Some(variant.name), ..base }, Format::Q4_K, variant.exact);
        }
        for variant in variants(Axis::Grouping) {
            let choice = Choice { grouping: Some(variant.name), threads: 2, ..base };
            add(("grouping", variant.name), choice, Format::Q4_K, variant.exact);
        }
    }
    if !on_cpu && gpu::room(device).is_ok() {
        checks.retain(|check| gpu::supports(device, &Sample::shape(), &check.choice).is_ok());
        checks.extend(Format::ALL.iter().map(|&format| defaults(device, format)));
    }
    checks
}

/// All the default kernels together, which a GPU fuses.
pub fn defaults(device: Device, format: Format) -> Check {
    let choice = Choice { activations: Activations::best_on(device), ..Choice::fastest(1) };
    Check { device, choice, setting: ("backend", device.name()), format, exact: false }
}

impl Check {
    pub fn run(&self, seed: u64) -> Result<Outcome> {
        // Only attention needs enough positions to cross tiles and runs.
        let batches: &[usize] = if self.setting.0 == "attention" { &[290, 1, 3] } else { &[19, 1, 3] };
        let is_plain = matches!(self.setting.0, "projection" | "backend");
        let sample = if is_plain { Sample::random(self.format, seed)? } else { Sample::unusual(self.format, seed)? };
        let mut backend = registry::open(self.device, &sample.shape, capacity(batches), &self.choice)?;
        self.judge(&sample, batches, &sample.run(&mut *backend, batches)?)
    }

    pub fn judge(&self, sample: &Sample, batches: &[usize], actual: &Outputs) -> Result<Outcome> {
        let Choice { activations, kv_type, threads, .. } = self.choice;
        let reference = Choice { activations, kv_type, isa: Some("scalar"), ..Choice::reference(threads) };
        let mut backend = registry::open(Device::Cpu, &sample.shape, capacity(batches), &reference)?;
        let expected = sample.run(&mut *backend, batches)?;
        let errors =
            expected.iter().zip(actual).map(|((name, expected), (_, actual))| (*name, error(expected, actual)));
        let (operation, error) = errors.rev().max_by(|a, b| a.1.total_cmp(&b.1)).unwrap_or(("nothing", f32::INFINITY));
        let limit = match (self.exact, activations, kv_type) {
            (true, ..) => 0.0,
            (false, Activations::F32, KvType::F32) => TOLERANCE,
            _ => ROUNDED_TOLERANCE,
        };
        Ok(Outcome { operation, error, passed: error <= limit })
    }
}

fn error(expected: &[f32], actual: &[f32]) -> f32 {
    if expected.len() != actual.len() || expected.iter().chain(actual).any(|value| !value.is_finite()) {
        return f32::INFINITY;
    }
    let size = expected.iter().fold(f32::MIN_POSITIVE, |size, value| size.max(value.abs()));
    expected.iter().zip(actual).fold(0f32, |worst, (a, b)| worst.max((a - b).abs())) / size
}
