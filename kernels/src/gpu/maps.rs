//! The launches of the small operations on rows.

use super::arguments::{MapArguments, Operand};
use super::kernel::{Kernel, Program};
use super::state::Gpu;
use crate::{Buffer, Map, Result, View};

const THREADS: usize = 256;
/// With fewer values for each thread, starting blocks would take longer than running them.
const PER_LANE: usize = 4;

/// The values are those of the `MAP_` macros in map.cu.
fn number(map: Map) -> usize {
    match map {
        Map::Copy => 0,
        Map::Silu { .. } => 1,
        Map::Add { .. } => 2,
        Map::SigmoidGate(_) => 3,
        Map::SiluGate(_) => 4,
        Map::Inject { .. } => 5,
        Map::Blend(_) => 6,
        Map::Norm(_) => 7,
        Map::Unit => 8,
        Map::Match(_) => 9,
    }
}

impl Gpu {
    fn operand(&self, view: View) -> Result<Operand> {
        let [stride, step, runs, len] = [view.stride, view.step, view.runs, view.len].map(|count| count as u32);
        Ok(Operand { values: self.start_of(view)?, stride, step, runs, len })
    }

    fn launch_map(&mut self, map: Map, gate: Option<Map>, tokens: usize, arguments: MapArguments) -> Result<()> {
        // A sum over a run needs all of it in one team.
        let sums = matches!(map, Map::Norm(_) | Map::Unit | Map::Match(_));
        let len = arguments.from.len as usize;
        let lanes = if len <= 8 * 32 { 32 } else { THREADS };
        let per_lane = if sums || self.batch.is_prefill { PER_LANE } else { 1 };
        let slices = if sums { 1 } else { len.div_ceil(per_lane * lanes) };
        let macros =
            [("MAP", number(map)), ("GATE", gate.map_or(0, number)), ("LANES", lanes), ("SLICE", per_lane * lanes)];
        let grid = [tokens, (arguments.to.runs as usize).div_ceil(THREADS / lanes), slices];
        self.queue.launch(Kernel::new(Program::Map, THREADS).with(&macros), grid, arguments)
    }

    /// A `gate` may follow a norm.
    pub(super) fn run_map(&mut self, map: Map, gate: Option<Map>, from: View, to: View) -> Result<()> {
        gate.iter().chain([&map]).try_for_each(|map| map.check(from, to, |buffer| self.widths[buffer as usize]))?;
        let mut arguments =
            MapArguments { to: self.operand(to)?, from: self.operand(from)?, ..MapArguments::default() };
        arguments.gates = self.operand(gate.unwrap_or(map).gates().unwrap_or(from))?;
        match map {
            Map::Norm(Some(weights)) => {
                arguments.weights = self.address(weights)?;
                arguments.weight_count = weights.floats().len() as u32;
            }
            Map::Silu { scale } | Map::Add { scale } | Map::Inject { scale, .. } => {
                arguments.scale_bits = scale.to_bits()
            }
            _ => {}
        }
        if to.buffer == Buffer::Normed {
            self.renew_normed(0);
        }
        self.launch_map(map, gate, self.batch.tokens(), arguments)
    }

    /// Brings the wanted rows together. Blocks run in any order, so the rows go by way of another buffer.
    pub(super) fn gather_wanted(&mut self, view: View) -> Result<()> {
        let wanted = self.batch.segments.iter().map(|segment| segment.wanted).sum();
        if wanted == self.batch.tokens() {
            return Ok(());
        }
        let rows = self.operand(view.buffer.rows(view.stride))?;
        let apart = Operand { values: self.buffers.converted, ..rows };
        let plain = MapArguments { gates: rows, ..MapArguments::default() };
        self.launch_map(
            Map::Copy,
            None,
            wanted,
            MapArguments { from: rows, to: apart, tokens: self.step.wanted, ..plain },
        )?;
        self.launch_map(Map::Copy, None, wanted, MapArguments { from: apart, to: rows, ..plain })
    }
}
