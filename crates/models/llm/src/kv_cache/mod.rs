//! The paged KV cache.
//!
//! A page, vLLM's block, holds the keys and values of [`PAGE_SIZE`](schwann_checkpoint::PAGE_SIZE)
//! tokens, and has the same index in every layer. [`KvCache`] is the memory. [`PageAllocator`]
//! counts the references to each page, and keeps full pages findable in the prefix cache. The page
//! table of a sequence is with the scheduler's `Sequence`.

mod allocator;
mod prefix_cache;

pub(crate) use allocator::PageAllocator;
use memmap2::MmapMut;
pub(crate) use prefix_cache::PrefixId;

/// The size of a KV cache, and how it is used.
pub struct KvCacheConfig {
    /// The size of each state tensor of the graph: the keys and the values of each layer.
    pub tensors: Vec<KvTensorSize>,
    /// The most tokens that the cache holds, over all sequences.
    pub tokens: usize,
    /// Whether a prompt may reuse the pages of an earlier prompt that began with the same tokens.
    pub prefix_caching: bool,
}

/// The size of the keys, or of the values, of one layer. They are laid out as
/// `[KV heads, pages, bytes of a page]`.
#[derive(Clone, Copy, Debug)]
pub struct KvTensorSize {
    /// The number of KV heads on this rank.
    pub heads: usize,
    /// The bytes of one page of one head.
    pub page_bytes: usize,
}

/// A copy-on-write: a sequence gets its own copy of a page that it shared with a fork.
#[derive(Clone, Copy, Debug)]
pub struct PageCopy {
    /// The shared page.
    pub from: usize,
    /// The page that is overwritten.
    pub to: usize,
}

impl KvTensorSize {
    /// The `[from, to]` byte offsets that carry out `copies` in a tensor of `page_count` pages.
    /// There is a pair for each copy and head, and each pair moves `page_bytes`.
    pub fn copy_offsets(&self, page_count: usize, copies: &[PageCopy]) -> Vec<[usize; 2]> {
        let mut offsets = Vec::new();
        for copy in copies {
            for head in 0..self.heads {
                let offset = |page: usize| (head * page_count + page) * self.page_bytes;
                offsets.push([offset(copy.from), offset(copy.to)]);
            }
        }
        offsets
    }
}

/// The memory of a KV cache. It is only reserved: a page costs nothing until it is written.
pub struct KvCache {
    tensors: Vec<(MmapMut, KvTensorSize)>,
    page_count: usize,
}

impl KvCache {
    /// Reserves `page_count` pages for each of `sizes`. `None` if the system refuses the memory.
    pub fn new(sizes: &[KvTensorSize], page_count: usize) -> Option<Self> {
        let mut tensors = Vec::new();
        for &size in sizes {
            let bytes = size
                .page_bytes
                .checked_mul(page_count)?
                .checked_mul(size.heads)?;
            let memory = MmapMut::map_anon(bytes).ok()?;
            // With huge pages the first token would take 2 MB for each head. It is only a hint.
            schwann_os::memory::avoid_huge_pages(&memory);
            tensors.push((memory, size));
        }
        Some(Self {
            tensors,
            page_count,
        })
    }

    /// Copies one page over another, in all layers.
    pub fn copy_page(&mut self, copy: PageCopy) {
        for (memory, size) in &mut self.tensors {
            for [from, to] in size.copy_offsets(self.page_count, &[copy]) {
                memory.copy_within(from..from + size.page_bytes, to);
            }
        }
    }

    /// The bytes of each tensor, to bind as the state of the graph.
    pub fn tensors(&mut self) -> Vec<&mut [u8]> {
        self.tensors
            .iter_mut()
            .map(|(memory, _)| &mut memory[..])
            .collect()
    }
}
