//! Turns the name of a model into a local file, downloading from the Hugging Face hub if the name is a hub id.
//!
//! - A local path wins, and a name that looks like a mistyped path is never sent anywhere.
//! - Files go into the cache that `huggingface_hub` uses, and appear there whole or not at all.
//! - If the hub cannot be reached, a cached copy serves.
#![forbid(unsafe_code)]

mod cache;
mod client;
mod error;
mod id;
mod settings;

use std::path::{Path, PathBuf};

use cache::Cache;
use client::Client;
use error::Problem;
use id::HubId;
use settings::Settings;

pub use error::Error;

/// Where a repository usually keeps its model.
const USUAL_FILES: [&str; 2] = ["onnx/model.onnx", "model.onnx"];

/// A model on this machine.
#[derive(Debug)]
pub struct Resolved {
    /// Its file. A path that was given as one is passed through, whether or not it exists.
    pub path: PathBuf,
    /// A file name for it without an extension: that of the file, or of the repository if no file was named.
    pub stem: PathBuf,
}

/// Finds `model`, a path or `org/name[@revision][:path/in/repo]`. A download stops once `cancelled` returns true.
pub fn resolve(model: &Path, cancelled: &dyn Fn() -> bool) -> Result<Resolved, Error> {
    let stem = |path: &Path| path.file_stem().unwrap_or_default().into();
    let Some(id) = HubId::recognize(model) else { return Ok(Resolved { path: model.into(), stem: stem(model) }) };
    let path = fetch_model(&id, cancelled).map_err(|problem| Error::new(model, problem))?;
    Ok(Resolved { stem: if id.file.is_some() { stem(&path) } else { id.name.into() }, path })
}

fn fetch_model(id: &HubId, cancelled: &dyn Fn() -> bool) -> Result<PathBuf, Problem> {
    let settings = Settings::from_environment()?;
    let repository = Repository {
        cache: Cache::new(&settings.cache, id),
        client: (!settings.offline).then(|| Client::new(&settings, id)),
        cancelled,
    };
    let candidates = id.file.as_ref().map_or(&USUAL_FILES[..], std::slice::from_ref);
    let Some((commit, file)) = repository.fetch_first(id.revision, candidates)? else {
        let revision = id.revision.into();
        return Err(match id.file {
            Some(file) => Problem::NoFile { file: file.into(), revision },
            None => Problem::NoUsualFile { repository: format!("{}/{}", id.organization, id.name), revision },
        });
    };
    repository.fetch_external_data(&commit, file)?;
    // Last, so that the revision never leads to a model that lacks its data.
    repository.cache.set_revision(id.revision, &commit)?;
    Ok(repository.cache.snapshot(&commit, file))
}

struct Repository<'a> {
    cache: Cache,
    /// Absent when offline.
    client: Option<Client>,
    cancelled: &'a dyn Fn() -> bool,
}

impl Repository<'_> {
    /// Brings the first of `files` that exists into the cache, and gives it with its commit.
    fn fetch_first<'f>(&self, revision: &str, files: &[&'f str]) -> Result<Option<(String, &'f str)>, Problem> {
        let cached = |files: &[&'f str]| {
            let commit = self.cache.commit_of(revision)?;
            let file = files.iter().find(|file| self.cache.snapshot(&commit, file).is_file())?;
            Some((commit, *file))
        };
        let Some(client) = &self.client else {
            return cached(files).map(Some).ok_or_else(|| Problem::Offline(files.join("` or `")));
        };
        for &file in files {
            // A commit never changes, so there is nothing to ask.
            if let Some(found) = cached(&[file]).filter(|_| id::is_commit(revision)) {
                return Ok(Some(found));
            }
            match client.describe(revision, file) {
                Ok(None) => {}
                Ok(Some(remote)) => {
                    self.cache.add(&remote, |blob| client.download(&remote, blob, self.cancelled))?;
                    return Ok(Some((remote.commit, file)));
                }
                Err(problem @ Problem::Unreachable { .. }) => return cached(files).map(Some).ok_or(problem),
                Err(problem) => return Err(problem),
            }
        }
        Ok(None)
    }

    fn fetch_external_data(&self, commit: &str, model: &str) -> Result<(), Problem> {
        // An artifact has none, and compiling a damaged model says better what is wrong with it.
        let locations = schwann_onnx::external_files(&self.cache.snapshot(commit, model)).unwrap_or_default();
        let folder = &model[..model.rfind('/').map_or(0, |slash| slash + 1)];
        for location in locations {
            let file = format!("{folder}{}", location.trim_start_matches("./"));
            if !id::stays_inside(&file) {
                return Err(Problem::Escapes(location));
            }
            if self.fetch_first(commit, &[&file])?.is_none() {
                return Err(Problem::NoFile { file, revision: commit.into() });
            }
        }
        Ok(())
    }
}
