//! Copies from the host that run one after another, beside the kernels, while no thread waits for them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::result::{self, event, stream};
use cudarc::driver::sys;

use super::context::{Context, Handle};
use crate::gpu::driver::Address;
use crate::{Memory, Result};

/// The start and the end of some work.
pub type Events = [Handle<sys::CUevent_st>; 2];

pub fn new_events() -> Result<Events> {
    let create = || event::create(sys::CUevent_flags::CU_EVENT_DEFAULT).map(Handle);
    Ok([create()?, create()?])
}

pub struct Copies {
    stream: Handle<sys::CUstream_st>,
    running: VecDeque<(Events, Arc<Memory>)>,
    idle: Vec<Events>,
}

impl Copies {
    pub fn new() -> Result<Copies> {
        let stream = Handle(stream::create(stream::StreamKind::NonBlocking)?);
        Ok(Copies { stream, running: VecDeque::new(), idle: Vec::new() })
    }

    /// `bytes` lie in `from`, which is kept until they have arrived.
    pub fn start(&mut self, from: &Arc<Memory>, bytes: &[u8], to: Address) -> Result<()> {
        Context::get()?;
        let [start, end] = self.idle.pop().map_or_else(new_events, Ok)?;
        // SAFETY: the stream and the events are ours, and the caller has the destination to itself.
        unsafe {
            event::record(start.0, self.stream.0)?;
            result::memcpy_htod_async(to, bytes, self.stream.0)?;
            event::record(end.0, self.stream.0)?;
        }
        self.running.push_back(([start, end], from.clone()));
        Ok(())
    }

    pub fn finished(&mut self) -> Option<Result<Duration>> {
        // SAFETY: the event is ours.
        let is_over = |([_, end], _): &mut (Events, _)| unsafe { sys::cuEventQuery(end.0) } != sys::CUresult::CUDA_ERROR_NOT_READY;
        let ([start, end], _) = self.running.pop_front_if(is_over)?;
        self.idle.push([start, end]);
        // SAFETY: both have been recorded. If the copy has failed, so does this.
        let milliseconds = unsafe { event::elapsed(start.0, end.0) };
        Some(milliseconds.map(|time| Duration::from_secs_f32(time.max(0.0) / 1e3)).map_err(Into::into))
    }
}

impl Drop for Copies {
    fn drop(&mut self) {
        let _ = Context::get();
        // SAFETY: the handles are ours, and are destroyed once the stream is idle.
        unsafe {
            let _ = stream::synchronize(self.stream.0);
            let all = self.running.iter().map(|(events, _)| events).chain(&self.idle);
            all.flatten().for_each(|handle| _ = event::destroy(handle.0));
            let _ = stream::destroy(self.stream.0);
        }
    }
}
