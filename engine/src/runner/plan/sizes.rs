//! A memory plan, and what follows from it for a batch.

use particle_kernels::{Capacity, Device, PAGE, PageKind, Shape};
use serde::Serialize;

use crate::{Model, Settings};

/// All sizes are in bytes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Plan {
    /// With a GPU, the sizes are of its memory, but for `pinned`.
    #[serde(skip)]
    pub device: Device,
    /// The `memory` setting, or what the machine has free less a margin.
    pub budget: u64,
    pub common: u64,
    /// What is set aside. It grows into the rest of the budget, and on the CPU into slots.
    pub kv_cache: u64,
    /// Working memory for batches.
    pub scratch: u64,
    /// The program, its threads, the metadata, the tokenizer and the logits.
    pub overhead: u64,
    /// The slots, or all experts if they are resident.
    pub experts: u64,
    /// Slots in each layer; `None` if the model is resident. What they leave of `experts` gives some layers one more.
    pub slots: Option<usize>,
    /// One slot in every layer.
    pub slot_bytes: u64,
    /// Experts held in the host's memory, for a GPU that streams them into its own.
    pub pinned: u64,
    /// For greedy decoding's copy of the output head. It comes out of what `total` leaves of the budget, or is 0.
    pub coarse_head: u64,
    /// The longest that one sequence can get, and the most KV pages of all together.
    pub context: usize,
    pub most_pages: usize,
    pub page_bytes: u64,
    /// The exact size of each kind of page.
    #[serde(skip)]
    pub(crate) bytes_by_kind: [u64; 3],
    /// What windows and recurrent states can take for one sequence with its checkpoints, counted in KV pages. `kv_cache` includes it.
    #[serde(skip)]
    pub reserved_pages: usize,
    /// The most tokens that go through the layers together.
    pub batch: usize,
    /// Those that the back end starts with room for. The CPU's pages cost nothing until they are used.
    #[serde(skip)]
    pub(super) own_batch: usize,
    /// Whether the sizes are of the host's memory.
    #[serde(skip)]
    pub(super) is_host_memory: bool,
    pub(super) scratch_per_token: u64,
    /// The slots that are never lent.
    #[serde(skip)]
    pub(super) fewest_slot_bytes: u64,
}

impl Plan {
    pub fn total(&self) -> u64 {
        self.common + self.kv_cache + self.scratch + self.overhead + self.experts
    }

    /// The part of the host's memory that other processes cannot have.
    pub fn host_bytes(&self) -> u64 {
        if self.is_host_memory { self.total() + self.coarse_head } else { self.overhead + self.pinned }
    }

    /// The part of [`Plan::host_bytes`] that is the model's own pages, which processes that map the same files share.
    pub fn shared_bytes(&self) -> u64 {
        if self.device == Device::Cuda || self.slots.is_some() { 0 } else { self.common + self.experts }
    }

    pub fn capacity(&self) -> Capacity {
        let pages = ((self.kv_cache / self.page_bytes) as usize).saturating_sub(self.reserved_pages).max(1);
        Capacity { context: self.context, pages, batch: self.batch_with(0) }
    }

    /// The most tokens that the back end's working memory holds, if so many slots of each layer are lent to it.
    pub(crate) fn batch_with(&self, lent: usize) -> usize {
        self.batch.min(self.own_batch + (lent as u64 * self.slot_bytes / self.scratch_per_token) as usize)
    }

    /// The memory of so many pages of each kind, counted in full KV pages.
    pub(crate) fn in_full_pages(&self, [full, window, states]: [usize; 3]) -> usize {
        let [_, window_bytes, state_bytes] = self.bytes_by_kind;
        full + (window as u64 * window_bytes + states as u64 * state_bytes).div_ceil(self.page_bytes) as usize
    }

    /// With pages of these `bytes` by kind, and room for one sequence of so many `positions`.
    pub(super) fn with_pages(self, bytes: [usize; 3], shape: &Shape, positions: usize) -> Plan {
        let bytes_by_kind = bytes.map(|bytes| bytes as u64);
        let plan = Plan { page_bytes: bytes_by_kind[PageKind::Full as usize].max(4096), bytes_by_kind, ..self };
        // Itself, a checkpoint, and the start of a step. A state is also written anew by each batch.
        let windows = 3 * shape.window().map_or(0, |window| window.min(positions.max(1 << 12)).div_ceil(PAGE) + 3);
        let reserved_pages = plan.in_full_pages([0, windows, 6]);
        let kv_cache =
            ((positions.div_ceil(PAGE) + reserved_pages) as u64).saturating_mul(plan.page_bytes).min(1 << 60);
        Plan { reserved_pages, kv_cache, ..plan }
    }

    /// A batch holds all of its positions in a window's pages, until it has ended.
    pub(super) fn window_bytes_per_token(&self) -> u64 {
        self.bytes_by_kind[PageKind::Window as usize].div_ceil(PAGE as u64)
    }

    /// The slots of each layer whose memory a batch of `tokens` needs, beside so many KV `pages`.
    pub fn slots_lent_to(&self, tokens: usize, pages: usize) -> usize {
        if self.slots.is_none() {
            return 0;
        } else if self.device != Device::Cpu {
            let needed = tokens.saturating_sub(self.own_batch) as u64 * self.scratch_per_token;
            return needed.div_ceil(self.slot_bytes) as usize;
        }
        self.needed(tokens, pages).saturating_sub(self.budget).div_ceil(self.slot_bytes) as usize
    }

    /// Whether some layers may have a slot more than [`Plan::slots`].
    pub(crate) fn has_odd_slots(&self) -> bool {
        self.slots.is_some_and(|slots| self.experts > slots as u64 * self.slot_bytes)
    }

    /// The bytes that such a batch leaves for those. Small batches count as one size, so that they move no slots.
    pub(crate) fn odd_bytes(&self, tokens: usize, pages: usize) -> u64 {
        let lent = self.slots_lent_to(tokens, pages) as u64 * self.slot_bytes;
        let needed = self.needed(tokens.max((self.scratch / self.scratch_per_token) as usize), pages);
        (self.budget + lent).saturating_sub(needed)
    }

    /// On the CPU, if no slot were lent.
    fn needed(&self, tokens: usize, pages: usize) -> u64 {
        let slots = self.slots.unwrap_or(0) as u64 * self.slot_bytes;
        self.fixed() + slots + pages as u64 * self.page_bytes + tokens as u64 * self.scratch_per_token
    }

    /// The most tokens in a batch, beside so many KV `pages`.
    pub(crate) fn batch_beside(&self, pages: usize) -> usize {
        if self.device != Device::Cpu || self.slots.is_none() {
            return self.batch;
        }
        let spare = self.budget - self.fixed() - self.fewest_slot_bytes - pages as u64 * self.page_bytes;
        self.batch.min((spare / self.scratch_per_token) as usize)
    }

    pub(super) fn fixed(&self) -> u64 {
        self.common + self.overhead
    }

    /// Lets the KV cache grow to `bytes`.
    pub(super) fn with_kv_limit(self, bytes: u64, model: &Model, settings: &Settings) -> Plan {
        let most_pages = (bytes / self.page_bytes) as usize;
        let limit = settings.max_context.map_or(model.config.context, |context| context.0);
        Plan {
            most_pages,
            context: limit.min(most_pages.saturating_sub(self.reserved_pages).saturating_mul(PAGE)),
            ..self
        }
    }
}
