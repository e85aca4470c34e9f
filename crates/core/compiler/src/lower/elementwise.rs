//! Lowers fused groups.

use schwann_cpu::{Formula, Instruction, Map, Source};
use schwann_ir::{DType, Graph, Node, Op, Tensor, Value};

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
    /// For an output that a kernel sees through `arrange`.
    pub fn arranged(self, arrange: impl Fn(&View) -> View) -> Self {
        Self {
            inputs: self.inputs.iter().map(arrange).collect(),
            ..self
        }
    }

    /// The formula and the operands for a kernel whose own operands are `own`, the output first.
    pub fn attach(self, own: Vec<View>) -> (Formula, Vec<View>) {
        let (instructions, operands) = self.joined(own);
        (Formula::new(instructions), operands)
    }

    /// Likewise, for a shader.
    pub fn joined(mut self, mut own: Vec<View>) -> (Vec<Instruction>, Vec<View>) {
        for (source, _) in self
            .instructions
            .iter_mut()
            .flat_map(|instruction| &mut instruction.sources)
        {
            if let Source::Operand(operand @ 1..) = source {
                *operand += own.len() - 1;
            }
        }
        own.append(&mut self.inputs);
        (self.instructions, own)
    }

    /// The order in memory of its first input that repeats nothing.
    pub fn order(&self, graph: &Graph) -> Vec<usize> {
        let rank = graph.ty(self.result).rank();
        let is_full = |view: &&View| {
            (0..rank).all(|axis| !view.strides[axis].is(0) || view.shape[axis].is(1))
        };
        self.inputs
            .iter()
            .find(is_full)
            .map_or(row_major(rank), View::order)
    }

    /// The instructions and inputs that apply each operator to the result so far, which has the
    /// given type, and to the given input.
    pub fn chain(
        terms: impl IntoIterator<Item = (Op, DType, Option<View>)>,
    ) -> (Vec<Instruction>, Vec<View>) {
        let mut instructions = Vec::new();
        let mut inputs = Vec::new();
        for (op, dtype, input) in terms {
            let mut sources = vec![(
                instructions
                    .len()
                    .checked_sub(1)
                    .map_or(Source::Operand(0), Source::Result),
                dtype,
            )];
            if let Some(input) = input {
                inputs.push(input);
                sources.push((Source::Operand(inputs.len()), dtype));
            }
            instructions.push(Instruction { op, sources });
        }
        (instructions, inputs)
    }

    /// This, applied to the result of a chain.
    pub fn after(mut self, (mut instructions, mut inputs): (Vec<Instruction>, Vec<View>)) -> Self {
        for (source, _) in self
            .instructions
            .iter_mut()
            .flat_map(|instruction| &mut instruction.sources)
        {
            match source {
                Source::Operand(0) => *source = Source::Result(instructions.len() - 1),
                Source::Operand(operand) => *operand += inputs.len(),
                Source::Result(index) => *index += instructions.len(),
                Source::Constant(_) => {}
            }
        }
        instructions.append(&mut self.instructions);
        inputs.append(&mut self.inputs);
        Self {
            instructions,
            inputs,
            ..self
        }
    }
}

impl Lowering<'_> {
    pub(super) fn group(&mut self, group: &Group) -> View {
        let epilogue = self.epilogue(group.anchor, &group.members, group.result());
        match group.anchor {
            Some(anchor) => match &anchor.op {
                Op::Conv(conv) => self.conv(anchor, conv, epilogue),
                _ => self.matmul(anchor, epilogue),
            },
            None => {
                let output = self.destination(epilogue.result, &epilogue.order(self.graph));
                let (formula, operands) = epilogue.attach(vec![output]);
                self.emit(Map::Formula(formula.into()), operands)
            }
        }
    }

    /// Applies `epilogue` in a step of its own, to `sums` that are not in the `output`.
    pub(super) fn apply(&mut self, mut epilogue: Epilogue, output: View, sums: View) {
        if epilogue.instructions.is_empty() {
            return self.copy(&output, &sums);
        }
        epilogue.inputs.push(sums);
        for (source, _) in epilogue
            .instructions
            .iter_mut()
            .flat_map(|instruction| &mut instruction.sources)
        {
            if *source == Source::Operand(0) {
                *source = Source::Operand(epilogue.inputs.len());
            }
        }
        let (formula, operands) = epilogue.attach(vec![output]);
        self.emit(Map::Formula(formula.into()), operands);
    }

    pub(super) fn epilogue(
        &mut self,
        anchor: Option<&Node>,
        members: &[&Node],
        result: Value,
    ) -> Epilogue {
        let mut inputs: Vec<Value> = Vec::new();
        let mut source = |value: Value| {
            let dtype = self.graph.ty(value).dtype;
            let source = if anchor.is_some_and(|anchor| anchor.results[0] == value) {
                Source::Operand(0)
            } else if let Some(index) = members.iter().position(|member| member.results[0] == value)
            {
                Source::Result(index)
            } else if let Some(scalar) = self.graph.scalar(value) {
                Source::Constant(Tensor::from_floats(dtype, &[], [scalar]))
            } else {
                let known = inputs.iter().position(|&input| input == value);
                if known.is_none() {
                    inputs.push(value);
                }
                Source::Operand(1 + known.unwrap_or(inputs.len() - 1))
            };
            (source, dtype)
        };
        let instructions = members.iter().map(|member| Instruction {
            op: member.op.clone(),
            sources: member
                .operands
                .iter()
                .map(|&operand| source(operand))
                .collect(),
        });
        let instructions = instructions.collect();
        Epilogue {
            instructions,
            inputs: inputs.into_iter().map(|input| self.view(input)).collect(),
            result,
        }
    }
}
