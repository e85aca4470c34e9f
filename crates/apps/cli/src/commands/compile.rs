//! `schwann compile`.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;
use std::{fs, thread};

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;
use schwann::hub::{Purpose, Resolved};
use schwann::{OptionSpec, Options};
use schwann_artifact::cache::{Cache, Key};

use crate::arguments::{CompilingArguments, MODEL_HELP, protect_model};
use crate::flags::{Flags, Selection};
use crate::reading::{PreparationArguments, ReadingArguments};
use crate::running::parse_count;
use crate::{UsageError, table, terminal};

/// Each holds its weights in memory, and has threads of its own.
const MAX_USUAL_JOBS: usize = 4;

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
        let names_folder =
            |path: &&PathBuf| path.is_dir() || path.as_os_str().as_encoded_bytes().ends_with(b"/");
        if let Some(folder) = self
            .output
            .as_ref()
            .filter(|path| self.models.len() > 1 || names_folder(path))
        {
            let is_artifact = folder
                .extension()
                .is_some_and(|extension| extension == "schwann");
            ensure!(
                !is_artifact,
                UsageError("several models need a folder for `-o`".into())
            );
            fs::create_dir_all(folder)
                .with_context(|| format!("cannot make the folder `{}`", folder.display()))?;
        }
        if let [model] = &self.models[..] {
            let source = schwann::hub::resolve(model, Purpose::Inference)?;
            let output = self
                .output
                .clone()
                .filter(|path| !path.is_dir())
                .unwrap_or_else(|| self.artifact_of(&source));
            return self
                .compile(model, &source, &output, &options)
                .map(|()| Vec::new());
        }
        let failures = self.compile_all(&options)?;
        ensure!(
            failures == 0,
            "{failures} of {} models could not be compiled",
            self.models.len()
        );
        Ok(Vec::new())
    }

    /// Gives the number that failed, each of which has been reported.
    fn compile_all(&self, options: &Options) -> Result<usize> {
        let sources: Vec<Result<Resolved>> = self
            .models
            .iter()
            .map(|model| Ok(schwann::hub::resolve(model, Purpose::Inference)?))
            .collect();
        let outputs: Vec<PathBuf> = sources
            .iter()
            .flatten()
            .map(|source| self.artifact_of(source))
            .collect();
        for (place, output) in outputs.iter().enumerate().filter(|_| !self.cache_only) {
            let remedy = "compile them one at a time with `-o`, or give `--cache-only`";
            let clash = UsageError(format!(
                "two models would be written to `{}`; {remedy}",
                output.display()
            ));
            ensure!(!outputs[..place].contains(output), clash);
        }

        let fails = |(model, source): &(&PathBuf, Result<Resolved>)| {
            let source = source.as_ref().map_err(|error| anyhow!("{error:#}"));
            let outcome = source
                .and_then(|source| self.compile(model, source, &self.artifact_of(source), options));
            outcome
                .map_err(|error| crate::report(&error.context(model.display().to_string())))
                .is_err()
        };
        let usual = || {
            thread::available_parallelism()
                .map_or(1, usize::from)
                .min(MAX_USUAL_JOBS)
        };
        let all: Vec<_> = self.models.iter().zip(sources).collect();
        let next = AtomicUsize::new(0);
        let failed = AtomicUsize::new(0);
        thread::scope(|scope| {
            for _ in 0..self.jobs.map_or_else(usual, usize::from).min(all.len()) {
                scope.spawn(|| {
                    while let Some(job) = all.get(next.fetch_add(1, Relaxed)) {
                        failed.fetch_add(usize::from(fails(job)), Relaxed);
                    }
                });
            }
        });
        Ok(failed.into_inner())
    }

    fn artifact_of(&self, source: &Resolved) -> PathBuf {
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
        if !self.cache_only && !schwann_artifact::is_artifact(output) {
            protect_model(&source.path, output)?;
        }
        let start = Instant::now();
        let model = schwann::compile(&source.path, options)?;
        let mut lines = self.compiling.remarks_on(&model);
        let done = match model.describe().cache {
            _ if !self.cache_only => {
                model.save(output)?;
                format!(
                    "Wrote {} ({})",
                    output.display(),
                    table::bytes(output.metadata()?.len())
                )
            }
            Some(entry) => {
                share(&entry.key)?;
                format!(
                    "{} {}",
                    if entry.hit { "The cache has" } else { "Cached" },
                    name.display()
                )
            }
            None => anyhow::bail!(
                "the model was not cached: it is an artifact, or the cache is off or has failed"
            ),
        };
        lines.push(format!(
            "{done} in {}",
            table::time(start.elapsed().as_secs_f64())
        ));
        terminal::notes(&lines);
        Ok(())
    }
}

/// Makes sure that any bucket has the entry too. A hit on this machine never waits for the network
/// to tell.
fn share(key: &str) -> Result<()> {
    let Cache { folder, bucket } = Cache::from_environment()?;
    let key = Key::from_hex(key)?;
    let Some(bucket) = bucket else { return Ok(()) };
    let failed = || format!("cannot use the cache at {}", bucket.url);
    if !bucket.has(key).with_context(failed)? {
        let file = folder
            .find(key)
            .context("it has been evicted already; raise SCHWANN_CACHE_SIZE")?;
        bucket.upload(key, &file).with_context(failed)?;
    }
    Ok(())
}
