//! Writes the curves and the histograms of a run for TensorBoard.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;

use schwann_ir::{Name, Tensor};
use schwann_train::finetune::Run;

use super::error::{TrainError, failed};
use super::{Evaluation, Update};
use crate::Error;
use crate::tensorboard::{self, Value};

/// The updates between histograms.
const HISTOGRAM_PERIOD: usize = 50;
/// About the most elements of a weight that go into its histogram.
const HISTOGRAM_SAMPLE: usize = 1 << 14;

/// An event file that is being appended to.
pub(super) struct TensorBoardLog {
    folder: PathBuf,
    file: File,
}

impl TensorBoardLog {
    /// Starts a new file in `folder`, for the updates after the first `done`.
    pub(super) fn create(folder: PathBuf, done: usize) -> Result<Self, Error> {
        let file = fs::create_dir_all(&folder)
            .and_then(|()| File::create_new(folder.join(tensorboard::file_name())));
        let mut log = match file {
            Ok(file) => Self { folder, file },
            Err(error) => return Err(TrainError::Log { folder, error }.into()),
        };
        log.append(&tensorboard::header(done + 1))?;
        Ok(log)
    }

    /// Logs the scalars of `update`, and at times histograms of the weights of `run` and of the
    /// `gradient_samples`.
    pub(super) fn write_update(
        &mut self,
        update: &Update,
        gradient_samples: &[(Name, Tensor)],
        run: &mut Run,
    ) -> Result<(), Error> {
        let mut values = vec![
            Value::scalar("train/loss", update.loss),
            Value::scalar("train/learning_rate", update.learning_rate),
            Value::scalar("train/throughput", update.throughput),
        ];
        if let Some(norm) = update.grad_norm {
            values.push(Value::scalar("train/gradient_norm", norm));
        }
        if update.number % HISTOGRAM_PERIOD == 1 || update.number == run.total_updates() {
            for (name, elements) in run.weights().map_err(failed)? {
                // The stride is odd, so that the sample does not stay in one column.
                let stride = (elements.len() / HISTOGRAM_SAMPLE) | 1;
                let sample = elements.step_by(stride).map(f64::from);
                values.push(Value::histogram(format!("parameters/{name}"), sample));
            }
            for (name, sample) in gradient_samples {
                let sample = sample.floats().into_iter();
                values.push(Value::histogram(format!("gradients/{name}"), sample));
            }
        }
        self.append(&tensorboard::summary(update.number, values))
    }

    /// Logs the evaluation that followed update `number`.
    pub(super) fn write_validation(
        &mut self,
        number: usize,
        evaluation: Evaluation,
    ) -> Result<(), Error> {
        let mut values = vec![Value::scalar("validation/loss", evaluation.loss)];
        if let Some(accuracy) = evaluation.accuracy {
            values.push(Value::scalar("validation/accuracy", accuracy));
        }
        self.append(&tensorboard::summary(number, values))
    }

    fn append(&mut self, records: &[u8]) -> Result<(), Error> {
        self.file.write_all(records).map_err(|error| {
            let folder = self.folder.clone();
            TrainError::Log { folder, error }.into()
        })
    }
}
