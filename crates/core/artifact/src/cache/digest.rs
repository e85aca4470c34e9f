//! Digests of files. The digest of a large file is remembered in the cache's folder, for as long as
//! the file system says that the file has not changed.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use schwann_os::fs::{Stamp, read_exact_at};

use super::folder::DIGEST_EXTENSION;
use super::{Folder, Key};

/// A smaller file is hashed faster than its remembered digest is looked up.
const MIN_REMEMBERED_BYTES: u64 = 1 << 20;

impl Folder {
    /// The digest of the contents of `file`, whose stamp is `stamp`.
    pub fn digest(&self, file: &Path, stamp: Stamp) -> io::Result<Key> {
        if stamp.size() < MIN_REMEMBERED_BYTES || !stamp.is_settled() {
            return hash_contents(file);
        }
        let name = format!("{}.{DIGEST_EXTENSION}", fingerprint(file, stamp)?);
        if let Ok(text) = fs::read(self.path.join(&name))
            && let Ok(remembered) = Key::from_hex(text)
        {
            return Ok(remembered);
        }
        let digest = hash_contents(file)?;
        if Stamp::of(file)? == stamp {
            // A folder that cannot be written to is reported when the entry is inserted.
            _ = self.write(&name, |file| write!(file, "{digest}"));
        }
        Ok(digest)
    }
}

fn hash_contents(file: &Path) -> io::Result<Key> {
    let mut hasher = blake3::Hasher::new();
    Ok(hasher.update_reader(File::open(file)?)?.finalize())
}

/// A digest of the stamp and of a few samples of a large file. The stamp alone is not enough, since
/// in container images that are built reproducibly two files may have the same stamp.
fn fingerprint(file: &Path, stamp: Stamp) -> io::Result<Key> {
    const SAMPLES: u64 = 32;
    const SAMPLE_BYTES: usize = 1024;
    let file = File::open(file)?;
    let mut hasher = blake3::Hasher::new();
    hasher.update(format!("{stamp:?}").as_bytes());
    let stride = (stamp.size() - SAMPLE_BYTES as u64) / (SAMPLES - 1);
    let mut sample = [0; SAMPLE_BYTES];
    for index in 0..SAMPLES {
        read_exact_at(&file, &mut sample, stride * index)?;
        hasher.update(&sample);
    }
    Ok(hasher.finalize())
}
