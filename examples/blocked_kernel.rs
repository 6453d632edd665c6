//! Particle with a projection kernel of your own, which walks the weights eight rows at a time.
//!
//!     cargo run --release --example blocked_kernel -- compare --model synth:small --candidate ffn-vector=blocked

use std::process::ExitCode;
use std::sync::LazyLock;

use particle_kernels::Isa;
use particle_kernels::projection::{Inputs, Project, Weights};
use particle_kernels::registry::{PROJECTIONS, exact, find};

const ROWS: usize = 8;

static VECTOR: LazyLock<Project> =
    LazyLock::new(|| find(PROJECTIONS.all(), "projection", Some("vector")).expect("it is built in").run);

/// Sets `out[token * weights.rows() + row]`.
fn project(isa: Isa, weights: Weights, inputs: &Inputs, out: &mut [f32]) {
    for (index, bytes) in weights.bytes.chunks(ROWS * weights.row_bytes()).enumerate() {
        let block = Weights { bytes, ..weights };
        let mut products = vec![0.0; inputs.tokens * block.rows()];
        VECTOR(isa, block, inputs, &mut products);
        for (out, products) in out.chunks_mut(weights.rows()).zip(products.chunks(block.rows())) {
            out[index * ROWS..][..block.rows()].copy_from_slice(products);
        }
    }
}

fn main() -> ExitCode {
    PROJECTIONS.register(exact("blocked", project, "the vector kernel on eight rows at a time"));
    particle::main()
}
