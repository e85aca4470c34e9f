//! The interface between the request table and a way to choose tokens.

use std::collections::VecDeque;

use crate::scheduler::{Scheduler, SequenceId};
use crate::{Chunk, Error};

/// Turns the sequence of a prompt into outputs. It is done when it has no sequences left.
pub trait Strategy: Send {
    /// Takes over the sequence that holds the prompt.
    fn start(&mut self, prompt: SequenceId);

    /// All its sequences in the scheduler. This holds after a failure too.
    fn sequences(&self) -> Vec<SequenceId>;

    /// Takes the logits of one of its sequences, and adds any new output to `chunks`. It may
    /// extend, fork and remove its sequences.
    fn advance(
        &mut self,
        sequence: SequenceId,
        logits: &[f32],
        scheduler: &mut Scheduler,
        chunks: &mut VecDeque<Chunk>,
    ) -> Result<(), Error>;
}
