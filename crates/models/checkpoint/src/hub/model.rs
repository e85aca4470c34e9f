//! Which files of a snapshot make up a model. The same walk downloads a model, and checks that a
//! cached one is whole.

use std::path::PathBuf;

use crate::file_names::{
    ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG, PREPROCESSOR_CONFIG, TOKENIZER, WEIGHTS, WORD_PIECES,
};
use crate::hub::checkpoint::{self, WEIGHT_FILES};
use crate::hub::companions::Companions;
use crate::hub::error::Problem;
use crate::hub::snapshot::{Presence, Snapshot};
use crate::hub::{Importer, Kind, Wanted};
use crate::model_name::{self, HubId};

/// Where a repository usually keeps its ONNX model.
const ONNX_FILES: [&str; 2] = ["onnx/model.onnx", "model.onnx"];

impl Wanted {
    /// The files of which a repository needs one, if the id names none.
    pub(crate) fn files(self) -> Vec<&'static str> {
        match self {
            Self::Any => [ONNX_FILES, WEIGHT_FILES].concat(),
            Self::Language | Self::Trainable => WEIGHT_FILES.into(),
            Self::Preprocessor => vec![TOKENIZER, WORD_PIECES, PREPROCESSOR_CONFIG],
            Self::Config => vec![CONFIG],
        }
    }

    pub(crate) fn example(self) -> &'static str {
        match self {
            Self::Any => "path/to/file.onnx",
            Self::Language => "path/to/file.gguf",
            Self::Trainable => "path/to/model.safetensors",
            Self::Preprocessor => "path/to/tokenizer.json",
            Self::Config => "path/to/config.json",
        }
    }
}

/// What a caller asks of a repository.
pub struct Query<'a> {
    pub id: &'a HubId<'a>,
    pub wanted: Wanted,
    pub importer: &'a Importer,
}

/// A model that is whole in the cache.
pub struct Model {
    /// The file that stands for it in the repository.
    pub file: String,
    /// Where that file is, or the folder of a checkpoint.
    pub path: PathBuf,
}

impl Query<'_> {
    /// The files of which the repository needs one.
    pub fn files(&self) -> Vec<&str> {
        self.id
            .file
            .map_or_else(|| self.wanted.files(), |file| vec![file])
    }

    /// The error for a repository that has none of [`Self::files`].
    pub fn not_found(&self) -> Problem {
        let revision = self.id.revision.into();
        match self.id.file {
            Some(file) => Problem::NoFile {
                file: file.into(),
                revision,
            },
            None => Problem::NoUsualFile {
                repository: self.id.repository(),
                revision,
                wanted: self.wanted,
            },
        }
    }

    /// Brings the whole model into the cache, the weights last.
    pub fn fetch(&self, snapshot: &mut Snapshot) -> Result<Model, Problem> {
        let file = self.choose(snapshot)?;
        let (folder, name) = split_folder(file);
        let is_checkpoint = WEIGHT_FILES.contains(&name);
        let path = if is_checkpoint || self.wanted == Wanted::Preprocessor {
            folder
        } else {
            file
        };

        // Offline, report missing weights before any companion file whose presence is unknown.
        if !snapshot.is_online() {
            snapshot.require(file)?;
        }
        if self.wanted == Wanted::Config {
            snapshot.require(file)?;
        } else if self.wanted == Wanted::Preprocessor {
            let folders = [folder];
            let companions = Companions::fetch(snapshot, folder, &folders)?;
            let kind = (self.importer.check)(&snapshot.path(folder), self.wanted)
                .map_err(Problem::Unsupported)?;
            companions.complete(snapshot, kind)?;
        } else if is_checkpoint || name == CONFIG {
            self.fetch_checkpoint_settings(snapshot, folder)?;
            snapshot.require(file)?;
            require_parts(snapshot, folder, checkpoint::shards(&snapshot.path(file)))?;
        } else if name.ends_with(".gguf") {
            snapshot.require(file)?;
            require_parts(
                snapshot,
                folder,
                checkpoint::gguf_parts(name).into_iter().flatten(),
            )?;
        } else {
            if name.ends_with(".onnx") {
                // Its companions may also lie one folder up.
                let above = folder.strip_suffix('/').map(|own| split_folder(own).0);
                let folders: Vec<&str> = [folder].into_iter().chain(above).collect();
                Companions::fetch(snapshot, file, &folders)?.complete(snapshot, Kind::Encoder)?;
            }
            snapshot.require(file)?;
            // An artifact has no external data. Nor has a damaged model: importing it gives the
            // better error.
            require_parts(
                snapshot,
                folder,
                (self.importer.external_files)(&snapshot.path(file)),
            )?;
        }

        // Records what `org/name` means, for use without the hub. This model does not depend on it.
        if path.is_empty() && matches!(choose_format(snapshot), Err(Problem::Cancelled)) {
            return Err(Problem::Cancelled);
        }
        Ok(Model {
            file: file.into(),
            path: snapshot.path(path),
        })
    }

    fn fetch_checkpoint_settings(
        &self,
        snapshot: &mut Snapshot,
        folder: &str,
    ) -> Result<(), Problem> {
        snapshot.require(&format!("{folder}{CONFIG}"))?;
        if snapshot.probe(&format!("{folder}{ADAPTER_CONFIG}"))? == Presence::Present {
            return Err(Problem::Adapter);
        }
        let kind = (self.importer.check)(&snapshot.path(folder), self.wanted)
            .map_err(Problem::Unsupported)?;
        Companions::fetch(snapshot, folder, &[folder])?.complete(snapshot, kind)
    }

    fn choose(&self, snapshot: &mut Snapshot) -> Result<&str, Problem> {
        let found = match self.wanted {
            Wanted::Any if self.id.file.is_none() => choose_format(snapshot)?,
            _ => first_present(snapshot, &self.files())?,
        };
        match found {
            Found::File(file) => Ok(file),
            Found::Unknown => Err(Problem::NotCached(self.files().join("` or `"))),
            Found::Nothing
                if self.id.file.is_none()
                    && snapshot.probe(ADAPTER_CONFIG)? == Presence::Present =>
            {
                Err(Problem::Adapter)
            }
            Found::Nothing => Err(self.not_found()),
        }
    }
}

enum Found<'a> {
    File(&'a str),
    Nothing,
    Unknown,
}

fn first_present<'a>(snapshot: &mut Snapshot, files: &[&'a str]) -> Result<Found<'a>, Problem> {
    let mut found = Found::Nothing;
    for file in files {
        match snapshot.probe(file)? {
            Presence::Present => return Ok(Found::File(file)),
            Presence::Unknown => found = Found::Unknown,
            Presence::Absent => {}
        }
    }
    Ok(found)
}

/// The checkpoint of a language model, since only that can generate. Otherwise the ONNX model, or
/// else the checkpoint.
fn choose_format(snapshot: &mut Snapshot) -> Result<Found<'static>, Problem> {
    let onnx = first_present(snapshot, &ONNX_FILES)?;
    let weights = first_present(snapshot, &WEIGHT_FILES)?;
    let generates = snapshot.probe(GENERATION_CONFIG)?;
    match (onnx, weights, generates) {
        (Found::File(file), Found::Unknown, Presence::Present) => {
            Err(snapshot.undecided(WEIGHTS, file))
        }
        // That is how transformers leaves an encoder: it never looks for an ONNX file.
        (Found::Unknown, Found::File(_), Presence::Unknown | Presence::Absent) => {
            Err(snapshot.undecided(ONNX_FILES[0], ""))
        }
        (_, weights @ Found::File(_), Presence::Present) => Ok(weights),
        (found @ Found::File(_), _, _) | (_, found @ Found::File(_), _) => Ok(found),
        (Found::Nothing, Found::Nothing, _) => Ok(Found::Nothing),
        _ => Ok(Found::Unknown),
    }
}

/// Fetches the files that a model names, whose locations are relative to `folder`.
fn require_parts(
    snapshot: &mut Snapshot,
    folder: &str,
    locations: impl IntoIterator<Item = String>,
) -> Result<(), Problem> {
    for location in locations {
        let file = format!("{folder}{}", location.trim_start_matches("./"));
        if !model_name::stays_inside(&file) {
            return Err(Problem::Escapes(location));
        }
        snapshot.require(&file)?;
    }
    Ok(())
}

/// The folder, which is empty or ends in a slash, and the name.
fn split_folder(file: &str) -> (&str, &str) {
    file.split_at(file.rfind('/').map_or(0, |slash| slash + 1))
}
