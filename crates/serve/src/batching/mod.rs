//! The models that answer in one run, behind queues that put requests together.
//!
//! A large request is cut into jobs that queue one at a time. So it takes turns with the others, and stops soon after
//! its client leaves.

mod inputs;
mod queue;
mod tensors;

use std::sync::Arc;

use prometheus_client::metrics::counter::Counter;
use schwann::{Input, Model};

use crate::metrics::ModelMetrics;
use crate::{Failure, blocking};
use inputs::Answering;
pub use inputs::{Purpose, Row};
use queue::Queue;
pub use tensors::Joining;
use tensors::Named;

/// The most texts or images in a request, as at OpenAI.
pub const MAX_INPUTS: usize = 2048;

pub struct Batched {
    pub model: Arc<Model>,
    tensors: Arc<Queue<Joining>>,
    inputs: Arc<Queue<Answering>>,
    input_tokens: Counter,
}

pub struct Answers {
    /// One for each input.
    pub rows: Vec<Row>,
    pub tokens: usize,
}

impl Batched {
    pub fn new(model: Arc<Model>, metrics: &ModelMetrics) -> Self {
        Self {
            tensors: Queue::new(Joining::new(model.clone()), metrics.batch_requests.clone()),
            inputs: Queue::new(Answering(model.clone()), metrics.batch_requests.clone()),
            input_tokens: metrics.input_tokens.clone(),
            model,
        }
    }

    pub fn joining(&self) -> &Joining {
        &self.tensors.work
    }

    pub async fn run(&self, inputs: Named) -> Result<Named, Failure> {
        let mut parts = Vec::new();
        for job in self.joining().jobs(inputs) {
            parts.push(self.tensors.submit(job?).await?);
        }
        tensors::join(&parts.iter().collect::<Vec<_>>())
    }

    pub async fn answer(&self, purpose: Purpose, inputs: Vec<Input>) -> Result<Answers, Failure> {
        let (mut answers, mut rest) = (Answers { rows: Vec::new(), tokens: 0 }, inputs.into_iter().enumerate());
        while rest.len() > 0 {
            let model = self.model.clone();
            let (job, later) = blocking(move || (inputs::Job::take(&model, purpose, &mut rest), rest)).await;
            let job = job?;
            rest = later;
            answers.tokens += job.tokens();
            self.input_tokens.inc_by(job.tokens() as u64);
            answers.rows.extend(self.inputs.submit(job).await?);
        }
        Ok(answers)
    }
}
