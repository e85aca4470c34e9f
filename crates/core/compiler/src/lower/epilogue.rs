//! The fused expression of a group, with the views that it reads.

use schwann_ir::{DType, Graph, Node, Tensor, Value};
use schwann_plan::{Compute, Expression, Instruction, Source, View, row_major};

use super::SegmentBuilder;

/// The elementwise part of a fused group: an anchor's epilogue or prologue, or a kernel by itself.
pub struct Epilogue {
    /// Operand 0 is the anchor's raw result, and the `inputs` count from operand 1.
    pub expression: Expression,
    /// The tensors that the expression reads, in the shape of the result.
    pub inputs: Vec<View>,
    /// The value that the expression gives.
    pub result: Value,
}

impl Epilogue {
    /// The same epilogue for a kernel that sees its output through `arrange`.
    #[must_use]
    pub fn arranged(self, arrange: impl Fn(&View) -> View) -> Self {
        Self {
            inputs: self.inputs.iter().map(arrange).collect(),
            ..self
        }
    }

    /// The expression and all operands of a step whose own operands are `own`, the output first.
    pub fn attach(mut self, mut own: Vec<View>) -> (Expression, Vec<View>) {
        for source in self.sources() {
            if let Source::Operand(operand @ 1..) = source {
                *operand += own.len() - 1;
            }
        }
        own.append(&mut self.inputs);
        (self.expression, own)
    }

    /// Lets `first`, which reads `inputs` from operand 1 on, change the raw result before the rest
    /// of the epilogue sees it.
    pub fn prepend(&mut self, mut first: Expression, mut inputs: Vec<View>) {
        for source in self.sources() {
            match source {
                Source::Operand(0) => *source = Source::Result(first.len() - 1),
                Source::Operand(operand) => *operand += inputs.len(),
                Source::Result(index) => *index += first.len(),
                Source::Constant(_) => {}
            }
        }
        first.append(&mut self.expression);
        inputs.append(&mut self.inputs);
        self.expression = first;
        self.inputs = inputs;
    }

    /// The order in memory of the first input that is not broadcast, or else row-major order.
    pub fn order(&self, graph: &Graph) -> Vec<usize> {
        let rank = graph.ty(self.result).rank();
        let full = self.inputs.iter().find(|view| !view.is_broadcast());
        full.map_or(row_major(rank), View::order)
    }

    fn sources(&mut self) -> impl Iterator<Item = &mut Source> {
        self.expression
            .iter_mut()
            .flat_map(|instruction| &mut instruction.sources)
            .map(|(source, _)| source)
    }
}

impl SegmentBuilder<'_> {
    /// Applies `epilogue` in a step of its own, to `sums` that are not in the `output`.
    pub fn apply_epilogue(&mut self, mut epilogue: Epilogue, output: View, sums: View) {
        if epilogue.expression.is_empty() {
            self.copy(&output, &sums);
            return;
        }
        epilogue.inputs.push(sums);
        let sums = Source::Operand(epilogue.inputs.len());
        for source in epilogue.sources() {
            if *source == Source::Operand(0) {
                *source = sums.clone();
            }
        }
        let (expression, operands) = epilogue.attach(vec![output]);
        self.emit(Compute::Fused(expression), operands);
    }

    /// Converts `from` to each of `types` in turn, and writes the last to `to`.
    pub fn cast(&mut self, to: &View, from: &View, types: &[DType]) {
        let mut expression = Expression::new();
        let mut source = Source::Operand(1);
        let mut source_type = from.dtype;
        for (index, &dtype) in types.iter().enumerate() {
            expression.push(Instruction::cast(source, source_type, dtype));
            source = Source::Result(index);
            source_type = dtype;
        }
        self.emit(Compute::Fused(expression), vec![to.clone(), from.clone()]);
    }

    /// The expression that computes `result` with `members`, after `anchor` if there is one.
    pub(super) fn epilogue(
        &mut self,
        anchor: Option<&Node>,
        members: &[&Node],
        result: Value,
    ) -> Epilogue {
        let graph = self.graph();
        let mut inputs: Vec<Value> = Vec::new();
        let mut expression = Expression::new();
        for member in members {
            let mut sources = Vec::new();
            for &value in &member.operands {
                let dtype = graph.ty(value).dtype;
                let source = if anchor.is_some_and(|anchor| anchor.results[0] == value) {
                    Source::Operand(0)
                } else if let Some(index) = members.iter().position(|own| own.results[0] == value) {
                    Source::Result(index)
                } else if let Some(scalar) = graph.scalar(value) {
                    Source::Constant(Tensor::from_floats(dtype, &[], [scalar]))
                } else if let Some(index) = inputs.iter().position(|&input| input == value) {
                    Source::Operand(1 + index)
                } else {
                    inputs.push(value);
                    Source::Operand(inputs.len())
                };
                sources.push((source, dtype));
            }
            let op = member.op.clone();
            expression.push(Instruction { op, sources });
        }
        Epilogue {
            expression,
            inputs: inputs.into_iter().map(|input| self.view(input)).collect(),
            result,
        }
    }
}
