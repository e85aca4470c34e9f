//! Digests of files. That of a large one is remembered for as long as the file system says that it
//! has not changed.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::time::{Duration, SystemTime};

use crate::cache::folder::DIGEST;
use crate::cache::{Folder, Key};

/// A smaller file is read faster than its digest is found.
const LARGE: u64 = 1 << 20;

/// What tells a file from any other, and from itself after a change. Nobody can set the time of a
/// change back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    identity: [u64; 2],
    len: u64,
    modified: [i64; 2],
    changed: [i64; 2],
}

impl Stamp {
    /// That of a regular file.
    pub fn of(file: &Path) -> io::Result<Self> {
        let facts = file.metadata()?;
        let stamp = Self {
            identity: [facts.dev(), facts.ino()],
            len: facts.len(),
            modified: [facts.mtime(), facts.mtime_nsec()],
            changed: [facts.ctime(), facts.ctime_nsec()],
        };
        facts
            .is_file()
            .then_some(stamp)
            .ok_or_else(|| io::Error::other("it is not a regular file"))
    }

    /// Whether any later change will get another time. A file system's clock moves in ticks, some
    /// of two seconds.
    fn is_settled(&self) -> bool {
        let [seconds, nanoseconds] = self.changed;
        let tick = if nanoseconds == 0 {
            Duration::from_secs(2)
        } else {
            Duration::from_millis(20)
        };
        let changed =
            SystemTime::UNIX_EPOCH + Duration::new(seconds.max(0) as u64, nanoseconds as u32);
        changed.elapsed().is_ok_and(|age| age > tick)
    }
}

impl Folder {
    /// The digest of the contents of `file`, which has `stamp`.
    pub fn digest(&self, file: &Path, stamp: Stamp) -> io::Result<Key> {
        let is_kept = stamp.len >= LARGE && stamp.is_settled();
        let name = is_kept
            .then(|| glimpse(file, stamp))
            .transpose()?
            .map(|glimpse| format!("{glimpse}.{DIGEST}"));
        if let Some(name) = &name
            && let Some(known) = fs::read(self.path.join(name))
                .ok()
                .and_then(|text| Key::from_hex(text).ok())
        {
            return Ok(known);
        }
        let digest = blake3::Hasher::new()
            .update_reader(File::open(file)?)?
            .finalize();
        if let Some(name) = name
            && Stamp::of(file)? == stamp
        {
            // Adding the entry will tell of a folder that cannot be written to.
            _ = self.write(&name, |file| write!(file, "{digest}"));
        }
        Ok(digest)
    }
}

/// A digest of the stamp and of a few places in a large file. In images that are built
/// reproducibly, two files may have one stamp.
fn glimpse(file: &Path, stamp: Stamp) -> io::Result<Key> {
    const PLACES: u64 = 32;
    const BYTES: usize = 1024;
    let file = File::open(file)?;
    let mut hasher = blake3::Hasher::new();
    let mut bytes = [0; BYTES];
    hasher.update(format!("{stamp:?}").as_bytes());
    for place in 0..PLACES {
        file.read_exact_at(
            &mut bytes,
            (stamp.len - BYTES as u64) / (PLACES - 1) * place,
        )?;
        hasher.update(&bytes);
    }
    Ok(hasher.finalize())
}
