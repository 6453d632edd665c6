//! Logits depend on the kernels and the arithmetic, and on nothing else.

use particle_engine::bench::Bench;
use particle_engine::policy::{CACHE_POLICIES, PREDICTORS};
use particle_kernels::Isa;
use particle_kernels::registry::GROUPINGS;

use crate::common::{PROMPT, bits, pass, pass_of, session, stream, tiny};

#[test]
fn threads_chunks_and_instruction_sets_change_no_bit() {
    for arithmetic in ["", "activations=f32 kv-type=f32", "attention=online", "kv-type=q8_0"] {
        let expected = pass(&mut session(&format!("{arithmetic} threads=1"))).unwrap();
        let others = [
            "threads=2",
            "threads=7",
            "prefill-chunk=1",
            "prefill-chunk=4",
            "prefill-chunk=20",
            "grouped-experts=false",
        ];
        let isas = Isa::available().into_iter().map(|isa| format!("isa={}", isa.name()));
        for change in others.map(String::from).into_iter().chain(isas) {
            assert!(
                pass(&mut session(&format!("{arithmetic} {change}"))).unwrap() == expected,
                "{arithmetic} {change}"
            );
        }
    }
}

#[test]
fn exact_variants_give_the_bits_of_the_reference_and_other_arithmetic_does_not() {
    let expected = pass(&mut session("reference=true")).unwrap();
    let fast = "reference=true projection=vector ffn-vector=vector routing=select grouped-experts=true";
    assert!(pass(&mut session(fast)).unwrap() == expected);
    assert!(pass(&mut session("reference=true activations=q8")).unwrap() != expected);
}

#[test]
fn no_way_of_streaming_changes_a_bit() {
    let expected = pass(&mut session("")).unwrap();
    let changes = [
        "",
        "cache-policy=lru",
        "cache-policy=lfu",
        "prefetch=0",
        "prefetch=3",
        "io=buffered",
        "io=mmap",
        "deferred-decode=false",
        "grouped-experts=false",
        "ssd-read-workers=1",
        "prefill-chunk=2",
    ];
    for (slots, change) in [6, 7, 12, 16].into_iter().flat_map(|slots| changes.map(|change| (slots, change))) {
        let mut session = session(&format!("expert-cache-slots={slots} {change}"));
        assert_eq!(session.plan().slots, Some(slots));
        for cache in ["cold", "warm"] {
            assert!(pass(&mut session).unwrap() == expected, "{slots} {cache} slots, {change}");
        }
    }
}

#[test]
fn a_rewound_session_and_all_logits_of_a_batch_equal_single_steps() {
    let mut session = session("expert-cache-slots=8");
    let tokens = stream(&tiny());
    let steps: Vec<_> = tokens.iter().map(|&token| bits(session.feed(&[token]).unwrap())).collect();
    session.rewind(5);
    session.prepare(&[1, 2, 3]).unwrap();
    session.rewind(5);
    let mut seen = 5;
    let check = |position: usize, logits: &[f32]| {
        assert!(position == seen && bits(logits) == steps[position], "position {position}");
        seen += 1;
    };
    session.feed_all(&tokens[5..], check).unwrap();
    assert_eq!(seen, tokens.len());
}

#[test]
fn a_prompt_reads_each_expert_at_most_once() {
    let mut session = session("expert-cache-slots=6 prefetch=0");
    let model = session.model().clone();
    session.feed(&particle_engine::tokens::default_stream(&model, 700)).unwrap();
    let read = session.take_metrics().expert_bytes();
    assert!((6 * model.expert_bytes()..=16 * model.expert_bytes()).contains(&read), "{read}");
}

#[test]
fn no_grouping_cache_policy_or_predictor_changes_a_bit() {
    // Several sequences, so that a decode step gives some experts several tokens.
    let bench = Bench { sequences: 3, ..Bench::new(PROMPT, 6) };
    let expected = pass_of(&mut session(""), bench).unwrap();
    let groupings = GROUPINGS.all().iter().map(|variant| format!("grouping={}", variant.name));
    let policies = CACHE_POLICIES.all().iter().map(|variant| format!("cache-policy={}", variant.name));
    let predictors = PREDICTORS.all().iter().map(|variant| format!("predictor={} prefetch=2", variant.name));
    for variant in groupings.chain(policies).chain(predictors) {
        for slots in ["auto", "6", "11"] {
            let mut session = session(&format!("{variant} expert-cache-slots={slots} threads=3"));
            assert!(pass_of(&mut session, bench).unwrap() == expected, "{variant}, {slots} slots");
            let alone = pass_of(&mut session, Bench { sequences: 1, ..bench }).unwrap();
            assert!(alone == expected, "{variant}, {slots} slots, alone");
        }
    }
}

#[test]
fn pruning_the_head_changes_no_greedy_token() {
    let run = |text: &str| {
        let mut session = session(text);
        let tokens = particle_engine::tokens::default_stream(session.model(), 100);
        let mut best = |token| {
            let logits = session.feed_greedy(token).unwrap();
            let id = particle_engine::Sampler::default().sample(logits).unwrap();
            (id, logits[id as usize].to_bits())
        };
        (Vec::from_iter(tokens.into_iter().map(&mut best)), session.take_metrics().pruned_steps)
    };
    let plain = run("prune-head=false");
    let pruned = run("");
    assert_eq!((plain.0, plain.1, pruned.1), (pruned.0, 0, 36));
    let no_room = session("").plan().total();
    assert_eq!(run(&format!("memory={no_room}")).1, 0);
}
