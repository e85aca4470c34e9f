//! Runs the model on a planned batch, and gives each sequence its logits or its sampled token.

use std::ops::Deref;

use bytes::Bytes;
use schwann_ir::Tensor;

use super::{Scheduled, Scheduler, SchedulerError, SequenceId, padding};
use crate::sampling::head::{self, Method};
use crate::sampling::{Sampled, Sampler};

/// The logits of a sequence's next token.
#[derive(Clone)]
pub struct Logits(Bytes);

impl Deref for Logits {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        bytemuck::cast_slice(&self.0)
    }
}

/// What the model gives for the next token of a sequence.
#[derive(Clone)]
pub enum Prediction {
    /// The logits, for the host to choose from.
    Logits(Logits),
    /// The token that the device has chosen.
    Sampled(Sampled),
}

fn mismatch() -> SchedulerError {
    SchedulerError::Run("the model's logits do not match its vocabulary".into())
}

impl Scheduler {
    /// Runs the model on `batch`, whose sequences have their pages. Returns a prediction for each
    /// row of logits, but none for a sequence whose sampler the device could not serve. That
    /// sequence's last token stays uncomputed.
    pub(super) fn run_model(
        &mut self,
        batch: Vec<Scheduled>,
    ) -> Result<Vec<(SequenceId, Prediction)>, SchedulerError> {
        if batch.is_empty() {
            return Ok(Vec::new());
        }
        let (mut inputs, row_count) = self.inputs(&batch);
        let mut methods = Vec::with_capacity(row_count);
        let mut whole_rows = Vec::new();
        for scheduled in &batch {
            for _ in 0..scheduled.logit_rows {
                let method = scheduled.sampler.as_ref().and_then(Sampler::method);
                if method.is_none() {
                    whole_rows.push(methods.len() as i64);
                }
                methods.push(method);
            }
        }
        let mut downloaded_rows = row_count;
        if self.has_sampling_head() {
            downloaded_rows = padding::bucket(whole_rows.len()).min(row_count);
            whole_rows.resize(downloaded_rows, 0);
            methods.resize_with(row_count, || None);
            inputs.extend(head::inputs(&methods, whole_rows));
        }

        let page_copies = std::mem::take(&mut self.page_copies);
        let outputs = (self.forward)(inputs, &mut self.kv_cache.tensors(), &page_copies)
            .map_err(SchedulerError::Run)?;
        let (logits, others) = outputs.split_first().ok_or_else(mismatch)?;
        let logits = self.checked_logits(logits, downloaded_rows)?;
        let head = head::Outputs::new(others);
        Ok(self.advance(batch, &methods, logits, head.as_ref()))
    }

    fn checked_logits(&self, logits: &Tensor, rows: usize) -> Result<Bytes, SchedulerError> {
        if logits.shape() != [rows, self.model_config.vocab_size] {
            return Err(mismatch());
        }
        let logits = logits.clone().aligned::<f32>().map_err(|_| mismatch())?;
        Ok(logits.into_bytes())
    }

    /// Counts the tokens of `batch` as computed, and deals out the results of its run. `methods`
    /// has an entry for each row, and `logits` a row for each entry that is `None`.
    fn advance(
        &mut self,
        batch: Vec<Scheduled>,
        methods: &[Option<Method>],
        mut logits: Bytes,
        head: Option<&head::Outputs>,
    ) -> Vec<(SequenceId, Prediction)> {
        let row_bytes = self.model_config.vocab_size * size_of::<f32>();
        let mut rows = methods.iter().enumerate();
        let mut predictions = Vec::with_capacity(methods.len());
        for mut scheduled in batch {
            let sequence = self
                .sequences
                .get_mut(&scheduled.id)
                .expect("the sequence has not been removed");
            for (row, method) in rows.by_ref().take(scheduled.logit_rows) {
                let prediction = match method.as_ref().zip(scheduled.sampler.take()) {
                    Some((method, sampler)) => head
                        .and_then(|head| head.sample(row, method, sampler))
                        .map(Prediction::Sampled),
                    None => Some(Prediction::Logits(Logits(logits.split_to(row_bytes)))),
                };
                sequence.needs_logits = prediction.is_none();
                match prediction {
                    Some(prediction) => predictions.push((scheduled.id, prediction)),
                    None => scheduled.tokens -= 1,
                }
            }
            sequence.advance(scheduled.tokens, &mut self.allocator);
        }
        predictions
    }
}
