//! Imports, compiles and runs an ONNX model.
#![no_main]

use libfuzzer_sys::{fuzz_mutator, fuzz_target, fuzzer_mutate};
use schwann_fuzz::{exercise, mutate_with, options, protobuf};

fuzz_target!(|file: &[u8]| {
    if let Ok(model) = schwann::compile_bytes(file.to_vec(), &options()) {
        exercise(&model);
    }
});

fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    mutate_with(
        |message, rng| protobuf::mutate(message, rng, &mutate_bytes),
        data,
        [size, max_size],
        seed,
    )
});

fn mutate_bytes(bytes: &mut Vec<u8>) {
    const MAX_GROWTH: usize = 24;
    let size = bytes.len();
    bytes.resize(size + MAX_GROWTH, 0);
    let size = fuzzer_mutate(bytes, size, size + MAX_GROWTH);
    bytes.truncate(size);
}
