//! Reductions. The usual reducers become primitives, and any other is applied as a tree.

use schwann_decompose::slice::part;
use schwann_ir::ops::{BinaryFn, Comparison, Reduction, UnaryFn};
use schwann_ir::{Builder, DType, Dim, Expr};

use super::axes::{self, others, sizes_of};
use super::scalar::{Combiner, Scalar};
use crate::error::{Outcome, ensure};
use crate::node::Node;
use crate::scope::Body;

/// A reducer, with the values that it starts from.
pub struct Reducer<'g> {
    function: Scalar,
    pub initial: Vec<Expr<'g>>,
}

impl<'g> Reducer<'g> {
    /// Splits `operands` into the reducer's initial values and the tensors that it is for, in its
    /// types.
    pub fn of(
        node: &Node<'_, 'g>,
        body: &Body<'_, 'g>,
        operands: &[Expr<'g>],
    ) -> Outcome<(Self, Vec<Expr<'g>>)> {
        let count = operands.len() / 2;
        ensure!(
            count > 0 && operands.len() == 2 * count,
            "expected operands and as many initial values"
        );
        let function = Scalar::of(node, body, 2 * count)?;
        ensure!(
            function.0.outputs().len() == count,
            "its region must give {count} results"
        );
        let mut tensors: Vec<Expr> = operands
            .iter()
            .zip(function.argument_types())
            .map(|(x, to)| x.cast(to))
            .collect();
        let initial = tensors.split_off(count);
        let fits = initial.iter().all(|value| value.rank() == 0)
            && tensors.iter().all(|x| x.rank() == tensors[0].rank());
        ensure!(
            fits,
            "expected operands of one shape, and scalars to start from"
        );
        Ok((Self { function, initial }, tensors))
    }

    /// The primitive for each tensor, if there are such.
    pub fn reductions(&self) -> Option<Vec<Reduction>> {
        let reduction = |(combiner, initial): (Combiner, &Expr)| match (combiner, initial.dtype()) {
            (Combiner::By(BinaryFn::Add), _) => Some(Reduction::Sum),
            (Combiner::By(BinaryFn::Mul), _) => Some(Reduction::Product),
            (Combiner::By(BinaryFn::Max), _) | (Combiner::By(BinaryFn::Or), DType::Bool) => {
                Some(Reduction::Max)
            }
            (Combiner::By(BinaryFn::Min), _) | (Combiner::By(BinaryFn::And), DType::Bool) => {
                Some(Reduction::Min)
            }
            _ => None,
        };
        self.function
            .combiners()?
            .into_iter()
            .zip(&self.initial)
            .map(reduction)
            .collect()
    }

    /// Reduces and drops `axes`.
    pub fn apply(
        &self,
        node: &Node<'_, 'g>,
        tensors: &[Expr<'g>],
        axes: &[usize],
    ) -> Outcome<Vec<Expr<'g>>> {
        if let Some(reductions) = self.reductions() {
            let reduce = |((x, &initial), reduction): ((&Expr<'g>, &Expr<'g>), Reduction)| {
                let reduced = axes::squeeze(x.reduce(reduction, axes), axes);
                if is_identity(initial, reduction) {
                    reduced
                } else {
                    reduced.binary(reduction.combiner(), initial)
                }
            };
            return Ok(tensors
                .iter()
                .zip(&self.initial)
                .zip(reductions)
                .map(reduce)
                .collect());
        }
        let reduced = match (self.extreme(), tensors) {
            (Some(reduction), &[x, positions]) => {
                let best = x.reduce(reduction, axes);
                let is_best = x
                    .compare(Comparison::Equal, best)
                    .binary(BinaryFn::Or, x.is_nan());
                let first = is_best
                    .select(positions, positions.scalar(f64::INFINITY))
                    .reduce(Reduction::Min, axes);
                vec![axes::squeeze(best, axes), axes::squeeze(first, axes)]
            }
            _ => self.tree_reduce(node, tensors, axes)?,
        };
        self.function
            .map(node, &[&self.initial[..], &reduced].concat())
    }

    /// Which extreme it finds, if it is JAX's reducer for an extreme and its first position.
    fn extreme(&self) -> Option<Reduction> {
        let builder = Builder::new();
        let arguments = self.function.0.declare_inputs(&builder);
        let [a, i, b, j] = arguments[..].try_into().ok()?;
        let found = self.function.0.inline(&builder, &arguments).ok()?;
        // A builder shares equal nodes, so the same expression is the same value.
        let finds = |is_better: Expr| {
            let wins = is_better.binary(
                BinaryFn::Or,
                Expr::compare(a, Comparison::Equal, a).unary(UnaryFn::Not),
            );
            let is_earlier = a
                .compare(Comparison::Equal, b)
                .binary(BinaryFn::And, i.compare(Comparison::Less, j));
            found
                == [
                    wins.select(a, b),
                    wins.binary(BinaryFn::Or, is_earlier).select(i, j),
                ]
        };
        let extremes = [
            (Reduction::Max, b.compare(Comparison::Less, a)),
            (Reduction::Min, a.compare(Comparison::Less, b)),
        ];
        extremes
            .into_iter()
            .find(|&(_, is_better)| finds(is_better))
            .map(|(reduction, _)| reduction)
    }

    /// Combines neighbours until one entry is left, so the reducer need not be commutative.
    fn tree_reduce(
        &self,
        node: &Node<'_, 'g>,
        tensors: &[Expr<'g>],
        axes: &[usize],
    ) -> Outcome<Vec<Expr<'g>>> {
        let kept = others(tensors[0].rank(), axes);
        let count = Dim::product(&sizes_of(tensors[0], axes));
        let mut len = count
            .as_size()
            .ok_or("a reducer of this kind needs axes of a fixed size")?;
        let shape = sizes_of(tensors[0], &kept);
        let order = [&kept, axes].concat();
        let axis = kept.len();
        if len == 0 {
            return Ok(self
                .initial
                .iter()
                .map(|initial| initial.broadcast(&shape))
                .collect());
        }
        let rows = [shape.clone(), vec![count]].concat();
        let mut tensors: Vec<Expr> = tensors
            .iter()
            .map(|x| x.transpose(&order).reshape(&rows))
            .collect();
        while len > 1 {
            let pairs = Dim::from(len / 2);
            let sides = [Dim::ZERO, Dim::ONE].map(|start| {
                tensors
                    .iter()
                    .map(|x| x.slice(axis, &start, &pairs, 2))
                    .collect()
            });
            let combined = self.function.map(node, &<[Vec<Expr>]>::concat(&sides))?;
            for (x, combined) in tensors.iter_mut().zip(combined) {
                let odd = (len % 2 == 1).then(|| part(*x, axis, &(len - 1).into(), &Dim::ONE));
                *x = odd.map_or(combined, |odd| node.builder.concat(&[combined, odd], axis));
            }
            len = len.div_ceil(2);
        }
        Ok(tensors.into_iter().map(|x| x.reshape(&shape)).collect())
    }
}

pub fn is_identity(initial: Expr<'_>, reduction: Reduction) -> bool {
    let is_any = initial.dtype() == DType::Bool && reduction == Reduction::Max;
    initial == initial.scalar(if is_any { 0.0 } else { reduction.identity() })
}

pub fn reduce<'g>(node: &Node<'_, 'g>) -> Outcome<Vec<Expr<'g>>> {
    let [body] = node.regions()?;
    let (reducer, tensors) = Reducer::of(node, body, &node.operands)?;
    reducer.apply(node, &tensors, &node.axes("dimensions", tensors[0].rank())?)
}
