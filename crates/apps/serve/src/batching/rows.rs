//! Runs a request of many rows in parts, so that it takes turns with the others and needs the
//! memory of one part.

use std::ops::Range;
use std::time::{Duration, Instant};

use schwann::Tensor;

use super::{Batched, Tensors};
use crate::{Failure, blocking};

/// Parts double in size while they take less than this, which makes the cost of a turn negligible.
const TURN: Duration = Duration::from_millis(50);

impl Batched {
    /// The outputs of the model.
    pub async fn run(&self, inputs: Tensors) -> Result<Tensors, Failure> {
        let rows = inputs
            .first()
            .and_then(|(_, tensor)| tensor.shape().first())
            .copied()
            .unwrap_or(0);
        // Each replica or stage should get a full run.
        let mut size = schwann::internal::joined_rows(&self.model)
            * self.description.replicas
            * self.description.stages;
        if rows < 2 * size || !schwann::internal::rows_are_independent(&self.model, &inputs) {
            return self.run_whole(inputs).await;
        }
        let mut parts = Vec::new();
        let mut done = 0;
        while done < rows {
            // A short last part could fall below the model's least batch.
            let end = if rows - done < 2 * size {
                rows
            } else {
                done + size
            };
            let part = inputs
                .iter()
                .map(|(name, tensor)| Ok((name.clone(), take(tensor, done..end)?)));
            let part = part.collect::<Result<_, Failure>>()?;
            let start = Instant::now();
            parts.push(self.run_whole(part).await?);
            if start.elapsed() < TURN {
                size *= 2;
            }
            done = end;
        }
        blocking(move || join(&parts)).await
    }
}

/// Some rows of a tensor, which share its memory.
struct Rows {
    tensor: Tensor,
    bytes: Range<usize>,
}

impl AsRef<[u8]> for Rows {
    fn as_ref(&self) -> &[u8] {
        &self.tensor.as_bytes()[self.bytes.clone()]
    }
}

fn take(tensor: &Tensor, rows: Range<usize>) -> Result<Tensor, schwann::Error> {
    let width = tensor.as_bytes().len() / tensor.shape()[0];
    let shape = [&[rows.len()], &tensor.shape()[1..]].concat();
    let bytes = rows.start * width..rows.end * width;
    Tensor::from_bytes(
        tensor.dtype(),
        &shape,
        Rows {
            tensor: tensor.clone(),
            bytes,
        },
    )
}

fn join(parts: &[Tensors]) -> Result<Tensors, Failure> {
    let mut outputs = Vec::new();
    for (place, (name, first)) in parts[0].iter().enumerate() {
        let tensors = || parts.iter().map(|part| &part[place].1);
        let mut shape = first.shape().to_vec();
        shape[0] = tensors().map(|tensor| tensor.shape()[0]).sum();
        let bytes = tensors().map(Tensor::as_bytes).collect::<Vec<_>>().concat();
        outputs.push((
            name.clone(),
            Tensor::from_bytes(first.dtype(), &shape, bytes)?,
        ));
    }
    Ok(outputs)
}
