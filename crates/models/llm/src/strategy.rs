//! What the scheduler asks of a way to choose tokens.

use std::collections::VecDeque;

use crate::batch::{Batcher, SequenceId};
use crate::{Chunk, Error};

/// Turns the sequence of a prompt into outputs. It is done when it has no sequences left.
pub trait Strategy: Send {
    /// Takes over the sequence that holds the prompt.
    fn start(&mut self, prompt: SequenceId);

    /// All that it has in the batcher, also after a failure.
    fn sequences(&self) -> Vec<SequenceId>;

    /// Takes the logits of one of its sequences. It continues, forks and removes sequences as it
    /// sees fit.
    fn advance(
        &mut self,
        sequence: SequenceId,
        logits: &[f32],
        batcher: &mut Batcher,
        chunks: &mut VecDeque<Chunk>,
    ) -> Result<(), Error>;
}
