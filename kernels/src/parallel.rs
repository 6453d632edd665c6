//! Long jobs on threads of their own, such as compiling, copying and waiting for page faults.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

/// Maps `items` on all cores, up to 16, and keeps their order. It starts threads, so each item should take long.
pub fn in_parallel<T: Sync, R: Send + Sync, E: Send + Sync>(
    items: &[T],
    each: impl Fn(&T) -> Result<R, E> + Sync,
) -> Result<Vec<R>, E> {
    on_threads(std::thread::available_parallelism().map_or(1, usize::from).min(16), items, each)
}

/// [`in_parallel`] on so many threads, for items that wait more than they compute.
pub fn on_threads<T: Sync, R: Send + Sync, E: Send + Sync>(
    threads: usize,
    items: &[T],
    each: impl Fn(&T) -> Result<R, E> + Sync,
) -> Result<Vec<R>, E> {
    let next = AtomicUsize::new(0);
    let results = Vec::from_iter(items.iter().map(|_| OnceLock::new()));
    let work = || {
        while let Some((item, result)) = items.iter().zip(&results).nth(next.fetch_add(1, Ordering::Relaxed)) {
            if result.get_or_init(|| each(item)).is_err() {
                next.store(items.len(), Ordering::Relaxed);
            }
        }
    };
    std::thread::scope(|scope| (0..threads.min(items.len())).for_each(|_| _ = scope.spawn(work)));
    results.into_iter().filter_map(OnceLock::into_inner).collect()
}
