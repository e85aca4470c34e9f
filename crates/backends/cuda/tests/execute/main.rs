//! Holds CUDA to the tests of the CPU's kernels, and to some of its own.
//!
//! They need a card, and take the first. `scripts/cuda-emulator` provides one where there is none.

#[path = "../../../cpu/tests/execute/control.rs"]
mod control;
#[path = "../../../cpu/tests/execute/dead.rs"]
mod dead;
#[path = "../../../cpu/tests/execute/experts.rs"]
mod experts;
#[path = "../../../cpu/tests/execute/harness.rs"]
mod harness;
#[path = "../../../cpu/tests/execute/kernels.rs"]
mod kernels;
#[path = "../../../cpu/tests/execute/kv_cache.rs"]
mod kv_cache;
#[path = "../../../cpu/tests/execute/narrow.rs"]
mod narrow;
#[path = "../../../cpu/tests/execute/quantized.rs"]
mod quantized;
#[path = "../../../cpu/tests/execute/random_graphs.rs"]
mod random_graphs;
#[path = "../../../cpu/tests/execute/rotation.rs"]
mod rotation;
#[path = "../../../cpu/tests/execute/training.rs"]
mod training;
#[path = "../../../cpu/tests/execute/variables.rs"]
mod variables;
#[path = "../../../cpu/tests/execute/weight_quantization.rs"]
mod weight_quantization;

mod contexts;
mod formats;
mod tensor_cores;
