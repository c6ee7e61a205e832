//! An engine for each thread, for a handler that makes instances as fast as it can.
//!
//! Threads that share an engine fight over its pool and its reference counts, and pass each slot's
//! pages back and forth. A thread's own engine has one slot, which stays in its
//! cache.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use super::component::Linked;

/// Each engine has its own copy of the code.
const MAX_CODE_BYTES: usize = 4 << 20;
const MAX_ENGINES: usize = 16;

pub struct ThreadEngines(Box<[ThreadEngine]>);

/// Aligned, so that no two share a cache line.
#[derive(Default)]
#[repr(align(128))]
struct ThreadEngine {
    /// `None` if it could not be made.
    linked: OnceLock<Option<Linked>>,
    is_taken: AtomicBool,
}

/// Must outlive the instance that is made from it.
pub struct Taken<'a> {
    pub linked: &'a Linked,
    is_taken: &'a AtomicBool,
}

impl ThreadEngines {
    pub fn new(threads: usize, code_bytes: usize) -> Self {
        let count =
            if threads > 1 && code_bytes <= MAX_CODE_BYTES { threads.min(MAX_ENGINES) } else { 0 };
        Self((0..count).map(|_| ThreadEngine::default()).collect())
    }

    /// This thread's engine, if it is free. It is made on first use.
    pub fn take(&self, make: impl FnOnce() -> Option<Linked>) -> Option<Taken<'_>> {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        thread_local!(static THREAD: usize = THREADS.fetch_add(1, Relaxed));
        let ThreadEngine { linked, is_taken } =
            self.0.get(THREAD.with(|number| number.checked_rem(self.0.len()))?)?;
        let linked = linked.get_or_init(make).as_ref()?;
        (!is_taken.swap(true, Acquire)).then(|| Taken { linked, is_taken })
    }
}

impl Drop for Taken<'_> {
    fn drop(&mut self) {
        self.is_taken.store(false, Release);
    }
}
