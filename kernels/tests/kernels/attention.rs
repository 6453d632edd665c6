use particle_kernels::attention::{Pages, Queries, Selection};
use particle_kernels::registry::ATTENTIONS;
use particle_kernels::validate::sample::Sample;
use particle_kernels::{
    AttentionShape, Batch, Isa, KvType, LatentShape, MixerShape, PAGE, PageKind, Pool, Rope, RopeStyle, Segment, Shape,
};
use proptest::prelude::*;

use crate::{bits, random_floats};

/// One head in `f64`, from the keys and values before they were cached.
fn exact(query: &[f32], scale: f32, sink: Option<f32>, rows: &[(&[f32], &[f32])]) -> Vec<f64> {
    let score =
        |key: &[f32]| query.iter().zip(key).map(|(&q, &k)| f64::from(q) * f64::from(k)).sum::<f64>() * f64::from(scale);
    let scores: Vec<_> = rows.iter().map(|(key, _)| score(key)).chain(sink.map(f64::from)).collect();
    let largest = scores.iter().copied().fold(f64::MIN, f64::max);
    let weights: Vec<_> = scores.iter().map(|score| (score - largest).exp()).collect();
    let mix =
        |i: usize| rows.iter().zip(&weights).map(|((_, value), weight)| f64::from(value[i]) * weight).sum::<f64>();
    (0..rows[0].1.len()).map(|i| mix(i) / weights.iter().sum::<f64>()).collect()
}

proptest! {
    #![proptest_config(crate::cases(40))]

    #[test]
    fn every_variant_agrees_with_f64_whatever_the_batch_threads_and_isa(
        seed: u64,
        (kv_heads, group) in (1..3usize, prop_oneof![1..6usize, Just(16)]),
        size in prop_oneof![Just(64), Just(128), 1..100usize],
        (position, tokens) in (prop_oneof![0..70usize, 200..700usize], prop_oneof![Just(1), 2..20usize]),
        sharpness in prop_oneof![Just(1f32), Just(30.0)],
        kv_type in proptest::sample::select(KvType::ALL),
        window in proptest::option::of(1..300usize),
        [has_sinks, is_sparse, is_latent]: [bool; 3],
    ) {
        let (kv_heads, size, value_size) = if is_latent { (1, 96, 64) } else { (kv_heads, size, size) };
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
        let plain = AttentionShape::new(heads, kv_heads, size, Rope::new(RopeStyle::Halves, 1e4, size - value_size), scale);
        let latent = is_latent.then_some(LatentShape { query_rank: 0, plain_size: 32, output_size: 32 });
        let mixers = vec![MixerShape::Attention(AttentionShape { latent, ..plain })];
        let mut pages = Pages::new(kv_type, &Shape { mixers, ..Sample::shape() });
        let table = Vec::from_iter((0..rows.len().div_ceil(PAGE)).rev());
        table.iter().for_each(|&page| pages.open(PageKind::Full, page, None).unwrap());
        let mut one = Pool::new(1).unwrap();
        let mut three = Pool::new(3).unwrap();
        let segment = Segment { tokens: rows.len(), pages: table, ..Segment::default() };
        pages.store(&mut three, 0, &Batch { segments: vec![segment.clone()], is_prefill: false }, |position| rows[position]).unwrap();
        let cache = pages.cache(0, &segment);

        // Blocks of four positions. Some pages have none that is seen, and a token always sees its own.
        let is_chosen = |token: usize, block: usize| {
            !is_sparse || block == (position + token) / 4 || (block / 16 % 3 != 1 && (seed >> ((block + token) % 61)) & 1 == 1)
        };
        let page_count = segment.pages.len();
        let bits_of = |at: usize| (0..16).map(|bit| u32::from(is_chosen(at / page_count, at % page_count * 16 + bit)) << bit).sum::<u32>();
        let selected = Vec::from_iter((0..tokens * page_count).map(|at| bits_of(at) as f32));
        let sinks = random_floats(heads, seed ^ 1, 2.0);
        let values = random_floats(tokens * heads * size, !seed, 1.0);
        let stride = heads * size;
        let expected: Vec<_> = values.chunks(size).enumerate().flat_map(|(index, query)| {
            let head = index % heads / group;
            let token = index / heads;
            let first = window.map_or(0, |window| (position + token + 1).saturating_sub(window));
            let value = if is_latent { 0 } else { (kv_heads + head) * size };
            let seen = (first..=position + token).filter(|at| is_chosen(token, at / 4));
            let seen = seen.map(|at| (&rows[at][head * size..], &rows[at][value..value + value_size]));
            exact(query, scale, has_sinks.then(|| sinks[index % heads]), &seen.collect::<Vec<_>>())
        }).collect();

        let queries = |first: usize, count: usize| Queries {
            window,
            sinks: has_sinks.then_some(&sinks),
            selection: is_sparse.then(|| Selection { values: &selected[first * page_count..], stride: page_count, block: 4 }),
            ..Queries::new(&values[first * stride..tokens.min(first + count) * stride], heads, size, position + first, scale)
        };
        for variant in ATTENTIONS.all() {
            let mut together = vec![f32::NAN; expected.len()];
            (variant.run)(&mut one, Isa::SCALAR, &queries(0, tokens), &cache, &mut together);
            for (&actual, &expected) in together.iter().zip(&expected) {
                prop_assert!((f64::from(actual) - expected).abs() < 1e-5 * f64::from(sharpness), "{}: {} for {}", variant.name, actual, expected);
            }
            for (isa, batch) in Isa::available().into_iter().flat_map(|isa| [(isa, 1), (isa, 7)]) {
                let mut apart = vec![f32::NAN; expected.len()];
                for (index, out) in apart.chunks_mut(batch * heads * value_size).enumerate() {
                    (variant.run)(&mut three, isa, &queries(index * batch, batch), &cache, out);
                }
                prop_assert!(bits(&apart) == bits(&together), "{} on {}, {} at a time", variant.name, isa.name(), batch);
            }
        }
    }
}
