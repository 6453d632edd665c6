//! Takes a session's page faults before its first token.

use std::convert::Infallible;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use particle_kernels::parallel::on_threads;
use particle_kernels::{Matrix, Memory};

use crate::Model;
use crate::experts::Store;

const PIECE: usize = 64 << 20;
/// Each waits for its own page faults.
const THREADS: usize = 4;

/// Brings `weights` into memory. If experts are streamed, it locks them and the slots there.
///
/// For as long as it waits for the disk, it has the system provide the slots' pages. The rest come with the first reads
/// into them, beside the prompt's work: a virtual machine's host may take ten seconds over them.
pub fn load(model: &Model, weights: &[&Matrix], store: Option<&Store>) {
    let common =
        Vec::from_iter(weights.iter().flat_map(|matrix| pieces(matrix.span()).map(move |piece| (*matrix, piece))));
    let slots = Vec::from_iter(store.into_iter().flat_map(Store::memories));
    let is_streamed = store.is_some();
    let is_loaded = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let all = slots.iter().flat_map(|memory| pieces(0..memory.raw().len()).map(move |piece| (memory, piece)));
            all.take_while(|_| !is_loaded.load(Ordering::Relaxed)).for_each(|(memory, piece)| memory.commit(piece));
        });
        for_each(&common, |(matrix, piece)| model.gguf.files[model.shard_of(matrix)].load(piece.clone(), !is_streamed));
        is_loaded.store(true, Ordering::Relaxed);
    });
    // Locking waits for every fault in progress. The slots go last, in case the system will not lock all.
    if is_streamed {
        weights.iter().for_each(|matrix| matrix.memory.hold(matrix.span()));
        slots.iter().for_each(|memory| memory.hold(0..memory.raw().len()));
    }
}

/// Has the system provide all pages of these parts of the slots.
pub fn claim(spans: &[(Arc<Memory>, Range<usize>)]) {
    for_each(spans, |(memory, span)| memory.commit(span.clone()));
}

fn pieces(span: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    span.clone().step_by(PIECE).map(move |start| start..span.end.min(start + PIECE))
}

fn for_each<T: Sync>(items: &[T], each: impl Fn(&T) + Sync) {
    let Ok::<_, Infallible>(_) = on_threads(THREADS, items, |item| {
        each(item);
        Ok(())
    });
}
