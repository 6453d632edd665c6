//! The disks that hold the model or a copy of it, and which of them gets the next read.

use std::path::Path;
use std::sync::Mutex;
use std::time::Instant;

use crate::experts::health::lock;
use crate::experts::source::{ExpertId, Extent, Files, Placement, Source};
use crate::experts::throttle::Throttle;
use crate::settings::Io;
use crate::{Error, Model, Result, Settings};

/// A smaller read takes a disk little longer than its latency.
const SMALLEST_PIECE: usize = 256 << 10;

/// What is known of one disk.
#[derive(Clone, Copy, Default)]
struct Queue {
    reads: usize,
    /// A running mean. It starts at 0, so each disk is tried.
    seconds_per_byte: f64,
}

impl Queue {
    /// Joins the queue that would end soonest, and returns it with the number of reads in it.
    fn join(queues: &mut [Queue]) -> (usize, usize) {
        // A disk that is passed over for having been slow gets another try in time.
        queues.iter_mut().filter(|queue| queue.reads == 0).for_each(|queue| queue.seconds_per_byte *= 0.999);
        let end = |queue: &Queue| (queue.reads + 1) as f64 * queue.seconds_per_byte;
        let sooner = |a: &Queue, b: &Queue| end(a).total_cmp(&end(b)).then(a.reads.cmp(&b.reads));
        let (index, queue) = queues.iter_mut().enumerate().min_by(|a, b| sooner(a.1, b.1)).expect("the model's own");
        queue.reads += 1;
        (index, queue.reads)
    }

    fn leave(&mut self, seconds_per_byte: f64) {
        self.reads -= 1;
        self.seconds_per_byte += (seconds_per_byte - self.seconds_per_byte) / 8.0;
    }
}

pub struct Disks {
    /// The model's own comes first.
    disks: Vec<(Files, Throttle)>,
    queues: Mutex<Vec<Queue>>,
}

impl Disks {
    pub fn open(model: &Model, settings: &Settings) -> Result<Disks> {
        let mut disks = vec![(Files::open(model, settings.io)?, Throttle::new(settings.emulated_origin_mbps.0))];
        for path in settings.copies() {
            disks.push((open_copy(model, &path, settings.io)?, Throttle::new(settings.emulated_origin_mbps.0)));
        }
        Ok(Disks { queues: vec![Queue::default(); disks.len()].into(), disks })
    }
}

fn open_copy(model: &Model, path: &Path, io: Io) -> Result<Files> {
    let copy = Model::open(path)?;
    let places = |model: &Model| Vec::from_iter(model.gguf.tensors.iter().map(|it| (it.shard, it.offset)));
    if places(&copy) != places(model) || copy.digest()? != model.digest()? {
        return Err(Error::file(path, format!("is in `model-copies`, but is no copy of {}", model.path().display())));
    }
    Files::open(&copy, io)
}

impl Source for Disks {
    fn read(&self, id: ExpertId, extent: &Extent, out: &mut [u8]) -> Result<&'static str> {
        let (index, reads) = Queue::join(&mut lock(&self.queues));
        let (files, throttle) = &self.disks[index];
        let start = Instant::now();
        let outcome = throttle.read(extent.bytes.len(), || files.read(id, extent, out));
        lock(&self.queues)[index].leave(start.elapsed().as_secs_f64() / (reads * extent.bytes.len()) as f64);
        outcome?;
        // The runner watches only the model's own files.
        if index > 0 {
            files.check_unchanged(extent.shard)?;
        }
        Ok(match (index, throttle.is_on()) {
            (0, false) => "model",
            (0, true) => "model (emulated rate)",
            (_, false) => "copies",
            (_, true) => "copies (emulated rate)",
        })
    }

    fn io(&self) -> Io {
        self.disks[0].0.io()
    }

    /// An expert's three matrices would not divide evenly among the disks, so each is read in pieces.
    fn reads(&self, _: ExpertId, placement: Placement) -> Vec<Extent> {
        let pieces = |extent: Extent| {
            let count = (extent.span.len() / SMALLEST_PIECE).clamp(1, self.disks.len());
            extent.pieces(count)
        };
        placement.extents.into_iter().flat_map(pieces).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::os::io::BLOCK;

    #[test]
    fn the_pieces_of_a_read_put_the_same_bytes_in_the_same_places() {
        let whole = Extent { shard: 1, bytes: 5 * BLOCK + 7..10 * BLOCK - 3, span: 2 * BLOCK..7 * BLOCK };
        for count in 1..8 {
            let pieces = Vec::from_iter(whole.clone().pieces(count));
            assert!(pieces.len() <= count && pieces.len() >= count.min(3));
            assert!(pieces.iter().flat_map(|piece| piece.bytes.clone()).eq(whole.bytes.clone()));
            assert!(pieces.iter().flat_map(|piece| piece.span.clone()).eq(whole.span.clone()));
            assert!(pieces.iter().all(|piece| piece.start() - piece.span.start == 3 * BLOCK && piece.shard == 1));
        }
    }

    #[test]
    fn reads_are_shared_out_by_speed() {
        let shares = |speeds: [f64; 2]| {
            let mut queues = speeds.map(|speed| Queue { reads: 0, seconds_per_byte: 1.0 / speed });
            (0..8).for_each(|_| _ = Queue::join(&mut queues));
            queues.map(|queue| queue.reads)
        };
        assert_eq!([[750.0, 750.0], [750.0, 2250.0], [17.0, 750.0]].map(shares), [[4, 4], [2, 6], [0, 8]]);
    }
}
