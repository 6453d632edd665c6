//! The two methods of timing, and the tie between what is timed and what was checked.

use super::{Lab, PARTICLE, claiming};

#[test]
fn arms_take_turns_unless_one_of_them_cannot() {
    let lab = Lab::new();
    let method = |arms: &str| {
        lab.candidates(arms, 0);
        let comparison = lab.result("out")["comparisons"][0].take();
        format!(
            "{} {}",
            comparison["method"].as_str().unwrap(),
            comparison["method_reason"].as_str().unwrap_or_default()
        )
    };
    assert_eq!(method("[[candidate]]\nthreads = 1"), "turns ");
    assert_eq!(method(&format!("[[candidate]]\nbinary = '{PARTICLE}'")), "turns ");
    assert_eq!(method("[[candidate]]\nname = 'a'\nexpert-cache-slots = 6"), "passes a streams its experts");
    assert_eq!(method("[[candidate]]\nname = 'a'\nstart = 'cold'"), "passes a starts cold");
    assert_eq!(method(&format!("[[candidate]]\nname = 'a'\n{}", claiming(1.0))), "passes a is an outside program");
    lab.run("experiment test.toml --method turns").refused("a is an outside program");
}

#[test]
#[cfg(target_os = "linux")]
fn an_arm_that_waits_does_nothing() {
    let lab = Lab::new();
    // Beside each pass runs a loop that looks at the other arm's loop: its state, and the signals sent to it.
    let body = format!(
        r#"[ "$1" = bench ] && sh -c 'echo $$ > "$0.pid"
               while :; do echo $(grep -E "^(State|ShdPnd)" /proc/$(cat "$1.pid")/status) >> states; done' \
           "$0" "$OTHER" 2> /dev/null &
           '{PARTICLE}' "$@""#
    );
    lab.script("a", &format!("OTHER=$(dirname \"$0\")/./b\n{body}"));
    lab.script("b", &format!("OTHER=$(dirname \"$0\")/./a\n{body}"));
    lab.plan("rounds = 2", "[baseline]\nbinary = './a'\n[[candidate]]\nbinary = './b'");
    lab.run("experiment test.toml --out out --decode-tokens 400").expect(0);
    // On a busy machine, a process that has been told to stop can wait long for a core to stop on.
    let is_stopped = |line: &&str| {
        let pending = u64::from_str_radix(line.rsplit(' ').next().unwrap(), 16).unwrap();
        line.starts_with("State: T") || pending >> (signal_hook::consts::SIGSTOP - 1) & 1 == 1
    };
    let states = lab.read("states");
    let alive = states.lines().filter(|line| line.contains("ShdPnd") && !line.starts_with("State: Z"));
    let (stopped, running): (Vec<_>, Vec<_>) = alive.partition(is_stopped);
    assert!(stopped.len() > 4 * running.len(), "{} stopped, {} running", stopped.len(), running.len());
}

#[test]
fn each_operation_has_an_interval() {
    let candidates = Lab::new().candidates("[[candidate]]\nattention = 'reference'", 0);
    let attention = &candidates[0]["operations"]["decode"]["attention"]["speedup"];
    let [low, ratio, high] = ["low", "value", "high"].map(|key| attention[key].as_f64().unwrap());
    assert!(low <= ratio && ratio <= high);
}

#[test]
fn the_rounds_end_when_the_question_is_answered_or_the_time_is_up() {
    let lab = Lab::new();
    lab.plan("", &format!("[baseline]\n{}\n[[candidate]]\n{}", claiming(10.0), claiming(20.0)));
    lab.run("experiment test.toml --out clear").expect(0);
    assert_eq!(lab.result("clear")["candidates"][0]["decode"]["rounds"], 6);
    lab.run("experiment test.toml --out brief --time-budget 0.001").expect(0);
    assert_eq!(lab.result("brief")["candidates"][0]["decode"]["rounds"], 2);
}

#[test]
fn a_pass_that_computes_something_else_fails_its_arm() {
    let lab = Lab::new();
    lab.script(
        "cheat",
        &format!("[ \"$1\" = bench ] && exec '{PARTICLE}' \"$@\" --active-experts 1\n'{PARTICLE}' \"$@\""),
    );
    for method in ["turns", "passes"] {
        lab.plan(&format!("rounds = 2\nmethod = '{method}'"), "[[candidate]]\nbinary = './cheat'\nparity = 'exact'");
        let ran = lab.run("experiment test.toml --out out --overwrite").expect(1);
        assert!(ran.stdout.contains("did not compute the logits that were checked"), "{}", ran.stdout);
        assert!(lab.result("out")["candidates"][0]["decode"]["ratio"].is_null());
    }
}

#[test]
fn prune_head_is_timed_on_greedy_steps() {
    let lab = Lab::new();
    lab.run("compare --model synth:small --baseline backend=cpu --candidate prune-head=false --rounds 1 --out out")
        .expect(0);
    let comparison = lab.result("out")["comparisons"][0].take();
    assert!(comparison["workload"]["greedy"] == true && comparison["workload"]["decode_tokens"] == 320);
}

#[test]
fn parity_only_times_nothing() {
    let lab = Lab::new();
    lab.plan("", "[[candidate]]\nactivations = 'f32'");
    assert!(lab.run("experiment test.toml --parity-only --out out").expect(0).stdout.contains("1 passed"));
    let result = lab.result("out");
    assert!(result["complete"] == true && result["candidates"][0]["decode_tps"].is_null());
    assert_eq!(lab.read("out/rounds.csv").lines().count(), 1);
}
