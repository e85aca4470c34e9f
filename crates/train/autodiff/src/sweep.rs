//! Goes from a result back to the leaves, value by value.

use std::collections::{BTreeMap, HashMap};

use schwann_ir::ops::{Custom, Operators, UnaryFn};
use schwann_ir::{Expr, Op, Value};

use crate::cotangent::Cotangent;
use crate::recompute::Recomputation;
use crate::rules::{self, Step};
use crate::{GRADIENT_SUFFIX, NoGradient};

/// The part of a graph that lies between some leaves and one result.
pub struct Sweep<'g> {
    result: Expr<'g>,
    /// The values that both depend on a leaf and go into the result, without the leaves.
    between: BTreeMap<Value, Expr<'g>>,
    /// The place of each leaf that goes into it.
    leaves: HashMap<Value, usize>,
    cotangents: HashMap<Value, Cotangent<'g>>,
    recomputation: Option<Recomputation<'g>>,
}

/// The operands of `x` whose small changes change it.
fn influences(x: Expr<'_>) -> Vec<Expr<'_>> {
    match x.definition() {
        None | Some((Op::Detach(_) | Op::Reinterpret(_), _)) => Vec::new(),
        Some((Op::Unary(unary), _))
            if matches!(
                unary.function,
                UnaryFn::Floor | UnaryFn::Ceil | UnaryFn::Round
            ) =>
        {
            Vec::new()
        }
        Some((_, operands)) => operands
            .into_iter()
            .filter(|operand| operand.dtype().is_float())
            .collect(),
    }
}

impl<'g> Sweep<'g> {
    /// A value that is several of the `leaves` counts as the first of them.
    pub fn new(result: Expr<'g>, leaves: &[Expr<'g>]) -> Self {
        let all: HashMap<Value, usize> = leaves
            .iter()
            .enumerate()
            .rev()
            .map(|(place, leaf)| (leaf.value(), place))
            .collect();
        let mut reached = BTreeMap::new();
        let mut pending = vec![result];
        let earliest = all.keys().min().copied();
        while let Some(x) = pending.pop() {
            let may_count =
                earliest.is_some_and(|earliest| x.value() >= earliest) && x.dtype().is_float();
            if may_count && reached.insert(x.value(), x).is_none() && !all.contains_key(&x.value())
            {
                pending.extend(influences(x));
            }
        }
        let leaves = all
            .into_iter()
            .filter(|(leaf, _)| reached.remove(leaf).is_some())
            .collect();
        let mut sweep = Self {
            result,
            between: BTreeMap::new(),
            leaves,
            cotangents: HashMap::new(),
            recomputation: None,
        };
        for x in reached.into_values() {
            if influences(x)
                .into_iter()
                .any(|operand| sweep.wants(operand))
            {
                sweep.between.insert(x.value(), x);
            }
        }
        sweep
    }

    /// Keeps only a few values of the forward pass, and computes the others again when their
    /// gradients need them.
    #[must_use]
    pub fn recomputing(self) -> Self {
        Self {
            recomputation: Some(Recomputation::new(self.result)),
            ..self
        }
    }

    /// The places of the leaves that the result depends on, in order.
    pub fn reached(&self) -> Vec<usize> {
        let mut places: Vec<usize> = self.leaves.values().copied().collect();
        places.sort_unstable();
        places
    }

    /// Fails if an operator in the way has no gradient.
    pub fn check(&self, operators: &Operators) -> Result<(), NoGradient> {
        self.between
            .values()
            .find_map(|x| NoGradient::of(&x.definition()?.0, x.origin(), operators))
            .map_or(Ok(()), Err)
    }

    /// Builds the gradients from the `cotangent` of the result. `ready` gets the place and the
    /// gradient of each leaf that is reached as soon as that is whole, so what it builds comes
    /// before the rest, and the gradient need not be kept.
    pub fn run(
        mut self,
        cotangent: Expr<'g>,
        operators: &Operators,
        mut ready: impl FnMut(usize, Expr<'g>),
    ) -> Result<(), NoGradient> {
        self.check(operators)?;
        let mut first_readers: HashMap<Value, Value> = HashMap::new();
        for &x in self.between.values() {
            for operand in influences(x) {
                _ = first_readers.entry(operand.value()).or_insert(x.value());
            }
        }
        let result = self.result;
        self.give(result, || cotangent);
        self.finish(&[result], &mut ready);
        for x in self.between.values().rev().copied().collect::<Vec<_>>() {
            let (op, operands) = x.definition().expect("it has an operand");
            x.builder().set_origin(format!("{} (gradient)", x.origin()));
            if let Op::Custom(custom) = &op {
                self.through_custom(custom, &operands);
            } else if let Some(own) = self.cotangents.remove(&x.value()) {
                rules::apply(
                    &op,
                    &mut Step {
                        sweep: &mut self,
                        result: x,
                        operands: &operands,
                        cotangent: own.total(x),
                    },
                )?;
            }
            let mut whole = influences(x);
            whole.retain(|operand| first_readers[&operand.value()] == x.value());
            self.finish(&whole, &mut ready);
        }
        Ok(())
    }

    /// Hands out the gradients of the leaves among `whole`.
    fn finish(&mut self, whole: &[Expr<'g>], ready: &mut impl FnMut(usize, Expr<'g>)) {
        for &x in whole {
            if let Some(place) = self.leaves.remove(&x.value()) {
                ready(
                    place,
                    self.cotangents
                        .remove(&x.value())
                        .unwrap_or_default()
                        .total(x),
                );
            }
        }
    }

    /// The last result that is needed takes the cotangents of all.
    fn through_custom(&mut self, custom: &Custom, operands: &[Expr<'g>]) {
        let builder = self.result.builder();
        let is_float = |x: &&Expr| x.dtype().is_float();
        let results = builder.apply_all(custom.clone(), operands);
        if !results
            .iter()
            .any(|result| self.cotangents.contains_key(&result.value()))
        {
            return;
        }
        let mut arguments: Vec<Expr> = operands
            .iter()
            .map(|&operand| self.saved(operand))
            .collect();
        for result in results.iter().filter(is_float) {
            arguments.push(
                self.cotangents
                    .remove(&result.value())
                    .unwrap_or_default()
                    .total(*result),
            );
        }
        let gradient = Custom {
            name: format!("{}{GRADIENT_SUFFIX}", custom.name).into(),
            results: operands
                .iter()
                .filter(is_float)
                .map(|operand| operand.ty())
                .collect(),
            ..custom.clone()
        };
        for (&operand, own) in operands
            .iter()
            .filter(is_float)
            .zip(builder.apply_all(gradient, &arguments))
        {
            self.give(operand, || own);
        }
    }

    /// Whether the cotangent of `x` counts.
    pub(crate) fn wants(&self, x: Expr<'g>) -> bool {
        self.between.contains_key(&x.value()) || self.leaves.contains_key(&x.value())
    }

    /// Whether the sweep goes on through `x`, so that a rule may look behind it.
    pub(crate) fn passes(&self, x: Expr<'g>) -> bool {
        self.between.contains_key(&x.value())
    }

    /// The cotangent of `x` so far, if it counts.
    pub(crate) fn cotangent_of(&mut self, x: Expr<'g>) -> Option<&mut Cotangent<'g>> {
        self.wants(x)
            .then(|| self.cotangents.entry(x.value()).or_default())
    }

    pub(crate) fn give(&mut self, x: Expr<'g>, share: impl FnOnce() -> Expr<'g>) {
        if let Some(cotangent) = self.cotangent_of(x) {
            cotangent.add(share());
        }
    }

    /// A value of the forward pass, for a gradient to read.
    pub(crate) fn saved(&mut self, x: Expr<'g>) -> Expr<'g> {
        self.recomputation
            .as_mut()
            .map_or(x, |recomputation| recomputation.again(x))
    }
}
