//! Imports StableHLO text. What is imported must be a valid graph that has all its weights.
#![no_main]

use libfuzzer_sys::{fuzz_mutator, fuzz_target};
use schwann_fuzz::{mutate_with, text};
use schwann_ir::Op;

fuzz_target!(|bytes: &[u8]| {
    let Ok(module) = schwann_stablehlo::import(&String::from_utf8_lossy(bytes), Vec::new()) else {
        return;
    };
    module.graph.verify().expect("an imported graph is valid");
    for node in module.graph.all_nodes() {
        if let Op::Param(param) = &node.op {
            assert_eq!(module.weights[&param.name].ty(), param.ty);
        }
    }
});

fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    mutate_with(text::mutate, data, [size, max_size], seed)
});
