//! Starts several arms, and gives them the machine in turns. See [`particle_engine::turns`] for their side.
//!
//! An arm that waits is stopped by a signal, so that no thread of it can work off the clock or slow another arm.

use std::io::{ErrorKind, Read, Write};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use particle_engine::Result;
use particle_engine::turns::FINISHED;

use super::child::{self, Child, Output, POLL};
use super::program;
use super::setup::Setup;
use super::stage::Stage;
use crate::os::process::Signal;
use crate::os::{UnixListener, UnixStream};
use crate::record::Failure;
use crate::{At, schedule};

type Outcome<T> = std::result::Result<T, Failure>;

struct Player<'a> {
    child: Child,
    /// `None` once it takes no more turns.
    socket: Option<UnixStream>,
    progress: u64,
    /// How long it has had the machine.
    spent: Duration,
    timeout_s: f64,
    cancel: &'a AtomicBool,
}

/// Each arm's output. Its `wall_s` counts only the arm's own turns.
pub fn run(stage: &Stage, setup: &Setup, arms: &[usize], tokens: &Path, round: usize) -> Result<Vec<Outcome<Output>>> {
    // Not in the result folder, whose path may be too long for a socket.
    let folder = tempfile::tempdir().at(&std::env::temp_dir())?;
    let mut players = Vec::new();
    for &arm in arms {
        let path = folder.path().join(arm.to_string());
        let listener = UnixListener::bind(&path).at(&path)?;
        listener.set_nonblocking(true).at(&path)?;
        let words = program::bench(setup, arm, &stage.options.particle, tokens, Some(&path)).remove(0);
        players.push(stage.start(&words).and_then(|child| {
            let timeout_s = setup.plan.rules.timeout_s;
            let cancel = &stage.options.cancel;
            Player { child, socket: None, progress: 0, spent: Duration::ZERO, timeout_s, cancel }.load(&listener)
        }));
    }
    // In each sweep, every arm that is not ahead of the others has a turn.
    for sweep in (round << 32).. {
        let progress = |player: &Outcome<Player>| player.as_ref().map_or(FINISHED, |player| player.progress);
        if players.iter().all(|player| progress(player) == FINISHED) {
            break;
        }
        for next in schedule::order(players.len(), sweep) {
            let least = players.iter().map(progress).min();
            if let Ok(player) = &mut players[next]
                && player.progress != FINISHED
                && Some(player.progress) == least
                && let Err(failure) = player.play()
            {
                players[next] = Err(failure);
            }
        }
    }
    Ok(players.into_iter().map(|player| player?.finish()).collect())
}

impl Player<'_> {
    fn load(mut self, listener: &UnixListener) -> Outcome<Self> {
        let start = Instant::now();
        while self.socket.is_none() && !self.child.ends_within(Duration::from_millis(2)) {
            self.check_time(start)?;
            let Ok((socket, _)) = listener.accept() else { continue };
            let blocking = socket.set_nonblocking(false).and_then(|()| socket.set_read_timeout(Some(POLL)));
            self.socket = blocking.is_ok().then_some(socket);
        }
        self.listen(start).map(|()| self)
    }

    fn play(&mut self) -> Outcome<()> {
        let start = Instant::now();
        self.resume();
        self.listen(start)
    }

    fn resume(&mut self) {
        self.socket.take_if(|socket| socket.write_all(&[1]).is_err());
        self.child.signal(Signal::CONT);
    }

    /// Waits until the arm gives way. One that has ended instead is judged by its status and output.
    fn listen(&mut self, start: Instant) -> Outcome<()> {
        let mut message = [0; 8];
        self.progress = loop {
            match self.socket.as_mut().map(|socket| socket.read_exact(&mut message)) {
                Some(Ok(())) => break u64::from_le_bytes(message),
                Some(Err(cause)) if matches!(cause.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut) => {
                    self.check_time(start)?;
                }
                _ => break FINISHED,
            }
        };
        self.child.signal(Signal::STOP);
        self.spent += start.elapsed();
        self.check_time(Instant::now())
    }

    fn check_time(&self, start: Instant) -> Outcome<()> {
        let is_over = (self.spent + start.elapsed()).as_secs_f64() > self.timeout_s;
        if is_over || self.cancel.load(Ordering::Relaxed) { Err(child::hung(self.timeout_s)) } else { Ok(()) }
    }

    fn finish(mut self) -> Outcome<Output> {
        let start = Instant::now();
        self.resume();
        let mut output = self.child.finish(self.timeout_s, self.cancel)?;
        output.usage.wall_s = (self.spent + start.elapsed()).as_secs_f64();
        Ok(output)
    }
}
