//! Takes the page faults of a session's weights before its first token.

use std::convert::Infallible;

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
    let all = weights.iter().flat_map(|matrix| matrix.pieces(PIECE).map(move |piece| (*matrix, piece)));
    let Ok::<_, Infallible>(_) = on_threads(THREADS, &Vec::from_iter(all), |(matrix, piece)| {
        model.gguf.files[model.shard_of(matrix)].load(piece.clone(), is_resident);
        Ok(())
    });
    // Locking waits for every fault in progress. The slots go last, in case the system will not lock all.
    if let Some(store) = store {
        weights.iter().for_each(|matrix| matrix.memory.hold(matrix.span()));
        store.memories().for_each(|memory| memory.hold(0..memory.raw().len()));
        unload_all_but(model, weights);
    }
}

/// A page fault maps its neighbours too, up to a huge page of them, and the plan has no room for those.
fn unload_all_but(model: &Model, weights: &[&Matrix]) {
    for (shard, file) in model.gguf.files.iter().enumerate() {
        let mut kept = Vec::from_iter(weights.iter().filter(|it| model.shard_of(it) == shard).map(|it| it.span()));
        kept.push(file.size()..file.size());
        kept.sort_by_key(|span| span.start);
        let mut end = 0;
        for span in kept {
            file.memory.unload_within(end..span.start);
            end = end.max(span.end);
        }
    }
}
