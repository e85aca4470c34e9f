//! One repository's folder in the Hugging Face cache.
//!
//! `blobs/ETAG` holds contents, `snapshots/COMMIT/FILE` links to them, and `refs/REVISION` holds a commit. Each
//! appears in one step, so processes share the folder without locks. `.no_exist/COMMIT/FILE` marks a missing file.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use crate::client::RemoteFile;
use crate::error::Problem;
use crate::id::{HubId, is_commit};

pub struct Cache {
    folder: PathBuf,
}

impl Cache {
    pub fn new(root: &Path, id: &HubId) -> Self {
        Self { folder: root.join(format!("models--{}--{}", id.organization, id.name)) }
    }

    /// Where `file` is, if it has been fetched.
    pub fn snapshot(&self, commit: &str, file: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit).join(file)
    }

    /// What `revision` meant when it was last fetched.
    pub fn commit_of(&self, revision: &str) -> Option<String> {
        if is_commit(revision) {
            return Some(revision.into());
        }
        let recorded = fs::read_to_string(self.folder.join("refs").join(revision)).ok()?;
        is_commit(recorded.trim()).then(|| recorded.trim().into())
    }

    /// Writes nothing if nothing changes, so that a read-only cache works.
    pub fn set_revision(&self, revision: &str, commit: &str) -> Result<(), Problem> {
        if self.commit_of(revision).as_deref() == Some(commit) {
            return Ok(());
        }
        self.write(&self.folder.join("refs").join(revision), |file| file.write_all(commit.as_bytes()))
    }

    /// Whether the hub has said that there is no such file.
    pub fn is_absent(&self, commit: &str, file: &str) -> bool {
        self.absence_mark(commit, file).is_file()
    }

    /// The mark only saves asking again, so a read-only cache goes without.
    pub fn set_absent(&self, commit: &str, file: &str) {
        let _ = self.write(&self.absence_mark(commit, file), |_| Ok(()));
    }

    fn absence_mark(&self, commit: &str, file: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(file)
    }

    /// Makes sure of the snapshot of `remote`, calling `download` if its contents are new.
    pub fn add(&self, remote: &RemoteFile, download: impl FnOnce(&mut File) -> io::Result<()>) -> Result<(), Problem> {
        let is_whole = |path: &Path| fs::metadata(path).is_ok_and(|file| remote.allows_size(file.len()));
        let (snapshot, blob) = (self.snapshot(&remote.commit, &remote.path), Path::new("blobs").join(&remote.etag));
        if is_whole(&snapshot) {
            return Ok(());
        }
        if !is_whole(&self.folder.join(&blob)) {
            self.write(&self.folder.join(&blob), download)?;
        }
        let way_up = "../".repeat(remote.path.matches('/').count() + 2);
        link(&Path::new(&way_up).join(blob), &snapshot).map_err(|error| self.failure(error))
    }

    fn write(&self, path: &Path, fill: impl FnOnce(&mut File) -> io::Result<()>) -> Result<(), Problem> {
        let attempt = || {
            let folder = make_parent(path)?;
            // The usual way to open, so that the usual permissions apply.
            let create = |partial: &Path| File::create_new(partial);
            let mut file = tempfile::Builder::new().suffix(".incomplete").make_in(folder, create)?;
            fill(file.as_file_mut())?;
            file.as_file().sync_all()?;
            file.persist(path).map(drop).map_err(|failure| failure.error)
        };
        attempt().map_err(|error| self.failure(error))
    }

    /// A download reports its own problems wrapped in an I/O error; any other comes from the disk.
    fn failure(&self, error: io::Error) -> Problem {
        error.downcast().unwrap_or_else(|error| Problem::Cache { folder: self.folder.clone(), error })
    }
}

fn make_parent(path: &Path) -> io::Result<&Path> {
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder).map(|()| folder)
}

fn link(target: &Path, path: &Path) -> io::Result<()> {
    let create = |partial: &Path| std::os::unix::fs::symlink(target, partial);
    let link = tempfile::Builder::new().suffix(".incomplete").make_in(make_parent(path)?, create)?;
    link.persist(path).map_err(|failure| failure.error)
}
