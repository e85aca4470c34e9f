//! Large blocks of memory.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use bytes::Bytes;
use memmap2::MmapMut;
use schwann_ir::EvalError;
use schwann_os::memory::{HUGE_PAGE, prefer_huge_pages};

use crate::counters::{Charge, MemoryCategory, Meter};
use crate::store::zeroed;
use crate::{HostBuffer, try_lock};

/// Buffers start on cache lines, so that no vector straddles two.
pub(crate) const ALIGNMENT: usize = 64;

/// Zeroed, aligned memory straight from the system, to which it returns on drop.
pub(crate) struct Block {
    mapping: MmapMut,
    start: usize,
    len: usize,
}

impl Block {
    pub fn new(len: usize) -> Result<Self, EvalError> {
        // Huge pages spare the TLB, which matters most under a hypervisor; they need their own
        // alignment.
        let is_huge = len >= HUGE_PAGE / 4;
        let mapped = if is_huge {
            len.checked_next_multiple_of(HUGE_PAGE)
                .and_then(|len| len.checked_add(HUGE_PAGE))
        } else {
            Some(len.max(1))
        };
        let mapping = mapped
            .and_then(|len| MmapMut::map_anon(len).ok())
            .ok_or(EvalError::OutOfMemory(len))?;
        if is_huge {
            prefer_huge_pages(&mapping);
        }
        let start = if is_huge {
            mapping.as_ptr().align_offset(HUGE_PAGE)
        } else {
            0
        };
        Ok(Self {
            mapping,
            start,
            len,
        })
    }

    /// One block for buffers of the given lengths, and where each starts.
    pub fn for_buffers(
        lengths: impl IntoIterator<Item = usize>,
    ) -> Result<(Self, Vec<usize>), EvalError> {
        let mut starts = Vec::new();
        let mut end = 0_usize;
        for len in lengths {
            starts.push(end);
            let next = end
                .checked_add(len)
                .and_then(|end| end.checked_next_multiple_of(ALIGNMENT));
            end = next.ok_or(EvalError::OutOfMemory(len))?;
        }
        Ok((Self::new(end)?, starts))
    }

    pub fn freeze(self) -> Bytes {
        Bytes::from_owner(self)
    }
}

impl AsRef<[u8]> for Block {
    fn as_ref(&self) -> &[u8] {
        &self.mapping[self.start..][..self.len]
    }
}

impl AsMut<[u8]> for Block {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.mapping[self.start..][..self.len]
    }
}

/// Aligned, zeroed memory for some state.
pub fn zeroed_buffer(len: usize) -> Result<Box<dyn HostBuffer>, EvalError> {
    Ok(Box::new(Block::new(len)?))
}

/// Memory for temporaries, kept between runs; one block for each run that is under way.
#[derive(Default)]
pub struct Workspaces {
    kept: Mutex<Vec<Kept>>,
    meter: Meter,
    /// Whether a block stays however large it is, and however little of it is used.
    lasts: bool,
}

struct Kept {
    block: Block,
    /// For the part of it that has been used.
    charge: Charge,
    spares: Vec<Vec<u8>>,
    /// The runs in a row that needed only a small part of it.
    underused: u32,
    since: Instant,
}

/// A block up to this size is always worth keeping.
const SMALL: usize = 16 << 20;
/// A run that needs more than this takes so long that mapping it anew costs nothing.
const HUGE: usize = 256 << 20;

impl Workspaces {
    pub(crate) fn new(meter: Meter) -> Self {
        Self {
            meter,
            ..Self::default()
        }
    }

    /// Memory that is never given back while this lives, for runs that are sure to come again.
    pub fn lasting(meter: Meter) -> Self {
        Self {
            meter,
            lasts: true,
            ..Self::default()
        }
    }

    pub(crate) fn lease(&self) -> Workspace<'_> {
        let mut kept = try_lock(&self.kept).and_then(|mut kept| kept.pop());
        let spares = kept
            .as_mut()
            .map(|kept| std::mem::take(&mut kept.spares))
            .unwrap_or_default();
        Workspace {
            home: self,
            kept,
            spares,
            most_needed: 0,
        }
    }
}

/// The memory of one run, which goes back on drop.
pub(crate) struct Workspace<'a> {
    home: &'a Workspaces,
    kept: Option<Kept>,
    /// The memory of values that passed between segments, the latest last.
    spares: Vec<Vec<u8>>,
    most_needed: usize,
}

impl Workspace<'_> {
    /// `len` bytes, with any contents.
    pub fn get(&mut self, len: usize) -> Result<&mut [u8], EvalError> {
        self.most_needed = self.most_needed.max(len);
        let large_enough = self.kept.take().filter(|kept| kept.block.len >= len);
        let mut kept = match large_enough {
            Some(kept) => kept,
            // Untouched pages cost nothing, and the headroom spares slowly growing requests a new
            // block each.
            None => {
                let block = Block::new(len.saturating_add(len.min(HUGE) / 2))?;
                Kept {
                    block,
                    charge: self.home.meter.charge(MemoryCategory::Scratch),
                    spares: Vec::new(),
                    underused: 0,
                    since: Instant::now(),
                }
            }
        };
        kept.charge.raise_to(len);
        Ok(&mut self.kept.insert(kept).block.as_mut()[..len])
    }

    /// `len` bytes for a value that leaves its segment, with any contents.
    pub fn allocate(&mut self, len: usize) -> Result<Vec<u8>, EvalError> {
        match self.spares.iter().rposition(|spare| spare.len() == len) {
            Some(place) => Ok(self.spares.remove(place)),
            None => zeroed(len),
        }
    }

    /// Takes back a value that is no longer needed. The allocator would give its pages to the
    /// system, and fault them in again in the next run.
    pub fn recycle(&mut self, bytes: Bytes) {
        const LEAST: usize = 32 << 10;
        if (LEAST..=SMALL).contains(&bytes.len()) && bytes.is_unique() {
            self.spares.push(bytes.into());
            while self.spares.iter().map(Vec::len).sum::<usize>() > SMALL {
                self.spares.remove(0);
            }
        }
    }
}

impl Drop for Workspace<'_> {
    fn drop(&mut self) {
        const PATIENCE: u32 = 8;
        /// Blocks that a burst of concurrent runs left behind go after this long.
        const IDLE: Duration = Duration::from_secs(10);
        let Some(Kept {
            block,
            charge,
            underused,
            ..
        }) = self.kept.take()
        else {
            return;
        };
        let underused = if block.len > SMALL && block.len / 4 > self.most_needed {
            underused + 1
        } else {
            0
        };
        let stays = self.home.lasts || self.most_needed <= HUGE && underused < PATIENCE;
        if let Some(mut all) = try_lock(&self.home.kept).filter(|_| stays) {
            let since = Instant::now();
            all.retain(|kept| since - kept.since < IDLE);
            all.push(Kept {
                block,
                charge,
                spares: std::mem::take(&mut self.spares),
                underused,
                since,
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_memory_of_a_large_run_is_given_back() {
        let workspaces = Workspaces::default();
        let kept_after = |len: usize| {
            workspaces.lease().get(len).unwrap();
            workspaces
                .kept
                .lock()
                .unwrap()
                .iter()
                .map(|kept| kept.block.len)
                .sum::<usize>()
        };
        assert_eq!(kept_after(HUGE + 1), 0);
        assert!(kept_after(4 * SMALL) >= 4 * SMALL && kept_after(100) >= 4 * SMALL);
        assert!((0..10).map(|_| kept_after(100)).min().unwrap() < SMALL);
    }
}
