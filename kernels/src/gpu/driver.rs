//! What the scheduler needs from a GPU's programming interface.

use std::sync::Arc;

use crate::{Bank, Bus, Device, Matrix, Memory, Result};

/// Of device memory, as a kernel sees it. 0 is the null pointer.
pub type Address = u64;

/// What a GPU has room for, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Room {
    pub free: u64,
    /// Whether the GPU works in the host's memory, so that what it holds is the process's footprint too.
    pub is_host_memory: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Traits {
    pub device: Device,
    /// Multiprocessors, or GPU cores.
    pub units: usize,
    /// The shared (threadgroup) memory that one block may declare.
    pub shared_bytes: usize,
    /// What a block may declare if it copies its weights there in the background, or 0 if it cannot.
    pub ring_bytes: usize,
    pub tensor_cores: bool,
    /// The threads of one submission, beyond which another is started. macOS ends one that runs for too long.
    pub most_threads: usize,
}

impl Traits {
    /// Such a GPU also starts a kernel before the last one ends, and has warpgroup products.
    pub fn is_hopper(&self) -> bool {
        self.ring_bytes > 0
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Launch {
    /// Its place among all the kernels loaded so far.
    pub kernel: usize,
    pub grid: [u32; 3],
    pub threads: u32,
    /// The kernel's `Arguments`.
    pub arguments: Vec<u64>,
}

/// Host pages that kernels read or write.
#[derive(Clone)]
pub struct HostPages {
    pub memory: Arc<Memory>,
    pub address: Address,
}

impl HostPages {
    pub fn new(driver: &mut dyn Driver, bytes: usize) -> Result<HostPages> {
        let memory = Memory::zeroed(bytes)?;
        Ok(HostPages { address: driver.share(&memory)?, memory })
    }
}

/// One queue on one GPU. Its memory lives until it is freed or dropped, which first waits for the queue.
pub trait Driver: Send {
    fn traits(&self) -> Traits;

    fn room(&self) -> Result<Room>;

    fn allocate(&mut self, bytes: usize) -> Result<Address>;

    /// Lets kernels read and write the host's pages.
    fn share(&mut self, memory: &Arc<Memory>) -> Result<Address>;

    /// Makes weights that never change readable.
    fn place(&mut self, weights: &[Matrix]) -> Result<Vec<Address>>;

    /// The memory that kernels read expert slots from: the slots' own pages, or a copy that [`Driver::bus`] fills.
    fn slots(&mut self, bank: &Bank) -> Result<Vec<Address>>;

    /// Gives back what [`Driver::allocate`] or [`Driver::slots`] gave, a whole bank at a time. Nothing may be running.
    fn free(&mut self, address: Address);

    fn bus(&self) -> Option<Arc<dyn Bus>> {
        None
    }

    /// Compiles and adds all of `sources`, or none.
    fn load(&mut self, sources: &[String]) -> Result<()>;

    /// Starts `launches`, in order and after all earlier ones. `recurs` says that the same list may come again.
    fn submit(&mut self, launches: &[Launch], recurs: bool) -> Result<()>;

    /// Fails if what was submitted has. It does not wait.
    fn poll(&mut self) -> Result<()> {
        Ok(())
    }

    /// Waits for everything submitted.
    fn wait(&mut self) -> Result<()>;

    /// The seconds that the GPU spent on what has been waited for since the last call.
    fn take_busy_s(&mut self) -> f64;
}
