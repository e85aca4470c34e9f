//! The affinity mask of the calling thread. Only on Linux is it read and set; elsewhere all cores
//! are allowed, and the system places threads.

use std::marker::PhantomData;

use crate::Cores;

/// Restores the affinity mask that its thread had before [`pin`], when it is dropped.
pub struct AffinityGuard {
    previous: Option<sys::Mask>,
    /// It must be dropped on the thread that made it.
    _not_send: PhantomData<*const ()>,
}

/// Pins the calling thread to `cores`. The threads that it spawns meanwhile inherit the mask.
pub fn pin(cores: &Cores) -> AffinityGuard {
    AffinityGuard {
        previous: sys::get().filter(|_| sys::set(&sys::to_mask(cores))),
        _not_send: PhantomData,
    }
}

impl Drop for AffinityGuard {
    fn drop(&mut self) {
        if let Some(previous) = &self.previous {
            sys::set(previous);
        }
    }
}

/// The cores that the calling thread may run on.
pub fn allowed() -> Cores {
    match sys::get() {
        Some(mask) => sys::to_cores(&mask),
        None => (0..std::thread::available_parallelism().map_or(1, usize::from)).collect(),
    }
}

#[cfg(target_os = "linux")]
mod sys {
    pub use rustix::thread::CpuSet as Mask;

    use crate::Cores;

    pub fn get() -> Option<Mask> {
        rustix::thread::sched_getaffinity(None).ok()
    }

    pub fn set(mask: &Mask) -> bool {
        rustix::thread::sched_setaffinity(None, mask).is_ok()
    }

    pub fn to_mask(cores: &Cores) -> Mask {
        let mut mask = Mask::new();
        for &core in cores.iter().filter(|&&core| core < Mask::MAX_CPU) {
            mask.set(core);
        }
        mask
    }

    pub fn to_cores(mask: &Mask) -> Cores {
        (0..Mask::MAX_CPU)
            .filter(|&core| mask.is_set(core))
            .collect()
    }
}

#[cfg(not(target_os = "linux"))]
mod sys {
    use crate::Cores;

    pub type Mask = Cores;

    pub fn get() -> Option<Mask> {
        None
    }

    pub fn set(_: &Mask) -> bool {
        false
    }

    pub fn to_mask(cores: &Cores) -> Mask {
        cores.clone()
    }

    pub fn to_cores(mask: &Mask) -> Cores {
        mask.clone()
    }
}
