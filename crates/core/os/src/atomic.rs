//! Atomic replacement of a file.

use std::fs::{self, File};
use std::io;
use std::path::Path;

/// Lets `write` fill a new file, which then takes the place of `path`. Whatever happens before
/// that, an existing file stays whole, and a process that has it open keeps seeing the old
/// contents.
pub fn write_atomically(
    path: &Path,
    write: impl FnOnce(&mut File) -> io::Result<()>,
) -> io::Result<()> {
    // A symbolic link stays, and its target is replaced.
    let path = fs::canonicalize(path).unwrap_or_else(|_| path.to_path_buf());
    let existing = fs::metadata(&path).ok();
    if existing
        .as_ref()
        .is_some_and(|existing| !existing.is_file())
    {
        return Err(io::Error::other("it exists and is not a regular file"));
    }
    let folder = path
        .parent()
        .filter(|folder| !folder.as_os_str().is_empty())
        .unwrap_or(Path::new("."));
    // `tempfile` would make the file private; this way the umask decides.
    let create = |partial: &Path| File::create_new(partial);
    let mut file = tempfile::Builder::new()
        .prefix(".schwann-")
        .suffix(".partial")
        .make_in(folder, create)?;
    if let Some(existing) = existing {
        file.as_file().set_permissions(existing.permissions())?;
    }
    write(file.as_file_mut())?;
    file.as_file().sync_all()?;
    file.persist(path)
        .map(drop)
        .map_err(|failure| failure.error)
}
