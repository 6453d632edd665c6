use approx::relative_eq;
use particle_kernels::{Rope, RopeStyle, math};
use proptest::prelude::*;

use crate::random_floats;

proptest! {
    #![proptest_config(crate::cases(200))]

    #[test]
    fn exp_is_within_two_last_places(x in -87f32..88.0) {
        prop_assert!(approx::ulps_eq!(math::exp(x), f64::from(x).exp() as f32, epsilon = 0.0, max_ulps = 2));
    }

    #[test]
    fn rms_norm_agrees_with_f64(seed: u64, len in 1..300usize, power in -8..8i32) {
        let values = random_floats(len, seed, 10f32.powi(power));
        let weights = random_floats(len, !seed, 1.0);
        let size = (values.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>() / len as f64 + 1e-6).sqrt();
        let mut normed = values.clone();
        math::rms_norm(&mut normed, &weights, 1e-6);
        for i in 0..len {
            prop_assert!(relative_eq!(f64::from(normed[i]), f64::from(values[i] * weights[i]) / size, max_relative = 1e-6));
        }
    }

    #[test]
    fn rope_turns_each_pair_by_its_angle_and_leaves_the_rest(seed: u64, position in 0..131_072usize, pairs in 1..=8usize, halves: bool) {
        let style = if halves { RopeStyle::Halves } else { RopeStyle::Neighbours };
        let head = random_floats(16, seed, 1.0);
        let mut cos_sin = vec![0.0; 2 * pairs];
        let mut turned = head.clone();
        Rope::new(style, 8e6, 2 * pairs).cos_sin(position, &mut cos_sin);
        math::rotate(&mut turned, &cos_sin, style);
        for pair in 0..pairs {
            let (x, y) = if halves { (pair, pair + pairs) } else { (2 * pair, 2 * pair + 1) };
            let radius = f64::from(head[x]).hypot(head[y].into());
            let start = f64::from(head[y]).atan2(head[x].into());
            let angle = start + position as f64 / 8e6f64.powf(pair as f64 / pairs as f64);
            prop_assert!((f64::from(turned[x]) - radius * angle.cos()).hypot(f64::from(turned[y]) - radius * angle.sin()) < 1e-6);
        }
        prop_assert_eq!(&turned[2 * pairs..], &head[2 * pairs..]);
    }
}
