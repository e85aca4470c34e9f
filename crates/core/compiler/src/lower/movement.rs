//! Lowers the operators that move elements and cannot always be views.

use schwann_cpu::{Gather, Scatter};
use schwann_ir::ops::{self, Pad, Reduction, Update};
use schwann_ir::{Dim, Node, Tensor};

use super::Lowering;
use crate::view::{row_major, surviving_axis, with_innermost};
use crate::{Shader, Storage, View};

impl Lowering<'_> {
    pub(super) fn reshape(&mut self, node: &Node) -> View {
        let x = self.operand(node, 0);
        let ty = self.graph.ty(node.results[0]);
        x.reshape(&ty.shape).unwrap_or_else(|| {
            // An axis that is contiguous and survives stays so, as the channels do when an image is
            // enlarged.
            let contiguous =
                (0..x.rank()).find(|&axis| x.strides[axis].is(1) && !x.shape[axis].is(1));
            let survivor = contiguous.and_then(|axis| surviving_axis(&x.shape, axis, &ty.shape));
            let dense = row_major(ty.rank());
            let order = survivor.map_or(dense.clone(), |axis| with_innermost(&dense, axis));
            let placed = Some(self.destination(node.results[0], &order))
                .filter(|placed| placed.reshape(&x.shape).is_some());
            let output = placed.unwrap_or_else(|| self.temporary(ty, &dense));
            self.copy(
                &output
                    .reshape(&x.shape)
                    .expect("a dense view takes any shape"),
                &x,
            );
            output
        })
    }

    pub(super) fn pad(&mut self, node: &Node, pad: &Pad) -> View {
        let x = self.operand(node, 0);
        let result = node.results[0];
        let output = self.destination(result, &self.order_for(result, &x.order()));
        // Fill the borders of each axis in turn, within what the earlier axes have left.
        let mut rest = output.clone();
        for axis in 0..x.rank() {
            let end = &pad.before[axis] + &x.shape[axis];
            let front = rest.slice(axis, &Dim::ZERO, &pad.before[axis], 1);
            if pad.before[axis] == pad.after[axis] {
                self.fill(
                    &front.insert(0, &2_i64.into(), &end * &rest.strides[axis]),
                    pad.fill,
                );
            } else {
                self.fill(&front, pad.fill);
                self.fill(&rest.slice(axis, &end, &pad.after[axis], 1), pad.fill);
            }
            rest = rest.slice(axis, &pad.before[axis], &x.shape[axis], 1);
        }
        self.copy(&rest, &x);
        output
    }

    pub(super) fn fill(&mut self, view: &View, value: f64) {
        let scalar = Tensor::from_floats(view.dtype, &[], [value]);
        let scalar = self.whole(Storage::Constant(scalar.clone()), &scalar.ty());
        self.copy(view, &scalar.broadcast(&view.shape));
    }

    pub(super) fn concat(&mut self, node: &Node, axis: usize) -> View {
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

    pub(super) fn scatter(
        &mut self,
        node: &Node,
        &ops::Scatter { axis, update }: &ops::Scatter,
    ) -> View {
        let [data, indices, updates] = [0, 1, 2].map(|index| self.operand(node, index));
        if self.state.contains_key(&node.results[0]) {
            self.places.insert(node.results[0], data.clone());
        }
        let output = self.destination(node.results[0], &row_major(data.rank()));
        let reduction = match update {
            Update::Replace => None,
            Update::Add => Some(Reduction::Sum),
            Update::Mul => Some(Reduction::Product),
            Update::Max => Some(Reduction::Max),
            Update::Min => Some(Reduction::Min),
        };
        self.copy(&output, &data);
        let mut axes = row_major(data.rank());
        axes[..=axis].rotate_right(1);
        self.either(
            Scatter(reduction),
            Shader::Scatter(reduction),
            vec![output.select(&axes), indices, updates.select(&axes)],
        );
        output
    }

    pub(super) fn gather(&mut self, node: &Node, axis: usize) -> View {
        let x = self.operand(node, 0);
        let indices = self.operand(node, 1);
        let output = self.destination(
            node.results[0],
            &row_major(self.graph.ty(node.results[0]).rank()),
        );
        let repeated =
            |view: View, place: usize| view.insert(place, &output.shape[place], Dim::ZERO);
        let picked = axis..axis + indices.rank();
        let table = picked.clone().fold(
            x.select(&with_innermost(&row_major(x.rank()), axis)),
            repeated,
        );
        let indices = (0..output.rank())
            .filter(|place| !picked.contains(place))
            .fold(indices, repeated);
        self.either(Gather, Shader::Gather, vec![output, table, indices])
    }
}
