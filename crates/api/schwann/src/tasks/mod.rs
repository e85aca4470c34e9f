//! From texts and images to predictions: embeddings, labels and relevance scores.
//!
//! An [`Input`] is tokenized or decoded (`preprocessor`), and queued (`batcher`). The queued inputs
//! are sorted by length and run in batches (`predictor`, `collate`), and each row of the output is
//! post-processed (`prediction`). `stream` does all that for inputs without end.

mod batcher;
mod collate;
mod error;
mod input;
mod prediction;
mod predictor;
mod preprocessor;
mod stream;

use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use batcher::Batcher;
pub(crate) use error::TaskError;
pub use input::Input;
pub use prediction::{Prediction, PredictionKind};
use predictor::Predictor;
use schwann_artifact::Definition;
use schwann_data::task_config::{Head, Modality, TaskConfig};
pub use stream::PredictionStream;

use crate::log::Log;
use crate::{Error, Model, Pending, Tensor};

/// What a model may be able to do besides running on arrays.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Task {
    /// Write text, as an [`LLM`](crate::LLM).
    Generate,
    /// [`Model::embed`].
    Embed,
    /// [`Model::classify`].
    Classify,
    /// [`Model::rerank`] and [`Model::score`].
    Rerank,
}

impl Task {
    const ALL: [Self; 4] = [Self::Generate, Self::Embed, Self::Classify, Self::Rerank];

    fn verb(self) -> &'static str {
        match self {
            Self::Generate => "generate",
            Self::Embed => "embed",
            Self::Classify => "classify",
            Self::Rerank => "rerank",
        }
    }
}

/// The part of a model that takes texts or images.
pub(crate) struct Tasks {
    /// The pre- and post-processing, or why the model has none.
    config: Result<TaskConfig, String>,
    /// Made on first use, so that a model that only runs on arrays does not wait for its tokenizer.
    batcher: OnceLock<Arc<Batcher>>,
    /// Held while the batcher is made.
    init_lock: Mutex<()>,
}

impl Tasks {
    pub(crate) fn of(definition: &Definition) -> Self {
        Self {
            config: crate::task_config::stored(definition),
            batcher: OnceLock::new(),
            init_lock: Mutex::default(),
        }
    }
}

impl Model {
    /// Whether the model, with the files that came with it, is made for `task`.
    pub fn can(&self, task: Task) -> bool {
        match (task, self.tasks.config.as_ref().map(|config| &config.head)) {
            (Task::Generate, _) => !self.state.is_empty(),
            (Task::Embed, Ok(Head::Embedding(_))) | (Task::Classify, Ok(Head::Labels(_))) => true,
            (Task::Rerank, Ok(Head::Labels(labels))) => labels.relevance.is_some(),
            _ => false,
        }
    }

    /// Whether its [`Input`]s are images rather than texts.
    pub fn reads_images(&self) -> bool {
        matches!(
            self.tasks.config,
            Ok(TaskConfig {
                modality: Modality::Images(_),
                ..
            })
        )
    }

    /// Tokenizes or decodes `input` now, on this thread, so that a bad one fails alone. The result
    /// is for this model only. The other methods prepare whatever is not prepared yet.
    pub fn prepare(&self, input: impl Into<Input>) -> Result<Input, Error> {
        Ok(self.predictor()?.preprocessor.prepare(&input.into())?)
    }

    /// As [`Model::prepare`] for each of `inputs`, on the model's threads. The first bad one fails
    /// the call.
    pub fn prepare_all(
        &self,
        inputs: impl IntoIterator<Item = impl Into<Input>>,
    ) -> Result<Vec<Input>, Error> {
        let inputs: Vec<Input> = inputs.into_iter().map(Into::into).collect();
        self.predictor()?
            .preprocessor
            .prepare_all(&inputs, 0, &self.context)
    }

    /// A vector for each input, as `f32[inputs, width]`.
    ///
    /// A text is cut to the model's length limit, unless [`Input::truncate`] forbids that. A
    /// prepared input [tells](Input::is_truncated) if it was; the others that were cut are counted
    /// in a warning on standard error.
    ///
    /// There may be any number of inputs: they are run in batches, and no vector depends on the
    /// other inputs. Calls that several threads make at once share their batches.
    ///
    /// ```no_run
    /// let model = schwann::compile("all-MiniLM-L6-v2", &schwann::Options::new())?;
    /// let vectors = model.embed(["A cat sits on the mat.", "Stocks fell on Monday."])?;
    /// assert_eq!(vectors.shape(), [2, 384]);
    /// # Ok::<(), schwann::Error>(())
    /// ```
    pub fn embed(
        &self,
        inputs: impl IntoIterator<Item = impl Into<Input>>,
    ) -> Result<Tensor, Error> {
        let predictions = self.predict(PredictionKind::Embedding, inputs)?;
        let shape = [predictions.len(), self.predictor()?.output_size];
        Tensor::new(&shape, concat_values(predictions))
    }

    /// For each input, its `top_k` likeliest labels with their scores, the best first.
    pub fn classify(
        &self,
        inputs: impl IntoIterator<Item = impl Into<Input>>,
        top_k: usize,
    ) -> Result<Vec<Vec<(String, f32)>>, Error> {
        let predictions = self.predict(PredictionKind::Labels { top_k }, inputs)?;
        let scored = |one: Prediction| one.labels.into_iter().zip(one.values).collect();
        Ok(predictions.into_iter().map(scored).collect())
    }

    /// The relevance of each [pair](Input::pair) of a query and a document. Higher is better.
    pub fn score(
        &self,
        pairs: impl IntoIterator<Item = impl Into<Input>>,
    ) -> Result<Vec<f32>, Error> {
        Ok(concat_values(
            self.predict(PredictionKind::Relevance, pairs)?,
        ))
    }

    /// The relevance of each of `documents` to `query`, in their order. Higher is better.
    pub fn rerank(
        &self,
        query: &str,
        documents: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Result<Vec<f32>, Error> {
        self.score(
            documents
                .into_iter()
                .map(|document| Input::pair(query, document.as_ref())),
        )
    }

    /// Queues `inputs` as one request and returns without waiting for the model. Inputs that are
    /// not [prepared](Model::prepare) yet are prepared first, on this thread and the model's.
    ///
    /// Requests that wait at the same time share batches, and one that is at fault fails alone. A
    /// request is never interrupted, so submit a long one in parts, one after another, to let
    /// others take turns.
    pub fn submit_inputs(
        &self,
        kind: PredictionKind,
        inputs: impl IntoIterator<Item = impl Into<Input>>,
    ) -> Result<Pending<Vec<Prediction>>, Error> {
        let batcher = self.batcher_for(kind)?;
        let inputs: Vec<Input> = inputs.into_iter().map(Into::into).collect();
        check_pairs(kind, &inputs, 0)?;
        Ok(batcher.submit(kind, self.prepare_all(inputs)?))
    }

    /// Prepares and runs `inputs`, a window at a time.
    fn predict(
        &self,
        kind: PredictionKind,
        inputs: impl IntoIterator<Item = impl Into<Input>>,
    ) -> Result<Vec<Prediction>, Error> {
        let batcher = self.batcher_for(kind)?;
        let preprocessor = &batcher.predictor().preprocessor;
        // Enough to keep all threads busy and to find texts of like length, yet little memory.
        let window_size = if self.reads_images() {
            32 * self.context.threads()
        } else {
            8192
        };
        let mut inputs = inputs.into_iter().map(Into::into);
        let mut predictions = Vec::new();
        let mut truncated = 0;
        loop {
            let window: Vec<Input> = inputs.by_ref().take(window_size).collect();
            check_pairs(kind, &window, predictions.len())?;
            let prepared = preprocessor.prepare_all(&window, predictions.len(), &self.context)?;
            predictions.extend(batcher.predict(kind, &prepared)?);
            for (given, prepared) in window.iter().zip(&prepared) {
                // A caller that has prepared an input can see for itself that it was cut.
                truncated += usize::from(prepared.is_truncated() && !given.is_truncated());
            }
            if window.len() < window_size {
                break;
            }
        }
        if truncated > 0 {
            Log::from_environment()?.warn(format!(
                "truncated {truncated} of {} inputs to the model's length limit; `Model::prepare_all` marks which",
                predictions.len()
            ));
        }
        Ok(predictions)
    }

    /// The batcher, if the model is made for predictions of this `kind`.
    fn batcher_for(&self, kind: PredictionKind) -> Result<&Arc<Batcher>, Error> {
        let wanted = kind.task();
        let able: Vec<Task> = Task::ALL
            .into_iter()
            .filter(|&task| self.can(task))
            .collect();
        if !able.is_empty() && !able.contains(&wanted) {
            return Err(TaskError::Unable { wanted, able }.into());
        }
        self.batcher()
    }

    fn batcher(&self) -> Result<&Arc<Batcher>, Error> {
        let tasks = &self.tasks;
        if let Some(batcher) = tasks.batcher.get() {
            return Ok(batcher);
        }
        let _guard = tasks
            .init_lock
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        if let Some(batcher) = tasks.batcher.get() {
            return Ok(batcher);
        }
        self.expect_no_state()?;
        let config = tasks
            .config
            .as_ref()
            .map_err(|reason| TaskError::OnlyArrays(reason.clone()))?;
        let batcher = Batcher::new(Predictor::new(self, config)?);
        Ok(tasks.batcher.get_or_init(|| batcher.into()))
    }

    pub(crate) fn predictor(&self) -> Result<&Predictor, Error> {
        Ok(self.batcher()?.predictor())
    }

    /// Finds now what would otherwise fail at the first input, if the model takes any.
    pub(crate) fn checked(self) -> Result<Self, Error> {
        if self.tasks.config.is_ok() {
            self.batcher()?;
        }
        Ok(self)
    }
}

/// Fails if relevance is asked for an input that is no pair. The inputs count from `first_index`.
fn check_pairs(
    kind: PredictionKind,
    inputs: &[Input],
    first_index: usize,
) -> Result<(), TaskError> {
    if kind == PredictionKind::Relevance
        && let Some(index) = inputs.iter().position(|input| !input.is_pair())
    {
        return Err(TaskError::AtIndex {
            index: first_index + index,
            error: TaskError::NoPair.into(),
        });
    }
    Ok(())
}

fn concat_values(predictions: Vec<Prediction>) -> Vec<f32> {
    predictions
        .into_iter()
        .flat_map(|prediction| prediction.values)
        .collect()
}
