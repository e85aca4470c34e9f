//! Runs parallel regions on the process's OpenMP threads, which PyTorch uses.
//!
//! OpenMP's threads spin for milliseconds after each PyTorch operator, so our own workers would
//! compete with them for cores.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::{CStr, c_int, c_uint, c_void};
use std::mem::transmute;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{LazyLock, Mutex};

use super::workers::Task;
use crate::lock;

type Body = unsafe extern "C" fn(*mut c_void);
/// Takes the body, its argument, the number of threads and flags.
type Parallel = unsafe extern "C" fn(Body, *mut c_void, c_uint, c_uint);
type Query = unsafe extern "C" fn() -> c_int;

/// The entry points of GNU's libgomp, which LLVM's and Intel's OpenMP runtimes also export.
#[derive(Clone, Copy)]
pub(super) struct OpenMp {
    parallel: Parallel,
    thread_num: Query,
    max_threads: Query,
}

thread_local! {
    static CURRENT: Cell<Option<OpenMp>> = const { Cell::new(None) };
}

/// Calls `work`. Runs inside it use OpenMP's threads in place of the pool's workers, if the process
/// has loaded an OpenMP runtime with enough threads.
pub fn on_openmp<T>(work: impl FnOnce() -> T) -> T {
    /// A forked child has lost the threads, and the library would wait for them for ever.
    static FOUND: LazyLock<(u32, Option<OpenMp>)> =
        LazyLock::new(|| (std::process::id(), OpenMp::find()));
    let _restore = Restore(CURRENT.replace(FOUND.1.filter(|_| FOUND.0 == std::process::id())));
    work()
}

struct Restore(Option<OpenMp>);

impl Drop for Restore {
    fn drop(&mut self) {
        CURRENT.set(self.0);
    }
}

impl OpenMp {
    fn find() -> Option<Self> {
        let symbol = |name: &CStr| Some(schwann_os::library::global_symbol(name)?.as_ptr());
        // SAFETY: these are the signatures of those functions, and a library whose threads run is
        // never unloaded.
        unsafe {
            Some(Self {
                parallel: transmute::<*mut c_void, Parallel>(symbol(c"GOMP_parallel")?),
                thread_num: transmute::<*mut c_void, Query>(symbol(c"omp_get_thread_num")?),
                max_threads: transmute::<*mut c_void, Query>(symbol(c"omp_get_max_threads")?),
            })
        }
    }

    /// The OpenMP runtime, if this thread is inside [`on_openmp`] and can get that many `workers`.
    pub fn with_workers(workers: usize) -> Option<Self> {
        // SAFETY: `omp_get_max_threads` takes no arguments, and only reads a setting.
        CURRENT
            .get()
            .filter(|library| unsafe { (library.max_threads)() } as usize > workers)
    }

    /// Calls `task(0)` on this thread, and `task(1)` to `task(workers)` on OpenMP's threads.
    pub fn run(self, workers: usize, task: &Task) {
        unsafe extern "C" fn enter(body: *mut c_void) {
            // SAFETY: `body` is the closure that `run` passes, and `run` waits for all threads.
            unsafe { (*body.cast::<&(dyn Fn() + Sync)>())() }
        }
        let panic = Mutex::new(None);
        let mut body: &(dyn Fn() + Sync) = &|| {
            // SAFETY: `omp_get_thread_num` takes no arguments. It gives 0 on the calling thread.
            let thread_id = unsafe { (self.thread_num)() } as usize;
            if thread_id <= workers
                && let Err(caught) = catch_unwind(AssertUnwindSafe(|| task(thread_id)))
            {
                *lock(&panic) = Some(caught);
            }
        };
        // SAFETY: `enter` gets what it expects, and never unwinds. A thread count of 0 means the
        // default; any other count would make the library stop and start threads.
        unsafe { (self.parallel)(enter, (&raw mut body).cast(), 0, 0) };
        if let Some(panic) = lock(&panic).take() {
            resume_unwind(panic);
        }
    }
}
