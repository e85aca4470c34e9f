//! The models that answer in one run, behind queues that put requests together.
//!
//! A large request of texts or images is cut into jobs that queue one at a time, so it takes turns with the others.

mod inputs;

use std::sync::Arc;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::histogram::Histogram;
use schwann::{Description, Input, Model, Outputs, Tensor, Value};
use schwann_queue::Queue;

use crate::metrics::ModelMetrics;
use crate::{Failure, blocking};
use inputs::Answering;
pub use inputs::{Purpose, Row};

/// The most texts or images in a request, as at OpenAI.
pub const MAX_INPUTS: usize = 2048;

pub struct Batched {
    pub model: Arc<Model>,
    pub description: Description,
    /// Whether tensors are joined along the first axis.
    pub joins: bool,
    inputs: Arc<Queue<Answering>>,
    input_tokens: Counter,
    company: Histogram,
}

pub struct Answers {
    /// One for each input.
    pub rows: Vec<Row>,
    pub tokens: usize,
}

impl Batched {
    pub fn new(model: Arc<Model>, metrics: &ModelMetrics) -> Self {
        let (description, company) = (model.describe(), metrics.batch_requests.clone());
        let answering = Answering { model: model.clone(), company: company.clone() };
        Self {
            inputs: Queue::new(answering, description.replicas * description.stages),
            input_tokens: metrics.input_tokens.clone(),
            joins: schwann::internal::joined_rows(&model) > 1,
            description,
            company,
            model,
        }
    }

    pub async fn run(&self, inputs: Vec<(String, Tensor)>) -> Result<Outputs, Failure> {
        let mut pending = self.model.submit(inputs.into_iter().map(|(name, tensor)| (name, Value::Tensor(tensor))));
        let outputs = (&mut pending).await?;
        self.company.observe(schwann::internal::company(&pending) as f64);
        Ok(outputs)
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
