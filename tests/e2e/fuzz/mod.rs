//! Seeded damage to every format that Particle parses itself. A parser may refuse it, and must never panic.
//!
//! Each test takes a moment. With `PARTICLE_FUZZ_SECONDS`, it goes on for that long.

mod files;
mod mutations;
mod replies;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::time::{Duration, Instant};

use rand::SeedableRng;
use rand_xoshiro::Xoshiro256PlusPlus as Random;

const MOST_FAILURES: usize = 5;

/// `case` damages an input with the generator that it is given, and returns whether the result was accepted.
fn fuzz(cases: u64, mut case: impl FnMut(&mut Random) -> bool) {
    let seconds = std::env::var("PARTICLE_FUZZ_SECONDS").map_or(0, |text| text.parse().expect("a number of seconds"));
    let start = Instant::now();
    let mut outcomes = Vec::new();
    let mut failures = Vec::new();
    for seed in (0..).take_while(|&seed| seed < cases || start.elapsed() < Duration::from_secs(seconds)) {
        match catch_unwind(AssertUnwindSafe(|| case(&mut Random::seed_from_u64(seed)))) {
            Ok(is_accepted) => outcomes.push(is_accepted),
            Err(_) => failures.push(seed),
        }
        if failures.len() == MOST_FAILURES {
            break;
        }
    }
    let accepted = outcomes.iter().filter(|&&is_accepted| is_accepted).count();
    println!("{} cases, {accepted} accepted", outcomes.len());
    assert!(failures.is_empty(), "the cases {failures:?} panicked");
    assert!(0 < accepted && accepted < outcomes.len(), "the damage is too heavy or too light to reach the parser");
}

fn folder() -> tempfile::TempDir {
    tempfile::tempdir_in(Path::new(env!("CARGO_TARGET_TMPDIR"))).unwrap()
}
