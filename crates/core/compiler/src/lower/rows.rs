//! Lowers reductions, normalizations and attention.

use schwann_cpu::{self as kernels, Formula, Kernel, Sequential, Stencil, Taps};
use schwann_ir::{DType, Dim, Node, ops};

use super::Lowering;
use crate::View;
use crate::view::{row_major, with_innermost};

impl Lowering<'_> {
    /// A kernel that works on the last axis of its first operand, and broadcasts the others.
    pub(super) fn rows(&mut self, node: &Node, kernel: impl Kernel + 'static) -> View {
        let output = self.destination_with_rows(
            node.results[0],
            &row_major(self.graph.ty(node.results[0]).rank()),
        );
        let operands = [vec![output], self.row_operands(node)].concat();
        self.emit(kernel, operands)
    }

    /// With contiguous rows, in the shape of the result.
    pub(super) fn row_operands(&mut self, node: &Node) -> Vec<View> {
        let operand = |index| {
            let view = self.operand(node, index);
            self.with_contiguous(&view, view.rank() - 1)
                .broadcast(&self.graph.ty(node.results[0]).shape)
        };
        (0..node.operands.len()).map(operand).collect()
    }

    pub(super) fn attention(&mut self, node: &Node, attention: &ops::Attention) -> View {
        let rank = self.graph.ty(node.results[0]).rank();
        let mut operands = vec![self.destination_with_rows(node.results[0], &row_major(rank))];
        for index in 0..node.operands.len() {
            let view = self.operand(node, index);
            // The kernel packs keys and values of `f32` from any layout.
            let is_read_in_place = index == 0
                || index == 3 + attention.sequences.tables()
                || view.dtype == DType::BF16;
            operands.push(if is_read_in_place {
                self.with_contiguous(&view, view.rank() - 1)
            } else {
                view
            });
        }
        self.emit(kernels::Attention(attention.clone()), operands)
    }

    /// The gradients lie as the queries do, so that joining their heads again needs no copy.
    pub(super) fn attention_backward(&mut self, node: &Node, attention: &ops::Attention) -> View {
        let queries = self.operand(node, 1);
        let rows = queries.rank() - 1;
        let mut operands = vec![
            self.destination_with_rows(node.results[0], &with_innermost(&queries.order(), rows)),
        ];
        for index in 0..node.operands.len() {
            let view = self.operand(node, index);
            operands.push(self.with_contiguous(&view, rows));
        }
        self.emit(kernels::AttentionBackward(attention.clone()), operands)
    }

    /// A kernel that goes along `axis` of its operand and of its result.
    pub(super) fn along(&mut self, node: &Node, axis: usize, kernel: Sequential) -> View {
        let x = self.operand(node, 0);
        let output = self.destination(node.results[0], &x.order());
        let axes = with_innermost(&row_major(x.rank()), axis);
        self.emit(kernel, vec![output.select(&axes), x.select(&axes)]);
        output
    }

    /// A reduction of integers or booleans.
    pub(super) fn fold(&mut self, node: &Node, reduce: &ops::Reduce) -> View {
        let x = self.operand(node, 0);
        let kept: Vec<usize> = (0..x.rank())
            .filter(|axis| !reduce.axes.contains(axis))
            .collect();
        let output = self.destination(node.results[0], &row_major(x.rank()));
        let x = x.select(&[&kept[..], &reduce.axes].concat());
        let flat = [
            &x.shape[..kept.len()],
            &[Dim::product(&x.shape[kept.len()..])],
        ]
        .concat();
        let lines = x
            .reshape(&flat)
            .or_else(|| self.densify(&x).reshape(&flat))
            .expect("a dense view takes any shape");
        self.emit(
            Sequential::Reduce(reduce.reduction),
            vec![output.select(&kept), lines],
        );
        output
    }

    /// Vectors run along whichever axis is contiguous, whether it is reduced or kept.
    pub(super) fn reduce(&mut self, node: &Node, reduce: &ops::Reduce) -> View {
        let x = self.operand(node, 0);
        let order = x.order();
        let (reduced, kept): (Vec<usize>, Vec<usize>) =
            order.iter().partition(|axis| reduce.axes.contains(axis));
        let is_unit = |axis: &usize| x.strides[*axis].is(1) && !x.shape[*axis].is(1);

        if let Some(columns) = kept.iter().copied().rfind(is_unit) {
            let output =
                self.destination_with_rows(node.results[0], &with_innermost(&order, columns));
            let points: Vec<usize> = kept.into_iter().filter(|&axis| axis != columns).collect();
            let operands = vec![
                output.select(&[&points[..], &[columns]].concat()),
                x.select(&[points, reduced, vec![columns]].concat()),
            ];
            self.emit(
                Stencil::new(Taps::Reduced(reduce.reduction), &Formula::default()),
                operands,
            );
            return output;
        }

        let output = self.destination(node.results[0], &order);
        let x = x.select(&[&kept[..], &reduced].concat());
        let flat = [
            &x.shape[..kept.len()],
            &[Dim::product(&x.shape[kept.len()..])],
        ]
        .concat();
        let x = x.reshape(&flat).unwrap_or(x);
        let x = self.with_contiguous(&x, x.rank() - 1);
        self.emit(
            kernels::Reduce(reduce.reduction),
            vec![output.select(&kept), x],
        );
        output
    }
}
