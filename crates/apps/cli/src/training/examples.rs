//! From the arguments that name the data to the examples of a run.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::Args;
use schwann_architectures::training::{Subject, TrainableModel};
use schwann_data::documents::{DocumentReader, ReadOptions};
use schwann_runtime::ExecutionContext;
use schwann_train::finetune::{Classes, Examples, Folder, Reader};
use serde::Serialize;

use super::data::{self, DataSet, Items};
use super::splits::Split;

use crate::reading::ReadingArguments;
use crate::running::parse_count;
use crate::table::{self, Align};
use crate::{UsageError, terminal};

const USUAL_SHARE: f64 = 0.1;

#[derive(Args)]
#[command(next_help_heading = "Data")]
pub struct DataArguments {
    /// What to measure the model on after each epoch: a share of the data, or a path like `--data`
    /// [default: its `val` split, or 0.1]
    #[arg(long, value_name = "SHARE|PATH")]
    validation: Option<PathBuf>,
    /// The column or JSON field that holds the label [default: label]
    #[arg(long, value_name = "NAME")]
    label_column: Option<String>,
    /// Take a label such as NA or None as a class, and not as a missing value
    #[arg(long, value_name = "LABEL", allow_hyphen_values = true)]
    keep_label: Vec<String>,
    /// The tokens that a text is cut to [default: the model's limit], or in an example of a
    /// language model [default: 256]
    #[arg(long, value_name = "TOKENS", value_parser = parse_count)]
    max_length: Option<NonZeroUsize>,
    /// Take a text that is over a classifier's length limit as a bad row, rather than cut it
    #[arg(long)]
    no_truncate: bool,
    /// The model whose tokenizer or image preprocessor to use [default: the model's own]
    #[arg(long, value_name = "MODEL")]
    pub preprocessor: Option<PathBuf>,
    /// Leave out the rows and images that cannot be used, rather than stop
    #[arg(long)]
    skip_bad: bool,
    #[command(flatten)]
    reading: ReadingArguments,
}

/// All that a run learns from and is measured on.
pub struct Data {
    pub examples: Examples,
    pub held_out: Examples,
    /// Empty for a language model.
    pub classes: Vec<Class>,
    /// The origins of the texts that were cut to the length limit.
    pub truncated: Vec<String>,
}

#[derive(Serialize)]
pub struct Class {
    label: String,
    examples: usize,
    held_out: usize,
}

impl DataArguments {
    /// Reads the data at `path` for the run in `folder`. A classifier gets its classes from it.
    pub fn read(
        &self,
        path: &Path,
        trainee: &mut TrainableModel,
        folder: &Folder,
        seed: u64,
        host: &ExecutionContext,
    ) -> Result<Data> {
        let subject = trainee.subject;
        let has_first_reading = folder.has_first_reading();
        let hints = DocumentReader {
            keeps_repeated_headers: has_first_reading,
            ..self.hints(subject)?
        };
        let share = self
            .validation
            .as_ref()
            .and_then(|given| given.to_str()?.parse::<f64>().ok());
        let other_path = self.validation.as_ref().filter(|_| share.is_none());
        ensure!(
            share.is_none_or(|share| (0.0..1.0).contains(&share))
                && other_path.is_none_or(|path| path.exists()),
            UsageError(
                "`--validation` must be a file, a folder, or a share from 0 up to 1, such as 0.1"
                    .into()
            )
        );

        let has_splits = !has_first_reading;
        if has_first_reading {
            trainee.ignore_tokenizer_settings();
        }
        let set = DataSet::open(path, subject, &hints, has_splits)?;
        let other_set = other_path
            .map(|path| DataSet::open(path, subject, &hints, has_splits))
            .transpose()?;
        let validation_set = if self.validation.is_some() {
            set.remark(Split::Validation, "not training on the validation split");
            other_set.as_ref()
        } else {
            set.remark(Split::Validation, "measuring on the validation split");
            set.has(Split::Validation).then_some(&set)
        };
        set.remark(Split::Test, "leaving out the test split");
        set.remark(Split::Other, "leaving out what is in no split");

        let Items {
            items,
            mut problems,
        } = set.training()?;
        let mut names = Vec::new();
        if subject != Subject::Language {
            let labels = items.iter().filter_map(|item| item.label.as_deref());
            let found = Classes::names_in(labels, &self.keep_label, &trainee.labels()?)?;
            // A run that goes on keeps the classes that it began with.
            names = folder.classes().unwrap_or(found);
            if names.len() < 2 {
                let classes = Classes::new(&names);
                for item in &items {
                    if let Some(Err(problem)) =
                        item.label.as_ref().map(|label| classes.index(label))
                    {
                        problems.push(format!("{}: {problem}", item.origin));
                    }
                }
                data::report(&problems, self.skip_bad)?;
            }
            ensure!(
                names.len() >= 2,
                "a classifier needs two labels or more, and the data has {}",
                names.len()
            );
            names = trainee.classify(&names)?;
        }
        if let Some(name) = names
            .iter()
            .find(|name| name.parse::<f64>().is_ok_and(|own| own.fract().abs() > 0.0))
        {
            terminal::note(&format!(
                "warning: each label is a class, even a number like {name}"
            ));
        }

        let max_length = self.max_length.map(NonZeroUsize::get);
        let reader = Reader::new(trainee, Classes::new(&names), max_length, !self.no_truncate)?;
        let mut reading = reader.read(items, host);
        problems.append(&mut reading.problems);
        let held_out = match validation_set {
            Some(set) => {
                let Items {
                    items,
                    problems: unreadable,
                } = set.validation()?;
                let held_out = reader.read(items, host);
                problems.extend(unreadable.into_iter().chain(held_out.problems));
                reading.truncated.extend(held_out.truncated);
                held_out.examples
            }
            None => reading
                .examples
                .split_off(share.unwrap_or(USUAL_SHARE), seed),
        };
        data::report(&problems, self.skip_bad)?;

        let counts = reading
            .examples
            .count_by_class(names.len())
            .into_iter()
            .zip(held_out.count_by_class(names.len()));
        let classes = names
            .into_iter()
            .zip(counts)
            .map(|(label, (examples, held_out))| Class {
                label,
                examples,
                held_out,
            });
        Ok(Data {
            classes: classes.collect(),
            examples: reading.examples,
            held_out,
            truncated: reading.truncated,
        })
    }

    /// Also refuses the arguments that mean nothing for `subject`.
    fn hints(&self, subject: Subject) -> Result<DocumentReader> {
        let has_columns = subject == Subject::Texts;
        let is_language = subject == Subject::Language;
        ensure!(
            has_columns || self.label_column.is_none(),
            UsageError("this model takes no labels from a column".into())
        );
        ensure!(
            !is_language || self.keep_label.is_empty(),
            UsageError("this model takes no labels".into())
        );
        ensure!(
            has_columns || !self.no_truncate,
            UsageError("this model truncates nothing; leave out `--no-truncate`".into())
        );
        let reading = self.reading.options();
        ensure!(
            subject != Subject::Images || reading == ReadOptions::default(),
            UsageError("this model reads images, and no files of text".into())
        );
        let label_column = has_columns.then(|| self.label_column.clone().unwrap_or("label".into()));
        Ok(DocumentReader {
            label_column,
            trains_language: is_language,
            on_note: std::sync::Arc::new(|note| terminal::note(&format!("note: {note}"))),
            ..DocumentReader::new(reading)
        })
    }
}

impl Data {
    /// Tells the classes with their counts, and how many texts were cut.
    pub fn introduce(&self) {
        if !self.classes.is_empty() {
            let heading = ["class", "examples", "held out"].map(String::from);
            let row = |class: &Class| {
                [
                    table::excerpt(&class.label),
                    class.examples.to_string(),
                    class.held_out.to_string(),
                ]
            };
            let rows = std::iter::once(heading).chain(self.classes.iter().map(row));
            terminal::notes(&table::columns(
                [Align::Left, Align::Right, Align::Right],
                rows,
            ));
        }
        if let Some(first) = self.truncated.first() {
            terminal::note(&format!(
                "warning: truncated {} of {} to the length limit, the first at {first}; `--no-truncate` makes that an error",
                self.truncated.len(),
                table::count(self.examples.count() + self.held_out.count(), "text")
            ));
        }
    }
}
