//! The models that answer in one run, behind queues that put requests together.
//!
//! A large request is cut into jobs that queue one at a time, so it takes turns with the others.

mod inputs;
mod rows;

use std::sync::Arc;

use bytes::Bytes;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::histogram::Histogram;
use schwann::queue::Queue;
use schwann::{Description, Input, Model, Tensor, Value};
use schwann_data::Picture;

use crate::budget::Budgets;
use crate::metrics::ModelMetrics;
use crate::{Failure, blocking};
use inputs::Answering;
pub use inputs::{Purpose, Row};

/// The most texts or images in a request, as at OpenAI.
pub const MAX_INPUTS: usize = 2048;
/// As in JPEG and GIF. Resizing takes memory and time by the length of a side, however few pixels a
/// strip has.
const MAX_SIDE: usize = 65_535;

pub type Tensors = Vec<(String, Tensor)>;

pub struct Batched {
    pub model: Arc<Model>,
    pub description: Description,
    /// Whether tensors are joined along the first axis.
    pub joins: bool,
    inputs: Arc<Queue<Answering>>,
    budgets: Arc<Budgets>,
    input_tokens: Counter,
    company: Histogram,
}

/// The texts or images of a request.
pub trait Inputs: ExactSizeIterator<Item = Input> + Send + 'static {}

impl<T: ExactSizeIterator<Item = Input> + Send + 'static> Inputs for T {}

pub struct Answers {
    /// One for each input.
    pub rows: Vec<Row>,
    pub tokens: usize,
}

impl Batched {
    pub fn new(model: Arc<Model>, budgets: Arc<Budgets>, metrics: &ModelMetrics) -> Self {
        let description = model.describe();
        let company = metrics.batch_requests.clone();
        let answering = Answering {
            model: model.clone(),
            company: company.clone(),
        };
        Self {
            inputs: Queue::new(answering, description.replicas * description.stages),
            input_tokens: metrics.input_tokens.clone(),
            joins: schwann::internal::joined_rows(&model) > 1,
            budgets,
            description,
            company,
            model,
        }
    }

    async fn run_whole(&self, inputs: Tensors) -> Result<Tensors, Failure> {
        let mut pending = self.model.submit(
            inputs
                .into_iter()
                .map(|(name, tensor)| (name, Value::Tensor(tensor))),
        );
        let outputs = (&mut pending).await?;
        self.company
            .observe(schwann::internal::company(&pending) as f64);
        Ok(outputs
            .tensors()
            .map(|(name, tensor)| (name.into(), tensor.clone()))
            .collect())
    }

    /// `texts` is read a job at a time.
    pub async fn answer(&self, purpose: Purpose, texts: impl Inputs) -> Result<Answers, Failure> {
        self.answer_in_jobs(purpose, texts, 0).await
    }

    /// Refuses all `files` if one claims too many pixels, before any is decoded.
    pub async fn answer_images(
        &self,
        purpose: Purpose,
        files: Vec<Bytes>,
    ) -> Result<Answers, Failure> {
        let headers = files.clone();
        // What is wrong with a file is told when it is decoded.
        let read = move || {
            Vec::from_iter(
                headers
                    .iter()
                    .map(|file| Picture::sides(file).unwrap_or_default()),
            )
        };
        let limit = self.budgets.images.size();
        let mut largest = 0;
        for (place, [width, height]) in blocking(read).await.into_iter().enumerate() {
            let pixels = width * height;
            if pixels > limit {
                return Err(Failure::invalid(format!(
                    "input {place} has {pixels} pixels, but the limit is {limit}; scale it down, or raise `--max-pixels`"
                )));
            }
            if width.max(height) > MAX_SIDE {
                return Err(Failure::invalid(format!(
                    "input {place} has {width}x{height} pixels, but the limit is {MAX_SIDE} along a side; crop it"
                )));
            }
            largest = largest.max(pixels);
        }
        self.answer_in_jobs(purpose, files.into_iter().map(Input::image), largest)
            .await
    }

    /// `pixels` are those of the largest input. A job decodes one input at a time.
    async fn answer_in_jobs(
        &self,
        purpose: Purpose,
        inputs: impl Inputs,
        pixels: usize,
    ) -> Result<Answers, Failure> {
        let budget = &self.budgets.images;
        let job_size = if budget.is_large(pixels) {
            1
        } else {
            usize::MAX
        };
        let mut answers = Answers {
            rows: Vec::new(),
            tokens: 0,
        };
        let mut rest = inputs.enumerate();
        while rest.len() > 0 {
            let model = self.model.clone();
            let permit = budget.acquire(pixels).await;
            let prepare = move || {
                let job = inputs::Job::take(&model, purpose, rest.by_ref().take(job_size));
                drop(permit);
                (job, rest)
            };
            let (job, later) = blocking(prepare).await;
            let job = job?;
            rest = later;
            answers.tokens += job.tokens();
            self.input_tokens.inc_by(job.tokens() as u64);
            answers.rows.extend(self.inputs.submit(job).await?);
        }
        Ok(answers)
    }
}
