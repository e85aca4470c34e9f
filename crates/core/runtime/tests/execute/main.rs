//! Holds compiled plans to the reference evaluator, on every instruction set of this CPU.

mod compressed;
mod control;
mod cpu;
mod dead;
mod extremes;
mod harness;
mod hosts;
mod kernels;
mod narrow;
mod quantized;
mod random_graphs;
mod ranks;
mod spacing;
mod training;
mod variables;
mod weights;
