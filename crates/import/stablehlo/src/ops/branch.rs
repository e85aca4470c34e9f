//! Choices between regions.

use std::ops::Range;

use schwann_decompose::region::Region;
use schwann_ir::ops::{If, UnaryFn};
use schwann_ir::{Builder, DType, Expr, Graph, Type};

use super::math::is_below;
use crate::error::{Outcome, ensure};
use crate::node::Node;
use crate::scope::{Body, Shared};

pub fn if_else<'g>(node: &Node<'_, 'g>) -> Outcome<Vec<Expr<'g>>> {
    let [condition] = node.exactly()?;
    let branches = node.regions::<2>()?;
    ensure!(
        condition.ty() == Type::new(DType::Bool, []),
        "expected one boolean, found {}",
        condition.ty()
    );
    choose(
        node.shared,
        condition.unary(UnaryFn::Not).cast(DType::I32),
        branches,
    )
}

/// An index that is out of range takes the last branch.
pub fn case<'g>(node: &Node<'_, 'g>) -> Outcome<Vec<Expr<'g>>> {
    let [index] = node.exactly()?;
    ensure!(
        index.ty() == Type::new(DType::I32, []),
        "expected one int32, found {}",
        index.ty()
    );
    ensure!(!node.bodies.is_empty(), "it has no branch");
    choose(
        node.shared,
        is_below(index, 0.0).select(index.scalar(f64::INFINITY), index),
        &node.bodies,
    )
}

/// Halves the branches, so that regions nest only logarithmically. `index` is not negative.
fn choose<'g>(
    shared: &Shared<'_>,
    index: Expr<'g>,
    branches: &[Body<'_, 'g>],
) -> Outcome<Vec<Expr<'g>>> {
    let builder = index.builder();
    let middle = branches.len() / 2;
    if let [only] = branches {
        return only.lower(builder, &[]);
    }
    let is_early = is_below(index, middle as f64);
    let early = 0..middle;
    let late = middle..branches.len();
    if let Some(holds) = is_early.as_scalar() {
        let taken = if holds != 0.0 { early } else { late };
        return choose(shared, index - taken.start as f64, &branches[taken]);
    }

    let mut operands = Vec::new();
    let mut half = |taken: Range<usize>| -> Outcome<Graph> {
        let inner = Builder::new();
        let region = Region::new(&inner);
        // Both halves take the same operands.
        let index = region.capture("index", index);
        let inside: Vec<Body> = branches.iter().map(|body| body.inside(&region)).collect();
        shared.spend(
            branches
                .iter()
                .map(|body| 1 + body.captures().count())
                .sum(),
        )?;
        let results =
            shared.nested(|| choose(shared, index - taken.start as f64, &inside[taken]))?;
        for (at, result) in results.into_iter().enumerate() {
            inner.output(format!("result{at}"), result);
        }
        operands = [vec![is_early], region.into_operands()].concat();
        Ok(inner.finish()?)
    };
    let if_true = half(early)?;
    let if_false = half(late)?;
    let results = if_true
        .outputs()
        .iter()
        .zip(if_false.outputs())
        .map(|(a, b)| {
            let a = if_true.ty(a.value);
            let b = if_false.ty(b.value);
            a.with_shape(a.shape.iter().zip(&b.shape).map(|(a, b)| {
                if a == b {
                    a.clone()
                } else {
                    shared.symbols.fresh_size("chosen")
                }
            }))
        });
    Ok(builder
        .apply_all(
            If {
                results: results.collect(),
                if_true,
                if_false,
            },
            &operands,
        )
        .into_vec())
}
