//! A reply as server-sent events. Dropping it, as a closed connection does, ends its jobs.

use std::convert::Infallible;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use hyper::body::{Body, Bytes, Frame};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{Instant, Interval, MissedTickBehavior, interval_at};

use crate::api::Replier;
use crate::failure::Failure;
use crate::work::Event;

/// A long prompt is silent for longer than clients and proxies wait.
const KEEP_ALIVE: Duration = Duration::from_secs(10);

pub struct Events {
    events: UnboundedReceiver<(usize, Event)>,
    replier: Replier,
    keep_alive: Interval,
    has_ended: bool,
}

pub fn worker_gone() -> Failure {
    Failure::internal("the model's thread has stopped")
}

impl Events {
    pub fn new(events: UnboundedReceiver<(usize, Event)>, replier: Replier) -> Events {
        let mut keep_alive = interval_at(Instant::now() + KEEP_ALIVE, KEEP_ALIVE);
        keep_alive.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Events { events, replier, keep_alive, has_ended: false }
    }

    /// The data of the events that `event` gives rise to.
    fn data(&mut self, event: Option<(usize, Event)>) -> Vec<Vec<u8>> {
        let added =
            event.ok_or_else(worker_gone).and_then(|(index, event)| self.replier.add(index, event).map(|()| index));
        let mut data = Vec::new();
        match &added {
            Ok(index) => data.extend(self.replier.chunk(*index)),
            Err(failure) => data.push(failure.to_json().to_string().into()),
        }
        if self.replier.is_complete() {
            data.extend(self.replier.usage_chunk());
        }
        self.has_ended = added.is_err() || self.replier.is_complete();
        data.extend(self.has_ended.then(|| b"[DONE]".into()));
        data
    }
}

impl Body for Events {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        let frame = |bytes: Vec<u8>| Some(Ok(Frame::data(bytes.into())));
        while !self.has_ended {
            let Poll::Ready(event) = self.events.poll_recv(context) else {
                return self.keep_alive.poll_tick(context).map(|_| frame(b": waiting\n\n".into()));
            };
            let lines = self.data(event).into_iter().flat_map(|data| [b"data: ", &data[..], b"\n\n"].concat());
            let lines = Vec::from_iter(lines);
            if !lines.is_empty() {
                self.keep_alive.reset();
                return Poll::Ready(frame(lines));
            }
        }
        Poll::Ready(None)
    }
}
