//! Holds compiled plans to the reference evaluator, on every instruction set of this CPU.

mod control;
mod harness;
mod kernels;
mod narrow;
mod quantized;
mod random_graphs;
mod weights;
