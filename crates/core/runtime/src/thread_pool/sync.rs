//! The concurrency primitives of `workers` and `schedule`. `tests/loom` compiles those two modules
//! against loom's instrumented versions, so they must take such primitives from here only.

pub(super) use std::hint::spin_loop;
pub(super) use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, AtomicUsize};
pub(super) use std::thread::{Builder, JoinHandle, Thread, park, yield_now};
pub(super) use std::time::Instant;

/// [`std::cell::UnsafeCell`] with loom's interface, in which each access has a scope.
pub(super) struct UnsafeCell<T>(std::cell::UnsafeCell<T>);

impl<T> UnsafeCell<T> {
    pub fn new(value: T) -> Self {
        Self(std::cell::UnsafeCell::new(value))
    }

    pub fn with<R>(&self, read: impl FnOnce(*const T) -> R) -> R {
        read(self.0.get())
    }

    pub fn with_mut<R>(&self, write: impl FnOnce(*mut T) -> R) -> R {
        write(self.0.get())
    }
}
