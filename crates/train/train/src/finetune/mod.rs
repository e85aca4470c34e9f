//! Fine-tunes a Hugging Face checkpoint on examples, epoch by epoch, and keeps an output folder
//! from which the run can resume however it ended.
//!
//! [`load`] turns the texts or images of a [`Dataset`] into [`Examples`]. A [`Run`] takes updates
//! on those, and saves checkpoints to its [`RunFolder`].
//!
//! Everything random follows from the seed and the number of the step, and no sum depends on the
//! thread count. So a resumed run ends in the same bits as one that never stopped, on a CPU with
//! the same instruction set and with the same ranks.

mod classes;
mod dataset;
mod encoder;
mod examples;
mod folder;
mod hyperparameters;
mod manifest;
mod objective;
mod run;
mod state;

use classes::Classes;
pub use dataset::{ClassCount, Dataset, LoadedData, Notice, load};
use encoder::{RawExample, RawInput};
pub use examples::Examples;
pub use folder::RunFolder;
pub use hyperparameters::{Hyperparameters, OptimizerKind, Schedule};
pub use objective::estimate;
pub use run::{Evaluation, MemoryUse, Run, RunConfig, UpdateMetrics};
