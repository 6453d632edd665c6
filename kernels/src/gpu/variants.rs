//! The GPU's kernel variants, and which of them a model can use.

use super::driver::Traits;
use super::kernel::Program;
use crate::grouping::{GROUPINGS, Group};
use crate::routing::{self, Select};
use crate::variant::{Variant, close, describe, find};
use crate::{Activations, AttentionShape, Choice, Device, Error, KvType, MixerShape, Result, Shape};

/// A condition that a variant runs under.
#[derive(Clone, Copy)]
pub struct Need {
    what: &'static str,
    is_met: fn(Traits, &Shape, &Choice) -> bool,
}

const TENSOR_CORES: Need = Need { what: "compute capability 8.0", is_met: |traits, _, _| traits.tensor_cores };
const ROUNDED_INPUTS: Need = Need {
    what: "`activations = q8`, as it rounds to 16 bits",
    is_met: |_, _, choice| choice.activations == Activations::Q8,
};
const FLOAT_INPUTS: Need =
    Need { what: "`activations = f32`", is_met: |_, _, choice| choice.activations == Activations::F32 };
const F16_CACHE: Need = Need { what: "`kv-type = f16`", is_met: |_, _, choice| choice.kv_type == KvType::F16 };
const USUAL_HEADS: Need =
    Need { what: "heads of 64, 128 or 256", is_met: |_, shape, _| shape.attentions().any(suits_tensor_cores) };
const ONE_WARP: Need = Need {
    what: "at most 32 of 1024 experts, in at most 32 groups",
    is_met: |_, Shape { mixture, .. }, _| {
        mixture.experts <= 1024 && mixture.top_k <= 32 && mixture.groups.is_none_or(|groups| groups.count <= 32)
    },
};

pub fn suits_tensor_cores(shape: &AttentionShape) -> bool {
    matches!(shape.head_size, 64 | 128 | 256) && shape.latent.is_none()
}

/// Those of the back end itself.
const NEEDS: &[Need] = &[
    Need {
        what: "matrix rows that are multiples of 32 long",
        is_met: |_, shape, _| {
            let mut widths = vec![shape.hidden, shape.shared_width, shape.mixture.width, shape.stream_rank];
            widths.extend(shape.mixers.iter().map(MixerShape::attended_width));
            widths.extend(shape.ngrams.map(|ngrams| ngrams.width));
            for latent in shape.attentions().filter_map(|attention| attention.latent) {
                widths.extend([latent.query_rank, latent.plain_size, latent.output_size]);
            }
            widths.into_iter().all(|width| width.is_multiple_of(32))
        },
    },
    Need {
        what: "heads of a multiple of 8 up to 576, and of 32 for `kv-type = q8_0`",
        is_met: |_, shape, choice| {
            let step = if choice.kv_type == KvType::Q8_0 { KvType::GROUP } else { 8 };
            shape.attentions().all(|attention| attention.head_size.is_multiple_of(step) && attention.head_size <= 576)
        },
    },
    Need {
        what: "an indexer with heads of a multiple of 8, and at most 4096 values in all",
        is_met: |_, shape, _| {
            let mut indexers = shape.attentions().filter_map(|attention| attention.indexer.as_ref());
            indexers.all(|indexer| indexer.size.is_multiple_of(8) && indexer.heads * indexer.size <= 4096)
        },
    },
    Need { what: "`isa = auto`", is_met: |_, _, choice| choice.isa.is_none() },
];

/// A variant's kernel, the devices that it compiles for, and what else it needs.
#[derive(Clone, Copy)]
pub struct Offer<K> {
    kernel: K,
    devices: &'static [Device],
    needs: &'static [Need],
}

const fn anywhere<K>(kernel: K) -> Offer<K> {
    Offer { kernel, devices: &[Device::Cuda, Device::Metal], needs: &[] }
}

const fn on_cuda<K>(kernel: K, needs: &'static [Need]) -> Offer<K> {
    Offer { kernel, devices: &[Device::Cuda], needs }
}

// In each table, the default is the last variant that can run.

pub const PROJECTIONS: &[Variant<Offer<Program>>] = &[
    close("reference", anywhere(Program::ProductReference), "a thread for each result"),
    close(
        "vector",
        anywhere(Program::ProductVector),
        "32 lanes share each row; decoding fuses the norm and the rounding",
    ),
    close(
        "tensor",
        on_cuda(Program::ProductTensor, &[TENSOR_CORES, ROUNDED_INPUTS]),
        "FP16 tensor cores for prompts, otherwise vector",
    ),
    close(
        "tensor",
        Offer { kernel: Program::ProductSimdgroup, devices: &[Device::Metal], needs: &[FLOAT_INPUTS] },
        "SIMD-group matrices of floats for prompts, otherwise vector",
    ),
];

pub const ATTENTIONS: &[Variant<Offer<Program>>] = &[
    close(
        "reference",
        anywhere(Program::AttendReference),
        "a block for each head: all scores, a softmax, a weighted sum",
    ),
    close("split", anywhere(Program::AttendSplit), "runs of 128 positions spread over the blocks, then merged"),
    close(
        "tensor",
        on_cuda(Program::AttendTensor, &[TENSOR_CORES, ROUNDED_INPUTS, F16_CACHE, USUAL_HEADS]),
        "FP16 tensor cores: a streaming softmax for prompts, and split's runs for steps",
    ),
];

/// `None` stands for the GPU.
pub const ROUTINGS: &[Variant<Offer<Option<Select>>>] = &[
    close("reference", anywhere(Some(routing::reference::select)), "on the host: sorts all experts"),
    close("select", anywhere(Some(routing::select::select)), "on the host: keeps only the best so far"),
    close(
        "device",
        Offer { needs: &[ONE_WARP], ..anywhere(None) },
        "top-k on the GPU, so that decoding a resident model never waits for the host",
    ),
];

fn on<K: Copy>(device: Device, table: &[Variant<Offer<K>>]) -> Vec<Variant<Offer<K>>> {
    table.iter().filter(|variant| variant.run.devices.contains(&device)).copied().collect()
}

pub fn offered<K: Copy>(device: Device, table: &[Variant<Offer<K>>]) -> Vec<Variant<()>> {
    describe(&on(device, table))
}

pub struct Chosen {
    /// With every default filled in.
    pub choice: Choice,
    pub projection: Program,
    pub ffn: Program,
    pub attention: Program,
    pub select: Option<Select>,
    pub group: Group,
    /// Whether kernels may pick or list a step's experts, and so take them all together.
    pub may_fuse: bool,
}

impl Chosen {
    pub fn new(traits: Traits, shape: &Shape, choice: &Choice) -> Result<Chosen> {
        let unmet =
            |needs: &[Need]| needs.iter().find(|need| !(need.is_met)(traits, shape, choice)).map(|need| need.what);
        if let Some(need) = unmet(NEEDS) {
            return Err(Error(format!("the {} back end needs {need}", traits.device)));
        }
        let projection = pick(&on(traits.device, PROJECTIONS), "projection", choice.projection, unmet)?;
        let ffn = pick(&on(traits.device, PROJECTIONS), "ffn-vector", choice.ffn, unmet)?;
        let attention = pick(&on(traits.device, ATTENTIONS), "attention", choice.attention, unmet)?;
        let routing = pick(&on(traits.device, ROUTINGS), "routing", choice.routing, unmet)?;
        let grouping = find(GROUPINGS.all(), "grouping", choice.grouping)?;
        Ok(Chosen {
            choice: Choice {
                projection: Some(projection.name),
                ffn: Some(ffn.name),
                attention: Some(attention.name),
                routing: Some(routing.name),
                grouping: Some(grouping.name),
                ..*choice
            },
            projection: projection.run.kernel,
            ffn: ffn.run.kernel,
            attention: attention.run.kernel,
            select: routing.run.kernel,
            group: grouping.run,
            may_fuse: grouping.name == "together" && ffn.run.kernel != Program::ProductReference,
        })
    }
}

fn pick<K: Copy>(
    table: &[Variant<Offer<K>>],
    axis: &str,
    name: Option<&str>,
    unmet: impl Fn(&[Need]) -> Option<&'static str>,
) -> Result<Variant<Offer<K>>> {
    let default = table.iter().rfind(|variant| unmet(variant.run.needs).is_none()).map(|variant| variant.name);
    let variant = find(table, axis, name.or(default))?;
    match unmet(variant.run.needs) {
        Some(need) => Err(Error(format!("`{axis} = {}` needs {need}", variant.name))),
        None => Ok(*variant),
    }
}
