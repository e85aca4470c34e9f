//! Reading files.

use std::path::Path;

use bytes::Bytes;

use crate::error::{Error, Result};

/// The contents of a file, mapped into memory.
pub fn map(path: &Path) -> Result<Bytes> {
    let bytes = schwann_os::map(path).map_err(|error| Error::Unreadable {
        path: path.into(),
        error,
    })?;
    if schwann_os::is_lfs_pointer(&bytes) {
        return Err(Error::unsupported(
            path,
            "it is a Git LFS pointer; fetch the file itself with `git lfs pull`",
        ));
    }
    Ok(Bytes::from_owner(bytes))
}

/// The text of a file, without the byte order mark that some editors add.
pub fn text(path: &Path) -> Result<String> {
    let bytes = map(path)?;
    let text = str::from_utf8(&bytes).map_err(|_| Error::damaged(path, "it is not UTF-8 text"))?;
    Ok(text.trim_start_matches('\u{feff}').into())
}
