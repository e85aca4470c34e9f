//! One sequence of tokens, and its part of the cache.

use schwann_checkpoint::PAGE_SIZE;

use super::pages::{Pages, Prefix};
use super::requests::RequestKey;

#[derive(Clone, Default)]
pub(super) struct Sequence {
    pub request: RequestKey,
    pub tokens: Vec<u32>,
    /// How many of them are in the cache.
    pub read: usize,
    pub pages: Vec<usize>,
    /// What its full pages hold, if it takes part in the prefix cache.
    pub prefix: Option<Prefix>,
    /// What an encoder reads, in the same step as the first of the tokens.
    pub source: Vec<u32>,
    pub source_pages: Vec<usize>,
    /// Whether it has given the logits of its last token, and waits for another.
    pub is_resting: bool,
}

impl Sequence {
    pub fn unread(&self) -> &[u32] {
        &self.tokens[self.read..]
    }

    /// Whether it has pages.
    pub fn has_started(&self) -> bool {
        !self.pages.is_empty()
    }

    pub fn is_in_prefill(&self) -> bool {
        self.unread().len() > 1 || self.read == 0
    }

    /// For all its tokens, shared or not.
    pub fn pages_needed(&self) -> usize {
        self.tokens.len().div_ceil(PAGE_SIZE) + self.source.len().div_ceil(PAGE_SIZE)
    }

    pub fn held(&self) -> impl DoubleEndedIterator<Item = usize> {
        self.source_pages.iter().chain(&self.pages).copied()
    }

    /// Takes over the pages that already hold its first tokens. The last token is left, for its
    /// logits.
    pub fn reuse_prefix(&mut self, pages: &mut Pages) {
        for tokens in self.tokens[..self.tokens.len() - 1].as_chunks().0 {
            let Some((page, longer)) = self.prefix.and_then(|prefix| pages.find(prefix, tokens))
            else {
                break;
            };
            pages.share(page);
            self.pages.push(page);
            (self.prefix, self.read) = (Some(longer), self.read + PAGE_SIZE);
        }
    }

    /// The index of a page that it is going to write to, and that a fork still shares.
    pub fn shared_page(&self, pages: &Pages) -> Option<usize> {
        Some(self.read / PAGE_SIZE).filter(|&index| {
            self.pages
                .get(index)
                .is_some_and(|&page| pages.users(page) > 1)
        })
    }

    /// The pages that it lacks for reading all its tokens.
    pub fn missing(&self, pages: &Pages) -> usize {
        let held = self.pages.len() + self.source_pages.len();
        self.pages_needed() - held + usize::from(self.shared_page(pages).is_some())
    }

    /// Counts `count` more tokens as read.
    pub fn advance(&mut self, count: usize, pages: &mut Pages) {
        let (full, _) = self.tokens[..self.read + count].as_chunks();
        for (&page, tokens) in self.pages.iter().zip(full).skip(self.read / PAGE_SIZE) {
            self.prefix = self
                .prefix
                .map(|prefix| pages.remember(page, prefix, tokens));
        }
        self.read += count;
        self.is_resting = self.unread().is_empty();
    }

    /// Gives back its pages, so that its tokens will have to be read again.
    pub fn evict(&mut self, pages: &mut Pages) {
        // The end of a prefix is then forgotten before its start.
        for page in self.held().rev() {
            pages.release(page);
        }
        self.pages.clear();
        self.source_pages.clear();
        (self.read, self.prefix) = (0, self.prefix.map(|_| Prefix::default()));
    }
}
