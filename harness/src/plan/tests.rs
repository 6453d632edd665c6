use std::path::Path;

use super::*;

fn plan(text: &str) -> particle_engine::Result<Plan> {
    Draft::parse(Path::new("test.toml"), &format!("model = 'm'\n{text}"))?.plan()
}

fn names(comparison: &Comparison) -> Vec<&str> {
    comparison.arms.iter().map(|arm| arm.name.as_str()).collect()
}

#[test]
fn candidates_inherit_and_override() {
    let plan = plan("[baseline]\nreference = true\nthreads = 3\nstart = 'cold'\n[[candidate]]\nprojection = 'vector'");
    let comparison = plan.unwrap().comparisons.remove(0);
    assert_eq!(names(&comparison), ["baseline", "baseline (A/A)", "projection=vector"]);
    let candidate = &comparison.arms[2];
    assert_eq!(Vec::from_iter(candidate.flags()), ["--reference=true", "--threads=3", "--projection=vector"]);
    assert_eq!(candidate.start, Start::Cold);
}

#[test]
fn arms_get_the_local_gate_and_rounds_go_on_until_the_answer() {
    let comparison = |text: &str| plan(&format!("{text}\n[[candidate]]")).unwrap().comparisons.remove(0);
    let gates = Vec::from_iter(comparison("").arms.into_iter().map(|arm| arm.gate));
    assert_eq!(gates, [Some(Gate::Local), None, Some(Gate::Local)]);
    let goes_on =
        ["", "time-budget = 5", "rounds = 4", "precision = 1"].map(|text| comparison(text).rules.until_answered);
    assert_eq!(goes_on, [true, true, false, false]);
}

#[test]
fn a_comparison_of_head_pruning_gets_greedy_steps() {
    let workload = |text: &str| {
        let workload = plan(text).unwrap().comparisons.remove(0).workload;
        (workload.is_greedy(), workload.decode_tokens)
    };
    assert_eq!(workload("[[candidate]]\nthreads = 1"), (false, 64));
    assert_eq!(workload("[[candidate]]\nprune-head = false"), (true, 320));
    assert_eq!(workload("[workload]\ndecode-tokens = 9\n[[candidate]]\nprune-head = false"), (true, 9));
    assert_eq!(workload("[workload]\ngreedy = false\n[[candidate]]\nprune-head = false"), (false, 64));
}

#[test]
fn a_candidate_can_ask_for_the_reference() {
    let plan = plan("[baseline]\nprojection = 'vector'\nthreads = 3\n[[candidate]]\nreference = true").unwrap();
    assert_eq!(Vec::from_iter(plan.comparisons[0].arms[2].flags()), ["--threads=3", "--reference=true"]);
}

#[test]
fn shards_split_a_sweep_by_whole_comparisons() {
    let text = "[sweep]\nprompt-tokens = [8, 16, 32]\nmodel = ['a', 'b']\n[[candidate]]\nname = 't'\nthreads = [1, 2]";
    let whole = plan(text).unwrap();
    assert_eq!(names(&whole.comparisons[5])[2..], ["t threads=1", "t threads=2"]);
    assert_eq!((whole.comparisons[5].workload.prompt_tokens, whole.comparisons[5].arms[3].model.as_str()), (32, "b"));
    assert_eq!(whole.comparisons[0].family(), 12);
    let shard = |text: &str| {
        let mut part = whole.clone();
        part.keep(text.parse().unwrap());
        Vec::from_iter(part.comparisons.iter().map(|comparison| comparison.index))
    };
    assert_eq!(["1/4", "2/4", "3/4", "4/4"].map(shard), [vec![0, 4], vec![1, 5], vec![2], vec![3]]);
    assert!(["0/2", "3/2", "1"].iter().all(|text| text.parse::<Shard>().is_err()));
}

#[test]
fn errors_point_to_the_line() {
    let cases = [
        ("\nround = 3", "test.toml:3: unknown key `round`; did you mean `rounds`?"),
        ("[[candidate]]\nprojektion = 'vector'", "test.toml:3: unknown key `projektion`; did you mean `projection`?"),
        ("[[candidate]]\n\nprojection = 'vektor'", "test.toml:4: "),
        ("[[candidate]]\nparity = { max-kl = nan }", "test.toml:3: `max-kl` must be a number"),
        ("rounds = 0", "test.toml:2: `rounds` must be a whole number from 1"),
        ("rounds = ", "test.toml:2: "),
        ("version = 2", "test.toml:2: `version` must be 1"),
        ("[workload]\ntext = 'a'\ntext-file = 'b'", "test.toml:4: `text-file` excludes `text`"),
        ("[[candidate]]\nname = 'a'\n[[candidate]]\nname = 'a'", "test.toml:5: two arms are named `a`"),
        ("[[candidate]]\ncommand = 'peer'\nparity = 'exact'", "test.toml:4: `parity` needs logits"),
        ("", "there is no [[candidate]]"),
    ];
    for (text, expected) in cases {
        let message = plan(text).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn a_huge_sweep_is_refused_before_it_is_built() {
    let list = format!("{:?}", Vec::from_iter(1..200));
    let text = format!("[sweep]\nthreads = {list}\nprompt-tokens = {list}\ndecode-tokens = {list}\n[[candidate]]");
    assert!(plan(&text).unwrap_err().to_string().contains("over 10000 arms"));
}

#[test]
fn the_command_line_spells_lists_and_limits() {
    let mut draft = Draft::named("test");
    draft.set_model("synth:tiny").unwrap();
    draft.entries.push(Entry::from_pairs("candidate", "threads=1,2, parity.max-kl=0.5,parity.max-abs=2").unwrap());
    let comparison = draft.plan().unwrap().comparisons.remove(0);
    assert_eq!(names(&comparison)[2..], ["threads=1", "threads=2"]);
    assert_eq!(
        comparison.arms[3].gate,
        Some(Gate::Limits(Limits { max_kl: 0.5, max_pinned_kl: None, max_abs: Some(2.0), ..Limits::default() }))
    );
}
