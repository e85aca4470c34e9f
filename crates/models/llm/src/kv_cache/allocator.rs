//! Allocates the pages of the KV cache, and counts the references to each.
//!
//! A page that loses its last reference stays in the prefix cache if it is there. Such pages are
//! evicted, the least recently used first, only when no other page is free.

use std::collections::BTreeMap;

use super::prefix_cache::PrefixCache;

#[derive(Default)]
struct Page {
    ref_count: usize,
    /// Its key in `evictable`, while it is there.
    released_at: u64,
}

pub struct PageAllocator {
    pub prefix_cache: PrefixCache,
    capacity: usize,
    /// The pages that have ever been allocated. The others cost no memory.
    pages: Vec<Page>,
    /// Unreferenced pages that are not in the prefix cache.
    free: Vec<usize>,
    /// Unreferenced pages that are in the prefix cache, by the time of their release.
    evictable: BTreeMap<u64, usize>,
    clock: u64,
}

impl PageAllocator {
    pub fn new(capacity: usize) -> Self {
        Self {
            prefix_cache: PrefixCache::default(),
            capacity,
            pages: Vec::new(),
            free: Vec::new(),
            evictable: BTreeMap::new(),
            clock: 0,
        }
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// How many pages [`Self::allocate`] can give.
    pub fn available(&self) -> usize {
        self.free.len() + self.capacity - self.pages.len() + self.evictable.len()
    }

    /// A page with one reference. One must be [available](Self::available).
    pub fn allocate(&mut self) -> usize {
        let page = if let Some(page) = self.free.pop() {
            page
        } else if self.pages.len() < self.capacity {
            self.pages.push(Page::default());
            self.pages.len() - 1
        } else {
            let (_, page) = self.evictable.pop_first().expect("a page is available");
            self.prefix_cache.evict(page);
            page
        };
        self.pages[page].ref_count = 1;
        page
    }

    /// Adds a reference to a page that another sequence or the prefix cache holds.
    pub fn share(&mut self, index: usize) {
        let page = &mut self.pages[index];
        if page.ref_count == 0 {
            self.evictable.remove(&page.released_at);
        }
        page.ref_count += 1;
    }

    pub fn ref_count(&self, page: usize) -> usize {
        self.pages[page].ref_count
    }

    /// Drops one reference to a page.
    pub fn release(&mut self, index: usize) {
        let page = &mut self.pages[index];
        page.ref_count -= 1;
        if page.ref_count > 0 {
            return;
        }
        if self.prefix_cache.contains(index) {
            self.clock += 1;
            page.released_at = self.clock;
            self.evictable.insert(self.clock, index);
        } else {
            self.free.push(index);
        }
    }
}
