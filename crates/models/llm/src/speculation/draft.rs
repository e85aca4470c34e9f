//! A draft, and the cost model that decides its length.
//!
//! Costs are in units of an engine step with one row. They are estimates and not measurements, so
//! the same requests always get the same drafts.

/// The most tokens in a draft. With the sequence's own last token they make 16 rows.
pub(super) const MAX_DRAFT_TOKENS: usize = 15;
/// Drafts fill a step up to this many rows. Beyond that arithmetic bounds the step, not memory, and
/// a draft token costs as much as a real one.
const MAX_ROWS: usize = 32;
/// What each further row adds to a step, which reads the weights only once.
const ROW_COST: f32 = 0.1;
/// Less likely tokens would gain little at best, and lose on a machine whose rows cost more.
const MIN_CHANCE: f32 = 0.25;

/// The tokens that are proposed for one sequence.
#[derive(Clone)]
pub struct Draft {
    tokens: Vec<u32>,
    limit: usize,
    /// The number of sequences that the step decodes. The cost model takes them all to have drafts
    /// like this one.
    batch: usize,
    /// The probability that all of `tokens` are accepted.
    chance: f32,
    /// How many of `tokens` are expected to be accepted.
    expected: f32,
}

impl Draft {
    /// An empty draft of at most `limit` tokens, in a step that decodes `batch` sequences.
    pub(crate) fn new(limit: usize, batch: usize) -> Self {
        let share = (MAX_ROWS / batch).saturating_sub(1);
        Self {
            tokens: Vec::new(),
            limit: limit.min(share).min(MAX_DRAFT_TOKENS),
            batch,
            chance: 1.0,
            expected: 0.0,
        }
    }

    /// The proposed tokens.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// Whether another token would raise the throughput. `chance` is the probability that it is
    /// accepted if the earlier ones are. `drafter_cost` is the cost of one step of the drafter.
    pub fn is_worth_extending(&self, chance: f32, drafter_cost: f32) -> bool {
        let batch = self.batch as f32;
        let step_cost = |rows: f32| 1.0 + ROW_COST * (rows - 1.0);
        let throughput = |length: usize, expected: f32| {
            let length = length as f32;
            let drafting = length * drafter_cost * step_cost(batch);
            (1.0 + expected) / (step_cost(batch * (1.0 + length)) + drafting)
        };
        let length = self.tokens.len();
        let chance = self.chance * chance;
        length < self.limit
            && chance >= MIN_CHANCE
            && throughput(length + 1, self.expected + chance) > throughput(length, self.expected)
    }

    /// Adds a token of the model's vocabulary if it is worth verifying, and returns whether it was.
    /// `chance` is the probability that it is accepted if the earlier ones are.
    pub fn offer(&mut self, token: u32, chance: f32) -> bool {
        let is_taken = self.is_worth_extending(chance, 0.0);
        if is_taken {
            self.tokens.push(token);
            self.chance *= chance;
            self.expected += self.chance;
        }
        is_taken
    }

    /// How many tokens are expected to be accepted.
    pub(super) fn expected(&self) -> f32 {
        self.expected
    }

    /// An empty draft under the same limits.
    pub(super) fn emptied(&self) -> Self {
        Self::new(self.limit, self.batch)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn length(chance: f32, batch: usize) -> usize {
        let mut draft = Draft::new(usize::MAX, batch);
        while draft.offer(0, chance) {}
        draft.tokens().len()
    }

    #[test]
    fn likelier_tokens_make_longer_drafts() {
        let lengths = [0.2, 0.4, 0.8, 0.99].map(|chance| length(chance, 1));
        assert_eq!(lengths, [0, 1, 6, MAX_DRAFT_TOKENS]);
    }

    #[test]
    fn larger_batches_make_shorter_drafts() {
        assert_eq!([1, 4, 16, 17].map(|batch| length(0.8, batch)), [6, 3, 1, 0]);
        assert_eq!(length(0.5, 16), 0);
    }

    #[test]
    fn a_slow_drafter_needs_likelier_tokens() {
        let draft = Draft::new(usize::MAX, 1);
        assert!(draft.is_worth_extending(0.5, 0.1));
        assert!(!draft.is_worth_extending(0.5, 0.5));
    }
}
