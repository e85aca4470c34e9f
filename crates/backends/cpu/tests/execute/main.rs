//! Holds compiled plans to the reference evaluator, on every instruction set of this CPU.

mod byte_blocks;
mod contexts;
mod control;
mod cpu;
mod dead;
mod experts;
mod extremes;
mod foreign;
mod harness;
mod kernels;
mod kv_cache;
mod many_threads;
mod narrow;
mod padding;
mod paged;
mod quantized;
mod random_graphs;
mod ranks;
mod rotation;
mod training;
mod variables;
mod weight_quantization;
mod weights;
