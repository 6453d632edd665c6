//! Many sequences on one runner, and their KV pages.

use particle_engine::{Plan, Result, Runner, Segment, Sequence};
use particle_kernels::PAGE;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::common::{bits, session, settings, tiny};
use crate::crowd::Crowd;

fn runner(text: &str) -> Runner {
    Runner::new(tiny(), &settings(text)).unwrap()
}

/// The logits after the last of `tokens`.
fn feed(runner: &mut Runner, sequence: &mut Sequence, tokens: &[u32]) -> Result<Vec<u32>> {
    let mut logits = Vec::new();
    runner.step(&mut [Segment::new(sequence, tokens)], |output| logits = bits(output.logits))?;
    Ok(logits)
}

/// A resident runner whose memory holds exactly so many pages.
fn runner_with_pages(pages: usize) -> Runner {
    let roomy = settings("").with_room_for(pages * PAGE);
    let budget = Plan::new(&tiny(), &roomy).unwrap().total();
    let runner = Runner::new(tiny(), &settings(&format!("memory={budget}")).with_room_for(pages * PAGE)).unwrap();
    assert_eq!((runner.plan().most_pages, runner.plan().slots), (pages, None));
    runner
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2, rng_seed: RngSeed::Fixed(1), max_shrink_iters: 0, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_sequence_among_others_has_the_bits_of_running_alone(seed: u64, stem in PAGE - 4..PAGE + 4, chunk in 5..40usize) {
        let ways = [
            ("f16", String::new()),
            ("f16", format!("expert-cache-slots=7 prefill-chunk={chunk}")),
            ("q8_0", format!("threads=3 grouping=by-expert prefill-chunk={chunk}")),
            ("q8_0", "expert-cache-slots=10 prefetch=2".into()),
        ];
        for (index, (kv_type, way)) in (0..).zip(ways) {
            let crowd = Crowd { seed: seed ^ index, steps: 10, size: 17, stem, longest_prompt: 40 };
            let mut alone = runner(&format!("kv-type={kv_type} threads=1"));
            crowd.assert_bits_of_running_alone(&mut runner(&format!("kv-type={kv_type} {way}")), &mut alone);
        }
    }
}

#[test]
fn pages_are_taken_as_a_sequence_grows_and_come_back_when_it_shrinks_or_ends() {
    let mut runner = runner_with_pages(3);
    let mut first = runner.sequence();
    let mut second = runner.sequence();
    feed(&mut runner, &mut first, &[1; PAGE + 1]).unwrap();
    feed(&mut runner, &mut second, &[2; PAGE]).unwrap();
    let refusal = feed(&mut runner, &mut second, &[3]).unwrap_err().to_string();
    assert!(refusal.starts_with("the sequences need 256 positions of KV cache, and the memory holds 192"), "{refusal}");
    assert_eq!(second.tokens(), [2; PAGE]);

    first.rewind(PAGE);
    feed(&mut runner, &mut second, &[2; PAGE]).unwrap();
    assert!(feed(&mut runner, &mut second, &[3]).is_err());
    drop(first);
    let logits = feed(&mut runner, &mut second, &[3]).unwrap();
    assert!(logits == bits(session("").feed(second.tokens()).unwrap()));
}

#[test]
fn forks_share_their_pages_and_copy_only_the_one_that_they_write_to() {
    let mut runner = runner_with_pages(5);
    let mut parent = runner.sequence();
    feed(&mut runner, &mut parent, &particle_engine::tokens::default_stream(&tiny(), 2 * PAGE + 9)).unwrap();
    let mut forks = Vec::from_iter((0..20).map(|_| parent.fork()));
    feed(&mut runner, &mut forks[0], &[1]).unwrap();
    feed(&mut runner, &mut forks[1], &[2]).unwrap();
    assert!(feed(&mut runner, &mut forks[2], &[3]).is_err());

    // The last to hold a page needs no copy of it.
    forks.truncate(2);
    for sequence in forks.iter_mut().chain([&mut parent]) {
        let logits = feed(&mut runner, sequence, &[4]).unwrap();
        assert!(logits == bits(session("").feed(sequence.tokens()).unwrap()));
    }
}

#[test]
fn a_sequence_may_outgrow_the_room_that_was_kept_for_it() {
    let tokens = particle_engine::tokens::default_stream(&tiny(), 3 * PAGE);
    let expected = bits(session("").feed(&tokens).unwrap());
    for text in ["", "expert-cache-slots=8"] {
        let mut runner = Runner::new(tiny(), &settings(text).with_room_for(1)).unwrap();
        assert_eq!(runner.plan().kv_cache, runner.plan().page_bytes);
        let mut sequence = runner.sequence();
        assert!(feed(&mut runner, &mut sequence, &tokens).unwrap() == expected, "{text}");
    }
}

#[test]
fn one_bad_segment_stops_the_whole_step() {
    let mut other = runner("");
    let mut runner = runner("max-context=8");
    let mut foreign = other.sequence();
    feed(&mut other, &mut foreign, &[1]).unwrap();
    let mut good = runner.sequence();
    let cases: [(_, &[u32], _); 4] = [
        (foreign, &[1], "belongs to another runner"),
        (runner.sequence(), &[512], "outside the model's vocabulary"),
        (runner.sequence(), &[], "no tokens"),
        (runner.sequence(), &[1; 9], "do not fit the context of 8"),
    ];
    for (mut bad, tokens, cause) in cases {
        let mut segments = [Segment::new(&mut good, &[1, 2]), Segment::new(&mut bad, tokens)];
        let message = runner.step(&mut segments, |_| panic!("there are no logits")).unwrap_err().to_string();
        assert!(message.contains(cause) && good.tokens().is_empty(), "{message}");
    }
}
