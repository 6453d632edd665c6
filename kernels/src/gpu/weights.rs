//! Where the GPU finds each matrix.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::driver::{Address, Driver};
use crate::{Error, Matrix, Memory, Result};

struct Region {
    bytes: usize,
    address: Address,
    /// Keeps the host address from being given to other weights.
    _memory: Arc<Memory>,
}

#[derive(Default)]
pub struct Weights {
    /// By the host address of their first byte.
    regions: BTreeMap<usize, Region>,
    /// Those of them that are slots.
    slots: Vec<usize>,
    /// Kept weights that the GPU does not have yet. They are placed together, which wastes no memory on rounding.
    pub unplaced: Vec<Matrix>,
}

impl Weights {
    pub fn place(&mut self, driver: &mut dyn Driver) -> Result<()> {
        if !self.unplaced.is_empty() {
            let addresses = driver.place(&self.unplaced)?;
            for (matrix, address) in self.unplaced.drain(..).zip(addresses) {
                let start = matrix.bytes().as_ptr().addr();
                let bytes = matrix.size();
                self.regions.insert(start, Region { bytes, address, _memory: matrix.memory });
            }
        }
        Ok(())
    }

    pub fn add_slots(&mut self, driver: &mut dyn Driver, memory: &Arc<Memory>, span: Range<usize>) -> Result<()> {
        let start = memory.raw().as_ptr().addr() + span.start;
        let region = Region { bytes: span.len(), address: driver.slots(memory, span)?, _memory: memory.clone() };
        self.regions.insert(start, region);
        self.slots.push(start);
        Ok(())
    }

    pub fn free_slots(&mut self, driver: &mut dyn Driver) {
        for region in self.slots.drain(..).filter_map(|start| self.regions.remove(&start)) {
            driver.free(region.address);
        }
    }

    pub fn address(&self, matrix: &Matrix) -> Result<Address> {
        let start = matrix.memory.raw().as_ptr().addr() + matrix.offset;
        let region = self.regions.range(..=start).next_back();
        match region.filter(|(first, region)| start + matrix.size() <= *first + region.bytes) {
            Some(_) if !start.is_multiple_of(16) => Err(Error("a GPU needs tensors aligned to 16 bytes".into())),
            Some((first, region)) => Ok(region.address + (start - first) as u64),
            None => Err(Error("the GPU was asked to use weights that it was not given".into())),
        }
    }
}
