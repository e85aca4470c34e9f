//! The compile cache: artifacts by their key, in a local [`Folder`] and optionally in an S3
//! [`Bucket`] behind it. The bucket needs the Cargo feature `s3`.
//!
//! Readers and writers never wait for each other. An entry appears whole, by a rename, and one that
//! is removed stays whole for the processes that have it open. Every reader verifies the entry's
//! checksums, so nothing is flushed to the disk either.
#![forbid(unsafe_code)]

mod digest;
mod folder;
#[cfg(not(feature = "s3"))]
mod no_s3;
#[cfg(feature = "s3")]
mod s3;

use std::env;
use std::path::PathBuf;
use std::time::SystemTime;

pub use blake3::Hash as Key;
pub use folder::Folder;
#[cfg(not(feature = "s3"))]
pub use no_s3::Bucket;
#[cfg(feature = "s3")]
pub use s3::Bucket;
pub use schwann_os::fs::Stamp;

const URL: &str = "SCHWANN_CACHE_URL";
const SIZE: &str = "SCHWANN_CACHE_SIZE";
const DEFAULT_SIZE: u64 = 20_000_000_000;
const KERNELS_SIZE: u64 = 200_000_000;
const SUFFIX: &str = ".schwann";

/// An environment variable with a value that the cache cannot use.
#[derive(Debug, thiserror::Error)]
#[error("{variable} cannot be `{value}`; give {expected}")]
pub struct SettingError {
    variable: &'static str,
    value: String,
    expected: &'static str,
}

/// Where the environment says that compiled models are kept.
pub struct Cache {
    /// The entries on this machine.
    pub folder: Folder,
    /// The entries that machines share, if `SCHWANN_CACHE_URL` names a bucket.
    pub bucket: Option<Bucket>,
}

/// One compiled model.
#[derive(Debug)]
pub struct Entry {
    /// The digest of everything that the compiled model depends on.
    pub key: Key,
    /// The size of the artifact.
    pub bytes: u64,
    /// When the entry was last used; in a bucket, when it was written.
    pub used: SystemTime,
}

impl Cache {
    /// Reads the cache's settings from the environment, without touching a file or the network.
    pub fn from_environment() -> Result<Self, SettingError> {
        let limit = match variable(SIZE) {
            Some(value) => parse_size(&value).ok_or(SettingError {
                variable: SIZE,
                value,
                expected: "a size, such as 500MB or 20GB",
            })?,
            None => DEFAULT_SIZE,
        };
        let (path, bucket) = match variable(URL) {
            Some(url) if url.contains("://") => (None, Some(Bucket::from_environment(url)?)),
            _ => (path_in(URL), None),
        };
        let folder = match path.or_else(default_folder) {
            Some(path) => Folder { path, limit },
            // Without a home folder there is nowhere to keep anything.
            None => Folder {
                path: PathBuf::new(),
                limit: 0,
            },
        };
        Ok(Self { folder, bucket })
    }

    /// The folder of compiled CUDA kernels, which models share. It has a small limit of its own.
    pub fn kernels(&self) -> Folder {
        Folder {
            path: self.folder.path.join("kernels"),
            limit: self.folder.limit.min(KERNELS_SIZE),
        }
    }
}

fn default_folder() -> Option<PathBuf> {
    let caches = path_in("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")))?;
    Some(caches.join("schwann"))
}

/// Parses a number of bytes, with an optional unit such as `MB` or `GiB`.
pub fn parse_size(text: &str) -> Option<u64> {
    let text = text.trim().to_ascii_lowercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = unit.strip_suffix('b').unwrap_or(unit);
    let (prefix, base) = match unit.strip_suffix('i') {
        Some(prefix) => (prefix, 1024_f64),
        None => (unit, 1000.0),
    };
    let power = ["", "k", "m", "g", "t"]
        .iter()
        .position(|known| *known == prefix)?;
    let number: f64 = number.trim().parse().ok()?;
    (number >= 0.0).then(|| (number * base.powi(power as i32)) as u64)
}

/// The least recently used of `entries`, which must go for the rest to take at most `limit` bytes.
/// A limit of 0 evicts even empty entries.
pub fn lru_evictions(limit: u64, mut entries: Vec<Entry>) -> Vec<Entry> {
    entries.sort_by_key(|entry| std::cmp::Reverse(entry.used));
    let mut total = 0;
    let mut kept = 0;
    for entry in &entries {
        total += entry.bytes;
        if total > limit || limit == 0 {
            break;
        }
        kept += 1;
    }
    entries.split_off(kept)
}

fn file_name(key: Key) -> String {
    format!("{key}{SUFFIX}")
}

/// The key of an entry's file. `None` for any other file, which the cache leaves alone.
fn key_of(file_name: &str) -> Option<Key> {
    Key::from_hex(file_name.strip_suffix(SUFFIX)?).ok()
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// The path in an environment variable, with a leading `~` expanded.
fn path_in(variable: &str) -> Option<PathBuf> {
    let path = PathBuf::from(env::var_os(variable).filter(|value| !value.is_empty())?);
    if let Ok(rest) = path.strip_prefix("~")
        && let Some(home) = env::home_dir()
    {
        return Some(home.join(rest));
    }
    Some(path)
}

#[cfg(test)]
mod tests {
    #[test]
    fn sizes_take_decimal_and_binary_units() {
        let sizes = [
            "0", "12", "1.5 kB", "2G", "1MiB", "-1", "1 parsec", "GB", "",
        ]
        .map(super::parse_size);
        assert_eq!(sizes[..5], [0, 12, 1500, 2_000_000_000, 1 << 20].map(Some));
        assert_eq!(sizes[5..], [None; 4]);
    }

    #[test]
    #[cfg(not(feature = "s3"))]
    fn a_bucket_needs_the_feature() {
        let refused = super::Bucket::from_environment("s3://models?key=SECRET".into());
        let message = refused.err().unwrap().to_string();
        assert!(message.contains("feature `s3`") && !message.contains("SECRET"));
    }
}
