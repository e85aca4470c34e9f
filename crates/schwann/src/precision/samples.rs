//! Inputs to measure a model's error on.

use std::fmt;
use std::sync::Arc;

use crate::error::Cause;
use crate::{Error, Model, Outputs, Tensor};

/// The inputs of one run, by name.
pub(super) type Sample = Vec<(String, Tensor)>;

/// Inputs like those that a model will meet. They are read one at a time, and again when they are needed again.
#[derive(Clone)]
pub struct Samples {
    count: usize,
    read: Arc<dyn Fn(usize) -> Result<Sample, String> + Send + Sync>,
}

impl Samples {
    /// `count` samples. `read` gives the named inputs of the one with an index, the same each time.
    pub fn new<E: fmt::Display>(
        count: usize,
        read: impl Fn(usize) -> Result<Vec<(String, Tensor)>, E> + Send + Sync + 'static,
    ) -> Self {
        Self { count, read: Arc::new(move |index| read(index).map_err(|error| format!("{error:#}"))) }
    }

    pub(super) fn count(&self) -> usize {
        self.count
    }

    pub(super) fn read(&self, index: usize) -> Result<Sample, Error> {
        Ok((self.read)(index).map_err(|problem| Cause::Sample { index, problem })?)
    }

    /// What each of `models` gives for one sample.
    pub(super) fn run<const N: usize>(&self, index: usize, models: [&Model; N]) -> Result<[Outputs; N], Error> {
        let sample = self.read(index)?;
        let outputs = models.iter().map(|model| run(model, &sample)).collect::<Result<Vec<_>, _>>();
        let outputs = outputs.map_err(|error| Cause::Sample { index, problem: error.to_string() })?;
        Ok(outputs.try_into().expect("one for each model"))
    }
}

pub(super) fn run(model: &Model, sample: &Sample) -> Result<Outputs, Error> {
    model.run(sample.iter().map(|(name, tensor)| (name, tensor)))
}

impl fmt::Debug for Samples {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Samples").field("count", &self.count).finish_non_exhaustive()
    }
}
