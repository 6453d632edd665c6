//! Seeded properties of every registered variant, on every instruction set of this CPU.

mod aliasing;
mod attention;
mod backends;
mod blocks;
mod gpu;
mod grouping;
mod math;
mod pool;
mod projection;
mod pruning;
mod quantize;
mod recurrence;
mod routing;

use particle_kernels::{Format, Matrix};
use proptest::test_runner::{Config, RngSeed};

/// The same cases in every run, unless `PROPTEST_RNG_SEED` or `PROPTEST_CASES` ask for others.
fn cases(count: u32) -> Config {
    let config = Config::default();
    let is_set = |name| std::env::var_os(name).is_some();
    Config {
        cases: if is_set("PROPTEST_CASES") { config.cases } else { count },
        rng_seed: if is_set("PROPTEST_RNG_SEED") { config.rng_seed } else { RngSeed::Fixed(1) },
        failure_persistence: None,
        ..config
    }
}

fn random_floats(len: usize, seed: u64, deviation: f32) -> Vec<f32> {
    Matrix::random(Format::F32, 1, len, seed, deviation).unwrap().floats().to_vec()
}

fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}
