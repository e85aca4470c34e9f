//! Trains a checkpoint on examples, epoch by epoch, and keeps a folder from which the run can go on
//! after any end.
//!
//! Everything random follows from the seed and the number of the step, and no sum depends on the
//! threads. So a run that is resumed ends in the same bits as one that never stopped, on a CPU with
//! the same instruction set and with the same ranks.

#![forbid(unsafe_code)]

mod classes;
mod examples;
mod folder;
mod loss;
mod objectives;
mod run;
mod settings;
mod state;

use std::io;
use std::path::PathBuf;

pub use classes::Classes;
pub use examples::{Content, Examples, Item, Reader, Reading};
pub use folder::Folder;
pub use objectives::{Execution, estimate};
pub use run::{Run, Score, Stepped};
pub use settings::{Method, Schedule, Settings};

/// Why a run could not start or go on.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// See there.
    #[error(transparent)]
    Model(#[from] schwann_checkpoint::Error),
    /// See there.
    #[error(transparent)]
    Train(#[from] crate::Error),
    /// See there.
    #[error(transparent)]
    Prepare(#[from] schwann_data::Error),
    /// See there.
    #[error(transparent)]
    Ranks(#[from] schwann_comm::Error),
    /// An example, a setting or the folder does not suit the run.
    #[error("{0}")]
    Unsuitable(String),
    /// A file of the folder cannot be written.
    #[error("cannot write `{}`: {error}", path.display())]
    Write {
        /// The file.
        path: PathBuf,
        /// What the system said.
        error: io::Error,
    },
}

/// Returns [`Error::Unsuitable`] unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)*) => {
        if !$condition {
            return Err($crate::finetune::Error::Unsuitable(format!($($message)*)));
        }
    };
}
pub(crate) use ensure;
