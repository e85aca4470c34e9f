//! Reads checkpoints, and downloads them from the Hugging Face hub.
#![forbid(unsafe_code)]

pub mod hub;
