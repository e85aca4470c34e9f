//! The cache's entries on this machine. Each is an artifact with a label file beside it, and the
//! artifact's access time records its last use.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::{Entry, Key, file_name, key_of, lru_evictions};

const PARTIAL_PREFIX: &str = ".schwann-";
const PARTIAL_SUFFIX: &str = ".partial";
const LABEL_EXTENSION: &str = "label";
pub(super) const DIGEST_EXTENSION: &str = "digest";

/// A folder of entries, from which the least recently used are evicted.
pub struct Folder {
    /// The folder, which is created when it is first written to.
    pub path: PathBuf,
    /// The most bytes that its entries may take together.
    pub limit: u64,
}

impl Folder {
    /// The file of an entry, if it exists. The entry then counts as used.
    pub fn find(&self, key: Key) -> Option<PathBuf> {
        let path = self.path.join(file_name(key));
        if !path.is_file() {
            return None;
        }
        // A new modification time would make the processes that map the entry take it for
        // overwritten. A failure is ignored, so that a read-only cache still serves.
        _ = schwann_os::fs::touch_accessed(&path);
        Some(path)
    }

    /// Makes room for an entry of `bytes`, lets `write` fill it, and returns its file. It replaces
    /// any entry with the same key.
    pub fn insert(
        &self,
        key: Key,
        label: &str,
        bytes: u64,
        write: impl FnOnce(&mut File) -> io::Result<()>,
    ) -> io::Result<PathBuf> {
        let Some(room_for_others) = self.limit.checked_sub(bytes) else {
            return Err(io::Error::other(
                "it is larger than the whole cache; raise SCHWANN_CACHE_SIZE",
            ));
        };
        self.trim(room_for_others)?;
        let path = self.write(&file_name(key), write)?;
        self.write(&label_name(key), |file| file.write_all(label.as_bytes()))?;
        // Other processes may have taken the same room.
        self.trim(self.limit)?;
        Ok(path)
    }

    /// The text that describes an entry to users.
    pub fn label(&self, key: Key) -> Option<String> {
        fs::read_to_string(self.path.join(label_name(key))).ok()
    }

    /// All entries, in no particular order.
    pub fn entries(&self) -> io::Result<Vec<Entry>> {
        let files = self.files()?;
        Ok(files.iter().filter_map(|path| entry_at(path)).collect())
    }

    /// Removes the least recently used entries until the rest take at most `limit` bytes, and
    /// returns the removed ones. It also removes the partial files of killed processes, orphaned
    /// labels and old digests.
    pub fn trim(&self, limit: u64) -> io::Result<Vec<Entry>> {
        let evicted = lru_evictions(limit, self.entries()?);
        for entry in &evicted {
            remove_if_present(&self.path.join(file_name(entry.key)))?;
        }
        for path in self.files()? {
            if is_stale(&path) {
                // It may belong to another user.
                _ = remove_if_present(&path);
            }
        }
        Ok(evicted)
    }

    /// Lets `write` fill a partial file, and then renames that to `name`.
    pub(super) fn write(
        &self,
        name: &str,
        write: impl FnOnce(&mut File) -> io::Result<()>,
    ) -> io::Result<PathBuf> {
        // Weights may be secret, so a new folder is private. One that exists keeps the access that
        // its owner gave it.
        schwann_os::fs::create_private_dir(&self.path)?;
        // `tempfile` would make the file private; this way the umask decides.
        let mut partial = tempfile::Builder::new()
            .prefix(PARTIAL_PREFIX)
            .suffix(PARTIAL_SUFFIX)
            .make_in(&self.path, |path| File::create_new(path))?;
        // The lock only tells other processes that the writer is alive.
        _ = partial.as_file().try_lock();
        write(partial.as_file_mut())?;
        let path = self.path.join(name);
        partial.persist(&path).map_err(|failure| failure.error)?;
        Ok(path)
    }

    fn files(&self) -> io::Result<Vec<PathBuf>> {
        match fs::read_dir(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
            files => files?.map(|file| Ok(file?.path())).collect(),
        }
    }
}

fn label_name(key: Key) -> String {
    format!("{key}.{LABEL_EXTENSION}")
}

fn entry_at(path: &Path) -> Option<Entry> {
    let key = key_of(path.file_name()?.to_str()?)?;
    let metadata = path.metadata().ok()?;
    Some(Entry {
        key,
        bytes: metadata.len(),
        used: metadata.accessed().ok()?.max(metadata.modified().ok()?),
    })
}

/// Whether `path` is an old digest, a label without its entry, or a partial file without a writer.
fn is_stale(path: &Path) -> bool {
    /// Long enough for a writer to take its lock.
    const LOCKING_TIME: Duration = Duration::from_secs(1);
    const DIGEST_LIFETIME: Duration = Duration::from_secs(30 * 24 * 3600);
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let keyed = name
        .split_once('.')
        .filter(|(stem, _)| Key::from_hex(stem).is_ok());
    match keyed {
        Some((_, DIGEST_EXTENSION)) => is_older(path, DIGEST_LIFETIME),
        Some((_, LABEL_EXTENSION)) => !path.with_extension(&super::SUFFIX[1..]).exists(),
        _ => {
            name.starts_with(PARTIAL_PREFIX)
                && name.ends_with(PARTIAL_SUFFIX)
                && path.is_file()
                && is_older(path, LOCKING_TIME)
                && File::open(path).is_ok_and(|file| file.try_lock_shared().is_ok())
        }
    }
}

fn is_older(path: &Path, limit: Duration) -> bool {
    let modified = path.metadata().and_then(|metadata| metadata.modified());
    modified.is_ok_and(|time| time.elapsed().is_ok_and(|age| age > limit))
}

/// Another process may have removed the file first.
fn remove_if_present(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    }
}
