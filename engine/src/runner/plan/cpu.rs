//! The plan for the CPU, from which a GPU's starts.

use particle_kernels::attention::Pages;
use particle_kernels::pruning::Pruner;
use particle_kernels::routing::CoarseRouters;
use particle_kernels::{Buffer, Capacity, Device, Shape};

use super::sizes::Plan;
use crate::experts::source::Placement;
use crate::experts::tier::needs_streaming;
use crate::settings::USUAL_CONTEXT;
use crate::{Error, Model, Result, Settings, Size, machine};

pub const MIB: u64 = 1 << 20;
/// Tokens in a batch of a resident model: enough for each expert to get a good many.
const RESIDENT_BATCH: usize = 512;
/// Streaming keeps working memory for this many tokens, and borrows slots for more, up to the largest batch.
pub const STREAMED_BATCH: usize = 64;
pub const LARGEST_BATCH: usize = 16384;

impl Plan {
    /// The plan for the CPU of a machine with `available` bytes free, if that is known.
    pub fn within(model: &Model, settings: &Settings, available: Option<u64>) -> Result<Plan> {
        let shape = shape(model, settings)?;
        let asked_slots = settings.expert_cache_slots.filter(|_| shape.mixture.experts > 0).map(|slots| slots.0);
        if let Some(slots) = asked_slots.filter(|&slots| slots < shape.mixture.top_k) {
            let top_k = shape.mixture.top_k;
            return Err(Error::Invalid(format!(
                "`expert-cache-slots`: {slots} cannot hold the {top_k} experts of one token"
            )));
        }
        let free = available.map(|bytes| bytes.saturating_sub((bytes / 32).max(160 * MIB)));
        let Some(budget) = settings.memory.map(|memory| memory.0).into_iter().chain(free).min() else {
            return Err(Error::Invalid("this system does not say how much memory is free; set `memory`".into()));
        };
        let resident = resident(model, settings, &shape, budget)?;
        let may_stay = asked_slots.is_none() && !needs_streaming(settings) && resident.total() <= budget;
        if resident.slot_bytes > 0 && !may_stay {
            return streamed(resident, model, settings, &shape);
        }
        let spare = budget.checked_sub(resident.total()).ok_or_else(|| refusal(settings, budget, resident.total()))?;
        let coarse_head = Some(coarse_head(model, settings)).filter(|&bytes| bytes <= spare).unwrap_or(0);
        let for_pages = resident.kv_cache + spare - coarse_head;
        Ok(Plan { coarse_head, ..resident }.with_kv_limit(for_pages, model, settings))
    }
}

/// The bytes of the host's memory that a plan can start from, if the system says.
pub(crate) fn host_memory(settings: &Settings) -> Option<u64> {
    if settings.memory.is_some() { machine::memory_on_request() } else { machine::available_memory() }
}

/// The positions that must fit, over all sequences.
pub fn room_positions(model: &Model, settings: &Settings) -> Result<usize> {
    let limit = model.config.context;
    let longest = settings.max_context.map(|context| context.0);
    if let Some(context) = longest.filter(|&context| context > limit) {
        return Err(Error::Invalid(format!("`max-context`: {context} positions are beyond the model's {limit}")));
    }
    Ok(longest.max(settings.room).unwrap_or(USUAL_CONTEXT.min(limit)).max(1))
}

/// The tokens in a batch, if `usual` is what the back end would take.
pub fn batch(model: &Model, settings: &Settings, usual: usize) -> Result<usize> {
    let most = if settings.max_context.is_some() { room_positions(model, settings)? } else { usize::MAX };
    Ok(settings.prefill_chunk.map_or(usual, |chunk| chunk.0).min(most))
}

/// With all experts in memory, whether or not that fits.
fn resident(model: &Model, settings: &Settings, shape: &Shape, budget: u64) -> Result<Plan> {
    let batch = batch(model, settings, RESIDENT_BATCH)?;
    let ngrams = shape.ngrams.map_or(0, |ngrams| ngrams.width);
    let scratch_per_token = (shape.scratch_per_token() + model.embedding_bytes() + 4 * ngrams) as u64;
    let widest = shape.residual_width().max(shape.shared_width).max(shape.width(Buffer::Attended)) as u64;
    let slot_bytes = model.weights.routed().map(|routed| Placement::slot_bytes(model, &routed.experts) as u64).sum();
    let plan = Plan {
        device: Device::Cpu,
        budget,
        common: model.common_bytes(),
        kv_cache: 0,
        scratch: 0,
        overhead: 48 * MIB
            + (384 + 4 * Capacity::LOGIT_ROWS as u64) * shape.vocabulary as u64
            + settings.choice(Device::Cpu).threads as u64 * (MIB + 512 * widest),
        experts: model.weights.experts().map(|matrix| matrix.size() as u64).sum(),
        slots: None,
        slot_bytes,
        pinned: 0,
        coarse_head: 0,
        context: 0,
        most_pages: 0,
        page_bytes: 0,
        bytes_by_kind: [0; 3],
        reserved_pages: 0,
        batch,
        own_batch: batch,
        is_host_memory: true,
        scratch_per_token,
        fewest_slot_bytes: shape.mixture.top_k as u64 * slot_bytes,
    };
    let plan = plan.with_pages(Pages::new(settings.kv_type, shape).bytes(), shape, room_positions(model, settings)?);
    let scratch_per_token = scratch_per_token + plan.window_bytes_per_token();
    Ok(Plan { scratch: batch as u64 * scratch_per_token, scratch_per_token, ..plan })
}

/// Slots take all that is left. Batches and KV pages borrow from them, as they come.
fn streamed(resident: Plan, model: &Model, settings: &Settings, shape: &Shape) -> Result<Plan> {
    let routers = model.weights.routed().map(|routed| CoarseRouters::bytes(&routed.router.linear.weights) as u64);
    let resident = Plan { overhead: resident.overhead + routers.sum::<u64>(), ..resident };
    let Plan { budget, slot_bytes, page_bytes, scratch_per_token, fewest_slot_bytes, .. } = resident;
    let asked_slots = settings.expert_cache_slots.map(|slots| slots.0.min(shape.mixture.experts));
    let scratch = STREAMED_BATCH.min(resident.batch) as u64 * scratch_per_token;
    let for_decode = asked_slots.unwrap_or(shape.mixture.top_k) as u64 * slot_bytes + scratch;
    let for_prompt = fewest_slot_bytes + if settings.prefill_chunk.is_some() { resident.scratch } else { scratch };
    let needed = resident.fixed() + resident.kv_cache + for_decode.max(for_prompt);
    if needed > budget {
        return Err(refusal(settings, budget, needed));
    }
    let spare = budget - resident.fixed();
    // What one sequence starts with. A decode step has a state to read, one to write, and a checkpoint.
    let kv_cache = resident.in_full_pages([1, 1, 3]) as u64 * page_bytes;
    let all_experts = shape.mixture.experts as u64 * slot_bytes;
    let experts = asked_slots.map_or(all_experts.min(spare - kv_cache - scratch), |slots| slots as u64 * slot_bytes);
    let largest_batch = ((spare - kv_cache - fewest_slot_bytes) / scratch_per_token) as usize;
    let batch = batch(model, settings, largest_batch.min(LARGEST_BATCH))?;
    let plan = Plan {
        kv_cache,
        scratch,
        experts,
        slots: Some((experts / slot_bytes) as usize),
        batch,
        own_batch: batch,
        ..resident
    };
    Ok(plan.with_kv_limit(spare - for_prompt, model, settings))
}

fn refusal(settings: &Settings, budget: u64, needed: u64) -> Error {
    let needed = Size(needed.next_multiple_of(if needed < 1 << 30 { MIB } else { 128 * MIB }));
    Error::Invalid(match settings.memory.filter(|memory| memory.0 == budget) {
        Some(memory) => format!("`memory`: {memory} is too little; these settings need at least {needed}"),
        None => format!("this machine has {} to spare, but these settings need at least {needed}", Size(budget)),
    })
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
            let asked = active.0;
            let experts = shape.mixture.experts;
            return Err(Error::Invalid(format!(
                "`active-experts`: {asked} is more than the model's {experts} experts"
            )));
        }
        shape.mixture.top_k = active.0;
    }
    Ok(shape)
}
