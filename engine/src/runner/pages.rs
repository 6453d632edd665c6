//! Numbers the KV pages, and notices when no sequence has one any more.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, PoisonError};

use particle_kernels::Backend;

use crate::Result;

/// The numbers of pages whose last holder has gone. It also tells one runner's sequences from another's.
pub type Returns = Arc<Mutex<Vec<usize>>>;

/// Sequences that were forked share one through an `Arc`.
pub struct Page {
    pub number: usize,
    returns: Returns,
}

impl Drop for Page {
    fn drop(&mut self) {
        self.returns.lock().unwrap_or_else(PoisonError::into_inner).push(self.number);
    }
}

#[derive(Default)]
pub struct Pages {
    pub returns: Returns,
    /// Without a holder: those that still have their memory, and those that do not.
    idle: Vec<usize>,
    closed: BTreeSet<usize>,
    numbered: usize,
}

impl Pages {
    /// Those that sequences hold.
    pub fn in_use(&mut self) -> usize {
        self.idle.append(&mut self.returns.lock().unwrap_or_else(PoisonError::into_inner));
        self.numbered - self.idle.len() - self.closed.len()
    }

    pub fn take(&mut self, backend: &mut dyn Backend, copy_of: Option<usize>) -> Result<Arc<Page>> {
        let idle = self.idle.pop();
        let number = idle.or_else(|| self.closed.pop_first()).unwrap_or(self.numbered);
        self.numbered = self.numbered.max(number + 1);
        if idle.is_none() || copy_of.is_some() {
            backend.open_page(number, copy_of).inspect_err(|_| _ = self.closed.insert(number))?;
        }
        Ok(Arc::new(Page { number, returns: self.returns.clone() }))
    }

    /// Gives back the memory of the pages that are still idle.
    pub fn close_idle(&mut self, backend: &mut dyn Backend) {
        for number in self.idle.drain(..) {
            backend.close_page(number);
            self.closed.insert(number);
        }
    }
}
