//! No command destroys a file, runs a stale one, or gives a secret away.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use assert_cmd::Command;
use tempfile::TempDir;

use crate::common::{particle, refusal, stdout};

const RUN: &str = "run --model m.gguf --raw --max-new 1";
const COMPARE: &str = "compare --model m.gguf --prompt-tokens 4 --decode-tokens 2 --rounds 1";
const SIMULATE: &str = "cache-sim --disk 1 --compute-ms 1";

/// A folder that commands run in, with a model `m.gguf`.
struct Desk(TempDir);

impl Desk {
    fn new() -> Desk {
        let desk = Desk(tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
        desk.ok("synth tiny --out m.gguf");
        desk
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).unwrap();
    }

    fn command(&self, line: &str) -> Command {
        let mut command = particle();
        command.current_dir(&self.0).env("PARTICLE_CACHE_DIR", self.path("cache")).args(line.split_whitespace());
        command
    }

    fn ok(&self, line: &str) -> String {
        stdout(&mut self.command(line))
    }

    #[track_caller]
    fn refuses(&self, line: &str, words: &str) {
        let message = refusal(&mut self.command(line));
        assert!(message.contains(words), "`{line}`: `{words}` is not in: {message}");
    }
}

#[test]
fn an_output_that_would_destroy_a_file_or_cannot_be_written_is_refused() {
    let desk = Desk::new();
    desk.ok("synth tiny --out other.gguf");
    desk.ok("pack --source m.gguf");
    desk.write("prompt", "hello");
    desk.write("old", "kept");
    fs::hard_link(desk.path("prompt"), desk.path("hard")).unwrap();
    fs::create_dir(desk.path("folder")).unwrap();
    for (link, target) in [("soft", "prompt"), ("dangling", "new"), ("into-pack", "m.particle/manifest.json")] {
        symlink(target, desk.path(link)).unwrap();
    }
    let contents = || ["prompt", "old", "m.gguf", "other.gguf", "m.particle/manifest.json"].map(|name| desk.read(name));
    let before = contents();
    for (outputs, cause) in [
        ("--metrics-json prompt", "is the input prompt"),
        ("--metrics-json old --trace hard", "is the input prompt"),
        ("--trace soft", "is the input prompt"),
        ("--trace m.gguf", "is a model"),
        ("--trace other.gguf", "is a model"),
        ("--trace into-pack", "is inside the model"),
        ("--trace m.particle/new", "is inside the model"),
        ("--metrics-json old --trace ./old", "is also the output old"),
        ("--metrics-json new --trace folder/../new", "is also the output new"),
        ("--metrics-json new --trace dangling", "is also the output new"),
        ("--metrics-json new --trace folder", "is a folder"),
        ("--trace new/", "names a folder"),
        ("--trace missing/new", "missing/new: cannot be written"),
        ("--trace old/new", "old/new: cannot be written"),
    ] {
        desk.refuses(&format!("{RUN} --prompt-file prompt {outputs}"), cause);
    }
    assert!(contents() == before && !desk.path("new").exists());
    desk.ok(&format!("{RUN} --prompt hi --metrics-json /dev/null --trace /dev/null"));
    assert!(desk.ok(&format!("{RUN} --prompt hi --trace /dev/stdout")).contains("trace_version"));
}

#[test]
fn a_pack_that_differs_from_its_gguf_is_refused_and_kept() {
    let desk = Desk::new();
    let line = format!("{COMPARE} --candidate pack=true,parity=exact");
    std::thread::scope(|scope| (0..3).for_each(|_| drop(scope.spawn(|| desk.ok(&line)))));
    let experts = desk.read("m.particle/experts.bin");

    let gguf = particle_engine::gguf::Gguf::open(desk.path("m.gguf")).unwrap();
    let tensor = gguf.tensor("blk.1.ffn_down_exps.weight").unwrap();
    let mut bytes = desk.read("m.gguf");
    bytes[tensor.offset + tensor.size() / 2 + 40] ^= 1;
    desk.write("m.gguf", bytes);
    desk.refuses(&line, "m.particle: does not hold what");
    assert!(desk.read("m.particle/experts.bin") == experts);
}

#[test]
fn a_text_is_fed_as_its_tokens_and_only_its_start_is_read() {
    let desk = Desk::new();
    let text = "the quick brown fox\njumps over the lazy dog. ".repeat(100);
    desk.write("clean", &text);
    desk.write("ids", desk.ok("tokenize --model m.gguf --prompt-file clean"));
    desk.write("saved", ["\u{feff}".as_bytes(), text.replace('\n', "\r\n").as_bytes(), b"\xff"].concat());
    let run = |command: &str, source: &[&str]| {
        let line = format!("{command} --model m.gguf --prompt-tokens 20 --decode-tokens 9");
        desk.command(&line).args(source).assert().success().get_output().stdout.clone()
    };
    for command in ["logits --out /dev/stdout", &format!("{SIMULATE} --json")] {
        let expected = run(command, &["--tokens", "ids"]);
        assert!(run(command, &["--text-file", "saved"]) == expected);
        assert!(run(command, &["--text", &text]) == expected);
        assert!(run(command, &[]) != expected);
    }
    desk.write("short", "a");
    desk.refuses("bench --model m.gguf --text-file short", "short: it holds");
    desk.refuses("bench --model m.gguf --text a --tokens ids", "cannot be used with");
    desk.refuses("cache-sim trace --text a", "cannot be used with");
}

#[test]
fn every_command_guards_its_outputs() {
    let desk = Desk::new();
    desk.ok("pack --source m.gguf");
    desk.write("ids", "1 2 3 4 5 6");
    fs::create_dir(desk.path("out")).unwrap();
    desk.write("out/report.md", "1 2 3 4 5 6");
    desk.ok("bench --model m.gguf --trace out/cache-sim.json");
    for (line, cause) in [
        ("logits --model m.particle --out m.gguf".into(), "is a model"),
        ("logits --model m.gguf --tokens ids --out ids".into(), "is the input"),
        ("logits --model m.gguf --out a --operations a".into(), "is also the output"),
        ("bench --model m.gguf --text-file ids --metrics-json ids".into(), "is the input"),
        ("bench --model m.gguf --trace missing/a".into(), "cannot be written"),
        (format!("{COMPARE} --candidate threads=1 --tokens out/report.md --out out --overwrite"), "is the input"),
        (format!("{COMPARE} --candidate threads=1 --out ids/out"), "cannot be written"),
        (format!("{COMPARE} --candidate threads=1 --out m.particle"), "is inside the model"),
        (format!("{SIMULATE} out/cache-sim.json --out out --overwrite"), "is the input"),
        ("synth tiny --out m.particle/a".into(), "is inside the model"),
        ("pack --source m.gguf --output m.particle/inner".into(), "is inside the model"),
        ("convert --source missing --output missing/a".into(), "cannot be written"),
    ] {
        desk.refuses(&line, cause);
    }
}

#[test]
fn no_secret_and_no_home_folder_reaches_a_report_or_a_message() {
    let desk = Desk::new();
    let peer = "echo \"warning: bad $HF_TOKEN $2 $OWN_PASSWORD\" >&2; echo '{\"decode_tps\": 5}'; exit $STATUS";
    desk.write("peer", peer);
    let arms = [0, 1].map(|status| {
        format!("command=env STATUS={status} HF_TOKEN=first-MOCK sh peer --api-key second-MOCK -I/home/MOCK/include")
    });
    let mut command = desk.command(&format!("{COMPARE} --out out"));
    command.env("OWN_PASSWORD", "third-MOCK").args(["--candidate", &arms[0], "--candidate", &arms[1]]);
    let output = command.assert().code(1).get_output().clone();
    let listed = command.arg("--dry-run").assert().success().get_output().stdout.clone();
    let files = desk.path("out").read_dir().unwrap().map(|file| fs::read(file.unwrap().path()).unwrap());
    for text in files.chain([output.stdout, output.stderr, listed]).map(|bytes| String::from_utf8(bytes).unwrap()) {
        assert!(!text.contains("MOCK"), "{text}");
    }
    assert!(String::from_utf8(desk.read("out/result.json")).unwrap().contains("bad *** *** ***"));

    let closed = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let message = refusal(desk.command("pull hf:owner/repo").env("HF_ENDPOINT", format!("http://ann:MOCK@{closed}")));
    assert!(message.contains(&format!("***@{closed}")) && !message.contains("MOCK"), "{message}");
}

#[test]
fn a_killed_writer_leaves_no_partial_model() {
    let desk = Desk::new();
    let partials = || {
        let names = desk.path("").read_dir().unwrap().map(|file| file.unwrap().path());
        names.filter(|path| path.extension().is_some_and(|extension| extension == "partial")).collect::<Vec<_>>()
    };
    let mut writer = std::process::Command::new(env!("CARGO_BIN_EXE_particle"));
    let mut writer = writer.args(["synth", "small", "--out"]).arg(desk.path("new.gguf")).spawn().unwrap();
    let has_begun = || partials().iter().any(|path| path.metadata().is_ok_and(|file| file.len() > 0));
    while !has_begun() && writer.try_wait().unwrap().is_none() {
        std::thread::yield_now();
    }
    writer.kill().unwrap();
    writer.wait().unwrap();
    let is_gone = (0..600).any(|_| {
        std::thread::sleep(std::time::Duration::from_millis(50));
        partials().is_empty()
    });
    assert!(is_gone);
}

#[test]
fn the_metrics_of_a_conversation_hold_every_turn_in_a_file_and_in_a_pipe() {
    let desk = Desk::new();
    let converse =
        |path: &str| stdout(desk.command(&format!("{RUN} -i --metrics-json {path}")).write_stdin("a\nb\nc\n"));
    let piped = converse("/dev/stdout");
    converse("metrics");
    for text in [&piped.as_bytes()[piped.rfind("{\"schema_version").unwrap()..], &desk.read("metrics")] {
        let metrics: serde_json::Value = serde_json::from_slice(text).unwrap();
        assert!(metrics["turns"].as_array().unwrap().len() == 3 && metrics["kernels"]["backend"].is_string());
    }
}
