//! Speculative decoding: a [`Drafter`] guesses the next tokens of a sequence, and the ordinary
//! engine step computes a row of logits after each of them.
//!
//! The output's own sampler then takes its tokens from those rows, for as long as it picks what the
//! draft has. It sees the logits and the random numbers that it would see without a draft, so a
//! draft changes only the speed.
//!
//! A drafter estimates the chance of each of its tokens from how the sequence's earlier ones fared
//! (`acceptance`). A [`Draft`] takes a token only if that chance pays for one more row in the step.

mod acceptance;
mod draft;
mod model;
mod ngram;

pub use draft::Draft;
pub use model::ModelDrafter;
pub use ngram::NgramDrafter;

use crate::{Sampler, SchedulerError, SequenceId};

/// Guesses how sequences go on.
pub trait Drafter: Send {
    /// Fills the drafts of the sequences that the next step decodes. A draft may stay empty.
    fn propose(&mut self, requests: &mut [DraftRequest]) -> Result<(), SchedulerError>;

    /// Frees what it keeps for a sequence that has ended.
    fn remove(&mut self, sequence: SequenceId);
}

/// A sequence that may get a draft.
pub struct DraftRequest<'a> {
    /// Names the sequence. Its tokens only grow from one request to the next.
    pub sequence: SequenceId,
    /// The encoder's input. Empty unless the model is an encoder-decoder.
    pub encoder_tokens: &'a [u32],
    /// The decoder's tokens so far.
    pub tokens: &'a [u32],
    /// The sampler that will choose the next token.
    pub sampler: &'a Sampler,
    /// What the drafter fills.
    pub draft: Draft,
}
