//! Loads and runs an artifact.
//!
//! The input is the header, a zero byte and the data. They get a preamble that suits them, or
//! nothing would pass the checksum. An input that has its own preamble is taken as it is.
#![no_main]

use libfuzzer_sys::{fuzz_mutator, fuzz_target};
use schwann_fuzz::{exercise, mutate_with, options, text};

const MAGIC: &[u8] = b"SCHWANN\0";

fuzz_target!(|input: &[u8]| {
    let file = tempfile::NamedTempFile::new().expect("the temporary folder is writable");
    let contents = if input.starts_with(MAGIC) {
        input.to_vec()
    } else {
        sealed(input)
    };
    std::fs::write(&file, contents).expect("the temporary folder has room");
    if let Ok(model) = schwann::load(&file, &options()) {
        exercise(&model);
    }
});

fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    mutate_with(text::mutate, data, [size, max_size], seed)
});

/// Follows `docs/artifact.md`.
fn sealed(input: &[u8]) -> Vec<u8> {
    const PREAMBLE_LEN: usize = 32;
    const DATA_ALIGNMENT: usize = 4096;
    let mut parts = input.splitn(2, |&byte| byte == 0);
    let [header, data] = [(); 2].map(|()| parts.next().unwrap_or_default());
    let mut body = header.to_vec();
    body.resize(
        (PREAMBLE_LEN + header.len()).next_multiple_of(DATA_ALIGNMENT) - PREAMBLE_LEN,
        0,
    );
    body.extend(data);
    let lengths =
        [PREAMBLE_LEN + body.len(), header.len()].map(|length| (length as u64).to_le_bytes());
    let checked = [lengths.as_flattened(), &body].concat();
    [
        MAGIC,
        &schwann_artifact::VERSION.to_le_bytes(),
        &crc32c::crc32c(&checked).to_le_bytes(),
        &checked,
    ]
    .concat()
}
