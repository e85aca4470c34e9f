//! The affinity mask of the calling thread. Where it cannot be read or set, threads run anywhere.

use std::marker::PhantomData;

use crate::topology::Cores;

/// Keeps a thread to some cores until it is dropped.
pub struct Confinement {
    before: Option<mask::Mask>,
    same_thread: PhantomData<*const ()>,
}

/// Moves the calling thread onto `cores`. Threads that it starts meanwhile stay there.
pub fn confine(cores: &Cores) -> Confinement {
    Confinement {
        before: mask::get().filter(|_| mask::set(&mask::of(cores))),
        same_thread: PhantomData,
    }
}

impl Drop for Confinement {
    fn drop(&mut self) {
        for before in self.before.iter() {
            _ = mask::set(before);
        }
    }
}

/// The cores that the calling thread may use.
pub fn allowed() -> Cores {
    let all = || (0..std::thread::available_parallelism().map_or(1, usize::from)).collect();
    mask::get().map_or_else(all, |mask| mask::cores(&mask))
}

#[cfg(target_os = "linux")]
mod mask {
    pub use rustix::thread::CpuSet as Mask;

    use crate::topology::Cores;

    pub fn get() -> Option<Mask> {
        rustix::thread::sched_getaffinity(None).ok()
    }

    pub fn set(mask: &Mask) -> bool {
        rustix::thread::sched_setaffinity(None, mask).is_ok()
    }

    pub fn of(cores: &Cores) -> Mask {
        let mut mask = Mask::new();
        for &core in cores.iter().filter(|&&core| core < Mask::MAX_CPU) {
            mask.set(core);
        }
        mask
    }

    pub fn cores(mask: &Mask) -> Cores {
        (0..Mask::MAX_CPU)
            .filter(|&core| mask.is_set(core))
            .collect()
    }
}

#[cfg(not(target_os = "linux"))]
mod mask {
    pub use crate::topology::Cores as Mask;

    pub fn get() -> Option<Mask> {
        None
    }

    pub fn set(_: &Mask) -> bool {
        false
    }

    pub fn of(cores: &Mask) -> Mask {
        cores.clone()
    }

    pub use of as cores;
}
