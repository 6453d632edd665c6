//! The output head: all logits, or only those that a greedy step can pick.

use std::ops::Range;

use super::arguments::{LargestArguments, after};
use super::kernel::{Kernel, Program};
use super::product::{Product, Role};
use super::state::{Gpu, Input, Winners};
use crate::{Buffer, Logits, Matrix, Result};

/// The blocks that search one row.
const SHARES: usize = 32;

impl Gpu {
    pub(super) fn head(&mut self, head: &Matrix, rows: Range<usize>, greedy: bool) -> Result<Logits<'_>> {
        let normed = self.input(Buffer::Normed);
        let input =
            Input { address: after(normed.address, rows.start * self.shape.hidden), tokens: rows.len(), ..normed };
        let linear = head.clone().into();
        let output = if greedy { self.buffers.logits } else { self.queue.inbox() };
        self.multiply(Product { scale: self.shape.logit_scale, ..self.linear(Role::Head, &linear, input, output)? })?;
        if greedy || self.queue.rehearsing {
            let arguments = LargestArguments { values: output, winners: self.queue.inbox(), length: head.rows as u64 };
            let kernel = Kernel::new(Program::Largest, 256).with(&[("SHARES", SHARES)]);
            self.queue.launch(kernel, [SHARES, rows.len(), 1], arguments)?;
        }
        let len = rows.len() * head.rows;
        if !greedy || self.queue.rehearsing {
            return Ok(Logits { values: self.queue.receive(len)?, is_pruned: false });
        }

        let Winners { logits, places } = &mut self.winners;
        places.drain(..).for_each(|place| logits[place] = f32::MIN);
        logits.resize(logits.len().max(len), f32::MIN);
        for (block, &[index, bits]) in self.queue.receive::<[u32; 2]>(rows.len() * SHARES)?.iter().enumerate() {
            let place = block / SHARES * head.rows + index as usize;
            logits[place] = f32::from_bits(bits);
            places.push(place);
        }
        Ok(Logits { values: &logits[..len], is_pruned: true })
    }
}
