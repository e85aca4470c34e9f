//! The compile cache: a folder on this machine, perhaps with an S3 bucket behind it.
//!
//! [`compile`](crate::compile) uses the cache by itself. This module lists and trims it.
//!
//! ```no_run
//! use schwann::cache::{Cache, Tier};
//!
//! let cache = Cache::from_environment()?;
//! let removed = cache.trim(Tier::Folder, 5_000_000_000)?;
//! println!("{} bytes are free again", removed.bytes);
//! # Ok::<(), schwann::Error>(())
//! ```

pub(crate) mod lookup;

use std::cmp::Reverse;
use std::path::{Path, PathBuf};
use std::time::SystemTime;
use std::{fmt, io};

pub(crate) use lookup::compile;
use schwann_artifact::cache::{self as storage, Bucket, Folder, Key};

use crate::error::Cause;
use crate::{CacheInfo, Error, ErrorKind};

/// The compile cache that `SCHWANN_CACHE_URL` and `SCHWANN_CACHE_SIZE` describe.
pub struct Cache {
    folder: Folder,
    bucket: Option<Bucket>,
}

/// One of the two places where a [`Cache`] keeps models.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tier {
    /// The folder on this machine.
    Folder,
    /// The S3 bucket that machines share.
    Bucket,
}

/// One compiled model in the cache.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Entry {
    /// The hexadecimal digest of all that the model was compiled from.
    pub key: String,
    /// The size of its artifact.
    pub bytes: u64,
    /// When it was last used; in a bucket, when it was written.
    pub used: SystemTime,
    /// Its source and options, if this machine has compiled or downloaded it.
    pub label: Option<String>,
}

/// What [`Cache::trim`] has removed.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Removed {
    /// The number of entries.
    pub entries: usize,
    /// Their total size.
    pub bytes: u64,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum CacheError {
    #[error("cannot use the cache at `{}`: {error}", path.display())]
    Folder { path: PathBuf, error: io::Error },
    #[error("cannot use the cache at {url}: {error}")]
    Bucket { url: String, error: io::Error },
    #[error("there is no bucket; set SCHWANN_CACHE_URL to s3://...")]
    NoBucket,
    #[error("it has been evicted already; raise SCHWANN_CACHE_SIZE")]
    Evicted,
}

impl CacheError {
    pub(crate) fn kind(&self) -> ErrorKind {
        match self {
            Self::NoBucket => ErrorKind::Option,
            Self::Folder { .. } | Self::Bucket { .. } | Self::Evicted => ErrorKind::System,
        }
    }
}

impl From<CacheError> for Error {
    fn from(error: CacheError) -> Self {
        Cause::CompileCache(error).into()
    }
}

impl Cache {
    /// Reads the environment, and touches no file.
    pub fn from_environment() -> Result<Self, Error> {
        let storage::Cache { folder, bucket } =
            storage::Cache::from_environment().map_err(Cause::CacheSetting)?;
        Ok(Self { folder, bucket })
    }

    /// The folder on this machine, which need not exist yet.
    pub fn folder(&self) -> &Path {
        &self.folder.path
    }

    /// The most bytes that the folder's entries may take. The cache is off if this is 0.
    pub fn limit(&self) -> u64 {
        self.folder.limit
    }

    /// The `s3://` URL of the bucket, if there is one.
    pub fn bucket_url(&self) -> Option<&str> {
        self.bucket.as_ref().map(|bucket| &*bucket.url)
    }

    /// The entries of `tier`, the most recently used first.
    pub fn entries(&self, tier: Tier) -> Result<Vec<Entry>, Error> {
        let mut entries = match tier {
            Tier::Folder => self.in_folder(Folder::entries)?,
            Tier::Bucket => self.in_bucket(Bucket::entries)?,
        };
        entries.sort_by_key(|entry| Reverse(entry.used));
        let entries = entries.into_iter().map(|entry| Entry {
            key: entry.key.to_string(),
            bytes: entry.bytes,
            used: entry.used,
            label: self.folder.label(entry.key),
        });
        Ok(entries.collect())
    }

    /// Removes the least recently used entries of `tier` until the rest take at most `keep_bytes`.
    /// A process that uses a removed entry is unharmed.
    pub fn trim(&self, tier: Tier, keep_bytes: u64) -> Result<Removed, Error> {
        let removed = match tier {
            Tier::Folder => self.in_folder(|folder| folder.trim(keep_bytes))?,
            Tier::Bucket => self.in_bucket(|bucket| {
                let excess = storage::lru_evictions(keep_bytes, bucket.entries()?);
                for entry in &excess {
                    bucket.remove(entry.key)?;
                }
                Ok(excess)
            })?,
        };
        Ok(Removed {
            entries: removed.len(),
            bytes: removed.iter().map(|entry| entry.bytes).sum(),
        })
    }

    /// Uploads a model's `entry` if there is a bucket that lacks it. Compiling does not check that
    /// after a hit in the folder, so that a hit never waits for the network.
    pub fn share(&self, entry: &CacheInfo) -> Result<(), Error> {
        let key = Key::from_hex(&entry.key).map_err(|_| CacheError::Evicted)?;
        if self.bucket.is_none() || self.in_bucket(|bucket| bucket.has(key))? {
            return Ok(());
        }
        let file = self.folder.find(key).ok_or(CacheError::Evicted)?;
        Ok(self.in_bucket(|bucket| bucket.upload(key, &file))?)
    }

    fn in_folder<T>(&self, work: impl FnOnce(&Folder) -> io::Result<T>) -> Result<T, CacheError> {
        work(&self.folder).map_err(|error| CacheError::Folder {
            path: self.folder.path.clone(),
            error,
        })
    }

    fn in_bucket<T>(&self, work: impl FnOnce(&Bucket) -> io::Result<T>) -> Result<T, CacheError> {
        let bucket = self.bucket.as_ref().ok_or(CacheError::NoBucket)?;
        work(bucket).map_err(|error| CacheError::Bucket {
            url: bucket.url.clone(),
            error,
        })
    }
}

impl fmt::Debug for Cache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cache")
            .field("folder", &self.folder())
            .field("limit", &self.limit())
            .field("bucket_url", &self.bucket_url())
            .finish()
    }
}
