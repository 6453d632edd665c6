//! The model's own disk: how fast it is.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::disks::Disks;
use super::request::policy;
use crate::experts::health::lock;
use crate::experts::source::{ExpertId, Extent, Placement, Source};
use crate::os::io::BLOCK;
use crate::settings::{Io, Profile};
use crate::{Error, Model, Result, Settings};

/// Bytes a second. Memory cards stay below this, and SSDs well above.
const SLOW: f64 = 150e6;
/// How long the disk must have been busy before its speed is judged.
const EVIDENCE: Duration = Duration::from_secs(2);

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
    disks: Disks,
    /// Until the disk has been judged, and only if the user has made no choice about a tier.
    meter: Mutex<Option<Meter>>,
}

impl Origin {
    pub fn open(model: &Model, settings: &Settings) -> Result<Origin> {
        let undecided =
            settings.storage_profile == Profile::Legacy && !settings.no_ssd_cache && policy(settings).is_none();
        let meter = undecided.then(|| Meter { bytes: 0, busy: Duration::ZERO, counted_until: Instant::now() });
        Ok(Origin { disks: Disks::open(model, settings)?, meter: meter.into() })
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
        let name = self.disks.read(id, extent, out)?;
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
        Ok(name)
    }

    fn reads(&self, id: ExpertId, placement: Placement) -> Vec<Extent> {
        self.disks.reads(id, placement)
    }

    fn io(&self) -> Io {
        self.disks.io()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
