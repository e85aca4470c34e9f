//! From texts and images to answers: embeddings, labels and relevance.

mod answerer;
mod input;
mod preparer;
mod problem;
mod usage;

use std::sync::{Mutex, OnceLock, PoisonError};

pub(crate) use answerer::Answerer;
pub use input::Input;
pub(crate) use problem::Problem;
use schwann_artifact::Definition;
use schwann_data::task_config::{Head, Labels, Modality, TaskConfig};
pub(crate) use usage::{Overrides, gather, gather_if_sound};

use crate::{Error, Model, Tensor};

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

/// The part of a model that answers inputs.
pub(crate) struct Tasks {
    /// Or why it has none.
    usage: Result<TaskConfig, String>,
    /// Made on first use, so that a model that only runs on arrays does not wait for its tokenizer.
    answerer: OnceLock<Box<Answerer>>,
    /// Held meanwhile.
    making: Mutex<()>,
}

impl Tasks {
    pub(crate) fn of(definition: &Definition) -> Self {
        Self {
            usage: usage::stored(definition),
            answerer: OnceLock::new(),
            making: Mutex::default(),
        }
    }
}

impl Model {
    /// Whether the model, with the files that came with it, is made for `task`.
    pub fn can(&self, task: Task) -> bool {
        match (task, self.tasks.usage.as_ref().map(|usage| &usage.head)) {
            (Task::Generate, _) => !self.state.is_empty(),
            (Task::Embed, Ok(Head::Embedding(_))) | (Task::Classify, Ok(Head::Labels(_))) => true,
            (Task::Rerank, Ok(Head::Labels(labels))) => labels.relevance.is_some(),
            _ => false,
        }
    }

    /// Whether its [`Input`]s are images rather than texts.
    pub fn reads_images(&self) -> bool {
        matches!(
            self.tasks.usage,
            Ok(TaskConfig {
                modality: Modality::Images(_),
                ..
            })
        )
    }

    /// Tokenizes or decodes `input` now, on this thread, so that a bad one fails alone. The result
    /// is for this model only. The other methods prepare whatever is not prepared yet.
    pub fn prepare(&self, input: impl Into<Input>) -> Result<Input, Error> {
        Ok(self.answerer()?.preparer.prepare(&input.into())?)
    }

    /// As [`Model::prepare`] for each of `inputs`, on the model's threads. The first bad one fails
    /// the call.
    pub fn prepare_all(
        &self,
        inputs: impl IntoIterator<Item = impl Into<Input>>,
    ) -> Result<Vec<Input>, Error> {
        let inputs: Vec<Input> = inputs.into_iter().map(Into::into).collect();
        self.answerer()?
            .preparer
            .prepare_all(&inputs, 0, &self.context)
    }

    /// A vector for each input, as `f32[inputs, width]`.
    ///
    /// A text is cut to the model's length limit, unless [`Input::truncate`] forbids that. A
    /// prepared input [tells](Input::is_truncated) if it was; the others that were cut are counted
    /// in a warning on standard error.
    ///
    /// There may be any number of inputs: they are run in batches, and no answer depends on the
    /// other inputs.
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
        self.expect(Task::Embed)?;
        let answerer = self.answerer()?;
        let rows = answerer.answer(inputs.into_iter().map(Into::into))?;
        Tensor::new(&[rows.len() / answerer.width, answerer.width], rows)
    }

    /// For each input, its `top_k` likeliest labels with their scores, the best first.
    pub fn classify(
        &self,
        inputs: impl IntoIterator<Item = impl Into<Input>>,
        top_k: usize,
    ) -> Result<Vec<Vec<(String, f32)>>, Error> {
        let labels = self.labels(Task::Classify)?;
        let best = |logits: &[f32]| {
            let mut scored: Vec<_> = labels
                .names
                .iter()
                .zip(labels.scoring.apply(logits))
                .collect();
            scored.sort_by(|(_, a), (_, b)| b.total_cmp(a));
            scored
                .into_iter()
                .take(top_k)
                .map(|(name, score)| (name.clone(), score))
                .collect()
        };
        let rows = self
            .answerer()?
            .answer(inputs.into_iter().map(Into::into))?;
        Ok(rows.chunks(labels.names.len()).map(best).collect())
    }

    /// The relevance of each [pair](Input::pair) of a query and a document. Higher is better.
    pub fn score(
        &self,
        pairs: impl IntoIterator<Item = impl Into<Input>>,
    ) -> Result<Vec<f32>, Error> {
        let scoring = self.labels(Task::Rerank)?.relevance.expect("it can rerank");
        let pairs: Vec<Input> = pairs.into_iter().map(Into::into).collect();
        if let Some(index) = pairs.iter().position(|input| !input.is_pair()) {
            return Err(Problem::At {
                index,
                error: Problem::NoPair.into(),
            }
            .into());
        }
        Ok(scoring.apply(&self.answerer()?.answer(pairs.into_iter())?))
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

    fn expect(&self, wanted: Task) -> Result<&TaskConfig, Error> {
        let able: Vec<Task> = Task::ALL
            .into_iter()
            .filter(|&task| self.can(task))
            .collect();
        if able.is_empty() || able.contains(&wanted) {
            self.usage()
        } else {
            Err(Problem::Unable { wanted, able }.into())
        }
    }

    fn labels(&self, wanted: Task) -> Result<&Labels, Error> {
        let Head::Labels(labels) = &self.expect(wanted)?.head else {
            unreachable!("only labels serve this task")
        };
        Ok(labels)
    }

    fn usage(&self) -> Result<&TaskConfig, Error> {
        self.expect_no_state()?;
        self.tasks
            .usage
            .as_ref()
            .map_err(|reason| Problem::OnlyArrays(reason.clone()).into())
    }

    pub(crate) fn answerer(&self) -> Result<&Answerer, Error> {
        let Tasks {
            answerer, making, ..
        } = &self.tasks;
        if let Some(made) = answerer.get() {
            return Ok(made);
        }
        let _making = making.lock().unwrap_or_else(PoisonError::into_inner);
        match answerer.get() {
            Some(made) => Ok(made),
            None => Answerer::new(self, self.usage()?)
                .map(|made| &**answerer.get_or_init(|| made.into())),
        }
    }

    /// Finds now what would otherwise fail at the first input, if the model takes any.
    pub(crate) fn checked(self) -> Result<Self, Error> {
        if self.tasks.usage.is_ok() {
            self.answerer()?;
        }
        Ok(self)
    }
}
