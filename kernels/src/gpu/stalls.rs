//! Keeps two back ends in one process from waiting for each other.
//!
//! Freeing memory or loading a module may wait for every running kernel, with the driver locked. If one of those waits for
//! an upload that its thread has yet to start, neither would end.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

static STALLS: Mutex<usize> = Mutex::new(0);
static ENDED: Condvar = Condvar::new();

fn lock() -> MutexGuard<'static, usize> {
    STALLS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// While it lives, a kernel may be waiting for its thread's next calls.
pub struct Stall(());

impl Stall {
    pub fn begin() -> Stall {
        *lock() += 1;
        Stall(())
    }
}

impl Drop for Stall {
    fn drop(&mut self) {
        *lock() -= 1;
        ENDED.notify_all();
    }
}

/// Makes a call that may wait for the whole GPU.
pub fn between_stalls<T>(call: impl FnOnce() -> T) -> T {
    let _none = ENDED.wait_while(lock(), |stalls| *stalls > 0).unwrap_or_else(PoisonError::into_inner);
    call()
}
