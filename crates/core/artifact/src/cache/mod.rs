//! The compile cache: files by their key, in a folder and perhaps in an S3 bucket behind it.
//!
//! There are no locks. A file appears whole, by a rename, and one that is removed stays whole for
//! those who have it open. Whoever reads an entry checks it, so nothing is flushed to the disk
//! either.
#![forbid(unsafe_code)]

mod bucket;
mod credentials;
mod digest;
mod folder;
mod transport;

use std::env;
use std::path::PathBuf;
use std::time::SystemTime;

pub use blake3::Hash as Key;
pub use bucket::Bucket;
pub use digest::Stamp;
pub use folder::Folder;

const URL: &str = "SCHWANN_CACHE_URL";
const SIZE: &str = "SCHWANN_CACHE_SIZE";
const USUAL_SIZE: u64 = 20_000_000_000;
const EXTENSION: &str = ".schwann";

/// A variable of the environment that cannot be used.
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
    /// Those that machines share.
    pub bucket: Option<Bucket>,
}

/// One compiled model.
#[derive(Debug)]
pub struct Entry {
    /// What it is found by.
    pub key: Key,
    /// Its size.
    pub bytes: u64,
    /// When it was last used; in a bucket, when it was written.
    pub used: SystemTime,
}

impl Cache {
    /// It touches no file.
    pub fn from_environment() -> Result<Self, SettingError> {
        let size = |value: String| {
            parse_size(&value).ok_or(SettingError {
                variable: SIZE,
                value,
                expected: "a size, such as 500MB or 20GB",
            })
        };
        let limit = variable(SIZE).map_or(Ok(USUAL_SIZE), size)?;
        let (path, bucket) = match variable(URL) {
            Some(url) if url.contains("://") => (None, Some(Bucket::from_environment(url)?)),
            _ => (path_in(URL), None),
        };
        let usual = || {
            Some(
                path_in("XDG_CACHE_HOME")
                    .or_else(|| Some(env::home_dir()?.join(".cache")))?
                    .join("schwann"),
            )
        };
        let path = path.or_else(usual);
        // Without a home there is nowhere to keep anything.
        let folder = Folder {
            limit: if path.is_some() { limit } else { 0 },
            path: path.unwrap_or_default(),
        };
        Ok(Self { folder, bucket })
    }
}

/// Bytes, or a number with a unit such as `MB` or `GiB`.
pub fn parse_size(text: &str) -> Option<u64> {
    let text = text.trim().to_ascii_lowercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = unit.strip_suffix('b').unwrap_or(unit);
    let (prefix, base) = unit
        .strip_suffix('i')
        .map_or((unit, 1000_f64), |prefix| (prefix, 1024.0));
    let power = ["", "k", "m", "g", "t"]
        .iter()
        .position(|known| *known == prefix)?;
    let number = number
        .trim()
        .parse::<f64>()
        .ok()
        .filter(|number| *number >= 0.0)?;
    Some((number * base.powi(power as i32)) as u64)
}

/// Those of `entries` that must go, the longest unused first, for the rest to take at most `limit`
/// bytes.
pub fn beyond(limit: u64, mut entries: Vec<Entry>) -> Vec<Entry> {
    entries.sort_by_key(|entry| std::cmp::Reverse(entry.used));
    let totals = entries.iter().scan(0, |total, entry| {
        *total += entry.bytes;
        Some(*total)
    });
    entries.split_off(
        totals
            .take_while(|&total| total <= limit && limit > 0)
            .count(),
    )
}

fn file_name(key: Key) -> String {
    format!("{key}{EXTENSION}")
}

/// Other files are somebody else's.
fn key_of(file_name: &str) -> Option<Key> {
    Key::from_hex(file_name.strip_suffix(EXTENSION)?).ok()
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn path_in(variable: &str) -> Option<PathBuf> {
    let path = PathBuf::from(env::var_os(variable).filter(|value| !value.is_empty())?);
    Some(
        path.strip_prefix("~")
            .ok()
            .and_then(|rest| Some(env::home_dir()?.join(rest)))
            .unwrap_or(path),
    )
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
}
