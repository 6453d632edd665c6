//! Who may call, the limits, and how the server stops.

use std::io::Read;

use serde_json::json;

use super::client::{COMPLETIONS, Response, completion, with};
use super::process::Process;
use crate::common::{particle, refusal};

#[test]
fn strangers_are_refused() {
    let mut open = particle();
    open.env_remove("PARTICLE_API_KEY").args("serve --model absent.gguf --host 0.0.0.0 --port 0".split(' '));
    assert!(refusal(&mut open).contains("needs an API key"));

    let server =
        Process::start("--model synth:tiny --api-key sesame --allow-host box.test --allow-origin http://ui.test");
    let client = server.client;
    let get = |headers: &str| client.get_with("/v1/models", &format!("{headers}\r\nAuthorization: Bearer sesame"));
    let cases = [
        ("Host: localhost:1", 200),
        ("Host: [::1]:1", 200),
        ("Host: box.test", 200),
        ("Host: localhost.other.test", 403),
        ("Accept: */*", 403),
        ("Host: localhost:1\r\nOrigin: http://localhost:2", 403),
        ("Host: localhost\r\nOrigin: null", 403),
    ];
    for (headers, status) in cases {
        assert_eq!(get(headers).status, status, "{headers}");
    }
    assert!(
        get("Host: localhost\r\nOrigin: http://ui.test").head.contains("access-control-allow-origin: http://ui.test")
    );
    assert_eq!(client.get_with("/metrics", "Host: localhost\r\nAuthorization: Bearer sesam").status, 401);
    assert_eq!([client.post(COMPLETIONS, &"{}").status, client.get("/health").status], [401, 200]);
}

#[test]
fn what_is_too_large_or_too_slow_is_refused() {
    let server = Process::start("--model synth:tiny");
    let client = server.client;
    let refuses = |body: String, status, cause: &str| {
        let response = client.post(COMPLETIONS, &body);
        assert!(response.status == status && response.body.contains(cause), "{response:?}");
    };
    refuses(" ".repeat(5 << 20), 413, "4 MiB");
    refuses("[".repeat(100_000), 400, "nested");
    refuses(format!("[{}0]", "0,".repeat(1 << 19)), 400, "values");
    refuses("{\"prompt\":".into(), 400, "is not JSON");
    assert_eq!(client.get_with("/health", &format!("Host: localhost\r\nX: {}", "a".repeat(65 << 10))).status, 431);
    assert_eq!([client.get("/nothing").status, client.get(COMPLETIONS).status], [404, 405]);

    let impatient = Process::start("--model synth:tiny --client-timeout 1");
    let half_body =
        impatient.client.connect("POST /tokenize HTTP/1.0\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{");
    let mut half_head = impatient.client.connect("POST /tokenize HTTP/1.0\r\nHo");
    assert_eq!(Response::read(half_body).status, 408);
    half_head.read_to_end(&mut Vec::new()).unwrap();
}

#[test]
fn a_client_that_leaves_frees_its_place_and_sigterm_drains() {
    let server = Process::start("--model synth:tiny --max-queue 1 --max-context 32768");
    let client = server.client;
    for (left, stream) in [(1, false), (2, true)] {
        let endless = client.begin(COMPLETIONS, &with(&completion(&[5], 32000), json!({"stream": stream})));
        client.wait_for("requests_running", 1);
        assert_eq!(client.post(COMPLETIONS, &completion(&[5], 1)).status, 429);
        drop(endless);
        client.wait_for("abandoned_total", left);
        client.ok(COMPLETIONS, &completion(&[5], 1));
        client.wait_for("requests_running", 0);
    }
    let mut last =
        client.begin(COMPLETIONS, &json!({"prompt": "secret", "max_tokens": 200, "ignore_eos": true, "stream": true}));
    last.peek(&mut [0]).unwrap();
    server.terminate();
    let mut text = String::new();
    last.read_to_string(&mut text).unwrap();
    assert!(text.contains("\"finish_reason\":\"length\"") && text.ends_with("[DONE]\n\n"));
    assert_eq!(server.finish(), "");
}
