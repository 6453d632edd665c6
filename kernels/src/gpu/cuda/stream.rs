//! A CUDA stream whose work is timed by the GPU's own clock.

use std::collections::VecDeque;
use std::time::Duration;

use cudarc::driver::result::{event, stream};
use cudarc::driver::sys;

use super::context::{Context, Handle};
use crate::Result;

/// The start and the end of some work.
type Events = [Handle<sys::CUevent_st>; 2];

/// Dropping it waits for its work.
pub struct Stream {
    handle: Handle<sys::CUstream_st>,
    /// The oldest first.
    timed: VecDeque<Events>,
    idle: Vec<Events>,
}

impl Stream {
    pub fn new() -> Result<Stream> {
        Context::get()?;
        let handle = Handle(stream::create(stream::StreamKind::NonBlocking)?);
        Ok(Stream { handle, timed: VecDeque::new(), idle: Vec::new() })
    }

    pub fn raw(&self) -> sys::CUstream {
        self.handle.0
    }

    /// Times what `start` puts on the stream. The context must be the thread's.
    pub fn timed(&mut self, start: impl FnOnce(sys::CUstream) -> Result<()>) -> Result<()> {
        let create = || event::create(sys::CUevent_flags::CU_EVENT_DEFAULT).map(Handle);
        if self.idle.is_empty() {
            self.idle.push([create()?, create()?]);
        }
        let [first, last] = self.idle[self.idle.len() - 1];
        // SAFETY: the events and the stream are ours.
        let record = |event: Handle<_>| unsafe { event::record(event.0, self.raw()) };
        record(first)?;
        start(self.raw())?;
        record(last)?;
        self.timed.extend(self.idle.pop());
        Ok(())
    }

    /// If the oldest timed work is over, forgets it and returns how long it took. It never waits.
    pub fn finished(&mut self) -> Option<Result<Duration>> {
        // SAFETY: the event is ours.
        let state = |[_, last]: &Events| unsafe { sys::cuEventQuery(last.0) };
        let [first, last] = self.timed.pop_front_if(|events| state(events) != sys::CUresult::CUDA_ERROR_NOT_READY)?;
        self.idle.push([first, last]);
        // SAFETY: both have been recorded. If the work has failed, so does this.
        let milliseconds = unsafe { event::elapsed(first.0, last.0) };
        Some(milliseconds.map(|time| Duration::from_secs_f32(time.max(0.0) / 1e3)).map_err(Into::into))
    }

    pub fn wait(&self) -> Result<()> {
        Context::get()?;
        // SAFETY: the stream is ours.
        Ok(unsafe { stream::synchronize(self.raw()) }?)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let _ = self.wait();
        // SAFETY: the handles are ours, and the stream is idle.
        unsafe {
            self.timed.iter().chain(&self.idle).flatten().for_each(|handle| _ = event::destroy(handle.0));
            let _ = stream::destroy(self.raw());
        }
    }
}
