//! Reserves pages for a sequence. When pages run out, sequences of lower priority are preempted:
//! they release their pages and are prefilled again later, as in vLLM's recompute mode.

use std::collections::HashMap;

use schwann_checkpoint::PAGE_SIZE;

use super::request::SequencesByRequest;
use super::schedule::Plan;
use super::{Scheduler, SequenceId};
use crate::kv_cache::PageCopy;

/// The priority of a request for pages, the highest first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Priority {
    /// The request has been starved for too long.
    Protected,
    /// The request needs at most an even share of half the cache, so all such requests fit
    /// together.
    Small,
    Large,
}

impl Scheduler {
    /// Reserves pages for all tokens of a sequence, and returns whether that succeeded. The
    /// sequences that it preempts leave `plan`.
    pub(super) fn reserve(&mut self, id: SequenceId, plan: &mut Plan) -> bool {
        let sequence = self
            .sequences
            .get_mut(&id)
            .expect("the sequence has not been removed");
        let is_new = !sequence.has_pages();
        if is_new {
            sequence.reuse_prefix(&mut self.allocator);
        }
        if !self.has_enough_pages(id) {
            for victim in self.victims(id, plan) {
                self.preempt(victim);
                plan.scheduled.remove(&victim);
            }
        }
        let fits = self.has_enough_pages(id);
        if fits {
            self.allocate(id);
        } else if is_new {
            self.preempt(id);
        }
        fits
    }

    /// Reserves pages for a new sequence outside any step, preempting any other sequence if need
    /// be.
    pub(super) fn reserve_at_once(&mut self, id: SequenceId) {
        let mut plan = self.empty_plan();
        let others = self
            .ranking(&plan.by_request)
            .into_iter()
            .filter(|&other| other != id);
        plan.ranking = Some([id].into_iter().chain(others).collect());
        let fits = self.reserve(id, &mut plan);
        assert!(fits, "a sequence that has been checked fits an empty cache");
    }

    fn has_enough_pages(&self, id: SequenceId) -> bool {
        self.sequences[&id].pages_missing(&self.allocator) <= self.allocator.available()
    }

    fn preempt(&mut self, id: SequenceId) {
        self.sequences
            .get_mut(&id)
            .expect("the sequence has not been removed")
            .release_pages(&mut self.allocator);
    }

    /// Gives a sequence the pages that it lacks, which must be available.
    pub(super) fn allocate(&mut self, id: SequenceId) {
        let sequence = self
            .sequences
            .get_mut(&id)
            .expect("the sequence has not been removed");
        if let Some(index) = sequence.copy_on_write_index(&self.allocator) {
            let copy = PageCopy {
                from: sequence.page_table[index],
                to: self.allocator.allocate(),
            };
            sequence.page_table[index] = copy.to;
            // On a device, `forward` copies the page wherever its keys and values are.
            if self.device.is_none() {
                self.kv_cache.copy_page(copy);
            }
            self.page_copies.push(copy);
            self.allocator.release(copy.from);
        }
        sequence
            .page_table
            .resize_with(sequence.tokens.len().div_ceil(PAGE_SIZE), || {
                self.allocator.allocate()
            });
        sequence
            .encoder_page_table
            .resize_with(sequence.encoder_tokens.len().div_ceil(PAGE_SIZE), || {
                self.allocator.allocate()
            });
    }

    /// The sequences of the lowest priority whose pages make room for `id`. Empty if they would not
    /// make enough.
    fn victims(&self, id: SequenceId, plan: &mut Plan) -> Vec<SequenceId> {
        let ranking = plan
            .ranking
            .get_or_insert_with(|| self.ranking(&plan.by_request));
        let index = ranking
            .iter()
            .position(|&other| other == id)
            .expect("all sequences are ranked");
        let higher = &ranking[..index];
        let lower = &ranking[index + 1..];
        // A sequence may stay idle for ever, so the highest active sequence may preempt idle ones
        // of any rank.
        let is_first = higher.iter().all(|other| self.sequences[other].is_idle);
        let candidates = lower
            .iter()
            .rev()
            .chain(if is_first { higher } else { &[] }.iter().rev());

        let sequence = &self.sequences[&id];
        let page_to_copy = sequence
            .copy_on_write_index(&self.allocator)
            .map(|index| sequence.page_table[index]);
        let mut lacking = sequence.pages_missing(&self.allocator) - self.allocator.available();
        let mut releases = HashMap::<usize, usize>::new();
        let mut victims = Vec::new();
        for &victim in candidates.filter(|victim| self.sequences[victim].has_pages()) {
            victims.push(victim);
            for page in self.sequences[&victim].pages() {
                let released = releases.entry(page).or_default();
                *released += 1;
                // A page that only `id` still uses needs no copy, which is as good as a free page.
                if self.allocator.ref_count(page) - *released
                    == usize::from(Some(page) == page_to_copy)
                {
                    lacking = lacking.saturating_sub(1);
                }
            }
            if lacking == 0 {
                return victims;
            }
        }
        Vec::new()
    }

    /// All sequences, from the highest priority down. Among requests of one [`Priority`], the first
    /// sequence of each comes before the second of any, and then older requests come first.
    fn ranking(&self, by_request: &SequencesByRequest) -> Vec<SequenceId> {
        let fair_share = self.allocator.capacity() / (2 * by_request.len());
        let mut ranking = Vec::new();
        for (request, ids) in by_request {
            let pages: usize = ids.iter().map(|id| self.sequences[id].pages_needed()).sum();
            let priority = if self.requests[request].is_protected() {
                Priority::Protected
            } else if pages <= fair_share {
                Priority::Small
            } else {
                Priority::Large
            };
            for (index, &id) in ids.iter().enumerate() {
                ranking.push((priority, index, request, id));
            }
        }
        ranking.sort_unstable();
        ranking.into_iter().map(|(.., id)| id).collect()
    }
}
