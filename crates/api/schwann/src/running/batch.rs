//! The inputs or outputs of a run, as rows that can be sliced and concatenated.

use std::ops::Range;

use schwann_ir::Name;

use crate::{Outputs, Tensor, Value};

/// Named tensors that have the same number of rows, at least one.
#[derive(Clone)]
pub(super) struct Batch(pub Vec<(Name, Tensor)>);

impl Batch {
    pub(super) fn rows(&self) -> usize {
        self.0[0].1.shape()[0]
    }

    /// Whether the two batches have the same types and shapes, but for the number of rows.
    pub(super) fn is_like(&self, other: &Self) -> bool {
        let mut pairs = self.0.iter().zip(&other.0);
        pairs.all(|((_, a), (_, b))| a.dtype() == b.dtype() && a.shape()[1..] == b.shape()[1..])
    }

    /// Some of the rows, without a copy.
    pub(super) fn slice(&self, rows: Range<usize>) -> Self {
        let slices = self.0.iter().map(|(name, tensor)| {
            let slice = tensor.slice_rows(rows.clone());
            (name.clone(), slice.expect("the batch has these rows"))
        });
        Self(slices.collect())
    }

    /// The rows of all `parts`, of which there is at least one, and which are
    /// [alike](Self::is_like).
    pub(super) fn concat(parts: &[Self]) -> Self {
        let tensors = parts[0].0.iter().enumerate().map(|(index, (name, _))| {
            let whole = Tensor::concat_rows(parts.iter().map(|part| &part.0[index].1));
            (name.clone(), whole.expect("the parts are alike"))
        });
        Self(tensors.collect())
    }

    /// The batch with its first row repeated until it has `rows`. A real row is sure to be a valid
    /// input.
    pub(super) fn padded(self, rows: usize) -> Self {
        let padding = rows.saturating_sub(self.rows());
        if padding == 0 {
            return self;
        }
        let first = self.slice(0..1);
        let mut parts = vec![self];
        parts.resize(1 + padding, first);
        Self::concat(&parts)
    }

    pub(super) fn into_values(self) -> Vec<(Name, Value)> {
        let tensors = self.0.into_iter();
        tensors
            .map(|(name, tensor)| (name, Value::Tensor(tensor)))
            .collect()
    }
}

/// Only for a model whose rows are independent: all its outputs are tensors with a row for each
/// input row.
impl From<Outputs> for Batch {
    fn from(outputs: Outputs) -> Self {
        Self(
            outputs
                .tensors()
                .map(|(name, tensor)| (name.into(), tensor.clone()))
                .collect(),
        )
    }
}

impl From<Batch> for Outputs {
    fn from(batch: Batch) -> Self {
        Self(batch.into_values())
    }
}
