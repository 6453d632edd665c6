//! Copies from the host that no thread waits for. Events tell when they are over.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::result;

use super::context::Context;
use super::stream::Stream;
use crate::gpu::driver::Address;
use crate::{Memory, Result};

/// The bus idles for some microseconds at each event, so in a line of this many copies, as many share theirs.
const LONG_LINE: usize = 8;

/// Copies that are known to be over once their events are.
struct Group {
    copies: usize,
    /// Whether the last of them lies between the events, which otherwise follow it.
    is_timed: bool,
}

pub struct Uploads {
    /// Before `sources`, since dropping it waits for the copies.
    stream: Stream,
    /// What each copy reads, the oldest first: those that are `over`, those of `groups`, then the `ungrouped` ones.
    sources: VecDeque<Arc<Memory>>,
    over: usize,
    groups: VecDeque<Group>,
    ungrouped: usize,
    /// Of the last copy that was timed.
    time: Duration,
}

impl Uploads {
    pub fn new() -> Result<Uploads> {
        let stream = Stream::new()?;
        Ok(Uploads {
            stream,
            sources: VecDeque::new(),
            over: 0,
            groups: VecDeque::new(),
            ungrouped: 0,
            time: Duration::ZERO,
        })
    }

    /// # Safety
    /// The caller must have the destination to itself until the copy is over.
    pub unsafe fn start(&mut self, from: &Arc<Memory>, span: Range<usize>, to: Address) -> Result<()> {
        // SAFETY: the source is kept until the copy is over.
        let copy = |stream| Ok(unsafe { result::memcpy_htod_async(to, from.bytes(span), stream) }?);
        if self.sources.len() >= LONG_LINE && self.ungrouped + 1 < LONG_LINE {
            copy(self.stream.raw())?;
            self.ungrouped += 1;
        } else {
            self.stream.timed(copy)?;
            self.groups.push_back(Group { copies: std::mem::take(&mut self.ungrouped) + 1, is_timed: true });
        }
        self.sources.push_back(from.clone());
        Ok(())
    }

    /// See [`crate::Bus::finished`].
    pub fn finished(&mut self) -> Option<Result<Duration>> {
        let outcome = if self.over == 0 { self.take_group().transpose()? } else { Ok(()) };
        self.over -= 1;
        self.sources.pop_front();
        Some(outcome.map(|()| self.time))
    }

    /// Counts the oldest group as over, if it is. After a failure some copy is, so that each is reported once.
    fn take_group(&mut self) -> Result<Option<()>> {
        if self.groups.is_empty() && self.ungrouped > 0 {
            let copies = std::mem::take(&mut self.ungrouped);
            Context::get().and_then(|_| self.stream.timed(|_| Ok(()))).inspect_err(|_| self.over = copies)?;
            self.groups.push_back(Group { copies, is_timed: false });
        }
        let Some(time) = self.stream.finished() else { return Ok(None) };
        let Group { copies, is_timed } = self.groups.pop_front().expect("each pair of events has one");
        self.over = copies;
        let time = time?;
        self.time = if is_timed { time } else { self.time };
        Ok(Some(()))
    }
}
