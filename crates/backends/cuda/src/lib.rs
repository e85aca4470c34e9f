//! Runs segments on an NVIDIA GPU, through CUDA.
//!
//! [`open`] gives the [`Device`](schwann_runtime::Device) for a card. Its back end lowers a graph as
//! wgpu's does, and `passes` then decide how tensors are stored. `kernels` lists the ways to compute
//! each step. A `segment` picks among them for the sizes of a run, lays its buffers out in the card's
//! arena, and replays a CUDA graph when the sizes repeat.

mod backend;
mod device;
mod kernels;
mod memory;
pub mod nvidia;
mod passes;
mod queue;
mod segment;
mod staging;

pub use device::open;
