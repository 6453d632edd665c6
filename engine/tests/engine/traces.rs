//! Routing traces, and their replay.

use particle_engine::bench::{Bench, SEQUENCE_OFFSET};
use particle_engine::experts::replay::Replay;
use particle_engine::policy::{CACHE_POLICIES, PREDICTORS, ROUTE_POLICIES};
use particle_engine::trace::Trace;
use particle_engine::{Session, tokens};

use crate::common::{PROMPT, STEPS, session, settings, stream, tiny};

fn reloaded(trace: &Trace) -> Trace {
    let file = tempfile::NamedTempFile::new().unwrap();
    trace.save(&file).unwrap();
    Trace::load(&file).unwrap()
}

fn recording(text: &str) -> Session {
    let mut session = session(text);
    session.record_trace();
    session
}

#[test]
fn replaying_a_saved_trace_gives_the_live_counts_and_belady_does_no_worse() {
    for (policy, slots) in CACHE_POLICIES.all().iter().flat_map(|policy| [(policy.name, 6), (policy.name, 9)]) {
        let text = format!("expert-cache-slots={slots} cache-policy={policy} prefetch=0");
        let mut session = recording(&text);
        let live = Bench::new(PROMPT, STEPS).run(&mut session, &stream(&tiny()), |_| Ok(())).unwrap();
        let trace = reloaded(&session.take_trace().unwrap());
        let replay = Replay::of(&trace, &settings(&text), slots).unwrap();
        for (live, replay) in [(&live.prefill, replay.prefill), (&live.decode, replay.decode)] {
            assert_eq!((live.hits, live.misses, live.expert_bytes()), (replay.hits, replay.misses, replay.bytes));
        }
        assert!(replay.decode.hits > 0 && replay.decode.misses > 0);
        assert!(Replay::optimal(&trace, slots).unwrap().decode.hits >= replay.decode.hits);
    }
}

#[test]
fn without_deferred_reads_a_replay_gives_the_live_counts_of_prefetch_and_route_policies_too() {
    let policies = CACHE_POLICIES.all().iter().map(|variant| format!("cache-policy={}", variant.name));
    let predictors = PREDICTORS.all().iter().map(|variant| format!("predictor={} prefetch=2", variant.name));
    let routes = ROUTE_POLICIES.all().iter().map(|variant| format!("route-policy={} drop-below=0.16", variant.name));
    for (variant, sequences) in policies.chain(predictors).chain(routes).flat_map(|it| [(it.clone(), 1), (it, 2)]) {
        let text = format!("{variant} expert-cache-slots=9 deferred-decode=false");
        let bench = Bench { sequences, ..Bench::new(PROMPT, 30) };
        let mut session = recording(&text);
        let live = bench.run(&mut session, &tokens::default_stream(&tiny(), bench.span()), |_| Ok(())).unwrap();
        let replay = Replay::of(&reloaded(&session.take_trace().unwrap()), &settings(&text), 9).unwrap();
        for (live, replay) in [(&live.prefill, replay.prefill), (&live.decode, replay.decode)] {
            let counts = [live.tokens, live.hits, live.misses, live.prefetch_used];
            assert_eq!(
                counts,
                [replay.tokens, replay.hits, replay.misses, replay.prefetch_used],
                "{text}, {sequences}"
            );
        }
        assert!(replay.prefill.prefetch_used + replay.decode.prefetch_used > 0, "{text}");
    }
}

#[test]
fn a_trace_keeps_its_token_ids_and_scores_in_a_file() {
    let bench = Bench { sequences: 2, ..Bench::new(PROMPT, 3) };
    let tokens = tokens::default_stream(&tiny(), bench.span());
    let mut session = recording("");
    bench.run(&mut session, &tokens, |_| Ok(())).unwrap();
    let trace = session.take_trace().unwrap();
    assert!(trace.trace_version == 2 && reloaded(&trace) == trace);

    let [prompt, step, ..] = &trace.batches[..] else { panic!("there are four batches") };
    assert_eq!(prompt.ids, [&tokens[..PROMPT], &tokens[SEQUENCE_OFFSET..][..PROMPT]].concat());
    // The first sequence has moved on by an odd number of places.
    assert_eq!(step.ids, [tokens[SEQUENCE_OFFSET + PROMPT], tokens[PROMPT]]);
    assert!(!prompt.is_decode() && step.is_decode());
    assert!(prompt.scores.iter().map(|scores| scores.len() / trace.experts).eq([2 * PROMPT, 2 * PROMPT, 2]));
    // The scores are those that the picks came from.
    for ((picks, scores), bias) in prompt.picks.iter().zip(&prompt.scores).zip(&trace.router.as_ref().unwrap().biases) {
        for (picks, scores) in picks.chunks(trace.top_k).zip(scores.chunks(trace.experts)) {
            let rank = |expert: u32| scores[expert as usize] + bias[expert as usize];
            let mut best = Vec::from_iter(0..trace.experts as u32);
            best.sort_by(|&a, &b| rank(b).total_cmp(&rank(a)));
            assert_eq!(picks, &best[..trace.top_k]);
        }
    }
}

#[test]
fn a_trace_of_version_1_replays_but_cannot_try_a_route_policy() {
    let lines = [
        r#"{"trace_version":1,"model":"m","experts":4,"top_k":1,"expert_bytes":[10],"common_bytes":0,"fixed_bytes":0}"#,
        r#"{"tokens":1,"picks":[[0]]}"#,
        r#"{"tokens":1,"picks":[[1]]}"#,
        r#"{"tokens":1,"picks":[[0]]}"#,
    ];
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, lines.join("\n")).unwrap();
    let trace = Trace::load(&file).unwrap();
    let counts = Replay::of(&trace, &settings(""), 2).unwrap().decode;
    assert_eq!([counts.tokens, counts.hits, counts.misses, counts.bytes], [3, 1, 2, 20]);
    let refusal = Replay::of(&trace, &settings("route-policy=cache-aware"), 2).unwrap_err().to_string();
    assert!(refusal.contains("version 1 lacks"), "{refusal}");
}
