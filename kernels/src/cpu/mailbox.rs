//! Where the CPU leaves experts' outputs for a kernel that is waiting for them.
//!
//! The memory holds the number of the last delivery, then its branches, then a row for each of them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::{Memory, Result, Shape};

/// The largest batch that the CPU helps with.
pub const TOKENS: usize = 64;

#[derive(Clone)]
pub(crate) struct Mailbox {
    pub memory: Arc<Memory>,
    /// Where the rows start.
    pub rows: usize,
    /// Of the last order.
    pub number: u32,
    hidden: usize,
}

impl Mailbox {
    /// Where the branches start, past the cache line that the kernel keeps reading.
    pub const BRANCHES: usize = 128;

    pub fn new(shape: &Shape) -> Result<Mailbox> {
        let branches = TOKENS * shape.mixture.top_k;
        let rows = Mailbox::BRANCHES + 4 * branches;
        Ok(Mailbox {
            memory: Memory::zeroed(rows + 4 * branches * shape.hidden)?,
            rows,
            number: 0,
            hidden: shape.hidden,
        })
    }

    /// # Safety
    /// The last delivery must have been dropped, and its kernel have ended.
    pub unsafe fn order(&mut self, branches: &[u32]) -> Delivery {
        self.number = self.number.wrapping_add(1);
        // SAFETY: nothing else uses the memory.
        let list = unsafe { self.memory.bytes_mut(Mailbox::BRANCHES..self.rows) };
        list[..size_of_val(branches)].copy_from_slice(bytemuck::cast_slice(branches));
        Delivery { mailbox: self.clone(), branches: branches.to_vec() }
    }
}

/// Outputs that a GPU waits for. Dropping it ends the wait, so that a failure cannot hang the GPU.
pub struct Delivery {
    mailbox: Mailbox,
    branches: Vec<u32>,
}

impl Delivery {
    /// `outputs` has a row for each branch of the batch.
    pub(super) fn fill(self, outputs: &[f32]) {
        let Mailbox { memory, rows, hidden, .. } = &self.mailbox;
        // SAFETY: the kernel reads the rows only once this has been dropped.
        let rows = unsafe { memory.bytes_mut(*rows..rows + 4 * hidden * self.branches.len()) };
        for (row, &branch) in rows.chunks_mut(4 * hidden).zip(&self.branches) {
            row.copy_from_slice(bytemuck::cast_slice(&outputs[branch as usize * hidden..][..*hidden]));
        }
    }
}

impl Drop for Delivery {
    fn drop(&mut self) {
        // SAFETY: the memory starts on a page, and the host touches its first word only here.
        let delivered = unsafe { AtomicU32::from_ptr(self.mailbox.memory.raw().as_mut_ptr().cast()) };
        delivered.store(self.mailbox.number, Ordering::Release);
    }
}
