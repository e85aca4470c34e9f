//! Lowers fused groups.

use schwann_ir::{Op, Tensor, Value};
use schwann_kernels::{Formula, Instruction, Map, Source};

use super::Lowering;
use super::fusion::Group;
use crate::View;
use crate::view::row_major;

/// The elementwise part of a group.
pub(super) struct Epilogue {
    pub formula: Formula,
    /// What the formula reads, in the shape of the result.
    pub inputs: Vec<View>,
    pub result: Value,
}

impl Lowering<'_> {
    pub(super) fn group(&mut self, group: &Group) -> View {
        // An anchor's kernel has two operands of its own after the output.
        let epilogue = self.epilogue(group, if group.anchor.is_some() { 3 } else { 1 });
        match group.anchor {
            Some(anchor) => match &anchor.op {
                Op::Conv(conv) => self.conv(anchor, conv, epilogue),
                _ => self.matmul(anchor, epilogue),
            },
            None => {
                let rank = self.graph.ty(epilogue.result).rank();
                let is_full = |view: &&View| (0..rank).all(|axis| !view.strides[axis].is(0) || view.shape[axis].is(1));
                let order = epilogue.inputs.iter().find(is_full).map_or(row_major(rank), View::order);
                let output = self.destination(epilogue.result, &order);
                self.emit(Map::Formula(epilogue.formula.into()), [vec![output], epilogue.inputs].concat())
            }
        }
    }

    /// `first_input` is the place of the formula's first input among the kernel's operands.
    fn epilogue(&mut self, group: &Group, first_input: usize) -> Epilogue {
        let mut inputs: Vec<Value> = Vec::new();
        let mut source = |value: Value| {
            let dtype = self.graph.ty(value).dtype;
            let source = if group.anchor.is_some_and(|anchor| anchor.results[0] == value) {
                Source::Operand(0)
            } else if let Some(index) = group.members.iter().position(|member| member.results[0] == value) {
                Source::Result(index)
            } else if let Some(scalar) = self.graph.scalar(value) {
                Source::Constant(Tensor::from_floats(dtype, &[], [scalar]))
            } else {
                let known = inputs.iter().position(|&input| input == value);
                inputs.extend(known.is_none().then_some(value));
                Source::Operand(first_input + known.unwrap_or(inputs.len() - 1))
            };
            (source, dtype)
        };
        let instructions = group.members.iter().map(|member| Instruction {
            op: member.op.clone(),
            sources: member.operands.iter().map(|&operand| source(operand)).collect(),
        });
        let formula = Formula::new(instructions.collect());
        Epilogue { formula, inputs: inputs.into_iter().map(|input| self.view(input)).collect(), result: group.result() }
    }
}
