//! What a fine-tuning run reports.

use super::{ClassCount, Evaluation};

/// Something that has happened in a run. See [`FineTuning::run_with`](super::FineTuning::run_with).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// A guess or a decision that the user should know of, such as the column that was chosen.
    Note(&'a str),
    /// A likely mistake in the data or the settings. The run goes on.
    Warning(&'a str),
    /// Some examples cannot be used.
    BadExamples {
        /// The origin and the fault of each, as in `reviews.csv:12: the text is empty`.
        problems: &'a [String],
        /// Whether they are [left out](super::Dataset::skip_bad). If not, the run fails.
        skipped: bool,
    },
    /// The data has been read, and suits the run.
    Data(&'a DataSummary),
    /// The updates are about to begin.
    Start(Start),
    /// An update has been taken.
    Update(Update),
    /// An epoch has ended, and the model has been evaluated.
    Epoch(Epoch),
    /// A checkpoint has been written.
    Saved {
        /// The number of updates that the checkpoint includes.
        updates: usize,
    },
}

/// What a data set turned out to hold.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DataSummary {
    /// The number of training examples. Those of a language model are blocks of tokens.
    pub examples: usize,
    /// The number of held-out examples.
    pub held_out: usize,
    /// The classes, in the order of the logits. A language model has none.
    pub classes: Vec<ClassCount>,
    /// The origin of each text that was truncated to the length limit.
    pub truncated: Vec<String>,
}

/// The extent of a run, and where it starts.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Start {
    /// The number of updates in the whole run.
    pub total_updates: usize,
    /// The number of updates in the checkpoint that the run resumes from, or 0.
    pub done_updates: usize,
    /// The number of ranks in the job.
    pub ranks: usize,
}

/// The measurements of one update.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Update {
    /// The number of the update in the whole run, counted from 1.
    pub number: usize,
    /// The mean loss of the update's examples, before the update.
    pub loss: f64,
    /// The learning rate.
    pub learning_rate: f64,
    /// The global gradient norm before clipping, if clipping or loss scaling needed it.
    pub grad_norm: Option<f64>,
    /// Examples a second, or for a language model tokens a second.
    pub throughput: f64,
}

/// The measurements of one epoch.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Epoch {
    /// The number of the epoch, counted from 1.
    pub number: usize,
    /// The mean loss of the epoch's updates. In a resumed epoch, only the new updates count.
    pub loss: f64,
    /// The results on the held-out examples, if there are any.
    pub validation: Option<Evaluation>,
}

/// The outcome of a finished run.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Summary {
    /// What the data set held.
    pub data: DataSummary,
    /// The number of updates, with those before a resume.
    pub updates: usize,
    /// The results of the trained model on the held-out examples, if there are any.
    pub validation: Option<Evaluation>,
    /// The bytes of the weights on the first rank of this process.
    pub weight_bytes: usize,
    /// The bytes of the optimizer's state on that rank.
    pub optimizer_bytes: usize,
}
