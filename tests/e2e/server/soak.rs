//! Many clients at once, some of them rude, on a model whose reads fail.

use std::io::Read;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use particle_engine::experts::source::{ExpertId, Extent, Files, Source};
use particle_engine::settings::Io;
use particle_engine::synth::Preset;
use particle_engine::{Error, Model, Result, Runner, Settings, Size, Tokenizer};
use particle_server::{Caching, Options, Server};
use serde_json::{Value, json};

use super::client::{COMPLETIONS, Client, completion, joined, prompt, with};

const KINDS: usize = 37;
const MEMORY: Size = Size(128 << 20);

/// Of every `period` reads, one fails. Zero lets all succeed.
struct Flaky {
    files: Files,
    reads: AtomicUsize,
    period: Arc<AtomicUsize>,
}

impl Source for Flaky {
    fn read(&self, id: ExpertId, extent: &Extent, out: &mut [u8]) -> Result<&'static str> {
        if self.reads.fetch_add(1, SeqCst).checked_rem(self.period.load(SeqCst)) == Some(0) {
            out.fill(0xff);
            return Err(Error::io("flaky", std::io::Error::other("a planted fault")));
        }
        self.files.read(id, extent, out)
    }

    fn io(&self) -> Io {
        self.files.io()
    }
}

/// Runs a server in this process while `clients` does.
fn with_server(clients: impl FnOnce(Client, &AtomicUsize)) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("tiny.gguf");
    Preset::named("tiny").unwrap().write(&path, 1, &mut |_, _, _| {}).unwrap();
    let options =
        Options { caching: Caching { memory: Some(Size(2 << 20)), ..Caching::default() }, ..Options::default() };
    let server = Server::bind(([127, 0, 0, 1], 0).into(), options).unwrap();
    let client = Client(server.address());
    let period = Arc::new(AtomicUsize::new(0));
    let stop = Arc::new(AtomicBool::new(false));
    let thread = std::thread::spawn({
        let period = period.clone();
        let stop = stop.clone();
        move || serve(server, &path, period, stop)
    });
    clients(client, &period);
    stop.store(true, SeqCst);
    thread.join().unwrap().unwrap();
}

fn serve(server: Server, path: &Path, period: Arc<AtomicUsize>, stop: Arc<AtomicBool>) -> Result<()> {
    let model = Model::open(path)?;
    let tokenizer = Tokenizer::from_gguf(&model.gguf)?;
    let mut settings = Settings::default();
    let pairs = [("backend", "cpu"), ("threads", "1"), ("expert-cache-slots", "8"), ("memory", &MEMORY.0.to_string())];
    settings.apply(&pairs.map(|(name, value)| (name.to_string(), value.to_string())))?;
    let runner = Runner::with_source(model, &settings, |model| {
        Ok(Arc::new(Flaky { files: Files::open(model, Io::Buffered)?, reads: AtomicUsize::new(0), period }))
    })?;
    server.run(runner, tokenizer, stop)
}

fn request(kind: usize) -> Value {
    let extra = json!({"temperature": kind % 2, "seed": kind, "echo": kind.is_multiple_of(3)});
    with(&completion(&[prompt(kind % 4, 6), prompt(kind, 1 + kind % 5)].concat(), 1 + kind % 6), extra)
}

/// Returns the peak memory after each half of the requests.
fn soak(requests: usize) -> Vec<Size> {
    let mut peaks = Vec::new();
    with_server(|client, period| {
        let expected = Vec::from_iter((0..KINDS).map(|kind| client.ok(COMPLETIONS, &request(kind))["choices"].take()));
        // With every read failing, a request fails too, and leaves nothing behind.
        period.store(1, SeqCst);
        let failed = client.post(COMPLETIONS, &completion(&prompt(50, 40), 2));
        assert!(failed.status == 500 && failed.body.contains("a planted fault"), "{failed:?}");
        period.store(307, SeqCst);
        let one = |number: usize| {
            let request = request(number % KINDS);
            let expected = &expected[number % KINDS];
            match number % 10 {
                0 => drop(client.begin(COMPLETIONS, &request)),
                1 => client
                    .begin(COMPLETIONS, &with(&request, json!({"stream": true, "max_tokens": 999})))
                    .read_exact(&mut [0; 400])
                    .unwrap(),
                2 => assert_eq!(client.post(COMPLETIONS, &&request.to_string()[..number % 60]).status, 400),
                3..6 => {
                    assert_eq!(joined(&client.stream(COMPLETIONS, &request), "/choices/0/text"), expected[0]["text"])
                }
                _ => assert_eq!(client.ok(COMPLETIONS, &request)["choices"], *expected),
            }
        };
        for _ in 0..2 {
            std::thread::scope(|scope| {
                for first in 0..64 {
                    scope.spawn(move || (first..requests / 2).step_by(64).for_each(one));
                }
            });
            client.wait_for("requests_running", 0);
            peaks.push(Size(client.metric("peak_memory_bytes") as u64));
        }
        let [failures, abandoned] = ["failed_steps_total", "abandoned_total"].map(|name| client.metric(name));
        eprintln!("{failures} failed steps, {abandoned} abandoned choices, peaks of {} and {}", peaks[0], peaks[1]);
        assert!(failures > 3 && abandoned > 0);
    });
    peaks
}

#[test]
fn rude_clients_and_failing_reads_harm_no_other_request() {
    soak(400);
}

#[test]
#[ignore = "takes minutes, and measures the memory of the whole process"]
fn memory_stays_flat_over_ten_thousand_requests() {
    let peaks = soak(10_000);
    assert!(peaks[1] <= MEMORY && peaks[1].0 < peaks[0].0 + (4 << 20));
}
