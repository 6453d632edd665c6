//! Lets a kernel wait for the host only while its back end has the driver to itself.
//!
//! Calls such as freeing memory may wait for every running kernel, with the driver locked. If another back end's kernel then
//! waited for an upload that its thread had yet to start, neither would end.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

/// Those of the process.
pub static DRIVER_USERS: Users = Users::new();

struct Counts {
    tenants: usize,
    stalls: usize,
}

pub struct Users {
    counts: Mutex<Counts>,
    stall_ended: Condvar,
}

/// While it lives, a back end may call the driver.
pub struct Tenant<'a>(&'a Users);

/// While it lives, a kernel may be waiting for its thread's next calls.
pub struct Stall<'a>(&'a Users);

impl Users {
    const fn new() -> Users {
        Users { counts: Mutex::new(Counts { tenants: 0, stalls: 0 }), stall_ended: Condvar::new() }
    }

    fn lock(&self) -> MutexGuard<'_, Counts> {
        self.counts.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Waits for a stall that is under way.
    pub fn admit(&self) -> Tenant<'_> {
        let mut counts = self.lock();
        counts.tenants += 1;
        drop(self.stall_ended.wait_while(counts, |counts| counts.stalls > 0));
        Tenant(self)
    }

    /// `None` if there are several tenants.
    pub fn stall(&self) -> Option<Stall<'_>> {
        let mut counts = self.lock();
        (counts.tenants <= 1).then(|| {
            counts.stalls += 1;
            Stall(self)
        })
    }
}

impl Drop for Tenant<'_> {
    fn drop(&mut self) {
        self.0.lock().tenants -= 1;
    }
}

impl Drop for Stall<'_> {
    fn drop(&mut self) {
        self.0.lock().stalls -= 1;
        self.0.stall_ended.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_second_tenant_waits_for_the_stall_under_way_and_prevents_others_until_it_leaves() {
        let users = Users::new();
        let _first = users.admit();
        let stall = users.stall().unwrap();
        let second = std::thread::scope(|scope| {
            let second = scope.spawn(|| (users.admit(), users.lock().stalls));
            while users.stall().is_some() {
                std::thread::yield_now();
            }
            drop(stall);
            second.join().unwrap()
        });
        assert!(second.1 == 0 && users.stall().is_none());
        drop(second);
        assert!(users.stall().is_some());
    }
}
