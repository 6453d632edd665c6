//! Whole models on every GPU that is present, or else on the emulator.

use std::io::{Write, stderr};
use std::path::PathBuf;
use std::sync::atomic::Ordering;
use std::sync::{Arc, LazyLock, Mutex};

use particle_engine::bench::{Bench, argmax};
use particle_engine::synth::Preset;
use particle_engine::{Draw, Error, Model, Output, Phase, Sampler, Sampling, Segment, Session, tokens};
use particle_kernels::gpu::emulator;
use particle_kernels::{Device, LAYERS_AHEAD, PAGE, registry};

use crate::common::{PROMPT, STEPS, bits, families, generate, pass_of, settings, tiny, tiny_path};
use crate::crowd::Crowd;
use crate::outliers::{distances, with_outliers};

struct Gpu {
    device: Device,
    /// If so, it gets a smaller model, fewer tokens and fewer settings.
    is_emulated: bool,
}

fn gpus() -> impl Iterator<Item = &'static Gpu> {
    static TURN: Mutex<()> = Mutex::new(());
    static GPUS: LazyLock<Vec<Gpu>> = LazyLock::new(|| {
        let real = registry::devices().into_iter().filter(|&device| device != Device::Cpu);
        let mut gpus = Vec::from_iter(real.map(|device| Gpu { device, is_emulated: false }));
        if gpus.is_empty() && emulator::stand_in_for_metal() {
            gpus.push(Gpu { device: Device::Metal, is_emulated: true });
        }
        if gpus.is_empty() {
            // Written past the test runner, which hides the output of a test that passes.
            writeln!(stderr().lock(), "GPU tests skipped: there is no GPU, and the emulator needs clang++ on x86-64")
                .unwrap();
        }
        gpus
    });
    // CUDA runs ahead only for a process's one runner, so tests take turns on a real GPU.
    let turn = GPUS.iter().any(|gpu| !gpu.is_emulated).then(|| TURN.lock());
    GPUS.iter().inspect(move |_| _ = &turn)
}

impl Gpu {
    fn sized<T>(&self, real: T, emulated: T) -> T {
        if self.is_emulated { emulated } else { real }
    }

    fn model(&self) -> Arc<Model> {
        static SMALLEST: LazyLock<PathBuf> = LazyLock::new(|| {
            generate(Preset { name: "smallest", layers: 2, experts: 8, ..Preset::named("tiny").unwrap() })
        });
        Model::open(if self.is_emulated { &SMALLEST } else { tiny_path() }).unwrap()
    }

    /// `text` may name another back end.
    fn session(&self, text: &str) -> Session {
        Session::new(self.model(), &settings(&format!("backend={} {text}", self.device))).unwrap()
    }

    /// For `open`, which names the CUDA back end.
    fn cuda(&self, open: impl FnOnce() -> Session) -> Session {
        if self.is_emulated { emulator::standing_in_for_cuda(open) } else { open() }
    }

    fn pass(&self, session: &mut Session) -> Vec<u32> {
        pass_of(session, self.sized(Bench::new(PROMPT, STEPS), Bench::new(3, 2))).unwrap()
    }
}

fn largest_error(expected: &[u32], actual: &[u32]) -> f32 {
    assert_eq!(expected.len(), actual.len());
    expected.iter().zip(actual).map(|(&a, &b)| (f32::from_bits(a) - f32::from_bits(b)).abs()).fold(0.0, f32::max)
}

#[test]
fn a_named_back_end_runs_if_it_is_present_and_is_refused_if_not() {
    let _turn = gpus();
    match Session::new(tiny(), &settings("backend=cuda")) {
        Ok(session) => assert_eq!(session.plan().device, Device::Cuda),
        Err(refusal) => {
            assert!(!registry::devices().contains(&Device::Cuda), "{refusal}");
            assert!(refusal.to_string().contains("the cuda back end is not available"), "{refusal}");
        }
    }
}

#[test]
fn fp32_logits_are_those_of_the_cpu_reference() {
    for gpu in gpus() {
        let expected = gpu.pass(&mut gpu.session("reference=true"));
        for kernels in ["activations=f32 kv-type=f32", "reference=true"] {
            let actual = gpu.pass(&mut gpu.session(&format!("{kernels} backend={}", gpu.device)));
            let error = largest_error(&expected, &actual);
            assert!(error < 1e-3, "{} {kernels}: {error}", gpu.device);
        }
    }
}

#[test]
fn every_family_has_the_logits_of_the_cpu_and_the_same_bits_when_streamed() {
    for gpu in gpus() {
        // The emulator takes those that have all the operations between them.
        let is_wanted = |model: &&Arc<Model>| {
            gpu.sized(true, ["qwen4exp", "gpt-oss", "gemma4", "deepseek2"].contains(&&*model.config.architecture))
        };
        for model in families().iter().filter(is_wanted) {
            let pass = |text: &str| {
                let mut session =
                    Session::new(model.clone(), &settings(&format!("backend={} {text}", gpu.device))).unwrap();
                pass_of(&mut session, gpu.sized(Bench::new(290, 10), Bench::new(3, 1))).unwrap()
            };
            let error = largest_error(&pass("reference=true"), &pass("activations=f32 kv-type=f32"));
            assert!(error < 1e-3, "{} on {}: {error}", model.config.architecture, gpu.device);
            if !gpu.is_emulated {
                assert!(pass("") == pass("expert-cache-slots=4 prefill-chunk=70"), "{}", model.config.architecture);
            }
        }
    }
}

#[test]
fn outliers_cost_a_gpu_no_more_accuracy_than_the_cpu() {
    let folder = tempfile::tempdir().unwrap();
    for gpu in gpus() {
        let others = gpu.sized(families(), &[]);
        for (index, model) in [gpu.model()].iter().chain(others).enumerate() {
            let model = with_outliers(model, &folder.path().join(format!("{index}.gguf")));
            let [on_cpu, on_gpu] = distances(&model, gpu.device, gpu.sized(Bench::new(200, 60), Bench::new(3, 2)));
            println!("{} on {}: {on_gpu}, and on the CPU {on_cpu}", model.config.architecture, gpu.device);
            assert!(on_gpu <= 1.25 * on_cpu, "{} on {}", model.config.architecture, gpu.device);
        }
    }
}

#[test]
fn no_way_of_streaming_or_submitting_changes_a_bit() {
    for gpu in gpus() {
        let expected = gpu.pass(&mut gpu.session(""));
        let changes =
            ["", "prefetch=0", "prefetch=3", "deferred-decode=false", "grouped-experts=false", "memory=128MiB"];
        let all = ["auto", "6", "12"].into_iter().flat_map(|slots| changes.map(|change| (slots, change)));
        let few = vec![("auto", "grouped-experts=false"), ("6", ""), ("7", "deferred-decode=false")];
        for (slots, change) in gpu.sized(all.collect(), few) {
            let mut session = gpu.session(&format!("expert-cache-slots={slots} {change}"));
            let caches = if gpu.is_emulated && !change.is_empty() { &["cold"][..] } else { &["cold", "warm"] };
            for cache in caches {
                assert!(gpu.pass(&mut session) == expected, "{}, {slots} {cache} slots, {change}", gpu.device);
            }
        }
    }
}

#[test]
fn a_batch_without_tensor_cores_has_the_bits_of_single_steps() {
    for gpu in gpus() {
        let mut session = gpu.session("projection=vector ffn-vector=vector attention=split");
        let tokens = tokens::default_stream(&tiny(), gpu.sized(300, 5));
        let steps: Vec<_> = tokens.iter().map(|&token| bits(session.feed(&[token]).unwrap())).collect();
        session.rewind(0);
        session.feed_all(&tokens, |position, logits| assert!(bits(logits) == steps[position], "{position}")).unwrap();
    }
}

#[test]
fn the_prefill_chunk_changes_no_bit_of_a_prompt() {
    for gpu in gpus() {
        let tokens = tokens::default_stream(&tiny(), gpu.sized(203, 5));
        let logits = |chunk: usize| {
            let mut runner = gpu.session(&format!("prefill-chunk={chunk}"));
            let mut sequence = runner.sequence();
            let mut logits = Vec::new();
            let prompt = Segment { phase: Phase::Prefill, ..Segment::new(&mut sequence, &tokens) };
            runner.step(&mut [prompt], |output| logits = bits(output.logits)).unwrap();
            logits
        };
        let expected = logits(tokens.len());
        for chunk in gpu.sized(vec![34, 50, 64, 101, 200], vec![2]) {
            assert!(logits(chunk) == expected, "{}, chunks of {chunk}", gpu.device);
        }
    }
}

#[test]
fn a_sequence_among_others_has_the_bits_of_running_alone() {
    for gpu in gpus() {
        let ways = [("f16", "auto"), ("q8_0", "7"), ("f16", "7"), ("q8_0", "auto")];
        for (seed, (kv_type, slots)) in (0..gpu.sized(4, 2)).zip(ways) {
            let large = Crowd { seed, steps: 30, size: 17, stem: 2 * PAGE - 3, longest_prompt: 90 };
            let small = Crowd { seed, steps: 3, size: 4, stem: 3, longest_prompt: 3 };
            let mut shared = gpu.session(&format!("kv-type={kv_type} expert-cache-slots={slots}"));
            let mut alone = gpu.session(&format!("kv-type={kv_type}"));
            gpu.sized(large, small).assert_bits_of_running_alone(&mut shared, &mut alone);
        }
    }
}

#[test]
fn long_contexts_beside_short_ones_have_the_bits_of_running_alone() {
    let mut gpus = gpus();
    let Some(gpu) = gpus.find(|gpu| gpu.device == Device::Cuda) else {
        return writeln!(stderr().lock(), "long contexts skipped: there is no CUDA GPU").unwrap();
    };
    let [mut shared, mut alone] = [(); 2].map(|()| gpu.session(""));
    let crowd = Crowd { seed: 1, steps: 30, size: 6, stem: 8185, longest_prompt: 40 };
    crowd.assert_bits_of_running_alone(&mut shared, &mut alone);
    assert!(shared.kernels_used()["attention"].starts_with("tensor"));
}

#[test]
fn fp32_logits_are_those_of_the_cpu_under_a_route_policy() {
    for gpu in gpus() {
        let text = "activations=f32 kv-type=f32 expert-cache-slots=6 route-policy=drop-missed drop-below=0.3";
        let expected = gpu.pass(&mut gpu.session(&format!("{text} backend=cpu")));
        let error = largest_error(&expected, &gpu.pass(&mut gpu.session(text)));
        let exact = gpu.pass(&mut gpu.session(&format!("{text} backend=cpu route-policy=exact")));
        assert!(error < 1e-3 && largest_error(&expected, &exact) > 1e-2, "{}: {error}", gpu.device);
    }
}

#[test]
fn a_cancelled_pass_leaves_the_session_as_good_as_new() {
    for (gpu, slots) in gpus().flat_map(|gpu| [(gpu, "auto"), (gpu, "6")]) {
        let mut session = gpu.session(&format!("expert-cache-slots={slots}"));
        let expected = gpu.pass(&mut session);
        let cancel = session.cancel_flag();
        let last_but_one = session.model().config.shape.layers - 2;
        session.set_progress(move |_, layer| cancel.store(layer == last_but_one, Ordering::Relaxed));
        let tokens = tokens::default_stream(&tiny(), gpu.sized(PROMPT + STEPS, 2));
        assert!(matches!(session.feed(&tokens), Err(Error::Cancelled)));
        session.set_progress(|_, _| ());
        session.cancel_flag().store(false, Ordering::Relaxed);
        assert!(gpu.pass(&mut session) == expected, "{}, {slots} slots", gpu.device);
    }
}

#[test]
fn a_streamed_prompt_on_metal_borrows_slots_and_keeps_its_bits() {
    for gpu in gpus().filter(|gpu| gpu.device == Device::Metal) {
        let mut streamed = gpu.session("max-context=68 expert-cache-slots=8");
        assert!(streamed.plan().slots_lent_to(66, 1) > 0, "{:?}", streamed.plan());
        let pass = |session: &mut Session| pass_of(session, Bench::new(66, 2)).unwrap();
        assert!(pass(&mut streamed) == pass(&mut gpu.session("max-context=68")));
    }
}

#[test]
fn a_streamed_prompt_on_cuda_borrows_slots_and_keeps_its_bits() {
    for gpu in gpus().filter(|gpu| gpu.device == Device::Cuda || gpu.is_emulated) {
        let open = |text: &str| gpu.cuda(|| gpu.session(&format!("backend=cuda max-context=260 {text}")));
        let mut resident = open("");
        let mut streamed = open(&format!("gpu-memory={}", resident.plan().total() - resident.plan().slot_bytes));
        assert!(streamed.plan().slots_lent_to(258, 1) > 0, "{:?}", streamed.plan());
        let pass = |session: &mut Session| pass_of(session, Bench::new(258, 2)).unwrap();
        assert!(pass(&mut streamed) == pass(&mut resident));
    }
}

#[test]
fn a_long_prompt_on_cuda_stages_experts_in_other_layers_slots_and_gives_them_back() {
    for gpu in gpus().filter(|gpu| gpu.device == Device::Cuda || gpu.is_emulated) {
        let tokens = tokens::default_stream(&tiny(), 20);
        let open = |text: &str| gpu.cuda(|| Session::new(tiny(), &settings(&format!("backend=cuda {text}"))).unwrap());
        let run = |runner: &mut Session| {
            let mut sequence = runner.sequence();
            // Without logits it leaves out the last layer's experts. It needs all that the others have cached.
            runner.step(&mut [Segment { logits: 0, ..Segment::new(&mut sequence, &tokens) }], |_| ())?;
            let staged = runner.take_metrics().prefetch_used;
            let mut logits = Vec::new();
            runner.step(&mut [Segment::new(&mut sequence, &[7])], |output| logits = bits(output.logits))?;
            Ok::<_, Error>((staged, logits))
        };
        let (_, expected) = run(&mut open("")).unwrap();
        let mut streamed = open("expert-cache-slots=10");
        let (staged, logits) = run(&mut streamed).unwrap();
        assert!(staged >= 4 && logits == expected, "{staged}");

        let cancel = streamed.cancel_flag();
        streamed.set_progress(move |_, layer| cancel.store(layer == 2, Ordering::Relaxed));
        assert!(matches!(run(&mut streamed), Err(Error::Cancelled)));
        streamed.set_progress(|_, _| ());
        streamed.cancel_flag().store(false, Ordering::Relaxed);
        streamed.take_metrics();
        let (staged, logits) = run(&mut streamed).unwrap();
        assert!(staged >= 4 && logits == expected, "{staged} after a cancelled prompt");
    }
}

#[test]
fn a_gpu_that_waits_for_its_experts_is_released_when_the_step_is_cancelled() {
    for gpu in gpus().filter(|gpu| gpu.device == Device::Cuda || gpu.is_emulated) {
        let mut session =
            gpu.cuda(|| Session::new(tiny(), &settings("backend=cuda expert-cache-slots=6 run-ahead=true")).unwrap());
        let expected = bits(session.feed(&[5]).unwrap());
        assert_eq!(session.kernels_used()["run-ahead"], "true");
        session.rewind(0);
        session.take_metrics();
        let cancel = session.cancel_flag();
        let last = session.model().config.shape.layers - 1;
        session.set_progress(move |_, layer| cancel.store(layer == last, Ordering::Relaxed));
        assert!(matches!(session.feed(&[5]), Err(Error::Cancelled)));
        let metrics = session.take_metrics();
        let requests = metrics.hits + metrics.prefetch_used + metrics.misses;
        let top_k = session.model().config.shape.mixture.top_k as u64;
        assert_eq!(requests, top_k, "the last layer is listed before the first router is heard");
        session.set_progress(|_, _| ());
        session.cancel_flag().store(false, Ordering::Relaxed);
        assert!(bits(session.feed(&[5]).unwrap()) == expected);
    }
}

#[test]
fn running_ahead_changes_no_bit_in_a_deep_model_or_after_a_step_without_logits() {
    for gpu in gpus().filter(|gpu| gpu.device == Device::Cuda || gpu.is_emulated) {
        let deep = Preset { name: "deep", layers: 2 * LAYERS_AHEAD + 4, experts: 8, ..Preset::named("tiny").unwrap() };
        let model = Model::open(generate(deep)).unwrap();
        let [ahead, waiting] = [true, false].map(|runs_ahead| {
            let settings = settings(&format!("backend=cuda expert-cache-slots=6 cpu-share=0.5 run-ahead={runs_ahead}"));
            let mut session = gpu.cuda(|| Session::new(model.clone(), &settings).unwrap());
            let mut sequence = session.sequence();
            let mut logits = Vec::new();
            for token in 0..gpu.sized(30, 2) {
                let tokens = [token];
                let segment = Segment { logits: token as usize % 2, ..Segment::new(&mut sequence, &tokens) };
                session.step(&mut [segment], |output| logits.extend(bits(output.logits))).unwrap();
            }
            assert_eq!(session.kernels_used().get("run-ahead").is_some_and(|ran| ran == "true"), runs_ahead);
            logits
        });
        assert!(ahead == waiting && !ahead.is_empty());
    }
}

#[test]
fn greedy_steps_of_several_sequences_pick_what_all_logits_would() {
    for gpu in gpus() {
        let mut runner = gpu.session("");
        let mut winners = |greedy| {
            let mut sequences = [(); 3].map(|()| runner.sequence());
            let tokens = [[5], [6], [7]];
            let segment = |(sequence, tokens)| Segment { greedy, ..Segment::new(sequence, tokens) };
            let mut segments = Vec::from_iter(sequences.iter_mut().zip(tokens.iter().map(|it| &it[..])).map(segment));
            let mut winners = Vec::new();
            let note = |Output { logits, .. }: Output| winners.push((argmax(logits), logits[argmax(logits) as usize]));
            runner.step(&mut segments, note).unwrap();
            (winners, runner.take_metrics().pruned_steps)
        };
        let (expected, pruned) = winners(false);
        assert_eq!((pruned, winners(true)), (0, (expected, 1)), "{}", gpu.device);
    }
}

#[test]
fn a_gpu_draws_the_tokens_that_the_host_would() {
    let plain = Sampling { temperature: 1.0, top_k: 0, top_p: 1.0, ..Sampling::default() };
    let samplings = [
        plain,
        Sampling { temperature: 0.0, ..plain },
        Sampling { top_p: 0.3, ..plain },
        Sampling { temperature: 3.0, min_p: 0.6, ..plain },
        Sampling { top_k: 40, top_p: 0.9, ..plain },
        Sampling { temperature: 9.0, top_k: 128, ..plain },
        Sampling { temperature: 1e-40, top_k: 2, ..plain },
    ];
    for gpu in gpus() {
        let mut runner = gpu.session("");
        for seed in 0..gpu.sized(40, 3) {
            // This one is left to the host, which then gets all rows.
            let wide = (seed == 0).then_some(Sampling { top_k: 129, ..plain });
            let all = samplings.into_iter().chain(wide).map(|it| Sampling { seed: seed as u64, ..it });
            let mut samplers = Vec::from_iter(all.map(|sampling| Sampler::new(sampling).unwrap()));
            let draws = Vec::from_iter(samplers.iter().map(Sampler::next_draw));
            let token = [seed as u32];
            let mut step = |draws: &[Option<Draw>], each: &mut dyn FnMut(Output)| {
                let mut sequences = Vec::from_iter(draws.iter().map(|_| runner.sequence()));
                let segment = |(sequence, &draw)| Segment { draw, ..Segment::new(sequence, &token) };
                runner.step(&mut Vec::from_iter(sequences.iter_mut().zip(draws).map(segment)), each).unwrap();
                runner.take_metrics().pruned_steps
            };
            let mut expected = Vec::new();
            let mut rows = Vec::new();
            step(&vec![None; draws.len()], &mut |it| {
                expected.push(samplers[it.segment].sample(it.logits).ok());
                rows.push(it.logits.to_vec());
            });
            expected[samplings.len()..].fill(None);
            let mut drawn = Vec::new();
            let pruned = step(&draws, &mut |output| {
                drawn.push(output.drawn);
                // A row that stayed on the GPU has the drawn token's logit, and nothing of another row.
                let is_known = |token: usize| wide.is_some() || output.drawn == Some(token as u32);
                let known = |(token, &logit)| if is_known(token) { logit } else { f32::MIN };
                assert!(rows[output.segment].iter().enumerate().map(known).eq(output.logits.iter().copied()));
            });
            assert_eq!((drawn, pruned), (expected, u64::from(wide.is_none())), "{}", gpu.device);
        }
    }
}

#[test]
fn the_cpu_takes_missed_experts_and_changes_no_bit() {
    for gpu in gpus().filter(|gpu| gpu.device == Device::Cuda || gpu.is_emulated) {
        let run = |model: &Arc<Model>, text: &str| {
            let open = || Session::new(model.clone(), &settings(&format!("backend=cuda {text}"))).unwrap();
            let mut session = gpu.cuda(open);
            let tokens = tokens::default_stream(session.model(), gpu.sized(40, 4));
            let (pair, rest) = tokens.split_at(2);
            let batches = [pair].into_iter().chain(rest.chunks(1));
            let logits = Vec::from_iter(batches.flat_map(|tokens| bits(session.feed(tokens).unwrap())));
            (logits, session.take_metrics())
        };
        let model = gpu.model();
        let (resident, _) = run(&model, "");
        let streamed = |text: &str| {
            let (logits, metrics) = run(&model, &format!("expert-cache-slots=6 {text}"));
            assert!(logits == resident, "{text}");
            metrics
        };
        let uploaded = streamed("cpu-share=0 prefetch=0");
        let half = streamed("cpu-share=0.5 prefetch=0");
        assert!(uploaded.cpu_experts == 0 && half.expert_bytes() < uploaded.expert_bytes());
        assert!(half.cpu_experts * 2 >= half.misses && half.cpu_experts < half.misses, "{half:?}");
        assert!(streamed("emulated-bus-mbps=20 prefetch=0").cpu_experts > 0);
        streamed("threads=3 deferred-decode=false");
        assert!(streamed("cpu-share=0.5 prefetch=0 run-ahead=true").cpu_experts > 0);
        streamed("cpu-share=0.5 run-ahead=true");
        assert_eq!(run(&model, "expert-cache-slots=6 activations=f32").1.cpu_experts, 0);

        // These two have the other nonlinearities, biases, and a norm of the experts' own.
        let is_wanted =
            |model: &&Arc<Model>| gpu.sized(true, ["gpt-oss", "gemma4"].contains(&&*model.config.architecture));
        for model in families().iter().filter(is_wanted).filter(|model| model.config.shape.mixture.experts > 0) {
            let texts = ["cpu-share=0 run-ahead=false", "cpu-share=1 run-ahead=true"];
            let [uploaded, helped] = texts.map(|text| run(model, &format!("expert-cache-slots=4 {text}")));
            assert!(helped.0 == uploaded.0 && helped.1.cpu_experts > 0, "{}", model.config.architecture);
        }
    }
}

#[test]
fn auto_leaves_a_metal_that_is_slower_than_the_cpu_unless_a_kernel_needs_it() {
    for gpu in gpus().filter(|gpu| gpu.is_emulated) {
        assert_eq!(gpu.session("backend=auto").plan().device, Device::Cpu);
        assert_eq!(gpu.session("backend=auto routing=device").plan().device, Device::Metal);
    }
}
