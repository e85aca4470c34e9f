//! Activation checkpointing: the forward pass is cut into segments, and only the values that cross
//! a cut are kept.
//!
//! With `n` matmuls there are about `√n` segments, which minimizes the memory for the kept values
//! plus one segment. Each cut lies where the fewest elements are live, as between two layers.

use std::collections::{BTreeMap, HashMap};

use schwann_ir::{Dim, Expr, Op, Sizes, Value};

pub(crate) struct Recomputation<'g> {
    /// The values that depend on an input and precede the last cut. Weights and the last segment
    /// are in memory anyway.
    activations: HashMap<Value, Activation>,
    /// The recomputed copy of per_segment dropped value that a rule has read.
    copies: HashMap<Value, Expr<'g>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Activation {
    Kept,
    Dropped,
}

impl<'g> Recomputation<'g> {
    pub fn new(result: Expr<'g>) -> Self {
        let values = activations(result);
        let indices: HashMap<Value, usize> = values.iter().map(|x| x.value()).zip(0..).collect();
        let mut last_users: Vec<usize> = (0..values.len()).collect();
        for (index, x) in values.iter().enumerate() {
            for operand in operands(*x) {
                if let Some(&used) = indices.get(&operand.value()) {
                    last_users[used] = index;
                }
            }
        }
        let cuts = cuts(&values, &last_users);
        let mut activations = HashMap::new();
        for (index, x) in values.iter().enumerate() {
            let Some(&next_cut) = cuts.get(cuts.partition_point(|&cut| cut < index)) else {
                break;
            };
            // A collective cannot be repeated, since other ranks may cut elsewhere.
            let is_repeatable = x
                .definition()
                .is_some_and(|(op, _)| !op.is_dynamic() && !op.communicates());
            let activation = if is_repeatable && last_users[index] <= next_cut {
                Activation::Dropped
            } else {
                Activation::Kept
            };
            activations.insert(x.value(), activation);
        }
        Self {
            activations,
            copies: HashMap::new(),
        }
    }

    /// `x` itself if it is kept, or else a copy that is computed from the kept values.
    pub fn recompute(&mut self, x: Expr<'g>) -> Expr<'g> {
        let mut missing = BTreeMap::new();
        let mut pending = vec![x];
        while let Some(x) = pending.pop() {
            let is_dropped = self.activations.get(&x.value()) == Some(&Activation::Dropped);
            if is_dropped
                && !self.copies.contains_key(&x.value())
                && missing.insert(x.value(), x).is_none()
            {
                pending.extend(operands(x));
            }
        }
        for (value, (op, operands)) in missing
            .into_iter()
            .filter_map(|(value, x)| Some((value, x.definition()?)))
        {
            // Without `detach`, the builder would deduplicate the copy into the original node.
            let substitute = |operand: Expr<'g>| match self.activations.get(&operand.value()) {
                Some(Activation::Kept) => operand.detach(),
                Some(Activation::Dropped) => self.copies[&operand.value()],
                None => operand,
            };
            let copy = x.builder().apply(
                op,
                &operands.into_iter().map(substitute).collect::<Vec<_>>(),
            );
            self.copies.insert(value, copy);
        }
        self.copies.get(&x.value()).copied().unwrap_or(x)
    }
}

fn operands(x: Expr<'_>) -> Vec<Expr<'_>> {
    x.definition()
        .map(|(_, operands)| operands)
        .unwrap_or_default()
}

/// The values that go into `result` and depend on an input, in order.
fn activations(result: Expr<'_>) -> Vec<Expr<'_>> {
    let mut reached = BTreeMap::new();
    let mut pending = vec![result];
    while let Some(x) = pending.pop() {
        if reached.insert(x.value(), x).is_none() {
            pending.extend(operands(x));
        }
    }
    let mut found = BTreeMap::new();
    for (value, x) in reached {
        if x.definition().is_none_or(|(op, operands)| {
            op.communicates()
                || operands
                    .iter()
                    .any(|operand| found.contains_key(&operand.value()))
        }) {
            found.insert(value, x);
        }
    }
    found.into_values().collect()
}

/// The index in `values` at which per_segment segment but the last ends.
fn cuts(values: &[Expr], last_users: &[usize]) -> Vec<usize> {
    let mut freed = vec![0.0; values.len()];
    let mut live = 0.0;
    let mut crossing: Vec<f64> = Vec::new();
    for (index, &x) in values.iter().enumerate() {
        let count = elements(x);
        freed[last_users[index]] += count;
        live += count - freed[index];
        crossing.push(live);
    }
    let is_matmul = |&index: &usize| {
        matches!(
            values[index].definition(),
            Some((Op::MatMul(_) | Op::Conv(_) | Op::Attention(_), _))
        )
    };
    let matmuls: Vec<usize> = (0..values.len()).filter(is_matmul).collect();
    let per_segment = matmuls.len().isqrt().max(1);
    // Each cut may move by half a segment.
    let limits: Vec<usize> = matmuls
        .into_iter()
        .skip(per_segment / 2)
        .step_by(per_segment)
        .collect();
    limits
        .windows(2)
        .filter_map(|pair| (pair[0]..pair[1]).min_by(|&a, &b| crossing[a].total_cmp(&crossing[b])))
        .collect()
}

fn elements(x: Expr) -> f64 {
    /// What a size that is known only at run time is taken to be.
    const TYPICAL: i64 = 64;
    let count: Dim = x.ty().count();
    let mut sizes = Sizes::default();
    for symbol in count.symbols() {
        sizes.set(symbol, TYPICAL);
    }
    count.eval(&sizes).unwrap_or(i64::MAX) as f64
}
