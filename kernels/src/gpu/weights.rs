//! Where the GPU finds each matrix.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::driver::{Address, Driver};
use crate::{Bank, Error, Matrix, Memory, Result};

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
    /// The host addresses of each bank's regions.
    banks: BTreeSet<Vec<usize>>,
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

    /// Frees the banks that are not among `banks`.
    pub fn keep_only(&mut self, driver: &mut dyn Driver, banks: &[Bank]) {
        let kept = BTreeSet::from_iter(banks.iter().map(starts));
        for start in self.banks.extract_if(.., |bank| !kept.contains(bank)).flatten() {
            self.regions.remove(&start).inspect(|region| driver.free(region.address));
        }
    }

    /// Takes those of `banks` that are new.
    pub fn add_banks(&mut self, driver: &mut dyn Driver, banks: &[Bank]) -> Result<()> {
        for bank in banks {
            let starts = starts(bank);
            if !self.banks.contains(&starts) {
                for ((memory, span), (address, &start)) in bank.iter().zip(driver.slots(bank)?.into_iter().zip(&starts))
                {
                    self.regions.insert(start, Region { bytes: span.len(), address, _memory: memory.clone() });
                }
                self.banks.insert(starts);
            }
        }
        Ok(())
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

fn starts(bank: &Bank) -> Vec<usize> {
    bank.iter().map(|(memory, span)| memory.raw().as_ptr().addr() + span.start).collect()
}
