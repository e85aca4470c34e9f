//! Decode: deals out a step's decode slots to the requests, round-robin and one at a time. Within a
//! request the oldest sequences go first.

use std::collections::VecDeque;

use super::request::RequestKey;
use super::schedule::Plan;
use super::{Scheduler, SequenceId};

/// The sequences of one request that have not been scheduled in this step.
struct PendingDecode {
    request: RequestKey,
    sequences: VecDeque<SequenceId>,
    /// How many more slots the request may take.
    quota: usize,
}

impl Scheduler {
    pub(super) fn plan_decode(&mut self, plan: &mut Plan) {
        let mut queue = Vec::new();
        for (&request, ids) in &plan.by_request {
            let unscheduled = ids.iter().filter(|id| !plan.scheduled.contains_key(id));
            queue.push(PendingDecode {
                request,
                sequences: unscheduled.copied().collect(),
                quota: self.requests[&request].max_decodes,
            });
        }
        queue.sort_by_key(|pending| self.requests[&pending.request].last_decode);

        let mut queue = VecDeque::from(queue);
        let mut slots = self.max_sequences();
        while slots > 0
            && let Some(mut pending) = queue.pop_front()
        {
            while let Some(id) = pending.sequences.pop_front() {
                // Checked only now, since another sequence of this step may just have preempted it.
                let sequence = &self.sequences[&id];
                if !sequence.is_idle && !sequence.is_in_prefill() && self.reserve(id, plan) {
                    plan.scheduled.insert(id, 1);
                    self.request(pending.request).last_decode = self.tick();
                    pending.quota -= 1;
                    slots -= 1;
                    break;
                }
            }
            if pending.quota > 0 && !pending.sequences.is_empty() {
                queue.push_back(pending);
            }
        }
    }
}
