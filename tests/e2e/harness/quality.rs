//! Texts and questions: as a workload, and for quality.

use super::Lab;

const TEXT: &str = "the rain in the hills runs straight to the river and the town waits for the water to rise";

#[test]
fn perplexity_is_that_of_the_second_half_of_each_chunk() {
    let lab = Lab::new();
    lab.write("text", format!("\u{feff}{TEXT}"));
    let arms = "[quality]\ntext-file = 'text'\ncontext = 12\nchunks = 2\n\
                [[candidate]]\nactive-experts = 2\nparity = 'approximate'\n[[candidate]]\nthreads = 1";
    let candidates = lab.candidates(arms, 0);

    let ids = lab.command("tokenize --model synth:tiny --prompt").arg(TEXT).output().unwrap().stdout;
    let ids: Vec<&str> = str::from_utf8(&ids).unwrap().split_whitespace().collect();
    let mut surprise = 0.0;
    for chunk in ids.chunks(12).take(2) {
        lab.write("ids", [&ids[..1], &chunk[1..]].concat().join(" "));
        lab.run("logits --model synth:tiny --tokens ids --prompt-tokens 7 --decode-tokens 4 --out rows").expect(0);
        let bytes = std::fs::read(lab.path("rows")).unwrap();
        let logits: Vec<f32> = bytes.chunks(4).map(bytemuck::pod_read_unaligned).collect();
        for (row, next) in logits.chunks(logits.len() / 5).zip(&chunk[7..]) {
            let total: f64 = row.iter().map(|&logit| f64::from(logit).exp()).sum();
            surprise += total.ln() - f64::from(row[next.parse::<usize>().unwrap()]);
        }
    }
    let [fewer, same] = [0, 1].map(|arm| &candidates[arm]["quality"]);
    assert!((same["perplexity"].as_f64().unwrap() / (surprise / 10.0).exp() - 1.0).abs() < 1e-3, "{same}");
    assert!(same["tokens"] == 10 && same["mean_kl"] == 0.0 && fewer["mean_kl"].as_f64() > Some(0.0));
    assert!(lab.read("out/quality-kl.svg").contains("active-experts=2"));

    for (context, cause) in [(1000, "and one chunk needs 1000"), (1 << 24, "tokens exceed the context")] {
        lab.plan("", &format!("[quality]\ntext-file = 'text'\ncontext = {context}\n[[candidate]]"));
        lab.run("experiment test.toml").refused(cause);
    }
}

#[test]
fn a_text_gives_the_same_tokens_from_the_experiment_and_from_a_windows_file() {
    let lab = Lab::new();
    lab.write("text", format!("\u{feff}a\r\n{TEXT}"));
    let tokens = |source: &str| {
        lab.candidates(&format!("{source}\n[[candidate]]"), 0);
        lab.result("out")["comparisons"][0]["tokens_sha256"].take()
    };
    let inline = tokens(&format!("text = \"a\\n{TEXT}\""));
    assert_eq!(inline, tokens("text-file = 'text'"));
    assert_ne!(inline, tokens(""));
}

#[test]
fn another_model_is_scored_as_approximate_in_the_terminal_json_and_csv() {
    let lab = Lab::new();
    lab.write("text", TEXT);
    lab.run("synth tiny --seed 2 --out other.gguf").expect(0);
    let arms = "[quality]\ntext-file = 'text'\ncontext = 12\nchunks = 3\n[baseline]\nexpert-cache-slots = 6\n\
                [[candidate]]\nname = 'other'\nmodel = 'other.gguf'\n[[candidate]]\nname = 'fewer'\nactive-experts = [1, 2]";
    lab.plan("rounds = 2", arms);
    let ran = lab.run("experiment test.toml --out out").expect(0);
    assert!(ran.stdout.contains("Perplexity") && ran.stdout.contains("Mean KL"), "{}", ran.stdout);
    for line in
        ran.stdout.lines().chain(ran.stderr.lines()).filter(|line| line.contains("other") || line.contains("fewer"))
    {
        assert!(!line.contains("passed"), "{line}");
    }
    let other = &lab.result("out")["candidates"][0];
    assert!(other["parity"]["status"] == "approximate" && other["parity"]["passed"].is_null());
    let [low, kl, high] =
        ["low", "value", "high"].map(|key| other["quality"]["paired"]["mean_kl"][key].as_f64().unwrap());
    assert!(low < kl && kl < high && other["quality"]["mean_kl"] == kl);
    let table = lab.read("out/quality.csv");
    assert!(table.contains("paired.perplexity_ratio.low") && table.contains(&format!(",{kl},")), "{table}");
    let numbers = lab.read("out/quality-kl-by-bytes.csv");
    assert!(
        numbers.contains("MB read from disk")
            && numbers.contains("\"fewer, by active-experts\"")
            && numbers.contains("frontier"),
        "{numbers}"
    );

    // A gate that is named still holds, and the arm's quality is reported all the same.
    let failed = lab.candidates(&format!("{arms}\nparity = 'local'"), 1);
    assert!(failed[1]["verdict"] == "failed-parity" && failed[1]["quality"]["perplexity"].is_f64());
}

#[test]
fn a_choice_has_the_likelihood_that_the_logits_give_it() {
    let lab = Lab::new();
    let questions =
        [("the rain in the hills", ["runs to the river", "waits"]), ("the town", ["waits for water", "runs"])];
    let line =
        |(context, choices)| serde_json::json!({"context": context, "choices": choices, "answer": 0}).to_string();
    lab.write("questions.jsonl", format!("\u{feff}{}\r\n\r\n{}\r\n", line(questions[0]), line(questions[1])));
    // A bias of 0 changes no pick, but has the choices fed a token at a time.
    let arms = "[quality]\nchoices-file = 'questions.jsonl'\n\
                [[candidate]]\nname = 'singly'\nroute-policy = 'cache-aware'\ncache-bias = 0\nexpert-cache-slots = 6";
    let candidates = lab.candidates(arms, 0);

    let ids = |text: &str| {
        String::from_utf8(lab.command("tokenize --model synth:tiny --prompt").arg(text).output().unwrap().stdout)
            .unwrap()
    };
    let mut expected = Vec::new();
    for (context, choice) in questions.iter().flat_map(|(context, choices)| choices.map(|choice| (context, choice))) {
        let whole = ids(&format!("{context} {choice}"));
        let tokens = Vec::from_iter(whole.split_whitespace().map(|id| id.parse::<usize>().unwrap()));
        let prompt = ids(context).split_whitespace().count();
        let steps = tokens.len() - prompt - 1;
        lab.write("ids", &whole);
        lab.run(&format!(
            "logits --model synth:tiny --tokens ids --prompt-tokens {prompt} --decode-tokens {steps} --out rows"
        ))
        .expect(0);
        let logits: Vec<f32> =
            std::fs::read(lab.path("rows")).unwrap().chunks(4).map(bytemuck::pod_read_unaligned).collect();
        let likelihood = |(row, &next): (&[f32], &usize)| {
            f64::from(row[next]) - row.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln()
        };
        expected.push(logits.chunks(logits.len() / (steps + 1)).zip(&tokens[prompt..]).map(likelihood).sum::<f64>());
    }
    let table = lab.read("out/choices.csv");
    let lists = table
        .lines()
        .skip(1)
        .flat_map(|line| serde_json::from_str::<Vec<f64>>(line.split('"').nth(1).unwrap()).unwrap());
    let found = Vec::from_iter(lists);
    assert_eq!(found.len(), 8);
    assert!(
        found.iter().zip(expected.iter().cycle()).all(|(found, expected)| (found - expected).abs() < 1e-3),
        "{table} {expected:?}"
    );
    let right = expected.chunks(2).filter(|pair| pair[0] >= pair[1]).count();
    let accuracy = &candidates[0]["accuracy"]["acc"];
    assert!(accuracy["value"] == right as f64 / 2.0 && accuracy["paired"]["p_value"] == 1.0, "{accuracy}");

    lab.write("questions.jsonl", format!("{}\n{{\"context\": \"a\"}}", line(questions[0])));
    lab.run("experiment test.toml").refused("questions.jsonl: line 2: `choices` is missing");
}
