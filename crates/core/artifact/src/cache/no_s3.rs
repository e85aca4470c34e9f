//! The place of [`Bucket`] in a build without the feature `s3`.

use std::convert::Infallible;
use std::io;
use std::path::{Path, PathBuf};

use super::{Entry, Folder, Key, SettingError, URL};

/// An S3 bucket, of which a build without the feature `s3` can have none. The type has no values,
/// and exists so that callers need no conditional code.
pub struct Bucket {
    /// The bucket's `s3://` URL.
    pub url: String,
    never: Infallible,
}

#[expect(missing_docs, reason = "they cannot be called")]
impl Bucket {
    pub(super) fn from_environment(url: String) -> Result<Self, SettingError> {
        // The rest of the URL may hold a secret.
        let scheme = url.split("://").next().unwrap_or_default();
        Err(SettingError {
            variable: URL,
            value: format!("{scheme}://..."),
            expected: "a folder, since this build of schwann lacks the Cargo feature `s3`",
        })
    }

    pub fn has(&self, _: Key) -> io::Result<bool> {
        match self.never {}
    }

    pub fn download(&self, _: Key, _: &str, _: &Folder) -> io::Result<Option<PathBuf>> {
        match self.never {}
    }

    pub fn upload(&self, _: Key, _: &Path) -> io::Result<()> {
        match self.never {}
    }

    pub fn entries(&self) -> io::Result<Vec<Entry>> {
        match self.never {}
    }

    pub fn remove(&self, _: Key) -> io::Result<()> {
        match self.never {}
    }
}
