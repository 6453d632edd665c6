//! The output head: all logits, or only the tokens that are drawn from them.

use std::ops::Range;

use super::arguments::{DrawArguments, after};
use super::kernel::{Kernel, Program};
use super::product::{Product, Role};
use super::state::{Gpu, Input};
use crate::{Buffer, Draw, Logits, Matrix, Result};

impl Gpu {
    pub(super) fn head(&mut self, head: &Matrix, rows: Range<usize>, draws: &[Option<Draw>]) -> Result<Logits<'_>> {
        let draws = Vec::from_iter(draws.iter().map(|draw| draw.filter(|draw| draw.top_k <= Draw::MOST_TOP_K)));
        let is_drawing = draws.len() == rows.len() && draws.iter().any(Option::is_some);
        let normed = self.input(Buffer::Normed);
        let input =
            Input { address: after(normed.address, rows.start * self.shape.hidden), tokens: rows.len(), ..normed };
        let linear = head.clone().into();
        let output = if is_drawing { self.buffers.parts } else { self.queue.inbox() };
        self.multiply(Product { scale: self.shape.logit_scale, ..self.linear(Role::Head, &linear, input, output)? })?;
        if is_drawing || self.queue.rehearsing {
            let all = Vec::from_iter(draws.iter().map(|draw| draw.unwrap_or_default()));
            let arguments = DrawArguments {
                logits: output,
                draws: self.queue.post(bytemuck::cast_slice(&all))?,
                drawn: self.queue.inbox(),
                length: head.rows as u64,
            };
            self.queue.launch(Kernel::new(Program::Sample, 1024), [rows.len(), 1, 1], arguments)?;
        }
        let len = rows.len() * head.rows;
        if !is_drawing || self.queue.rehearsing {
            return Ok(Logits { values: self.queue.receive(len)?, is_pruned: false, drawn: Vec::new() });
        }

        let winners = self.queue.receive::<[u32; 2]>(rows.len())?.to_vec();
        // The host decides what a logit that is not finite means.
        let token = |(draw, &[index, bits]): (&Option<Draw>, &[u32; 2])| {
            draw.and(f32::from_bits(bits).is_finite().then_some(index))
        };
        let drawn = Vec::from_iter(draws.iter().zip(&winners).map(token));
        if drawn.contains(&None) {
            self.queue.copy(output, self.queue.inbox(), len * size_of::<f32>())?;
            return Ok(Logits { values: self.queue.receive(len)?, is_pruned: false, drawn });
        }
        self.values.clear();
        self.values.extend(winners.iter().map(|&[_, bits]| f32::from_bits(bits)));
        Ok(Logits { values: &self.values, is_pruned: true, drawn })
    }
}
