//! Reads an `.npy` or an `.npz` file. What is read must come back the same when it is written and
//! read again.
#![no_main]

// By path: they are private to the command line, whose other dependencies are slow to instrument.
#[path = "../../crates/apps/cli/src/npy.rs"]
mod npy;
#[expect(dead_code, reason = "only its reader takes input")]
#[path = "../../crates/apps/cli/src/npz.rs"]
mod npz;

use std::io::Cursor;

use libfuzzer_sys::fuzz_target;

fuzz_target!(|file: &[u8]| {
    let archived = npz::read(Cursor::new(file))
        .into_iter()
        .flatten()
        .map(|(_, tensor)| tensor);
    for tensor in archived.chain(npy::read(file)) {
        let mut written = Vec::new();
        npy::write(&mut written, &tensor).expect("what was read can be written");
        assert_eq!(
            npy::read(&written[..]).expect("what was written can be read"),
            tensor
        );
    }
});
