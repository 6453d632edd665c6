//! What the plots show, by the numbers that come with each.

use super::{Lab, claiming};

fn rows(lab: &Lab, name: &str) -> Vec<Vec<String>> {
    lab.read(name).lines().skip(1).map(|line| line.split(',').map(String::from).collect()).collect()
}

#[test]
fn a_sweep_has_the_baseline_at_its_own_value_and_every_plot_has_its_numbers() {
    let lab = Lab::new();
    lab.candidates(
        "[baseline]\nbackend = 'cpu'\nexpert-cache-slots = 7\n[[candidate]]\nexpert-cache-slots = [8, 6]",
        0,
    );
    let sweep = rows(&lab, "out/sweep-expert-cache-slots-decode.csv");
    let places = Vec::from_iter(sweep.iter().map(|row| format!("{} {}", row[0], row[2])));
    assert_eq!(places, ["candidate 6", "candidate 8", "baseline 7"]);
    assert!(sweep.iter().all(|row| row[6].parse::<f64>().unwrap() <= row[5].parse().unwrap()));

    let plots = lab.result("out")["plots"].take();
    for name in ["roofline.svg", "expert-use.svg", "expert-reuse.svg"] {
        assert!(plots.as_array().unwrap().contains(&name.into()), "{name}");
    }
    for name in plots.as_array().unwrap().iter().map(|name| name.as_str().unwrap()) {
        assert!(!rows(&lab, &format!("out/{}", name.replace(".svg", ".csv"))).is_empty(), "{name}");
    }
    let roofline = lab.read("out/roofline.csv");
    assert!(
        ["memory: ", "arithmetic: ", "decode,ffn,", "prefill,ffn,"].iter().all(|name| roofline.contains(name)),
        "{roofline}"
    );
}

#[test]
fn particle_has_a_roofline_beside_a_peer_too() {
    let lab = Lab::new();
    lab.candidates(&format!("[baseline]\n{}\n[[candidate]]\nbackend = 'cpu'", claiming(10.0)), 0);
    assert!(
        lab.read("out/roofline.svg").contains("backend=cpu") && lab.read("out/expert-use.svg").contains("synth:tiny")
    );
}

#[test]
fn merged_runs_are_named_by_commit_and_show_a_trend() {
    let lab = Lab::new();
    for (commit, tps) in [("aaaaaaa1", 20.0), ("bbbbbbb2", 30.0)] {
        lab.plan(
            "rounds = 2",
            &format!("[baseline]\n{}\n[[candidate]]\nname = 'new'\n{}", claiming(10.0), claiming(tps)),
        );
        lab.run(&format!("experiment test.toml --out {commit}")).expect(0);
        let own = lab.result(commit)["comparisons"][0]["host"]["build"]["commit"].take();
        let journal = format!("{commit}/journal.jsonl");
        lab.write(
            &journal,
            lab.read(&journal).replace(&format!("\"commit\":{own}"), &format!("\"commit\":\"{commit}\"")),
        );
    }
    lab.run("report aaaaaaa1 bbbbbbb2 --out both").expect(0);
    let second = &lab.result("both")["comparisons"][1];
    let label = second["label"].as_str().unwrap();
    assert!(label.starts_with(second["host"]["cpu"].as_str().unwrap()) && label.contains(" at bbbbbbb"), "{label}");
    let trend =
        Vec::from_iter(rows(&lab, "both/trend-speedup-decode.csv").iter().map(|row| format!("{} {}", row[2], row[5])));
    assert_eq!(trend, ["aaaaaaa 2", "bbbbbbb 3"]);
}
