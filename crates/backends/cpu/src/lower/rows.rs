//! Lowers reductions, norms and attention, whose kernels read contiguous rows.

use schwann_ir::{DType, Dim, Node, Type, Value, ops};
use schwann_plan::{Compute, Format, Reduce, View, row_major, with_innermost};

use super::Lowering;
use crate::attention::PagedAttention;

impl Lowering<'_, '_> {
    /// A step that works on the last axis of its first operand, and broadcasts the others.
    pub(super) fn rows(&mut self, node: &Node, compute: Compute) -> View {
        let order = row_major(self.builder.result_type(node).rank());
        let mut operands = vec![self.builder.destination_with_rows(node.results[0], &order)];
        operands.extend(self.row_operands(node));
        self.builder.emit(compute, operands)
    }

    /// The operands of `node` with contiguous rows, in the shape of its result.
    pub(super) fn row_operands(&mut self, node: &Node) -> Vec<View> {
        let shape = &self.builder.result_type(node).shape;
        let mut operands = Vec::new();
        for index in 0..node.operands.len() {
            let view = self.builder.operand(node, index);
            let view = self.builder.with_contiguous(&view, view.rank() - 1);
            operands.push(view.broadcast(shape));
        }
        operands
    }

    pub(super) fn attention(&mut self, node: &Node, attention: &ops::Attention) -> View {
        const QUERIES: usize = 0;
        let bias = 3 + attention.sequences.tables();
        let order = row_major(self.builder.result_type(node).rank());
        let mut operands = vec![self.builder.destination_with_rows(node.results[0], &order)];
        for index in 0..node.operands.len() {
            let mut view = self.builder.operand(node, index);
            // The kernel packs keys and values of `f32` from any layout.
            if index == QUERIES || index == bias || view.dtype == DType::BF16 {
                view = self.builder.with_contiguous(&view, view.rank() - 1);
            }
            operands.push(view);
        }
        self.builder
            .emit(Compute::Attention(attention.clone()), operands)
    }

    /// Two steps, so that the keys of one query can be divided among threads.
    pub(super) fn paged_attention(&mut self, node: &Node, attention: &ops::Attention) -> View {
        const KEYS: usize = 1;
        const PAGE_TABLE: usize = 5;
        let tables = 3..=PAGE_TABLE;
        let mut inputs = Vec::new();
        for index in 0..node.operands.len() {
            let mut view = self.builder.operand(node, index);
            if !tables.contains(&index) {
                view = self.builder.with_contiguous(&view, view.rank() - 1);
            }
            inputs.push(view);
        }
        let result = self.builder.result_type(node);
        let table = &inputs[PAGE_TABLE].shape;
        let capacity = &table[1] * &inputs[KEYS].shape[result.rank() - 1];
        let shape = PagedAttention::partials_shape(&result.shape, &table[0], &capacity);
        // As integers, since a search for NaN must not look at the rows that stay unused.
        let partials = self.builder.temporary(&Type::new(DType::I32, shape));
        let compute = Compute::PagedAttention {
            op: attention.clone(),
            may_round: self.builder.precision().weighted != Format::F32,
        };
        inputs.insert(0, partials.clone());
        self.builder.emit(compute, inputs);

        let order = row_major(result.rank());
        let output = self.builder.destination_with_rows(node.results[0], &order);
        let combine = Compute::AttentionCombine(attention.empty_rows);
        self.builder.emit(combine, vec![output, partials])
    }

    pub(super) fn quantize_cache_rows(&mut self, node: &Node) -> View {
        let x = self.builder.operand(node, 0);
        let x = self.builder.with_contiguous(&x, x.rank() - 1);
        let order = row_major(x.rank());
        let output = self.builder.destination_with_rows(node.results[0], &order);
        self.builder.emit(Compute::QuantizeRows, vec![output, x])
    }

    /// The gradients get the layout of the queries, so that joining their heads needs no copy.
    pub(super) fn attention_backward(&mut self, node: &Node, attention: &ops::Attention) -> View {
        let queries = self.builder.operand(node, 1);
        let last = queries.rank() - 1;
        let order = with_innermost(&queries.order(), last);
        let mut operands = vec![self.builder.destination_with_rows(node.results[0], &order)];
        for index in 0..node.operands.len() {
            let view = self.builder.operand(node, index);
            operands.push(self.builder.with_contiguous(&view, last));
        }
        self.builder
            .emit(Compute::AttentionBackward(attention.clone()), operands)
    }

    /// Reduces `x` to `result`. Vectors run along whichever axis is contiguous, reduced or kept.
    pub fn reduce(&mut self, op: &ops::Reduce, x: &View, result: Value) -> View {
        let is_vectorized = x.dtype == DType::F32;
        let order = if is_vectorized {
            x.order()
        } else {
            row_major(x.rank())
        };
        let (reduced, mut kept): (Vec<usize>, Vec<usize>) =
            order.iter().partition(|axis| op.axes.contains(axis));

        let is_innermost = |&axis: &usize| x.strides[axis].is(1) && !x.shape[axis].is(1);
        if is_vectorized && let Some(index) = kept.iter().rposition(is_innermost) {
            let channels = kept.remove(index);
            let order = with_innermost(&order, channels);
            let output = self.builder.destination_with_rows(result, &order);
            let operands = vec![
                output.select(&[&kept[..], &[channels]].concat()),
                x.select(&[&kept[..], &reduced, &[channels]].concat()),
            ];
            self.builder.emit(Compute::Pool(op.reduction), operands);
            return output;
        }

        let output = self.builder.destination(result, &order);
        let x = x.select(&[&kept[..], &reduced].concat());
        let len = Dim::product(&x.shape[kept.len()..]);
        let mut flat = x.shape[..kept.len()].to_vec();
        flat.push(len.clone());
        // The kernel for floats takes several reduced axes, and the one for integers any stride.
        let terms = match x.reshape(&flat) {
            Some(rows) if is_vectorized => self.builder.with_contiguous(&rows, kept.len()),
            None if is_vectorized => self.builder.with_contiguous(&x, x.rank() - 1),
            Some(rows) => rows,
            None => {
                let rows = self.builder.densify(&x).reshape(&flat);
                rows.expect("a dense view takes any shape")
            }
        };
        let reduce = Reduce::new(op.reduction, x.dtype, len);
        self.builder
            .emit(Compute::Reduce(reduce), vec![output.select(&kept), terms]);
        output
    }
}
