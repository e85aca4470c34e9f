//! Tells the arguments that are texts from those that are paths.

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::anyhow;

use super::format;
use crate::terminal;

pub enum Source {
    Text(String),
    Path(PathBuf),
    Stdin,
}

/// An argument is a path if it exists or looks like one, so that a mistyped name is an error and
/// not a text.
pub fn sources(arguments: &[OsString], reads_images: bool) -> Vec<Source> {
    let source = |argument: &OsString| match argument.to_str() {
        Some("-") => Source::Stdin,
        Some(text) if !reads_images && !is_path(text) => Source::Text(text.into()),
        _ => Source::Path(argument.into()),
    };
    let sources: Vec<_> = arguments.iter().map(source).collect();
    // Nothing tells a word from the name of a folder.
    let word = sources.iter().find_map(|source| match source {
        Source::Text(text) if !text.is_empty() && !text.contains(char::is_whitespace) => Some(text),
        _ => None,
    });
    if let Some(word) = word {
        terminal::note(&format!(
            "note: no file or folder is named `{word}`, so it is taken as a text (`--text` hides this note)"
        ));
    }
    sources
}

fn is_path(argument: &str) -> bool {
    let path = Path::new(argument);
    let is_one_word = !argument.contains(char::is_whitespace);
    let has_extension = argument.rsplit_once('.').is_some_and(|(_, end)| {
        end.len() <= 8
            && end.starts_with(|c: char| c.is_ascii_alphabetic())
            && end.bytes().all(|c| c.is_ascii_alphanumeric())
    });
    let starts_in_folder = argument
        .split_once('/')
        .is_some_and(|(first, _)| first.is_empty() || first == "~" || Path::new(first).is_dir());
    path.symlink_metadata().is_ok()
        || format::is_familiar(path)
        || starts_in_folder
        || is_one_word && (has_extension || argument.contains(['/', '\\']))
}

pub(super) fn cannot_open(error: io::Error, reads_images: bool) -> anyhow::Error {
    match error.kind() {
        ErrorKind::NotFound | ErrorKind::NotADirectory | ErrorKind::InvalidFilename => {
            let remedy = if reads_images {
                "this model reads images"
            } else {
                "if it is a text, give `--text`"
            };
            anyhow!("there is no such file or folder; {remedy}")
        }
        _ => anyhow!("cannot open it: {error}"),
    }
}
