//! The arguments that name a model and say how to compile it, which every command that runs one
//! takes.

use std::fs;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::Args;
use schwann::data::ReadOptions;
use schwann::distributed::{self, Job};
use schwann::hub::{Purpose, Resolved};
use schwann::internal::parse_dim;
use schwann::{Model, Options};

use crate::precision::{self, PrecisionArguments};
use crate::running::RunningArguments;
use crate::{UsageError, table, terminal};

pub const MODEL_HELP: &str = "An ONNX, StableHLO or GGUF file, a checkpoint folder, a .schwann artifact, or a Hugging Face id: `org/name[@revision][:path/in/repo]`";

#[derive(Args)]
pub struct ModelArguments {
    #[arg(help = MODEL_HELP)]
    pub model: PathBuf,
    #[command(flatten)]
    compiling: CompilingArguments,
    #[command(flatten)]
    running: RunningArguments,
}

#[derive(Args)]
pub struct CompilingArguments {
    /// Allow only these sizes for an input axis, such as batch=1..64 (both ends included) or
    /// sequence=128
    #[arg(long, value_name = "NAME=SIZES", value_parser = parse_dim)]
    dim: Vec<(String, RangeInclusive<usize>)>,
    /// The most threads to use [default: the cores that this process may use]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// Run the code of this library for its custom operators
    #[arg(long, value_name = "LIBRARY")]
    operators: Vec<PathBuf>,
    /// Neither look in the compile cache nor add to it
    #[arg(long)]
    no_cache: bool,
    #[command(flatten)]
    precision: PrecisionArguments,
}

impl ModelArguments {
    pub fn options(&self) -> Result<Options> {
        self.options_among(0, 1)
    }

    /// For the model at `place` among `count`.
    pub fn options_among(&self, place: usize, count: usize) -> Result<Options> {
        self.running.add_to(
            self.compiling.options(&ReadOptions::default(), None)?,
            place,
            count,
        )
    }

    /// See [`CompilingArguments::options`].
    pub fn options_with(&self, reading: &ReadOptions, query: Option<&str>) -> Result<Options> {
        self.running
            .add_to(self.compiling.options(reading, query)?, 0, 1)
    }

    /// For an artifact that was compiled with the others.
    pub fn loading(&self) -> Result<Options> {
        self.running.add_to(self.compiling.loading(), 0, 1)
    }

    /// The MPI job of this process, if it shares the model with the job's other processes.
    pub fn job(&self) -> Result<Option<Job>> {
        Ok(if self.running.tp_degree.is_some_and(|degree| degree > 1) {
            distributed::job()?
        } else {
            None
        })
    }

    /// The model's file or folder, downloaded if need be.
    pub fn locate(&self) -> Result<Resolved> {
        Ok(schwann::hub::resolve(&self.model, Purpose::Inference)?)
    }

    pub fn open(&self) -> Result<Model> {
        let options = self.options()?;
        let model = schwann::compile(self.locate()?.path, &options)?;
        self.remark_on(&model);
        Ok(model)
    }

    pub fn remark_on(&self, model: &Model) {
        terminal::notes(&self.compiling.remarks_on(model));
    }
}

impl CompilingArguments {
    fn loading(&self) -> Options {
        self.operators.iter().fold(
            self.threads
                .into_iter()
                .fold(Options::new(), Options::threads),
            Options::operator_library,
        )
    }

    /// Texts among the samples are read as `reading` say, and paired with `query`.
    pub fn options(&self, reading: &ReadOptions, query: Option<&str>) -> Result<Options> {
        let mut options = self.loading();
        for (place, (name, sizes)) in self.dim.iter().enumerate() {
            let is_new = self.dim[..place].iter().all(|(earlier, _)| earlier != name);
            ensure!(is_new, UsageError(format!("`--dim` limits `{name}` twice")));
            options = options.dim(name, sizes.clone());
        }
        self.precision
            .add_to(options.cache(!self.no_cache), reading, query)
    }

    /// What was measured on samples, and what else a user should know of the model's precision.
    pub fn remarks_on(&self, model: &Model) -> Vec<String> {
        let precision = model.describe().precision;
        let measured = if self.precision.measures() {
            table::fields(precision::fields(&precision))
        } else {
            Vec::new()
        };
        measured
            .into_iter()
            .chain(precision.notes.iter().map(|note| format!("note: {note}")))
            .collect()
    }
}

/// Fails if writing `output` would destroy the file `model`, its external data, or a file of a
/// checkpoint.
pub fn protect_model(model: &Path, output: &Path) -> Result<()> {
    let Ok(existing) = fs::canonicalize(output) else {
        return Ok(());
    };
    // An artifact has none, and compiling a damaged model says better what is wrong with it.
    let data = schwann_onnx::external_files(model).unwrap_or_default();
    let parts = fs::read_dir(model)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path());
    let mut files = data
        .iter()
        .map(|location| model.with_file_name(location))
        .chain(parts)
        .chain([model.into()]);
    let is_spared = files.all(|file| fs::canonicalize(file).ok().as_ref() != Some(&existing));
    ensure!(
        is_spared,
        UsageError(format!(
            "`{}` holds the model itself; give `-o` another file",
            output.display()
        ))
    );
    Ok(())
}

/// Fails if writing `output` would destroy one of the files among `inputs`, or what is redirected
/// to stdin.
pub fn protect_inputs(inputs: &[impl AsRef<Path>], output: &Path) -> Result<()> {
    if !output.is_file() {
        return Ok(());
    }
    let is_output =
        |input: &Path| input.is_file() && same_file::is_same_file(input, output).unwrap_or(false);
    let is_stdin = same_file::Handle::stdin().ok() == same_file::Handle::from_path(output).ok();
    let is_read = is_stdin || inputs.iter().map(AsRef::as_ref).any(is_output);
    ensure!(
        !is_read,
        UsageError(format!(
            "`{}` is also an input; give `-o` another file",
            output.display()
        ))
    );
    Ok(())
}
