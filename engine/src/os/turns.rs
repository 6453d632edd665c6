//! Lets several processes run their passes in turns of a few milliseconds, so that all meet the same machine.
//!
//! A process connects to a socket. To give way it sends how far it has got, as a little-endian `u64`, and waits for a
//! byte. It does so once it has loaded, whenever a turn is used up, and with [`FINISHED`] before it prints its result.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use crate::{Error, Result};

/// Long enough that changing over, which leaves the caches cold, is a small part of it.
const TURN: Duration = Duration::from_millis(4);
/// Any other progress is the layers passed, summed over the tokens.
pub const FINISHED: u64 = u64::MAX;

/// A process's own side.
pub struct Turns {
    socket: UnixStream,
    /// `None` before the first turn.
    began: Option<Instant>,
    waited: Duration,
}

impl Turns {
    pub fn join(path: &Path) -> Result<Turns> {
        let socket = UnixStream::connect(path).map_err(|cause| Error::io(path, cause))?;
        Ok(Turns { socket, began: None, waited: Duration::ZERO })
    }

    pub(crate) fn is_used_up(&self) -> bool {
        self.began.is_none_or(|began| began.elapsed() >= TURN)
    }

    /// Waits for the next turn. `wake` runs before its clock starts.
    pub(crate) fn give_way(&mut self, progress: u64, wake: impl FnOnce()) -> Result<()> {
        let start = Instant::now();
        let answered = self.socket.write_all(&progress.to_le_bytes()).and_then(|()| self.socket.read_exact(&mut [0]));
        answered.map_err(|cause| Error::Invalid(format!("the experiment that gives the turns has gone: {cause}")))?;
        wake();
        self.waited += *self.began.insert(Instant::now()) - start;
        Ok(())
    }

    /// Waits until all others have finished too, since leaving takes a core and the memory bus.
    pub(crate) fn finish(&mut self) -> Result<()> {
        self.give_way(FINISHED, || ())
    }

    /// The time spent waiting since the last call.
    pub(crate) fn take_waited(&mut self) -> Duration {
        std::mem::take(&mut self.waited)
    }
}
