//! Maps files, and replaces them in one step.

mod atomic;
mod mapping;
mod regions;

use std::fs::File;
use std::io;
use std::path::Path;

pub use atomic::write_atomically;
pub use mapping::{Mapping, Overwritten, Watch, Watches, map, watching};
pub use regions::release;

/// Opens a regular file.
pub fn open(path: &Path) -> io::Result<File> {
    // Asked before opening, which would wait for ever on a pipe that has no writer.
    if path.metadata()?.is_file() {
        File::open(path)
    } else {
        Err(io::Error::other("it is not a regular file"))
    }
}

/// Whether `bytes` is the text that Git leaves in place of a large file that it has not fetched.
pub fn is_lfs_pointer(bytes: &[u8]) -> bool {
    bytes.starts_with(b"version https://git-lfs")
}
