//! The forms of requests and replies.

use std::fs;

use serde_json::{Value, json};

use super::client::{CHAT, COMPLETIONS, completion, joined, prompt, with};
use super::process::Process;
use crate::common::{particle, stdout};
use crate::text::checkpoint;

fn hello() -> Value {
    json!({"model": "any", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 24})
}

#[test]
fn a_chat_is_what_run_gives_whole_or_streamed() {
    let server = Process::start("--model synth:tiny");
    let client = server.client;
    let sampling = json!({"temperature": 0.8, "top_k": 30, "top_p": 0.9, "seed": 5, "frequency_penalty": 0.5});
    let request = with(&with(&hello(), sampling), json!({"logprobs": true, "top_logprobs": 2}));
    let whole = client.ok(CHAT, &request);
    let content = whole["choices"][0]["message"]["content"].as_str().unwrap();
    let flags = "--backend cpu --prompt Hello --max-new 24 --temperature 0.8 --top-k 30 --top-p 0.9 --seed 5";
    let run = stdout(particle().args(format!("run --model synth:tiny --frequency-penalty 0.5 {flags}").split(' ')));
    assert_eq!(format!("{content}\n"), run);
    assert_eq!(whole["choices"][0]["logprobs"]["content"][3]["top_logprobs"].as_array().unwrap().len(), 2);

    let chunks = client.stream(CHAT, &request);
    let [first, .., last, usage] = &chunks[..] else { panic!("{chunks:?}") };
    assert_eq!(joined(&chunks, "/choices/0/delta/content"), content);
    assert_eq!(first["choices"][0]["delta"]["role"], "assistant");
    assert_eq!(last["choices"][0]["finish_reason"], whole["choices"][0]["finish_reason"]);
    assert_eq!(usage["usage"]["total_tokens"], whole["usage"]["total_tokens"]);

    let stop = String::from_iter(content.chars().skip(6).take(5));
    let stopped = client.stream(CHAT, &with(&request, json!({"stop": [stop]})));
    assert_eq!(joined(&stopped, "/choices/0/delta/content"), content.split(&stop).next().unwrap());
    assert_eq!(joined(&stopped, "/choices/0/finish_reason"), "stop");
    let two = client.ok(CHAT, &with(&request, json!({"n": 2})));
    assert!(two["choices"][0] == whole["choices"][0] && two["choices"][1]["message"]["content"] != content);
    assert_eq!(client.get("/v1/models").json()["data"][0]["id"], whole["model"]);
}

#[test]
fn prompts_are_scored_as_lm_eval_asks() {
    let server = Process::start("--model synth:tiny");
    let client = server.client;
    assert_eq!(client.get("/tokenizer_info").json()["eos_token"], "</s>");
    let tokens = client.ok("/tokenize", &json!({"prompt": "the río", "add_special_tokens": false}))["tokens"].take();
    assert_eq!(client.ok("/detokenize", &json!({"tokens": tokens}))["prompt"], "the río");

    // A reply's log-probabilities come back when it is scored as a prompt.
    let forced = with(&completion(&prompt(1, 9), 3), json!({"logit_bias": {"300": 100}}));
    let generated = client.ok(COMPLETIONS, &forced)["choices"][0]["logprobs"].take();
    let ids = [prompt(1, 9), vec![300; 3]].concat();
    let score = |prompt| json!({"prompt": prompt, "temperature": 0, "max_tokens": 1, "logprobs": 1, "seed": 1234, "echo": true});
    let flat = client.ok(COMPLETIONS, &score(json!(ids)))["choices"][0].take();
    for key in ["tokens", "token_logprobs", "top_logprobs"] {
        assert_eq!(flat["logprobs"][key].as_array().unwrap()[9..12], generated[key].as_array().unwrap()[..]);
    }
    let logprobs = flat["logprobs"]["token_logprobs"].as_array().unwrap();
    assert!(logprobs.len() == 13 && logprobs[0].is_null());
    let nested = client.ok(COMPLETIONS, &score(json!([ids, [7], prompt(2, 70)])));
    assert_eq!((&nested["choices"][0], &nested["usage"]["prompt_tokens"]), (&flat, &json!(83)));
    let echoed = client.ok(COMPLETIONS, &json!({"prompt": ["the river"], "echo": true, "max_tokens": 0}));
    assert_eq!(echoed["choices"][0]["text"], "the river");
}

#[test]
fn a_bad_or_unsupported_field_is_named() {
    let server = Process::start("--model synth:tiny --max-context 256");
    let schema = |schema| json!({"type": "json_schema", "json_schema": {"name": "it", "schema": schema}});
    let image = json!([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]);
    let doubled = |at: usize| json!({"allOf": vec![json!({"$ref": format!("#/parts/{at}")}); 2]});
    let chain = |len| json!({"$ref": "#/parts/0", "parts": Value::from_iter((1..len).map(doubled))});
    let chats = [
        ("response_format", schema(chain(250))),
        ("response_format", schema(chain(300))),
        (
            "response_format",
            schema(json!({"items": {"required": Value::from_iter((0..300).map(|at| at.to_string()))}})),
        ),
        ("temperature", json!("hot")),
        ("top_p", json!(1.5)),
        ("n", json!(0)),
        ("seed", json!(0.5)),
        ("stop", json!([1])),
        ("logit_bias", json!({"512": 1})),
        ("top_logprobs", json!(2)),
        ("mirostat", json!(2)),
        ("modalities", json!(["audio"])),
        ("messages", json!([])),
        ("messages", image),
        ("messages", json!([{"role": "user", "content": "x".repeat(2000)}])),
        ("tools", json!([{"type": "function", "function": {"name": "f"}}])),
        ("tool_choice", json!("required")),
        ("response_format", schema(json!({"type": "nonsense"}))),
        ("response_format", schema(json!({"$ref": "other.json"}))),
        ("response_format", schema(json!({"const": "x".repeat(70_000)}))),
    ];
    let texts =
        [("prompt", json!([])), ("prompt", json!([[1], [512]])), ("prompt", json!([-1])), ("suffix", json!("a"))];
    let chats = chats.map(|case| (CHAT, hello(), case));
    for (path, base, (name, value)) in
        chats.into_iter().chain(texts.map(|case| (COMPLETIONS, json!({"prompt": "a"}), case)))
    {
        let response = server.client.post(path, &with(&base, json!({name: value})));
        assert_eq!((response.status, &response.json()["error"]["param"]), (400, &json!(name)), "{response:?}");
    }
    server.client.ok(CHAT, &with(&hello(), json!({"user": "me", "audio": null, "store": false, "seed": -1})));
}

#[test]
fn schemas_tool_calls_and_reasoning_come_back_apart() {
    let folder = tempfile::tempdir().unwrap();
    let model = checkpoint::model("qwen3_moe", "Q8_0", folder.path());
    let template = "{{ tools | tojson if tools }}{% for m in messages %}{{ m.content }}{% for call in m.tool_calls or [] %}\
        <tool_call>{{ call.function.arguments.city }}{% endfor %}{% endfor %}{{ '<think>' if enable_thinking else '</think>' }}";
    let source = folder.path().join("qwen3_moe");
    fs::write(source.join("chat_template.jinja"), template).unwrap();
    let server = Process::start(&format!("--model {} --tokenizer {}", model.display(), source.display()));
    let client = server.client;
    let base = with(&hello(), json!({"max_tokens": 200, "seed": 1}));
    let properties = json!({"city": {"enum": ["Pune"]}, "hot": {"type": "boolean"}});
    let schema =
        json!({"type": "object", "properties": properties, "required": ["city", "hot"], "additionalProperties": false});
    let conforms = |text: &Value| {
        let value: Value = serde_json::from_str(text.as_str().unwrap()).unwrap();
        value["city"] == "Pune" && value["hot"].is_boolean()
    };

    let format = json!({"type": "json_schema", "json_schema": {"name": "it", "schema": schema}});
    let answer = client.ok(CHAT, &with(&base, json!({"response_format": format})))["choices"][0].take();
    assert!(conforms(&answer["message"]["content"]) && answer["finish_reason"] == "stop", "{answer}");

    let tools = json!([{"type": "function", "function": {"name": "weather", "parameters": schema}}]);
    let request = with(&base, json!({"tools": tools, "tool_choice": "required"}));
    let choice = client.ok(CHAT, &request)["choices"][0].take();
    let call = &choice["message"]["tool_calls"][0];
    assert!(conforms(&call["function"]["arguments"]) && choice["finish_reason"] == "tool_calls", "{choice}");
    let chunks = client.stream(CHAT, &request);
    assert_eq!(joined(&chunks, "/choices/0/delta/tool_calls/0/function/name"), "weather");
    assert_eq!(joined(&chunks, "/choices/0/delta/tool_calls/0/function/arguments"), call["function"]["arguments"]);
    let result = json!({"role": "tool", "tool_call_id": call["id"], "content": "31"});
    let messages = json!([base["messages"][0], choice["message"], result]);
    let next = client.ok(CHAT, &json!({"messages": messages, "max_tokens": 1}));
    let rendered = json!({"prompt": "Hello<tool_call>Pune31</think>", "add_special_tokens": false});
    assert_eq!(next["usage"]["prompt_tokens"], client.ok("/tokenize", &rendered)["count"]);

    let thought = client.ok(CHAT, &with(&hello(), json!({"reasoning_effort": "low", "seed": 1})))["choices"][0].take();
    assert!(thought["message"]["reasoning_content"].is_string() && thought["message"]["content"] == "", "{thought}");
}
