//! Runs segments on an NVIDIA GPU, through CUDA.

pub mod nvidia;
