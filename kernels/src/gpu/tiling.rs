//! How the rows of a product are dealt to blocks and warps. Only `lanes` affects the bits of a result.

use super::kernel::{Kernel, Program};
use crate::{Format, Matrix};

/// Half of a multiprocessor's registers at 56 a thread, which leaves room for the next kernel to start early.
const BLOCK_WARPS: usize = 18;
/// A block of that size with more steps of two rows than this, and no other block to follow it, is bound by unpacking. It gets a whole multiprocessor.
const FEW_STEPS: usize = 2;
const MOST_WARPS: usize = 32;
/// Longer blocks would leave multiprocessors idle at the end of a large matrix.
const MOST_STEPS: usize = 8;

/// The most tokens that meet an expert's weights at once in a step of several sequences.
pub const FEW_TOKENS: usize = 4;

/// A block has `teams` teams of `lanes` lanes. Each works on `rows` rows and `tokens` tokens at a time, `steps` times.
#[derive(Clone, Copy, Debug)]
pub struct Tiling {
    pub tokens: usize,
    pub rows: usize,
    pub lanes: usize,
    pub teams: usize,
    pub steps: usize,
    /// Column loads in flight.
    pub depth: usize,
    /// The steps whose weights a warp keeps in shared memory; see stream.h.
    pub stages: usize,
    pub resident: usize,
    /// The shared memory that a block declares even if it needs less.
    pub least_bytes: usize,
}

#[derive(Clone, Copy)]
pub struct Ring {
    /// The shared memory that a block has if two are resident, and what of that its inputs and results take.
    pub bytes: usize,
    pub input_bytes: usize,
    /// One row of its weights.
    pub row_bytes: usize,
    /// Whether other launches, or a list's other tiles, may run on the same multiprocessors.
    pub shares_units: bool,
}

impl Ring {
    /// How many steps of so many rows fit, each with its padding and its barrier.
    fn room_for(self, rows: usize) -> usize {
        self.bytes.saturating_sub(self.input_bytes) / (rows * self.row_bytes + 104)
    }
}

const PLAIN: Tiling =
    Tiling { tokens: 1, rows: 1, lanes: 32, teams: 1, steps: 1, depth: 1, stages: 0, resident: 1, least_bytes: 0 };

impl Tiling {
    pub fn reference(matrices: usize) -> Tiling {
        Tiling { rows: matrices, lanes: 1, teams: 128, ..PLAIN }
    }

    pub fn tensor() -> Tiling {
        Tiling { tokens: 128, lanes: 2, teams: 128, resident: 2, ..PLAIN }
    }

    pub fn simdgroup() -> Tiling {
        Tiling { tokens: 32, teams: 128, lanes: 1, ..PLAIN }
    }

    /// Experts in a step of several sequences, where each has few tokens.
    pub fn few() -> Tiling {
        Tiling { tokens: FEW_TOKENS, depth: 2, ..Tiling::batch(32) }
    }

    /// A router in such a step. Its few rows need small blocks to fill the GPU.
    pub fn router() -> Tiling {
        Tiling { tokens: 4, rows: 4, lanes: 128, depth: 4, ..PLAIN }
    }

    /// Several tokens in 8 bits, whose inputs are read once for four rows. Short rows take smaller blocks.
    pub fn quantized(tokens: usize, columns: usize, ring: Ring) -> Tiling {
        let (teams, steps) = if tokens == FEW_TOKENS && columns <= 1024 { (4, 4) } else { (8, 2) };
        let resident = 16 / teams;
        let room = Ring { bytes: 2 * ring.bytes / resident, ..ring }.room_for(4);
        let teams = if room >= teams / 2 { teams.min(room) } else { teams };
        Tiling { tokens, rows: 4, teams, steps, stages: steps.min(room / teams), resident, ..PLAIN }
    }

    /// For product_integer.cu. `None` unless its inputs and two stages fit a multiprocessor's `shared_bytes`.
    pub fn integer(like: &Matrix, shared_bytes: usize) -> Option<Tiling> {
        let inputs_and_results = like.columns.div_ceil(1024) * (24 << 10) + (18 << 10) + 64;
        let stages = (shared_bytes.saturating_sub(inputs_and_results) / (32 * 16 * line_quads(like.format))).min(4);
        (stages >= 2).then_some(Tiling { tokens: 16, rows: 4, teams: 8, stages, ..PLAIN })
    }

    /// Several tokens share each unpacked weight.
    pub fn batch(lanes: usize) -> Tiling {
        let (rows, teams) = if lanes > 32 { (8, 2) } else { (2, 8) };
        Tiling { tokens: 8, rows, lanes, teams, ..PLAIN }
    }

    /// One token, with `rows` rows of each of its `matrices` in about `blocks` blocks.
    pub fn single(lanes: usize, rows: usize, matrices: usize, blocks: usize, ring: Ring) -> Tiling {
        // Every block converts the input for itself, which a few threads would take long over.
        let fewest_teams = 256 / lanes;
        let has_long_rows = (fewest_teams..2 * fewest_teams).contains(&ring.room_for(1));
        let (at_once, depth, ring) = match lanes {
            33.. => (1, 8, Ring { bytes: 0, ..ring }),
            _ if has_long_rows => (matrices, 4, ring),
            _ => (2, 4, ring),
        };
        let tiling = Tiling { rows: at_once, lanes, depth, resident: 2, ..PLAIN };
        tiling.spread(matrices * rows, blocks, 1, fewest_teams, ring)
    }

    /// One token's down matrices, where a team has a warp for each of its `branches`.
    pub fn down(branches: usize, like: &Matrix, blocks: usize, ring: Ring) -> Tiling {
        // Four long rows would leave the ring room for few warps.
        let (at_once, depth) = if like.columns > 2048 { (2, 2) } else { (4, 1) };
        Tiling { rows: at_once, depth, resident: 2, ..PLAIN }.spread(like.rows, blocks, branches, 1, ring)
    }

    fn spread(self, rows: usize, blocks: usize, branches: usize, fewest_teams: usize, ring: Ring) -> Tiling {
        let room = ring.room_for(self.rows) / branches;
        let needed = rows.div_ceil(self.rows * blocks.max(1));
        let long = FEW_STEPS * BLOCK_WARPS + 1..=MOST_STEPS * BLOCK_WARPS;
        let is_long = ring.bytes > 0 && self.rows == 2 && long.contains(&(needed * branches));
        let (warps, resident) = if is_long { (MOST_WARPS, 1) } else { (BLOCK_WARPS, self.resident) };
        let most_teams = (warps * 32 / (self.lanes * branches)).max(1);
        let most_teams = if room >= fewest_teams { most_teams.min(room) } else { most_teams };
        let passes = needed.min(most_teams * MOST_STEPS);
        let steps = passes.div_ceil(most_teams);
        let teams = passes.div_ceil(steps).max(fewest_teams);
        let stages = steps.min(room / teams);
        // Blocks start wherever the kernel before leaves room first, which is often two to a multiprocessor while others
        // get none. Large ones, of which there are no more than multiprocessors, take too much memory for that.
        let is_apart = !ring.shares_units && passes == needed && 2 * teams * stages > room;
        Tiling {
            teams,
            steps,
            stages,
            resident,
            least_bytes: if is_apart && stages > 0 { ring.bytes + 1024 } else { 0 },
            ..self
        }
    }

    pub fn blocks(&self, rows: usize) -> usize {
        rows.div_ceil(self.teams * self.rows * self.steps)
    }

    /// A team has `lanes` lanes for each of `branches`.
    pub fn kernel(&self, program: Program, branches: usize) -> Kernel {
        let Tiling { tokens, rows, lanes, teams, steps, depth, stages, resident, least_bytes } = *self;
        Kernel::new(program, teams * lanes * branches).resident(resident).with(&[
            ("TOKENS", tokens),
            ("ROWS", rows),
            ("LANES", lanes),
            ("STEPS", steps),
            ("DEPTH", depth),
            ("STAGES", stages),
            ("LEAST_QUADS", least_bytes / 16),
        ])
    }
}

/// The room for 1,024 weights of a row in product_integer.cu's ring, in units of 16 bytes. The padding puts the rows that are
/// read together in different banks.
pub fn line_quads(format: Format) -> usize {
    let quads = format.bytes(1024).div_ceil(16);
    if format.block_bytes().is_multiple_of(16) { (quads + 4).next_multiple_of(8) - 4 } else { (quads + 2) | 1 }
}
