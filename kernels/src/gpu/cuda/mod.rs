//! The CUDA driver. Its libraries are loaded at run time, so neither building nor a machine without a GPU needs them.

pub(super) mod compiler;
mod context;
mod memory;
pub(super) mod nvrtc;
mod stream;
mod uploads;

use std::sync::Arc;

use cudarc::driver::result::{self, graph};
use cudarc::driver::sys;
use foldhash::HashMap;

use super::driver::{Address, Driver, Launch, Room, Traits};
use crate::{Bank, Bus, Matrix, Memory, Result};
pub use context::is_present;
use context::{Context, Function, Handle};
use memory::Holdings;
use stream::Stream;

/// Fewer launches than this are not worth a graph.
const SHORTEST_GRAPH: usize = 8;
/// With more lists than this, all are forgotten.
const MOST_GRAPHS: usize = 1024;

/// A list of launches that the GPU replays without the host.
struct Graph(Handle<sys::CUgraphExec_st>);

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the handle is ours. The driver lets a running graph finish first.
        let _ = unsafe { graph::exec_destroy(self.0.0) };
    }
}

pub struct Cuda {
    context: &'static Context,
    /// Before `holdings`, which its work uses.
    stream: Stream,
    functions: Vec<Function>,
    /// `None` for a list that has come only once.
    graphs: HashMap<Vec<Launch>, Option<Graph>>,
    busy_s: f64,
    holdings: Arc<Holdings>,
}

impl Cuda {
    pub fn new() -> Result<Cuda> {
        let holdings = Arc::new(Holdings::new());
        Ok(Cuda {
            context: Context::get()?,
            stream: Stream::new()?,
            functions: Vec::new(),
            graphs: HashMap::default(),
            busy_s: 0.0,
            holdings,
        })
    }

    fn capture(&self, launches: &[Launch]) -> Result<Graph> {
        let mut executable = std::ptr::null_mut();
        // SAFETY: the stream is ours, the capture is ended whatever happens, and its graph is destroyed once.
        unsafe {
            result::stream::begin_capture(self.stream.raw(), sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)?;
            let launched =
                launches.iter().try_for_each(|launch| start(self.context, &self.functions, launch, self.stream.raw()));
            let captured = result::stream::end_capture(self.stream.raw())?;
            let made =
                launched.and_then(|()| Ok(sys::cuGraphInstantiateWithFlags(&mut executable, captured, 0).result()?));
            let _ = graph::destroy(captured);
            made.map(|()| Graph(Handle(executable)))
        }
    }

    fn count_finished(&mut self) {
        // A failure shows in the wait.
        while let Some(time) = self.stream.finished() {
            self.busy_s += time.unwrap_or_default().as_secs_f64();
        }
    }

    /// The graph of a list that has come before.
    fn graph(&mut self, launches: &[Launch]) -> Result<Option<sys::CUgraphExec>> {
        let graph = match self.graphs.get(launches) {
            Some(Some(graph)) => return Ok(Some(graph.0.0)),
            Some(None) => Some(self.capture(launches)?),
            None => None,
        };
        if self.graphs.len() >= MOST_GRAPHS {
            self.graphs.clear();
        }
        let handle = graph.as_ref().map(|graph| graph.0.0);
        self.graphs.insert(launches.to_vec(), graph);
        Ok(handle)
    }
}

impl Driver for Cuda {
    fn traits(&self) -> Traits {
        self.context.traits
    }

    fn room(&self) -> Result<Room> {
        Context::get()?;
        let (free, total) = result::mem_get_info()?;
        // An integrated GPU's free memory leaves out the page cache, which gives way. The host's figure bounds the plan.
        let is_host_memory = self.context.is_integrated;
        Ok(Room { free: if is_host_memory { total } else { free } as u64, is_host_memory })
    }

    fn allocate(&mut self, bytes: usize) -> Result<Address> {
        self.holdings.allocate(bytes)
    }

    fn share(&mut self, memory: &Arc<Memory>) -> Result<Address> {
        self.holdings.pin(memory)?;
        let mut address = 0;
        // SAFETY: the pages have just been registered.
        unsafe { sys::cuMemHostGetDevicePointer_v2(&mut address, memory.raw().as_mut_ptr().cast(), 0) }.result()?;
        Ok(address)
    }

    fn place(&mut self, weights: &[Matrix]) -> Result<Vec<Address>> {
        self.holdings.place(weights)
    }

    fn slots(&mut self, bank: &Bank) -> Result<Vec<Address>> {
        self.holdings.mirror(bank)
    }

    fn free(&mut self, address: Address) {
        self.holdings.free(address);
    }

    fn bus(&self) -> Option<Arc<dyn Bus>> {
        Some(self.holdings.clone())
    }

    fn load(&mut self, sources: &[String]) -> Result<()> {
        self.functions.extend(Context::get()?.load(sources)?);
        Ok(())
    }

    fn submit(&mut self, launches: &[Launch], recurs: bool) -> Result<()> {
        Context::get()?;
        let graph = if recurs && launches.len() >= SHORTEST_GRAPH { self.graph(launches)? } else { None };
        let Cuda { stream, context, functions, .. } = self;
        stream.timed(|stream| match graph {
            // SAFETY: the graph and the stream are ours.
            Some(graph) => Ok(unsafe { graph::launch(graph, stream) }?),
            None => launches.iter().try_for_each(|launch| start(context, functions, launch, stream)),
        })
    }

    fn poll(&mut self) -> Result<()> {
        // SAFETY: the stream is ours.
        match unsafe { sys::cuStreamQuery(self.stream.raw()) } {
            sys::CUresult::CUDA_ERROR_NOT_READY => Ok(()),
            state => Ok(state.result()?),
        }
    }

    fn wait(&mut self) -> Result<()> {
        Context::get()?;
        // Now the host has time for this, and afterwards the GPU would be waiting for it.
        self.count_finished();
        self.stream.wait()
    }

    fn take_busy_s(&mut self) -> f64 {
        self.count_finished();
        std::mem::take(&mut self.busy_s)
    }
}

fn start(context: &Context, functions: &[Function], launch: &Launch, stream: sys::CUstream) -> Result<()> {
    // From Hopper on, a kernel may start before the last one ends; see `await_inputs` in cuda.h.
    let mut overlap = sys::CUlaunchAttribute {
        id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
        pad: [0; 4],
        value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
    };
    let config = sys::CUlaunchConfig {
        gridDimX: launch.grid[0],
        gridDimY: launch.grid[1],
        gridDimZ: launch.grid[2],
        blockDimX: launch.threads,
        blockDimY: 1,
        blockDimZ: 1,
        sharedMemBytes: 0,
        hStream: stream,
        attrs: &mut overlap,
        numAttrs: u32::from(context.architecture >= 90),
    };
    let function = functions[launch.kernel].0;
    let mut parameters = [launch.arguments.as_ptr().cast_mut().cast()];
    // SAFETY: the kernel's one parameter is no larger than `arguments`, whose buffers outlive the stream's work.
    Ok(unsafe { sys::cuLaunchKernelEx(&config, function, parameters.as_mut_ptr(), std::ptr::null_mut()) }.result()?)
}
