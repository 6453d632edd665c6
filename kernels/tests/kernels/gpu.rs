//! Seeded properties of the GPU kernels: on every GPU that is present, and on the emulator, which `.ci/gpu` runs.

use std::io::{Write, stderr};

use particle_kernels::gpu::emulator::Emulator;
use particle_kernels::gpu::parts::{Driver, Gpu, Kernel, Program, Target, preamble};
use particle_kernels::gpu::{connect, is_present};
use particle_kernels::projection::{Inputs, as_on_gpu};
use particle_kernels::validate::sample::{Outputs, Sample, capacity};
use particle_kernels::validate::{self, Check};
use particle_kernels::{
    Activations, AttentionShape, Backend, Batch, Buffer, Choice, Dense, Device, Draw, Embeddings, Format, Gating, Isa,
    KvType, Matrix, Memory, MixerShape, Mixture, PageKind, Rope, RopeStyle, Segment, Shape,
};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed, TestRunner};

type Connect<'a> = &'a dyn Fn() -> Box<dyn Driver>;

#[derive(Clone, Debug)]
struct Case {
    /// `None` for that of [`Sample::unusual`].
    shape: Option<Shape>,
    format: Format,
    choice: Choice,
    batches: Vec<usize>,
    seed: u64,
}

impl Case {
    fn plain(format: Format, choice: Choice) -> Case {
        Case { shape: Some(Sample::shape()), format, choice, batches: vec![17, 1], seed: 1 }
    }

    fn sample(&self) -> Sample {
        match self.shape.clone() {
            Some(shape) => Sample::shaped(shape, self.format, self.seed).unwrap(),
            None => Sample::unusual(self.format, self.seed).unwrap(),
        }
    }

    fn run(&self, driver: Box<dyn Driver>) -> Outputs {
        let mut gpu = Gpu::new(driver, &self.sample().shape, capacity(&self.batches), &self.choice).unwrap();
        self.sample().run(&mut gpu, &self.batches).unwrap_or_else(|cause| panic!("{cause}\n{self:?}"))
    }

    fn assert_close(&self, connect: Connect) -> Outputs {
        let outputs = self.run(connect());
        let check = Check { choice: self.choice.clone(), ..validate::defaults(Device::Cpu, self.format) };
        let outcome = check.judge(&self.sample(), &self.batches, &outputs).unwrap();
        assert!(outcome.passed, "{} in {}\n{self:?}", outcome.error, outcome.operation);
        outputs
    }
}

/// Shapes that end inside a tile, a warp's share of a row, and a run of positions.
fn cases(longest_prompt: usize) -> impl Strategy<Value = Case> {
    let attention = (select(&[32usize, 64, 96, 128][..]), 1..=2usize, 1..=5usize, any::<[bool; 2]>());
    let mixture = (2..70usize, 1..=8usize, any::<[bool; 2]>());
    let arithmetic = (select(Format::ALL), select(Activations::ALL), select(KvType::ALL));
    let sizes = ([1..=5usize, 1..=3, 1..=3], 1..300usize, 1..=longest_prompt, 2..=16usize);
    (attention, mixture, arithmetic, sizes, any::<u64>()).prop_map(|(attention, mixture, arithmetic, sizes, seed)| {
        let (head_size, kv_heads, group, [halves, partial]) = attention;
        let (experts, top_k, [sigmoid, normalize]) = mixture;
        let ((format, activations, kv_type), (widths, vocabulary, prompt, few)) = (arithmetic, sizes);
        let [hidden, width, shared_width] = widths.map(|blocks| blocks * 96usize.next_multiple_of(format.block_len()));
        let fits = |heads: &usize| (heads * head_size).is_multiple_of(format.block_len());
        let heads = (group..).map(|group| group * kv_heads).find(fits).unwrap();
        let gating = if sigmoid { Gating::Sigmoid } else { Gating::Softmax };
        let mixture =
            Mixture { experts, top_k: top_k.min(experts), width, gating, normalize, scale: 1.5, groups: None };
        let style = if halves { RopeStyle::Halves } else { RopeStyle::Neighbours };
        let rope = Rope::new(style, 1e4, head_size >> usize::from(partial));
        // A sharper softmax would magnify the rounding of 8-bit activations past the tolerance.
        let mut shape = Shape { hidden, vocabulary, shared_width, mixture, ..Sample::shape() };
        shape.mixers[1] = MixerShape::Attention(AttentionShape::new(heads, kv_heads, head_size, rope, 0.03));
        let choice = Choice { activations, kv_type, ..Choice::fastest(2) };
        Case { shape: Some(shape), format, choice, batches: vec![prompt, 1, few, 1], seed }
    })
}

fn fast_paths_are_close_to_the_cpu_and_fusing_changes_no_bit(connect: Connect, count: u32, longest_prompt: usize) {
    let config = Config { cases: count, rng_seed: RngSeed::Fixed(1), max_shrink_iters: 0, ..Config::default() };
    let property = |case: Case| {
        let unfused =
            Case { choice: Choice { grouping: Some(Choice::UNGROUPED), ..case.choice.clone() }, ..case.clone() };
        prop_assert!(case.assert_close(connect) == unfused.run(connect()));
        Ok(())
    };
    TestRunner::new(Config { failure_persistence: None, ..config }).run(&cases(longest_prompt), property).unwrap();
}

/// One matrix's product on a GPU, with the rows that it took.
struct Projected {
    /// Whether embeddings of that format gave the bits of the CPU.
    is_embedded: bool,
    weights: Matrix,
    normed: Vec<f32>,
    products: Vec<f32>,
}

/// Rows are longer than one round of the GPU's lanes, and end inside the second.
fn project(driver: Box<dyn Driver>, format: Format, tokens: usize) -> Projected {
    let shape = Shape { hidden: 1280, ..Sample::shape() };
    let rows = shape.mixers[1].qkv_width();
    let random = |format, rows, seed| Matrix::random(format, rows, shape.hidden, seed, 0.5).unwrap();
    let norm = random(Format::F32, 1, 1);
    let weights = random(format, rows, 2);
    let mut gpu = Gpu::new(driver, &shape, capacity(&[tokens]), &Choice::fastest(1)).unwrap();
    [&norm, &weights].into_iter().for_each(|weights| gpu.keep(weights).unwrap());
    gpu.open_page(PageKind::Full, 0, None).unwrap();
    let segments = vec![Segment { tokens, pages: vec![0], ..Segment::default() }];
    let table = random(format, tokens, 3);
    let embeddings = Embeddings { format, bytes: table.bytes(), scale: 1.7 };
    gpu.begin(Batch { segments, is_prefill: false }, embeddings).unwrap();
    let mut decoded = vec![0.0; embeddings.values()];
    embeddings.decode(0, &mut decoded);
    let is_embedded = gpu.read(Buffer::Residual, shape.hidden).unwrap() == decoded;
    gpu.normalize(&norm).unwrap();
    gpu.project(&[weights.clone().into()], Buffer::Normed, Buffer::Qkv).unwrap();
    let products = gpu.read(Buffer::Qkv, rows).unwrap().to_vec();
    Projected { is_embedded, weights, products, normed: gpu.read(Buffer::Normed, shape.hidden).unwrap().to_vec() }
}

fn the_cpu_can_give_the_same_bits(connect: Connect, tokens: usize) {
    for &format in Format::ALL.iter().filter(|format| format.is_quantized()) {
        let Projected { is_embedded, weights, normed, products } = project(connect(), format, tokens);
        assert!(is_embedded, "{format}");
        for isa in Isa::available() {
            let mut inputs = Inputs::default();
            inputs.gather(isa, Activations::Q8, &normed, weights.columns, &Vec::from_iter(0..tokens as u32));
            let mut actual = vec![0.0; products.len()];
            as_on_gpu::project(isa, weights.weights(0..weights.rows), &inputs, &mut actual);
            assert!(actual == products, "{format}, {tokens} tokens, {}", isa.name());
        }
    }
}

/// The row is longer than a block reads at once, and each of its logits comes several times.
fn draws_are_those_of_the_host(connect: Connect, rounds: u64) {
    let shape = Shape { vocabulary: 7 * 4801, ..Sample::shape() };
    let random = |rows, seed| Matrix::random(Format::F32, rows, shape.hidden, seed, 0.5).unwrap();
    let repeated = Memory::copy_of(&random(4801, 2).bytes().repeat(7)).unwrap();
    let head = Matrix { memory: repeated, offset: 0, rows: shape.vocabulary, ..random(4801, 2) };
    let norm = random(1, 1);
    let mut gpu = Gpu::new(connect(), &shape, capacity(&[1]), &Choice::fastest(1)).unwrap();
    [&norm, &head].into_iter().for_each(|weights| gpu.keep(weights).unwrap());
    gpu.open_page(PageKind::Full, 0, None).unwrap();
    let segments = vec![Segment { tokens: 1, pages: vec![0], ..Segment::default() }];
    gpu.begin(Batch { segments, is_prefill: false }, Embeddings::floats(random(1, 3).floats())).unwrap();
    gpu.normalize(&norm).unwrap();
    let logits = gpu.logits(&head, 0..1, &[]).unwrap().values.to_vec();
    let mut ranked = Vec::from_iter(0..logits.len());
    ranked.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));

    let limits = [(0, 1.0, 0.0), (0, 0.2, 0.0), (0, 1.0, 0.8), (3, 1.0, 0.0), (128, 0.9, 0.1)];
    for (seed, (top_k, top_p, min_p)) in (1..).zip((0..rounds).flat_map(|_| limits)) {
        let random = u64::wrapping_mul(seed, 0x9e37_79b9_7f4a_7c15);
        let draw = Draw { temperature: 4.0, top_k, top_p, min_p, random };
        let mut kept = ranked[..if top_k == 0 { logits.len() } else { top_k as usize }].to_vec();
        kept.sort_unstable();
        let scores = Vec::from_iter(kept.iter().map(|&id| logits[id]));
        let drawn = gpu.logits(&head, 0..1, &[Some(draw)]).unwrap().drawn;
        for isa in Isa::available() {
            let expected = kept[draw.among(isa, &scores, logits[ranked[0]], &mut Default::default())];
            assert_eq!(drawn, [Some(expected as u32)], "{draw:?}, {}", isa.name());
        }
    }
}

/// Every format with the default kernels, and every other kernel once.
fn every_kernel() -> impl Iterator<Item = Case> {
    let floats = Choice { activations: Activations::F32, kv_type: KvType::F32, ..Choice::fastest(2) };
    let eight_bits =
        [Choice::fastest(2), Choice::reference(2)].map(|choice| Choice { kv_type: KvType::Q8_0, ..choice });
    let others =
        [Choice::reference(2), floats].into_iter().chain(eight_bits).map(|choice| Case::plain(Format::Q4_K, choice));
    let unusual = |(seed, choice)| Case { shape: None, format: Format::MXFP4, choice, batches: vec![150, 1, 3], seed };
    let unusual = (0..).zip([Choice::fastest(2), Choice::reference(2)]).map(unusual);
    Format::ALL.iter().map(|&format| Case::plain(format, Choice::fastest(2))).chain(others).chain(unusual)
}

/// Compiling takes most of the time, and all kernels read a format through the same code. [`project`] has the other formats.
fn few_formats(case: &Case) -> bool {
    [Format::Q4_K, Format::MXFP4, Format::IQ2_XS, Format::F16].contains(&case.format)
}

/// Metal's defaults. Its matrix kernel depends on a format only through the distance between a piece's runs.
fn with_floats() -> impl Iterator<Item = Case> {
    let choice = Choice { activations: Activations::F32, ..Choice::fastest(2) };
    let unusual = Case { shape: None, batches: vec![35, 1, 3], ..Case::plain(Format::MXFP4, choice.clone()) };
    [Case::plain(Format::Q6_K, choice), unusual].into_iter()
}

/// Contexts that cross the start of long runs, and the edge of a window, beside short ones.
fn long_runs_agree_with_plain_ones(connect: Connect) {
    for (head_size, heads, window, prompt) in [(64, 32, None, 8191), (128, 6, None, 8446), (256, 4, Some(8300), 8700)] {
        let rope = Rope::new(RopeStyle::Halves, 1e4, head_size);
        let mut shape = Sample::shape();
        shape.mixers[1] =
            MixerShape::Attention(AttentionShape { window, ..AttentionShape::new(heads, 2, head_size, rope, 0.1) });
        let [long, plain] = ["tensor", "split"].map(|name| {
            let choice = Choice { attention: Some(name), ..Choice::fastest(2) };
            let case = Case {
                shape: Some(shape.clone()),
                batches: vec![prompt, 1, 1, 3, 1],
                ..Case::plain(Format::Q4_K, choice)
            };
            Vec::from_iter(case.run(connect()).into_iter().filter(|(operation, _)| *operation == "attention"))
        });
        assert_eq!(long.len(), 5);
        let rows = |outputs: Outputs| outputs.into_iter().skip(1).flat_map(|(_, values)| values).collect::<Vec<_>>();
        let width = heads * head_size;
        for (row, (long, plain)) in rows(long).chunks(width).zip(rows(plain).chunks(width)).enumerate() {
            let error: f32 = long.iter().zip(plain).map(|(a, b)| (a - b).powi(2)).sum();
            let size: f32 = plain.iter().map(|value| value * value).sum();
            assert!((error / size).sqrt() < 3e-3, "heads of {head_size}, row {row}: {error} of {size}");
        }
    }
}

fn on_each(devices: &[Device], test: impl Fn(Connect)) {
    for &device in devices {
        if is_present(device) {
            test(&|| connect(device).unwrap());
        } else {
            // Written past the test runner, which hides the output of a test that passes.
            writeln!(stderr().lock(), "skipped on {device}: there is no such GPU").unwrap();
        }
    }
}

const GPUS: &[Device] = &[Device::Cuda, Device::Metal];

#[test]
fn on_a_gpu_every_kernel_agrees_with_the_cpu() {
    on_each(GPUS, |connect| every_kernel().chain(with_floats()).for_each(|case| drop(case.assert_close(connect))));
}

#[test]
fn on_a_gpu_random_shapes_agree_with_the_cpu() {
    on_each(GPUS, |connect| fast_paths_are_close_to_the_cpu_and_fusing_changes_no_bit(connect, 24, 300));
}

#[test]
fn on_a_gpu_draws_and_products_have_the_bits_of_the_cpu() {
    on_each(GPUS, |connect| {
        draws_are_those_of_the_host(connect, 100);
        [1, 7, 21].into_iter().for_each(|tokens| the_cpu_can_give_the_same_bits(connect, tokens));
    });
}

#[test]
fn on_a_gpu_long_contexts_agree_with_the_plain_kernel() {
    on_each(&[Device::Cuda], long_runs_agree_with_plain_ones);
}

#[test]
#[ignore = "needs clang++ on x86-64; .ci/gpu runs it"]
fn the_metal_side_compiles_and_agrees_with_the_cpu_when_emulated() {
    let connect = || Emulator::boxed(None);
    let floats =
        [Format::F32, Format::BF16].map(|format| Case { batches: vec![1], ..Case::plain(format, Choice::fastest(2)) });
    every_kernel()
        .filter(few_formats)
        .chain(floats)
        .chain(with_floats())
        .for_each(|case| drop(case.assert_close(&connect)));
    fast_paths_are_close_to_the_cpu_and_fusing_changes_no_bit(&connect, 3, 140);
    the_cpu_can_give_the_same_bits(&connect, 5);
    draws_are_those_of_the_host(&connect, 2);
}

#[test]
#[ignore = "needs clang++ on x86-64; .ci/gpu runs it"]
fn a_pointer_without_its_address_space_does_not_compile_for_metal() {
    let preamble = preamble(Device::Metal, &Sample::shape(), KvType::F16);
    let source = Kernel::new(Program::Combine, 128).with(&[("BRANCHES", 2), ("ADDS", 1)]).text(&preamble);
    let load = |source: String| Emulator::boxed(None).load(&[source]);
    let refusal = load(source.replace("DEVICE float* out =", "float* out =")).unwrap_err();
    assert!(refusal.0.contains("cannot initialize a variable of type 'float *'"), "{refusal}");
    load(source).unwrap();
}

#[test]
#[ignore = "needs clang++ on x86-64; .ci/gpu runs it"]
fn more_threadgroup_memory_than_metal_allows_is_refused() {
    let preamble = preamble(Device::Metal, &Sample::shape(), KvType::F16);
    let load = |quads: usize| {
        let source = Kernel::new(Program::Copy, 32).text(&preamble);
        let array = format!("KERNEL {{ SHARED_ARRAY(uint4, held, {quads}); held[THREAD_ID] = quad_of(0, 0, 0, 0);");
        let (before, after) = source.rsplit_once("KERNEL {").unwrap();
        Emulator::boxed(None).load(&[[before, &array, after].concat()])
    };
    load(2048).unwrap();
    assert!(load(2049).unwrap_err().0.contains("32784 bytes"));
}

#[test]
#[ignore = "needs NVRTC; .ci/gpu runs it"]
fn the_cuda_side_compiles() {
    for case in every_kernel().filter(few_formats) {
        case.run(Emulator::boxed(Some(90)));
    }
    for &format in Format::ALL {
        project(Emulator::boxed(Some(90)), format, 1);
    }
    Case { batches: vec![3], ..Case::plain(Format::Q4_K, Choice::fastest(2)) }.run(Emulator::boxed(Some(90)));
    let rope = Rope::new(RopeStyle::Halves, 1e4, 64);
    let mut shape = Sample::shape();
    shape.mixers[1] = MixerShape::Attention(AttentionShape::new(4, 2, 64, rope, 0.1));
    for architecture in [80, 90] {
        let case = Case {
            shape: Some(shape.clone()),
            batches: vec![8200, 1],
            ..Case::plain(Format::Q4_K, Choice::fastest(2))
        };
        case.run(Emulator::boxed(Some(architecture)));
    }
    for architecture in [75, 80, 86, 89, 120] {
        Case::plain(Format::Q6_K, Choice::fastest(2)).run(Emulator::boxed(Some(architecture)));
    }
}

#[test]
fn an_nvrtc_that_suits_neither_driver_nor_gpu_is_named_with_the_package_that_does() {
    let older = Target { driver: 12, architecture: 120 };
    assert_eq!(older.misfit([13, 0], &[90, 120]).unwrap(), "NVRTC 13.0 needs driver 580 or later");
    assert_eq!(older.misfit([12, 6], &[80, 90]).unwrap(), "NVRTC 12.6 cannot compile for sm_120");
    let newer = Target { driver: 13, ..older };
    assert!([older, newer].iter().all(|target| target.misfit([12, 8], &[90, 120]).is_none()));
    assert!(older.advice().contains("nvrtc-cu12>=12.8") && newer.advice().contains("nvrtc>=13"));
}
