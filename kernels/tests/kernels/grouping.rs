use particle_kernels::grouping::{Dispatch, Group, Grouper, Job, Part, Split};
use particle_kernels::registry::GROUPINGS;
use particle_kernels::{Ffn, Format, Matrix};
use proptest::prelude::*;

fn ffn() -> Ffn {
    let matrix = Matrix::random(Format::F32, 512, 1, 1, 1.0).unwrap();
    Ffn { gate: matrix.clone(), up: matrix.clone(), down: matrix, biases: None }
}

fn jobs<'a>(ffn: &'a Ffn, tokens: &[usize], shared: bool) -> Vec<Job<'a>> {
    let expert = |index: usize| (!shared || index + 1 < tokens.len()).then_some(index);
    Vec::from_iter((0..tokens.len()).map(|index| Job {
        expert: expert(index),
        ffn,
        part: Part::Whole,
        tokens: tokens[index],
    }))
}

proptest! {
    #![proptest_config(crate::cases(200))]

    #[test]
    fn every_variant_runs_each_job_once(
        tokens in prop::collection::vec(prop_oneof![Just(1usize), 1..600usize], 1..40),
        shared: bool,
        threads in 1..20usize,
        waiting in 0..3usize,
    ) {
        let ffn = ffn();
        for variant in GROUPINGS.all() {
            let mut left = jobs(&ffn, &tokens, shared);
            let mut done = Vec::new();
            while !left.is_empty() {
                let in_slots = left.len();
                done.extend(Grouper { group: variant.run, threads }.take(&mut left, in_slots, waiting).unwrap().0);
            }
            done.sort_by_key(|job| job.expert.unwrap_or(usize::MAX));
            prop_assert!(done.iter().map(|job| job.expert).eq(jobs(&ffn, &tokens, shared).iter().map(|job| job.expert)));
        }
    }
}

#[test]
fn a_variant_that_takes_nothing_or_a_job_twice_is_refused() {
    let ffn = ffn();
    let wrong: [Group; 3] = [
        |_| Dispatch { jobs: vec![], split: Split::Rows },
        |_| Dispatch { jobs: vec![0, 0], split: Split::Rows },
        |_| Dispatch { jobs: vec![2], split: Split::Rows },
    ];
    for group in wrong {
        assert!(Grouper { group, threads: 2 }.take(&mut jobs(&ffn, &[1, 1], false), 0, 0).is_err());
    }
}
