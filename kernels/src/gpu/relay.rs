//! The pages through which a running GPU asks the host where a token's experts are, and gets the answer.
//!
//! Kernels are then listed many layers ahead, so no launch lies between a router and its experts. Questions are numbered from
//! 1 after each wait, and the GPU asks the next only once it has read the last answer.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use super::arguments::Tile;
use super::driver::{Driver, HostPages};
use super::stalls::{DRIVER_USERS, Stall};
use crate::Result;

/// Where each part starts, after the number of the last question.
pub const ANSWER: usize = 128;
pub const QUESTION: usize = 4096;
/// Each word of an answer has its number in the top byte, so that one read gets both. This one ends every wait.
pub const ABANDONED: u8 = 255;

pub struct Relay {
    pub pages: HostPages,
    listed: u8,
    answered: u8,
    /// From before the first question is listed until the last is answered.
    stall: Option<Stall<'static>>,
}

impl Relay {
    pub fn new(driver: &mut dyn Driver, question_bytes: usize) -> Result<Relay> {
        let pages = HostPages::new(driver, QUESTION + question_bytes.next_multiple_of(16))?;
        Ok(Relay { pages, listed: 0, answered: 0, stall: None })
    }

    /// Another handle, which can only abandon the answers.
    pub fn abandoner(&self) -> Relay {
        Relay { pages: self.pages.clone(), stall: None, ..*self }
    }

    fn asked(&self) -> &AtomicU32 {
        // SAFETY: the memory starts on a page, and the host touches its first word only through this.
        unsafe { AtomicU32::from_ptr(self.pages.memory.raw().as_mut_ptr().cast()) }
    }

    fn words(&self) -> &[AtomicU64] {
        // SAFETY: they are aligned and inside the memory, and the host touches them only through this.
        unsafe {
            std::slice::from_raw_parts(self.pages.memory.raw().as_mut_ptr().add(ANSWER).cast(), (QUESTION - ANSWER) / 8)
        }
    }

    /// Whether questions may be listed now.
    pub fn may_ask(&mut self) -> bool {
        self.stall = self.stall.take().or_else(|| DRIVER_USERS.stall());
        self.stall.is_some()
    }

    /// The number for another question.
    pub fn list(&mut self) -> u8 {
        self.listed = after(self.listed);
        self.listed
    }

    pub fn is_awaited(&self) -> bool {
        self.listed != self.answered
    }

    /// The next question, if the GPU has asked it.
    pub fn question(&self, len: usize) -> Option<&[f32]> {
        let is_asked = self.asked().load(Ordering::Acquire) == u32::from(after(self.answered));
        is_asked.then(|| bytemuck::cast_slice(self.pages.memory.bytes(QUESTION..QUESTION + 4 * len)))
    }

    pub fn answer(&mut self, tiles: &[Tile]) {
        self.answered = after(self.answered);
        for (word, value) in self.words().iter().zip(bytemuck::cast_slice::<_, u64>(tiles)) {
            word.store(u64::from(self.answered) << 56 | value, Ordering::Release);
        }
        self.stall.take_if(|_| self.listed == self.answered);
    }

    /// Lets all kernels that wait go on, without any experts.
    pub fn abandon(&self) {
        self.words().iter().for_each(|word| word.store(u64::from(ABANDONED) << 56, Ordering::Release));
    }

    /// Starts the numbers afresh, so that each step lists the same launches. Nothing may be running.
    pub fn reset(&mut self) {
        self.stall = None;
        if self.listed != 0 {
            self.listed = 0;
            self.answered = 0;
            self.asked().store(0, Ordering::Release);
            self.words().iter().for_each(|word| word.store(0, Ordering::Release));
        }
    }
}

/// Numbers wrap round, and leave out 0 and [`ABANDONED`].
fn after(number: u8) -> u8 {
    number % (ABANDONED - 1) + 1
}

/// Otherwise a panic would leave the GPU waiting, and the driver's end would wait for that.
impl Drop for Relay {
    fn drop(&mut self) {
        self.abandon();
    }
}
