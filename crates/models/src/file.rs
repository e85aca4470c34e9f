//! Reading files.

use std::fs::File;
use std::io;
use std::path::Path;

use bytes::Bytes;

use crate::error::{Error, Result};

/// The contents of a file, mapped into memory.
pub fn map(path: &Path) -> Result<Bytes> {
    let bytes = map_regular(path).map_err(|error| Error::Unreadable { path: path.into(), error })?;
    if bytes.starts_with(b"version https://git-lfs") {
        return Err(Error::unsupported(path, "it is a Git LFS pointer; fetch the file itself with `git lfs pull`"));
    }
    Ok(bytes)
}

fn map_regular(path: &Path) -> io::Result<Bytes> {
    // Asked before opening, which would wait for ever on a pipe that has no writer.
    if !path.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    let file = File::open(path)?;
    #[allow(unsafe_code)]
    // SAFETY: the mapping is read-only, and the contract of `import` is that nobody writes to the file meanwhile.
    let mapping = unsafe { memmap2::Mmap::map(&file) }?;
    Ok(Bytes::from_owner(mapping))
}

/// The text of a file, without the byte order mark that some editors add.
pub fn text(path: &Path) -> Result<String> {
    let bytes = map(path)?;
    let text = str::from_utf8(&bytes).map_err(|_| Error::damaged(path, "it is not UTF-8 text"))?;
    Ok(text.trim_start_matches('\u{feff}').into())
}
