use particle_kernels::attention::{KvPages, Queries};
use particle_kernels::registry::ATTENTIONS;
use particle_kernels::{AttentionShape, Batch, Isa, KvType, PAGE, Pool, Rope, RopeStyle, Segment};
use proptest::prelude::*;

use crate::{bits, random_floats};

/// One head in `f64`, from the keys and values before they were cached.
fn exact(query: &[f32], scale: f32, rows: &[(&[f32], &[f32])]) -> Vec<f64> {
    let score =
        |key: &[f32]| query.iter().zip(key).map(|(&q, &k)| f64::from(q) * f64::from(k)).sum::<f64>() * f64::from(scale);
    let scores: Vec<_> = rows.iter().map(|(key, _)| score(key)).collect();
    let largest = scores.iter().copied().fold(f64::MIN, f64::max);
    let weights: Vec<_> = scores.iter().map(|score| (score - largest).exp()).collect();
    let mix =
        |i: usize| rows.iter().zip(&weights).map(|((_, value), weight)| f64::from(value[i]) * weight).sum::<f64>();
    (0..query.len()).map(|i| mix(i) / weights.iter().sum::<f64>()).collect()
}

proptest! {
    #![proptest_config(crate::cases(24))]

    #[test]
    fn every_variant_agrees_with_f64_whatever_the_batch_threads_and_isa(
        seed: u64,
        (kv_heads, group) in (1..3usize, prop_oneof![1..6usize, Just(16)]),
        size in prop_oneof![Just(64), Just(128), 1..100usize],
        (position, tokens) in (prop_oneof![0..70usize, 200..700usize], prop_oneof![Just(1), 2..20usize]),
        sharpness in prop_oneof![Just(1f32), Just(30.0)],
        kv_type in proptest::sample::select(KvType::ALL),
    ) {
        let heads = kv_heads * group;
        let end = position + tokens;
        let scale = sharpness / (size as f32).sqrt();
        // Values that every type holds exactly: whole steps, with the largest of each group at 127.
        let mut stored = random_floats((end + 9) * 2 * kv_heads * size, seed, 1.0);
        for (index, group) in stored.chunks_mut(size).flat_map(|head| head.chunks_mut(KvType::GROUP)).enumerate() {
            let step = 1.0 / [64.0, 128.0, 256.0][index % 3];
            group.iter_mut().for_each(|value| *value = (*value * 40.0).round().clamp(-127.0, 127.0) * step);
            group[index % group.len()] = 127.0 * step;
        }
        // The positions after the end are stale, as after a rewind, and must not matter.
        stored[end * 2 * kv_heads * size..].fill(f32::NAN);
        let rows: Vec<_> = stored.chunks(2 * kv_heads * size).collect();
        let shape = AttentionShape { heads, kv_heads, head_size: size, rope: Rope::new(RopeStyle::Halves, 1e4, 0), scale };
        let mut pages = KvPages::new(kv_type, &[shape]);
        let table = Vec::from_iter((0..rows.len().div_ceil(PAGE)).rev());
        table.iter().for_each(|&page| pages.open(page, None).unwrap());
        let mut one = Pool::new(1).unwrap();
        let mut three = Pool::new(3).unwrap();
        let segments = vec![Segment { position: 0, tokens: rows.len(), wanted: 0, pages: table.clone() }];
        pages.store(&mut three, 0, &Batch { segments, is_prefill: false }, |position| rows[position]).unwrap();
        let cache = pages.cache(0, &table);

        let values = random_floats(tokens * heads * size, !seed, 1.0);
        let stride = heads * size;
        let expected: Vec<_> = values.chunks(size).enumerate().flat_map(|(index, query)| {
            let head = index % heads / group;
            let seen = rows[..=position + index / heads].iter().map(|row| (&row[head * size..], &row[(kv_heads + head) * size..]));
            exact(query, scale, &seen.collect::<Vec<_>>())
        }).collect();

        for variant in ATTENTIONS.all() {
            let mut together = vec![f32::NAN; values.len()];
            let queries = Queries { values: &values, stride, tokens, heads, position, scale };
            (variant.run)(&mut one, Isa::SCALAR, &queries, &cache, &mut together);
            for (&actual, &expected) in together.iter().zip(&expected) {
                prop_assert!((f64::from(actual) - expected).abs() < 1e-5 * f64::from(sharpness), "{}: {} for {}", variant.name, actual, expected);
            }
            for (isa, batch) in Isa::available().into_iter().flat_map(|isa| [(isa, 1), (isa, 7)]) {
                let mut apart = vec![f32::NAN; values.len()];
                for (index, (values, out)) in values.chunks(batch * stride).zip(apart.chunks_mut(batch * stride)).enumerate() {
                    let queries = Queries { values, tokens: values.len() / stride, position: position + index * batch, ..queries };
                    (variant.run)(&mut three, isa, &queries, &cache, out);
                }
                prop_assert!(bits(&apart) == bits(&together), "{} on {}, {} at a time", variant.name, isa.name(), batch);
            }
        }
    }
}
