//! Whether a session runs on a GPU, and how it then divides the GPU's memory.

use std::collections::BTreeSet;
use std::sync::{Mutex, PoisonError};

use particle_kernels::{Capacity, Device, Format, PAGE, gpu, registry, validate};

use super::cpu::{LARGEST_BATCH, MIB, STREAMED_BATCH, batch, host_memory, room_positions, shape};
use super::sizes::Plan;
use crate::timings::Timing;
use crate::{Error, Model, Result, Settings, Size, tier};

/// What CUDA's context and the kernels take of a GPU's own memory, with a margin for rounding.
const DRIVER_BYTES: u64 = 640 * MIB;
/// Tokens in a batch, unless its working memory would pass an eighth of the budget.
const BATCH: usize = 2048;
/// A streamed model keeps working memory for this many on CUDA, where borrowing more takes some milliseconds.
const CUDA_STREAMED_BATCH: usize = 256;
const LEAST: Capacity = Capacity { context: 1, pages: 1, batch: 1 };

/// Lets later processes reuse the GPU kernels that this one compiles.
pub fn keep_gpu_kernels() {
    if let Ok(folder) = crate::cache_dir() {
        gpu::keep_kernels_in(folder.join("kernels"));
    }
}

/// The back end that `settings` name. For `auto`, a GPU that can run the model, passes a self-check and has not
/// proved slower, or the CPU.
pub(crate) fn choose_device(model: &Model, settings: &Settings) -> Result<Device> {
    let device = settings.backend.or_else(|| registry::devices().pop()).unwrap_or(Device::Cpu);
    if device == Device::Cpu || settings.backend.is_some() {
        return Ok(device);
    }
    // Mistakes that no back end could bear are errors here, and no reason to try the CPU.
    unbounded(model, settings)?;
    let on_cpu = || registry::open(Device::Cpu, &model.config.shape, LEAST, &settings.choice(Device::Cpu)).is_ok();
    if metal_wins(model, settings).and_then(|answer| answer.recall()) == Some(false) && on_cpu() {
        return Ok(Device::Cpu);
    }
    let checked = plan(device, model, settings, host_memory(settings)).and_then(|_| self_check(model, device));
    Ok(checked.inspect_err(|cause| log::warn!("using the CPU, not {device}: {cause}")).map_or(Device::Cpu, |()| device))
}

/// Whether Metal has proved faster than the CPU for models of this shape and size. `None` without Metal.
pub(crate) fn metal_wins(model: &Model, settings: &Settings) -> Option<Timing> {
    let sizes = [model.common_bytes(), model.expert_bytes()];
    let threads = settings.choice(Device::Cpu).threads;
    let ceilings = [settings.memory, settings.gpu_memory];
    let question = || format!("metal {:?} {sizes:?} {threads} {ceilings:?}", model.config.shape);
    gpu::is_present(Device::Metal).then(|| Timing::of(&question()))
}

/// The plan for a CPU with all the memory it could want.
fn unbounded(model: &Model, settings: &Settings) -> Result<Plan> {
    Plan::within(model, &Settings { memory: None, prune_head: false, ..settings.clone() }, Some(u64::MAX))
}

pub(super) fn plan(device: Device, model: &Model, settings: &Settings, available: Option<u64>) -> Result<Plan> {
    keep_gpu_kernels();
    gpu::supports(device, &shape(model, settings)?, &settings.choice(device))?;
    divide(model, settings, device, gpu::room(device)?, available)
}

/// Compares the GPU with the CPU on a small random layer, once for each of the model's formats.
fn self_check(model: &Model, device: Device) -> Result<()> {
    static PASSED: Mutex<BTreeSet<Format>> = Mutex::new(BTreeSet::new());
    let mut passed = PASSED.lock().unwrap_or_else(PoisonError::into_inner);
    let weights = model.weights.common().chain(model.weights.experts());
    let mut formats: BTreeSet<_> = weights.map(|matrix| matrix.format).collect();
    // Every check has norms and a router in F32.
    if formats.len() > 1 {
        formats.remove(&Format::F32);
    }
    for format in &formats - &passed {
        let outcome = validate::defaults(device, format).run(0)?;
        if !outcome.passed {
            return Err(Error::Invalid(format!(
                "its self-check failed on {format} weights, by {:.1e} in {}; see `particle validate-kernels`",
                outcome.error, outcome.operation
            )));
        }
        passed.insert(format);
    }
    Ok(())
}

fn divide(model: &Model, settings: &Settings, device: Device, room: gpu::Room, available: Option<u64>) -> Result<Plan> {
    let unbounded = unbounded(model, settings)?;
    let shape = shape(model, settings)?;
    // Pinned and wired pages cannot be swapped, so a part of what is free stays so.
    let host = settings.memory.map(|memory| memory.0).into_iter().chain(available.map(|free| free - free / 8)).min();
    let host = host.unwrap_or(u64::MAX);
    let is_host_memory = room.is_host_memory;
    let (free, overhead) = match is_host_memory {
        true => (room.free.min(host), unbounded.overhead + if device == Device::Cuda { DRIVER_BYTES } else { 0 }),
        // What the context holds is no longer free, but it counts in the overhead.
        false => (room.free + DRIVER_BYTES / 2, DRIVER_BYTES),
    };
    let budget = settings.gpu_memory.map_or(free, |ceiling| ceiling.0.min(free));
    let positions = room_positions(model, settings)?;
    let pages = positions.div_ceil(PAGE);
    let unbounded = unbounded.with_pages(gpu::page_bytes(&shape, settings.kv_type), &shape, positions);
    let buffers = |batch| gpu::scratch_bytes(&shape, Capacity { context: unbounded.context, pages, batch });
    let windows = |batch| batch as u64 * unbounded.window_bytes_per_token();
    let scratch = |batch| buffers(batch) + windows(batch);
    let modest = (0..6).map(|halvings| BATCH >> halvings).find(|&batch| scratch(batch) <= budget / 8);
    let batch = batch(model, settings, modest.unwrap_or(BATCH >> 5))?;
    let Plan { kv_cache, page_bytes, .. } = unbounded;
    let mut plan = Plan {
        device,
        budget,
        scratch: scratch(batch),
        overhead,
        batch,
        own_batch: batch,
        is_host_memory,
        ..unbounded.clone()
    };

    if plan.slot_bytes > 0 && (plan.slots.is_some() || plan.total() > budget) {
        // A long prompt borrows slots, as it does on the CPU. On CUDA that would gain nothing for a given number of them.
        let is_fixed =
            settings.prefill_chunk.is_some() || device == Device::Cuda && settings.expert_cache_slots.is_some();
        // CUDA's prompts are short of slots well before they are down to one token's.
        let lendable = |slots: usize| {
            slots.saturating_sub(shape.mixture.top_k.max(if device == Device::Cuda { slots / 3 } else { 0 }))
        };
        // A GPU keeps the pages that a batch's windows have taken, so those cannot be borrowed, and get a small share.
        let largest = LARGEST_BATCH.min((budget / 64 / windows(1).max(1)) as usize).max(batch);
        let largest = super::cpu::batch(model, settings, largest)?;
        if !is_fixed {
            let least = if device == Device::Cuda { CUDA_STREAMED_BATCH } else { STREAMED_BATCH };
            // Each further token adds no more than the one before, but for rounding.
            let per_token = (buffers(2 * least) - buffers(least)) / least as u64 + 256;
            // Where slots take all that is left, they are enough for a batch. A given number of them may not be.
            let borrowed =
                |slots: usize| lendable(slots.min(shape.mixture.experts)) as u64 * plan.slot_bytes / per_token;
            let borrowed = settings.expert_cache_slots.map_or(batch, |slots| borrowed(slots.0) as usize);
            let own_batch = batch.saturating_sub(borrowed).max(batch.min(least));
            plan = Plan {
                own_batch,
                scratch: buffers(own_batch) + windows(largest),
                scratch_per_token: per_token,
                ..plan
            };
        }
        // CUDA and its compiler take about as much of the host's memory as of the GPU's.
        let host_overhead = unbounded.overhead + if room.is_host_memory { 0 } else { DRIVER_BYTES };
        let fixed = plan.total() - plan.experts;
        let spare_host = host.saturating_sub(host_overhead);
        // A tier is asked for every expert, and may want evicted ones back from a copy of the slots in the host.
        let has_tier = tier::needs_streaming(settings);
        let for_slots = budget.saturating_sub(fixed).min(if has_tier { spare_host } else { u64::MAX });
        let slots = settings.expert_cache_slots.map_or((for_slots / plan.slot_bytes) as usize, |slots| slots.0);
        let slots = slots.clamp(shape.mixture.top_k, shape.mixture.experts);
        let all = shape.mixture.experts as u64 * plan.slot_bytes;
        let pinned = if room.is_host_memory || has_tier { 0 } else { all.min(spare_host) };
        plan = Plan { slots: Some(slots), experts: slots as u64 * plan.slot_bytes, pinned, ..plan };
        if !is_fixed {
            plan.batch = largest;
            plan.batch = plan.batch_with(lendable(slots));
        }
    }
    if let Some(spare) = budget.checked_sub(plan.total()) {
        let slab = gpu::SLAB_PAGES as u64 * page_bytes;
        return Ok(plan.with_kv_limit(kv_cache + spare / slab * slab, model, settings));
    }
    let needed = Size(plan.total().next_multiple_of(16 * MIB));
    let ceilings = [("gpu-memory", settings.gpu_memory), ("memory", settings.memory)];
    Err(Error::Invalid(match ceilings.into_iter().find(|&(_, size)| size == Some(Size(budget))) {
        Some((name, _)) => format!("`{name}`: {} is too little; these settings need at least {needed}", Size(budget)),
        None => format!("the GPU has {} to spare, but these settings need at least {needed}", Size(budget)),
    }))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::settings::Count;
    use crate::sources::synth::Preset;

    #[test]
    fn experts_are_resident_if_they_fit_and_otherwise_fill_the_ceiling() {
        let folder = tempfile::tempdir().unwrap();
        let model = Preset::named("small").unwrap().model_in(folder.path());
        let plan = |ceiling: Option<u64>, is_host_memory| {
            let settings =
                Settings { gpu_memory: ceiling.map(Size), prefill_chunk: Some(Count(64)), ..Settings::default() };
            divide(&model, &settings, Device::Cuda, gpu::Room { free: 8 << 30, is_host_memory }, Some(8 << 30))
        };
        for is_host_memory in [false, true] {
            let resident = plan(None, is_host_memory).unwrap();
            assert_eq!((resident.slots, resident.pinned), (None, 0));
            let ceiling = resident.total() - resident.experts / 2;
            let streamed = plan(Some(ceiling), is_host_memory).unwrap();
            assert!(streamed.total() <= ceiling && streamed.total() + streamed.slot_bytes > ceiling);
            assert_eq!(streamed.pinned >= resident.experts, !is_host_memory);
            assert_eq!(streamed.slots_lent_to(streamed.batch, streamed.most_pages), 0);
            assert!(streamed.context >= 4096 && resident.context > streamed.context);
            let refusal = plan(Some(resident.total() - resident.experts), is_host_memory).unwrap_err().to_string();
            assert!(refusal.starts_with("`gpu-memory`: ") && refusal.contains("need at least"), "{refusal}");
            assert_eq!(resident.host_bytes() == resident.total(), is_host_memory);
        }
    }

    #[test]
    fn a_prompt_fits_the_slots_that_it_borrows_and_never_borrows_for_window_pages() {
        for (name, device) in
            ["tiny", "tiny-gpt-oss"].into_iter().flat_map(|name| [(name, Device::Metal), (name, Device::Cuda)])
        {
            let folder = tempfile::tempdir().unwrap();
            let model = Preset { experts: 128, ..Preset::named(name).unwrap() }.model_in(folder.path());
            let shape = &model.config.shape;
            let plan = |gpu_memory| {
                let room = gpu::Room { free: 8 << 30, is_host_memory: device == Device::Metal };
                divide(&model, &Settings { gpu_memory, ..Settings::default() }, device, room, None)
            };
            let resident = plan(None).unwrap();
            let ceilings = (1..).map(|steps| resident.total().saturating_sub(steps * resident.slot_bytes));
            let plans =
                ceilings.take_while(|&ceiling| ceiling > 0).filter_map(|ceiling| plan(Some(Size(ceiling))).ok());
            let borrowing = Vec::from_iter(plans.filter(|plan| plan.batch > plan.own_batch));
            assert!(!borrowing.is_empty(), "{name} on {device}");
            for plan in borrowing {
                assert_eq!(plan.slots_lent_to(STREAMED_BATCH, 1), 0);
                let windows = plan.batch as u64 * plan.window_bytes_per_token();
                for tokens in [1, plan.own_batch + 1, plan.batch / 2, plan.batch] {
                    let lent = plan.slots_lent_to(tokens, 1);
                    let capacity = Capacity { batch: plan.batch_with(lent), ..plan.capacity() };
                    assert!(capacity.batch >= tokens && plan.slots >= Some(lent + shape.mixture.top_k));
                    let available = plan.scratch + lent as u64 * plan.slot_bytes;
                    assert!(gpu::scratch_bytes(shape, capacity) + windows <= available, "{tokens} tokens: {plan:?}");
                }
            }
        }
    }
}
