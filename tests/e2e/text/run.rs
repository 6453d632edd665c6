//! `run`, alone and in conversation.

use std::fs;
use std::io::Read;
use std::ops::ControlFlow::{Break, Continue};
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::atomic::Ordering::SeqCst;

use assert_cmd::Command;
use particle_engine::{Chat, Generator, Model, Sampler, Sampling, Session, Settings, Stop, Tokenizer};
use serde_json::Value;

use super::checkpoint;
use crate::common::{particle, refusal, stdout};

struct Tiny {
    folder: tempfile::TempDir,
    model: PathBuf,
}

impl Tiny {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        Self { model: checkpoint::model("sarvam_moe", "Q8_0", folder.path()), folder }
    }

    fn run(&self, flags: &str) -> Command {
        let mut command = particle();
        command.current_dir(&self.folder).args(["run", "--metrics-json", "metrics.json", "--model"]).arg(&self.model);
        command.args(flags.split(' '));
        command
    }

    /// The metrics of each turn of the last run.
    fn turns(&self) -> Vec<Value> {
        let metrics: Value =
            serde_json::from_slice(&fs::read(self.folder.path().join("metrics.json")).unwrap()).unwrap();
        metrics["turns"].as_array().unwrap().clone()
    }

    fn generator(&self, max_new: usize) -> Generator {
        let model = Model::open(&self.model).unwrap();
        let tokenizer = Tokenizer::from_gguf(&model.gguf).unwrap();
        Generator {
            max_new: Some(max_new),
            ..Generator::new(Session::new(model, &Settings::default()).unwrap(), tokenizer)
        }
    }
}

#[test]
fn a_prompt_reads_alike_from_a_flag_a_file_and_stdin() {
    let tiny = Tiny::new();
    let reply = stdout(&mut tiny.run("--max-new 12 --prompt नमस्ते\nthere"));
    let turn = &tiny.turns()[0];
    assert_eq!((turn["tokens"].as_array().unwrap().len(), &turn["stop"]), (12, &"limit".into()));
    fs::write(tiny.folder.path().join("prompt.txt"), "\u{feff}नमस्ते\r\nthere\r\n").unwrap();
    assert_eq!(stdout(&mut tiny.run("--max-new 12 --prompt-file prompt.txt")), reply);
    assert_eq!(stdout(tiny.run("--max-new 12 --prompt -").write_stdin("नमस्ते\nthere\n")), reply);
    assert_eq!(stdout(tiny.run("--max-new 12").write_stdin("नमस्ते\nthere")), reply);
    for framing in ["--raw", "--thinking", "--system Brief."] {
        assert_ne!(stdout(&mut tiny.run(&format!("--max-new 12 {framing} --prompt नमस्ते\nthere"))), reply);
    }
}

#[test]
fn sampling_follows_its_seed_and_stops_at_an_end_token() {
    let tiny = Tiny::new();
    let sample =
        |seed| stdout(&mut tiny.run(&format!("--prompt Hi --temperature 9 --top-k 0 --top-p 1 --seed {seed}")));
    assert_eq!(sample(1), sample(1));
    let mut ends = std::collections::BTreeSet::new();
    for seed in 2..10 {
        let text = sample(seed);
        assert!(!text.contains("<eos>") && !text.contains("<|end_of_turn|>"));
        let turn = &tiny.turns()[0];
        ends.extend(turn["tokens"].as_array().unwrap().last().unwrap().as_u64().filter(|_| turn["stop"] == "end"));
    }
    assert_eq!(Vec::from_iter(ends), [0, 3]);
}

#[test]
fn bad_prompts_and_contradictory_flags_are_refused() {
    let tiny = Tiny::new();
    for (flags, cause) in [
        ("--prompt a --raw --system b", "--system"),
        ("--prompt a --raw --thinking", "--thinking"),
        ("--prompt a --prompt-file b", "--prompt-file"),
        ("--prompt a --tokenize --system b", "--system"),
        ("--prompt a --tokenize --interactive", "--interactive"),
        ("--interactive --prompt -", "--interactive"),
        ("--prompt a --no-idle-preparation", "--interactive"),
        ("--prompt-file absent.txt", "absent.txt"),
        ("--prompt a --max-new 0", "--max-new"),
        ("--prompt a --top-p 2", "top-p"),
        ("--prompt a --max-new 64 --max-context 64", "--max-context"),
        ("--prompt a --max-context 40000", "32768"),
        ("--raw --prompt=", "empty"),
    ] {
        let message = refusal(&mut tiny.run(flags));
        assert!(message.contains(cause), "{flags}: {message}");
    }
    assert!(refusal(tiny.run("--prompt -").write_stdin(vec![b'a'; (1 << 20) + 1])).contains("MiB"));
    assert!(refusal(tiny.run("--prompt -").write_stdin(*b"caf\xe9")).contains("UTF-8"));
}

#[test]
fn the_context_grows_to_hold_a_long_first_prompt() {
    let tiny = Tiny::new();
    stdout(&mut tiny.run(&format!("--prompt {} --max-new 1", "x".repeat(4100))));
    assert!(tiny.turns()[0]["prompt_tokens"].as_u64().unwrap() > 4100);
}

#[test]
fn a_checkpoint_or_an_address_as_the_model_gets_advice() {
    let tiny = Tiny::new();
    for (model, advice) in [("sarvam_moe", "particle convert"), ("https://example.com/owner/repo", "hf:OWNER/REPO")] {
        assert!(refusal(particle().current_dir(&tiny.folder).args(["inspect", "--model", model])).contains(advice));
    }
}

#[test]
fn a_failing_template_is_an_error() {
    let tiny = Tiny::new();
    fs::write(tiny.folder.path().join("sarvam_moe/chat_template.jinja"), "{{ raise_exception('no system') }}").unwrap();
    assert!(refusal(&mut tiny.run("--prompt a --tokenizer sarvam_moe")).contains("no system"));
}

#[test]
fn a_closed_pipe_ends_the_run_quietly() {
    let tiny = Tiny::new();
    let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_particle"));
    command.args("run --prompt Hi --max-context 32768 --max-new 32000 --model".split(' ')).arg(&tiny.model);
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdout.take().unwrap().read_exact(&mut [0; 4]).unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success() && String::from_utf8_lossy(&output.stderr).contains("cancelled"), "{output:?}");
}

#[test]
fn a_conversation_reuses_its_prefix_and_is_kept_at_the_context_limit() {
    let tiny = Tiny::new();
    let script = format!("the river\n\n/nonsense\n{}\nthe town\n/NEW\r\nthe river\n/quit\nunread\n", "x".repeat(200));
    let flags = "--interactive --max-new 6 --max-context 128";
    let output = tiny.run(&format!("{flags} --no-idle-preparation")).write_stdin(script.clone()).output().unwrap();
    let turns = tiny.turns();
    let log = String::from_utf8(output.stderr).unwrap();
    assert!(log.contains("/nonsense is not a command") && log.contains("do not fit the context"), "{log}");
    let count = |turn: usize, key: &str| turns[turn][key].as_u64().unwrap();
    assert_eq!((turns.len(), count(0, "reused_tokens"), count(2, "reused_tokens")), (3, 0, 0));
    assert!((count(0, "prompt_tokens")..count(1, "prompt_tokens")).contains(&count(1, "reused_tokens")));
    assert_eq!(turns[0]["tokens"], turns[2]["tokens"]);
    assert_eq!(stdout(tiny.run(flags).write_stdin(script)).as_bytes(), output.stdout);
}

#[test]
fn a_saved_conversation_goes_on_in_another_process() {
    let tiny = Tiny::new();
    let converse = |script: &str| {
        let output = tiny.run("--interactive --max-new 6 --no-idle-preparation").write_stdin(script).output().unwrap();
        (String::from_utf8(output.stderr).unwrap(), tiny.turns())
    };
    let (log, turns) = converse("the river\n/save my chat\n/save sarvam_moe.gguf\n/sav chat\nthe town\n");
    assert!(log.contains("is not a saved conversation") && log.contains("/sav is not a command"), "{log}");
    let (_, resumed) = converse("/load my chat\nthe town\n");
    assert_eq!(
        (&resumed[0]["tokens"], &resumed[0]["reused_tokens"]),
        (&turns[1]["tokens"], &turns[1]["reused_tokens"])
    );

    let path = tiny.folder.path().join("my chat");
    let mut bytes = fs::read(&path).unwrap();
    let middle = bytes.len() / 2;
    bytes[middle] ^= 1;
    fs::write(&path, bytes).unwrap();
    let (log, afresh) = converse("/load my chat\nthe river\n");
    assert!(log.contains("is damaged") && afresh[0]["tokens"] == turns[0]["tokens"], "{log}");
}

#[test]
fn a_stop_string_ends_a_reply_and_a_penalty_changes_it() {
    let tiny = Tiny::new();
    let reply = |flags: &str| stdout(&mut tiny.run(&format!("--raw --prompt river --max-new 40{flags}")));
    let plain = reply("");
    let stop = plain.chars().skip(4).find(char::is_ascii_alphabetic).unwrap();
    assert_eq!(reply(&format!(" --stop {stop}")), format!("{}\n", plain.split(stop).next().unwrap()));
    assert_eq!(tiny.turns()[0]["stop"], "string");
    let penalized = reply(" --presence-penalty -2");
    assert_ne!(penalized, plain);
    assert_eq!(reply(" --presence-penalty -2 --speculate false"), penalized);
}

#[test]
fn raw_turns_are_independent() {
    let tiny = Tiny::new();
    let alone = ["river", "town"].map(|prompt| stdout(&mut tiny.run(&format!("--raw --max-new 6 --prompt {prompt}"))));
    assert_eq!(
        stdout(tiny.run("--interactive --raw --max-new 6 --prompt river").write_stdin("town\n")),
        alone.concat()
    );
}

#[test]
fn logits_after_any_history_equal_those_of_a_fresh_session() {
    let tiny = Tiny::new();
    let mut used = tiny.generator(8);
    let mut state = 7u32;
    let mut chat = Chat::new(&used.tokenizer, Some("Be brief.")).unwrap();
    let cancel = used.session.cancel_flag();
    let next_logits = |generator: &mut Generator, prompt: &[u32]| {
        generator.prepare(prompt).unwrap();
        generator.session.feed(&[5]).unwrap().iter().map(|logit| logit.to_bits()).collect::<Vec<_>>()
    };
    for step in 0..60 {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        let text = ["the river", "नमस्ते", "the town 🦀"][step % 3];
        let before = chat.messages.clone();
        match (state >> 16) % 7 {
            0 => chat.clear(),
            1 => chat.prepare(&mut used).unwrap(),
            2 | 3 => assert_eq!(chat.say(&mut used, text, |_| Continue(())).unwrap().stop, Stop::Limit),
            how => {
                cancel.store(how == 4, SeqCst);
                let on_text = |_: &str| {
                    cancel.store(how == 6, SeqCst);
                    if how == 5 { Break(()) } else { Continue(()) }
                };
                assert_eq!(chat.say(&mut used, text, on_text).unwrap().stop, Stop::Cancelled);
                assert_eq!(chat.messages, before);
                cancel.store(false, SeqCst);
            }
        }
        if step % 4 == 3 {
            let prompt = chat.prompt(&used.tokenizer, text).unwrap();
            assert_eq!(next_logits(&mut used, &prompt), next_logits(&mut tiny.generator(8), &prompt), "step {step}");
        }
    }
}

#[test]
fn idle_preparation_leaves_only_the_new_message_to_compute() {
    let mut generator = Tiny::new().generator(8);
    let mut chat = Chat::new(&generator.tokenizer, None).unwrap();
    let first = chat.say(&mut generator, "the river", |_| Continue(())).unwrap();
    chat.prepare(&mut generator).unwrap();
    let second = chat.say(&mut generator, "the river", |_| Continue(())).unwrap();
    assert!(second.prompt_tokens - second.reused_tokens < first.prompt_tokens);
}

#[test]
fn prompt_lookup_changes_no_token() {
    let mut generator = Tiny::new().generator(300);
    let prompt = generator.tokenizer.encode(&"the river runs through the town ".repeat(4)).unwrap();
    let mut guessed = 0;
    let mut right = 0;
    for temperature in [0.0, 0.05, 0.1] {
        let [plain, looked_up] = [false, true].map(|speculate| {
            generator.speculate = speculate;
            generator.sampler = Sampler::new(Sampling { temperature, ..Sampling::default() }).unwrap();
            generator.complete(&prompt, |_| Continue(())).unwrap()
        });
        assert_eq!((plain.tokens, plain.text, plain.guessed_tokens), (looked_up.tokens, looked_up.text, 0));
        (guessed, right) = (guessed + looked_up.guessed_tokens, right + looked_up.right_guesses);
    }
    assert!(0 < right && right < guessed, "{right} of {guessed}");
}
