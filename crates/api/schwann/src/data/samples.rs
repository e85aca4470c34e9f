//! Reads the arrays, images or texts that a model's error is measured on.

use std::convert::Infallible;
use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, BufReader};
use std::path::{Path, PathBuf};

use schwann_data::documents;

use super::{DataError, DocumentReader, ReadOptions, Source, read_npz};
use crate::{Error, Input, Samples};

/// Texts are held in memory, and each sample is run many times.
const MAX_TEXTS: usize = 1000;

impl Samples {
    /// The samples in a file, or in a folder: its `.npz` files, or else its images, or else its
    /// first 1000 texts.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        Self::open_with(path, DocumentReader::texts(ReadOptions::default()))
    }

    /// As [`Samples::open`], with `reader` for the texts. If it has any [`ReadOptions`] set, only
    /// texts are looked for.
    pub fn open_with(path: impl AsRef<Path>, reader: DocumentReader) -> Result<Self, Error> {
        let path = path.as_ref();
        let files = list(path).map_err(|error| DataError::ListSamples {
            path: path.into(),
            error,
        })?;
        if reader.inner.options != ReadOptions::default() {
            return texts(path, reader);
        }
        let (archives, mut images): (Vec<_>, Vec<_>) =
            files.into_iter().partition(|file| is_npz(file));
        if !archives.is_empty() {
            return Ok(Self::new(archives.len(), move |index| {
                let path = &archives[index];
                let file = File::open(path).map_err(|error| cannot_read(path, error))?;
                read_npz(BufReader::new(file)).map_err(|error| cannot_read(path, error))
            }));
        }
        images.retain(|file| documents::is_image(file));
        if !images.is_empty() {
            return Ok(Self::of_inputs(images.len(), move |index| {
                let path = &images[index];
                fs::read(path)
                    .map(Input::image)
                    .map_err(|error| cannot_read(path, error))
            }));
        }
        texts(path, reader)
    }
}

fn list(path: &Path) -> io::Result<Vec<PathBuf>> {
    if path.metadata()?.is_dir() {
        Ok(documents::files(path).collect::<Result<_, _>>()?)
    } else {
        Ok(vec![path.into()])
    }
}

fn is_npz(file: &Path) -> bool {
    file.extension()
        .is_some_and(|extension| extension.eq_ignore_ascii_case("npz"))
}

fn cannot_read(file: &Path, error: impl Display) -> String {
    format!("cannot read `{}`: {error}", file.display())
}

fn texts(path: &Path, reader: DocumentReader) -> Result<Samples, Error> {
    let note = reader.inner.on_note.clone();
    let mut inputs = Vec::new();
    let mut problems = Vec::new();
    for document in reader.read(vec![Source::Path(path.into())]) {
        if inputs.len() + problems.len() == MAX_TEXTS {
            note(&format!(
                "the samples are the first {MAX_TEXTS} texts of `{}`",
                path.display()
            ));
            break;
        }
        match document.input {
            Ok(input) => inputs.push(input),
            Err(error) => problems.push(format!("{}: {error}", document.origin)),
        }
    }
    if inputs.is_empty() {
        let reason = problems.first().map_or("it is empty", String::as_str);
        return Err(DataError::NoSamples {
            path: path.into(),
            reason: reason.into(),
        }
        .into());
    }
    for problem in &problems {
        note(&format!("not among the samples: {problem}"));
    }
    Ok(Samples::of_inputs(inputs.len(), move |index| {
        Ok::<_, Infallible>(inputs[index].clone())
    }))
}
