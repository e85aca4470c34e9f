//! Shares the tokens of a step between requests.
//!
//! Half of the prefill budget goes to the requests with the least left to prefill, so a short
//! prompt never waits for a long one. The rest goes to the requests in turn, so a long prompt never
//! starves. Decode slots are dealt out one at a time, in turn. Within a request the oldest
//! sequences go first, so that the others take no pages yet.

use std::collections::{BTreeMap, VecDeque};

use super::requests::{Members, RequestKey};
use super::{Batcher, CHUNK, MAX_SEQUENCES, SequenceId};

/// Attention makes a prompt's tokens slower as it goes on. While other requests wait for the step,
/// a token counts once for each this many tokens before it, up to `MAX_TOKEN_COST`.
const CONTEXT_PER_TOKEN_COST: usize = 2048;
const MAX_TOKEN_COST: usize = 4;
/// A prompt waits for another that is about to put this many of its tokens into the prefix cache.
const PREFIX_WORTH_WAITING: usize = CHUNK / 2;

/// A step while it is being planned.
pub(super) struct Plan {
    pub members: Members,
    /// The sequences in the step, each with its number of tokens.
    pub counts: BTreeMap<SequenceId, usize>,
    /// All sequences, from the best claim to pages down. Made only when pages run out.
    pub ranking: Option<Vec<SequenceId>>,
}

/// The sequences of one request that are in prefill.
struct Prompts {
    request: RequestKey,
    sequences: Vec<SequenceId>,
    tokens: usize,
}

impl Batcher {
    /// The sequences of the next step, each with its number of tokens. They have their pages.
    pub(super) fn plan(&mut self) -> BTreeMap<SequenceId, usize> {
        let mut plan = self.empty_plan();
        self.requests
            .retain(|request, _| plan.members.contains_key(request));
        self.plan_prefill(&mut plan);
        self.plan_decode(&mut plan);
        self.watch_oldest(&plan);
        plan.counts
    }

    pub(super) fn empty_plan(&self) -> Plan {
        let mut members = Members::new();
        for (&id, sequence) in &self.sequences {
            members.entry(sequence.request).or_default().push(id);
        }
        Plan {
            members,
            counts: BTreeMap::new(),
            ranking: None,
        }
    }

    fn plan_prefill(&mut self, plan: &mut Plan) {
        let mut queue: Vec<_> = plan
            .members
            .iter()
            .map(|(&request, ids)| self.prompts(request, ids))
            .collect();
        queue.retain(|prompts| !prompts.sequences.is_empty());
        let mut leaders: Vec<_> = queue
            .iter()
            .flat_map(|prompts| &prompts.sequences)
            .copied()
            .collect();
        leaders.retain(|id| self.sequences[id].missing(&self.pages) == 0);

        let mut budget = CHUNK / 2;
        queue.sort_by_key(|prompts| prompts.tokens);
        for prompts in &queue {
            self.prefill(prompts, &mut budget, &mut leaders, plan);
        }

        budget += CHUNK / 2;
        queue.sort_by_key(|prompts| self.requests[&prompts.request].last_prefill);
        for prompts in &queue {
            let before = budget;
            self.prefill(prompts, &mut budget, &mut leaders, plan);
            if budget < before {
                self.request(prompts.request).last_prefill = self.tick();
            }
        }
    }

    /// A request starts no more sequences than a step can decode.
    fn prompts(&self, request: RequestKey, members: &[SequenceId]) -> Prompts {
        let mut prompts = Prompts {
            request,
            sequences: Vec::new(),
            tokens: 0,
        };
        let waiting = members
            .iter()
            .map(|id| (id, &self.sequences[id]))
            .filter(|(_, sequence)| !sequence.is_resting);
        for (place, (&id, sequence)) in waiting.enumerate() {
            if sequence.is_in_prefill() && (place < MAX_SEQUENCES || sequence.has_started()) {
                prompts.sequences.push(id);
                prompts.tokens += sequence.unread().len() + sequence.source.len();
            }
        }
        prompts
    }

    /// Spends `budget` on one request. `leaders` are the prompts that have their pages.
    fn prefill(
        &mut self,
        prompts: &Prompts,
        budget: &mut usize,
        leaders: &mut Vec<SequenceId>,
        plan: &mut Plan,
    ) {
        let mut lacks_pages = false;
        for &id in &prompts.sequences {
            let planned = plan.counts.get(&id).copied().unwrap_or(0);
            if *budget == 0 || planned == 0 && plan.counts.len() == MAX_SEQUENCES {
                return;
            }
            let is_starting = !self.sequences[&id].has_started();
            if is_starting
                && (lacks_pages || leaders.iter().any(|&leader| self.follows(id, leader)))
            {
                continue;
            }
            if !self.reserve(id, plan) {
                lacks_pages = true;
                continue;
            }
            if is_starting {
                leaders.push(id);
            }
            let sequence = &self.sequences[&id];
            let has_company = plan.members.len() > 1;
            let cost = if has_company {
                (sequence.read / CONTEXT_PER_TOKEN_COST).clamp(1, MAX_TOKEN_COST)
            } else {
                1
            };
            let count = (sequence.unread().len() - planned).min(budget.div_ceil(cost));
            let source = if planned == 0 {
                sequence.source.len()
            } else {
                0
            };
            *budget = budget.saturating_sub(count * cost + source);
            plan.counts.insert(id, planned + count);
        }
    }

    /// Whether `id` would only repeat the work that `leader` is about to do.
    fn follows(&self, id: SequenceId, leader: SequenceId) -> bool {
        let leader = &self.sequences[&leader];
        let own = &self.sequences[&id].tokens;
        let shared = leader.tokens.get(..leader.read + PREFIX_WORTH_WAITING);
        self.shares_prefixes
            && leader.has_started()
            && shared.is_some_and(|shared| own.starts_with(shared))
    }

    fn plan_decode(&mut self, plan: &mut Plan) {
        struct Turn {
            request: RequestKey,
            waiting: VecDeque<SequenceId>,
            allowance: usize,
        }
        let mut turns = Vec::new();
        for (&request, members) in &plan.members {
            let waiting = members
                .iter()
                .copied()
                .filter(|id| !plan.counts.contains_key(id))
                .collect();
            turns.push(Turn {
                request,
                waiting,
                allowance: self.requests[&request].max_decodes,
            });
        }
        turns.sort_by_key(|turn| self.requests[&turn.request].last_decode);

        let mut turns = VecDeque::from(turns);
        let mut slots = MAX_SEQUENCES;
        while slots > 0
            && let Some(mut turn) = turns.pop_front()
        {
            while let Some(id) = turn.waiting.pop_front() {
                // Another sequence of this step may just have preempted it.
                let sequence = &self.sequences[&id];
                if !sequence.is_resting && !sequence.is_in_prefill() && self.reserve(id, plan) {
                    plan.counts.insert(id, 1);
                    self.request(turn.request).last_decode = self.tick();
                    turn.allowance -= 1;
                    slots -= 1;
                    break;
                }
            }
            if turn.allowance > 0 && !turn.waiting.is_empty() {
                turns.push_back(turn);
            }
        }
    }

    /// Small requests go first for pages, and a stream of them could keep out one that needs most
    /// of the cache. Only the oldest request needs watching, since each becomes the oldest in time.
    fn watch_oldest(&mut self, plan: &Plan) {
        let is_waiting =
            |members: &[SequenceId]| members.iter().any(|id| !self.sequences[id].is_resting);
        let Some((&oldest, members)) = plan.members.iter().find(|(_, members)| is_waiting(members))
        else {
            return;
        };
        if members
            .iter()
            .any(|id| plan.counts.get(id) == Some(&self.sequences[id].unread().len()))
        {
            self.request(oldest).note_token();
        } else if !members.iter().any(|id| plan.counts.contains_key(id)) {
            self.request(oldest).note_missed_step();
        }
    }
}
