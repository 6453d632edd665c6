//! A child process and all that it starts, none of which outlives it or the experiment.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use particle_engine::warden::Warden;

use crate::os::process::{CommandExt, End, Pid, Signal, kill_process_group, reap};
use crate::record::{Failure, Usage};
use crate::redact::Secrets;

/// Of each stream, only this much of the end is read.
const OUTPUT_BYTES: u64 = 64 << 20;
pub const POLL: Duration = Duration::from_millis(100);

pub struct Output {
    pub stdout: String,
    pub stderr: String,
    pub usage: Usage,
}

pub struct Child {
    /// Also the number of its process group.
    pid: Pid,
    warden: Warden,
    secrets: Secrets,
    reaper: Receiver<End>,
    end: Option<End>,
    stdout: File,
    stderr: File,
}

impl Child {
    pub fn start(mut command: Command, scratch: &Path) -> Result<Child, Failure> {
        Child::spawn(&mut command, scratch)
            .map_err(|cause| format!("cannot run {}: {cause}", command.get_program().display()).into())
    }

    fn spawn(command: &mut Command, scratch: &Path) -> io::Result<Child> {
        // Files, unlike pipes, never block the child and need no reader running beside the timed work.
        let stdout = tempfile::tempfile_in(scratch)?;
        let stderr = tempfile::tempfile_in(scratch)?;
        command.stdin(Stdio::null()).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?).process_group(0);
        let secrets = Secrets::of(&Vec::from_iter(command.get_args().map(|word| word.display().to_string())));
        let warden = Warden::for_group()?;

        let start = Instant::now();
        let pid = Pid::from_child(&command.spawn()?);
        let (sender, reaper) = mpsc::channel();
        std::thread::spawn(move || {
            let end = reap(pid, start);
            // What it leaves running would disturb the next pass.
            kill_process_group(pid, Signal::KILL).ok();
            sender.send(end)
        });
        let child = Child { pid, warden, secrets, reaper, end: None, stdout, stderr };
        child.warden.watch_group(pid.as_raw_nonzero().get()).map(|()| child)
    }

    /// To the whole group, since a wrapper script leaves the work to its own children.
    pub fn signal(&mut self, signal: Signal) {
        if !self.ends_within(Duration::ZERO) {
            kill_process_group(self.pid, signal).ok();
        }
    }

    pub fn ends_within(&mut self, time: Duration) -> bool {
        if self.end.is_none() {
            self.end = self.reaper.recv_timeout(time).ok();
        }
        self.end.is_some()
    }

    /// Waits for the end, or brings it about after `timeout_s`.
    pub fn finish(mut self, timeout_s: f64, cancel: &AtomicBool) -> Result<Output, Failure> {
        let start = Instant::now();
        while !self.ends_within(POLL) {
            if cancel.load(Ordering::Relaxed) || start.elapsed().as_secs_f64() > timeout_s {
                return Err(hung(timeout_s));
            }
        }
        let unreadable = |cause: &io::Error| format!("cannot read its output: {cause}");
        let (status, usage) = self.end.as_ref().expect("it has ended").as_ref().map_err(unreadable)?.clone();
        let [stdout, stderr] = [&self.stdout, &self.stderr].map(|file| tail(file).map_err(|cause| unreadable(&cause)));
        let output = Output { stdout: self.secrets.hide(stdout?), stderr: self.secrets.hide(stderr?), usage };
        if status.success() {
            return Ok(output);
        }
        let lines: Vec<&str> = output.stderr.lines().filter(|line| !line.trim().is_empty()).collect();
        let last_words = lines[lines.len().saturating_sub(4)..].join(" ");
        Err(Failure {
            message: format!("ended with {status}. {last_words:.600}").trim_end().into(),
            refused: status.code() == Some(2),
        })
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
        self.ends_within(Duration::MAX);
    }
}

pub fn hung(timeout_s: f64) -> Failure {
    format!("hung: stopped after the timeout of {timeout_s} s").into()
}

fn tail(mut file: &File) -> io::Result<String> {
    file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(OUTPUT_BYTES)))?;
    let mut bytes = Vec::new();
    file.take(OUTPUT_BYTES).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
