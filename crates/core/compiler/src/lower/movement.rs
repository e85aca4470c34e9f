//! Lowers the operators that only name or move memory. Most become a view, and need no step.

use schwann_ir::ops::Pad;
use schwann_ir::{Dim, Node, Op};
use schwann_plan::{Storage, View, row_major, surviving_axis, with_innermost};

use super::SegmentBuilder;

impl SegmentBuilder<'_> {
    pub(super) fn lower_movement(&mut self, node: &Node) -> View {
        let ty = self.result_type(node);
        match &node.op {
            Op::Const(constant) => self.constant(constant.value.clone()),
            Op::Param(param) if param.frozen => {
                self.buffer(Storage::Weight(param.name.clone()), ty)
            }
            Op::Param(param) => {
                self.buffer(Storage::State(self.context.variables[&param.name]), ty)
            }
            Op::Detach(_) => {
                // Activations are recomputed from here, and must not keep the first copies alive.
                self.clear_caches();
                self.operand(node, 0)
            }
            Op::CopyToParallelRegion(_) => self.operand(node, 0),
            Op::Reinterpret(_) => View {
                dtype: ty.dtype,
                ..self.operand(node, 0)
            },
            Op::Reshape(_) => self.reshape(node),
            Op::Transpose(transpose) => self.operand(node, 0).select(&transpose.perm),
            Op::Broadcast(_) => self.operand(node, 0).broadcast(&ty.shape),
            Op::Slice(slice) => {
                let x = self.operand(node, 0);
                x.slice(slice.axis, &slice.start, &slice.len, slice.step)
            }
            Op::Windows(op) => {
                let x = self.operand(node, 0);
                let count = &ty.shape[op.axis];
                x.windows(op.axis, count, &op.size.into(), op.stride, op.dilation)
            }
            Op::Pad(pad) => self.pad(node, pad),
            Op::Concat(concat) => self.concat(node, concat.axis),
            other => unreachable!("`{other}` does more than move memory"),
        }
    }

    fn reshape(&mut self, node: &Node) -> View {
        let x = self.operand(node, 0);
        let ty = self.result_type(node);
        if let Some(view) = x.reshape(&ty.shape) {
            return view;
        }
        // A gradient is read in two shapes, by the matmuls for the input and for the weight.
        let dense_copy = self.copy_key(&x, &row_major(x.rank()), 0);
        if let Some(view) = self
            .copies
            .get(&dense_copy)
            .and_then(|copy| copy.reshape(&ty.shape))
        {
            return view;
        }
        // A contiguous axis that survives stays contiguous, as the channels of an enlarged image
        // do.
        let contiguous = (0..x.rank()).find(|&axis| x.strides[axis].is(1) && !x.shape[axis].is(1));
        let mut order = row_major(ty.rank());
        if let Some(axis) = contiguous.and_then(|axis| surviving_axis(&x.shape, axis, &ty.shape)) {
            order = with_innermost(&order, axis);
        }
        let mut output = self.destination(node.results[0], &order);
        if output.reshape(&x.shape).is_none() {
            output = self.temporary(ty);
        }
        let reshaped = output
            .reshape(&x.shape)
            .expect("a dense view takes any shape");
        self.copy(&reshaped, &x);
        if reshaped.is_dense() {
            self.copies.insert(dense_copy, reshaped);
        }
        output
    }

    fn pad(&mut self, node: &Node, pad: &Pad) -> View {
        let x = self.operand(node, 0);
        let result = node.results[0];
        let output = self.destination(result, &self.order_for(result, &x.order()));
        // Fill the borders of each axis in turn, within what the earlier axes have left.
        let mut rest = output.clone();
        for axis in 0..x.rank() {
            let end = &pad.before[axis] + &x.shape[axis];
            let front = rest.slice(axis, &Dim::ZERO, &pad.before[axis], 1);
            if pad.before[axis] == pad.after[axis] {
                let both = front.insert(0, &2_i64.into(), &end * &rest.strides[axis]);
                self.fill(&both, pad.fill);
            } else {
                self.fill(&front, pad.fill);
                self.fill(&rest.slice(axis, &end, &pad.after[axis], 1), pad.fill);
            }
            rest = rest.slice(axis, &pad.before[axis], &x.shape[axis], 1);
        }
        self.copy(&rest, &x);
        output
    }

    fn concat(&mut self, node: &Node, axis: usize) -> View {
        let last = self.operand(node, node.operands.len() - 1);
        let result = node.results[0];
        let output = self.destination(result, &self.order_for(result, &last.order()));
        let mut start = Dim::ZERO;
        for index in 0..node.operands.len() {
            let part = self.operand(node, index);
            self.copy(&output.slice(axis, &start, &part.shape[axis], 1), &part);
            start = &start + &part.shape[axis];
        }
        output
    }
}
