//! `experiment`, `compare`, `report`, `doctor` and `cache-sim`, through the binary.

mod axes;
mod builds;
mod changes;
mod experiment;
mod families;
mod figures;
mod machine;
mod parity;
mod peers;
mod quality;
mod report;
mod timing;
mod tune;

use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;

const PARTICLE: &str = env!("CARGO_BIN_EXE_particle");
/// The start of an experiment that is over in a moment. `{}` takes further top-level keys.
const BRIEF: &str =
    "model = 'synth:tiny'\nwarmup = 0\ncontrol = false\n{}\n[workload]\nprompt-tokens = 6\ndecode-tokens = 4\n";

/// A folder to work in, with a cache of its own.
struct Lab(tempfile::TempDir);

struct Ran {
    status: Option<i32>,
    stdout: String,
    stderr: String,
}

impl Lab {
    fn new() -> Self {
        // Not the system's temporary folder, which may live in memory and so have no cold starts.
        Self(tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), contents).unwrap();
    }

    fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap()
    }

    fn script(&self, name: &str, body: &str) {
        self.write(name, format!("#!/bin/sh\n{body}\n"));
        std::fs::set_permissions(self.path(name), std::fs::Permissions::from_mode(0o755)).unwrap();
    }

    fn command(&self, line: &str) -> Command {
        let mut command = Command::new(PARTICLE);
        command.args(line.split_whitespace()).current_dir(self.0.path());
        command.env("PARTICLE_CACHE_DIR", self.path("cache")).env_remove("PARTICLE_MODEL_PATH");
        command
    }

    fn run(&self, line: &str) -> Ran {
        let output = self.command(line).output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Ran { status: output.status.code(), stdout, stderr }
    }

    /// Writes test.toml: a brief experiment with these top-level keys and sections.
    fn plan(&self, keys: &str, sections: &str) {
        self.write("test.toml", BRIEF.replace("{}", keys) + sections);
    }

    /// Runs such an experiment for two rounds into `out`, and returns its candidates.
    #[track_caller]
    fn candidates(&self, sections: &str, status: i32) -> Value {
        self.plan("rounds = 2", sections);
        self.run("experiment test.toml --out out --overwrite").expect(status);
        self.result("out")["candidates"].take()
    }

    fn result(&self, dir: &str) -> Value {
        serde_json::from_str(&self.read(&format!("{dir}/result.json"))).unwrap()
    }
}

impl Ran {
    #[track_caller]
    fn expect(self, status: i32) -> Self {
        assert_eq!(self.status, Some(status), "{}\n{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    fn refused(self, cause: &str) {
        let stderr = self.expect(2).stderr;
        assert!(stderr.contains(cause), "{stderr}");
    }
}

/// An arm that claims a speed without doing any work.
fn claiming(tps: f64) -> String {
    format!(r#"command = ['echo', '{{"load_s": 0.1, "prefill_tps": 100, "decode_tps": {tps}}}']"#)
}
