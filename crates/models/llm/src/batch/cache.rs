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

impl StateSize {
    /// The offsets from and to which bytes move, in a cache of so many `pages`, when these are
    /// `copied` over each other.
    pub fn copies(&self, pages: usize, copied: &[[usize; 2]]) -> Vec<[usize; 2]> {
        let in_heads = |pair: [usize; 2]| {
            (0..self.heads)
                .map(move |head| pair.map(|page| (head * pages + page) * self.page_bytes))
        };
        copied.iter().copied().flat_map(in_heads).collect()
    }
}

/// Pages cost nothing until they are written.
pub struct Cache {
    states: Vec<(MmapMut, StateSize)>,
    pages: usize,
}

impl Cache {
    /// `None` if the system refuses the memory.
    pub fn new(sizes: &[StateSize], pages: usize) -> Option<Self> {
        let reserve = |size: &StateSize| {
            let memory = MmapMut::map_anon(
                size.page_bytes
                    .checked_mul(pages)?
                    .checked_mul(size.heads)?,
            )
            .ok()?;
            // With huge pages the first token would take 2 MB for each head. It is only a hint.
            #[cfg(target_os = "linux")]
            let _ = memory.advise(memmap2::Advice::NoHugePage);
            Some((memory, *size))
        };
        Some(Self {
            states: sizes.iter().map(reserve).collect::<Option<_>>()?,
            pages,
        })
    }

    /// Copies one page over another.
    pub fn copy_page(&mut self, pair: [usize; 2]) {
        for (memory, size) in &mut self.states {
            for [from, to] in size.copies(self.pages, &[pair]) {
                memory.copy_within(from..from + size.page_bytes, to);
            }
        }
    }

    /// For a run.
    pub fn states(&mut self) -> Vec<&mut [u8]> {
        self.states
            .iter_mut()
            .map(|(memory, _)| &mut memory[..])
            .collect()
    }
}
