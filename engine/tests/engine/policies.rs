//! Predictors and route policies, on a whole model.

use particle_engine::bench::Bench;
use particle_engine::policy::{Layout, PREDICTORS, Predictor, Question, ROUTE_POLICIES, Routing};
use particle_engine::trace::Trace;
use particle_engine::{Session, tokens};
use particle_kernels::Pick;
use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_xoshiro::Xoshiro256PlusPlus;

use crate::common::{PROMPT, pass_of, session};

/// Chance scores 0 and an oracle 1.
const USEFUL_SKILL: f64 = 0.3;

struct Useless(Layout, Xoshiro256PlusPlus);

impl Predictor for Useless {
    fn predict(&mut self, _: &Question) -> Vec<Pick> {
        let mut experts = Vec::from_iter(0..self.0.experts as u32);
        experts.shuffle(&mut self.1);
        experts[..self.0.top_k].iter().map(|&expert| Pick { expert, weight: 1.0 }).collect()
    }
}

fn picks(experts: &[u32], weight: impl Fn(usize) -> f32) -> Vec<Pick> {
    experts.iter().enumerate().map(|(rank, &expert)| Pick { expert, weight: weight(rank) }).collect()
}

/// How far the first `top_k` guesses for the next layer are from chance towards being right, over decode steps.
fn skill(trace: &Trace, new: impl Fn(Layout) -> Box<dyn Predictor>) -> f64 {
    let layout = Layout { layers: trace.expert_bytes.len(), experts: trace.experts, top_k: trace.top_k };
    let mut predictor = new(layout);
    let mut right = 0;
    for batch in &trace.batches {
        for (layer, (experts, scores)) in batch.picks.iter().zip(&batch.scores).enumerate() {
            if layer > 0 {
                let early = batch.early.iter().find(|early| early.layer == layer).unwrap();
                let early = picks(&early.picks, |rank| early.weights[rank]);
                let early = if predictor.needs_early_router() { &early[..] } else { &[] };
                let guesses = predictor.predict(&Question { layer, ahead: 1, tokens: &batch.ids, early });
                let guesses = Vec::from_iter(guesses.iter().take(layout.top_k).map(|guess| guess.expert));
                right += experts.iter().filter(|expert| guesses.contains(expert)).count();
            }
            let picks = picks(experts, |rank| scores[experts[rank] as usize]);
            predictor.observe(layer, &[Routing { token: batch.ids[0], picks: &picks, scores }]);
        }
    }
    let recall = right as f64 / (trace.batches.len() * (layout.layers - 1) * layout.top_k) as f64;
    let chance = layout.top_k as f64 / layout.experts as f64;
    (recall - chance) / (1.0 - chance)
}

#[test]
fn every_predictor_guesses_clearly_better_than_chance_and_a_useless_one_does_not() {
    let mut session = session("");
    session.record_trace();
    tokens::default_stream(session.model(), 200).into_iter().for_each(|token| _ = session.feed(&[token]).unwrap());
    let trace = session.take_trace().unwrap();
    for variant in PREDICTORS.all() {
        let skill = skill(&trace, variant.run);
        assert!(skill > USEFUL_SKILL, "{}: {skill}", variant.name);
    }
    let skill = skill(&trace, |layout| Box::new(Useless(layout, Xoshiro256PlusPlus::seed_from_u64(1))));
    assert!(skill < USEFUL_SKILL, "{skill}");
}

fn decode_misses(text: &str) -> u64 {
    let mut session = session(&format!("expert-cache-slots=8 deferred-decode=false {text}"));
    let bench = Bench::new(PROMPT, 60);
    let tokens = tokens::default_stream(session.model(), bench.span());
    bench.run(&mut session, &tokens, |_| Ok(())).unwrap().decode.misses
}

#[test]
fn every_predictor_and_every_approximate_route_policy_saves_misses() {
    let plain = decode_misses("prefetch=0");
    let predictors = PREDICTORS.all().iter().map(|variant| format!("predictor={}", variant.name));
    let approximate = ROUTE_POLICIES.all().iter().filter(|variant| !variant.exact);
    let routes = approximate.map(|variant| format!("route-policy={} prefetch=0 drop-below=0.16", variant.name));
    for text in predictors.chain(routes) {
        let misses = decode_misses(&text);
        assert!(misses < plain, "{text}: {misses}, and {plain} without");
    }
}

#[test]
fn a_route_policy_gives_the_same_logits_whenever_reads_finish() {
    let timings = ["ssd-read-workers=1", "ssd-read-workers=16 prefetch=3", "emulated-origin-mbps=100", "prefetch=0"];
    for sequences in [1, 3] {
        let run = |mut session: Session| pass_of(&mut session, Bench { sequences, ..Bench::new(PROMPT, 12) }).unwrap();
        let exact = run(session(""));
        for variant in ROUTE_POLICIES.all() {
            let policy = format!("route-policy={} expert-cache-slots=8 drop-below=0.16", variant.name);
            let expected = run(session(&format!("{policy} deferred-decode=false")));
            assert_eq!(expected == exact, variant.exact, "{policy}");
            for timing in timings {
                assert!(
                    run(session(&format!("{policy} {timing}"))) == expected,
                    "{policy} {timing}, {sequences} sequences"
                );
            }
        }
    }
}

#[test]
fn a_route_policy_that_is_turned_down_or_has_nothing_to_miss_changes_no_bit() {
    let run = |text: &str| pass_of(&mut session(text), Bench::new(PROMPT, 12)).unwrap();
    let exact = run("");
    for variant in ROUTE_POLICIES.all() {
        for text in ["expert-cache-slots=8 cache-bias=0 drop-below=0", "drop-below=0.16"] {
            assert!(run(&format!("route-policy={} {text}", variant.name)) == exact, "{} {text}", variant.name);
        }
    }
}
