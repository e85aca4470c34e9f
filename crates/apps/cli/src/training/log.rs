//! Writes the course of a run for TensorBoard.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use schwann::report::events::{self, Value};
use schwann_train::finetune::{Run, Score, Stepped};

/// The updates between histograms.
const HISTOGRAM_PERIOD: usize = 50;
/// The most elements of a weight that go into its histogram.
const SAMPLE: usize = 1 << 14;

pub struct Log(File);

impl Log {
    /// A new file in `folder`, for the updates after those that are `done`.
    pub fn create(folder: &Path, done: usize) -> Result<Self> {
        let file = fs::create_dir_all(folder)
            .and_then(|()| File::create_new(folder.join(events::file_name())));
        let mut log =
            Self(file.with_context(|| format!("cannot write to `{}`", folder.display()))?);
        log.append(&events::opening(done + 1)).map(|()| log)
    }

    /// `throughput` is in labels a second.
    pub fn update(&mut self, run: &mut Run, stepped: &Stepped, throughput: f64) -> Result<()> {
        let numbers = [
            ("loss", stepped.loss),
            ("learning_rate", stepped.rate),
            ("throughput", throughput),
        ];
        let numbers = numbers
            .into_iter()
            .chain(stepped.norm.map(|norm| ("gradient_norm", norm)));
        let mut values: Vec<Value> = numbers
            .map(|(name, number)| Value::point(format!("train/{name}"), number))
            .collect();
        if run.updates % HISTOGRAM_PERIOD == 1 || run.updates == run.total() {
            for (name, elements) in run.weights()? {
                // An odd step, so that it does not stay in one column.
                let step = (elements.size_hint().0 / SAMPLE) | 1;
                values.push(Value::histogram(
                    format!("parameters/{name}"),
                    elements.step_by(step).map(f64::from),
                ));
            }
            for (name, sample) in &stepped.samples {
                values.push(Value::histogram(
                    format!("gradients/{name}"),
                    sample.floats().into_iter(),
                ));
            }
        }
        self.append(&events::at(run.updates, values))
    }

    pub fn score(&mut self, run: &Run, score: Score) -> Result<()> {
        let accuracy = score
            .accuracy
            .map(|accuracy| Value::point("validation/accuracy", accuracy));
        self.append(&events::at(
            run.updates,
            [Value::point("validation/loss", score.loss)]
                .into_iter()
                .chain(accuracy)
                .collect(),
        ))
    }

    fn append(&mut self, records: &[u8]) -> Result<()> {
        self.0
            .write_all(records)
            .context("cannot write the log for TensorBoard")
    }
}
