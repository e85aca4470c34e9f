//! Reads an `.npy` or an `.npz` file. What is read must come back the same when it is written and
//! read again.
#![no_main]

use std::io::Cursor;

use libfuzzer_sys::fuzz_target;
use schwann::data::{read_npy, read_npz, write_npy};

fuzz_target!(|file: &[u8]| {
    let archived = read_npz(Cursor::new(file))
        .into_iter()
        .flatten()
        .map(|(_, tensor)| tensor);
    for tensor in archived.chain(read_npy(file)) {
        let mut written = Vec::new();
        write_npy(&mut written, &tensor).expect("what was read can be written");
        assert_eq!(
            read_npy(&written[..]).expect("what was written can be read"),
            tensor
        );
    }
});
