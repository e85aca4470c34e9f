//! The memory of a KV cache.

use memmap2::MmapMut;

/// One state of a model's graph: for each head, all pages.
#[derive(Clone, Copy, Debug)]
pub struct StateSize {
    /// Those that this rank has.
    pub heads: usize,
    /// For one page of one head.
    pub page_bytes: usize,
}

/// Pages cost nothing until they are written.
pub struct Cache {
    states: Vec<(MmapMut, usize)>,
    pages: usize,
}

impl Cache {
    /// `None` if the system refuses the memory.
    pub fn new(sizes: &[StateSize], pages: usize) -> Option<Self> {
        let reserve = |&StateSize { heads, page_bytes }: &StateSize| {
            let memory = MmapMut::map_anon(page_bytes.checked_mul(pages)?.checked_mul(heads)?).ok()?;
            // With huge pages the first token would take 2 MB for each head. It is only a hint.
            #[cfg(target_os = "linux")]
            let _ = memory.advise(memmap2::Advice::NoHugePage);
            Some((memory, page_bytes))
        };
        Some(Self { states: sizes.iter().map(reserve).collect::<Option<_>>()?, pages })
    }

    /// Copies one page over another.
    pub fn copy_page(&mut self, [from, to]: [usize; 2]) {
        for (memory, bytes) in &mut self.states {
            for head in memory.chunks_mut(self.pages * *bytes) {
                head.copy_within(from * *bytes..(from + 1) * *bytes, to * *bytes);
            }
        }
    }

    /// For a run.
    pub fn states(&mut self) -> Vec<&mut [u8]> {
        self.states.iter_mut().map(|(memory, _)| &mut memory[..]).collect()
    }
}
