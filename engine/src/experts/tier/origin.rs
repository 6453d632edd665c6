//! The model's own disk: how fast it is, and how slow it can be made to seem.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::request::policy;
use crate::experts::health::lock;
use crate::experts::source::{ExpertId, Extent, Files, Source};
use crate::os::io::BLOCK;
use crate::settings::{Io, Profile};
use crate::{Error, Model, Result, Settings};

/// Bytes a second. Memory cards stay below this, and SSDs well above.
const SLOW: f64 = 150e6;
/// How long the disk must have been busy before its speed is judged.
const EVIDENCE: Duration = Duration::from_secs(2);

/// A limit on the rate of reads, which all threads share as they would share one device.
pub struct Throttle {
    /// Bytes a second; 0 is no limit.
    rate: f64,
    busy_until: Mutex<Instant>,
}

impl Throttle {
    pub fn new(settings: &Settings) -> Throttle {
        Throttle { rate: settings.emulated_origin_mbps.0 as f64 * 1e6, busy_until: Mutex::new(Instant::now()) }
    }

    /// When a read that is asked for `now` ends. Idle time earns no credit.
    fn book(&self, now: Instant, bytes: usize) -> Instant {
        let mut busy_until = lock(&self.busy_until);
        *busy_until = now.max(*busy_until) + Duration::from_secs_f64(bytes as f64 / self.rate);
        *busy_until
    }

    pub fn read<T>(&self, bytes: usize, read: impl FnOnce() -> T) -> T {
        let end = (self.rate > 0.0).then(|| self.book(Instant::now(), bytes));
        let outcome = read();
        end.inspect(|end| std::thread::sleep(end.saturating_duration_since(Instant::now())));
        outcome
    }
}

/// Measures bytes over the time during which any read was in flight.
struct Meter {
    bytes: usize,
    busy: Duration,
    counted_until: Instant,
}

impl Meter {
    /// The rate, once there is enough evidence.
    fn add(&mut self, bytes: usize, start: Instant, end: Instant) -> Option<f64> {
        // No one read is enough evidence: the process may have been suspended during it.
        self.busy += end.saturating_duration_since(start.max(self.counted_until)).min(EVIDENCE / 4);
        (self.bytes, self.counted_until) = (self.bytes + bytes, end.max(self.counted_until));
        (self.busy >= EVIDENCE).then(|| self.bytes as f64 / self.busy.as_secs_f64())
    }
}

pub struct Origin {
    files: Files,
    throttle: Throttle,
    /// Until the disk has been judged, and only if the user has made no choice about a tier.
    meter: Mutex<Option<Meter>>,
}

impl Origin {
    pub fn open(model: &Model, settings: &Settings) -> Result<Origin> {
        let undecided =
            settings.storage_profile == Profile::Legacy && !settings.no_ssd_cache && policy(settings).is_none();
        let meter = undecided.then(|| Meter { bytes: 0, busy: Duration::ZERO, counted_until: Instant::now() });
        Ok(Origin { files: Files::open(model, settings.io)?, throttle: Throttle::new(settings), meter: meter.into() })
    }

    /// Fails unless one of a few reads from the model's largest file is as fast as an SSD's.
    pub fn require_fast(&self, model: &Model) -> Result<()> {
        const TRIES: usize = 6;
        let files = model.gguf.files.iter().enumerate();
        let (shard, file) = files.max_by_key(|(_, file)| file.size()).expect("a model has a file");
        let len = file.size().min(4 << 20);
        let span = 0..len.next_multiple_of(BLOCK);
        let mut buffer = crate::os::io::aligned_buffer(span.end).map_err(|cause| Error::io(&file.path, cause))?;
        let mut best = 0f64;
        for start in (0..TRIES).map(|index| (file.size() - len) / TRIES * index / BLOCK * BLOCK) {
            let extent = Extent { shard, bytes: start..start + len, span: span.clone() };
            let began = Instant::now();
            self.read(ExpertId { layer: 0, expert: 0 }, &extent, &mut buffer)?;
            best = best.max(len as f64 / began.elapsed().as_secs_f64());
            if best >= SLOW {
                return Ok(());
            }
        }
        Err(Error::Invalid(format!(
            "`storage-profile`: ssd needs the model on an SSD, but {} reads at {:.0} MB/s; use sd-hybrid or sd-only",
            file.path.display(),
            best / 1e6
        )))
    }
}

impl Source for Origin {
    fn read(&self, id: ExpertId, extent: &Extent, out: &mut [u8]) -> Result<&'static str> {
        let start = Instant::now();
        let bytes = extent.bytes.len();
        let name = self.throttle.read(bytes, || self.files.read(id, extent, out))?;
        let mut meter = lock(&self.meter);
        if let Some(rate) = meter.as_mut().and_then(|meter| meter.add(bytes, start, Instant::now())) {
            *meter = None;
            if rate < SLOW {
                log::warn!(
                    "the model's disk reads at {:.0} MB/s; `--storage-profile sd-hybrid` would keep experts on this \
                     machine's own disk (`--no-ssd-cache` silences this)",
                    rate / 1e6
                );
            }
        }
        Ok(if self.throttle.rate > 0.0 { "model (emulated rate)" } else { name })
    }

    fn io(&self) -> Io {
        self.files.io()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_queue_behind_each_other_and_idle_time_earns_nothing() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let throttle = Throttle { rate: 17e6, busy_until: start.into() };
        assert_eq!(throttle.book(at(0), 17_000_000), at(1));
        assert_eq!(throttle.book(at(0), 34_000_000), at(3));
        assert_eq!(throttle.book(at(10), 17_000_000), at(11));
    }

    #[test]
    fn overlapping_reads_share_their_time_and_gaps_do_not_count() {
        let start = Instant::now();
        let at = |ms| start + Duration::from_millis(ms);
        let mut meter = Meter { bytes: 0, busy: Duration::ZERO, counted_until: start };
        let rates: Vec<_> = (0..8).map(|read| meter.add(100, at(read / 2 * 5000), at(read / 2 * 5000 + 500))).collect();
        assert_eq!(rates[..6], [None; 6]);
        assert_eq!(rates[7], Some(400.0));
    }
}
