//! Pads the leading dimension of a temporary, where the back end asks for that.
//!
//! A kernel reads several rows side by side. If those lay a multiple of 4 KiB apart, they would
//! compete for the same sets of a CPU's caches.

use schwann_ir::{Node, Op, Type, Value};

use super::SegmentBuilder;

/// Attention gets its operands through at most a slice, a reshape and a transpose.
const VIEWS_BEFORE_ATTENTION: usize = 3;

impl SegmentBuilder<'_> {
    /// The elements to leave free after each row of `ty` in `order`, where a kernel reads rows that
    /// lie `rows_apart` side by side.
    pub fn row_padding(&self, ty: &Type, order: &[usize], rows_apart: usize) -> usize {
        let Some(len) = order.last().and_then(|&axis| ty.shape[axis].as_size()) else {
            return 0;
        };
        let row_bytes = len.wrapping_mul(ty.dtype.size());
        self.backend().row_padding(row_bytes, rows_apart) / ty.dtype.size()
    }

    /// The padding that the readers of `value` want, if it is stored in `order`.
    pub(super) fn padding_for_readers(&self, value: Value, order: &[usize]) -> usize {
        let ty = self.graph().ty(value);
        let Some(&axis) = order.last() else {
            return 0;
        };
        let mut padding = 0;
        for reader in self.uses.readers(value) {
            let is_left = reader.operands[0] == value;
            let rows_apart = match &reader.op {
                Op::Conv(conv) => conv
                    .strides
                    .last()
                    .copied()
                    .filter(|_| is_left && axis == 1),
                _ if axis + 1 != ty.rank() => None,
                Op::MatMul(_) => is_left.then_some(1),
                _ if self.leads_to_attention(reader, VIEWS_BEFORE_ATTENTION) => Some(1),
                _ => None,
            };
            if let Some(rows_apart) = rows_apart {
                padding = padding.max(self.row_padding(ty, order, rows_apart));
            }
        }
        padding
    }

    /// Whether `node` is attention, or reaches it through at most so many `views`.
    fn leads_to_attention(&self, node: &Node, views: usize) -> bool {
        match node.op {
            Op::Attention(_) => true,
            Op::Slice(_) | Op::Reshape(_) | Op::Transpose(_) if views > 0 => {
                let mut readers = self.uses.readers(node.results[0]).iter();
                readers.any(|reader| self.leads_to_attention(reader, views - 1))
            }
            _ => false,
        }
    }
}
