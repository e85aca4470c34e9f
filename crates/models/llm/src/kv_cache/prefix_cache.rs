//! The prefix cache: finds the full page that holds given tokens after a given prefix.

use std::collections::HashMap;

use schwann_checkpoint::PAGE_SIZE;

/// Stands for all tokens of a sequence up to the end of some page. Ids are counted, not hashed, so
/// two different prefixes never have the same one. The default is the empty prefix.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct PrefixId(u64);

/// What the keys and values in a full page depend on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct PageKey {
    parent: PrefixId,
    tokens: [u32; PAGE_SIZE],
}

#[derive(Clone, Copy)]
pub struct CachedPage {
    pub page: usize,
    /// The prefix that ends with this page.
    pub prefix: PrefixId,
}

#[derive(Default)]
pub struct PrefixCache {
    pages: HashMap<PageKey, CachedPage>,
    /// The inverse of `pages`.
    keys: HashMap<usize, PageKey>,
    last_id: u64,
}

impl PrefixCache {
    /// The page that holds `tokens` after the prefix `parent`.
    pub fn find(&self, parent: PrefixId, &tokens: &[u32; PAGE_SIZE]) -> Option<CachedPage> {
        self.pages.get(&PageKey { parent, tokens }).copied()
    }

    /// Records that `page` holds `tokens` after the prefix `parent`, unless another page does
    /// already. Returns the prefix that ends with these tokens.
    pub fn insert(
        &mut self,
        page: usize,
        parent: PrefixId,
        &tokens: &[u32; PAGE_SIZE],
    ) -> PrefixId {
        let key = PageKey { parent, tokens };
        if let Some(cached) = self.pages.get(&key) {
            return cached.prefix;
        }
        self.last_id += 1;
        let prefix = PrefixId(self.last_id);
        self.pages.insert(key, CachedPage { page, prefix });
        self.keys.insert(page, key);
        prefix
    }

    pub(super) fn contains(&self, page: usize) -> bool {
        self.keys.contains_key(&page)
    }

    /// Forgets `page`, which is about to be overwritten.
    pub(super) fn evict(&mut self, page: usize) {
        if let Some(key) = self.keys.remove(&page) {
            self.pages.remove(&key);
        }
    }
}
