//! From recorded runs to a [`Report`], and from that to the files that other tools open.
#![forbid(unsafe_code)]

pub mod csv;
pub mod events;
mod page;
mod report;
mod roof;
mod tensorboard;
mod trace;

use std::io::{self, Write};
use std::path::Path;

pub use report::{Cost, Report, Section};
pub use roof::Roof;
use schwann_os::write_atomically;

/// What [`Report::save`] can write.
#[derive(Clone, Copy)]
pub enum Form {
    /// A page that needs no other file.
    Page,
    /// What each thread did, for Perfetto.
    Trace,
    /// The steps as a table.
    Csv,
    /// A folder for TensorBoard.
    TensorBoard,
}

impl Form {
    /// The one that `path` asks for, or what is wrong with it.
    pub fn of(path: &Path) -> Result<Self, &'static str> {
        match path
            .extension()
            .map(|extension| extension.to_string_lossy().to_lowercase())
            .as_deref()
        {
            _ if path.is_dir() || path.to_string_lossy().ends_with('/') => Ok(Self::TensorBoard),
            None => Ok(Self::TensorBoard),
            Some("html" | "htm") => Ok(Self::Page),
            Some("json") => Ok(Self::Trace),
            Some("csv") => Ok(Self::Csv),
            Some(_) => Err("give a .html, .json or .csv file, or a folder for TensorBoard"),
        }
    }
}

impl Report {
    /// Writes one file, in one step.
    pub fn save(&self, path: &Path, form: Form) -> io::Result<()> {
        let (path, contents) = match form {
            Form::Page => (path.into(), page::of(self).into_bytes()),
            Form::Trace => (path.into(), trace::of(&self.runs).into_bytes()),
            Form::Csv => (path.into(), csv::of(self).into_bytes()),
            Form::TensorBoard => {
                std::fs::create_dir_all(path)?;
                (path.join(events::file_name()), tensorboard::of(self))
            }
        };
        write_atomically(&path, |file| file.write_all(&contents))
    }
}
