//! The interface between the request table and a way to choose tokens.

use std::collections::VecDeque;

use super::Sampler;
use crate::scheduler::{Prediction, Scheduler, SequenceId};
use crate::{Chunk, Error};

/// Turns the sequence of a prompt into outputs. It is done when it has no sequences left.
pub trait Strategy: Send {
    /// Takes over the sequence that holds the prompt.
    fn start(&mut self, prompt: SequenceId);

    /// All its sequences in the scheduler. This holds after a failure too.
    fn sequences(&self) -> Vec<SequenceId>;

    /// The sampler of `sequence`, if nothing else needs the logits of its next token. A device may
    /// then choose that token.
    fn sampler(&self, sequence: SequenceId) -> Option<&Sampler>;

    /// Takes the prediction for one of its sequences, and adds any new output to `chunks`. It may
    /// extend, fork and remove its sequences.
    fn advance(
        &mut self,
        sequence: SequenceId,
        prediction: &Prediction,
        scheduler: &mut Scheduler,
        chunks: &mut VecDeque<Chunk>,
    ) -> Result<(), Error>;
}
