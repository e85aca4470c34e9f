//! One repository's folder in the Hugging Face cache.
//!
//! `huggingface_hub` shares these:
//!
//! - `blobs/ETAG` holds contents, `snapshots/COMMIT/FILE` links to them, and `refs/REVISION` holds
//!   a commit.
//! - `.no_exist/COMMIT/FILE` marks a file that the hub has said does not exist.
//! - `trees/COMMIT.json` lists all files of a commit. It is only read here.
//! - `../.locks/REPOSITORY/ETAG.lock` is held during a download.
//!
//! `.schwann/COMMIT/FILE.MARK` holds what else is known of a file. Each entry appears in one step,
//! so the lock only saves downloading twice.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use schwann_os::fs::{create_private_dir, symlink};
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::hub::client::RemoteFile;
use crate::hub::error::Problem;
use crate::hub::settings::Settings;
use crate::hub::{Cancelled, sleep};
use crate::model_name::{HubId, is_commit};

/// What is known of a file at one commit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mark {
    /// It exists, whether or not it is in the cache.
    Exists,
    /// The hub has said that it does not exist.
    Denied,
    /// Some program has recorded that the file does not exist. A transient error may have misled
    /// it, so this is trusted only offline.
    NoExist,
    /// The list of the commit's files lacks it.
    Unlisted,
    /// A mirror has answered 404 without saying why. This is trusted only while the mirror cannot
    /// be asked again.
    Unconfirmed,
}

#[derive(Deserialize)]
struct Tree {
    files: BTreeMap<String, IgnoredAny>,
}

/// The part of the cache that holds one commit.
pub struct CommitCache<'a> {
    cache: &'a Cache,
    pub commit: String,
    tree: OnceCell<Option<Tree>>,
}

pub struct Cache {
    root: PathBuf,
    folder: PathBuf,
    locks: PathBuf,
    uses_symlinks: bool,
}

impl Cache {
    pub fn new(settings: &Settings, id: &HubId) -> Self {
        let name = format!("models--{}--{}", id.organization, id.name);
        Self {
            root: settings.cache.clone(),
            folder: settings.cache.join(&name),
            locks: settings.cache.join(".locks").join(&name),
            uses_symlinks: settings.uses_symlinks,
        }
    }

    pub fn at(&self, commit: String) -> CommitCache<'_> {
        CommitCache {
            cache: self,
            commit,
            tree: OnceCell::new(),
        }
    }

    /// What `revision` meant when it was last fetched.
    pub fn commit_of(&self, revision: &str) -> Option<String> {
        if is_commit(revision) {
            return Some(revision.into());
        }
        let recorded = fs::read_to_string(self.folder.join("refs").join(revision)).ok()?;
        is_commit(recorded.trim()).then(|| recorded.trim().into())
    }

    /// Records that `revision` names `commit`. Writes nothing if nothing changes, so that a
    /// read-only cache works.
    pub fn set_revision(&self, revision: &str, commit: &str) -> Result<(), Problem> {
        if self.commit_of(revision).as_deref() == Some(commit) {
            return Ok(());
        }
        let written = self.write(&self.folder.join("refs").join(revision), |file| {
            file.write_all(commit.as_bytes())
        });
        written.map_err(|error| self.failure(error))
    }

    /// Waits for any other process that downloads the same contents. Gives no lock where the file
    /// system has none.
    fn lock(&self, etag: &str, cancelled: Cancelled) -> Result<Option<File>, Problem> {
        let path = self.locks.join(format!("{etag}.lock"));
        let open = |_| File::options().append(true).create(true).open(&path);
        // Another user's lock may be open only for reading.
        let Ok(file) = self
            .make_parent(&path)
            .and_then(open)
            .or_else(|_| File::open(&path))
        else {
            return Ok(None);
        };
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(Some(file)),
                Err(TryLockError::WouldBlock) => sleep(Duration::from_millis(100), cancelled)?,
                Err(TryLockError::Error(_)) => return Ok(None),
            }
        }
    }

    fn write(&self, path: &Path, fill: impl FnOnce(&mut File) -> io::Result<()>) -> io::Result<()> {
        // The usual way to open, so that the usual permissions apply.
        let create = |partial: &Path| File::create_new(partial);
        let mut file = tempfile::Builder::new()
            .suffix(".incomplete")
            .make_in(self.make_parent(path)?, create)?;
        fill(file.as_file_mut())?;
        file.as_file().sync_all()?;
        file.persist(path)
            .map(drop)
            .map_err(|failure| failure.error)
    }

    fn link(&self, target: &Path, path: &Path) -> io::Result<()> {
        let create = |partial: &Path| symlink(target, partial);
        let link = tempfile::Builder::new()
            .suffix(".incomplete")
            .make_in(self.make_parent(path)?, create)?;
        link.persist(path).map_err(|failure| failure.error)
    }

    fn make_parent<'p>(&self, path: &'p Path) -> io::Result<&'p Path> {
        // Weights may be secret, so a new cache is private. One that exists keeps the access that
        // its owner gave it.
        create_private_dir(&self.root)?;
        let folder = path.parent().unwrap_or(path);
        fs::create_dir_all(folder).map(|()| folder)
    }

    /// A download reports its own problems wrapped in an I/O error; any other comes from the disk.
    fn failure(&self, error: io::Error) -> Problem {
        error.downcast().unwrap_or_else(|error| Problem::Cache {
            folder: self.folder.clone(),
            error,
        })
    }
}

impl CommitCache<'_> {
    /// Where `file` is, if it has been fetched.
    pub fn path(&self, file: &str) -> PathBuf {
        self.cache
            .folder
            .join("snapshots")
            .join(&self.commit)
            .join(file)
    }

    pub fn mark(&self, file: &str) -> Option<Mark> {
        // A link whose blob was removed still shows that the file exists.
        if self
            .path(file)
            .symlink_metadata()
            .is_ok_and(|metadata| !metadata.is_dir())
        {
            return Some(Mark::Exists);
        }
        let read_tree = || {
            let text = fs::read(
                self.cache
                    .folder
                    .join("trees")
                    .join(format!("{}.json", self.commit)),
            )
            .ok()?;
            serde_json::from_slice(&text).ok()
        };
        if let Some(tree) = self.tree.get_or_init(read_tree) {
            return Some(if tree.files.contains_key(file) {
                Mark::Exists
            } else {
                Mark::Unlisted
            });
        }
        let by_authority = [
            Mark::Exists,
            Mark::Denied,
            Mark::Unlisted,
            Mark::NoExist,
            Mark::Unconfirmed,
        ];
        by_authority
            .into_iter()
            .find(|&mark| self.mark_path(file, mark).is_file())
    }

    /// Records what is known of `file`, unless the cache is read-only.
    pub fn set_mark(&self, file: &str, mark: Mark) {
        if mark == Mark::Denied {
            self.set_mark(file, Mark::NoExist);
        }
        let path = self.mark_path(file, mark);
        if !path.exists() {
            _ = self
                .cache
                .make_parent(&path)
                .and_then(|_| File::create(&path));
        }
    }

    fn mark_path(&self, file: &str, mark: Mark) -> PathBuf {
        let (folder, extension) = match mark {
            Mark::NoExist => (".no_exist", ""),
            Mark::Denied => (".schwann", ".denied"),
            Mark::Exists => (".schwann", ".exists"),
            Mark::Unlisted => (".schwann", ".unlisted"),
            Mark::Unconfirmed => (".schwann", ".unconfirmed"),
        };
        self.cache
            .folder
            .join(folder)
            .join(&self.commit)
            .join(format!("{file}{extension}"))
    }

    /// Makes sure that the snapshot has `remote`. If its contents are new, `download` completes the
    /// file that it is given, which may hold what an earlier attempt left.
    pub fn add(
        &self,
        remote: &RemoteFile,
        cancelled: Cancelled,
        download: impl FnOnce(&Path) -> io::Result<()>,
    ) -> Result<(), Problem> {
        let is_whole =
            |path: &Path| fs::metadata(path).is_ok_and(|file| remote.allows_size(file.len()));
        let snapshot = self.path(&remote.path);
        if is_whole(&snapshot) {
            return Ok(());
        }
        let _lock = self.cache.lock(&remote.etag, cancelled)?;
        if is_whole(&snapshot) {
            return Ok(());
        }
        let blob = self.cache.folder.join("blobs").join(&remote.etag);
        let attempt = || {
            let is_new = !is_whole(&blob);
            if is_new {
                let partial = self
                    .cache
                    .make_parent(&blob)?
                    .join(format!("{}.schwann.incomplete", remote.etag));
                let outcome = download(&partial).and_then(|()| fs::rename(&partial, &blob));
                // Where locks do not reach across hosts, another may have finished the same file.
                if !is_whole(&blob) {
                    outcome?;
                }
            }
            let target = format!(
                "{}blobs/{}",
                "../".repeat(remote.path.matches('/').count() + 2),
                remote.etag
            );
            if self.cache.uses_symlinks && self.cache.link(target.as_ref(), &snapshot).is_ok() {
                Ok(())
            } else if is_new {
                self.cache.make_parent(&snapshot)?;
                fs::rename(&blob, &snapshot)
            } else {
                // Other snapshots may link to it.
                self.cache.write(&snapshot, |copy| {
                    io::copy(&mut File::open(&blob)?, copy).map(drop)
                })
            }
        };
        attempt().map_err(|error| self.cache.failure(error))
    }
}
