//! The interface between the request table and a way to choose tokens.
//!
//! After each run of the model a strategy [receives](Strategy::receive) its rows, hands out
//! [tasks](Strategy::tasks) that sample from them on any thread, and then
//! [advances](Strategy::advance) its sequences.

use std::collections::VecDeque;

use super::Sampler;
use crate::scheduler::{Prediction, Scheduler, SequenceId};
use crate::{Chunk, DraftStats, Error};

/// The sampling of one sequence in one step.
pub type Task<'a> = Box<dyn FnOnce() + Send + 'a>;

/// What a step has given for one sequence.
#[derive(Clone, Default)]
pub struct Rows {
    /// The prediction after the sequence's last token, and one after each token of `draft`.
    pub predictions: Vec<Prediction>,
    pub draft: Vec<u32>,
    /// How many more tokens the sequence can take, after those that are not drafts.
    pub room: usize,
}

/// Turns the sequence of a prompt into outputs. It is done when it has no sequences left.
pub trait Strategy: Send {
    /// Takes over the sequence that holds the prompt.
    fn start(&mut self, prompt: SequenceId);

    /// All its sequences in the scheduler. This holds after a failure too.
    fn sequences(&self) -> Vec<SequenceId>;

    /// The sampler of `sequence`, if nothing else needs the logits of its next token. A device may
    /// then choose that token.
    fn sampler(&self, sequence: SequenceId) -> Option<&Sampler>;

    /// The sampler of `sequence` and the most draft tokens that it could use, if it can verify any.
    fn draft_limit(&self, sequence: SequenceId) -> Option<(&Sampler, usize)>;

    /// Takes the rows of one of its sequences, which it may fork.
    fn receive(&mut self, sequence: SequenceId, rows: Rows, scheduler: &mut Scheduler);

    /// The work on the rows that it has received.
    fn tasks(&mut self) -> Vec<Task<'_>>;

    /// Adds the output of its tasks to `chunks` and `stats`. It may extend, fork and remove its
    /// sequences.
    fn advance(
        &mut self,
        scheduler: &mut Scheduler,
        chunks: &mut VecDeque<Chunk>,
        stats: &mut DraftStats,
    ) -> Result<(), Error>;
}
