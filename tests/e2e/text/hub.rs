//! `pull` and `hf:`, against a mock of the hub on a loopback port.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};

use assert_cmd::Command;
use serde_json::json;
use sha2::Digest;

use super::checkpoint;
use crate::common::{particle, refusal, stdout};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

#[derive(Default)]
struct Repository {
    files: BTreeMap<String, Vec<u8>>,
    gated: bool,
    /// Connections break at this byte of a file.
    breaks_at: Option<usize>,
    corrupt: bool,
    claimed_size: Option<u64>,
    /// The status and headers of the next answers about files, the last first.
    detours: Vec<String>,
    /// Each file that was asked for, with the bytes wanted.
    downloads: Vec<(String, Range<usize>)>,
}

fn hex(digest: &[u8]) -> String {
    digest.iter().map(|byte| format!("{byte:02x}")).collect()
}

impl Repository {
    /// One file to a page, as a long listing comes in pages.
    fn page(&self, index: usize) -> (String, Vec<u8>) {
        let (path, bytes) = self.files.iter().nth(index).unwrap();
        let object = sha1::Sha1::digest([format!("blob {}\0", bytes.len()).as_bytes(), bytes].concat());
        let size = self.claimed_size.unwrap_or(bytes.len() as u64);
        let mut entry = json!({"type": "file", "path": path, "size": size, "oid": hex(&object)});
        if !path.ends_with(".json") {
            entry["lfs"] = json!({"oid": hex(&sha2::Sha256::digest(bytes))});
        }
        let link = format!("\r\nlink: </tree?cursor={}>; rel=\"next\"", index + 1);
        (format!("200 OK{}", if index + 1 < self.files.len() { &link } else { "" }), json!([entry]).to_string().into())
    }

    fn serve(&mut self, mut stream: TcpStream) {
        let lines = BufReader::new(&stream).lines().map_while(Result::ok);
        let request: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let header = |start: &str| request.iter().find_map(|line| line.strip_prefix(start));
        let target = request[0].split(' ').nth(1).unwrap();
        let mut sent = usize::MAX;
        let (status, body) = if let Some(detour) = self.detours.pop_if(|_| target.contains("/resolve/")) {
            (detour.replace("TARGET", target), Vec::new())
        } else if !target.contains("/owner/repo/") {
            ("401 Unauthorized".into(), Vec::new())
        } else if target.ends_with("/revision/main") {
            ("200 OK".into(), json!({"sha": COMMIT}).to_string().into())
        } else if target.contains("/tree/") {
            self.page(target.split_once("cursor=").map_or(0, |(_, index)| index.parse().unwrap()))
        } else if self.gated && header("authorization: ") != Some("Bearer mock-token") {
            ("401 Unauthorized\r\nx-error-code: GatedRepo".into(), Vec::new())
        } else {
            let path = &target[target.find(COMMIT).unwrap() + COMMIT.len() + 1..];
            let range = header("range: bytes=").and_then(|range| range.split_once('-'));
            let first = range.map_or(0, |(first, _)| first.parse().unwrap());
            let end =
                range.and_then(|(_, last)| last.parse().ok()).map_or(self.files[path].len(), |last: usize| last + 1);
            self.downloads.push((path.into(), first..end));
            let mut body = self.files[path][first..end].to_vec();
            body[0] ^= u8::from(self.corrupt);
            sent = self.breaks_at.map_or(sent, |end| end - first);
            (if range.is_some() { "206 Partial Content" } else { "200 OK" }.into(), body)
        };
        let head = format!("HTTP/1.1 {status}\r\ncontent-length: {}\r\nconnection: close\r\n\r\n", body.len());
        stream.write_all(&[head.as_bytes(), &body[..sent.min(body.len())]].concat()).ok();
    }
}

struct Mock {
    endpoint: String,
    repository: Arc<Mutex<Repository>>,
    home: tempfile::TempDir,
}

impl Mock {
    fn new(files: impl IntoIterator<Item = (String, Vec<u8>)>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let repository = Arc::new(Mutex::new(Repository { files: files.into_iter().collect(), ..Default::default() }));
        let served = repository.clone();
        std::thread::spawn(move || {
            listener.incoming().flatten().for_each(|stream| served.lock().unwrap().serve(stream))
        });
        Self { endpoint, repository, home: tempfile::tempdir().unwrap() }
    }

    fn with_files(names: &[&str]) -> Self {
        Self::new(names.iter().map(|name| (name.to_string(), name.repeat(1000).into())))
    }

    fn with_folder(folder: &Path) -> Self {
        let files = fs::read_dir(folder).unwrap().flatten();
        Self::new(files.map(|file| (file.file_name().into_string().unwrap(), fs::read(file.path()).unwrap())))
    }

    fn repository(&self) -> MutexGuard<'_, Repository> {
        self.repository.lock().unwrap()
    }

    fn command(&self, line: &str) -> Command {
        let mut command = particle();
        command.env("HF_ENDPOINT", &self.endpoint).env("HF_HOME", self.home.path()).env("NO_PROXY", "*");
        command.env("PARTICLE_CACHE_DIR", self.home.path().join("particle"));
        command.env_remove("HF_TOKEN").env_remove("HF_HUB_CACHE").env_remove("HF_HUB_OFFLINE").args(line.split(' '));
        command.env_remove("HF_HUB_DISABLE_IMPLICIT_TOKEN");
        command
    }

    fn pull(&self, name: &str) -> PathBuf {
        stdout(&mut self.command(&format!("pull {name}"))).trim_end().into()
    }
}

#[test]
fn all_shards_of_the_chosen_type_land_in_the_standard_cache() {
    let shards = ["q8/m-Q8_0-00001-of-00002.gguf", "q8/m-Q8_0-00002-of-00002.gguf"];
    let mock = Mock::with_files(&[shards[0], shards[1], "m-Q4_K_M.gguf"]);
    let cache = mock.home.path().join("hub/models--owner--repo");
    let snapshot = cache.join("snapshots").join(COMMIT);
    assert_eq!(mock.pull("hf:owner/repo:q8_0"), snapshot.join(shards[0]));
    assert_eq!(fs::read_to_string(snapshot.join(shards[1])).unwrap(), shards[1].repeat(1000));
    assert_eq!(fs::read_to_string(cache.join("refs/main")).unwrap(), COMMIT);
    assert!(cache.join("blobs").join(hex(&sha2::Sha256::digest(shards[1].repeat(1000)))).is_file());
    mock.repository().downloads.clear();
    mock.pull("owner/repo:Q8_0");
    assert_eq!(mock.repository().downloads, []);
    assert!(refusal(&mut mock.command("pull owner/repo:IQ1_S")).contains("m-Q4_K_M.gguf"));
}

#[test]
fn a_broken_download_resumes_where_it_stopped() {
    let mock = Mock::with_files(&["m.gguf"]);
    mock.repository().breaks_at = Some(2500);
    assert!(refusal(&mut mock.command("pull owner/repo")).contains("stopped at 2500 of 6000 bytes"));
    mock.repository().breaks_at = None;
    assert_eq!(fs::read_to_string(mock.pull("owner/repo")).unwrap(), "m.gguf".repeat(1000));
    assert_eq!(mock.repository().downloads.last().unwrap().1, 2500..6000);
}

#[test]
fn a_wrong_checksum_is_refused_and_not_kept() {
    let mock = Mock::with_files(&["m.gguf"]);
    mock.repository().corrupt = true;
    assert!(refusal(&mut mock.command("pull owner/repo")).contains("checksum"));
    mock.repository().corrupt = false;
    assert_eq!(fs::read_to_string(mock.pull("owner/repo")).unwrap(), "m.gguf".repeat(1000));
}

#[test]
fn gated_missing_and_oversized_repositories_are_explained() {
    let mock = Mock::with_files(&["m.gguf"]);
    assert!(refusal(&mut mock.command("pull hf:owner/other")).contains("hf:owner/other: not found"));
    assert!(refusal(&mut mock.command("pull hf:repo")).contains("expected hf:OWNER/REPO"));
    mock.repository().claimed_size = Some(1 << 60);
    assert!(refusal(&mut mock.command("pull owner/repo")).contains("not enough disk space"));
    mock.repository().claimed_size = None;
    mock.repository().gated = true;
    assert!(refusal(&mut mock.command("pull owner/repo")).contains("gated"));
    mock.command("pull owner/repo").env("HF_TOKEN", "mock-token").assert().success();
}

#[test]
fn a_checkpoint_is_converted_on_first_use_and_then_runs_offline() {
    let folder = tempfile::tempdir().unwrap();
    checkpoint::write("sarvam_moe", folder.path());
    let mock = Mock::with_folder(folder.path());
    let run = |model: &str| mock.command(&format!("run --model {model} --prompt Hi --max-new 8"));
    assert!(refusal(run("hf:owner/repo").env("HF_HUB_OFFLINE", "1")).contains("HF_HUB_OFFLINE"));
    let first = stdout(&mut run("hf:owner/repo"));
    assert_eq!(stdout(run("hf:owner/repo").env("HF_HUB_OFFLINE", "1")), first);
    run("hf:owner/repo:Q2_K").env("HF_HUB_OFFLINE", "1").assert().success();
}

#[test]
fn an_unsupported_checkpoint_is_refused_before_its_weights_are_fetched() {
    let mock = Mock::with_files(&["model.safetensors", "tokenizer.json", "tokenizer_config.json"]);
    mock.repository().files.insert("config.json".into(), br#"{"model_type": "bert"}"#.into());
    assert!(refusal(&mut mock.command("pull owner/repo")).contains("model_type `bert`"));
    assert_eq!(mock.repository().downloads, [("config.json".to_owned(), 0..22)]);
}

/// A GGUF whose header takes several requests.
fn gguf() -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    checkpoint::write("llama", folder.path());
    fs::write(folder.path().join("chat_template.jinja"), " ".repeat(100_000)).unwrap();
    particle().current_dir(&folder).args("convert --source . --output m.gguf --type F32".split(' ')).assert().success();
    fs::read(folder.path().join("m.gguf")).unwrap()
}

#[test]
fn a_gguf_that_cannot_run_is_refused_by_its_header() {
    let good = gguf();
    // The key, then the bytes from its end to the one to change: a string's type and length, or a tensor's shape.
    for (key, gap, cause) in [("general.architecture", 12, "lama`"), ("token_embd.weight", 20, "IQ1_S")] {
        let mut bytes = good.clone();
        let at = bytes.windows(key.len()).position(|window| window == key.as_bytes()).unwrap();
        bytes[at + key.len() + gap] = 19;
        let mock = Mock::new([("m.gguf".into(), bytes)]);
        let message = refusal(&mut mock.command("pull owner/repo"));
        assert!(message.contains("hf:owner/repo/m.gguf") && message.contains(cause), "{message}");
        assert_eq!(Vec::from_iter(mock.repository().downloads.iter().map(|it| it.1.end)), [64 << 10, 256 << 10]);
    }
}

#[test]
fn a_truncated_blob_is_mended_on_use() {
    let bytes = gguf();
    let mock = Mock::new([("m-Q4_K_M.gguf".into(), bytes.clone())]);
    let path = mock.pull("owner/repo");
    let tokenize = || mock.command("tokenize --prompt a --model hf:owner/repo");
    for (left, first) in [(&bytes[..300_000], 300_000), (b"not the start", 0)] {
        fs::write(&path, left).unwrap();
        assert!(refusal(tokenize().env("HF_HUB_OFFLINE", "1")).contains("m-Q4_K_M.gguf"));
        tokenize().assert().success();
        assert!(fs::read(&path).unwrap() == bytes);
        assert_eq!(mock.repository().downloads.last().unwrap().1, first..bytes.len());
    }
    mock.repository().downloads.clear();
    tokenize().assert().success();
    assert_eq!(mock.repository().downloads, []);
}

#[test]
fn a_busy_hub_is_asked_again_but_not_for_ever() {
    let mock = Mock::with_files(&["m.gguf"]);
    mock.repository().detours = vec!["503 Unavailable\r\nretry-after: 0".into(); 5];
    assert!(refusal(&mut mock.command("pull owner/repo")).contains("answered 503"));
    mock.repository().detours = vec!["429 Too Many Requests\r\nratelimit: \"resolvers\";r=0;t=3600".into()];
    assert!(refusal(&mut mock.command("pull owner/repo")).contains("try again in 3600 s"));
    mock.repository().detours = vec!["502 Bad Gateway".into(), "429 Too Many Requests\r\nretry-after: 0".into()];
    mock.pull("owner/repo");
}

#[test]
fn the_token_follows_a_redirect_only_to_the_same_server() {
    let mock = Mock::with_files(&["m.gguf"]);
    let storage = Mock::with_files(&["m.gguf"]);
    storage.repository().gated = true;
    mock.repository().gated = true;
    mock.repository().detours = vec![format!("302 Found\r\nlocation: {}TARGET", storage.endpoint)];
    assert!(refusal(mock.command("pull owner/repo").env("HF_TOKEN", "mock-token")).contains("gated"));
    mock.repository().detours = vec!["307 Temporary Redirect\r\nlocation: TARGET".into()];
    mock.command("pull owner/repo").env("HF_TOKEN", "mock-token").assert().success();
}

#[test]
fn the_cache_is_where_huggingface_hub_puts_it() {
    let mock = Mock::with_files(&["m.gguf"]);
    let home = mock.home.path();
    for (name, value, folder) in [
        ("HF_HOME", "~/a", "a/hub"),
        ("HF_HUB_CACHE", "${HOME}/b", "b"),
        ("HUGGINGFACE_HUB_CACHE", "$HOME/c", "c"),
        ("XDG_CACHE_HOME", "~/d", "d/huggingface/hub"),
    ] {
        let mut command = mock.command("pull owner/repo");
        let path = stdout(command.current_dir(home).env("HOME", home).env_remove("HF_HOME").env(name, value));
        assert!(Path::new(&path).starts_with(home.join(folder).join("models--owner--repo")), "{path}");
    }
}
