//! Files that change under an experiment, processes that are killed, and disks that fill.

use std::time::{Duration, Instant};

use super::{Lab, PARTICLE, claiming};

/// Changes one byte in the middle of an expert, where the fingerprint does not look.
const EDIT_MODEL: &str = "printf x | dd of=m.gguf bs=1 seek=$(($(wc -c < m.gguf) - 300000)) conv=notrunc";

#[test]
fn a_program_or_a_model_that_changes_stops_the_run_and_its_resumption() {
    for (change, name) in [("echo '# rebuilt' >> arm", "arm"), (EDIT_MODEL, "m.gguf")] {
        let lab = Lab::new();
        lab.run("synth tiny --out m.gguf").expect(0);
        let once = format!("[ \"$1\" = bench ] && mkdir changed && {change}");
        lab.script("arm", &format!("'{PARTICLE}' \"$@\"\n{once}\nexit 0"));
        lab.plan("rounds = 2\nmethod = 'passes'", "[[candidate]]\nbinary = './arm'");
        let line = "experiment test.toml --model m.gguf --out out";
        lab.run(line).refused(&format!("{name}: changed while the experiment was running"));
        lab.run(&format!("{line} --resume")).refused("a model, a program or the tokens have changed");
    }
}

#[test]
fn a_program_that_is_only_touched_stops_nothing() {
    let lab = Lab::new();
    lab.script("arm", &format!("touch arm\n'{PARTICLE}' \"$@\""));
    lab.candidates("[[candidate]]\nbinary = './arm'", 0);
}

#[test]
fn a_damaged_reference_is_computed_again() {
    let lab = Lab::new();
    let was_cached = || lab.candidates("[[candidate]]", 0)[0]["parity"]["reference_was_cached"] == true;
    assert!(!was_cached() && was_cached());
    let entry = lab.path("cache/reference").read_dir().unwrap().next().unwrap().unwrap().path();
    let mut logits = std::fs::read(entry.join("logits.f32")).unwrap();
    logits[2000] ^= 1;
    std::fs::write(entry.join("logits.f32"), logits).unwrap();
    assert!(!was_cached());
}

#[test]
fn no_signal_leaves_an_arms_children_behind() {
    for signal in ["HUP", "KILL"] {
        let lab = Lab::new();
        lab.script(
            "arm",
            &format!("(while :; do echo >> beats; sleep 0.05; done) &\nsleep 0.2\nkill -{signal} $PPID\nwait"),
        );
        lab.plan(
            "rounds = 2\ntimeout = 5",
            &format!("[baseline]\n{}\n[[candidate]]\ncommand = './arm'", claiming(1.0)),
        );
        assert_ne!(lab.run("experiment test.toml --out out").status, Some(0));
        let start = Instant::now();
        let mut beats = 0;
        while std::mem::replace(&mut beats, lab.read("beats").len()) != beats {
            assert!(start.elapsed() < Duration::from_secs(60), "the child of a child lives on after SIG{signal}");
            std::thread::sleep(Duration::from_millis(500));
        }
    }
}

#[test]
fn a_full_disk_is_not_held_against_an_arm() {
    let lab = Lab::new();
    lab.script("arm", "mkdir freed && echo 'No space left on device' >&2 && exit 1\necho '{\"decode_tps\": 5}'");
    lab.plan("rounds = 2", &format!("[baseline]\n{}\n[[candidate]]\ncommand = './arm'", claiming(10.0)));
    lab.run("experiment test.toml --out out").refused("a disk is full");
    lab.run("experiment test.toml --out out --resume").expect(0);
    assert_eq!(lab.result("out")["candidates"][0]["decode"]["ratio"], 0.5);
}

#[test]
fn a_merge_that_cannot_be_written_keeps_the_journal_that_it_would_replace() {
    let lab = Lab::new();
    lab.candidates(&format!("[baseline]\n{0}\n[[candidate]]\n{0}", claiming(10.0)), 0);
    let journal = lab.read("out/journal.jsonl");
    lab.script("merge", &format!("trap '' XFSZ; ulimit -f 1; exec '{PARTICLE}' report out out --out out --overwrite"));
    let output = std::process::Command::new(lab.path("merge")).current_dir(lab.path("")).output().unwrap();
    assert_eq!(output.status.code(), Some(2));
    assert!(lab.read("out/journal.jsonl") == journal && !lab.path("out/journal.jsonl.partial").exists());
}
