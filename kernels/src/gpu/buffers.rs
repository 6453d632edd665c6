//! The working memory of a back end, carved from one allocation. Sizes are counted in 4-byte words.

use super::arguments::{Tile, after, words};
use super::driver::{Address, Driver};
use super::step::Step;
use crate::cpu::Helper;
use crate::{AttentionShape, Buffer, Capacity, Pick, Result, Shape};

/// Positions that one block of split attention takes.
pub const RUN: usize = 128;
/// A grid has a multiple of this many runs, so that a replayed step serves many positions.
pub const RUN_STEP: usize = 8;
/// The branches that a kernel can list. Its time grows with their square.
pub const MOST_BRANCHES: usize = 1024;
/// Split attention has room for the parts of so many tokens at a time, as far as they fit in so many words.
const PART_TOKENS: usize = 256;
const PART_WORDS: usize = 8 << 20;

/// The runs for a token that sees `positions`.
pub fn runs(positions: usize) -> usize {
    positions.div_ceil(RUN).next_multiple_of(RUN_STEP)
}

/// What one run of one token leaves for all heads.
pub fn run_words(shape: &AttentionShape) -> usize {
    shape.heads * (shape.value_size() + 2)
}

/// A row for each pick if routed, for each token if shared.
#[derive(Clone, Copy)]
pub struct Branches {
    pub hidden: Address,
    pub output: Address,
}

pub struct Buffers {
    pub step: Address,
    /// By [`Buffer`].
    rows: [Address; Buffer::ALL.len()],
    /// A block's input, and any other input, in the form that a product reads. Narrowing also goes through the second.
    pub normed: Address,
    pub converted: Address,
    /// What split attention has found in each run of positions, an indexer's scores, or logits that the GPU draws from.
    pub parts: Address,
    pub part_words: usize,
    /// A row for each token, of the last router and of one that is run early.
    pub router_logits: Address,
    pub early_logits: Address,
    /// What the host may ask for: the batch's picks, scores and ranking, the early picks, and the input for a [`Helper`].
    pub routes: Address,
    pub routed: Branches,
    pub shared: Branches,
    /// The tiles of one listed product or of two, then their branches.
    pub list: Address,
    /// Where each layer's resident experts are: a tile for each one's gate and up, then one for each down.
    pub tables: Address,
    pub base: Address,
    pub bytes: u64,
}

impl Buffers {
    pub fn allocate(driver: &mut dyn Driver, shape: &Shape, capacity: Capacity) -> Result<Buffers> {
        let base = driver.allocate(Buffers::new(shape, capacity, 0).bytes as usize)?;
        Ok(Buffers::new(shape, capacity, base))
    }

    pub fn new(shape: &Shape, capacity: Capacity, base: Address) -> Buffers {
        let Shape { mixture, hidden, .. } = *shape;
        let batch = capacity.batch;
        let branches = batch * mixture.top_k;
        // A decode step puts the shared expert's branches after the routed ones.
        let listed = branches + batch.min(MOST_BRANCHES / (mixture.top_k + 1)).max(1);
        let mut end = base;
        let mut take = |words: usize| {
            let next = after(end, words.next_multiple_of(64));
            std::mem::replace(&mut end, next)
        };
        let widths = Buffer::ALL.map(|buffer| shape.width(buffer));
        // No form of a row of 64 or more values is larger than its floats.
        let most_heads = shape.attentions().map(|attention| attention.heads).max().unwrap_or(1);
        let widest = [shape.shared_width, (mixture.top_k + 1) * mixture.width.max(64), 64 * most_heads];
        let one_token = runs(capacity.context) * shape.attentions().map(run_words).fold(RUN, usize::max);
        let logit_words = Capacity::LOGIT_ROWS * shape.vocabulary;
        let part_words = (PART_TOKENS * one_token).min(PART_WORDS).max(one_token).max(logit_words);
        Buffers {
            router_logits: take(batch * mixture.experts),
            early_logits: take(batch * mixture.experts),
            routes: take(route_words(shape, batch)),
            step: take(Step::usual_words(shape, capacity)),
            rows: widths.map(|width| take(batch * width)),
            normed: take(batch * hidden.max(64)),
            converted: take(batch * widest.into_iter().chain(widths).fold(0, usize::max)),
            parts: take(part_words),
            part_words,
            routed: Branches { hidden: take(listed * mixture.width), output: take(listed * hidden) },
            shared: Branches { hidden: take(batch * shape.shared_width), output: take(batch * hidden) },
            list: take(words::<Tile>(2 * listed) + listed),
            tables: take(shape.layers * table_words(shape)),
            base,
            bytes: end - base,
        }
    }
}

impl std::ops::Index<Buffer> for Buffers {
    type Output = Address;

    fn index(&self, buffer: Buffer) -> &Address {
        &self.rows[buffer as usize]
    }
}

pub fn table_words(shape: &Shape) -> usize {
    words::<Tile>(2 * (shape.mixture.experts + 1))
}

/// Of [`Buffers::routes`], with room to align its parts.
pub fn route_words(shape: &Shape, tokens: usize) -> usize {
    let of_routers = words::<Pick>(2 * tokens * shape.mixture.top_k) + 2 * tokens * shape.mixture.experts;
    of_routers + tokens.min(Helper::TOKENS) * shape.hidden + 8
}
