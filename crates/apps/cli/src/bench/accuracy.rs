//! How well a model does on labelled data.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::BufReader;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use schwann::{Model, Tensor};
use serde::Serialize;

use crate::inputs::Inputs;
use crate::running::parse_count;
use crate::table;

#[derive(Args)]
#[command(next_help_heading = "Accuracy")]
pub struct DataArguments {
    /// Evaluate on this file of the model's inputs by name, and their labels
    #[arg(long, value_name = "FILE.npz")]
    data: Option<PathBuf>,
    /// Its array of labels: integers for classes, or floats to be matched
    #[arg(long, value_name = "NAME", default_value = "labels", requires = "data")]
    labels: String,
    /// The output to compare them with [default: the first of floats]
    #[arg(long, value_name = "NAME", requires = "data")]
    prediction: Option<String>,
    /// Also count a label among this many best as right
    #[arg(long, value_name = "K", default_value = "5", requires = "data", value_parser = parse_count)]
    top_k: NonZeroUsize,
}

/// The file of `--data`, which has a label for each row of the inputs.
pub struct LabelledData<'a> {
    arguments: &'a DataArguments,
    pub inputs: Inputs,
    labels: Tensor,
}

/// Accuracy scores by name. Precision, recall and F1 are means over the classes that are labelled
/// or predicted.
#[derive(Clone, Default, Serialize)]
pub struct Scores(pub BTreeMap<String, f64>);

impl DataArguments {
    pub fn read(&self) -> Result<Option<LabelledData<'_>>> {
        let Some(path) = &self.data else {
            return Ok(None);
        };
        let data = self.read_file(path);
        data.map(Some)
            .with_context(|| format!("cannot use `{}`", path.display()))
    }

    fn read_file(&self, path: &Path) -> Result<LabelledData<'_>> {
        let mut arrays = schwann::data::read_npz(BufReader::new(File::open(path)?))?;
        let Some(index) = arrays.iter().position(|(name, _)| *name == self.labels) else {
            bail!("it has no array `{}`; name it with `--labels`", self.labels);
        };
        let (_, labels) = arrays.remove(index);
        let rows = labels.shape().first().copied().unwrap_or(0);
        ensure!(rows > 0, "it has no labels");
        for (name, array) in &arrays {
            ensure!(
                array.shape().first() == Some(&rows),
                "`{name}` does not have a row for each of the {rows} labels"
            );
        }
        Ok(LabelledData {
            arguments: self,
            inputs: Inputs::new(arrays),
            labels,
        })
    }
}

/// One output of a model, for all rows of the data.
struct Predictions {
    values: Vec<f64>,
    /// Floats are scores or regression values, and integers are classes.
    are_floats: bool,
}

impl LabelledData<'_> {
    /// Runs `model` on `batch` rows at a time, and compares its output with the labels.
    pub fn evaluate(&self, model: &Model, batch: usize) -> Result<Scores> {
        let Predictions { values, are_floats } = self.predict(model, batch)?;
        let labels = self.labels.to_f64_vec();
        let rows = self.rows();
        let per_row = values.len() / rows;
        let mismatch = format!(
            "the labels are {}, and the model gives {per_row} for each row",
            table::shape(self.labels.shape())
        );
        if self.labels.dtype().is_float() {
            ensure!(
                labels.len() == values.len(),
                "{mismatch}; give classes as integers"
            );
            return Ok(regression_scores(&labels, &values));
        }
        let has_valid_rows = if are_floats {
            per_row > 1
        } else {
            per_row == 1
        };
        ensure!(
            has_valid_rows && labels.len() == rows && values.len() == rows * per_row,
            mismatch
        );
        if are_floats {
            ranking_scores(&labels, &values, self.arguments.top_k.get())
        } else {
            Ok(classification_scores(&labels, &values))
        }
    }

    fn rows(&self) -> usize {
        self.labels.shape()[0]
    }

    /// The model may take no fewer than `batch` rows, so the last batch is padded with the first
    /// rows.
    fn predict(&self, model: &Model, batch: usize) -> Result<Predictions> {
        let mut predictions = Predictions {
            values: Vec::new(),
            are_floats: true,
        };
        for start in (0..self.rows()).step_by(batch) {
            let outputs = model.run(self.inputs.rows(start..start + batch)?.named())?;
            let (_, output) = outputs
                .tensors()
                .find(|(name, tensor)| match &self.arguments.prediction {
                    Some(wanted) => wanted == name,
                    None => tensor.dtype().is_float(),
                })
                .context("the model has no such output; name one with `--prediction`")?;
            let values = output.to_f64_vec();
            let unpadded = values.len() * batch.min(self.rows() - start) / batch;
            predictions.values.extend(&values[..unpadded]);
            predictions.are_floats = output.dtype().is_float();
        }
        Ok(predictions)
    }
}

fn regression_scores(labels: &[f64], predictions: &[f64]) -> Scores {
    let mut absolute = 0.0;
    let mut squared = 0.0;
    for (label, prediction) in labels.iter().zip(predictions) {
        let error = label - prediction;
        absolute += error.abs();
        squared += error * error;
    }
    let count = labels.len() as f64;
    let scores = [("mae", absolute / count), ("mse", squared / count)];
    Scores(scores.map(|(name, score)| (name.into(), score)).into())
}

/// The classification scores and the top-`k` accuracy, from a row of `logits` for each label.
fn ranking_scores(labels: &[f64], logits: &[f64], k: usize) -> Result<Scores> {
    let classes = logits.len() / labels.len();
    let mut best = Vec::new();
    let mut in_top_k = 0;
    for (row, label) in logits.chunks(classes).zip(labels) {
        ensure!(
            (0.0..classes as f64).contains(label),
            "there is a label {label}, but the model's {classes} classes count from 0"
        );
        let winner = (0..classes).min_by(|&a, &b| compare_classes(row, a, b));
        best.push(winner.unwrap_or(0) as f64);
        let ahead =
            (0..classes).filter(|&other| compare_classes(row, other, *label as usize).is_lt());
        if ahead.count() < k {
            in_top_k += 1;
        }
    }
    let mut scores = classification_scores(labels, &best);
    let top_k = f64::from(in_top_k) / labels.len() as f64;
    scores.0.insert(format!("top_{k}"), top_k);
    Ok(scores)
}

/// Orders two classes by their `logits`, the better first. Of equal logits the first is the better,
/// and NaN is the worst.
fn compare_classes(logits: &[f64], a: usize, b: usize) -> Ordering {
    let logit = |class: usize| logits[class].max(f64::MIN);
    logit(b).total_cmp(&logit(a)).then(a.cmp(&b))
}

/// How often one class occurs.
#[derive(Default)]
struct ClassCounts {
    correct: f64,
    predicted: f64,
    labelled: f64,
}

fn classification_scores(labels: &[f64], predictions: &[f64]) -> Scores {
    let mut classes = BTreeMap::<i64, ClassCounts>::new();
    for (&label, &prediction) in labels.iter().zip(predictions) {
        let class = classes.entry(label as i64).or_default();
        class.labelled += 1.0;
        class.correct += f64::from(label == prediction);
        classes.entry(prediction as i64).or_default().predicted += 1.0;
    }
    let mut correct = 0.0;
    let mut precision = 0.0;
    let mut recall = 0.0;
    let mut f1 = 0.0;
    for class in classes.values() {
        correct += class.correct;
        precision += class.correct / class.predicted.max(1.0);
        recall += class.correct / class.labelled.max(1.0);
        f1 += 2.0 * class.correct / (class.predicted + class.labelled);
    }
    let class_count = classes.len() as f64;
    let scores = [
        ("top_1", correct / labels.len() as f64),
        ("precision", precision / class_count),
        ("recall", recall / class_count),
        ("f1", f1 / class_count),
    ];
    Scores(scores.map(|(name, score)| (name.into(), score)).into())
}
