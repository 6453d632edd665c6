//! How fast this machine multiplies: the limit that a prompt runs into.

use std::hint::black_box;
use std::time::{Duration, Instant};

use particle_kernels::parallel::on_threads;
use particle_kernels::projection::{Inputs, MAX_TOKENS};
use particle_kernels::registry::{PROJECTIONS, find};
use particle_kernels::{Activations, Error, Format, Isa, Matrix};

use super::capacity::cores;

const ROWS: usize = 32;
const COLUMNS: usize = 1024;
const TIME: Duration = Duration::from_millis(20);

/// The default kernel on a tile that stays in the caches, on all cores, in 10⁹ multiplications and additions a second.
pub fn peak_gops() -> Option<f64> {
    let weights = Matrix::random(Format::Q4_K, ROWS, COLUMNS, 0, 1.0).ok()?;
    let project = find(PROJECTIONS.all(), "projection", None).ok()?.run;
    let mut inputs = Inputs::default();
    inputs.gather(Isa::best(), Activations::Q8, &[1.0; COLUMNS], COLUMNS, &[0; MAX_TOKENS]);
    let isa = Isa::best();
    // Each core's best time, since a ceiling is not to count interruptions.
    let best_rate = |_: &()| {
        let mut out = vec![0.0; ROWS * MAX_TOKENS];
        let mut best = Duration::MAX;
        let start = Instant::now();
        while best == Duration::MAX || start.elapsed() < TIME {
            let start = Instant::now();
            (0..16).for_each(|_| project(isa, weights.weights(0..ROWS), black_box(&inputs), &mut out));
            best = best.min(start.elapsed() / 16);
        }
        Ok::<_, Error>((2 * ROWS * COLUMNS * MAX_TOKENS) as f64 / best.as_secs_f64() / 1e9)
    };
    Some(on_threads(cores(), &vec![(); cores()], best_rate).ok()?.iter().sum())
}
