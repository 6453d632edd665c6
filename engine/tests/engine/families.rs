//! What every family promises: the same bits however its tokens are fed, and exact ways back.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use particle_engine::bench::Bench;
use particle_engine::synth::Preset;
use particle_engine::{Error, Model, Runner, Segment, Session, tokens};
use particle_kernels::PAGE;

use crate::common::{bits, families, generate, pass_of, settings};
use crate::crowd::Crowd;

fn open(model: &Arc<Model>, text: &str) -> Session {
    Session::new(model.clone(), &settings(text)).unwrap()
}

fn family(name: &str) -> &'static Arc<Model> {
    families().iter().find(|model| model.config.architecture == name).unwrap()
}

/// tests/fixtures/make_families.py wrote what is expected.
#[test]
fn the_reference_has_the_logits_of_llama_cpp() {
    let token = |at: u32| if at == 150 || at == 297 { 2 } else { (at * at * 7 + at * 37 + 5) % 512 };
    for model in families() {
        let name = &model.config.architecture;
        let bytes =
            std::fs::read(format!("{}/../tests/fixtures/families/{name}.f32", env!("CARGO_MANIFEST_DIR"))).unwrap();
        let expected = Vec::from_iter(bytes.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)));
        let actual = open(model, "reference=true").feed(&Vec::from_iter((0..300).map(token))).unwrap().to_vec();
        let error = expected.iter().zip(&actual).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
        // llama.cpp takes GELU from a table of halves.
        assert!(
            expected.len() == actual.len() && error < if name == "gemma4" { 5e-3 } else { 1e-3 },
            "{name}: {error}"
        );
    }
}

#[test]
fn threads_chunks_instruction_sets_and_cache_sizes_change_no_bit() {
    for model in families() {
        let pass = |text, bench| pass_of(&mut open(model, text), bench).unwrap();
        let expected = pass("threads=1", Bench::new(140, 4));
        for text in
            ["threads=3 prefill-chunk=37", "expert-cache-slots=3 prefill-chunk=64", "grouping=by-expert isa=scalar"]
        {
            assert!(pass(text, Bench::new(140, 4)) == expected, "{} with {text}", model.config.architecture);
        }
        assert!(
            pass("expert-cache-slots=5", Bench::new(100, 44)).ends_with(&expected),
            "{}",
            model.config.architecture
        );
    }
}

#[test]
fn a_sequence_among_others_has_the_bits_of_running_alone() {
    for (seed, model) in (0..).zip(families()) {
        let runner = |text| Runner::new(model.clone(), &settings(text)).unwrap();
        let crowd = Crowd { seed, steps: 10, size: 4, stem: 100, longest_prompt: 40 };
        crowd.assert_bits_of_running_alone(&mut runner("expert-cache-slots=4 prefill-chunk=48"), &mut runner(""));
    }
}

#[test]
fn a_session_rewinds_to_any_place_and_soon_after_a_prompts_end_or_a_guess() {
    for model in families() {
        let tokens = tokens::default_stream(model, 300);
        let mut session = open(model, "");
        let mut rows = Vec::new();
        session.feed_all(&tokens, |_, logits| rows.push(bits(logits))).unwrap();
        let assert_goes_on = |session: &mut Session, len: usize, at_least: usize| {
            session.rewind(len);
            assert!(
                session.tokens() == &tokens[..len] && session.computed() >= at_least,
                "{}",
                model.config.architecture
            );
            assert!(
                bits(session.feed(&tokens[len..=len]).unwrap()) == rows[len],
                "{} at {len}",
                model.config.architecture
            );
        };
        assert_goes_on(&mut session, 70, 0);
        session.prepare(&tokens[71..120]).unwrap();
        tokens[120..280].iter().for_each(|&token| session.prepare(&[token]).unwrap());
        session.feed_all(&tokens[280..285], |_, _| ()).unwrap();
        assert_goes_on(&mut session, 283, 281);
        assert_goes_on(&mut session, 117, 112);
    }
}

#[test]
fn a_step_that_is_cancelled_in_a_later_batch_changes_nothing() {
    for model in ["qwen4exp", "gemma4"].map(family) {
        let tokens = tokens::default_stream(model, 330);
        let expected = bits(open(model, "").feed(&tokens[..101]).unwrap());
        let mut runner = Runner::new(model.clone(), &settings("prefill-chunk=50")).unwrap();
        let mut sequence = runner.sequence();
        runner.step(&mut [Segment::new(&mut sequence, &tokens[..100])], |_| ()).unwrap();
        let cancel = runner.cancel_flag();
        let flag = cancel.clone();
        runner
            .set_progress(move |positions, layer| flag.store(positions.start >= 300 && layer == 1, Ordering::Relaxed));
        let outcome = runner.step(&mut [Segment::new(&mut sequence, &tokens[100..])], |_| ());
        assert!(matches!(outcome, Err(Error::Cancelled)) && sequence.tokens() == &tokens[..100]);
        cancel.store(false, Ordering::Relaxed);
        let mut actual = Vec::new();
        runner
            .step(&mut [Segment::new(&mut sequence, &tokens[100..101])], |output| actual = bits(output.logits))
            .unwrap();
        assert!(actual == expected);
    }
}

#[test]
fn a_window_layer_keeps_only_its_window() {
    let model = family("gpt-oss");
    let mut session = open(model, "");
    let before = session.spare_positions();
    session.prepare(&tokens::default_stream(model, 20 * PAGE)).unwrap();
    // Half of its layers have a window, so a page of those is as large as a full one.
    assert!((21..=23).contains(&((before - session.spare_positions()) / PAGE)));
}

#[test]
fn a_saved_sequence_goes_on_with_the_same_bits_or_is_refused() {
    for model in ["qwen4exp", "gemma4", "deepseek2"].map(family) {
        let tokens = tokens::default_stream(model, 200);
        let mut first = open(model, "");
        let expected = bits(first.feed(&tokens).unwrap());
        let mut saved = Vec::new();
        first.save(&mut saved).unwrap();

        let mut second = open(model, "threads=3 expert-cache-slots=4");
        second.load(&mut &saved[..]).unwrap();
        second.rewind(199);
        assert!(second.computed() >= 192 && bits(second.feed(&tokens[199..]).unwrap()) == expected);

        let refusal = |text, bytes: &[u8]| open(model, text).load(&mut &*bytes).unwrap_err().to_string();
        assert!(refusal("kv-type=f32", &saved).contains("other kernels"));
        assert!(refusal("", &saved[..saved.len() - 1]).contains("cut short"));
        for at in [32, 47, 60, saved.len() / 2, saved.len() - 9] {
            saved[at] ^= 1;
            assert!(second.load(&mut &saved[..]).is_err(), "byte {at}");
            saved[at] ^= 1;
        }
        assert_eq!(second.tokens(), tokens);
    }
}

#[test]
fn a_model_with_no_layer_that_sees_all_positions_runs() {
    let delta_only = Preset { name: "delta-only", layers: 1, ..Preset::named("tiny-qwen35moe").unwrap() };
    let model = Model::open(generate(delta_only)).unwrap();
    let pass = |bench| pass_of(&mut open(&model, ""), bench).unwrap();
    assert!(pass(Bench::new(1, 70)).ends_with(&pass(Bench::new(70, 1))));
}
