//! What keeps time on a runner, and can stop it.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use particle_kernels::{Backend, Pool};

use crate::Result;
use crate::metrics::Recorder;
use crate::os::turns::Turns;

pub struct Monitor {
    pub cancel: Arc<AtomicBool>,
    pub recorder: Recorder,
    pub progress: Box<dyn FnMut(Range<usize>, usize) + Send>,
    pub turns: Option<Turns>,
    /// The layers passed, summed over the tokens.
    pub work_done: u64,
}

impl Monitor {
    pub fn new() -> Monitor {
        Monitor {
            cancel: Arc::default(),
            recorder: Recorder::new(),
            progress: Box::new(|_, _| ()),
            turns: None,
            work_done: 0,
        }
    }

    /// Gives way to other processes, if this turn is used up.
    pub fn offer_turn(&mut self, backend: &mut dyn Backend) -> Result<()> {
        let Some(turns) = self.turns.as_mut().filter(|turns| turns.is_used_up()) else { return Ok(()) };
        turns.give_way(self.work_done, || backend.pool().into_iter().for_each(Pool::wake))?;
        self.recorder.start_lap();
        Ok(())
    }
}
