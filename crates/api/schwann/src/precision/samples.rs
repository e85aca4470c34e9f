//! Inputs to measure a model's error on.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use crate::error::Cause;
use crate::{Error, Model, Outputs, Tensor};

/// The inputs of one run, by name.
pub(super) type Sample = Vec<(String, Tensor)>;

/// Inputs like those that a model will meet. They are read one at a time, and again when they are
/// needed again.
#[derive(Clone)]
pub struct Samples {
    pub(crate) count: usize,
    source: SampleSource,
}

type ReadSample<T> = Arc<dyn Fn(usize) -> Result<T, String> + Send + Sync>;

#[derive(Clone)]
enum SampleSource {
    Tensors(ReadSample<Sample>),
    #[cfg(feature = "tasks")]
    Inputs(ReadSample<crate::Input>),
}

fn reader<T, E: fmt::Display>(
    read: impl Fn(usize) -> Result<T, E> + Send + Sync + 'static,
) -> ReadSample<T> {
    Arc::new(move |index| read(index).map_err(|error| format!("{error:#}")))
}

impl Samples {
    /// `count` samples. `read` gives the named inputs of the one with an index, the same each time.
    pub fn new<E: fmt::Display>(
        count: usize,
        read: impl Fn(usize) -> Result<Vec<(String, Tensor)>, E> + Send + Sync + 'static,
    ) -> Self {
        Self {
            count,
            source: SampleSource::Tensors(reader(read)),
        }
    }

    /// `count` texts, pairs or images. `read` gives the one with an index, the same each time. The
    /// error is measured on the embeddings or the logits.
    #[cfg(feature = "tasks")]
    pub fn of_inputs<E: fmt::Display>(
        count: usize,
        read: impl Fn(usize) -> Result<crate::Input, E> + Send + Sync + 'static,
    ) -> Self {
        Self {
            count,
            source: SampleSource::Inputs(reader(read)),
        }
    }

    /// Reads every sample into `hasher`.
    pub(crate) fn hash(&self, hasher: &mut impl Hasher) -> Result<(), Cause> {
        for index in 0..self.count {
            let unusable = |problem| Cause::Sample { index, problem };
            match &self.source {
                SampleSource::Tensors(read) => {
                    for (name, tensor) in &read(index).map_err(unusable)? {
                        (index, name, &tensor.0).hash(hasher);
                    }
                }
                #[cfg(feature = "tasks")]
                SampleSource::Inputs(read) => read(index).map_err(unusable)?.contents.hash(hasher),
            }
        }
        Ok(())
    }

    /// The sample with this `index`, which has to be a text.
    #[cfg(feature = "llm")]
    pub(crate) fn text(&self, index: usize) -> Result<String, Cause> {
        let no_text = || {
            let message =
                "the samples of a language model are texts; give a text file, or a list of strings";
            Cause::of_kind(crate::ErrorKind::Option, message)
        };
        let SampleSource::Inputs(read) = &self.source else {
            return Err(no_text());
        };
        let input = read(index).map_err(|problem| Cause::Sample { index, problem })?;
        input.text().map(String::from).ok_or_else(no_text)
    }

    /// The model whose outputs are compared: `model` itself, or for texts and images `model` with
    /// its pooling or head.
    pub(super) fn subject<'m>(&self, model: &'m Model) -> Result<&'m Model, Error> {
        match self.source {
            SampleSource::Tensors(_) => Ok(model),
            #[cfg(feature = "tasks")]
            SampleSource::Inputs(_) => Ok(&model.predictor()?.model),
        }
    }

    /// These samples as the [subject](Samples::subject) of `model` takes them.
    pub(super) fn for_subject_of<'a>(&'a self, model: &'a Model) -> Feed<'a> {
        #[cfg(not(feature = "tasks"))]
        let _ = model;
        Feed {
            samples: self,
            #[cfg(feature = "tasks")]
            model,
        }
    }
}

/// Samples as tensors.
pub(super) struct Feed<'a> {
    samples: &'a Samples,
    /// Prepares texts and images.
    #[cfg(feature = "tasks")]
    model: &'a Model,
}

impl Feed<'_> {
    pub(super) fn count(&self) -> usize {
        self.samples.count
    }

    pub(super) fn read(&self, index: usize) -> Result<Sample, Error> {
        let sample = match &self.samples.source {
            SampleSource::Tensors(read) => read(index),
            #[cfg(feature = "tasks")]
            SampleSource::Inputs(read) => {
                let predictor = self.model.predictor()?;
                read(index)
                    .and_then(|input| predictor.sample(&input).map_err(|error| error.to_string()))
            }
        };
        Ok(sample.map_err(|problem| Cause::Sample { index, problem })?)
    }

    /// What each of `models` gives for one sample.
    pub(super) fn run<const N: usize>(
        &self,
        index: usize,
        models: [&Model; N],
    ) -> Result<[Outputs; N], Error> {
        let sample = self.read(index)?;
        let outputs = models
            .iter()
            .map(|model| run(model, &sample))
            .collect::<Result<Vec<_>, _>>();
        let outputs = outputs.map_err(|error| Cause::Sample {
            index,
            problem: error.to_string(),
        })?;
        Ok(outputs.try_into().expect("one for each model"))
    }
}

pub(super) fn run(model: &Model, sample: &Sample) -> Result<Outputs, Error> {
    model.run(sample.iter().map(|(name, tensor)| (name, tensor)))
}

impl fmt::Debug for Samples {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Samples")
            .field("count", &self.count)
            .finish_non_exhaustive()
    }
}
