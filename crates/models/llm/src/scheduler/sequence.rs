//! One sequence of tokens, and its page table.

use schwann_checkpoint::PAGE_SIZE;

use super::request::RequestKey;
use crate::kv_cache::{PageAllocator, PrefixId};

#[derive(Clone, Default)]
pub(super) struct Sequence {
    pub request: RequestKey,
    /// The prompt, and the output so far.
    pub tokens: Vec<u32>,
    /// How many of the tokens, counted from the last, are a draft.
    pub drafted: usize,
    /// How many of the tokens have their keys and values in the KV cache.
    pub computed: usize,
    pub page_table: Vec<usize>,
    /// The prefix that its first `prefix_pages` hold. `None` if it does not use the prefix cache.
    pub prefix: Option<PrefixId>,
    pub prefix_pages: usize,
    /// The input of an encoder, which runs whole in the step that computes the first token.
    pub encoder_tokens: Vec<u32>,
    /// The pages of the cross-attention keys and values.
    pub encoder_page_table: Vec<usize>,
    /// Whether it has given the logits of its last token, and waits for the next token.
    pub is_idle: bool,
    /// Whether a device has failed to sample its next token, so that the host needs the logits.
    pub needs_logits: bool,
}

impl Sequence {
    /// How many of its tokens have yet to go through the model.
    pub fn uncomputed(&self) -> usize {
        self.tokens.len() - self.computed
    }

    /// How many of its tokens are not a draft.
    pub fn confirmed(&self) -> usize {
        self.tokens.len() - self.drafted
    }

    /// False while it waits to be admitted, and again after it has been preempted.
    pub fn has_pages(&self) -> bool {
        !self.page_table.is_empty()
    }

    pub fn is_in_prefill(&self) -> bool {
        self.uncomputed() > 1 || self.computed == 0
    }

    /// The number of pages that all its tokens take, shared or not.
    pub fn pages_needed(&self) -> usize {
        self.tokens.len().div_ceil(PAGE_SIZE) + self.encoder_tokens.len().div_ceil(PAGE_SIZE)
    }

    /// The pages that it has a reference to.
    pub fn pages(&self) -> impl DoubleEndedIterator<Item = usize> {
        self.encoder_page_table
            .iter()
            .chain(&self.page_table)
            .copied()
    }

    /// Takes the pages of its longest cached prefix. The last token is always left to compute,
    /// since its logits are needed.
    pub fn reuse_prefix(&mut self, allocator: &mut PageAllocator) {
        let (full_pages, _) = self.tokens[..self.confirmed() - 1].as_chunks();
        let Some(prefix) = &mut self.prefix else {
            return;
        };
        for tokens in full_pages {
            let Some(cached) = allocator.prefix_cache.find(*prefix, tokens) else {
                break;
            };
            allocator.share(cached.page);
            self.page_table.push(cached.page);
            self.computed += PAGE_SIZE;
            self.prefix_pages += 1;
            *prefix = cached.prefix;
        }
    }

    /// The index in the page table of the page that the next token goes to, if a fork still shares
    /// that page, so that it must be copied first.
    pub fn copy_on_write_index(&self, allocator: &PageAllocator) -> Option<usize> {
        let index = self.computed / PAGE_SIZE;
        let &page = self.page_table.get(index)?;
        (allocator.ref_count(page) > 1).then_some(index)
    }

    /// The number of pages to allocate before all its tokens can be computed.
    pub fn pages_missing(&self, allocator: &PageAllocator) -> usize {
        let held = self.page_table.len() + self.encoder_page_table.len();
        self.pages_needed() - held + usize::from(self.copy_on_write_index(allocator).is_some())
    }

    /// Counts `count` more tokens as computed.
    pub fn advance(&mut self, count: usize, allocator: &mut PageAllocator) {
        self.computed += count;
        self.is_idle = self.uncomputed() == 0;
        self.cache_full_pages(allocator);
    }

    /// Puts `tokens`, at least one, in place of its draft. The last is always left to compute.
    pub fn extend(&mut self, tokens: &[u32], allocator: &mut PageAllocator) {
        let start = self.confirmed();
        let pairs = self.tokens[start..].iter().zip(&tokens[..tokens.len() - 1]);
        let accepted = pairs
            .take_while(|(drafted, token)| drafted == token)
            .count();
        self.computed = self.computed.min(start + accepted);
        self.tokens.truncate(start);
        self.tokens.extend_from_slice(tokens);
        self.drafted = 0;
        self.is_idle = false;
        let pages = self.tokens.len().div_ceil(PAGE_SIZE);
        for page in self.page_table.drain(pages.min(self.page_table.len())..) {
            allocator.release(page);
        }
        self.cache_full_pages(allocator);
    }

    /// Puts its new full pages into the prefix cache. A page with draft tokens may yet be
    /// overwritten, so it stays out.
    fn cache_full_pages(&mut self, allocator: &mut PageAllocator) {
        let (full_pages, _) = self.tokens[..self.computed.min(self.confirmed())].as_chunks();
        let Some(prefix) = &mut self.prefix else {
            return;
        };
        let pages = self.page_table.iter().zip(full_pages);
        for (&page, tokens) in pages.skip(self.prefix_pages) {
            *prefix = allocator.prefix_cache.insert(page, *prefix, tokens);
        }
        self.prefix_pages = full_pages.len();
    }

    /// Releases its pages, so that its tokens will have to be prefilled again.
    pub fn release_pages(&mut self, allocator: &mut PageAllocator) {
        // In reverse, so that the end of a cached prefix is evicted before its start.
        for page in self.pages().rev() {
            allocator.release(page);
        }
        self.page_table.clear();
        self.encoder_page_table.clear();
        self.computed = 0;
        self.prefix_pages = 0;
        if let Some(prefix) = &mut self.prefix {
            *prefix = PrefixId::default();
        }
    }
}
