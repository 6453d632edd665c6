//! Every registered variant on one thread. Throughput is in bytes of weights, or of the KV cache.

use std::hint::black_box;
use std::time::Duration;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use particle_kernels::attention::{Pages, Queries};
use particle_kernels::projection::Inputs;
use particle_kernels::registry::{ATTENTIONS, PROJECTIONS, ROUTINGS, Variant};
use particle_kernels::validate::sample::Sample;
use particle_kernels::{
    Activations, AttentionShape, Batch, Format, Isa, KvType, Matrix, PAGE, Pool, Rope, RopeStyle, Segment,
};
use particle_kernels::{MixerShape, PageKind, Shape};

/// Larger than a processor's caches, so that weights come from memory as they do in a model.
const MATRIX_BYTES: usize = 192 << 20;

fn floats(len: usize) -> Vec<f32> {
    Matrix::random(Format::F32, 1, len, 2, 1.0).unwrap().floats().to_vec()
}

/// The reference on the scalar instruction set, and the others on every vector one.
fn runs<F>(table: &[Variant<F>]) -> Vec<(String, &F, Isa)> {
    let vector =
        table[1..].iter().flat_map(|variant| Isa::available().into_iter().skip(1).map(move |isa| (variant, isa)));
    let all = [(&table[0], Isa::SCALAR)].into_iter().chain(vector);
    all.map(|(variant, isa)| (format!("{}/{}", variant.name, isa.name()), &variant.run, isa)).collect()
}

fn projection(criterion: &mut Criterion) {
    let rows = 256;
    let columns = 4096;
    let values = floats(64 * columns);
    for &format in Format::ALL {
        let parts = MATRIX_BYTES / format.bytes(rows * columns);
        let matrix = std::cell::LazyCell::new(|| Matrix::random(format, parts * rows, columns, 1, 0.02).unwrap());
        let mut group = criterion.benchmark_group(format!("projection/{format}"));
        group.throughput(Throughput::BytesDecimal(format.bytes(rows * columns) as u64));
        for &activations in Activations::ALL.iter().filter(|&&form| form.with(format) == form) {
            for (tokens, (name, project, isa)) in [1, 12, 64]
                .into_iter()
                .flat_map(|tokens| runs(PROJECTIONS.all()).into_iter().map(move |run| (tokens, run)))
            {
                let (mut inputs, mut out, mut part) = (Inputs::default(), vec![0.0; tokens * rows], 0);
                inputs.gather(isa, activations, &values, columns, &Vec::from_iter(0..tokens as u32));
                group.bench_function(format!("{activations}/{tokens}-tokens/{name}"), |bencher| {
                    let matrix = &*matrix;
                    bencher.iter(|| {
                        part = (part + 1) % parts;
                        project(isa, matrix.weights(part * rows..(part + 1) * rows), &inputs, black_box(&mut out));
                    })
                });
            }
        }
    }
}

fn attention(criterion: &mut Criterion) {
    let kv_heads = 4;
    let size = 64;
    let context = 4096;
    let mut pool = Pool::new(1).unwrap();
    for (&kv_type, heads, tokens) in
        KvType::ALL.iter().flat_map(|kv_type| [(kv_type, 8, 1), (kv_type, 64, 1), (kv_type, 8, 32)])
    {
        let rope = Rope::new(RopeStyle::Halves, 1e4, size);
        let mixers = vec![MixerShape::Attention(AttentionShape::new(heads, kv_heads, size, rope, 0.125))];
        let mut pages = Pages::new(kv_type, &Shape { mixers, ..Sample::shape() });
        let segment = Segment { tokens: context, pages: Vec::from_iter(0..context / PAGE), ..Segment::default() };
        segment.pages.iter().for_each(|&page| pages.open(PageKind::Full, page, None).unwrap());
        let stored = floats(context + 2 * kv_heads * size);
        let batch = Batch { segments: vec![segment.clone()], is_prefill: false };
        pages.store(&mut pool, 0, &batch, |position| &stored[position..]).unwrap();
        let cache = pages.cache(0, &segment);
        let (values, mut out) = (floats(tokens * heads * size), vec![0.0; tokens * heads * size]);
        let queries = Queries::new(&values, heads, size, context - tokens, 0.125);
        let mut group = criterion.benchmark_group(format!("attention/{kv_type}/{heads}-heads/{tokens}-tokens"));
        group.throughput(Throughput::BytesDecimal((segment.pages.len() * pages.bytes()[0]) as u64));
        for (name, attend, isa) in runs(ATTENTIONS.all()) {
            group.bench_function(name, |bencher| {
                bencher.iter(|| attend(&mut pool, isa, &queries, &cache, black_box(&mut out)))
            });
        }
    }
}

fn routing(criterion: &mut Criterion) {
    let (keys, mut best) = (floats(128 * 64), [0; 6]);
    let mut group = criterion.benchmark_group("routing");
    group.throughput(Throughput::BytesDecimal(4 * keys.len() as u64));
    for variant in ROUTINGS.all() {
        group.bench_function(variant.name, |bencher| {
            bencher.iter(|| keys.chunks(128).for_each(|keys| (variant.run)(keys, black_box(&mut best))))
        });
    }
}

criterion_group! {
    name = benches;
    config = Criterion::default().sample_size(10).warm_up_time(Duration::from_millis(100)).measurement_time(Duration::from_millis(400));
    targets = projection, attention, routing
}
criterion_main!(benches);
