//! Gets a sequence its pages. When they run out, sequences with a worse claim give theirs back and
//! are prefilled again.

use std::collections::HashMap;

use schwann_checkpoint::PAGE_SIZE;

use super::plan::Plan;
use super::requests::Members;
use super::{Batcher, SequenceId};

/// The claim of a request to pages, the best first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Priority {
    /// It has waited too long.
    Protected,
    /// It needs no more than its even share of half the cache, so all such requests fit together.
    Small,
    Large,
}

impl Batcher {
    /// Gets pages for all tokens of a sequence, and tells whether it has them. The sequences that
    /// it preempts leave `plan`.
    pub(super) fn reserve(&mut self, id: SequenceId, plan: &mut Plan) -> bool {
        let own = self
            .sequences
            .get_mut(&id)
            .expect("the sequence has not been removed");
        let is_starting = !own.has_started();
        if is_starting {
            own.reuse_prefix(&mut self.pages);
        }
        if !self.has_room_for(id) {
            for victim in self.victims(id, plan) {
                self.preempt(victim);
                plan.counts.remove(&victim);
            }
        }
        let fits = self.has_room_for(id);
        if fits {
            self.allocate(id);
        } else if is_starting {
            self.preempt(id);
        }
        fits
    }

    /// Gets a new sequence its pages outside of any step, whoever has them.
    pub(super) fn reserve_at_once(&mut self, id: SequenceId) {
        let mut plan = self.empty_plan();
        let others = self
            .ranking(&plan.members)
            .into_iter()
            .filter(|&other| other != id);
        plan.ranking = Some([id].into_iter().chain(others).collect());
        let fits = self.reserve(id, &mut plan);
        assert!(fits, "a sequence that has been checked fits an empty cache");
    }

    fn has_room_for(&self, id: SequenceId) -> bool {
        self.sequences[&id].missing(&self.pages) <= self.pages.available()
    }

    fn preempt(&mut self, id: SequenceId) {
        self.sequences
            .get_mut(&id)
            .expect("the sequence has not been removed")
            .evict(&mut self.pages);
    }

    fn allocate(&mut self, id: SequenceId) {
        let own = self
            .sequences
            .get_mut(&id)
            .expect("the sequence has not been removed");
        if let Some(index) = own.shared_page(&self.pages) {
            let shared = own.pages[index];
            own.pages[index] = self.pages.take();
            self.cache.copy_page([shared, own.pages[index]]);
            self.copied.push([shared, own.pages[index]]);
            self.pages.release(shared);
        }
        own.pages
            .resize_with(own.tokens.len().div_ceil(PAGE_SIZE), || self.pages.take());
        own.source_pages
            .resize_with(own.source.len().div_ceil(PAGE_SIZE), || self.pages.take());
    }

    /// The sequences with the worst claims whose pages make room for `id`. None if they would not
    /// make enough.
    fn victims(&self, id: SequenceId, plan: &mut Plan) -> Vec<SequenceId> {
        let ranking = plan
            .ranking
            .get_or_insert_with(|| self.ranking(&plan.members));
        let place = ranking
            .iter()
            .position(|&other| other == id)
            .expect("all sequences are ranked");
        let better = &ranking[..place];
        let worse = &ranking[place + 1..];
        // Resting sequences may rest for ever, so the best of the others can preempt them too.
        let is_first = better.iter().all(|other| self.sequences[other].is_resting);
        let candidates = worse
            .iter()
            .rev()
            .chain(if is_first { better } else { &[] }.iter().rev());

        let own = &self.sequences[&id];
        let page_to_copy = own.shared_page(&self.pages).map(|index| own.pages[index]);
        let mut lacking = own.missing(&self.pages) - self.pages.available();
        let mut releases = HashMap::<usize, usize>::new();
        let mut victims = Vec::new();
        for &victim in candidates.filter(|victim| self.sequences[victim].has_started()) {
            victims.push(victim);
            for page in self.sequences[&victim].held() {
                let released = releases.entry(page).or_default();
                *released += 1;
                // A page that only `id` still uses needs no copy, which is as good as a free page.
                if self.pages.users(page) - *released == usize::from(Some(page) == page_to_copy) {
                    lacking = lacking.saturating_sub(1);
                }
            }
            if lacking == 0 {
                return victims;
            }
        }
        Vec::new()
    }

    /// Among requests of one priority, the first sequences of all go before the second of any, and
    /// then the older first.
    fn ranking(&self, members: &Members) -> Vec<SequenceId> {
        let small = self.pages.capacity() / (2 * members.len());
        let mut ranking = Vec::new();
        for (request, ids) in members {
            let priority = if self.requests[request].is_protected() {
                Priority::Protected
            } else if ids
                .iter()
                .map(|id| self.sequences[id].pages_needed())
                .sum::<usize>()
                <= small
            {
                Priority::Small
            } else {
                Priority::Large
            };
            ranking.extend(
                ids.iter()
                    .enumerate()
                    .map(|(place, &id)| (priority, place, request, id)),
            );
        }
        ranking.sort_unstable();
        ranking.into_iter().map(|(.., id)| id).collect()
    }
}
