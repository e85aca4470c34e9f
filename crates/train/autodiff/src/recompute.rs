//! Activation checkpointing: the forward pass is cut into stretches, of which only the borders are
//! kept.
//!
//! With `n` products there are about `√n` stretches, which makes the memory for the borders and for
//! one stretch least. Each cut lies where the fewest elements cross it, as between two layers.

use std::collections::{BTreeMap, HashMap};

use schwann_ir::{Dim, Expr, Op, Sizes, Value};

pub(crate) struct Recomputation<'g> {
    /// The values that depend on an input, before the last cut. The others are at hand anyway.
    activations: HashMap<Value, Activation>,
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
        let places: HashMap<Value, usize> = values.iter().map(|x| x.value()).zip(0..).collect();
        let mut last_readers: Vec<usize> = (0..values.len()).collect();
        for (place, x) in values.iter().enumerate() {
            let operands = x
                .definition()
                .map(|(_, operands)| operands)
                .unwrap_or_default();
            for &own in operands
                .iter()
                .filter_map(|operand| places.get(&operand.value()))
            {
                last_readers[own] = place;
            }
        }
        let cuts = cuts(&values, &last_readers);
        let fate = |place: usize| {
            let cut = *cuts.get(cuts.partition_point(|&cut| cut < place))?;
            // Other ranks may cut elsewhere.
            let is_repeatable = values[place]
                .definition()
                .is_some_and(|(op, _)| !op.is_dynamic() && !op.communicates());
            let is_dropped = is_repeatable && last_readers[place] <= cut;
            Some((
                values[place].value(),
                if is_dropped {
                    Activation::Dropped
                } else {
                    Activation::Kept
                },
            ))
        };
        Self {
            activations: (0..values.len()).filter_map(fate).collect(),
            copies: HashMap::new(),
        }
    }

    /// `x`, computed from what is kept.
    pub fn again(&mut self, x: Expr<'g>) -> Expr<'g> {
        let mut missing = BTreeMap::new();
        let mut pending = vec![x];
        while let Some(x) = pending.pop() {
            let is_dropped = self.activations.get(&x.value()) == Some(&Activation::Dropped);
            if is_dropped
                && !self.copies.contains_key(&x.value())
                && missing.insert(x.value(), x).is_none()
            {
                pending.extend(
                    x.definition()
                        .into_iter()
                        .flat_map(|(_, operands)| operands),
                );
            }
        }
        for (value, (op, operands)) in missing
            .into_iter()
            .filter_map(|(value, x)| Some((value, x.definition()?)))
        {
            // Or the builder would share the first time's nodes.
            let anew = |operand: Expr<'g>| match self.activations.get(&operand.value()) {
                Some(Activation::Kept) => operand.detach(),
                Some(Activation::Dropped) => self.copies[&operand.value()],
                None => operand,
            };
            let copy = x
                .builder()
                .apply(op, &operands.into_iter().map(anew).collect::<Vec<_>>());
            self.copies.insert(value, copy);
        }
        self.copies.get(&x.value()).copied().unwrap_or(x)
    }
}

/// The values that go into `result` and depend on an input, in order.
fn activations(result: Expr<'_>) -> Vec<Expr<'_>> {
    let mut reached = BTreeMap::new();
    let mut pending = vec![result];
    while let Some(x) = pending.pop() {
        if reached.insert(x.value(), x).is_none() {
            pending.extend(
                x.definition()
                    .into_iter()
                    .flat_map(|(_, operands)| operands),
            );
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

/// The places of the last values of all stretches but the last.
fn cuts(values: &[Expr], last_readers: &[usize]) -> Vec<usize> {
    let mut ending = vec![0.0; values.len()];
    let mut alive = 0.0;
    let crossing: Vec<f64> = (0..values.len())
        .map(|place| {
            let own = elements(values[place]);
            ending[last_readers[place]] += own;
            alive += own - ending[place];
            alive
        })
        .collect();
    let multiplies = |&place: &usize| {
        matches!(
            values[place].definition(),
            Some((Op::MatMul(_) | Op::Conv(_) | Op::Attention(_), _))
        )
    };
    let products: Vec<usize> = (0..values.len()).filter(multiplies).collect();
    let each = products.len().isqrt().max(1);
    // Each cut may move by half a stretch.
    let limits: Vec<usize> = products.into_iter().skip(each / 2).step_by(each).collect();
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
