//! Experts that the CPU computes. The GPU itself waits for their outputs, so the host can list what follows meanwhile.

use super::arguments::ReceiveArguments;
use super::driver::Address;
use super::kernel::{Kernel, Program};
use super::state::{Gpu, Help};
use crate::cpu::{Delivery, Helper, Mailbox};
use crate::{Activations, Error, Result};

impl Gpu {
    pub(super) fn open_help(&mut self) -> Result<Option<Helper>> {
        if self.chosen.choice.activations != Activations::Q8 || self.chosen.ffn == Program::ProductReference {
            return Ok(None);
        }
        let mailbox = Mailbox::new(&self.shape)?;
        let address = self.queue.driver.share(&mailbox.memory)?;
        self.help = Some(Help { mailbox, address, awaited: Vec::new(), input: None, values: Vec::new() });
        Helper::new(&self.shape, self.chosen.choice.threads).map(Some)
    }

    pub(super) fn order(&mut self, branches: &[u32]) -> Result<Delivery> {
        let rows = self.batch.tokens().min(Helper::TOKENS) * self.shape.mixture.top_k;
        let fits = branches.len() <= rows && branches.iter().all(|&branch| (branch as usize) < rows);
        let help = self.help.as_mut().filter(|help| fits && help.awaited.is_empty());
        let help = help.ok_or_else(|| Error("the CPU's share of the experts does not fit the batch".into()))?;
        help.awaited.extend(branches);
        // SAFETY: the last delivery was received before the host could have these branches.
        Ok(unsafe { help.mailbox.order(branches) })
    }

    /// Lists the kernel that waits for the CPU, and returns the branches that it brings, unless an answer names them.
    pub(super) fn receive(&mut self, is_answered: bool) -> Result<Vec<u32>> {
        let Some(help) = &mut self.help else { return Ok(Vec::new()) };
        let branches = std::mem::take(&mut help.awaited);
        let arguments = ReceiveArguments {
            delivered: help.address,
            branches: help.address + Mailbox::BRANCHES as Address,
            rows: help.address + help.mailbox.rows as Address,
            outputs: self.buffers.routed.output,
            number: if is_answered { 0 } else { help.mailbox.number.into() },
            tiles: self.buffers.tables,
        };
        let blocks = if is_answered { self.shape.mixture.top_k } else { branches.len() };
        self.queue.launch(
            Kernel::new(Program::Receive, 256).with(&[("ANSWERED", is_answered.into())]),
            [blocks, 1, 1],
            arguments,
        )?;
        Ok(branches)
    }
}
