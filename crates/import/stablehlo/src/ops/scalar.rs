//! Regions that are functions of scalars: reducers, comparators and the updates of a scatter.

use schwann_decompose::region::Region;
use schwann_ir::ops::BinaryFn;
use schwann_ir::{Builder, DType, Expr, Graph, Op, Type};

use crate::error::{Outcome, ensure};
use crate::node::Node;
use crate::scope::Body;

/// How a result follows from the pair of arguments that goes with it.
#[derive(Clone, Copy)]
pub enum Combiner {
    Second,
    Minus,
    /// A function whose operands may be swapped.
    By(BinaryFn),
}

pub struct Scalar(pub Graph);

impl Scalar {
    pub fn of<'g>(node: &Node<'_, 'g>, body: &Body<'_, 'g>, arguments: usize) -> Outcome<Self> {
        let builder = Builder::new();
        let declared = &body.block.arguments;
        ensure!(
            declared.len() == arguments,
            "its region must take {arguments} scalars, not {}",
            declared.len()
        );
        let inputs = declared
            .iter()
            .map(|argument| builder.input(argument.value.name, Type::new(argument.ty.dtype, [])));
        let inputs: Vec<Expr> = inputs.collect();
        let region = Region::new(&builder);
        let results = body.inside(&region).lower(&builder, &inputs)?;
        ensure!(
            region.into_operands().is_empty(),
            "its region may read only constants from outside"
        );
        for result in results {
            builder.output("result", result);
        }
        let graph = builder.finish()?;
        node.shared.spend(graph.nodes().len())?;
        Ok(Self(graph))
    }

    pub fn argument_types(&self) -> Vec<DType> {
        self.0
            .inputs()
            .iter()
            .map(|port| self.0.ty(port.value).dtype)
            .collect()
    }

    /// One for each result, if each combines only its own pair of arguments, and by one primitive.
    pub fn combiners(&self) -> Option<Vec<Combiner>> {
        use BinaryFn::*;
        let (firsts, seconds) = self.0.inputs().split_at(self.0.inputs().len() / 2);
        let combiner = |index: usize| {
            let a = firsts[index].value;
            let b = seconds[index].value;
            let result = self.0.outputs()[index].value;
            let Some(node) = self.0.producer(result) else {
                return (result == b).then_some(Combiner::Second);
            };
            let Op::Binary(binary) = &node.op else {
                return None;
            };
            let is_straight = node.operands[..] == [a, b];
            let is_swapped = node.operands[..] == [b, a];
            match binary.function {
                Sub => is_straight.then_some(Combiner::Minus),
                Div | Rem | Pow => None,
                function => (is_straight || is_swapped).then_some(Combiner::By(function)),
            }
        };
        (self.0.outputs().len() == firsts.len())
            .then(|| (0..firsts.len()).map(combiner).collect())?
    }

    /// The function of each element of `arguments`, which broadcast together.
    pub fn map<'g>(&self, node: &Node<'_, 'g>, arguments: &[Expr<'g>]) -> Outcome<Vec<Expr<'g>>> {
        node.shared.spend(self.0.nodes().len())?;
        let shape = arguments
            .iter()
            .fold(Vec::new(), |shape, argument| argument.common_shape(&shape));
        let mut values = vec![None; self.0.value_count()];
        for (port, x) in self.0.inputs().iter().zip(arguments) {
            values[port.value.index()] = Some(x.broadcast(&shape));
        }
        for step in self.0.nodes() {
            let is_constant = step.operands.is_empty() && self.0.ty(step.results[0]).rank() == 0;
            let is_elementwise = step.op.is_elementwise() || matches!(step.op, Op::Reinterpret(_));
            ensure!(
                is_constant || is_elementwise,
                "its region may only do arithmetic on scalars"
            );
            let operands: Vec<Expr> = step
                .operands
                .iter()
                .filter_map(|operand| values[operand.index()])
                .collect();
            values[step.results[0].index()] = Some(
                node.builder
                    .apply(step.op.clone(), &operands)
                    .broadcast(&shape),
            );
        }
        Ok(self
            .0
            .outputs()
            .iter()
            .filter_map(|port| values[port.value.index()])
            .collect())
    }
}
