//! Where documents are read from, and how a command-line argument names that.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use super::format;

/// Where documents are read from.
#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    /// One text, given directly.
    Text(String),
    /// A file, or a folder with all that is below it.
    Path(PathBuf),
    /// Standard input.
    Stdin,
}

impl Source {
    /// What a command-line argument stands for. `-` is standard input. It is a path if it exists or
    /// looks like one, so that a mistyped name is an error and not a text.
    pub fn guess(argument: &OsStr) -> Self {
        match argument.to_str() {
            Some("-") => Self::Stdin,
            Some(text) if !is_path(text) => Self::Text(text.into()),
            _ => Self::Path(argument.into()),
        }
    }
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
