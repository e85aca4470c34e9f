//! Imports, compiles and runs an ONNX model.
#![no_main]

use libfuzzer_sys::{fuzz_mutator, fuzz_target, fuzzer_mutate};
use schwann_fuzz::{exercise, options, protobuf};

fuzz_target!(|file: &[u8]| {
    if let Ok(model) = schwann::compile_bytes(file.to_vec(), &options()) {
        exercise(&model);
    }
});

fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    let mut rng = fastrand::Rng::with_seed(seed.into());
    // One change in eight is blind, which tests the decoder.
    let mutated = (rng.u8(..8) > 0).then(|| protobuf::mutate(&data[..size], &mut rng, &mutate_bytes)).flatten();
    match mutated.filter(|message| message.len() <= max_size) {
        Some(message) => {
            data[..message.len()].copy_from_slice(&message);
            message.len()
        }
        None => fuzzer_mutate(data, size, max_size),
    }
});

fn mutate_bytes(bytes: &mut Vec<u8>) {
    const MAX_GROWTH: usize = 24;
    let size = bytes.len();
    bytes.resize(size + MAX_GROWTH, 0);
    let size = fuzzer_mutate(bytes, size, size + MAX_GROWTH);
    bytes.truncate(size);
}
