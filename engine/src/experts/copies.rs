//! Uploads of the experts that are in the host's memory. The bus carries them in order, and needs no thread for it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::mean::MeanTime;
use super::reader::{Done, Read};
use super::source::ExpertId;
use super::uploads::Uploads;
use crate::Result;

struct Upload {
    read: Read,
    asked: Instant,
    /// When an emulated bus would be done with it.
    due: Instant,
    /// `None` while the real bus has it.
    outcome: Option<Result<()>>,
}

pub struct Copies {
    pub uploads: Arc<Uploads>,
    running: VecDeque<Upload>,
    /// Since when the first of them has had the bus.
    since: Instant,
    /// The time for one expert.
    each: MeanTime,
}

impl Copies {
    pub fn new(uploads: Arc<Uploads>) -> Copies {
        Copies { uploads, running: VecDeque::new(), since: Instant::now(), each: MeanTime::default() }
    }

    pub fn len(&self) -> usize {
        self.running.len()
    }

    /// # Safety
    /// See [`super::reader::Reader::submit`]. The read comes back from [`Copies::poll`].
    pub unsafe fn start(&mut self, read: Read) {
        let asked = Instant::now();
        if self.running.is_empty() {
            self.since = asked;
        }
        let due = self.uploads.throttle.book(asked, read.extent.span.len());
        let outcome = self.uploads.start(&read).err().map(Err);
        self.running.push_back(Upload { read, asked, due, outcome });
    }

    pub fn poll(&mut self) -> Option<Done> {
        let first = self.running.front_mut()?;
        if first.outcome.is_none() {
            let time = self.uploads.bus.finished()?;
            if let Ok(time) = time {
                self.each.add(time.max(self.uploads.throttle.time_for(first.read.extent.span.len())));
            }
            first.outcome = Some(time.map(drop).map_err(Into::into));
        }
        let now = Instant::now();
        let Upload { read, asked, outcome, .. } = self.running.pop_front_if(|first| first.due <= now)?;
        self.since = now;
        Some(Done {
            read,
            outcome: outcome?.map(|()| self.uploads.name()),
            worker: 0,
            claim_time: Duration::ZERO,
            times: [asked, now],
        })
    }

    /// How long the bus needs for its first `count` uploads, of which some may be yet to start.
    pub fn time_for(&self, count: usize) -> Duration {
        let spent = if self.running.is_empty() { Duration::ZERO } else { self.since.elapsed().min(self.each.0) };
        (self.each.0 * count as u32).saturating_sub(spent)
    }

    /// The experts that are under way, in order.
    pub fn experts(&self) -> impl Iterator<Item = ExpertId> {
        self.running.iter().map(|upload| upload.read.id)
    }
}
