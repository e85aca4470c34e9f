//! What the batcher remembers of a request, in order to share steps and pages between requests.

use std::collections::BTreeMap;

use super::{MAX_SEQUENCES, SequenceId};

/// The oldest request is protected from preemption once it has been left out of this many steps,
/// until it has had as many tokens. The tokens have to repay the prefill that a preemption may
/// cost.
const TIME_SLICE: usize = 64;

/// Names a request. Older ones are smaller.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct RequestKey(pub u64);

/// The sequences of each request, the oldest first.
pub(super) type Members = BTreeMap<RequestKey, Vec<SequenceId>>;

pub(super) struct Request {
    /// When it last had its turn, or else when it arrived.
    pub last_prefill: u64,
    pub last_decode: u64,
    /// The most of its sequences that one step decodes. At least 1.
    pub max_decodes: usize,
    /// The steps that left it out since its last token.
    missed_steps: usize,
    protected_tokens: usize,
}

impl Request {
    pub fn new(now: u64) -> Self {
        Self {
            last_prefill: now,
            last_decode: now,
            max_decodes: MAX_SEQUENCES,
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
