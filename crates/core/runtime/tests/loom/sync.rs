//! Loom's versions of the primitives in `src/thread_pool/sync.rs`.

use std::cell::{Cell, OnceCell};
use std::io;
use std::sync::Arc;
use std::time::Duration;

pub use loom::cell::UnsafeCell;
pub use loom::hint::spin_loop;
pub use loom::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, AtomicUsize};
use loom::sync::{Condvar, Mutex};
pub use loom::thread::yield_now;

thread_local! {
    /// What [`Instant::elapsed`] gives. Loom runs all threads of a model on the test's own thread.
    pub static ELAPSED: Cell<Duration> = const { Cell::new(Duration::ZERO) };
}

/// A clock that the test sets, since loom needs a deterministic program.
pub struct Instant;

impl Instant {
    pub fn now() -> Self {
        Self
    }

    pub fn elapsed(&self) -> Duration {
        ELAPSED.get()
    }
}

/// A handle for unparking. Loom's own `unpark` also synchronizes with a thread that never parks,
/// which would hide a missing release, and its token does not survive a yield.
#[derive(Clone, Default)]
pub struct Thread(Arc<Parker>);

#[derive(Default)]
struct Parker {
    has_token: Mutex<bool>,
    unparked: Condvar,
}

loom::thread_local! {
    static CURRENT: OnceCell<Thread> = OnceCell::new();
}

impl Thread {
    pub fn unpark(&self) {
        *self.0.has_token.lock().unwrap() = true;
        self.0.unparked.notify_one();
    }
}

pub fn park() {
    let Thread(parker) = CURRENT.with(|current| current.get().unwrap().clone());
    let mut has_token = parker.has_token.lock().unwrap();
    while !*has_token {
        has_token = parker.unparked.wait(has_token).unwrap();
    }
    *has_token = false;
}

pub struct Builder(loom::thread::Builder);

impl Builder {
    pub fn new() -> Self {
        // Loom's default stack is too small to unwind a panic.
        Self(loom::thread::Builder::new().stack_size(1 << 15))
    }

    pub fn name(self, name: String) -> Self {
        Self(self.0.name(name))
    }

    pub fn spawn(self, body: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
        let thread = Thread::default();
        let own = thread.clone();
        let handle = self.0.spawn(move || {
            CURRENT.with(|current| _ = current.set(own));
            body();
        })?;
        Ok(JoinHandle { handle, thread })
    }
}

pub struct JoinHandle<T> {
    handle: loom::thread::JoinHandle<T>,
    thread: Thread,
}

impl<T> JoinHandle<T> {
    pub fn thread(&self) -> &Thread {
        &self.thread
    }

    pub fn join(self) -> std::thread::Result<T> {
        self.handle.join()
    }
}
