//! The pages of the KV cache: who uses them, and which hold a prefix that is worth finding again.

use std::collections::{BTreeMap, HashMap};

use schwann_checkpoint::PAGE_SIZE;

/// Stands for all tokens up to the end of some page. No two different runs of tokens ever have the
/// same.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(super) struct Prefix(u64);

/// A full page's tokens, and those before them.
type Key = (Prefix, [u32; PAGE_SIZE]);

#[derive(Default)]
struct Page {
    users: usize,
    /// What it can be found by.
    key: Option<Key>,
    /// Its place in `idle`, while it is there.
    idle_since: u64,
}

pub(super) struct Pages {
    capacity: usize,
    /// Those that have ever been used. The others cost no memory.
    pages: Vec<Page>,
    free: Vec<usize>,
    /// Pages without users that can still be found, from the one that has been so longest.
    idle: BTreeMap<u64, usize>,
    known: HashMap<Key, (usize, Prefix)>,
    clock: u64,
}

impl Pages {
    pub fn new(capacity: usize) -> Self {
        Self {
            capacity,
            pages: Vec::new(),
            free: Vec::new(),
            idle: BTreeMap::new(),
            known: HashMap::new(),
            clock: 0,
        }
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// How many [`Self::take`] can give.
    pub fn available(&self) -> usize {
        self.free.len() + self.capacity - self.pages.len() + self.idle.len()
    }

    /// A page for one user, which forgets a prefix only if there is no other. One must be
    /// available.
    pub fn take(&mut self) -> usize {
        if self.free.is_empty() && self.pages.len() < self.capacity {
            self.free.push(self.pages.len());
            self.pages.push(Page::default());
        }
        let page = self
            .free
            .pop()
            .or_else(|| Some(self.idle.pop_first()?.1))
            .expect("a page is available");
        let old = std::mem::replace(
            &mut self.pages[page],
            Page {
                users: 1,
                ..Page::default()
            },
        );
        old.key.and_then(|key| self.known.remove(&key));
        page
    }

    pub fn share(&mut self, page: usize) {
        if self.pages[page].users == 0 {
            self.idle.remove(&self.pages[page].idle_since);
        }
        self.pages[page].users += 1;
    }

    pub fn users(&self, page: usize) -> usize {
        self.pages[page].users
    }

    pub fn release(&mut self, index: usize) {
        let page = &mut self.pages[index];
        page.users -= 1;
        match (page.users, page.key) {
            (0, None) => self.free.push(index),
            (0, Some(_)) => {
                self.clock += 1;
                page.idle_since = self.clock;
                self.idle.insert(self.clock, index);
            }
            _ => {}
        }
    }

    /// The page that holds `tokens` after `prefix`, and the prefix that it ends.
    pub fn find(&self, prefix: Prefix, tokens: &[u32; PAGE_SIZE]) -> Option<(usize, Prefix)> {
        self.known.get(&(prefix, *tokens)).copied()
    }

    /// Notes that `page` holds `tokens` after `prefix`, unless another does too. Gives the prefix
    /// that it ends.
    pub fn remember(&mut self, page: usize, prefix: Prefix, tokens: &[u32; PAGE_SIZE]) -> Prefix {
        let (_, longer) = self.known.entry((prefix, *tokens)).or_insert_with(|| {
            self.pages[page].key = Some((prefix, *tokens));
            self.clock += 1;
            (page, Prefix(self.clock))
        });
        *longer
    }
}
