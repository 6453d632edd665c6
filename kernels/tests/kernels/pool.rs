use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;
use std::time::Duration;

use particle_kernels::Pool;

/// Far longer than an idle thread spins.
const PAUSE: Duration = Duration::from_millis(20);

#[test]
fn every_task_runs_once_whether_threads_spin_or_sleep() {
    let mut pool = Pool::new(5).unwrap();
    for round in 0..2000 {
        let mut counts = vec![0u8; round % 67];
        pool.for_chunks(&mut counts, 1 + round % 3, |_, chunk| chunk.iter_mut().for_each(|count| *count += 1));
        assert!(counts.iter().all(|&count| count == 1));
        if round % 200 == 0 {
            thread::sleep(PAUSE);
        }
    }
}

#[test]
fn a_panicking_task_reaches_the_caller_and_leaves_the_pool_usable() {
    let mut pool = Pool::new(3).unwrap();
    assert!(catch_unwind(AssertUnwindSafe(|| pool.run(30, |task| assert_ne!(task, 17)))).is_err());
    let mut totals = [0; 3];
    pool.run_with(&mut totals, 30, |total, task, _| *total += task);
    assert_eq!(totals.iter().sum::<usize>(), 435);
}
