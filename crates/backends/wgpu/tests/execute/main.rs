//! Holds the GPU to the tests of the CPU's kernels, and to some of its own.
//!
//! They need an adapter, and take the first. `scripts/lavapipe` provides one where there is none.

#[path = "../../../../core/runtime/tests/execute/compressed.rs"]
mod compressed;
#[path = "../../../../core/runtime/tests/execute/control.rs"]
mod control;
#[path = "../../../../core/runtime/tests/execute/harness.rs"]
mod harness;
#[path = "../../../../core/runtime/tests/execute/kernels.rs"]
mod kernels;
#[path = "../../../../core/runtime/tests/execute/narrow.rs"]
mod narrow;
#[path = "../../../../core/runtime/tests/execute/quantized.rs"]
mod quantized;
#[path = "../../../../core/runtime/tests/execute/random_graphs.rs"]
mod random_graphs;
#[path = "../../../../core/runtime/tests/execute/training.rs"]
mod training;
#[path = "../../../../core/runtime/tests/execute/variables.rs"]
mod variables;

mod devices;
mod hosts;
mod sides;
