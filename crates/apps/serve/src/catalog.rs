//! The models by their names, and the places in their queues.

use std::sync::Arc;

use axum::http::StatusCode;
use schwann::{LLM, Model, Task};

use crate::Failure;
use crate::batching::BatchedModel;
use crate::budget::Budgets;
use crate::metrics::{Metrics, ModelMetrics};

/// A model to serve.
pub struct Offer {
    /// What clients may call it. The first labels its metrics.
    pub names: Vec<String>,
    /// The model.
    pub engine: Engine,
}

/// A model that is ready to run.
pub enum Engine {
    /// It generates text.
    Language(Box<LLM>),
    /// It answers in one run.
    Plain(Box<Model>),
}

pub struct Catalog(Vec<Arc<Served>>);

pub struct Served {
    names: Vec<String>,
    pub worker: Worker,
    pub metrics: ModelMetrics,
    /// Shared by all models.
    pub budgets: Arc<Budgets>,
    max_queue: usize,
}

pub enum Worker {
    Language(Box<LLM>),
    Batched(Box<BatchedModel>),
}

/// A request's place among those of a model, until it is dropped.
pub struct Ticket {
    pub model: Arc<Served>,
    /// What the client calls the model.
    pub name: String,
}

impl Catalog {
    pub fn new(
        offers: Vec<Offer>,
        max_queue: usize,
        budgets: &Arc<Budgets>,
        metrics: &Metrics,
    ) -> Self {
        let served = offers.into_iter().map(|Offer { names, engine }| {
            let metrics = metrics.of_model(&names[0]);
            let worker = match engine {
                Engine::Language(llm) => Worker::Language(llm),
                Engine::Plain(model) => Worker::Batched(
                    BatchedModel::new(model.into(), budgets.clone(), &metrics).into(),
                ),
            };
            Arc::new(Served {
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

    pub fn find(&self, name: &str) -> Result<&Arc<Served>, Failure> {
        self.0
            .iter()
            .find(|model| model.names.iter().any(|own| own == name))
            .ok_or_else(|| {
                let known = self.names().collect::<Vec<_>>().join("`, `");
                let message = format!("there is no model `{name}`; this server has `{known}`");
                Failure::new(StatusCode::NOT_FOUND, message).coded("model_not_found")
            })
    }

    /// Fails if a model can no longer answer.
    pub fn check(&self) -> Result<(), Failure> {
        self.0.iter().try_for_each(|model| model.check())
    }

    /// Fails if the model's queue is full, or it can no longer answer.
    pub fn admit(&self, name: &str) -> Result<Ticket, Failure> {
        let model = self.find(name)?;
        model.check()?;
        let ahead = model.metrics.in_progress.inc();
        let ticket = Ticket {
            model: model.clone(),
            name: name.into(),
        };
        if ahead as usize >= model.max_queue {
            return Err(Failure::overloaded(&format!(
                "`{name}` already has {} requests",
                model.max_queue
            )));
        }
        Ok(ticket)
    }
}

impl Ticket {
    pub fn llm(&self) -> Result<&LLM, Failure> {
        match &self.model.worker {
            Worker::Language(llm) => Ok(llm),
            Worker::Batched(_) => Err(Failure::parameter(
                "model",
                format!("names `{}`, which does not generate text", self.name),
            )),
        }
    }

    /// `deed` says `task` in words.
    pub fn expect_for_texts(&self, task: Task, deed: &str) -> Result<(), Failure> {
        match &self.model.worker {
            Worker::Batched(batched)
                if batched.model.can(task) && !batched.model.reads_images() =>
            {
                Ok(())
            }
            _ => Err(Failure::parameter(
                "model",
                format!("names `{}`, which does not {deed}", self.name),
            )),
        }
    }
}

impl Served {
    /// Fails if its artifact has been overwritten.
    pub fn check(&self) -> Result<(), Failure> {
        Ok(match &self.worker {
            Worker::Language(llm) => llm.check_file(),
            Worker::Batched(batched) => batched.model.check_file(),
        }?)
    }

    pub fn batched(&self) -> Result<&BatchedModel, Failure> {
        match &self.worker {
            Worker::Batched(batched) => Ok(batched),
            Worker::Language(_) => Err(Failure::invalid(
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
