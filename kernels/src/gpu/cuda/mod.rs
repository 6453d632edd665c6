//! The CUDA driver. Its libraries are loaded at run time, so neither building nor a machine without a GPU needs them.

pub(super) mod compiler;
mod context;
mod copies;
mod memory;
pub(super) mod nvrtc;

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use cudarc::driver::result::{self, event, graph, stream};
use cudarc::driver::sys;
use foldhash::HashMap;

use super::driver::{Address, Driver, Launch, Room, Traits};
use crate::{Bus, Matrix, Memory, Result};
pub use context::is_present;
use context::{Context, Function, Handle};
use copies::{Events, new_events};
use memory::Holdings;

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
    stream: Handle<sys::CUstream_st>,
    functions: Vec<Function>,
    /// `None` for a list that has come only once.
    graphs: HashMap<Vec<Launch>, Option<Graph>>,
    /// Those of each submission that has not been added to `busy_s`. The first `ended` have been waited for.
    recorded: VecDeque<Events>,
    ended: usize,
    idle: Vec<Events>,
    busy_s: f64,
    holdings: Arc<Holdings>,
}

impl Cuda {
    pub fn new() -> Result<Cuda> {
        Ok(Cuda {
            context: Context::get()?,
            stream: Handle(stream::create(stream::StreamKind::NonBlocking)?),
            functions: Vec::new(),
            graphs: HashMap::default(),
            recorded: VecDeque::new(),
            ended: 0,
            idle: Vec::new(),
            busy_s: 0.0,
            holdings: Arc::default(),
        })
    }

    fn launch(&self, launch: &Launch) -> Result<()> {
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
            hStream: self.stream.0,
            attrs: &mut overlap,
            numAttrs: u32::from(self.context.architecture >= 90),
        };
        let function = self.functions[launch.kernel].0;
        let mut parameters = [launch.arguments.as_ptr().cast_mut().cast()];
        // SAFETY: the kernel's one parameter is no larger than `arguments`, whose buffers outlive the stream's work.
        Ok(unsafe { sys::cuLaunchKernelEx(&config, function, parameters.as_mut_ptr(), std::ptr::null_mut()) }
            .result()?)
    }

    fn capture(&self, launches: &[Launch]) -> Result<Graph> {
        let mut executable = std::ptr::null_mut();
        // SAFETY: the stream is ours, the capture is ended whatever happens, and its graph is destroyed once.
        unsafe {
            stream::begin_capture(self.stream.0, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)?;
            let launched = launches.iter().try_for_each(|launch| self.launch(launch));
            let captured = stream::end_capture(self.stream.0)?;
            let made =
                launched.and_then(|()| Ok(sys::cuGraphInstantiateWithFlags(&mut executable, captured, 0).result()?));
            let _ = graph::destroy(captured);
            made.map(|()| Graph(Handle(executable)))
        }
    }

    fn read_events(&mut self) {
        for [start, end] in self.recorded.drain(..std::mem::take(&mut self.ended)) {
            // SAFETY: both have been recorded. This fails only if the wait for them has.
            self.busy_s += f64::from(unsafe { event::elapsed(start.0, end.0) }.unwrap_or(0.0)) / 1e3;
            self.idle.push([start, end]);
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

    fn slots(&mut self, memory: &Arc<Memory>, span: Range<usize>) -> Result<Address> {
        Ok(self.holdings.mirror(memory)? + span.start as Address)
    }

    /// Slots are lent only on Metal, so nothing is given back before the end.
    fn free(&mut self, _: Address) {}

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
        let [start, end] = self.idle.pop().map_or_else(new_events, Ok)?;
        // SAFETY: the events, the graph and the stream are ours.
        unsafe {
            event::record(start.0, self.stream.0)?;
            match graph {
                Some(graph) => graph::launch(graph, self.stream.0)?,
                None => launches.iter().try_for_each(|launch| self.launch(launch))?,
            }
            event::record(end.0, self.stream.0)?;
        }
        self.recorded.push_back([start, end]);
        Ok(())
    }

    fn wait(&mut self) -> Result<()> {
        Context::get()?;
        // Now the host has time for this, and afterwards the GPU would be waiting for it.
        self.read_events();
        self.ended = self.recorded.len();
        // SAFETY: the stream is ours.
        Ok(unsafe { stream::synchronize(self.stream.0) }?)
    }

    fn take_busy_s(&mut self) -> f64 {
        self.read_events();
        std::mem::take(&mut self.busy_s)
    }
}

impl Drop for Cuda {
    fn drop(&mut self) {
        let _ = self.wait();
        // SAFETY: the handles are ours, and the stream is idle.
        unsafe {
            self.recorded.iter().chain(&self.idle).flatten().for_each(|handle| _ = event::destroy(handle.0));
            let _ = stream::destroy(self.stream.0);
        }
    }
}
