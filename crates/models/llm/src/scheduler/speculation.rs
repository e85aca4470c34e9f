//! Draft tokens: the last tokens of a sequence may be guesses. They go through the model like any
//! others, but stay out of the prefix cache until [`Scheduler::extend`] confirms or drops them.

use schwann_checkpoint::PAGE_SIZE;

use super::{Scheduler, SequenceId};

impl Scheduler {
    /// The tokens of a sequence's encoder, and those of its decoder.
    pub(crate) fn tokens(&self, id: SequenceId) -> (&[u32], &[u32]) {
        let sequence = &self.sequences[&id];
        (&sequence.encoder_tokens, &sequence.tokens)
    }

    /// Whether the sequence has only its last token left to compute.
    pub(crate) fn is_decoding(&self, id: SequenceId) -> bool {
        !self.sequences[&id].is_in_prefill()
    }

    /// Appends a draft token to a sequence that has [room](Self::remaining_tokens) for it.
    pub(crate) fn push_draft(&mut self, id: SequenceId, token: u32) {
        let sequence = self.sequence(id);
        sequence.tokens.push(token);
        sequence.drafted += 1;
        sequence.is_idle = false;
    }

    /// Appends `draft` to a sequence that the planned step decodes, as far as there are free pages:
    /// no sequence is preempted for a guess. Returns how many tokens it took.
    pub(crate) fn add_draft(&mut self, id: SequenceId, draft: &[u32]) -> usize {
        let sequence = &self.sequences[&id];
        let pages = sequence.page_table.len() + self.allocator.available();
        let count = draft
            .len()
            .min(pages * PAGE_SIZE - sequence.tokens.len())
            .min(self.remaining_tokens(id));
        for &token in &draft[..count] {
            self.push_draft(id, token);
        }
        self.allocate(id);
        count
    }

    /// Puts `tokens`, at least one, in place of a sequence's draft, or at its end if it has none.
    /// What has been computed for draft tokens that were right is kept.
    pub(crate) fn extend(&mut self, id: SequenceId, tokens: &[u32]) {
        self.sequences
            .get_mut(&id)
            .expect("the sequence has not been removed")
            .extend(tokens, &mut self.allocator);
    }
}
