//! Slices and concatenates tensors along their first axis.

use std::ops::Range;

use schwann_ir as ir;

use super::Tensor;

impl Tensor {
    /// These `rows` of the first axis, without a copy. None if the tensor does not have them.
    pub fn slice_rows(&self, rows: Range<usize>) -> Option<Self> {
        let (&count, inner) = self.shape().split_first()?;
        if rows.start > rows.end || rows.end > count {
            return None;
        }
        let row_bytes = self.as_bytes().len() / count.max(1);
        let bytes = self
            .0
            .bytes()
            .slice(rows.start * row_bytes..rows.end * row_bytes);
        let shape = [&[rows.len()], inner].concat();
        ir::Tensor::from_bytes(self.dtype(), &shape, bytes)
            .ok()
            .map(Self)
    }

    /// The rows of all `parts`, one after another. None unless there is at least one part, and all
    /// have the same type and the same sizes after their first axis.
    pub fn concat_rows<'a>(parts: impl IntoIterator<Item = &'a Self>) -> Option<Self> {
        let parts: Vec<&Self> = parts.into_iter().collect();
        let first = *parts.first()?;
        let inner = first.shape().get(1..)?;
        let mut rows = 0_usize;
        for part in &parts {
            if part.dtype() != first.dtype() || part.shape().get(1..) != Some(inner) {
                return None;
            }
            rows = rows.checked_add(part.shape()[0])?;
        }
        if parts.len() == 1 {
            return Some(first.clone());
        }
        let bytes: Vec<&[u8]> = parts.into_iter().map(Self::as_bytes).collect();
        let shape = [&[rows], inner].concat();
        Self::from_bytes(first.dtype(), &shape, bytes.concat()).ok()
    }
}
