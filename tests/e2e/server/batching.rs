//! Other requests, the prefix cache and a lack of memory change nothing in a reply.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};

use super::client::{COMPLETIONS, Client, Response, completion, prompt, with};
use super::process::Process;
use crate::common::{particle, refusal};

fn cached(reply: &Value) -> u64 {
    reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap()
}

fn together(client: Client, requests: &[Value]) -> Vec<Value> {
    let streams = Vec::from_iter(requests.iter().map(|request| client.begin(COMPLETIONS, request)));
    streams.into_iter().map(|stream| Response::read(stream).json()).collect()
}

fn choices(replies: &[Value]) -> Vec<&Value> {
    replies.iter().map(|reply| reply.get("choices").unwrap_or_else(|| panic!("{reply}"))).collect()
}

#[test]
fn each_request_gets_what_it_would_get_alone() {
    let request = |index: usize| {
        let shared = if index % 4 == 3 { Vec::new() } else { prompt(0, 150) };
        let extra = [
            json!({}),
            json!({"temperature": 1, "seed": index}),
            json!({"echo": index == 2}),
            json!({"logprobs": null}),
        ];
        with(&completion(&[shared, prompt(1 + index, 20 + index)].concat(), 3 + index), extra[index % 4].clone())
    };
    let requests = Vec::from_iter((0..8).map(request));
    for model in ["tiny --expert-cache-slots 8", "tiny-qwen35moe", "tiny-gpt-oss"] {
        let alone = Process::start(&format!("--model synth:{model} --prefix-cache 0"));
        let expected = Vec::from_iter(requests.iter().map(|request| alone.client.ok(COMPLETIONS, request)));
        assert!(expected.iter().all(|reply| cached(reply) == 0));
        let server = Process::start(&format!("--model synth:{model} --prompt-chunk 37 --parallel 5"));
        for round in 0..2 {
            let replies = together(server.client, &requests);
            assert_eq!(choices(&replies), choices(&expected), "{model}");
            // But for a short rest, the shared prefix is computed once, or twice if the model cannot be rewound to its end.
            let reusers = replies.iter().filter(|reply| cached(reply) > 150 - 32).count();
            assert!(reusers >= [3, 5][round], "{model}: {reusers} in round {round}");
        }
    }
}

#[test]
fn a_streamed_model_takes_waiting_prompts_in_one_step() {
    let server = Process::start("--model synth:tiny --expert-cache-slots 6");
    let prompts = Vec::from_iter((0..100).map(|seed| prompt(seed, 5)));
    server.client.ok(COMPLETIONS, &json!({"prompt": prompts, "max_tokens": 1, "echo": true, "logprobs": 1}));
    server.client.wait_for("requests_running", 0);
    assert_eq!(server.client.metric("steps_total"), 1);
}

#[test]
fn a_reply_that_loses_its_memory_is_computed_again() {
    // The least memory that the plan takes leaves room for few positions more than one context.
    let flags = "--model synth:tiny --max-context 1024 --kv-type f32 --prefill-chunk 64";
    let tight = format!("serve --port 0 --backend cpu --threads 1 {flags} --memory 1MiB");
    let message = refusal(particle().args(tight.split(' ')));
    let least = message.rsplit("at least ").next().unwrap().replace([' ', '\n'], "");
    let requests = Vec::from_iter((0..3).map(|seed| completion(&prompt(seed, 10), 480)));
    let server = Process::start(&format!("{flags} --memory {least}"));
    let replies = together(server.client, &requests);
    let roomy = Process::start(flags);
    assert!(choices(&replies) == choices(&together(roomy.client, &requests)));
    assert!(server.client.metric("preemptions_total") > 0);
}

#[test]
fn a_long_prompt_outlasts_a_restart() {
    for model in ["tiny", "tiny-qwen35moe"] {
        let home = tempfile::tempdir().unwrap();
        let folder = home.path().join("prefixes");
        let files = || Vec::from_iter(fs::read_dir(&folder).unwrap().map(|file| file.unwrap().path()));
        let ask = |flags: &str, seed| {
            let server =
                Process::start(&format!("--model synth:{model} --prefix-cache-dir {}{flags}", folder.display()));
            let reply = server.client.ok(COMPLETIONS, &completion(&prompt(seed, 300), 4));
            server.terminate();
            (reply, server.finish())
        };
        let (first, _) = ask("", 1);
        let [file] = &files()[..] else { panic!("{:?}", files()) };
        let modes = [&folder, file].map(|path| path.metadata().unwrap().permissions().mode() & 0o777);
        assert_eq!(modes, [0o700, 0o600]);
        let (again, log) = ask("", 1);
        assert!(again["choices"] == first["choices"] && cached(&again) >= 292 && log.is_empty(), "{again} {log}");

        let mut bytes = fs::read(file).unwrap();
        let size = bytes.len();
        bytes[size / 2] ^= 1;
        fs::write(file, bytes).unwrap();
        let (afresh, log) = ask("", 1);
        assert!(afresh["choices"] == first["choices"] && cached(&afresh) == 0 && log.contains("damaged"), "{log}");
        if model == "tiny" {
            assert_eq!(cached(&ask(" --kv-type q8_0", 1).0), 0);
            ask(&format!(" --prefix-cache-dir-size {}", size * 5 / 4), 2);
            assert!(files().len() == 1 && !file.exists());
        }
    }
}
