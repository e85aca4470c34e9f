//! Leaves a gap after rows that would lie whole pages apart. A kernel reads several rows side by
//! side, and those would all compete for the same sets of the caches.

use schwann_ir::{Node, Op, Type, Value};

use super::Lowering;
use crate::Side;

const PAGE: usize = 4096;
const LINE: usize = 64;
/// After a shorter row, a gap would waste too much.
const SHORTEST_ROW: usize = 16 * LINE;
/// Attention gets its operands through at most a slice, a reshape and a transpose.
const VIEWS_BEFORE_ATTENTION: usize = 3;

impl Lowering<'_> {
    /// The elements to leave free after each row of `ty` in `order`, where the rows that are read
    /// together lie a `step` apart.
    pub(super) fn gap(&self, ty: &Type, order: &[usize], step: usize) -> usize {
        let len = order
            .last()
            .and_then(|&axis| ty.shape[axis].as_size())
            .unwrap_or(0);
        let row = len.wrapping_mul(ty.dtype.size());
        let is_crowded = self.side == Side::Cpu
            && row >= SHORTEST_ROW
            && row.wrapping_mul(step).is_multiple_of(PAGE);
        if is_crowded {
            LINE / ty.dtype.size()
        } else {
            0
        }
    }

    /// The gap that the readers of `value` want.
    pub(super) fn gap_for_readers(&self, value: Value, order: &[usize]) -> usize {
        let (ty, Some(&axis)) = (self.graph.ty(value), order.last()) else {
            return 0;
        };
        let step = |reader: &Node| match &reader.op {
            Op::Conv(conv) => conv
                .strides
                .last()
                .copied()
                .filter(|_| reader.operands[0] == value && axis == 1),
            _ if axis + 1 != ty.rank() => None,
            Op::MatMul(_) => (reader.operands[0] == value).then_some(1),
            _ => self
                .leads_to_attention(reader, VIEWS_BEFORE_ATTENTION)
                .then_some(1),
        };
        let steps = self
            .uses
            .readers(value)
            .iter()
            .filter_map(|reader| step(reader));
        steps
            .map(|step| self.gap(ty, order, step))
            .max()
            .unwrap_or(0)
    }

    fn leads_to_attention(&self, node: &Node, views: usize) -> bool {
        match node.op {
            Op::Attention(_) => true,
            Op::Slice(_) | Op::Reshape(_) | Op::Transpose(_) if views > 0 => self
                .uses
                .readers(node.results[0])
                .iter()
                .any(|reader| self.leads_to_attention(reader, views - 1)),
            _ => false,
        }
    }
}
