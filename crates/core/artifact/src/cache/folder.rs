//! The entries on this machine. Each is an artifact with a label beside it, and its time of access
//! is that of its last use.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use crate::cache::{Entry, Key, beyond, file_name, key_of};

const PARTIAL: [&str; 2] = [".schwann-", ".partial"];
pub(crate) const DIGEST: &str = "digest";
const LABEL: &str = "label";

/// A folder of entries.
pub struct Folder {
    /// It is made when it is first written to.
    pub path: PathBuf,
    /// The most bytes of entries.
    pub limit: u64,
}

impl Folder {
    /// The file of an entry, if it exists, which then counts as used.
    pub fn find(&self, key: Key) -> Option<PathBuf> {
        let path = Some(self.path.join(file_name(key))).filter(|path| path.is_file())?;
        // A cache that cannot be written to still serves. A new time of change would tell of an
        // overwritten file.
        _ = File::open(&path)
            .and_then(|file| file.set_times(fs::FileTimes::new().set_accessed(SystemTime::now())));
        Some(path)
    }

    /// Adds or replaces an entry of `bytes`, which `write` writes, after making room for it.
    pub fn insert(
        &self,
        key: Key,
        label: &str,
        bytes: u64,
        write: impl FnOnce(&mut File) -> io::Result<()>,
    ) -> io::Result<PathBuf> {
        let too_large =
            || io::Error::other("it is larger than the whole cache; raise SCHWANN_CACHE_SIZE");
        self.trim(self.limit.checked_sub(bytes).ok_or_else(too_large)?)?;
        let path = self.write(&file_name(key), write)?;
        self.write(&format!("{key}.{LABEL}"), |file| {
            io::Write::write_all(file, label.as_bytes())
        })?;
        // Others may have taken the same room.
        self.trim(self.limit).map(|_| path)
    }

    /// What people know an entry by.
    pub fn label(&self, key: Key) -> Option<String> {
        fs::read_to_string(self.path.join(format!("{key}.{LABEL}"))).ok()
    }

    /// All entries.
    pub fn entries(&self) -> io::Result<Vec<Entry>> {
        let entry = |path: &PathBuf| {
            let key = key_of(path.file_name()?.to_str()?)?;
            let facts = path.metadata().ok()?;
            Some(Entry {
                key,
                bytes: facts.len(),
                used: facts.accessed().ok()?.max(facts.modified().ok()?),
            })
        };
        Ok(self.files()?.iter().filter_map(entry).collect())
    }

    /// Removes the entries that were used longest ago, until the rest take at most `limit` bytes,
    /// and gives them. What a killed process left goes too, as do old digests.
    pub fn trim(&self, limit: u64) -> io::Result<Vec<Entry>> {
        let removed = beyond(limit, self.entries()?);
        removed
            .iter()
            .try_for_each(|entry| remove(&self.path.join(file_name(entry.key))))?;
        for path in self.files()?.iter().filter(|path| is_litter(path)) {
            // It may be another user's.
            _ = remove(path);
        }
        Ok(removed)
    }

    pub(crate) fn write(
        &self,
        name: &str,
        write: impl FnOnce(&mut File) -> io::Result<()>,
    ) -> io::Result<PathBuf> {
        // Weights may be secret, so a new folder is private. One that exists keeps the access that
        // its owner gave it.
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&self.path)?;
        let mut builder = tempfile::Builder::new();
        builder
            .prefix(PARTIAL[0])
            .suffix(PARTIAL[1])
            .permissions(Permissions::from_mode(0o666));
        let mut file = builder.tempfile_in(&self.path)?;
        let path = self.path.join(name);
        // It only tells others that the writer is alive.
        _ = file.as_file().try_lock();
        write(file.as_file_mut())?;
        file.persist(&path)
            .map(|_| path)
            .map_err(|failure| failure.error)
    }

    fn files(&self) -> io::Result<Vec<PathBuf>> {
        match fs::read_dir(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
            files => files?.map(|file| Ok(file?.path())).collect(),
        }
    }
}

fn is_litter(path: &Path) -> bool {
    /// Enough for a writer to take its lock.
    const MOMENT: Duration = Duration::from_secs(1);
    const MONTH: Duration = Duration::from_secs(30 * 24 * 3600);
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let is_older = |age| {
        path.metadata()
            .and_then(|facts| facts.modified())
            .is_ok_and(|time| time.elapsed().is_ok_and(|own| own > age))
    };
    match name
        .split_once('.')
        .filter(|(stem, _)| Key::from_hex(stem).is_ok())
    {
        Some((_, DIGEST)) => is_older(MONTH),
        Some((_, LABEL)) => !path.with_extension(&crate::cache::EXTENSION[1..]).exists(),
        _ => {
            let is_partial =
                name.starts_with(PARTIAL[0]) && name.ends_with(PARTIAL[1]) && path.is_file();
            is_partial
                && is_older(MOMENT)
                && File::open(path).is_ok_and(|file| file.try_lock_shared().is_ok())
        }
    }
}

/// Another process may be quicker.
fn remove(path: &Path) -> io::Result<()> {
    fs::remove_file(path).or_else(|error| {
        if error.kind() == io::ErrorKind::NotFound {
            Ok(())
        } else {
            Err(error)
        }
    })
}
