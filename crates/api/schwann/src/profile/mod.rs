//! Where the time of runs goes. A [`Profiler`](crate::Profiler) records each step of each run; a
//! [`Report`] sums the record up against the machine's roofline, and prints or saves it.
//!
//! ```
//! use schwann::profile::Report;
//!
//! # std::env::set_current_dir("../../..").unwrap();
//! let model = schwann::compile("examples/digits/model.onnx", &schwann::Options::new())?;
//! let inputs = model.sample_inputs()?;
//! let profiler = schwann::Profiler::start();
//! model.run(inputs.iter().map(|(name, tensor)| (name, tensor)))?;
//! let report = Report::new(profiler.stop());
//! println!("{report}");
//! # Ok::<(), schwann::Error>(())
//! ```
#![forbid(unsafe_code)]

mod csv;
mod html;
mod matmul;
pub(crate) mod recorder;
mod report;
mod tensorboard;
mod text;
mod trace;

use std::io::{self, Write};
use std::path::{Path, PathBuf};

pub use matmul::matmul_model;
pub use report::{Cost, KernelSummary, Report, Section, StepSummary};

use crate::Error;
use crate::error::Cause;

/// What [`Report::save`] can write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ReportFormat {
    /// A web page that needs no other file.
    Html,
    /// What each thread did, in Chrome's trace format, which Perfetto opens.
    Trace,
    /// The steps as a table.
    Csv,
    /// A folder for TensorBoard.
    TensorBoard,
}

impl ReportFormat {
    /// The format that `path` asks for: `.html`, `.json`, `.csv`, or a folder.
    pub fn from_path(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        let is_folder = path.is_dir() || path.to_string_lossy().ends_with('/');
        let Some(extension) = path.extension().filter(|_| !is_folder) else {
            return Ok(Self::TensorBoard);
        };
        match &*extension.to_string_lossy().to_lowercase() {
            "html" | "htm" => Ok(Self::Html),
            "json" => Ok(Self::Trace),
            "csv" => Ok(Self::Csv),
            _ => Err(Cause::UnknownReportFormat(path.into()).into()),
        }
    }
}

impl Report {
    /// Writes the report to `path`. An existing file is replaced atomically, and a folder for
    /// TensorBoard gains one event file.
    pub fn save(&self, path: impl AsRef<Path>, format: ReportFormat) -> Result<(), Error> {
        let path = path.as_ref();
        self.write(path, format).map_err(|error| {
            let path = path.into();
            Cause::Write { path, error }.into()
        })
    }

    fn write(&self, path: &Path, format: ReportFormat) -> io::Result<()> {
        let mut file = PathBuf::from(path);
        let contents = match format {
            ReportFormat::Html => html::render(self).into_bytes(),
            ReportFormat::Trace => trace::render(&self.runs).into_bytes(),
            ReportFormat::Csv => csv::render(self).into_bytes(),
            ReportFormat::TensorBoard => {
                std::fs::create_dir_all(path)?;
                file.push(crate::tensorboard::file_name());
                tensorboard::render(self)
            }
        };
        schwann_os::write_atomically(&file, |file| file.write_all(&contents))
    }
}
