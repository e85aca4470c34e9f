//! Turns the name of a model into a local path, downloading from the Hugging Face hub if the name is a hub id.
//!
//! - A local path wins, and a name that looks like a mistyped path is never sent anywhere.
//! - Files go into the cache that `huggingface_hub` uses, and appear there whole or not at all.
//! - If the hub cannot be reached, a cached copy serves.
#![forbid(unsafe_code)]

mod cache;
mod checkpoint;
mod client;
mod companions;
mod error;
mod id;
mod settings;

use std::cell::Cell;
use std::path::{Path, PathBuf};

use cache::Cache;
use client::Client;
use error::Problem;
use id::HubId;
use settings::Settings;

pub use error::Error;

/// Where a repository usually keeps its ONNX model.
const ONNX_FILES: [&str; 2] = ["onnx/model.onnx", "model.onnx"];

/// What to take from a repository if no file is named.
#[derive(Clone, Copy, Debug)]
pub enum Wanted {
    /// The checkpoint of a language model. Otherwise its ONNX model, or else its checkpoint.
    Any,
    /// Its checkpoint.
    Checkpoint,
}

impl Wanted {
    fn files(self) -> Vec<&'static str> {
        match self {
            Self::Any => [ONNX_FILES, checkpoint::WEIGHTS].concat(),
            Self::Checkpoint => checkpoint::WEIGHTS.into(),
        }
    }

    fn example(self) -> &'static str {
        match self {
            Self::Any => "path/to/file.onnx",
            Self::Checkpoint => "path/to/file.gguf",
        }
    }
}

/// A model on this machine.
#[derive(Debug)]
pub struct Resolved {
    /// Its file or folder. A path that was given as one is passed through, whether or not it exists.
    pub path: PathBuf,
    /// A file name for it without an extension: that of the file, or of the repository if no file was named.
    pub stem: PathBuf,
}

/// Finds `model`, a path or `org/name[@revision][:path/in/repo]`. A download stops once `cancelled` returns true.
pub fn resolve(model: &Path, wanted: Wanted, cancelled: &dyn Fn() -> bool) -> Result<Resolved, Error> {
    let Some(id) = HubId::recognize(model) else { return Ok(Resolved { path: model.into(), stem: stem(model) }) };
    let path = fetch_model(&id, wanted, cancelled).map_err(|problem| Error::new(model, problem))?;
    Ok(Resolved { stem: if path.is_file() && id.file.is_some() { stem(&path) } else { id.name.into() }, path })
}

/// Like [`resolve`], for one file: that which `model` names, or else the `usual` one of its repository.
pub fn resolve_file(model: &Path, usual: &str) -> Result<PathBuf, Error> {
    let Some(id) = HubId::recognize(model) else { return Ok(model.into()) };
    let id = HubId { file: id.file.or(Some(usual)), ..id };
    fetch_model(&id, Wanted::Any, &|| false).map_err(|problem| Error::new(model, problem))
}

/// A folder has no extension, whatever dots are in its name, and may be given as `.`.
fn stem(path: &Path) -> PathBuf {
    match std::path::absolute(path) {
        Ok(folder) if folder.is_dir() => folder.file_name().unwrap_or("model".as_ref()).into(),
        _ => path.file_stem().unwrap_or_default().into(),
    }
}

fn fetch_model(id: &HubId, wanted: Wanted, cancelled: &dyn Fn() -> bool) -> Result<PathBuf, Problem> {
    let settings = Settings::from_environment()?;
    let repository = Repository {
        cache: Cache::new(&settings.cache, id),
        client: (!settings.offline).then(|| Client::new(&settings, id)),
        is_down: Cell::new(false),
        cancelled,
    };
    let found = match id.file {
        Some(file) => repository.fetch_first(id.revision, &[file])?,
        None => repository.fetch_usual(id.revision, wanted)?,
    };
    let Some((commit, file)) = found else {
        let revision = id.revision.into();
        return Err(match id.file {
            Some(file) => Problem::NoFile { file: file.into(), revision },
            None => Problem::NoUsualFile { repository: format!("{}/{}", id.organization, id.name), revision, wanted },
        });
    };
    let (folder, name) = file.split_at(file.rfind('/').map_or(0, |slash| slash + 1));
    let path = repository.cache.snapshot(&commit, file);
    let is_checkpoint = checkpoint::WEIGHTS.contains(&name);
    if is_checkpoint {
        repository.fetch_parts(&commit, folder, [checkpoint::CONFIG.into()])?;
        for name in checkpoint::OPTIONAL {
            repository.fetch_optional(&commit, &format!("{folder}{name}"))?;
        }
        repository.fetch_parts(&commit, folder, checkpoint::shards(&path))?;
    } else if name.ends_with(".gguf") {
        repository.fetch_parts(&commit, folder, checkpoint::gguf_parts(name).into_iter().flatten())?;
    } else {
        // An artifact has no external data, and compiling a damaged model says better what is wrong with it.
        repository.fetch_parts(&commit, folder, schwann_onnx::external_files(&path).unwrap_or_default())?;
    }
    if is_checkpoint || name.ends_with(".onnx") {
        // Those of an ONNX file may also lie one folder up.
        let above = folder.strip_suffix('/').map(|own| &own[..own.rfind('/').map_or(0, |slash| slash + 1)]);
        let folders = [folder].into_iter().chain(above.filter(|_| !is_checkpoint));
        companions::fetch(|name| {
            let fetch = |folder| repository.fetch_optional(&commit, &format!("{folder}{name}")).transpose();
            folders.clone().find_map(fetch).transpose()
        })?;
    }
    // Last, so that the revision never leads to a model that lacks its data.
    repository.cache.set_revision(id.revision, &commit)?;
    Ok(if is_checkpoint { repository.cache.snapshot(&commit, folder) } else { path })
}

struct Repository<'a> {
    cache: Cache,
    /// Absent when offline.
    client: Option<Client>,
    /// Whether the cache has had to stand in for the hub.
    is_down: Cell<bool>,
    cancelled: &'a dyn Fn() -> bool,
}

impl Repository<'_> {
    /// As [`Self::fetch_first`], for the file that is taken if none is named.
    fn fetch_usual(&self, revision: &str, wanted: Wanted) -> Result<Option<(String, &'static str)>, Problem> {
        let mut files = wanted.files();
        // Only the checkpoint of a language model can generate.
        let generates = || self.fetch_first(revision, &[checkpoint::GENERATION]).is_ok_and(|found| found.is_some());
        if matches!(wanted, Wanted::Any) && generates() {
            files.rotate_left(ONNX_FILES.len());
        }
        self.fetch_first(revision, &files)
    }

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
                Err(problem @ Problem::Unreachable { .. }) => {
                    self.is_down.set(true);
                    return cached(files).map(Some).ok_or(problem);
                }
                Err(problem) => return Err(problem),
            }
        }
        Ok(None)
    }

    /// The path of `file`, if it exists. Without the hub, a file that is not in the cache is taken not to.
    fn fetch_optional(&self, commit: &str, file: &str) -> Result<Option<PathBuf>, Problem> {
        let asks = self.client.is_some() && !self.is_down.get() && !self.cache.is_absent(commit, file);
        if asks && self.fetch_first(commit, &[file])?.is_none() {
            self.cache.set_absent(commit, file);
        }
        Ok(Some(self.cache.snapshot(commit, file)).filter(|path| path.is_file()))
    }

    /// Fetches the files that a model needs, whose locations are relative to `folder`.
    fn fetch_parts(
        &self,
        commit: &str,
        folder: &str,
        locations: impl IntoIterator<Item = String>,
    ) -> Result<(), Problem> {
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
