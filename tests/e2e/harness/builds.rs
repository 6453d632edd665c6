//! Other builds as arms. Scripts around this build stand in for them.

use super::parity::{blamed, plant, swap_halves};
use super::{Lab, PARTICLE};

/// Makes a build too old to record its operations.
const OLD: &str = r#"case "$*" in *--help*) exit 0 ;; esac"#;

/// A build that runs `wrong.gguf` whatever it is given, as if all its kernels and its reference shared a fault.
fn misreading(lab: &Lab, name: &str, start: &str) {
    let swap = r#"for word; do shift; case $word in *.gguf) word=wrong.gguf ;; esac; set -- "$@" "$word"; done"#;
    lab.script(name, &format!("{start}\n{swap}\nexec '{PARTICLE}' \"$@\""));
}

fn lab_with_a_fault() -> Lab {
    let lab = Lab::new();
    plant(&lab, "wrong.gguf", "blk.2.ffn_down_exps.weight", |bank| {
        let two = 2 * bank.len() / 16;
        swap_halves(&mut bank[..two]);
    });
    lab
}

#[test]
fn a_fault_in_another_build_is_traced_to_its_layer() {
    let lab = lab_with_a_fault();
    misreading(&lab, "faulty", "");
    assert_eq!(blamed(&lab.candidates("[[candidate]]\nbinary = './faulty'", 1)[0]), (Some(2), "ffn"));
}

#[test]
fn a_build_that_cannot_record_passes_only_with_this_builds_bits() {
    let lab = lab_with_a_fault();
    lab.script("same", &format!("{OLD}\nexec '{PARTICLE}' \"$@\""));
    lab.script("other", &format!("{OLD}\nexec '{PARTICLE}' \"$@\" --attention=reference"));
    let candidates = lab.candidates("[[candidate]]\nbinary = ['./same', './other']", 0);
    assert!(candidates[0]["parity"]["passed"] == true && candidates[0]["parity"]["by_stand_in"] == true);
    assert!(candidates[1]["parity"]["passed"].is_null() && lab.read("out/report.md").contains("unchecked"));
    let gate = lab.run("report out --fail-on-regression 90");
    assert!(gate.expect(1).stderr.contains("could not be checked for parity"));
    misreading(&lab, "faulty", OLD);
    assert_eq!(lab.candidates("[[candidate]]\nbinary = './faulty'", 1)[0]["parity"]["passed"], false);
}

#[test]
fn a_baseline_build_whose_reference_disagrees_fails_the_run() {
    let lab = lab_with_a_fault();
    misreading(&lab, "released", OLD);
    lab.candidates("[baseline]\nbinary = './released'\n[[candidate]]\nname = 'new'", 1);
    assert!(lab.read("out/report.md").contains("so one build is wrong"));
}
