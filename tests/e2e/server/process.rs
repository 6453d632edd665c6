//! A server in a process of its own.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, ChildStderr, Command, Stdio};

use super::client::Client;

pub struct Process {
    pub client: Client,
    child: Child,
    log: BufReader<ChildStderr>,
}

impl Process {
    pub fn start(flags: &str) -> Process {
        let mut command = Command::new(env!("CARGO_BIN_EXE_particle"));
        command
            .env("PARTICLE_CACHE_DIR", concat!(env!("CARGO_TARGET_TMPDIR"), "/cache"))
            .env_remove("PARTICLE_API_KEY");
        command.args("serve --port 0 --backend cpu --threads 1".split(' ')).args(flags.split(' '));
        let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
        let mut log = BufReader::new(child.stderr.take().unwrap());
        let mut lines = log.by_ref().lines().map(Result::unwrap).inspect(|line| eprintln!("{line}"));
        let address = lines.find_map(|line| line.strip_prefix("listening on http://")?.split(',').next()?.parse().ok());
        Process { client: Client(address.unwrap()), child, log }
    }

    pub fn terminate(&self) {
        assert!(
            Command::new("sh").arg("-c").arg(format!("kill -TERM {}", self.child.id())).status().unwrap().success()
        );
    }

    /// Waits for a good exit, and returns what was written to stderr since the start.
    pub fn finish(mut self) -> String {
        let mut log = String::new();
        self.log.read_to_string(&mut log).unwrap();
        assert!(self.child.wait().unwrap().success(), "{log}");
        log
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).ok();
    }
}
