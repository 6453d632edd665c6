//! Cleans up after a process that is killed, and so cannot do that itself.

use std::ffi::OsStr;
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

/// A shell that acts when its input ends, which is when this process does. Dropping it calls it off.
pub struct Warden(Child);

impl Warden {
    /// Will remove a file.
    pub fn of_file(path: &Path) -> io::Result<Warden> {
        Warden::start(r#"read end; rm -f -- "$0""#, path.as_os_str())
    }

    /// Will kill the process group that [`Warden::watch_group`] names. It starts first, off the group's clock.
    pub fn for_group() -> io::Result<Warden> {
        Warden::start(r#"read group && { read end; kill -s KILL -- "-$group"; }"#, OsStr::new("warden"))
    }

    pub fn watch_group(&self, group: i32) -> io::Result<()> {
        self.0.stdin.as_ref().map_or(Ok(()), |mut input| writeln!(input, "{group}"))
    }

    fn start(script: &str, argument: &OsStr) -> io::Result<Warden> {
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", script]).arg(argument).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        // In a group of its own, it outlives a signal to ours.
        shell.process_group(0).spawn().map(Warden)
    }
}

impl Drop for Warden {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).ok();
    }
}
