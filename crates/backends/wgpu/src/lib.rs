//! Runs segments on a GPU, through wgpu.
//!
//! No driver is loaded before [`adapters`] or [`open`] is called. A segment's steps become shaders
//! once, its weights stay on the device, and the host waits once for each run.

mod adapter;
mod backend;
mod bindings;
mod device;
mod memory;
mod parallel;
mod pipeline;
mod pool;
mod queue;
mod segment;
mod slots;
mod timing;

pub use adapter::{Adapter, Error, Restrictions, adapters, open, open_restricted};
