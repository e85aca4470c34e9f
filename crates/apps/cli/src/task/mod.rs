//! What `embed`, `classify` and `rerank` share: their arguments, and the way from documents to
//! written answers.

mod array;
mod output;
mod pipeline;

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use clap::Args;
use schwann::data::{DocumentReader, Origin, Source};
use schwann::{Input, Model};
use serde::Serialize;

use crate::arguments::{ModelArguments, protect_inputs, protect_model};

use crate::reading::{PreparationArguments, ReadingArguments, with_notes};
use crate::{Told, UsageError, table, terminal};
use output::Output;
pub use output::replace;
use pipeline::{Pipeline, Preparation};

#[derive(Args)]
pub struct TaskArguments {
    #[command(flatten)]
    model: ModelArguments,
    /// Texts, files or folders; `-` or none reads standard input
    #[arg(value_name = "INPUT", help_heading = None)]
    inputs: Vec<OsString>,
    /// Take each INPUT as a text, even if it looks like a path
    #[arg(long, requires = "inputs", help_heading = "Reading")]
    text: bool,
    #[command(flatten)]
    reading: ReadingArguments,
    #[command(flatten)]
    preparation: PreparationArguments,
    /// Fail on a text that is over the length limit, rather than cut it
    #[arg(long, help_heading = "Text")]
    no_truncate: bool,
    /// Print JSON Lines
    #[arg(long, conflicts_with = "output", help_heading = "Output")]
    json: bool,
    /// Write a .jsonl or a .npy file instead of printing
    #[arg(short, long, value_name = "OUT", help_heading = "Output")]
    output: Option<PathBuf>,
}

/// One document on its way: first with the model's input, then with its answer.
pub struct Entry<T> {
    origin: Origin,
    /// As much of it as the output shows.
    text: Option<String>,
    blanks_before: u64,
    /// Whether the model reads only the start of its text.
    is_truncated: bool,
    pub outcome: Result<T>,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Answer {
    Embedding(Vec<f32>),
    Labels(Vec<Label>),
    Score(f32),
}

#[derive(Serialize)]
pub struct Label {
    pub label: String,
    pub score: f32,
}

/// Entries in groups that were ready at the same time. An error ends the command.
pub type Batches<'a> = Box<dyn Iterator<Item = Result<Vec<Entry<Answer>>>> + 'a>;

/// What sets one command apart.
pub trait Job {
    /// What each document is paired with.
    fn query(&self) -> Option<&str> {
        None
    }

    fn answer(&self, model: &Model, inputs: Vec<Input>) -> Result<Vec<Answer>, schwann::Error>;

    /// Puts the answers in the order in which they are written.
    fn arrange<'a>(&self, batches: Batches<'a>) -> Batches<'a> {
        batches
    }
}

impl TaskArguments {
    pub fn writes_array(&self) -> bool {
        matches!(
            Output::new(self.output.as_deref(), self.json),
            Ok(Output::Array(_))
        )
    }

    pub fn execute(&self, job: &impl Job) -> Result<Vec<String>> {
        let output = Output::new(self.output.as_deref(), self.json)?;
        let outputs = output.files();
        outputs
            .iter()
            .try_for_each(|output| protect_inputs(&self.inputs, output))?;
        let reading = self.reading.options();
        let options = self
            .preparation
            .add_to(self.model.options_with(&reading, job.query())?)?;
        let path = self.model.locate()?.path;
        outputs
            .iter()
            .try_for_each(|output| protect_model(&path, output))?;
        let model = Arc::new(schwann::compile(path, &options)?);
        self.model.remark_on(&model);
        // With no inputs it costs nothing, and fails if the model is made for another task.
        job.answer(&model, Vec::new())?;

        let reads_images = model.reads_images();
        ensure!(
            !(reads_images && self.no_truncate),
            UsageError("this model reads images, which have no length limit".into())
        );
        let sources = self.sources(reads_images)?;
        let is_typed = sources.iter().any(|source| matches!(source, Source::Stdin))
            && io::stdin().is_terminal();
        if is_typed {
            ensure!(
                !reads_images,
                UsageError("this model reads images; name their files or folders".into())
            );
            terminal::note("Reading one text from each line; Ctrl-D ends the input.");
        }
        let progress = terminal::Progress::new();
        let mut reader = if reads_images {
            DocumentReader::images()
        } else {
            DocumentReader::texts(reading)
        };
        if let Some(query) = job.query() {
            reader = reader.query(query);
        }
        let meter = progress.meter();
        let reader = with_notes(reader)
            .exclude(outputs)
            .on_progress(move |bytes| meter.inc(bytes));
        if !is_typed {
            progress.show(|| reader.total_bytes(&sources));
        }
        let preparation = Preparation {
            truncates: !self.no_truncate,
            keeps_whole_text: matches!(output, Output::Json | Output::JsonFile(_)),
        };
        let pipeline = Pipeline::start(&model, reader, sources, &preparation);

        let mut total = 0;
        let mut failed = 0;
        let mut truncated = 0;
        let batches = pipeline.map(|batch| {
            let batch = pipeline::answer(batch, |inputs| job.answer(&model, inputs))?;
            for entry in &batch {
                if let Err(error) = &entry.outcome {
                    terminal::note(&format!("error: {}: {error:#}", entry.origin));
                    failed += 1;
                }
            }
            total += batch.len();
            truncated += batch.iter().filter(|entry| entry.is_truncated).count();
            progress.describe(table::count(total, "input"));
            Ok(batch)
        });
        output.write(job.arrange(Box::new(batches)))?;
        if truncated > 0 {
            terminal::note(&format!(
                "warning: truncated {truncated} of {} to the length limit; `--no-truncate` makes that an error",
                table::count(total, "input")
            ));
        }
        match (failed, &self.output) {
            (0, _) => Ok(Vec::new()),
            (_, Some(path)) if failed == total => {
                bail!(
                    "no input has an answer, so `{}` was not written",
                    path.display()
                )
            }
            _ if total == 1 => bail!(Told),
            _ => bail!("{failed} of {total} inputs failed"),
        }
    }

    fn sources(&self, reads_images: bool) -> Result<Vec<Source>> {
        if self.inputs.is_empty() {
            return Ok(vec![Source::Stdin]);
        }
        if !self.text {
            return Ok(guess_sources(&self.inputs, reads_images));
        }
        ensure!(
            !reads_images,
            UsageError("this model reads images, and not `--text`".into())
        );
        let text = |input: &OsString| match input.to_str() {
            Some(text) => Ok(Source::Text(text.into())),
            None => bail!(UsageError(format!("`{}` is not UTF-8", input.display()))),
        };
        self.inputs.iter().map(text).collect()
    }
}

/// Tells the arguments that are texts from those that are paths.
fn guess_sources(arguments: &[OsString], reads_images: bool) -> Vec<Source> {
    let guess = |argument: &OsString| match Source::guess(argument) {
        Source::Text(text) if reads_images => Source::Path(text.into()),
        source => source,
    };
    let sources: Vec<_> = arguments.iter().map(guess).collect();
    // Nothing tells a word from the mistyped name of a folder.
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
