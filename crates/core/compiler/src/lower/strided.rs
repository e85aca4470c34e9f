//! The default lowering of a node: one step, on operands in whatever layouts they have.

use schwann_ir::ops::{self, Reduction, ScanReduction, Update};
use schwann_ir::{Dim, Node, Op};
use schwann_plan::{Compute, View, row_major, with_innermost};

use super::SegmentBuilder;

impl SegmentBuilder<'_> {
    /// Lowers `node` to the [`Compute`] of its name, and makes no copies of its operands.
    ///
    /// # Panics
    /// If there is no such step, so that no back end may claim to support the node.
    pub fn lower_strided(&mut self, node: &Node) -> View {
        let compute = match &node.op {
            Op::Gather(gather) => return self.gather(node, gather.axis),
            Op::Scatter(scatter) => return self.scatter(node, scatter),
            Op::Scan(scan) => {
                let reduction = match scan.reduction {
                    ScanReduction::Sum => Reduction::Sum,
                    ScanReduction::Product => Reduction::Product,
                    ScanReduction::LogSumExp => unreachable!("no step computes `{}`", node.op),
                };
                return self.along_axis(node, scan.axis, Compute::Scan(reduction));
            }
            &Op::ArgSort(ops::ArgSort { descending }) => {
                return self.argsort(node, Compute::ArgSort { descending });
            }
            &Op::Dequantize(op) => {
                let order = row_major(self.result_type(node).rank());
                let output = self.destination(node.results[0], &order);
                let operands = self.dequantize_operands(node, &output, op);
                self.emit(Compute::Dequantize(op), operands);
                return output;
            }
            Op::Iota(_) => Compute::Iota,
            Op::SizeValues(sizes) => Compute::Sizes(sizes.values.clone()),
            Op::Random(_) => Compute::Random,
            Op::Softmax(_) => Compute::Softmax,
            Op::Hadamard(_) => Compute::Hadamard,
            Op::Norm(norm) => Compute::Norm(norm.clone()),
            &Op::NormBackward(ops::NormBackward { centered, eps }) => {
                Compute::NormBackward(ops::Norm { centered, eps })
            }
            Op::CrossEntropy(_) => Compute::CrossEntropy,
            Op::Attention(attention) => Compute::Attention(attention.clone()),
            Op::AttentionBackward(backward) => Compute::AttentionBackward(backward.of.clone()),
            Op::NonMaxSuppression(_) => Compute::NonMaxSuppression,
            other => unreachable!("no step computes `{other}`"),
        };
        let mut operands = self.strided_operands(node);
        if matches!(compute, Compute::Norm(_) | Compute::NormBackward(_)) {
            for view in &mut operands[1..] {
                *view = view.broadcast(&self.result_type(node).shape);
            }
        }
        self.emit(compute, operands)
    }

    /// A destination for the result of `node`, and then its operands as they are.
    pub fn strided_operands(&mut self, node: &Node) -> Vec<View> {
        let order = row_major(self.result_type(node).rank());
        let mut operands = vec![self.destination(node.results[0], &order)];
        operands.extend(node.operands.iter().map(|&operand| self.view(operand)));
        operands
    }

    /// The operands of [`Compute::Dequantize`] for `node`, whose result goes to `output`.
    pub fn dequantize_operands(
        &mut self,
        node: &Node,
        output: &View,
        op: ops::Dequantize,
    ) -> Vec<View> {
        let codes = self.operand(node, 0);
        let rank = output.rank();
        let block_len = op.block_len(&codes.shape[rank]);
        let blocks = output.split(rank - 1, &codes.shape[rank - 1], &block_len);
        let scales = self.operand(node, 1).insert(rank, &Dim::ONE, Dim::ZERO);
        let zero_points = self.operand(node, 2).insert(rank, &Dim::ONE, Dim::ZERO);
        vec![blocks, codes, scales, zero_points]
    }

    /// Lowers `node` to the reference evaluator, on dense operands.
    pub(super) fn lower_reference(&mut self, node: &Node) -> View {
        let mut operands = vec![self.dense_destination(node.results[0])];
        let mut types = Vec::new();
        for &operand in &node.operands {
            let view = self.view(operand);
            operands.push(self.densify(&view));
            types.push(self.graph().ty(operand).clone());
        }
        let compute = Compute::Reference {
            op: node.op.clone(),
            operands: types,
        };
        self.emit(compute, operands)
    }

    /// A step that goes along `axis` of its one operand and of its result.
    fn along_axis(&mut self, node: &Node, axis: usize, compute: Compute) -> View {
        let x = self.operand(node, 0);
        let output = self.destination(node.results[0], &x.order());
        let axes = with_innermost(&row_major(x.rank()), axis);
        self.emit(compute, vec![output.select(&axes), x.select(&axes)]);
        output
    }

    /// A sort. If only the start of each row's order is read, it is a top-k, and gives only that.
    fn argsort(&mut self, node: &Node, compute: Compute) -> View {
        let axis = self.result_type(node).rank() - 1;
        if let Some(reader) = self.uses.sole_reader(node.results[0])
            && let Op::Slice(slice) = &reader.op
            && slice.axis == axis
            && slice.start.is(0)
            && slice.step == 1
            && self.is_frozen(reader.results[0]) == self.is_frozen(node.results[0])
        {
            let x = self.operand(node, 0);
            let output = self.destination(reader.results[0], &x.order());
            return self.emit(compute, vec![output, x]);
        }
        self.along_axis(node, axis, compute)
    }

    fn scatter(&mut self, node: &Node, scatter: &ops::Scatter) -> View {
        let data = self.operand(node, 0);
        let indices = self.operand(node, 1);
        let updates = self.operand(node, 2);
        let result = node.results[0];
        // State, such as a KV cache, is updated in place.
        if self.context.state.contains_key(&result) {
            self.destinations.insert(result, data.clone());
        }
        let output = self.destination(result, &row_major(data.rank()));
        self.copy(&output, &data);

        let reduction = match scatter.update {
            Update::Replace => None,
            Update::Add => Some(Reduction::Sum),
            Update::Mul => Some(Reduction::Product),
            Update::Max => Some(Reduction::Max),
            Update::Min => Some(Reduction::Min),
        };
        let mut axes = row_major(data.rank());
        axes[..=scatter.axis].rotate_right(1);
        let operands = vec![output.select(&axes), indices, updates.select(&axes)];
        self.emit(Compute::Scatter(reduction), operands);
        output
    }

    fn gather(&mut self, node: &Node, axis: usize) -> View {
        let x = self.operand(node, 0);
        let mut indices = self.operand(node, 1);
        let output = self.destination(node.results[0], &row_major(self.result_type(node).rank()));
        // Each axis of the output comes from the table or the indices. The other one is broadcast.
        let index_axes = axis..axis + indices.rank();
        let mut table = x.select(&with_innermost(&row_major(x.rank()), axis));
        for (axis, size) in output.shape.iter().enumerate() {
            if index_axes.contains(&axis) {
                table = table.insert(axis, size, Dim::ZERO);
            } else {
                indices = indices.insert(axis, size, Dim::ZERO);
            }
        }
        self.emit(Compute::Gather, vec![output, table, indices])
    }
}
