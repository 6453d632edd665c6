//! How a session divides its memory.

mod gpu;

use particle_kernels::attention::KvCache;
use particle_kernels::pruning::Pruner;
use particle_kernels::{Capacity, Device, Shape};
use serde::Serialize;

use crate::experts::source::Placement;
use crate::settings::DEFAULT_CONTEXT;
use crate::{Error, Model, Result, Settings, Size, machine};
pub(crate) use gpu::choose_device;
pub use gpu::keep_gpu_kernels;

const MIB: u64 = 1 << 20;
/// Tokens in a batch of a resident model: enough for each expert to get a good many.
const RESIDENT_BATCH: usize = 512;
/// Streaming keeps working memory for this many tokens, and borrows slots for more, up to the second number.
const STREAMED_BATCH: [usize; 2] = [64, 16384];

/// All sizes are in bytes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Plan {
    /// With a GPU, the sizes are of its memory, but for `pinned`.
    #[serde(skip)]
    pub device: Device,
    /// The `memory` setting, or what the machine has free less a margin.
    pub budget: u64,
    pub common: u64,
    pub kv_cache: u64,
    /// Working memory for batches.
    pub scratch: u64,
    /// The program, its threads, the metadata, the tokenizer and the logits.
    pub overhead: u64,
    /// The slots, or all experts if they are resident.
    pub experts: u64,
    /// Slots in each layer; `None` if the model is resident.
    pub slots: Option<usize>,
    /// One slot in every layer.
    pub slot_bytes: u64,
    /// Experts held in the host's memory, for a GPU that streams them into its own.
    pub pinned: u64,
    /// For greedy decoding's copy of the output head. It comes out of what `total` leaves of the budget, or is 0.
    pub coarse_head: u64,
    pub context: usize,
    /// The most tokens that go through the layers together.
    pub batch: usize,
    scratch_per_token: u64,
}

impl Plan {
    pub fn new(model: &Model, settings: &Settings) -> Result<Plan> {
        Plan::on(choose_device(model, settings)?, model, settings, machine::available_memory())
    }

    /// The plan for `device`, in a machine whose host has `available` bytes free.
    pub(crate) fn on(device: Device, model: &Model, settings: &Settings, available: Option<u64>) -> Result<Plan> {
        match device {
            Device::Cpu => Plan::within(model, settings, available),
            _ => gpu::plan(device, model, settings, available),
        }
    }

    /// The plan for the CPU of a machine with `available` bytes free, if that is known.
    pub fn within(model: &Model, settings: &Settings, available: Option<u64>) -> Result<Plan> {
        let shape = shape(model, settings)?;
        let (experts, top_k, limit) = (shape.mixture.experts, shape.mixture.top_k, model.config.context);
        let context = settings.max_context.map_or(DEFAULT_CONTEXT.min(limit), |context| context.0);
        if context > limit {
            return Err(Error::Invalid(format!("`max-context`: {context} positions are beyond the model's {limit}")));
        }
        let asked_slots = settings.expert_cache_slots.filter(|_| experts > 0).map(|slots| slots.0.min(experts));
        if let Some(slots) = asked_slots.filter(|&slots| slots < top_k) {
            return Err(Error::Invalid(format!(
                "`expert-cache-slots`: {slots} cannot hold the {top_k} experts of one token"
            )));
        }
        // A cache that is too large is a cliff, so the ceiling never lifts the budget above what is free.
        let free = available.map(|bytes| bytes.saturating_sub((bytes / 32).max(160 * MIB)));
        let Some(budget) = settings.memory.map(|memory| memory.0).into_iter().chain(free).min() else {
            return Err(Error::Invalid("this system does not say how much memory is free; set `memory`".into()));
        };
        let asked_batch = settings.prefill_chunk.map(|chunk| chunk.0.min(context));
        let (batch, threads) = (asked_batch.unwrap_or(RESIDENT_BATCH.min(context)), settings.choice().threads as u64);
        let scratch_per_token = (shape.scratch_per_token() + 4 * shape.hidden) as u64;
        let widest = [shape.hidden, shape.shared_width, shape.query_width()].into_iter().max().unwrap_or(0) as u64;
        let resident = Plan {
            device: Device::Cpu,
            pinned: 0,
            coarse_head: 0,
            budget,
            common: model.common_bytes(),
            kv_cache: (shape.layers * KvCache::bytes(settings.kv_type, shape.kv_heads, shape.head_size, context))
                as u64,
            scratch: batch as u64 * scratch_per_token,
            // Huge pages round each layer's slots up, and map the neighbours of its common weights.
            overhead: 48 * MIB
                + 6 * MIB * shape.layers as u64
                + 448 * shape.vocabulary as u64
                + threads * (MIB + 512 * widest),
            experts: model.weights.experts().map(|matrix| matrix.size() as u64).sum(),
            slots: None,
            slot_bytes: model.weights.routed().map(|routed| Placement::slot_bytes(model, &routed.experts) as u64).sum(),
            context,
            batch,
            scratch_per_token,
        };
        let refuse = |needed: u64| {
            let needed = Size(needed.next_multiple_of(MIB));
            let needed = if needed.0 < 1 << 30 { needed } else { Size(needed.0.next_multiple_of(128 * MIB)) };
            Error::Invalid(match settings.memory.filter(|memory| memory.0 == budget) {
                Some(memory) => format!("`memory`: {memory} is too little; these settings need at least {needed}"),
                None => {
                    format!("this machine has {} to spare, but these settings need at least {needed}", Size(budget))
                }
            })
        };
        let may_stay = asked_slots.is_none() && !crate::tier::needs_streaming(settings);
        if resident.slot_bytes == 0 || (may_stay && resident.total() <= budget) {
            let spare = budget.checked_sub(resident.total()).ok_or_else(|| refuse(resident.total()))?;
            let coarse_head = Some(coarse_head(model, settings)).filter(|&bytes| bytes <= spare).unwrap_or(0);
            return Ok(Plan { coarse_head, ..resident });
        }

        let (fixed, slot_bytes) = (resident.common + resident.kv_cache + resident.overhead, resident.slot_bytes);
        let scratch = STREAMED_BATCH[0].min(batch) as u64 * scratch_per_token;
        let fewest = top_k as u64 * slot_bytes;
        let for_decode = asked_slots.unwrap_or(top_k) as u64 * slot_bytes + scratch;
        let needed = fixed + for_decode.max(fewest + asked_batch.unwrap_or(0) as u64 * scratch_per_token);
        if needed > budget {
            return Err(refuse(needed));
        }
        let slots = asked_slots.unwrap_or(experts.min(((budget - fixed - scratch) / slot_bytes) as usize));
        let largest_batch = ((budget - fixed - fewest) / scratch_per_token) as usize;
        let batch = asked_batch.unwrap_or(largest_batch.min(STREAMED_BATCH[1]).min(context));
        Ok(Plan { scratch, experts: slots as u64 * slot_bytes, slots: Some(slots), batch, ..resident })
    }

    pub fn total(&self) -> u64 {
        self.common + self.kv_cache + self.scratch + self.overhead + self.experts
    }

    /// The part of the host's memory that other processes cannot have.
    pub fn host_bytes(&self) -> u64 {
        if self.device == Device::Cuda { self.overhead + self.pinned } else { self.total() + self.coarse_head }
    }

    /// The part of [`Plan::host_bytes`] that is the model's own pages, which processes that map the same files share.
    pub fn shared_bytes(&self) -> u64 {
        if self.device == Device::Cuda || self.slots.is_some() { 0 } else { self.common + self.experts }
    }

    pub fn capacity(&self) -> Capacity {
        Capacity { context: self.context, batch: self.batch }
    }

    /// The slots of each layer whose memory a batch of `tokens` needs.
    pub fn slots_lent_to(&self, tokens: usize) -> usize {
        // A GPU's working memory is set aside for good.
        if self.device != Device::Cpu {
            return 0;
        }
        let over = (self.total() - self.scratch + tokens as u64 * self.scratch_per_token).saturating_sub(self.budget);
        over.div_ceil(self.slot_bytes.max(1)) as usize
    }
}

/// The bounds allow for the rounding of the default kernel, and the reference is to stay plain.
fn coarse_head(model: &Model, settings: &Settings) -> u64 {
    let is_wanted = settings.prune_head && settings.projection.is_none_or(|name| name.get() == "vector");
    if is_wanted { Pruner::bytes(&model.weights.head) as u64 } else { 0 }
}

/// The model's shape, with the number of active experts that `settings` ask for.
pub(crate) fn shape(model: &Model, settings: &Settings) -> Result<Shape> {
    let mut shape = model.config.shape.clone();
    if let Some(active) = settings.active_experts {
        if active.0 > shape.mixture.experts {
            let (asked, experts) = (active.0, shape.mixture.experts);
            return Err(Error::Invalid(format!(
                "`active-experts`: {asked} is more than the model's {experts} experts"
            )));
        }
        shape.mixture.top_k = active.0;
    }
    Ok(shape)
}
