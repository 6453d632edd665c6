//! Collects launches and hands them to the driver in runs. The host waits only when it asks for a value.

use std::time::{Duration, Instant};

use bytemuck::Pod;
use foldhash::HashMap;

use super::arguments::CopyArguments;
use super::driver::{Address, Driver, HostPages, Launch};
use super::kernel::{Kernel, Program};
use super::relay::Relay;
use crate::{DeviceTime, Error, Result};

/// Pages for uploads. The host waits when they are full.
const OUTBOX_BYTES: usize = 8 << 20;
/// The GPU gets the first launches after a wait at these counts, and works while the host lists the rest.
const EARLY_RUNS: [usize; 3] = [8, 64, 400];

/// If a question takes longer, the driver is asked whether the GPU has failed.
const PROMPT_QUESTION: Duration = Duration::from_millis(1);

pub struct Queue {
    /// If the slots are behind a bus. It is dropped before the driver.
    pub relay: Option<Relay>,
    pub driver: Box<dyn Driver>,
    /// Whether the launches are those of a decode step, which later steps repeat.
    pub recurs: bool,
    /// While this is set, kernels are noted for compiling and nothing runs.
    pub rehearsing: bool,
    /// If so, [`EARLY_RUNS`] do not apply: streaming submits each layer anyway, in lists that recur only if they are left whole.
    pub is_streaming: bool,
    /// The launches so far, rehearsed ones too.
    pub count: usize,
    wait_s: f64,
    preamble: String,
    kernels: HashMap<Kernel, usize>,
    uncompiled: Vec<String>,
    launches: Vec<Launch>,
    listed_threads: usize,
    most_threads: usize,
    /// Since the last wait: the launches submitted, and the bytes of `outbox` in use.
    submitted: usize,
    sent: usize,
    outbox: HostPages,
    inbox: HostPages,
}

impl Queue {
    pub fn new(mut driver: Box<dyn Driver>, preamble: String, inbox_bytes: usize) -> Result<Queue> {
        let mut pages = |bytes: usize| HostPages::new(&mut *driver, bytes.next_multiple_of(1 << 20));
        Ok(Queue {
            outbox: pages(OUTBOX_BYTES)?,
            inbox: pages(inbox_bytes)?,
            most_threads: driver.traits().most_threads,
            relay: None,
            driver,
            recurs: false,
            rehearsing: false,
            is_streaming: false,
            count: 0,
            wait_s: 0.0,
            preamble,
            kernels: HashMap::default(),
            uncompiled: Vec::new(),
            launches: Vec::new(),
            listed_threads: 0,
            submitted: 0,
            sent: 0,
        })
    }

    pub fn launch(&mut self, kernel: Kernel, grid: [usize; 3], values: impl Pod) -> Result<()> {
        self.launch_with(kernel, grid, values, &[])
    }

    /// `more` follows `values` in the kernel's arguments.
    pub fn launch_with(&mut self, kernel: Kernel, grid: [usize; 3], values: impl Pod, more: &[u64]) -> Result<()> {
        let threads = kernel.threads as u32;
        let next = self.kernels.len();
        let kernel = *self.kernels.entry(kernel).or_insert_with_key(|kernel| {
            self.uncompiled.push(kernel.text(&self.preamble));
            next
        });
        self.count += usize::from(!grid.contains(&0));
        if self.rehearsing || grid.contains(&0) {
            return Ok(());
        }
        let arguments = [bytemuck::cast_slice(std::slice::from_ref(&values)), more].concat();
        self.launches.push(Launch { kernel, grid: grid.map(|blocks| blocks as u32), threads, arguments });
        self.listed_threads += threads as usize * grid.iter().product::<usize>();
        let is_full = self.listed_threads >= self.most_threads;
        let is_due = !self.is_streaming && EARLY_RUNS.contains(&(self.submitted + self.launches.len()));
        if is_full || is_due { self.submit() } else { Ok(()) }
    }

    /// Compiles the kernels that are new.
    pub fn compile(&mut self) -> Result<()> {
        if !self.rehearsing && !self.uncompiled.is_empty() {
            self.driver.load(&self.uncompiled)?;
            self.uncompiled.clear();
        }
        Ok(())
    }

    /// Starts what has been listed.
    pub fn submit(&mut self) -> Result<()> {
        let launches = std::mem::take(&mut self.launches);
        self.listed_threads = 0;
        self.compile()?;
        self.submitted += launches.len();
        if launches.is_empty() { Ok(()) } else { self.driver.submit(&launches, self.recurs) }
    }

    /// Afterwards nothing is running, even if this fails.
    pub fn wait(&mut self) -> Result<()> {
        let submitted = match self.relay.as_ref().filter(|relay| relay.is_awaited()) {
            Some(relay) => {
                relay.abandon();
                self.launches.clear();
                Err(Error("the GPU was waited for while it waited for experts".into()))
            }
            None => self.submit(),
        };
        let start = Instant::now();
        let waited = self.driver.wait();
        self.wait_s += start.elapsed().as_secs_f64();
        (self.submitted, self.sent) = (0, 0);
        self.relay.iter_mut().for_each(Relay::reset);
        submitted.and(waited)
    }

    /// Makes `out` the `len` values of the GPU's next question, which must have been submitted.
    pub fn hear(&mut self, len: usize, out: &mut Vec<f32>) -> Result<()> {
        let relay = self.relay.as_ref().filter(|relay| relay.is_awaited());
        let relay = relay.ok_or_else(|| Error("the GPU has no question".into()))?;
        let start = Instant::now();
        loop {
            if let Some(values) = relay.question(len) {
                values.clone_into(out);
                self.wait_s += start.elapsed().as_secs_f64();
                return Ok(());
            } else if start.elapsed() > PROMPT_QUESTION {
                self.driver.poll()?;
            }
            std::hint::spin_loop();
        }
    }

    pub fn take_time(&mut self) -> DeviceTime {
        DeviceTime { busy_s: self.driver.take_busy_s(), wait_s: std::mem::take(&mut self.wait_s) }
    }

    /// The launch that was listed when [`Queue::count`] became `number`, if it has not been submitted.
    pub fn listed(&mut self, number: usize) -> Option<&mut Launch> {
        let index = self.launches.len().checked_sub(self.count - number + 1)?;
        self.launches.get_mut(index)
    }

    /// Copies in units of 16 bytes, so both sides must have room up to the next multiple.
    pub fn copy(&mut self, from: Address, to: Address, bytes: usize) -> Result<()> {
        let quads = bytes.div_ceil(16);
        let arguments = CopyArguments { from, to, quads: quads as u64 };
        self.launch(Kernel::new(Program::Copy, 256), [quads.div_ceil(256), 1, 1], arguments)
    }

    /// Puts `bytes` where the next launch can read them, in the host's memory. They must fit the outbox.
    pub fn post(&mut self, bytes: &[u8]) -> Result<Address> {
        if self.sent + bytes.len() > OUTBOX_BYTES {
            self.wait()?;
        }
        let start = self.sent;
        self.sent += bytes.len().next_multiple_of(16);
        // SAFETY: kernels read only the part before `start`; all others that used the outbox have finished.
        unsafe { self.outbox.memory.bytes_mut(start..start + bytes.len()) }.copy_from_slice(bytes);
        Ok(self.outbox.address + start as u64)
    }

    /// Takes effect in its turn, between the launches before and after it.
    pub fn upload<T: Pod>(&mut self, values: &[T], to: Address) -> Result<()> {
        for (index, piece) in bytemuck::cast_slice::<T, u8>(values).chunks(OUTBOX_BYTES).enumerate() {
            let from = self.post(piece)?;
            self.copy(from, to + (index * OUTBOX_BYTES) as u64, piece.len())?;
        }
        Ok(())
    }

    /// Has taken effect when it returns, even in a rehearsal.
    pub fn upload_now<T: Pod>(&mut self, values: &[T], to: Address) -> Result<()> {
        let rehearsing = std::mem::replace(&mut self.rehearsing, false);
        let outcome = self.upload(values, to).and_then(|()| self.wait());
        self.rehearsing = rehearsing;
        outcome
    }

    /// Where a kernel may write values for [`Queue::receive`].
    pub fn inbox(&self) -> Address {
        self.inbox.address
    }

    /// Waits, and returns the first `len` values of the inbox.
    pub fn receive<T: Pod>(&mut self, len: usize) -> Result<&[T]> {
        self.wait()?;
        Ok(bytemuck::cast_slice(self.inbox.memory.bytes(0..len * size_of::<T>())))
    }

    /// Waits, and makes `out` the `len` values at `from`.
    pub fn download<T: Pod>(&mut self, from: Address, len: usize, out: &mut Vec<T>) -> Result<()> {
        out.clear();
        while out.len() < len {
            let count = (len - out.len()).min(self.inbox.memory.raw().len() / size_of::<T>());
            self.copy(from + size_of_val(&out[..]) as u64, self.inbox.address, count * size_of::<T>())?;
            out.extend_from_slice(self.receive(count)?);
        }
        Ok(())
    }
}
