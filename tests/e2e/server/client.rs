//! A client that can also misbehave. It speaks HTTP/1.0, so a reply ends with its connection.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

pub const CHAT: &str = "/v1/chat/completions";
pub const COMPLETIONS: &str = "/v1/completions";
/// Only a server that hangs takes this long.
const PATIENCE: Duration = Duration::from_secs(180);

#[derive(Clone, Copy)]
pub struct Client(pub SocketAddr);

#[derive(Debug)]
pub struct Response {
    pub status: u16,
    pub head: String,
    pub body: String,
}

impl Response {
    pub fn read(mut stream: TcpStream) -> Response {
        let mut text = String::new();
        stream.read_to_string(&mut text).unwrap();
        let (head, body) = text.split_once("\r\n\r\n").unwrap();
        Response { status: head[9..12].parse().unwrap(), head: head.into(), body: body.into() }
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap()
    }

    /// The chunks of a stream.
    pub fn chunks(&self) -> Vec<Value> {
        let events = self.body.strip_suffix("data: [DONE]\n\n").unwrap().lines();
        events.filter_map(|line| line.strip_prefix("data: ")).map(|data| serde_json::from_str(data).unwrap()).collect()
    }
}

/// The strings at `pointer` in each chunk, joined.
pub fn joined(chunks: &[Value], pointer: &str) -> String {
    chunks.iter().filter_map(|chunk| chunk.pointer(pointer)?.as_str()).collect()
}

/// `base` with the fields of `more`.
pub fn with(base: &Value, more: Value) -> Value {
    base.as_object().unwrap().iter().chain(more.as_object().unwrap()).map(|(key, value)| (key, value.clone())).collect()
}

/// Token IDs that any tiny model has, and that differ from the start for each `seed` below 400.
pub fn prompt(seed: usize, len: usize) -> Vec<usize> {
    (0..len).map(|at| 100 + (seed + at * (at + 7 + seed)) % 401).collect()
}

/// A completion that shows every bit of its tokens' logits.
pub fn completion(prompt: &[usize], max_tokens: usize) -> Value {
    json!({"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "logprobs": 1, "ignore_eos": true})
}

impl Client {
    pub fn connect(self, bytes: &str) -> TcpStream {
        let mut stream = TcpStream::connect(self.0).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.write_all(bytes.as_bytes()).unwrap();
        stream
    }

    pub fn begin(self, path: &str, body: &impl ToString) -> TcpStream {
        let body = body.to_string();
        self.connect(&format!(
            "POST {path} HTTP/1.0\r\nHost: {}\r\nContent-Length: {}\r\n\r\n{body}",
            self.0,
            body.len()
        ))
    }

    pub fn post(self, path: &str, body: &impl ToString) -> Response {
        Response::read(self.begin(path, body))
    }

    pub fn ok(self, path: &str, body: &Value) -> Value {
        let response = self.post(path, body);
        assert_eq!(response.status, 200, "{}", response.body);
        response.json()
    }

    pub fn stream(self, path: &str, body: &Value) -> Vec<Value> {
        self.post(path, &with(body, json!({"stream": true, "stream_options": {"include_usage": true}}))).chunks()
    }

    pub fn get_with(self, path: &str, headers: &str) -> Response {
        Response::read(self.connect(&format!("GET {path} HTTP/1.0\r\n{headers}\r\n\r\n")))
    }

    pub fn get(self, path: &str) -> Response {
        self.get_with(path, "Host: localhost")
    }

    pub fn metric(self, name: &str) -> usize {
        let text = self.get("/metrics").body;
        text.lines().find_map(|line| line.strip_prefix(&format!("particle_{name} "))).unwrap().parse().unwrap()
    }

    pub fn wait_for(self, metric: &str, value: usize) {
        let start = Instant::now();
        while self.metric(metric) != value {
            assert!(start.elapsed() < PATIENCE, "{metric} never became {value}");
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}
