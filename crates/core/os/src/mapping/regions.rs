//! The address ranges of all mapped files.
//!
//! A signal handler looks addresses up here and may take no lock, so the ranges are in a linked
//! list that only grows, and whose slots are reused.

use std::ops::Range;
use std::ptr;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Arc, OnceLock};

use crate::memory::HUGE_PAGE;

#[derive(Default)]
pub struct Slot {
    /// The flag of the file's `Watch`. It is null while the slot is free.
    pub is_overwritten: AtomicPtr<AtomicBool>,
    start: AtomicUsize,
    end: AtomicUsize,
    /// Odd while the range is valid. It tells a reader that the slot was reused between two of its
    /// loads.
    generation: AtomicUsize,
    next: OnceLock<&'static Slot>,
}

static FIRST: OnceLock<&'static Slot> = OnceLock::new();

/// Keeps the address range of a mapped file in the list, until it is dropped.
pub struct Region {
    slot: &'static Slot,
    _is_overwritten: Arc<AtomicBool>,
}

impl Region {
    /// Lists `memory`. `is_overwritten` is set if a truncation of the file takes pages of it away.
    pub fn new(memory: &[u8], is_overwritten: Arc<AtomicBool>) -> Self {
        #[cfg(unix)]
        super::sigbus::install_once();
        let flag = Arc::as_ptr(&is_overwritten).cast_mut();
        let mut link = &FIRST;
        let slot = loop {
            let slot = *link.get_or_init(|| Box::leak(Box::default()));
            if slot
                .is_overwritten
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
            _is_overwritten: is_overwritten,
        }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        self.slot.generation.fetch_add(1, SeqCst);
        self.slot.is_overwritten.store(ptr::null_mut(), SeqCst);
    }
}

fn addresses(bytes: &[u8]) -> Range<usize> {
    bytes.as_ptr().addr()..bytes.as_ptr().addr() + bytes.len()
}

/// The mapped file that holds `address`, with its range.
pub fn find(address: usize) -> Option<(&'static Slot, Range<usize>)> {
    let mut slots = std::iter::successors(FIRST.get().copied(), |slot| slot.next.get().copied());
    slots.find_map(|slot| {
        let generation = slot.generation.load(SeqCst);
        let range = slot.start.load(SeqCst)..slot.end.load(SeqCst);
        let is_valid = generation % 2 == 1 && slot.generation.load(SeqCst) == generation;
        (is_valid && range.contains(&address)).then_some((slot, range))
    })
}

/// Takes the pages of `bytes` out of the resident set, if they lie in a mapped file. They stay
/// readable, and come back from the page cache when they are touched. Code that converts a file
/// piece by piece calls this, so that the pieces never add up. It does nothing on Windows.
pub fn release(bytes: &[u8]) {
    let wanted = addresses(bytes);
    let Some((_, file)) = find(wanted.start).filter(|_| !bytes.is_empty()) else {
        return;
    };
    // The system maps a whole huge page around what is touched, which brings back the neighbours
    // that were released.
    let start = (wanted.start - wanted.start % HUGE_PAGE).max(file.start);
    let end = wanted.end.next_multiple_of(HUGE_PAGE).min(file.end);
    let pages = bytes.as_ptr().with_addr(start);
    #[cfg(unix)]
    #[allow(unsafe_code)]
    // SAFETY: `bytes` keeps the file mapped, the range lies within it and starts on a page, and a
    // page that is dropped from a read-only mapping comes back the same. If the call fails, the
    // pages only stay.
    unsafe {
        libc::madvise(pages.cast_mut().cast(), end - start, libc::MADV_DONTNEED);
    }
    #[cfg(windows)]
    let _ = (pages, end);
}
