//! Particle with a cache policy of your own: the router's scores tell which experts were nearly picked.
//!
//!     cargo run --release --example score_policy -- compare --model synth:small \
//!         --baseline expert-cache-slots=12 --candidate cache-policy=scores
//!
//! In your own crate, depend on `particle`, `particle-engine` and `particle-kernels`.

use std::process::ExitCode;

use particle_engine::policy::{CACHE_POLICIES, CachePolicy, Layout, Routing};
use particle_kernels::registry::exact;

/// What is left of a score one token later.
const DECAY: f64 = 0.9;

/// For each layer and expert, the decayed sum of its scores.
struct Scores(Vec<Vec<f64>>);

impl CachePolicy for Scores {
    fn observe(&mut self, layer: usize, batch: &[Routing]) {
        for token in batch {
            for (sum, &score) in self.0[layer].iter_mut().zip(token.scores) {
                *sum = *sum * DECAY + f64::from(score);
            }
        }
    }

    fn value(&self, layer: usize, expert: usize) -> f64 {
        self.0[layer][expert]
    }
}

fn new(layout: Layout) -> Box<dyn CachePolicy> {
    Box::new(Scores(layout.table(0.0)))
}

fn main() -> ExitCode {
    CACHE_POLICIES.register(exact("scores", new, "evicts the expert with the lowest recent scores"));
    particle::main()
}
