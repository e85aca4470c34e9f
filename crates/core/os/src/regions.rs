//! The address ranges of all mapped files.
//!
//! Touching a page beyond the end of a file that has been cut short raises SIGBUS, and `cp` begins
//! by cutting its target. The handler here puts zeros in the place of that file and notes it, so
//! that its reader ends with an error and the process lives. It takes no lock, so the ranges are in
//! a list that only grows.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::ptr;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Arc, Once, OnceLock};

#[derive(Default)]
struct Slot {
    /// Null while the slot is free.
    is_spoiled: AtomicPtr<AtomicBool>,
    start: AtomicUsize,
    end: AtomicUsize,
    /// Odd while the range is valid. It tells a reader that the slot was reused between two of its
    /// loads.
    generation: AtomicUsize,
    next: OnceLock<&'static Slot>,
}

static FIRST: OnceLock<&'static Slot> = OnceLock::new();
static PREVIOUS_HANDLER: OnceLock<libc::sigaction> = OnceLock::new();

/// Lists the memory of a mapped file for as long as it lives.
pub(crate) struct Region {
    slot: &'static Slot,
    _is_spoiled: Arc<AtomicBool>,
}

impl Region {
    /// `is_spoiled` is set if pages of `memory` vanish.
    pub fn new(memory: &[u8], is_spoiled: Arc<AtomicBool>) -> Self {
        static INSTALLED: Once = Once::new();
        INSTALLED.call_once(install_handler);
        let flag = Arc::as_ptr(&is_spoiled).cast_mut();
        let mut link = &FIRST;
        let slot = loop {
            let slot = *link.get_or_init(|| Box::leak(Box::default()));
            if slot
                .is_spoiled
                .compare_exchange(ptr::null_mut(), flag, SeqCst, SeqCst)
                .is_ok()
            {
                break slot;
            }
            link = &slot.next;
        };
        let range = addresses(memory);
        slot.start.store(range.start, SeqCst);
        slot.end.store(range.end, SeqCst);
        slot.generation.fetch_add(1, SeqCst);
        Self {
            slot,
            _is_spoiled: is_spoiled,
        }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        self.slot.generation.fetch_add(1, SeqCst);
        self.slot.is_spoiled.store(ptr::null_mut(), SeqCst);
    }
}

fn addresses(bytes: &[u8]) -> Range<usize> {
    bytes.as_ptr().addr()..bytes.as_ptr().addr() + bytes.len()
}

/// The mapped file that holds `address`, with its range.
fn find(address: usize) -> Option<(&'static Slot, Range<usize>)> {
    let mut slots = std::iter::successors(FIRST.get().copied(), |slot| slot.next.get().copied());
    slots.find_map(|slot| {
        let generation = slot.generation.load(SeqCst);
        let range = slot.start.load(SeqCst)..slot.end.load(SeqCst);
        let is_valid = generation % 2 == 1 && slot.generation.load(SeqCst) == generation;
        (is_valid && range.contains(&address)).then_some((slot, range))
    })
}

/// Gives back the memory behind `bytes`, if they lie in a mapped file. They stay readable, and come
/// back from the file cache when they are touched. Whoever converts a file piece by piece calls
/// this, so that the pieces never add up.
pub fn release(bytes: &[u8]) {
    /// The system maps a whole huge page around what is touched, which brings back the neighbours
    /// that were released.
    const HUGE_PAGE: usize = 2 << 20;
    let wanted = addresses(bytes);
    let Some((_, file)) = find(wanted.start).filter(|_| !bytes.is_empty()) else {
        return;
    };
    let start = (wanted.start - wanted.start % HUGE_PAGE).max(file.start);
    let end = wanted.end.next_multiple_of(HUGE_PAGE).min(file.end);
    // SAFETY: `bytes` keeps the file mapped, the range lies within it and starts on a page, and a
    // page that is dropped from a read-only mapping comes back the same. If the call fails, the
    // pages only stay.
    unsafe {
        libc::madvise(
            bytes.as_ptr().with_addr(start).cast_mut().cast(),
            end - start,
            libc::MADV_DONTNEED,
        )
    };
}

fn install_handler() {
    // SAFETY: zeros are a valid `sigaction`, and the handler has the signature that `SA_SIGINFO`
    // asks for.
    unsafe {
        let mut previous: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGBUS, ptr::null(), &mut previous);
        _ = PREVIOUS_HANDLER.set(previous);
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = on_bus_error as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGBUS, &action, ptr::null_mut());
    }
}

extern "C" fn on_bus_error(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the system passes a valid `info`. The thread that faulted is reading the file, so
    // that stays mapped, and its `Region` keeps the flag alive. Only the file's own range is
    // replaced. Each call is safe in a signal handler.
    unsafe {
        let is_fault = (*info).si_code == libc::BUS_ADRERR;
        if is_fault && let Some((slot, file)) = find((*info).si_addr().addr()) {
            (*slot.is_spoiled.load(SeqCst)).store(true, SeqCst);
            let start = (*info).si_addr().with_addr(file.start);
            let flags = libc::MAP_PRIVATE | libc::MAP_ANON | libc::MAP_FIXED;
            if libc::mmap(start, file.len(), libc::PROT_READ, flags, -1, 0) != libc::MAP_FAILED {
                return;
            }
        }
        if let Some(previous) = PREVIOUS_HANDLER.get() {
            pass_on(previous, signal, info, context);
        }
    }
}

/// Does with a signal what would have been done without the handler here.
///
/// # Safety
/// The arguments must be those of a running handler, and `previous` the action that it replaced.
unsafe fn pass_on(
    previous: &libc::sigaction,
    signal: c_int,
    info: *mut libc::siginfo_t,
    context: *mut c_void,
) {
    type WithInfo = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);
    // SAFETY: the flags say which signature a handler has.
    unsafe {
        match previous.sa_sigaction {
            libc::SIG_DFL | libc::SIG_IGN => {
                libc::sigaction(signal, previous, ptr::null_mut());
                libc::raise(signal);
            }
            handler if previous.sa_flags & libc::SA_SIGINFO != 0 => {
                std::mem::transmute::<usize, WithInfo>(handler)(signal, info, context);
            }
            handler => std::mem::transmute::<usize, extern "C" fn(c_int)>(handler)(signal),
        }
    }
}
