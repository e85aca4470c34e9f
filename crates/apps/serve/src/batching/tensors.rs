//! Requests of tensors.

use std::ops::Range;
use std::time::{Duration, Instant};

use schwann::{Tensor, Value};

use super::BatchedModel;
use crate::{ApiError, blocking};

/// Parts double in size while they take less than this, which makes the cost of queueing each
/// negligible.
const TIME_SLICE: Duration = Duration::from_millis(50);

type Tensors = Vec<(String, Tensor)>;

impl BatchedModel {
    /// The outputs of the model.
    pub async fn run(&self, inputs: Tensors) -> Result<Tensors, ApiError> {
        let first_shape = inputs.first().map_or(&[][..], |(_, tensor)| tensor.shape());
        let rows = first_shape.first().copied().unwrap_or(0);
        // Each replica or stage should get a full batch.
        let mut size =
            self.model.max_batch_rows() * self.description.replicas * self.description.stages;
        let named = inputs.iter().map(|(name, tensor)| (name, tensor));
        if rows < 2 * size || !self.model.can_split_rows(named) {
            return self.run_whole(inputs).await;
        }
        let mut parts = Vec::new();
        let mut done = 0;
        while done < rows {
            // A short last part could fall below the model's smallest batch.
            let end = if rows - done < 2 * size {
                rows
            } else {
                done + size
            };
            let start = Instant::now();
            parts.push(self.run_whole(slice(&inputs, done..end)).await?);
            if start.elapsed() < TIME_SLICE {
                size *= 2;
            }
            done = end;
        }
        Ok(blocking(move || concat(&parts)).await)
    }

    async fn run_whole(&self, inputs: Tensors) -> Result<Tensors, ApiError> {
        let values = inputs
            .into_iter()
            .map(|(name, tensor)| (name, Value::Tensor(tensor)));
        let outputs = self.finish(self.model.submit(values)).await?;
        Ok(outputs
            .tensors()
            .map(|(name, tensor)| (name.into(), tensor.clone()))
            .collect())
    }
}

fn slice(inputs: &Tensors, rows: Range<usize>) -> Tensors {
    let slices = inputs.iter().map(|(name, tensor)| {
        let slice = tensor.slice_rows(rows.clone());
        (name.clone(), slice.expect("all inputs have the same rows"))
    });
    slices.collect()
}

fn concat(parts: &[Tensors]) -> Tensors {
    let outputs = parts[0].iter().enumerate().map(|(index, (name, _))| {
        let whole = Tensor::concat_rows(parts.iter().map(|part| &part[index].1));
        (
            name.clone(),
            whole.expect("the parts differ only in their rows"),
        )
    });
    outputs.collect()
}
