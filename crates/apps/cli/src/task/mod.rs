//! What `embed`, `classify` and `rerank` share: their arguments, and the way from documents to
//! written answers.

mod array;
mod entry;
mod output;

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use clap::Args;
use entry::Tag;
pub use entry::{Answer, Entry, Groups};
use output::Output;
pub use output::replace;
use schwann::data::{DocumentReader, ReadOptions, Source};
use schwann::{Model, PredictionKind};

use crate::arguments::{ModelArguments, protect_inputs, protect_model};
use crate::reading::{PreparationArguments, ReadingArguments, with_notes};
use crate::{Told, UsageError, table, terminal};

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

/// What sets one of the commands apart.
pub trait TaskCommand {
    /// What the model should make of each document.
    fn kind(&self) -> PredictionKind;

    /// The query that each document is paired with.
    fn query(&self) -> Option<&str> {
        None
    }

    /// Puts the entries in the order in which they are written.
    fn arrange<'a>(&self, groups: Groups<'a>) -> Groups<'a> {
        groups
    }
}

/// How many documents there were, and what became of them.
#[derive(Default)]
struct Counts {
    total: usize,
    failed: usize,
    truncated: usize,
}

impl TaskArguments {
    pub fn writes_array(&self) -> bool {
        matches!(
            Output::new(self.output.as_deref(), self.json),
            Ok(Output::Array(_))
        )
    }

    pub fn execute(&self, command: &impl TaskCommand) -> Result<Vec<String>> {
        let output = Output::new(self.output.as_deref(), self.json)?;
        let reading = self.reading.options();
        let model = self.open_model(&output.files(), &reading, command.query())?;
        let kind = command.kind();
        // With no inputs it costs nothing, and fails if the model is made for another task.
        drop(model.submit_inputs(kind, [""; 0])?);

        let reads_images = model.reads_images();
        ensure!(
            !(reads_images && self.no_truncate),
            UsageError("this model reads images, which have no length limit".into())
        );
        let sources = self.sources(reads_images)?;
        let is_typed = sources.contains(&Source::Stdin) && io::stdin().is_terminal();
        if is_typed {
            ensure!(
                !reads_images,
                UsageError("this model reads images; name their files or folders".into())
            );
            terminal::note("Reading one text from each line; Ctrl-D ends the input.");
        }
        let progress = terminal::Progress::new();
        let meter = progress.meter();
        let mut reader = if reads_images {
            DocumentReader::images()
        } else {
            DocumentReader::texts(reading)
        };
        reader = with_notes(reader)
            .exclude(output.files())
            .on_progress(move |bytes| meter.inc(bytes));
        if let Some(query) = command.query() {
            reader = reader.query(query);
        }
        if !is_typed {
            progress.show(|| reader.total_bytes(&sources));
        }

        let truncates = !self.no_truncate;
        let keeps_whole_text = matches!(output, Output::Json | Output::JsonFile(_));
        let inputs = reader.read(sources).map(move |document| {
            let tag = Tag::of(&document, keeps_whole_text);
            (tag, document.input.map(|input| input.truncate(truncates)))
        });
        let mut counts = Counts::default();
        let groups = model.predict_stream(kind, inputs)?.map(|group| {
            let mut entries = Vec::new();
            for (tag, prediction) in group? {
                let entry = Entry::new(tag, kind, prediction);
                if let Err(error) = &entry.outcome {
                    terminal::note(&format!("error: {}: {error}", entry.origin));
                    counts.failed += 1;
                }
                counts.total += 1;
                counts.truncated += usize::from(entry.is_truncated);
                entries.push(entry);
            }
            progress.describe(table::count(counts.total, "input"));
            Ok(entries)
        });
        output.write(command.arrange(Box::new(groups)))?;
        self.conclude(&counts)?;
        Ok(Vec::new())
    }

    /// Compiles the model, unless one of the `outputs` would overwrite it or an input.
    fn open_model(
        &self,
        outputs: &[PathBuf],
        reading: &ReadOptions,
        query: Option<&str>,
    ) -> Result<Model> {
        for output in outputs {
            protect_inputs(&self.inputs, output)?;
        }
        let options = self
            .preparation
            .add_to(self.model.options_with(reading, query)?)?;
        let path = self.model.locate()?.path;
        for output in outputs {
            protect_model(&path, output)?;
        }
        let model = schwann::compile(path, &options)?;
        self.model.remark_on(&model);
        Ok(model)
    }

    /// Warns of truncated inputs, and fails if any input did.
    fn conclude(&self, counts: &Counts) -> Result<()> {
        let Counts {
            total,
            failed,
            truncated,
        } = *counts;
        if truncated > 0 {
            terminal::note(&format!(
                "warning: truncated {truncated} of {} to the length limit; `--no-truncate` makes that an error",
                table::count(total, "input")
            ));
        }
        match (failed, &self.output) {
            (0, _) => Ok(()),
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
