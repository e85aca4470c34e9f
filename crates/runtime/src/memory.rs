//! Large blocks of memory.

use std::sync::Mutex;

use bytes::Bytes;
use memmap2::MmapMut;
use schwann_ir::EvalError;

use crate::lock;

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
        const HUGE_PAGE: usize = 2 << 20;
        // Huge pages spare the TLB, which matters most under a hypervisor; they need their own alignment.
        let is_huge = len >= HUGE_PAGE / 4;
        let mapped = if is_huge {
            len.checked_next_multiple_of(HUGE_PAGE).and_then(|len| len.checked_add(HUGE_PAGE))
        } else {
            Some(len.max(1))
        };
        let mapping = mapped.and_then(|len| MmapMut::map_anon(len).ok()).ok_or(EvalError::OutOfMemory(len))?;
        #[cfg(target_os = "linux")]
        if is_huge {
            // Only a hint: small pages work too.
            _ = mapping.advise(memmap2::Advice::HugePage);
        }
        let start = if is_huge { mapping.as_ptr().align_offset(HUGE_PAGE) } else { 0 };
        Ok(Self { mapping, start, len })
    }

    /// One block for buffers of the given lengths, and where each starts.
    pub fn for_buffers(lengths: impl IntoIterator<Item = usize>) -> Result<(Self, Vec<usize>), EvalError> {
        let (mut starts, mut end) = (Vec::new(), 0_usize);
        for len in lengths {
            starts.push(end);
            let next = end.checked_add(len).and_then(|end| end.checked_next_multiple_of(ALIGNMENT));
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

/// Memory for temporaries, kept between runs; one block for each run that is under way.
#[derive(Default)]
pub(crate) struct Workspaces(Mutex<Vec<Workspace>>);

struct Workspace {
    block: Block,
    /// The runs in a row that needed only a small part of it.
    underused: u32,
}

impl Workspaces {
    /// Lends `len` bytes to `work`.
    pub fn with<R>(&self, len: usize, work: impl FnOnce(&mut [u8]) -> R) -> Result<R, EvalError> {
        /// A block up to this size is always worth keeping.
        const SMALL: usize = 16 << 20;
        /// A run that needs more than this takes so long that mapping it anew costs nothing.
        const HUGE: usize = 256 << 20;
        const PATIENCE: u32 = 8;
        let kept = lock(&self.0).pop().filter(|workspace| workspace.block.len >= len);
        let mut workspace = match kept {
            Some(workspace) => workspace,
            // Untouched pages cost nothing, and the headroom spares slowly growing requests a new block each.
            None => Workspace { block: Block::new(len.saturating_add(len.min(HUGE) / 2))?, underused: 0 },
        };
        let result = work(&mut workspace.block.as_mut()[..len]);
        let is_underused = workspace.block.len > SMALL && workspace.block.len / 4 > len;
        workspace.underused = if is_underused { workspace.underused + 1 } else { 0 };
        if len <= HUGE && workspace.underused < PATIENCE {
            lock(&self.0).push(workspace);
        }
        Ok(result)
    }
}
