//! The models by their names, and admission to their queues.

use std::sync::Arc;

use axum::http::StatusCode;
use schwann::{LLM, Model, Task};

use crate::ApiError;
use crate::batching::BatchedModel;
use crate::budget::Budgets;
use crate::metrics::{Metrics, ModelMetrics};

/// A model to serve.
pub struct NamedModel {
    /// The names that clients may call the model by. The first labels its metrics.
    pub names: Vec<String>,
    /// The model.
    pub engine: Engine,
}

/// A model that is ready to run.
pub enum Engine {
    /// A model that generates text.
    Language(Box<LLM>),
    /// A model that answers in one forward pass.
    Plain(Box<Model>),
}

pub struct Catalog(Vec<Arc<ServedModel>>);

/// A model with its metrics and limits.
pub struct ServedModel {
    names: Vec<String>,
    pub worker: Worker,
    pub metrics: ModelMetrics,
    /// StateExtractor by all models.
    pub budgets: Arc<Budgets>,
    max_queue: usize,
}

pub enum Worker {
    Language(Box<LLM>),
    Batched(Box<BatchedModel>),
}

/// Counts a request against its model's queue limit, until it is dropped.
pub struct Ticket {
    pub model: Arc<ServedModel>,
    /// What the client calls the model.
    pub name: String,
}

impl Catalog {
    pub fn new(
        models: Vec<NamedModel>,
        max_queue: usize,
        budgets: &Arc<Budgets>,
        metrics: &Metrics,
    ) -> Self {
        let served = models.into_iter().map(|NamedModel { names, engine }| {
            let metrics = metrics.of_model(&names[0]);
            let worker = match engine {
                Engine::Language(llm) => Worker::Language(llm),
                Engine::Plain(model) => Worker::Batched(
                    BatchedModel::new(model.into(), budgets.clone(), &metrics).into(),
                ),
            };
            Arc::new(ServedModel {
                names,
                worker,
                metrics,
                budgets: budgets.clone(),
                max_queue,
            })
        });
        Self(served.collect())
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0
            .iter()
            .flat_map(|model| &model.names)
            .map(String::as_str)
    }

    pub fn find(&self, name: &str) -> Result<&Arc<ServedModel>, ApiError> {
        self.0
            .iter()
            .find(|model| model.names.iter().any(|own| own == name))
            .ok_or_else(|| {
                let known = self.names().collect::<Vec<_>>().join("`, `");
                let message = format!("there is no model `{name}`; this server has `{known}`");
                ApiError::new(StatusCode::NOT_FOUND, message).with_code("model_not_found")
            })
    }

    /// Fails if a model can no longer answer.
    pub fn check(&self) -> Result<(), ApiError> {
        self.0.iter().try_for_each(|model| model.check())
    }

    /// Fails if the model's queue is full, or it can no longer answer.
    pub fn admit(&self, name: &str) -> Result<Ticket, ApiError> {
        let model = self.find(name)?;
        model.check()?;
        let ahead = model.metrics.in_progress.inc();
        let ticket = Ticket {
            model: model.clone(),
            name: name.into(),
        };
        if ahead as usize >= model.max_queue {
            return Err(ApiError::overloaded(&format!(
                "`{name}` already has {} requests",
                model.max_queue
            )));
        }
        Ok(ticket)
    }
}

impl Ticket {
    pub fn llm(&self) -> Result<&LLM, ApiError> {
        match &self.model.worker {
            Worker::Language(llm) => Ok(llm),
            Worker::Batched(_) => Err(ApiError::parameter(
                "model",
                format!("names `{}`, which does not generate text", self.name),
            )),
        }
    }

    /// Fails unless the model does `task` on texts. `action` is the task as the error words it.
    pub fn expect_for_texts(&self, task: Task, action: &str) -> Result<(), ApiError> {
        match &self.model.worker {
            Worker::Batched(batched)
                if batched.model.can(task) && !batched.model.reads_images() =>
            {
                Ok(())
            }
            _ => Err(ApiError::parameter(
                "model",
                format!("names `{}`, which does not {action}", self.name),
            )),
        }
    }
}

impl ServedModel {
    /// Fails if the model's artifact has been overwritten.
    pub fn check(&self) -> Result<(), ApiError> {
        Ok(match &self.worker {
            Worker::Language(llm) => llm.check_file(),
            Worker::Batched(batched) => batched.model.check_file(),
        }?)
    }

    pub fn batched(&self) -> Result<&BatchedModel, ApiError> {
        match &self.worker {
            Worker::Batched(batched) => Ok(batched),
            Worker::Language(_) => Err(ApiError::invalid(
                "this is a language model; use /v1/chat/completions or /v1/completions",
            )),
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.model.metrics.in_progress.dec();
    }
}
