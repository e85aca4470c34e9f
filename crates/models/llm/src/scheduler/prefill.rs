//! Chunked prefill: shares a step's token budget between the prompts of all requests.
//!
//! Half of the budget goes to the requests with the least left to prefill, so a short prompt never
//! waits for a long one. The rest goes round-robin, so a long prompt never starves. Within a
//! request the oldest sequences go first, so that the others take no pages yet.

use super::request::RequestKey;
use super::schedule::Plan;
use super::{Scheduler, SequenceId};

/// Attention makes a prompt's tokens slower as it goes on. While other requests wait for the step,
/// a token costs one unit of the budget for each so many tokens before it, up to `MAX_TOKEN_COST`.
const CONTEXT_PER_TOKEN_COST: usize = 2048;
const MAX_TOKEN_COST: usize = 4;
/// A prompt waits for another that is about to put this many of its tokens into the prefix cache.
const PREFIX_WORTH_WAITING: usize = 128;

/// The sequences of one request that are in prefill.
struct PendingPrefill {
    request: RequestKey,
    sequences: Vec<SequenceId>,
    /// The tokens that they have left to prefill.
    tokens: usize,
}

impl Scheduler {
    pub(super) fn plan_prefill(&mut self, plan: &mut Plan) {
        let mut queue = Vec::new();
        let mut admitted = Vec::new();
        for (&request, ids) in &plan.by_request {
            let pending = self.pending_prefill(request, ids);
            for &id in &pending.sequences {
                if self.sequences[&id].pages_missing(&self.allocator) == 0 {
                    admitted.push(id);
                }
            }
            if !pending.sequences.is_empty() {
                queue.push(pending);
            }
        }

        let mut budget = self.prefill_tokens() / 2;
        queue.sort_by_key(|pending| pending.tokens);
        for pending in &queue {
            self.schedule_prefill(pending, &mut budget, &mut admitted, plan);
        }

        budget += self.prefill_tokens() / 2;
        queue.sort_by_key(|pending| self.requests[&pending.request].last_prefill);
        for pending in &queue {
            let before = budget;
            self.schedule_prefill(pending, &mut budget, &mut admitted, plan);
            if budget < before {
                self.request(pending.request).last_prefill = self.tick();
            }
        }
    }

    /// Those of a request's sequences, `ids`, that may be prefilled. A request starts no more
    /// sequences than a step can decode.
    fn pending_prefill(&self, request: RequestKey, ids: &[SequenceId]) -> PendingPrefill {
        let mut pending = PendingPrefill {
            request,
            sequences: Vec::new(),
            tokens: 0,
        };
        let active = ids.iter().filter(|id| !self.sequences[id].is_idle);
        for (index, &id) in active.enumerate() {
            let sequence = &self.sequences[&id];
            if sequence.is_in_prefill() && (index < self.max_sequences() || sequence.has_pages()) {
                pending.sequences.push(id);
                pending.tokens += sequence.uncomputed() + sequence.encoder_tokens.len();
            }
        }
        pending
    }

    /// Spends `budget` on the prompts of one request. `admitted` lists the prompts, of any request,
    /// that have all their pages.
    fn schedule_prefill(
        &mut self,
        pending: &PendingPrefill,
        budget: &mut usize,
        admitted: &mut Vec<SequenceId>,
        plan: &mut Plan,
    ) {
        let mut is_out_of_pages = false;
        for &id in &pending.sequences {
            let planned = plan.scheduled.get(&id).copied().unwrap_or(0);
            if *budget == 0 || planned == 0 && plan.scheduled.len() == self.max_sequences() {
                return;
            }
            let is_new = !self.sequences[&id].has_pages();
            if is_new && (is_out_of_pages || self.should_wait_for_prefix(id, admitted)) {
                continue;
            }
            if !self.reserve(id, plan) {
                is_out_of_pages = true;
                continue;
            }
            if is_new {
                admitted.push(id);
            }

            let sequence = &self.sequences[&id];
            let others_wait = plan.by_request.len() > 1;
            let token_cost = if others_wait {
                (sequence.computed / CONTEXT_PER_TOKEN_COST).clamp(1, MAX_TOKEN_COST)
            } else {
                1
            };
            let tokens = (sequence.uncomputed() - planned).min(budget.div_ceil(token_cost));
            let mut cost = tokens * token_cost;
            if planned == 0 {
                cost += sequence.encoder_tokens.len();
            }
            *budget = budget.saturating_sub(cost);
            plan.scheduled.insert(id, planned + tokens);
        }
    }

    /// Whether prefilling `id` now would repeat work that one of the `admitted` prompts is about to
    /// put into the prefix cache.
    fn should_wait_for_prefix(&self, id: SequenceId, admitted: &[SequenceId]) -> bool {
        let tokens = &self.sequences[&id].tokens;
        self.prefix_caching
            && admitted.iter().any(|other| {
                let other = &self.sequences[other];
                let prefix = other.tokens.get(..other.computed + PREFIX_WORTH_WAITING);
                other.has_pages() && prefix.is_some_and(|prefix| tokens.starts_with(prefix))
            })
    }
}
