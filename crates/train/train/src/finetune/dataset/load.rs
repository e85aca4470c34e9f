//! Reads a [`Dataset`], finds its classes, and encodes its examples for a model.

use schwann_architectures::training::{TrainableModel, TrainingTask};
use schwann_data::documents::{DocumentReader, ReadOptions};
use schwann_runtime::ExecutionContext;
use serde::Serialize;

use super::files::{DataFiles, RawData};
use super::splits::Split;
use super::{DataSource, Dataset, Validation};
use crate::Error;
use crate::error::ensure;
use crate::finetune::encoder::ExampleEncoder;
use crate::finetune::{Classes, Examples, RawExample, RunFolder};

const DEFAULT_VALIDATION_FRACTION: f64 = 0.1;

/// Something about the data that the user should know.
pub enum Notice<'a> {
    /// A guess or a decision, such as which split is evaluated on.
    Note(&'a str),
    /// A likely mistake.
    Warning(&'a str),
    /// Some examples cannot be used.
    BadExamples {
        /// The origin and the fault of each.
        problems: &'a [String],
        /// Whether they are left out. If not, loading fails.
        skipped: bool,
    },
}

pub(super) type Notify<'n> = &'n mut dyn FnMut(Notice);

/// The encoded examples of a run.
pub struct LoadedData {
    /// The examples to train on.
    pub training: Examples,
    /// The examples to evaluate on.
    pub held_out: Examples,
    /// The classes, in the order of the logits. A language model has none.
    pub classes: Vec<ClassCount>,
    /// The origin of each text that was truncated to the length limit.
    pub truncated: Vec<String>,
}

/// A class of a classifier, with the numbers of its examples.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct ClassCount {
    /// The name of the class.
    pub label: String,
    /// The number of its training examples.
    pub examples: usize,
    /// The number of its held-out examples.
    pub held_out: usize,
}

/// Loads `dataset` for the run in `folder`. If `model` is a classifier, it is given the classes of
/// the data. `seed` decides which examples are held out.
pub fn load(
    dataset: &Dataset,
    model: &mut TrainableModel,
    folder: &RunFolder,
    seed: u64,
    context: &ExecutionContext,
    notify: Notify,
) -> Result<LoadedData, Error> {
    let task = model.task;
    dataset.check(task)?;
    let has_v1_rules = folder.has_v1_data_rules();
    if has_v1_rules {
        model.ignore_tokenizer_settings();
    }
    let (raw, raw_held_out) = dataset.read(task, has_v1_rules, notify)?;
    let RawData {
        examples,
        mut problems,
    } = raw;

    let mut names = Vec::new();
    if task != TrainingTask::CausalLm {
        let labels = examples.iter().filter_map(|raw| raw.label.as_deref());
        let found = Classes::names_in(labels, &dataset.kept_labels, &model.labels()?)?;
        // A resumed run keeps the classes that it began with.
        names = folder.classes().unwrap_or(found);
        if names.len() < 2 {
            // Labels that were taken for missing values are the likelier cause.
            problems.extend(label_problems(&examples, &Classes::new(&names)));
            dataset.report(&problems, notify)?;
        }
        ensure!(
            names.len() >= 2,
            "a classifier needs two labels or more, and the data has {}",
            names.len()
        );
        names = model.set_labels(&names)?;
    }
    if let Some(name) = names.iter().find(|name| is_fractional(name)) {
        notify(Notice::Warning(&format!(
            "each label is a class, even a number like {name}"
        )));
    }

    let encoder = ExampleEncoder::new(
        model,
        Classes::new(&names),
        dataset.max_length,
        dataset.truncates,
    )?;
    let mut training = encoder.encode(examples, context);
    problems.append(&mut training.problems);
    let held_out = if let Some(raw) = raw_held_out {
        let encoded = encoder.encode(raw.examples, context);
        problems.extend(raw.problems);
        problems.extend(encoded.problems);
        training.truncated.extend(encoded.truncated);
        encoded.examples
    } else {
        let fraction = match dataset.validation {
            Some(Validation::Fraction(fraction)) => fraction,
            _ => DEFAULT_VALIDATION_FRACTION,
        };
        training.examples.split_off(fraction, seed)
    };
    dataset.report(&problems, notify)?;
    Ok(LoadedData {
        classes: count_classes(names, &training.examples, &held_out),
        training: training.examples,
        held_out,
        truncated: training.truncated,
    })
}

impl Dataset {
    /// Refuses settings that are out of range, or mean nothing for `task`.
    fn check(&self, task: TrainingTask) -> Result<(), Error> {
        let has_columns = task == TrainingTask::TextClassification;
        let has_bad_validation = match &self.validation {
            Some(Validation::Fraction(fraction)) => !(0.0..1.0).contains(fraction),
            Some(Validation::Path(path)) => !path.exists(),
            None => false,
        };
        let problem = if !has_columns && self.label_column.is_some() {
            "this model takes no labels from a column"
        } else if task == TrainingTask::CausalLm && !self.kept_labels.is_empty() {
            "this model takes no labels"
        } else if !has_columns && !self.truncates {
            "this model truncates nothing; leave out `--no-truncate`"
        } else if task == TrainingTask::ImageClassification
            && self.read_options != ReadOptions::default()
        {
            "this model reads images, and no files of text"
        } else if has_bad_validation {
            "`--validation` must be a file, a folder, or a share from 0 up to 1, such as 0.1"
        } else if self.max_length == Some(0) {
            "`max_length` must be at least 1"
        } else {
            return Ok(());
        };
        Err(Error::InvalidOption(problem.into()))
    }

    /// Reads the training examples, and the held-out ones if those have files of their own.
    fn read(
        &self,
        task: TrainingTask,
        has_v1_rules: bool,
        notify: Notify,
    ) -> Result<(RawData, Option<RawData>), Error> {
        let label_column = self.label_column.as_deref().unwrap_or("label");
        let reader = DocumentReader {
            label_column: (task == TrainingTask::TextClassification).then(|| label_column.into()),
            trains_language: task == TrainingTask::CausalLm,
            keeps_repeated_headers: has_v1_rules,
            ..DocumentReader::new(self.read_options.clone())
        };
        let open = |path| DataFiles::open(path, task, &reader, !has_v1_rules);
        let (training, mut held_out) = match &self.source {
            DataSource::Memory(examples) => (in_memory(examples, task)?, None),
            DataSource::Path(path) => self.read_splits(&open(path)?, notify)?,
        };
        if let Some(Validation::Path(path)) = &self.validation {
            held_out = Some(open(path)?.read_validation(notify)?);
        }
        Ok((training, held_out))
    }

    /// Reads the training split of `files`, and their validation split if that is to be used.
    fn read_splits(
        &self,
        files: &DataFiles,
        notify: Notify,
    ) -> Result<(RawData, Option<RawData>), Error> {
        let uses_split = self.validation.is_none() && files.has(Split::Validation);
        let treatment = if uses_split {
            "measuring on the validation split"
        } else {
            "not training on the validation split"
        };
        files.note(Split::Validation, treatment, notify);
        files.note(Split::Test, "leaving out the test split", notify);
        files.note(Split::Other, "leaving out what is in no split", notify);
        let training = files.read_training(notify)?;
        let held_out = if uses_split {
            Some(files.read_validation(notify)?)
        } else {
            None
        };
        Ok((training, held_out))
    }

    /// Reports any `problems`, and fails unless bad examples are skipped.
    fn report(&self, problems: &[String], notify: Notify) -> Result<(), Error> {
        if problems.is_empty() {
            return Ok(());
        }
        notify(Notice::BadExamples {
            problems,
            skipped: self.skips_bad,
        });
        let count = problems.len();
        let noun = if count == 1 { "input" } else { "inputs" };
        ensure!(
            self.skips_bad,
            "{count} {noun} cannot be used; mend the data, or give `--skip-bad`"
        );
        Ok(())
    }
}

/// The `examples` that the user has given as values. They must be of the kind that the model learns
/// from.
fn in_memory(examples: &[RawExample], task: TrainingTask) -> Result<RawData, Error> {
    let labeled = examples.iter().filter(|raw| raw.label.is_some()).count();
    match task {
        TrainingTask::ImageClassification => ensure!(
            examples.is_empty(),
            "this model learns from images, not from texts"
        ),
        TrainingTask::TextClassification => ensure!(
            labeled == examples.len(),
            "this model is a classifier; give each text a label"
        ),
        TrainingTask::CausalLm => ensure!(labeled == 0, "this model takes no labels"),
    }
    Ok(RawData {
        examples: examples.to_vec(),
        problems: Vec::new(),
    })
}

/// The origin and the fault of each example whose label is none of the `classes`.
fn label_problems(examples: &[RawExample], classes: &Classes) -> Vec<String> {
    let mut problems = Vec::new();
    for raw in examples {
        if let Some(label) = &raw.label
            && let Err(problem) = classes.index(label)
        {
            problems.push(format!("{}: {problem}", raw.origin));
        }
    }
    problems
}

/// Whether `label` is a number with a fraction, which suggests that the user wants a regression.
fn is_fractional(label: &str) -> bool {
    label
        .parse::<f64>()
        .is_ok_and(|number| number.fract().abs() > 0.0)
}

fn count_classes(names: Vec<String>, training: &Examples, held_out: &Examples) -> Vec<ClassCount> {
    let training = training.count_by_class(names.len());
    let held_out = held_out.count_by_class(names.len());
    let mut classes = Vec::new();
    for (index, label) in names.into_iter().enumerate() {
        classes.push(ClassCount {
            label,
            examples: training[index],
            held_out: held_out[index],
        });
    }
    classes
}
