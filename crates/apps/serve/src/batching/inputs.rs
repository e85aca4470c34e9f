//! Embeds, classifies or scores the texts and images of several requests in one call.

use std::sync::Arc;

use prometheus_client::metrics::histogram::Histogram;
use schwann::queue::Work;
use schwann::{Input, Model};

use crate::Failure;

/// In a run. More would be no faster, and keep the first request waiting.
const MAX_TOKENS: usize = 8192;
/// In a job, unless one input has more.
const MAX_JOB_TOKENS: usize = MAX_TOKENS / 2;
/// What an image counts as.
const IMAGE_TOKENS: usize = 256;
/// The labels given for an input.
const TOP_LABELS: usize = 5;

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Embed,
    Classify,
    Score,
}

pub struct Answering {
    pub model: Arc<Model>,
    pub company: Histogram,
}

pub struct Job {
    purpose: Purpose,
    /// Prepared.
    inputs: Vec<Input>,
}

/// The answer to one input: its vector, its score, or the scores of its best labels.
pub struct Row {
    pub values: Vec<f32>,
    pub labels: Vec<String>,
    /// Whether the input was cut to the model's length limit.
    pub is_truncated: bool,
}

impl Job {
    /// Takes and prepares a job's worth of `inputs`, each of which comes with its place in the
    /// request.
    pub fn take(
        model: &Model,
        purpose: Purpose,
        inputs: impl Iterator<Item = (usize, Input)>,
    ) -> Result<Self, Failure> {
        let mut job = Self {
            purpose,
            inputs: Vec::new(),
        };
        let mut size = 0;
        for (place, input) in inputs {
            let input = model.prepare(input).map_err(|error| Failure {
                message: format!("input {place} cannot be used: {error}"),
                ..error.into()
            })?;
            size += weight(&input);
            job.inputs.push(input);
            if size >= MAX_JOB_TOKENS {
                break;
            }
        }
        Ok(job)
    }

    pub fn tokens(&self) -> usize {
        self.inputs.iter().map(Input::tokens).sum()
    }
}

fn weight(input: &Input) -> usize {
    if input.tokens() == 0 {
        IMAGE_TOKENS
    } else {
        input.tokens()
    }
}

impl Work for Answering {
    type Job = Job;
    type Answer = Vec<Row>;
    type Failure = Failure;

    fn fits(&self, batch: &[Job], next: &Job) -> bool {
        let inputs = batch.iter().chain([next]).flat_map(|job| &job.inputs);
        batch[0].purpose == next.purpose && inputs.map(weight).sum::<usize>() <= MAX_TOKENS
    }

    fn run(&self, batch: &[Job], _: &(dyn Fn() -> bool + Sync)) -> Result<Vec<Vec<Row>>, Failure> {
        let inputs = batch.iter().flat_map(|job| job.inputs.iter().cloned());
        let unlabelled = |values: &[f32]| Row {
            values: values.into(),
            labels: Vec::new(),
            is_truncated: false,
        };
        let mut rows: Vec<_> = match batch[0].purpose {
            Purpose::Embed => {
                let vectors = self.model.embed(inputs)?;
                vectors
                    .to_vec()?
                    .chunks(vectors.shape()[1])
                    .map(unlabelled)
                    .collect()
            }
            Purpose::Score => self
                .model
                .score(inputs)?
                .chunks(1)
                .map(unlabelled)
                .collect(),
            Purpose::Classify => {
                let best = self
                    .model
                    .classify(inputs, TOP_LABELS)?
                    .into_iter()
                    .map(|best| best.into_iter().unzip());
                best.map(|(labels, values)| Row {
                    values,
                    labels,
                    is_truncated: false,
                })
                .collect()
            }
        };
        for (row, input) in rows
            .iter_mut()
            .zip(batch.iter().flat_map(|job| &job.inputs))
        {
            row.is_truncated = input.is_truncated();
        }
        for _ in batch.iter() {
            self.company.observe(batch.len() as f64);
        }
        let mut rows = rows.into_iter();
        Ok(batch
            .iter()
            .map(|job| rows.by_ref().take(job.inputs.len()).collect())
            .collect())
    }

    fn bug() -> Failure {
        Failure::bug()
    }
}
