//! How well a model does on labelled data.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::BufReader;
use std::num::NonZeroUsize;
use std::path::PathBuf;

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

pub struct Data<'a> {
    arguments: &'a DataArguments,
    pub inputs: Inputs,
    labels: Tensor,
}

/// By name. Precision, recall and F1 are means over the classes that are labelled or predicted.
#[derive(Clone, Default, Serialize)]
pub struct Scores(pub BTreeMap<String, f64>);

impl DataArguments {
    pub fn read(&self) -> Result<Option<Data<'_>>> {
        let Some(path) = &self.data else {
            return Ok(None);
        };
        let read = || {
            let mut arrays = schwann::data::read_npz(BufReader::new(File::open(path)?))?;
            let place = arrays.iter().position(|(name, _)| *name == self.labels);
            let (_, labels) = arrays.remove(place.with_context(|| {
                format!("it has no array `{}`; name it with `--labels`", self.labels)
            })?);
            let rows = *labels
                .shape()
                .first()
                .filter(|&&rows| rows > 0)
                .context("it has no labels")?;
            if let Some((name, _)) = arrays
                .iter()
                .find(|(_, array)| array.shape().first() != Some(&rows))
            {
                bail!("`{name}` does not have a row for each of the {rows} labels");
            }
            Ok(Some(Data {
                arguments: self,
                inputs: Inputs::new(arrays),
                labels,
            }))
        };
        read().with_context(|| format!("cannot use `{}`", path.display()))
    }
}

impl Data<'_> {
    /// It runs `batch` rows at a time. The model may take no fewer, so the last batch is filled up
    /// with the first rows.
    pub fn evaluate(&self, model: &Model, batch: usize) -> Result<Scores> {
        let rows = self.labels.shape()[0];
        let wanted = &self.arguments.prediction;
        let mut predictions = Vec::<f64>::new();
        let mut are_scores = true;
        for start in (0..rows).step_by(batch) {
            let outputs = model.run(self.inputs.rows(start..start + batch)?.named())?;
            let is_it = |(name, tensor): &(&str, &Tensor)| {
                wanted
                    .as_ref()
                    .map_or(tensor.dtype().is_float(), |wanted| wanted == name)
            };
            let (_, output) = outputs
                .tensors()
                .find(is_it)
                .context("the model has no such output; name one with `--prediction`")?;
            are_scores = output.dtype().is_float();
            let values = numbers(output)?;
            predictions.extend(&values[..values.len() * batch.min(rows - start) / batch]);
        }
        let labels = numbers(&self.labels)?;
        let width = predictions.len() / rows;
        let misfit = || {
            format!(
                "the labels are {}, and the model gives {width} for each row",
                table::shape(self.labels.shape())
            )
        };
        if self.labels.dtype().is_float() {
            ensure!(
                labels.len() == predictions.len(),
                "{}; give classes as integers",
                misfit()
            );
            return Ok(errors(&labels, &predictions));
        }
        ensure!(
            labels.len() == rows
                && predictions.len() == rows * width
                && width > 0
                && are_scores == (width > 1),
            "{}",
            misfit()
        );
        if !are_scores {
            return Ok(agreement(&labels, &predictions));
        }
        if let Some(label) = labels
            .iter()
            .find(|label| !(0.0..width as f64).contains(label))
        {
            bail!("there is a label {label}, but the model's {width} classes count from 0");
        }
        // Of equal scores the first is the better, and NaN is the worst.
        let order = |scores: &[f64], a: usize, b: usize| {
            scores[b]
                .max(f64::MIN)
                .total_cmp(&scores[a].max(f64::MIN))
                .then(a.cmp(&b))
        };
        let best = predictions
            .chunks(width)
            .map(|scores| (0..width).min_by(|&a, &b| order(scores, a, b)).unwrap_or(0) as f64);
        let mut scores = agreement(&labels, &best.collect::<Vec<_>>());
        let k = self.arguments.top_k.get();
        let is_among = |(scores, label): &(&[f64], &f64)| {
            (0..width)
                .filter(|&other| order(scores, other, **label as usize).is_lt())
                .count()
                < k
        };
        scores.0.insert(
            format!("top_{k}"),
            predictions
                .chunks(width)
                .zip(&labels)
                .filter(is_among)
                .count() as f64
                / rows as f64,
        );
        Ok(scores)
    }
}

fn numbers(tensor: &Tensor) -> Result<Vec<f64>> {
    Ok(
        schwann_ir::Tensor::from_bytes(tensor.dtype(), tensor.shape(), tensor.as_bytes().to_vec())?
            .floats(),
    )
}

fn errors(labels: &[f64], predictions: &[f64]) -> Scores {
    let mean = |power: i32| {
        labels
            .iter()
            .zip(predictions)
            .map(|(a, b)| (a - b).abs().powi(power))
            .sum::<f64>()
            / labels.len() as f64
    };
    Scores([("mae".into(), mean(1)), ("mse".into(), mean(2))].into())
}

fn agreement(labels: &[f64], predictions: &[f64]) -> Scores {
    // For each class: how often it is right, predicted and labelled.
    let mut classes = BTreeMap::<i64, [f64; 3]>::new();
    for (&label, &prediction) in labels.iter().zip(predictions) {
        classes.entry(label as i64).or_default()[0] += f64::from(label == prediction);
        classes.entry(prediction as i64).or_default()[1] += 1.0;
        classes.entry(label as i64).or_default()[2] += 1.0;
    }
    let mean = |rate: fn([f64; 3]) -> f64| {
        classes.values().map(|&counts| rate(counts)).sum::<f64>() / classes.len() as f64
    };
    let scores = [
        (
            "top_1",
            classes.values().map(|counts| counts[0]).sum::<f64>() / labels.len() as f64,
        ),
        (
            "precision",
            mean(|[right, predicted, _]| right / predicted.max(1.0)),
        ),
        (
            "recall",
            mean(|[right, _, labelled]| right / labelled.max(1.0)),
        ),
        (
            "f1",
            mean(|[right, predicted, labelled]| 2.0 * right / (predicted + labelled)),
        ),
    ];
    Scores(scores.map(|(name, score)| (name.into(), score)).into())
}
