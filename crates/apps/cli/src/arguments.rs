//! The arguments that name a model and say how to compile it, which every command that runs one
//! takes.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::Args;
use schwann::data::{DocumentReader, ReadOptions};
use schwann::distributed::{self, Job};
use schwann::hub::{Purpose, Resolved};
use schwann::{Model, OptionGroup, OptionSpec, OptionValue, Options, Samples};

use crate::flags::{Flags, Selection};
use crate::reading::with_notes;
use crate::running::RunningArguments;
use crate::{UsageError, precision, table, terminal};

pub const MODEL_HELP: &str = "An ONNX, StableHLO or GGUF file, a checkpoint folder, a .schwann \
                              artifact, or a Hugging Face id: `org/name[@revision][:path/in/repo]`";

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
#[command(mut_arg("max_error", |budget| budget.requires("samples")))]
pub struct CompilingArguments {
    #[command(flatten)]
    compilation: Flags<Compilation>,
    #[command(flatten)]
    loading: Flags<Loading>,
    #[command(flatten)]
    precision: Flags<Precision>,
}

/// `--target` is left to `schwann compile`, the only command that saves an artifact for others.
struct Compilation;

impl Selection for Compilation {
    fn includes(spec: &OptionSpec) -> bool {
        spec.group == OptionGroup::Compilation && spec.name != "target"
    }
}

/// The options that both compiling a model and loading its artifact need.
struct Loading;

impl Selection for Loading {
    fn includes(spec: &OptionSpec) -> bool {
        spec.group == OptionGroup::Operators || spec.name == "threads"
    }
}

struct Precision;

impl Selection for Precision {
    const HEADING: Option<&str> = Some("Precision");

    fn includes(spec: &OptionSpec) -> bool {
        spec.group == OptionGroup::Precision
    }
}

impl ModelArguments {
    pub fn options(&self) -> Result<Options> {
        self.options_among(0, 1)
    }

    /// The options of the model at `index`, of the `count` that the command opens.
    pub fn options_among(&self, index: usize, count: usize) -> Result<Options> {
        let options = self.compiling.options(&ReadOptions::default(), None)?;
        self.running.add_to(options, index, count)
    }

    /// The options, where texts among the samples are read with `reading` and paired with `query`.
    pub fn options_with(&self, reading: &ReadOptions, query: Option<&str>) -> Result<Options> {
        let options = self.compiling.options(reading, query)?;
        self.running.add_to(options, 0, 1)
    }

    /// The options for loading an artifact that was compiled with [`Self::options`].
    pub fn loading(&self) -> Result<Options> {
        let options = self.compiling.loading.add_to(Options::new())?;
        self.running.add_to(options, 0, 1)
    }

    /// The MPI job of this process, if it shares the model with the job's other processes.
    pub fn job(&self) -> Result<Option<Job>> {
        Ok(if self.running.has_ranks() {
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
        let model = schwann::compile(&self.model, &self.options()?)?;
        self.remark_on(&model);
        Ok(model)
    }

    pub fn remark_on(&self, model: &Model) {
        terminal::notes(&self.compiling.remarks_on(model));
    }
}

impl CompilingArguments {
    /// The options, where texts among the samples are read with `reading` and paired with `query`.
    pub fn options(&self, reading: &ReadOptions, query: Option<&str>) -> Result<Options> {
        self.check_dims()?;
        let mut options = self.loading.add_to(Options::new())?;
        options = self.compilation.add_to(options)?;
        for (spec, value) in self.precision.given() {
            options = match (spec.name, value) {
                ("samples", OptionValue::Path(path)) => {
                    options.samples(open_samples(path, reading, query)?)
                }
                _ => options.set(spec.name, value.clone())?,
            };
        }
        Ok(options)
    }

    fn check_dims(&self) -> Result<()> {
        let mut axes = Vec::new();
        for value in self.compilation.values("dim") {
            if let OptionValue::Dim(name, _) = value {
                ensure!(
                    !axes.contains(&name),
                    UsageError(format!("`--dim` limits `{name}` twice"))
                );
                axes.push(name);
            }
        }
        Ok(())
    }

    /// What was measured on samples, and what else a user should know of the model's precision.
    pub fn remarks_on(&self, model: &Model) -> Vec<String> {
        let precision = model.describe().precision;
        let mut lines = Vec::new();
        if self.precision.has("samples") {
            lines = table::fields(precision::fields(&precision));
        }
        lines.extend(precision.notes.iter().map(|note| format!("note: {note}")));
        lines
    }
}

fn open_samples(path: &Path, reading: &ReadOptions, query: Option<&str>) -> Result<Samples> {
    let mut reader = with_notes(DocumentReader::texts(reading.clone()));
    if let Some(query) = query {
        reader = reader.query(query);
    }
    Ok(Samples::open_with(path, reader)?)
}

/// Fails if writing `output` would destroy the file `model`, its external data, or a file of a
/// checkpoint.
pub fn protect_model(model: &Path, output: &Path) -> Result<()> {
    let Ok(existing) = fs::canonicalize(output) else {
        return Ok(());
    };
    let mut files = schwann::analyze::external_data_files(model);
    files.push(model.into());
    if let Ok(entries) = fs::read_dir(model) {
        files.extend(entries.flatten().map(|entry| entry.path()));
    }
    let is_spared = files
        .iter()
        .all(|file| fs::canonicalize(file).ok().as_ref() != Some(&existing));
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
