//! Takes the page faults of a session's weights before its first token.

use std::convert::Infallible;
use std::ops::Range;

use particle_kernels::Matrix;
use particle_kernels::parallel::on_threads;

use crate::Model;
use crate::experts::Store;

const PIECE: usize = 64 << 20;
/// Each waits for its own page faults.
const THREADS: usize = 4;

/// Brings `weights` into memory. If experts are streamed, it locks them and the slots there.
pub fn load(model: &Model, weights: &[&Matrix], store: Option<&Store>) {
    let is_resident = store.is_none();
    let all = weights.iter().flat_map(|matrix| pieces(matrix.span()).map(move |piece| (*matrix, piece)));
    let Ok::<_, Infallible>(_) = on_threads(THREADS, &Vec::from_iter(all), |(matrix, piece)| {
        model.gguf.files[model.shard_of(matrix)].load(piece.clone(), is_resident);
        Ok(())
    });
    // Locking waits for every fault in progress. The slots go last, in case the system will not lock all.
    if let Some(store) = store {
        weights.iter().for_each(|matrix| matrix.memory.hold(matrix.span()));
        store.memories().for_each(|memory| memory.hold(0..memory.raw().len()));
    }
}

fn pieces(span: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    span.clone().step_by(PIECE).map(move |start| start..span.end.min(start + PIECE))
}
