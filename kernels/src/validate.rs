//! Checks a back end's kernels against the scalar CPU reference, on seeded data and with no model.

use crate::registry::{self, Axis};
use crate::{
    Activations, Backend, Buffer, Capacity, Choice, Device, Ffn, Format, Gating, Isa, KvType, Matrix, Mixture, Result,
    Rope, RopeStyle, Router, Shape, gpu,
};

/// The largest error allowed of a variant that reorders sums, relative to the largest reference value.
const TOLERANCE: f32 = 2e-4;
/// The same with quantized activations or an F16 KV cache, where a last-bit difference can move a rounding.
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
        add(("grouped-experts", "true"), Choice { grouped_experts: true, ..base }, Format::Q4_K, true);
    }
    if !on_cpu && gpu::room(device).is_ok() {
        checks.retain(|check| gpu::supports(device, &Layer::shape(), &check.choice).is_ok());
        checks.extend(Format::ALL.iter().map(|&format| defaults(device, format)));
    }
    checks
}

/// All the default kernels together, which a GPU fuses.
pub fn defaults(device: Device, format: Format) -> Check {
    Check { device, choice: Choice::fastest(1), setting: ("backend", device.name()), format, exact: false }
}

impl Check {
    pub fn run(&self, seed: u64) -> Result<Outcome> {
        // Only attention needs enough positions to cross tiles and runs.
        let batches: &[usize] = if self.setting.0 == "attention" { &[290, 1, 3] } else { &[19, 1, 3] };
        let layer = Layer::random(self.format, seed)?;
        let mut backend = registry::open(self.device, &layer.shape, capacity(batches), &self.choice)?;
        self.judge(&layer, batches, &layer.run(&mut *backend, batches)?)
    }

    pub(crate) fn judge(&self, layer: &Layer, batches: &[usize], actual: &Outputs) -> Result<Outcome> {
        let Choice { activations, kv_type, threads, .. } = self.choice;
        let reference = Choice { activations, kv_type, isa: Some("scalar"), ..Choice::reference(threads) };
        let mut backend = registry::open(Device::Cpu, &layer.shape, capacity(batches), &reference)?;
        let expected = layer.run(&mut *backend, batches)?;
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

/// Each operation's name and result.
pub(crate) type Outputs = Vec<(&'static str, Vec<f32>)>;

pub(crate) fn capacity(batches: &[usize]) -> Capacity {
    Capacity { context: batches.iter().sum(), batch: batches.iter().copied().fold(1, usize::max) }
}

fn error(expected: &[f32], actual: &[f32]) -> f32 {
    if expected.len() != actual.len() || expected.iter().chain(actual).any(|value| !value.is_finite()) {
        return f32::INFINITY;
    }
    let size = expected.iter().fold(f32::MIN_POSITIVE, |size, value| size.max(value.abs()));
    expected.iter().zip(actual).fold(0f32, |worst, (a, b)| worst.max((a - b).abs())) / size
}

/// A random layer that uses every operation of a back end.
pub(crate) struct Layer {
    seed: u64,
    pub shape: Shape,
    norm: Matrix,
    head_norms: [Matrix; 2],
    qkv: Matrix,
    output: Matrix,
    router: Router,
    bank: Ffn,
    shared: Ffn,
    head: Matrix,
}

impl Layer {
    pub fn shape() -> Shape {
        let (hidden, experts, width) = (256, 4, 256);
        Shape {
            layers: 1,
            hidden,
            vocabulary: 101,
            heads: 4,
            kv_heads: 2,
            head_size: 64,
            shared_width: width,
            mixture: Mixture { experts, top_k: 2, width, gating: Gating::Sigmoid, normalize: true, scale: 2.5 },
            rope: Rope::new(RopeStyle::Halves, 1e4, 64),
            norm_epsilon: 1e-6,
            attention_scale: 0.125,
            residual_scale: 0.5,
            logit_scale: 0.25,
        }
    }

    pub fn random(format: Format, seed: u64) -> Result<Layer> {
        Layer::shaped(Layer::shape(), format, seed)
    }

    pub fn shaped(shape: Shape, format: Format, seed: u64) -> Result<Layer> {
        let (hidden, head_size, Mixture { experts, width, .. }) = (shape.hidden, shape.head_size, shape.mixture);
        let mut seeds = seed.wrapping_mul(64);
        let mut random = |format, rows, columns, deviation| {
            seeds = seeds.wrapping_add(1);
            Matrix::random(format, rows, columns, seeds, deviation)
        };
        let mut ffn = |count, width| -> Result<Ffn> {
            let (gate, up) =
                (random(format, count * width, hidden, 0.06)?, random(format, count * width, hidden, 0.06)?);
            Ok(Ffn { gate, up, down: random(format, count * hidden, width, 0.06)? })
        };
        let (bank, shared) = (ffn(experts, width)?, ffn(1, shape.shared_width)?);
        Ok(Layer {
            norm: random(Format::F32, 1, hidden, 1.0)?,
            head_norms: [random(Format::F32, 1, head_size, 1.0)?, random(Format::F32, 1, head_size, 1.0)?],
            qkv: random(format, shape.qkv_width(), hidden, 0.06)?,
            output: random(format, hidden, shape.query_width(), 0.06)?,
            router: Router {
                weights: random(Format::F32, experts, hidden, 0.06)?,
                bias: Some(random(Format::F32, 1, experts, 0.05)?),
            },
            head: random(format, shape.vocabulary, hidden, 0.06)?,
            seed,
            shape,
            bank,
            shared,
        })
    }

    /// Feeds batches of the given sizes, and returns what each operation produced.
    pub fn run(&self, backend: &mut dyn Backend, batches: &[usize]) -> Result<Outputs> {
        let singles = [&self.norm, &self.qkv, &self.output, &self.router.weights, &self.head];
        let others =
            self.head_norms.iter().chain(&self.router.bias).chain(self.bank.matrices()).chain(self.shared.matrices());
        singles.into_iter().chain(others).try_for_each(|weights| backend.keep(weights))?;
        if backend.rehearse(true)? {
            self.feed(backend, batches)?;
            backend.rehearse(false)?;
        }
        self.feed(backend, batches)
    }

    fn feed(&self, backend: &mut dyn Backend, batches: &[usize]) -> Result<Outputs> {
        let (mut outputs, mut position) = (Vec::new(), 0);
        for &tokens in batches {
            let embeddings = Matrix::random(Format::F32, tokens, self.shape.hidden, !self.seed ^ position as u64, 1.0)?;
            let kept = tokens.min(gpu::SMALL_BATCH + 2);
            backend.begin(position, embeddings.floats())?;
            backend.normalize(&self.norm)?;
            backend.project_qkv(std::slice::from_ref(&self.qkv))?;
            outputs.push(("qkv", backend.read(Buffer::Qkv)?.to_vec()));
            backend.attend(0, Some(&self.head_norms), tokens - kept)?;
            outputs.push(("attention", backend.read(Buffer::Attended)?.to_vec()));
            backend.add_projection(&self.output)?;
            outputs.push(("attention-output", backend.read(Buffer::Residual)?.to_vec()));
            // The second half starts afresh, so that rounding in the first cannot flip a near-tie in the router.
            backend.begin(position, &embeddings.floats()[..kept * self.shape.hidden])?;
            backend.normalize(&self.norm)?;
            backend.route(&self.router)?;
            let picks = backend.picks()?.iter().flat_map(|pick| [pick.expert as f32, pick.weight]);
            outputs.push(("router", picks.collect()));
            backend.run_bank(&self.bank, self.shape.mixture.experts, Some(&self.shared))?;
            backend.combine(true, true)?;
            outputs.push(("ffn", backend.read(Buffer::Residual)?.to_vec()));
            backend.normalize(&self.norm)?;
            outputs.push(("head", backend.logits(&self.head, 0..kept.min(Capacity::LOGIT_ROWS))?.to_vec()));
            position += tokens;
        }
        Ok(outputs)
    }
}
