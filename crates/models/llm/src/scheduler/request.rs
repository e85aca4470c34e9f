//! What the scheduler remembers of a request, in order to share steps and pages fairly.

use std::collections::BTreeMap;

use super::SequenceId;

/// Once the oldest request has been left out of this many steps, it is protected from preemption
/// until it has generated as many tokens. Those tokens amortize the prefill that a preemption may
/// cost.
const TIME_SLICE: usize = 64;

/// Names a request. Older requests have smaller keys.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct RequestKey(pub u64);

/// The sequences of each request, the oldest first.
pub(super) type SequencesByRequest = BTreeMap<RequestKey, Vec<SequenceId>>;

pub(super) struct Request {
    /// The time of its last round-robin prefill, or else of its arrival.
    pub last_prefill: u64,
    /// The time of its last decode slot, or else of its arrival.
    pub last_decode: u64,
    /// The most of its sequences that one step decodes. At least 1.
    pub max_decodes: usize,
    /// The steps that left it out since its last token.
    missed_steps: usize,
    /// How many more tokens it generates before its protection ends.
    protected_tokens: usize,
}

impl Request {
    pub fn new(now: u64) -> Self {
        Self {
            last_prefill: now,
            last_decode: now,
            max_decodes: usize::MAX,
            missed_steps: 0,
            protected_tokens: 0,
        }
    }

    pub fn is_protected(&self) -> bool {
        self.protected_tokens > 0
    }

    pub fn note_missed_step(&mut self) {
        self.missed_steps += 1;
        if self.missed_steps == TIME_SLICE {
            self.protected_tokens = TIME_SLICE;
        }
    }

    pub fn note_token(&mut self) {
        self.missed_steps = 0;
        self.protected_tokens = self.protected_tokens.saturating_sub(1);
    }
}
