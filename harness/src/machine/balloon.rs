//! Caps the machine's memory, page cache included, by holding the rest in a process of its own.
//!
//! That process asks to be the first victim should memory run out, and exits when its input closes, so it neither
//! costs another process its life nor outlives the experiment. It reads one cap a line, in bytes, and answers
//! each with an empty line or a reason.

use std::io::{self, BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};

use particle_engine::{Error, Result, Size};

use super::capacity::available_memory;
use crate::os::memory::{Ballast, volunteer_as_victim};
use crate::os::process::CommandExt;
use crate::os::swap_bytes;

const STEP: u64 = 32 << 20;
/// The rest of the system needs room too.
const SMALLEST_CAP: u64 = 512 << 20;

/// Refuses a cap that this machine cannot give.
pub fn check(cap: u64) -> Result<()> {
    let available = available_memory();
    let cause = if !cfg!(target_os = "linux") {
        "it needs Linux; the `memory` setting limits Particle's own footprint anywhere".into()
    } else if cap < SMALLEST_CAP {
        format!("the system needs at least {}", Size(SMALLEST_CAP))
    } else if cap > available {
        format!("only {} is available", Size(available))
    } else {
        return Ok(());
    };
    Err(Error::Invalid(format!("cannot set machine-memory to {}: {cause}", Size(cap))))
}

pub struct Balloon {
    process: Child,
    answers: BufReader<ChildStdout>,
}

impl Balloon {
    pub fn start(particle: &Path) -> Result<Self> {
        let mut command = Command::new(particle);
        command.arg("balloon").stdin(Stdio::piped()).stdout(Stdio::piped()).process_group(0);
        let mut process = command.spawn().map_err(|error| Error::io(particle, error))?;
        let answers = BufReader::new(process.stdout.take().expect("stdout is piped"));
        Ok(Self { process, answers })
    }

    /// Grows or shrinks until `cap` bytes are available.
    pub fn leave(&mut self, cap: u64) -> Result<()> {
        let mut input = self.process.stdin.as_ref().expect("stdin is piped");
        let mut answer = String::new();
        let cause = match writeln!(input, "{cap}").and_then(|()| self.answers.read_line(&mut answer)) {
            Ok(1) => return Ok(()),
            Ok(2..) => answer.trim_end(),
            _ => "the process that holds the rest was killed",
        };
        Err(Error::Invalid(format!("cannot set machine-memory to {}: {cause}", Size(cap))))
    }

    pub fn has_burst(&mut self) -> bool {
        !matches!(self.process.try_wait(), Ok(None))
    }
}

impl Drop for Balloon {
    fn drop(&mut self) {
        // Waiting closes the input first, and returns once the memory is free again.
        self.process.wait().ok();
    }
}

/// The balloon process itself.
pub fn serve(requests: impl BufRead, mut answers: impl Write) -> io::Result<()> {
    let mut held = Vec::new();
    for request in requests.lines() {
        let cap: u64 = request?.parse().map_err(io::Error::other)?;
        let cause = resize(&mut held, cap.max(SMALLEST_CAP)).err().map(|error| error.to_string());
        writeln!(answers, "{}", cause.unwrap_or_default())?;
        answers.flush()?;
    }
    Ok(())
}

fn resize(held: &mut Vec<Ballast>, cap: u64) -> io::Result<()> {
    volunteer_as_victim()?;
    while available_memory() + STEP < cap {
        held.pop().ok_or_else(|| io::Error::other(format!("only {} is available", Size(available_memory()))))?;
    }
    while available_memory() > cap + STEP / 2 {
        let block = Ballast::new(STEP as usize)?;
        // Without swap, memory that has been written stays put even if it cannot be locked.
        if let Err(error) = block.lock()
            && swap_bytes() > 0
        {
            let advice = "raise `ulimit -l`, or turn swap off";
            return Err(io::Error::other(format!("the rest cannot be locked ({error}): {advice}")));
        }
        held.push(block);
    }
    Ok(())
}
