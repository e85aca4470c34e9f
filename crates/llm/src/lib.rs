//! Drives a compiled language model.
#![forbid(unsafe_code)]

mod batch;

pub use batch::{BatchError, Batcher, CacheSettings, Forward, Logits, SequenceId};
