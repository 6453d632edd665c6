//! A driver that needs no GPU. It compiles the Metal side with clang against stand_in/metal_stdlib and runs it on an
//! x86-64 CPU, or it only compiles the CUDA side.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use libloading::Library;

use crate::gpu::cuda::compiler;
use crate::gpu::cuda::nvrtc::{Nvrtc, Target};
use crate::gpu::driver::{Address, Driver, Launch, Room, Traits};
use crate::parallel::in_parallel;
use crate::{Bank, Bus, Device, Error, Matrix, Memory, Result};

const STAND_IN: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src/gpu/stand_in");
/// What Apple's GPUs allow a threadgroup.
const SHARED_BYTES: usize = 32 << 10;

type Dispatch = unsafe extern "C" fn(*const u64, *const [u32; 3]);

/// By their sources. Kernels keep their state in statics, so this lock is also held while one runs.
static LIBRARIES: Mutex<BTreeMap<String, Library>> = Mutex::new(BTreeMap::new());

/// The sources that NVRTC has been given, each with its compute capability.
static COMPILED: Mutex<BTreeSet<(i32, String)>> = Mutex::new(BTreeSet::new());

static STANDS_IN: AtomicBool = AtomicBool::new(false);

/// From now on, the `metal` back end of this process is emulated. Returns whether this machine can do that.
pub fn stand_in_for_metal() -> bool {
    let can = cfg!(target_arch = "x86_64") && Command::new("clang++").arg("--version").output().is_ok();
    STANDS_IN.store(can, Ordering::Relaxed);
    can
}

pub(super) fn stands_in() -> bool {
    STANDS_IN.load(Ordering::Relaxed)
}

thread_local! {
    static STANDS_IN_FOR_CUDA: Cell<bool> = const { Cell::new(false) };
}

/// A `cuda` back end that `open` starts runs the Metal side's kernels, with slots that only a bus can fill.
pub fn standing_in_for_cuda<T>(open: impl FnOnce() -> T) -> T {
    STANDS_IN_FOR_CUDA.set(true);
    let opened = open();
    STANDS_IN_FOR_CUDA.set(false);
    opened
}

pub(super) fn stands_in_for_cuda() -> bool {
    STANDS_IN_FOR_CUDA.get()
}

/// Some of the host's bytes, and the address of the slot that they go to.
type Upload = (Arc<Memory>, Range<usize>, usize);

#[derive(Default)]
struct Mirrors {
    /// By the host address of some slots, the copy that kernels read.
    slots: Mutex<BTreeMap<usize, Arc<Memory>>>,
    /// These are carried out only when the host asks whether they are over.
    started: Mutex<VecDeque<Upload>>,
}

impl Bus for Mirrors {
    fn pin(&self, _: &Arc<Memory>) -> Result<()> {
        Ok(())
    }

    fn send(&self, bytes: &[u8], to: *const u8) -> Result<()> {
        let mirrors = self.slots.lock().unwrap_or_else(PoisonError::into_inner);
        let (first, copy) = mirrors.range(..=to.addr()).next_back().expect("a slot");
        let start = to.addr() - first;
        // SAFETY: the caller vouches that no kernel uses that part.
        unsafe { copy.bytes_mut(start..start + bytes.len()) }.copy_from_slice(bytes);
        Ok(())
    }

    fn start(&self, from: &Arc<Memory>, span: Range<usize>, to: *const u8) -> Result<()> {
        self.started.lock().unwrap_or_else(PoisonError::into_inner).push_back((from.clone(), span, to.addr()));
        Ok(())
    }

    fn finished(&self) -> Option<Result<Duration>> {
        let (from, span, to) = self.started.lock().unwrap_or_else(PoisonError::into_inner).pop_front()?;
        let start = Instant::now();
        Some(self.send(from.bytes(span), std::ptr::without_provenance(to)).map(|()| start.elapsed()))
    }
}

fn compile(source: &str) -> Result<Library> {
    let failed = |cause: std::io::Error| Error(format!("clang++: {cause}"));
    let folder = tempfile::tempdir().map_err(failed)?;
    let input = folder.path().join("kernel.cpp");
    let output = folder.path().join("kernel.so");
    // C++ lets only a static variable have an address space.
    let array = "alignas(16) __attribute__((section(\"shared\"))) static threadgroup type name[";
    let source = source.replace("threadgroup type name[", array);
    std::fs::write(&input, source + "#include <fibers.cpp>\n").map_err(failed)?;
    let clang = Command::new("clang++")
        .args("-std=c++14 -shared -fPIC -nostdlib -nostdinc -fno-exceptions -mf16c -Wall -Werror".split(' '))
        .args("-Wdouble-promotion -Wno-unknown-attributes -Wno-unused-function -Wno-unused-variable".split(' '))
        // Misaligned loads and indices past an array would go unnoticed on a CPU.
        .args(["-fsanitize=alignment,array-bounds,shift", "-fsanitize-trap=all", "-I", STAND_IN, "-lm", "-o"])
        .args([&output, &input])
        .output()
        .map_err(failed)?;
    if !clang.status.success() {
        return Err(Error(String::from_utf8_lossy(&clang.stderr).into()));
    }
    // SAFETY: the library runs no code as it is loaded.
    let library = unsafe { Library::new(&output) }.map_err(|cause| Error(format!("{cause:?}")))?;
    // SAFETY: fibers.cpp defines it so.
    match unsafe { library.get::<extern "C" fn() -> usize>(b"shared_bytes") }.map(|bytes| bytes()) {
        Ok(..=SHARED_BYTES) => Ok(library),
        Ok(bytes) => {
            Err(Error(format!("a kernel has {bytes} bytes of threadgroup memory, and Metal allows {SHARED_BYTES}")))
        }
        Err(cause) => Err(Error(format!("{cause:?}"))),
    }
}

/// Compiles those of `sources` that are new.
fn libraries_with<'a>(
    sources: impl IntoIterator<Item = &'a String>,
) -> Result<MutexGuard<'static, BTreeMap<String, Library>>> {
    let mut libraries = LIBRARIES.lock().unwrap_or_else(PoisonError::into_inner);
    let new = BTreeSet::from_iter(sources.into_iter().filter(|&source| !libraries.contains_key(source)));
    libraries
        .extend(in_parallel(&Vec::from_iter(new), |&source| compile(source).map(|library| (source.clone(), library)))?);
    Ok(libraries)
}

#[derive(Default)]
pub struct Emulator {
    /// The compute capability to compile for, such as 90. `None` stands for Metal.
    architecture: Option<i32>,
    /// Whether a kernel is compiled only once it is launched. A whole model rehearses many that a test never runs.
    is_lazy: bool,
    sources: Vec<String>,
    memories: Vec<Arc<Memory>>,
    /// Launches run only when the host waits, which is the latest that a GPU could run them.
    queued: Vec<Launch>,
    /// `None` if it works in the host's memory.
    mirrors: Option<Arc<Mirrors>>,
}

impl Emulator {
    pub fn boxed(architecture: Option<i32>) -> Box<dyn Driver> {
        Box::new(Emulator { architecture, ..Emulator::default() })
    }

    /// For a whole model.
    pub(super) fn standing_in(has_own_memory: bool) -> Box<dyn Driver> {
        Box::new(Emulator { is_lazy: true, mirrors: has_own_memory.then(Arc::default), ..Emulator::default() })
    }
}

impl Driver for Emulator {
    fn traits(&self) -> Traits {
        let metal = Traits {
            device: Device::Metal,
            units: 8,
            shared_bytes: SHARED_BYTES,
            ring_bytes: 0,
            tensor_cores: false,
            most_threads: 1 << 14,
        };
        self.architecture.map_or(metal, |architecture| compiler::traits(architecture, 8))
    }

    fn room(&self) -> Result<Room> {
        Ok(Room { free: 8 << 30, is_host_memory: self.mirrors.is_none() })
    }

    fn allocate(&mut self, bytes: usize) -> Result<Address> {
        let memory = Memory::zeroed(bytes)?;
        // SAFETY: nothing else has the memory yet. The bytes are NaNs, which show if they are read before a write.
        unsafe { memory.bytes_mut(0..bytes) }.fill(0xff);
        self.share(&memory)
    }

    fn share(&mut self, memory: &Arc<Memory>) -> Result<Address> {
        self.memories.push(memory.clone());
        Ok(memory.raw().as_mut_ptr().expose_provenance() as Address)
    }

    fn place(&mut self, weights: &[Matrix]) -> Result<Vec<Address>> {
        weights.iter().map(|matrix| Ok(self.share(&matrix.memory)? + matrix.offset as Address)).collect()
    }

    fn slots(&mut self, bank: &Bank) -> Result<Vec<Address>> {
        let place = |(memory, span): &(Arc<Memory>, Range<usize>)| {
            let Some(mirrors) = &self.mirrors else { return Ok(self.share(memory)? + span.start as Address) };
            let copy = Memory::zeroed(span.len())?;
            let start = memory.raw().as_ptr().addr() + span.start;
            mirrors.slots.lock().unwrap_or_else(PoisonError::into_inner).insert(start, copy.clone());
            self.share(&copy)
        };
        bank.iter().map(place).collect()
    }

    fn bus(&self) -> Option<Arc<dyn Bus>> {
        self.mirrors.clone().map(|mirrors| mirrors as _)
    }

    /// An allocation is unmapped, so that a later use of it is a crash.
    fn free(&mut self, address: Address) {
        assert!(self.queued.is_empty(), "memory was freed under a kernel");
        self.memories
            .retain(|memory| memory.raw().as_ptr().addr() as Address != address || Arc::strong_count(memory) > 1);
    }

    fn load(&mut self, sources: &[String]) -> Result<()> {
        if let Some(architecture) = self.architecture {
            let mut compiled = COMPILED.lock().unwrap_or_else(PoisonError::into_inner);
            let new = Vec::from_iter(sources.iter().filter(|&source| compiled.insert((architecture, source.clone()))));
            static NVRTC: Mutex<Option<Nvrtc>> = Mutex::new(None);
            let mut nvrtc = NVRTC.lock().unwrap_or_else(PoisonError::into_inner);
            let found = nvrtc.take().map_or_else(|| Nvrtc::find(Target { driver: i32::MAX, architecture }), Ok)?;
            let nvrtc = &*nvrtc.insert(found);
            return in_parallel(&new, |source| compiler::cached(nvrtc, source, architecture, "CUBIN", None)).map(drop);
        }
        if !self.is_lazy {
            drop(libraries_with(sources)?);
        }
        self.sources.extend_from_slice(sources);
        Ok(())
    }

    fn submit(&mut self, launches: &[Launch], _: bool) -> Result<()> {
        self.queued.extend(launches.iter().filter(|_| self.architecture.is_none()).cloned());
        Ok(())
    }

    /// Runs as far as the GPU's next question.
    fn poll(&mut self) -> Result<()> {
        let asks = |launch: &Launch| self.sources[launch.kernel].contains("#define PROGRAM Ask\n");
        let count = self.queued.iter().position(asks).map_or(0, |index| index + 1);
        self.run(count)
    }

    fn wait(&mut self) -> Result<()> {
        self.run(self.queued.len())
    }

    fn take_busy_s(&mut self) -> f64 {
        0.0
    }
}

impl Emulator {
    fn run(&mut self, count: usize) -> Result<()> {
        let launches = Vec::from_iter(self.queued.drain(..count));
        let libraries = libraries_with(launches.iter().map(|launch| &self.sources[launch.kernel]))?;
        for launch in &launches {
            // SAFETY: fibers.cpp defines the function with this type, the arguments point into `memories`, and no other
            // kernel is running.
            unsafe {
                let dispatch =
                    libraries[&self.sources[launch.kernel]].get::<Dispatch>(b"dispatch").expect("it is defined");
                dispatch(launch.arguments.as_ptr(), &launch.grid);
            }
        }
        Ok(())
    }
}
