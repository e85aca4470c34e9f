//! Lowers fused groups.

use schwann_ir::{Op, Tensor, Value};
use schwann_kernels::{Formula, Instruction, Map, Source};

use super::Lowering;
use super::fusion::Group;
use crate::View;
use crate::view::row_major;

/// The elementwise part of a group.
pub(super) struct Epilogue {
    /// They count the inputs from operand 1.
    pub instructions: Vec<Instruction>,
    /// What the formula reads, in the shape of the result.
    pub inputs: Vec<View>,
    pub result: Value,
}

impl Epilogue {
    /// The formula and the operands for a kernel whose own operands are `own`, the output first. `arrange` brings
    /// an input into the arrangement of that output.
    pub fn attach(mut self, mut own: Vec<View>, arrange: impl Fn(&View) -> View) -> (Formula, Vec<View>) {
        for (source, _) in self.instructions.iter_mut().flat_map(|instruction| &mut instruction.sources) {
            if let Source::Operand(operand @ 1..) = source {
                *operand += own.len() - 1;
            }
        }
        own.extend(self.inputs.iter().map(arrange));
        (Formula::new(self.instructions), own)
    }
}

impl Lowering<'_> {
    pub(super) fn group(&mut self, group: &Group) -> View {
        let epilogue = self.epilogue(group);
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
                let (formula, operands) = epilogue.attach(vec![output], View::clone);
                self.emit(Map::Formula(formula.into()), operands)
            }
        }
    }

    fn epilogue(&mut self, group: &Group) -> Epilogue {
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
                Source::Operand(1 + known.unwrap_or(inputs.len() - 1))
            };
            (source, dtype)
        };
        let instructions = group.members.iter().map(|member| Instruction {
            op: member.op.clone(),
            sources: member.operands.iter().map(|&operand| source(operand)).collect(),
        });
        let instructions = instructions.collect();
        Epilogue {
            instructions,
            inputs: inputs.into_iter().map(|input| self.view(input)).collect(),
            result: group.result(),
        }
    }
}
