//! Training. The forward pass, the backward pass and the optimizer's update are one graph, which
//! the compiler and the runtime treat like any other.
//!
//! An [`Objective`] is a graph whose first output is a loss and whose weights are variables. It
//! builds and compiles its steps on demand. A [`Trainer`] holds the memory of the variables and
//! runs the steps. Several objectives may share a trainer, such as one for each input shape and one
//! for validation.
//!
//! In a job of several ranks, each rank has its own objective and trainer for its position in the
//! [`Mesh`], and all ranks take the same steps.
//!
//! [`finetune`] drives a trainer through the epochs of a data set, and saves checkpoints.

#![forbid(unsafe_code)]

mod error;
mod estimate;
pub mod finetune;
mod mesh;
mod objective;
mod optimizer;
mod shard;
mod step;
mod trainer;
mod transfer;

pub use error::Error;
pub use estimate::Estimate;
pub use mesh::{Mesh, MeshAxis, MeshConfig};
pub use objective::{Objective, TrainingConfig};
pub use optimizer::{Optimizer, ParamGroup};
pub use trainer::{Batch, BatchOutput, Trainer};
pub use transfer::broadcast;
