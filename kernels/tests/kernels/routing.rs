use particle_kernels::registry::ROUTINGS;
use particle_kernels::routing::Routes;
use particle_kernels::{Gating, Isa, Mixture};
use proptest::prelude::*;

use crate::random_floats;

proptest! {
    #![proptest_config(crate::cases(200))]

    #[test]
    fn selection_takes_the_largest_and_the_earlier_of_equals(keys in prop::collection::vec(-4..4i8, 1..140), count in 1..10usize) {
        let mut expected: Vec<_> = (0..keys.len() as u32).collect();
        expected.sort_by_key(|&index| -keys[index as usize]);
        expected.truncate(count);
        for variant in ROUTINGS.all() {
            let mut best = vec![u32::MAX; expected.len()];
            (variant.run)(&keys.iter().map(|&key| f32::from(key)).collect::<Vec<_>>(), &mut best);
            prop_assert_eq!(&best, &expected, "{}", variant.name);
        }
    }

    #[test]
    fn keys_that_are_not_numbers_still_give_distinct_experts(keys in prop::collection::vec(prop::num::f32::ANY, 6..20)) {
        for variant in ROUTINGS.all() {
            let mut best = [u32::MAX; 6];
            (variant.run)(&keys, &mut best);
            best.sort_unstable();
            prop_assert!(best.is_sorted_by(|a, b| a < b) && (best[5] as usize) < keys.len(), "{}", variant.name);
        }
    }

    #[test]
    fn the_bias_chooses_experts_but_does_not_weigh_them(seed: u64, experts in 3..70usize, sigmoid: bool, normalize: bool) {
        let gating = if sigmoid { Gating::Sigmoid } else { Gating::Softmax };
        let mixture = Mixture { experts, top_k: 3, width: 1, gating, normalize, scale: 2.5, groups: None };
        let logits = random_floats(experts, seed, 2.0);
        let bias = random_floats(experts, !seed, 0.2);
        let powers: Vec<_> = logits.iter().map(|&logit| f64::from(logit).exp()).collect();
        let scores: Vec<_> = powers.iter().map(|power| power / if sigmoid { 1.0 + power } else { powers.iter().sum() }).collect();
        let key = |expert: usize| scores[expert] + f64::from(bias[expert]);
        for (variant, isa) in ROUTINGS.all().iter().zip(Isa::available().into_iter().cycle()) {
            let mut routes = Routes::default();
            routes.scores.clone_from(&logits);
            routes.choose(isa, &mixture, Some(&bias), variant.run);
            let total = if normalize { routes.picks.iter().map(|pick| scores[pick.expert as usize]).sum() } else { 1.0 };
            for (rank, pick) in routes.picks.iter().enumerate() {
                let expert = pick.expert as usize;
                prop_assert!((0..experts).filter(|&other| key(other) > key(expert) + 1e-6).count() <= rank);
                prop_assert!(approx::relative_eq!(f64::from(pick.weight), 2.5 * scores[expert] / total, max_relative = 1e-5));
                prop_assert_eq!(routes.routed_to(expert), (&[0][..], &[rank as u32][..]));
            }
        }
    }
}
