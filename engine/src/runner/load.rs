//! Takes a session's page faults before its first token.

use std::convert::Infallible;

use particle_kernels::Matrix;
use particle_kernels::parallel::on_threads;

use crate::Model;
use crate::experts::Store;

const PIECE: usize = 64 << 20;
/// Each waits for its own page faults.
const THREADS: usize = 4;

/// Brings `weights` into memory. If experts are streamed, it locks them and the slots there. It has the system
/// clear the slots' pages while it waits for the disk; in a prompt, that would take a core from the arithmetic.
pub fn load(model: &Model, weights: &[&Matrix], store: Option<&Store>) {
    let pieces: Vec<_> = (weights.iter())
        .flat_map(|matrix| {
            matrix.span().step_by(PIECE).map(move |start| (*matrix, start..matrix.span().end.min(start + PIECE)))
        })
        .collect();
    let slots = Vec::from_iter(store.into_iter().flat_map(Store::memories));
    let lock = store.is_some();
    std::thread::scope(|scope| {
        scope.spawn(|| for_each(&slots, |memory| memory.commit()));
        for_each(&pieces, |(matrix, range)| model.gguf.files[model.shard_of(matrix)].load(range.clone(), lock));
    });
    // Last, in case the system will not lock all of it.
    slots.iter().for_each(|memory| memory.hold(0..memory.raw().len()));
}

fn for_each<T: Sync>(items: &[T], each: impl Fn(&T) + Sync) {
    let Ok::<_, Infallible>(_) = on_threads(THREADS, items, |item| {
        each(item);
        Ok(())
    });
}
