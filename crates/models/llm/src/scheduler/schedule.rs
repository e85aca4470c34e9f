//! Plans a step: which sequences run, and with how many tokens each.

use std::collections::BTreeMap;

use super::request::SequencesByRequest;
use super::{Scheduler, SequenceId};

/// A step while it is being planned.
pub(super) struct Plan {
    /// All sequences, whether they are scheduled or not.
    pub by_request: SequencesByRequest,
    /// The sequences in the step, each with its number of tokens.
    pub scheduled: BTreeMap<SequenceId, usize>,
    /// All sequences, from the highest priority for pages down. Made only when pages run out.
    pub ranking: Option<Vec<SequenceId>>,
}

impl Scheduler {
    /// The sequences of the next step, each with its number of tokens. They have their pages.
    pub(crate) fn plan(&mut self) -> BTreeMap<SequenceId, usize> {
        let mut plan = self.empty_plan();
        self.requests
            .retain(|request, _| plan.by_request.contains_key(request));
        self.plan_prefill(&mut plan);
        self.plan_decode(&mut plan);
        self.track_starvation(&plan);
        plan.scheduled
    }

    pub(super) fn empty_plan(&self) -> Plan {
        let mut by_request = SequencesByRequest::new();
        for (&id, sequence) in &self.sequences {
            by_request.entry(sequence.request).or_default().push(id);
        }
        Plan {
            by_request,
            scheduled: BTreeMap::new(),
            ranking: None,
        }
    }

    /// Small requests have priority for pages, so a stream of them could starve a request that
    /// needs most of the cache. Only the oldest request is tracked, since each becomes the oldest
    /// in time.
    fn track_starvation(&mut self, plan: &Plan) {
        let has_work = |ids: &[SequenceId]| ids.iter().any(|id| !self.sequences[id].is_idle);
        let Some((&oldest, ids)) = plan.by_request.iter().find(|(_, ids)| has_work(ids)) else {
            return;
        };
        let gets_logits = |id| plan.scheduled.get(id) == Some(&self.sequences[id].uncomputed());
        if ids.iter().any(gets_logits) {
            self.request(oldest).note_token();
        } else if !ids.iter().any(|id| plan.scheduled.contains_key(id)) {
            self.request(oldest).note_missed_step();
        }
    }
}
