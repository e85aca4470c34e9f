//! The backward pass: visits the values between a result and some leaves in reverse order, and
//! applies the rule of each.

use std::collections::{BTreeMap, HashMap};

use schwann_ir::ops::{Custom, Operators, UnaryFn};
use schwann_ir::{Expr, Op, Value};

use crate::cotangent::Cotangent;
use crate::recompute::Recomputation;
use crate::rules::{self, BackwardNode};
use crate::{GRADIENT_SUFFIX, NoGradient};

/// The backward pass over the part of a graph that lies between some leaves and one result.
pub struct BackwardPass<'g> {
    result: Expr<'g>,
    /// The values that both depend on a leaf and go into the result, without the leaves.
    between: BTreeMap<Value, Expr<'g>>,
    /// The index of each leaf that the result depends on, until its gradient is complete.
    leaves: HashMap<Value, usize>,
    cotangents: HashMap<Value, Cotangent<'g>>,
    recomputation: Option<Recomputation<'g>>,
}

/// The operands of `x` through which a gradient flows.
fn differentiable_operands(x: Expr<'_>) -> Vec<Expr<'_>> {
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

impl<'g> BackwardPass<'g> {
    /// A value that is several of the `leaves` counts as the first of them.
    pub fn new(result: Expr<'g>, leaves: &[Expr<'g>]) -> Self {
        let all: HashMap<Value, usize> = leaves
            .iter()
            .enumerate()
            .rev()
            .map(|(index, leaf)| (leaf.value(), index))
            .collect();
        let mut reached = BTreeMap::new();
        let mut pending = vec![result];
        let earliest = all.keys().min().copied();
        while let Some(x) = pending.pop() {
            let may_depend_on_leaf =
                earliest.is_some_and(|earliest| x.value() >= earliest) && x.dtype().is_float();
            if may_depend_on_leaf
                && reached.insert(x.value(), x).is_none()
                && !all.contains_key(&x.value())
            {
                pending.extend(differentiable_operands(x));
            }
        }
        let leaves = all
            .into_iter()
            .filter(|(leaf, _)| reached.remove(leaf).is_some())
            .collect();
        let mut pass = Self {
            result,
            between: BTreeMap::new(),
            leaves,
            cotangents: HashMap::new(),
            recomputation: None,
        };
        for x in reached.into_values() {
            if differentiable_operands(x)
                .into_iter()
                .any(|operand| pass.needs_gradient(operand))
            {
                pass.between.insert(x.value(), x);
            }
        }
        pass
    }

    /// Turns on activation checkpointing: few values of the forward pass are kept, and the others
    /// are recomputed when a rule reads them.
    #[must_use]
    pub fn with_checkpointing(self) -> Self {
        Self {
            recomputation: Some(Recomputation::new(self.result)),
            ..self
        }
    }

    /// The indices of the leaves that the result depends on, in order.
    pub fn reached(&self) -> Vec<usize> {
        let mut indices: Vec<usize> = self.leaves.values().copied().collect();
        indices.sort_unstable();
        indices
    }

    /// Fails if an operator between the leaves and the result has no gradient.
    pub fn check(&self, operators: &Operators) -> Result<(), NoGradient> {
        self.between
            .values()
            .find_map(|x| NoGradient::of(&x.definition()?.0, x.origin(), operators))
            .map_or(Ok(()), Err)
    }

    /// Builds the gradients from the `cotangent` of the result. `ready` is called with the index
    /// and the gradient of each reached leaf as soon as that gradient is complete. What `ready`
    /// builds thus precedes the rest of the pass, and the gradient need not stay in memory.
    pub fn run(
        mut self,
        cotangent: Expr<'g>,
        operators: &Operators,
        mut ready: impl FnMut(usize, Expr<'g>),
    ) -> Result<(), NoGradient> {
        self.check(operators)?;
        let mut first_users: HashMap<Value, Value> = HashMap::new();
        for &x in self.between.values() {
            for operand in differentiable_operands(x) {
                _ = first_users.entry(operand.value()).or_insert(x.value());
            }
        }
        let result = self.result;
        self.accumulate(result, cotangent);
        self.finish(&[result], &mut ready);
        for x in self.between.values().rev().copied().collect::<Vec<_>>() {
            let (op, operands) = x.definition().expect("it has an operand");
            x.builder().set_origin(format!("{} (gradient)", x.origin()));
            if let Op::Custom(custom) = &op {
                self.through_custom(custom, &operands);
            } else if let Some(accumulated) = self.cotangents.remove(&x.value()) {
                rules::apply(
                    &op,
                    &mut BackwardNode {
                        pass: &mut self,
                        result: x,
                        operands: &operands,
                        cotangent: accumulated.total(x),
                    },
                )?;
            }
            let mut complete = differentiable_operands(x);
            complete.retain(|operand| first_users[&operand.value()] == x.value());
            self.finish(&complete, &mut ready);
        }
        Ok(())
    }

    /// Passes `ready` the gradient of each leaf among `complete`, whose users have all been
    /// visited.
    fn finish(&mut self, complete: &[Expr<'g>], ready: &mut impl FnMut(usize, Expr<'g>)) {
        for &x in complete {
            if let Some(index) = self.leaves.remove(&x.value()) {
                ready(index, self.take_cotangent(x));
            }
        }
    }

    /// Removes the accumulated cotangent of `x`, which is zero if nothing has contributed.
    fn take_cotangent(&mut self, x: Expr<'g>) -> Expr<'g> {
        self.cotangents
            .remove(&x.value())
            .unwrap_or_default()
            .total(x)
    }

    /// Calls the gradient of a custom operator. The first of its results to be visited consumes the
    /// cotangents of all, so the call is built once.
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
            arguments.push(self.take_cotangent(*result));
        }
        let gradient_op = Custom {
            name: format!("{}{GRADIENT_SUFFIX}", custom.name).into(),
            results: operands
                .iter()
                .filter(is_float)
                .map(|operand| operand.ty())
                .collect(),
            ..custom.clone()
        };
        for (&operand, gradient) in operands
            .iter()
            .filter(is_float)
            .zip(builder.apply_all(gradient_op, &arguments))
        {
            self.accumulate(operand, gradient);
        }
    }

    /// Whether the cotangent of `x` contributes to the gradient of a leaf.
    pub(crate) fn needs_gradient(&self, x: Expr<'g>) -> bool {
        self.between.contains_key(&x.value()) || self.leaves.contains_key(&x.value())
    }

    /// Whether the pass continues through `x`, so that a rule may skip it and accumulate into its
    /// operands.
    pub(crate) fn traverses(&self, x: Expr<'g>) -> bool {
        self.between.contains_key(&x.value())
    }

    /// The cotangent of `x` so far, if `x` needs a gradient.
    pub(crate) fn cotangent_of(&mut self, x: Expr<'g>) -> Option<&mut Cotangent<'g>> {
        self.needs_gradient(x)
            .then(|| self.cotangents.entry(x.value()).or_default())
    }

    /// Adds to the cotangent of `x`, if `x` needs a gradient.
    pub(crate) fn accumulate(&mut self, x: Expr<'g>, contribution: Expr<'g>) {
        if let Some(cotangent) = self.cotangent_of(x) {
            cotangent.add(contribution);
        }
    }

    /// A value of the forward pass, for a gradient to read.
    pub(crate) fn saved(&mut self, x: Expr<'g>) -> Expr<'g> {
        self.recomputation
            .as_mut()
            .map_or(x, |recomputation| recomputation.recompute(x))
    }
}
