//! Borrows the threads of the process's OpenMP library, on which PyTorch works.
//!
//! Those spin for milliseconds after each of its operators, so workers of our own would have to
//! share cores with them.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::{CStr, c_int, c_uint, c_void};
use std::mem::transmute;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{LazyLock, Mutex};

use crate::lock;
use crate::pool::Task;

type Body = unsafe extern "C" fn(*mut c_void);
/// Takes the body, its argument, the number of threads and flags.
type Parallel = unsafe extern "C" fn(Body, *mut c_void, c_uint, c_uint);
type Query = unsafe extern "C" fn() -> c_int;

/// The interface of GNU's library, which LLVM's and Intel's have too.
#[derive(Clone, Copy)]
pub(crate) struct OpenMp {
    parallel: Parallel,
    thread_number: Query,
    most_threads: Query,
}

thread_local! {
    static LENDER: Cell<Option<OpenMp>> = const { Cell::new(None) };
}

/// Calls `work`, whose runs get their help from OpenMP if the process has loaded it, and it has
/// enough threads.
pub fn on_openmp<T>(work: impl FnOnce() -> T) -> T {
    /// A forked child has lost the threads, and the library would wait for them for ever.
    static FOUND: LazyLock<(u32, Option<OpenMp>)> =
        LazyLock::new(|| (std::process::id(), OpenMp::find()));
    let _lent = Restore(LENDER.replace(FOUND.1.filter(|_| FOUND.0 == std::process::id())));
    work()
}

struct Restore(Option<OpenMp>);

impl Drop for Restore {
    fn drop(&mut self) {
        LENDER.set(self.0);
    }
}

impl OpenMp {
    fn find() -> Option<Self> {
        // SAFETY: the name ends in a zero.
        let symbol = |name: &CStr| {
            Some(unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) })
                .filter(|at| !at.is_null())
        };
        // SAFETY: these are the signatures of those functions, and a library whose threads run is
        // never unloaded.
        unsafe {
            Some(Self {
                parallel: transmute::<*mut c_void, Parallel>(symbol(c"GOMP_parallel")?),
                thread_number: transmute::<*mut c_void, Query>(symbol(c"omp_get_thread_num")?),
                most_threads: transmute::<*mut c_void, Query>(symbol(c"omp_get_max_threads")?),
            })
        }
    }

    /// What lends this thread so many `helpers`, if anything does.
    pub fn lending(helpers: usize) -> Option<Self> {
        // SAFETY: it takes nothing, and only reads a setting.
        LENDER
            .get()
            .filter(|library| unsafe { (library.most_threads)() } as usize > helpers)
    }

    /// As [`with_helpers`](crate::pool::with_helpers).
    pub fn run(self, helpers: usize, task: &Task) {
        unsafe extern "C" fn enter(body: *mut c_void) {
            // SAFETY: it is what `run` passes, which waits for all threads.
            unsafe { (*body.cast::<&(dyn Fn() + Sync)>())() }
        }
        let panic = Mutex::new(None);
        let mut body: &(dyn Fn() + Sync) = &|| {
            // SAFETY: it takes nothing. The caller has number 0.
            let seat = unsafe { (self.thread_number)() } as usize;
            if seat <= helpers {
                _ = catch_unwind(AssertUnwindSafe(|| task(seat)))
                    .map_err(|caught| *lock(&panic) = Some(caught));
            }
        };
        // SAFETY: `enter` gets what it expects, and never unwinds. Any other number than the usual
        // one, which 0 stands for, would make the library end and start threads.
        unsafe { (self.parallel)(enter, (&raw mut body).cast(), 0, 0) };
        if let Some(panic) = lock(&panic).take() {
            resume_unwind(panic);
        }
    }
}
