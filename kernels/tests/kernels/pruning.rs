use particle_kernels::projection::Inputs;
use particle_kernels::pruning::{Coarse, Frame, Grade, Pruner, Step};
use particle_kernels::registry::PROJECTIONS;
use particle_kernels::{Activations, Format, Isa, Matrix, Pool};
use proptest::prelude::*;

use crate::random_floats;

const SCALE: f32 = 0.3;

fn inputs(head: &Matrix, activations: Activations, values: &[f32]) -> Inputs {
    let mut inputs = Inputs::default();
    inputs.gather(Isa::SCALAR, activations.with(head.format), values, head.columns, &[0]);
    inputs
}

fn step<'a>(isa: Isa, head: &'a Matrix, inputs: &'a Inputs) -> Step<'a> {
    Step { isa, project: PROJECTIONS.all()[1].run, head, inputs, scale: SCALE }
}

fn reference(head: &Matrix, inputs: &Inputs) -> Vec<f32> {
    let mut logits = vec![0.0; head.rows];
    (PROJECTIONS.all()[0].run)(Isa::SCALAR, head.weights(0..head.rows), inputs, &mut logits);
    logits.iter().map(|logit| logit * SCALE).collect()
}

fn row(head: &Matrix, row: usize) -> Vec<f32> {
    let mut weights = vec![0.0; head.columns];
    head.format.decode(head.weights(row..row + 1).bytes, &mut weights);
    weights
}

/// Each value must be the logit itself, or lie between it and the largest.
fn check(pruned: &[f32], logits: &[f32]) {
    let largest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    for (row, (&value, &logit)) in pruned.iter().zip(logits).enumerate() {
        let is_exact = value.to_bits() == logit.to_bits() || (value.is_nan() && logit.is_nan());
        assert!(is_exact || (logit <= value && value < largest), "row {row}: {value} for {logit}, under {largest}");
    }
}

fn pruned(isa: Isa, grade: Grade, head: &Matrix, centre: &[f32], inputs: &Inputs) -> (Vec<f32>, usize) {
    let (mut pool, mut out) = (Pool::new(2).unwrap(), vec![0.0; head.rows]);
    let coarse = Coarse::new(&mut pool, isa, head, Frame::fit(head, &[centre.into()]).unwrap(), grade).unwrap();
    let computed = step(isa, head, inputs).prune(&mut pool, &coarse, &mut out);
    (out, computed)
}

proptest! {
    #![proptest_config(crate::cases(10))]

    /// An input at the centre leaves a bound nothing but its margin for rounding.
    #[test]
    fn no_bound_is_below_the_reference_and_the_largest_logit_is_exact(
        seed: u64,
        (rows, columns) in (2..300usize, 1..600usize),
        (weight_power, input_power) in (-4..3i32, -10..10i32),
        distance in prop::sample::select(&[0.0f32, 1e-4, 1.0][..]),
        activations in prop::sample::select(Activations::ALL),
    ) {
        for &format in Format::ALL {
            let columns = columns.next_multiple_of(format.block_len().max(32));
            let head = Matrix::random(format, rows, columns, seed, 10f32.powi(weight_power)).unwrap();
            let inputs = inputs(&head, activations, &random_floats(columns, !seed, 10f32.powi(input_power)));
            let logits = reference(&head, &inputs);
            let away = random_floats(columns, seed ^ 1, distance * 10f32.powi(input_power));
            let centre = Vec::from_iter(inputs.first_token(columns).iter().zip(away).map(|(value, away)| value + away));
            for (isa, grade) in Isa::available().into_iter().flat_map(|isa| Grade::ALL.map(|grade| (isa, grade))) {
                check(&pruned(isa, grade, &head, &centre, &inputs).0, &logits);
            }
        }
    }
}

/// Random inputs stay far inside a bound. One along a row's own error reaches it, so the error is found column by
/// column: the bounds for an input and for its negative differ by twice the estimate.
#[test]
fn a_bound_holds_and_is_nearly_reached_for_the_worst_input() {
    let head = Matrix::random(Format::F32, 200, 64, 1, 1.0).unwrap();
    let mut pool = Pool::new(1).unwrap();
    for grade in Grade::ALL {
        let frame = Frame::fit(&head, &[vec![0.0; 64]]).unwrap();
        let coarse = Coarse::new(&mut pool, Isa::best(), &head, frame, grade).unwrap();
        let mut bounds = |input: &[f32]| {
            let mut out = vec![0.0; head.rows];
            coarse.bound(&mut pool, input, SCALE, &mut out);
            out
        };
        for index in 0..20 {
            let mut along =
                |column, sign| bounds(&Vec::from_iter((0..64).map(|i| if i == column { sign } else { 0.0 })))[index];
            let error =
                |(column, weight): (usize, f32)| weight - (along(column, 1.0) - along(column, -1.0)) / 2.0 / SCALE;
            let worst = Vec::from_iter(row(&head, index).into_iter().enumerate().map(error));
            let logit = reference(&head, &inputs(&head, Activations::F32, &worst))[index];
            let reach = SCALE * worst.iter().map(|error| error * error).sum::<f32>();
            assert!((0.0..0.2 * reach).contains(&(bounds(&worst)[index] - logit)), "{grade:?}, row {index}");
        }
    }
}

#[test]
fn ties_and_values_that_are_not_finite_survive() {
    let mut weights = random_floats(2000 * 64, 1, 1.0);
    weights.copy_within(64 * 7..64 * 8, 64 * 1500);
    let head = |weights: &[f32]| Matrix::from_bytes(Format::F32, 64, bytemuck::cast_slice(weights)).unwrap();
    let tied = head(&weights);
    let input = weights[64 * 7..64 * 8].to_vec();
    let run = |head: &Matrix, input: &[f32]| {
        let inputs = inputs(head, Activations::F32, input);
        let (out, computed) = pruned(Isa::best(), Grade::ALL[0], head, &[0.0; 64], &inputs);
        check(&out, &reference(head, &inputs));
        computed
    };
    assert_eq!(run(&tied, &input), 2);
    for odd in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
        assert_eq!(run(&tied, &[&[odd], &input[1..]].concat()), 2000);
        weights[64 * 1001] = odd;
        run(&head(&weights), &input);
    }
}

#[test]
fn a_copy_is_kept_only_while_it_saves_reading() {
    let head = Matrix::random(Format::Q6_K, 512, 4096, 1, 1.0).unwrap();
    let mut pool = Pool::new(1).unwrap();
    let (mut pruner, mut out) = (Pruner::default(), vec![0.0; head.rows]);
    let mut pruned_of = |steps: usize, input: &dyn Fn(usize) -> Vec<f32>| {
        let is_pruned = |index: &usize| {
            let inputs = inputs(&head, Activations::Q8, &input(*index));
            let step = step(Isa::best(), &head, &inputs);
            let is_pruned = pruner.prune(&mut pool, &step, &mut out);
            if !is_pruned {
                (step.project)(step.isa, head.weights(0..head.rows), &inputs, &mut out);
                out.iter_mut().for_each(|logit| *logit *= SCALE);
                pruner.watch(&mut pool, &step, &out);
            }
            is_pruned
        };
        (0..steps).filter(is_pruned).count()
    };
    let flat = |seed| random_floats(4096, seed as u64, 1.0);
    let peaked = |index| row(&head, index);
    assert_eq!(pruned_of(80, &flat), 0);
    assert_eq!(pruned_of(80, &peaked), 32);
    assert!((1..20).contains(&pruned_of(80, &flat)));
    assert_eq!(Pruner::bytes(&Matrix::random(Format::Q4_K, 512, 256, 1, 1.0).unwrap()), 0);
}
