//! Numbers the pages, and notices when no sequence has one any more.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, PoisonError};

use particle_kernels::{Backend, PageKind};

use crate::Result;

/// The pages whose last holder has gone. It also tells one runner's sequences from another's.
pub type Returns = Arc<Mutex<Vec<(PageKind, usize)>>>;

/// Sequences that were forked share one through an `Arc`, as do a sequence's checkpoints.
pub struct Page {
    pub kind: PageKind,
    pub number: usize,
    returns: Returns,
}

impl Drop for Page {
    fn drop(&mut self) {
        self.returns.lock().unwrap_or_else(PoisonError::into_inner).push((self.kind, self.number));
    }
}

/// The numbers of one kind.
#[derive(Default)]
struct Numbers {
    /// Without a holder: those that still have their memory, and those that do not.
    idle: Vec<usize>,
    closed: BTreeSet<usize>,
    count: usize,
}

#[derive(Default)]
pub struct Pages {
    pub returns: Returns,
    /// By [`PageKind`].
    numbers: [Numbers; 3],
}

impl Pages {
    /// How many of each kind sequences hold.
    pub fn in_use(&mut self) -> [usize; 3] {
        for (kind, number) in self.returns.lock().unwrap_or_else(PoisonError::into_inner).drain(..) {
            self.numbers[kind as usize].idle.push(number);
        }
        self.numbers.each_ref().map(|numbers| numbers.count - numbers.idle.len() - numbers.closed.len())
    }

    pub fn take(&mut self, backend: &mut dyn Backend, kind: PageKind, copy_of: Option<usize>) -> Result<Arc<Page>> {
        let numbers = &mut self.numbers[kind as usize];
        let idle = numbers.idle.pop();
        let number = idle.or_else(|| numbers.closed.pop_first()).unwrap_or(numbers.count);
        numbers.count = numbers.count.max(number + 1);
        if idle.is_none() || copy_of.is_some() {
            backend.open_page(kind, number, copy_of).inspect_err(|_| _ = numbers.closed.insert(number))?;
        }
        Ok(Arc::new(Page { kind, number, returns: self.returns.clone() }))
    }

    /// Gives back the memory of the pages that are still idle.
    pub fn close_idle(&mut self, backend: &mut dyn Backend) {
        for (kind, numbers) in PageKind::ALL.into_iter().zip(&mut self.numbers) {
            for number in numbers.idle.drain(..) {
                backend.close_page(kind, number);
                numbers.closed.insert(number);
            }
        }
    }
}
