//! `schwann compile`.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;
use std::{fs, thread};

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;
use schwann::analyze::ModelFormat;
use schwann::cache::Cache;
use schwann::hub::{Purpose, Resolved};
use schwann::{OptionSpec, Options};

use crate::arguments::{CompilingArguments, MODEL_HELP, protect_model};
use crate::flags::{Flags, Selection};
use crate::reading::{PreparationArguments, ReadingArguments};
use crate::running::parse_count;
use crate::{UsageError, table, terminal};

/// Each job holds its model's weights in memory, and has threads of its own.
const MAX_DEFAULT_JOBS: usize = 4;

const EXAMPLES: &str = "\
Examples:
  schwann compile model.onnx
  schwann compile model.onnx -o server.schwann --target avx512 --dim batch=1..64
  schwann compile model.onnx --auto-cast matmult --samples samples/ --max-error 0.01
  schwann compile intfloat/e5-small-v2 --prefix 'query: ' --auto-cast matmult --samples queries.txt
  schwann compile Xenova/all-MiniLM-L6-v2
  schwann compile models/*.onnx --cache-only --jobs 8";

struct Target;

impl Selection for Target {
    fn includes(spec: &OptionSpec) -> bool {
        spec.name == "target"
    }
}

#[derive(Args)]
#[command(after_help = EXAMPLES, mut_group("ReadingArguments", |group| group.requires("samples")))]
pub struct Compile {
    #[arg(required = true, value_name = "MODEL", help = MODEL_HELP)]
    models: Vec<PathBuf>,
    /// The artifact to write, or the folder for several [default: the model's name with .schwann,
    /// in the current folder]
    #[arg(short, long, value_name = "OUT")]
    output: Option<PathBuf>,
    /// Only fill the compile cache, and write no artifact
    #[arg(long, conflicts_with_all = ["output", "no_cache", "operators", "target"])]
    cache_only: bool,
    /// The most models to compile at once [default: the cores, up to 4]
    #[arg(short, long, value_name = "N", value_parser = parse_count)]
    jobs: Option<NonZeroUsize>,
    #[command(flatten)]
    target: Flags<Target>,
    #[command(flatten)]
    compiling: CompilingArguments,
    #[command(flatten)]
    preparation: PreparationArguments,
    #[command(flatten)]
    reading: ReadingArguments,
    /// Pair each text of the samples with this, as a reranker needs
    #[arg(
        long,
        value_name = "TEXT",
        requires = "samples",
        allow_hyphen_values = true
    )]
    query: Option<String>,
}

impl Compile {
    pub fn execute(&self) -> Result<Vec<String>> {
        let options = self
            .compiling
            .options(&self.reading.options(), self.query.as_deref())?;
        let options = self.target.add_to(self.preparation.add_to(options)?)?;
        self.make_output_folder()?;
        if let [model] = &self.models[..] {
            let source = schwann::hub::resolve(model, Purpose::Inference)?;
            let output = match &self.output {
                Some(file) if !file.is_dir() => file.clone(),
                _ => self.artifact_path(&source),
            };
            self.compile(model, &source, &output, &options)?;
            return Ok(Vec::new());
        }
        let failures = self.compile_all(&options)?;
        ensure!(
            failures == 0,
            "{failures} of {} models could not be compiled",
            self.models.len()
        );
        Ok(Vec::new())
    }

    /// Makes the folder of `-o`, unless that names a single artifact.
    fn make_output_folder(&self) -> Result<()> {
        let Some(path) = &self.output else {
            return Ok(());
        };
        let names_folder = path.is_dir() || path.as_os_str().as_encoded_bytes().ends_with(b"/");
        if self.models.len() == 1 && !names_folder {
            return Ok(());
        }
        ensure!(
            path.extension() != Some("schwann".as_ref()),
            UsageError("several models need a folder for `-o`".into())
        );
        fs::create_dir_all(path)
            .with_context(|| format!("cannot make the folder `{}`", path.display()))
    }

    /// Compiles the models side by side. It reports each failure, and gives their number.
    fn compile_all(&self, options: &Options) -> Result<usize> {
        let sources: Vec<_> = self
            .models
            .iter()
            .map(|model| schwann::hub::resolve(model, Purpose::Inference))
            .collect();
        if !self.cache_only {
            self.check_distinct_outputs(sources.iter().flatten())?;
        }
        let next = AtomicUsize::new(0);
        let failures = AtomicUsize::new(0);
        let work = || {
            loop {
                let index = next.fetch_add(1, Relaxed);
                let Some(model) = self.models.get(index) else {
                    break;
                };
                let outcome = match &sources[index] {
                    Ok(source) => self.compile(model, source, &self.artifact_path(source), options),
                    Err(error) => Err(anyhow!("{error}")),
                };
                if let Err(error) = outcome {
                    crate::report(&error.context(model.display().to_string()));
                    failures.fetch_add(1, Relaxed);
                }
            }
        };
        thread::scope(|scope| {
            for _ in 1..self.job_count().min(self.models.len()) {
                // If the system refuses a thread, the others do its share.
                _ = thread::Builder::new().spawn_scoped(scope, work);
            }
            work();
        });
        Ok(failures.into_inner())
    }

    fn job_count(&self) -> usize {
        match self.jobs {
            Some(jobs) => jobs.get(),
            None => thread::available_parallelism()
                .map_or(1, usize::from)
                .min(MAX_DEFAULT_JOBS),
        }
    }

    fn check_distinct_outputs<'a>(
        &self,
        sources: impl Iterator<Item = &'a Resolved>,
    ) -> Result<()> {
        let mut outputs = Vec::new();
        for source in sources {
            let output = self.artifact_path(source);
            ensure!(
                !outputs.contains(&output),
                UsageError(format!(
                    "two models would be written to `{}`; compile them one at a time with `-o`, \
                     or give `--cache-only`",
                    output.display()
                ))
            );
            outputs.push(output);
        }
        Ok(())
    }

    /// Where the artifact of `source` goes, in the folder of `-o` or else the current one.
    fn artifact_path(&self, source: &Resolved) -> PathBuf {
        self.output
            .clone()
            .unwrap_or_default()
            .join(source.stem.with_added_extension("schwann"))
    }

    fn compile(
        &self,
        name: &Path,
        source: &Resolved,
        output: &Path,
        options: &Options,
    ) -> Result<()> {
        // An artifact loses nothing by being compiled onto itself.
        if !self.cache_only && ModelFormat::of(output) != ModelFormat::Artifact {
            protect_model(&source.path, output)?;
        }
        let start = Instant::now();
        let model = schwann::compile(&source.path, options)?;
        let mut lines = self.compiling.remarks_on(&model);
        let done = if self.cache_only {
            let entry = model.describe().cache.context(
                "the model was not cached: it is an artifact, or the cache is off or has failed",
            )?;
            Cache::from_environment()?.share(&entry)?;
            let verb = if entry.hit { "The cache has" } else { "Cached" };
            format!("{verb} {}", name.display())
        } else {
            model.save(output)?;
            let size = table::bytes(output.metadata()?.len());
            format!("Wrote {} ({size})", output.display())
        };
        lines.push(format!(
            "{done} in {}",
            table::time(start.elapsed().as_secs_f64())
        ));
        terminal::notes(&lines);
        Ok(())
    }
}
