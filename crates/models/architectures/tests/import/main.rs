//! Checkpoints through the reference evaluator, against what transformers computes.
//! `tests/checkpoints` has them.

mod driver;
mod fixtures;
mod folders;
mod gguf;
mod logits;
