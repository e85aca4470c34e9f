//! Feeds requests to the queues of a model that needs no generation loop. The model's own dynamic
//! batching then runs them together.
//!
//! A large request is cut into parts that are submitted one at a time, so it takes turns with the
//! others and needs the memory of one part.

mod inputs;
mod tensors;

use std::sync::Arc;

pub use inputs::{Inputs, MAX_INPUTS, Predictions};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::histogram::Histogram;
use schwann::{Description, Model, Pending};

use crate::ApiError;
use crate::budget::Budgets;
use crate::metrics::ModelMetrics;

/// A model that answers each request in one forward pass.
pub struct BatchedModel {
    pub model: Arc<Model>,
    pub description: Description,
    budgets: Arc<Budgets>,
    input_tokens: Counter,
    batch_requests: Histogram,
}

impl BatchedModel {
    pub fn new(model: Arc<Model>, budgets: Arc<Budgets>, metrics: &ModelMetrics) -> Self {
        Self {
            description: model.describe(),
            model,
            budgets,
            input_tokens: metrics.input_tokens.clone(),
            batch_requests: metrics.batch_requests.clone(),
        }
    }

    /// Awaits a submission, and records how many requests shared its batch.
    async fn finish<T>(&self, mut pending: Pending<T>) -> Result<T, ApiError> {
        let result = (&mut pending).await?;
        self.batch_requests
            .observe(pending.requests_in_batch() as f64);
        Ok(result)
    }
}
