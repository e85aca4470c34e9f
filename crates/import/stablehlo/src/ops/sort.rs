//! Sorting. A comparator is taken apart into the keys that it compares.

use schwann_decompose::index::{sorted_prefix, take_along};
use schwann_ir::ops::{ArgSort, BinaryFn, Compare, Comparison};
use schwann_ir::{Builder, DType, Dim, Expr, Graph};

use super::scalar::Scalar;
use crate::error::{Outcome, ensure};
use crate::node::Node;
use crate::syntax::Attribute;

/// The pairs that `a < b || a == b && (..)` compares, the most significant first.
fn comparisons(mut order: Expr<'_>) -> Option<Vec<[Expr<'_>; 2]>> {
    let ordered = |expr: Expr<'_>| {
        expr.matches::<Compare, 2>()
            .is_some_and(|(op, _)| op.comparison != Comparison::Equal)
    };
    let mut pairs = Vec::new();
    while let Some([precedes, later]) = order.as_binary(BinaryFn::Or) {
        let [ties, rest] = later.as_binary(BinaryFn::And)?;
        let (op, [a, b]) = precedes.matches::<Compare, 2>()?;
        let is_tie = [
            a.compare(Comparison::Equal, b),
            b.compare(Comparison::Equal, a),
        ]
        .contains(&ties);
        if op.comparison != Comparison::Less || !is_tie {
            return None;
        }
        pairs.push([a, b]);
        order = rest;
    }
    pairs.push(order.matches::<Compare, 2>().filter(|_| ordered(order))?.1);
    Some(pairs)
}

/// The keys as a function of one element of each operand, and whether each descends.
fn keys(comparator: &Graph) -> Option<(Scalar, Vec<bool>)> {
    let builder = Builder::new();
    let ports = comparator.inputs();
    let element = |builder| {
        let declared = ports
            .iter()
            .step_by(2)
            .map(|port| Builder::input(builder, "element", comparator.ty(port.value).clone()));
        declared.collect::<Vec<_>>()
    };
    let compared = |builder, left: &[_], right: &[_]| {
        let arguments: Vec<Expr> = left.iter().zip(right).flat_map(|(&a, &b)| [a, b]).collect();
        comparisons(*comparator.inline(builder, &arguments).ok()?.first()?)
    };
    // A builder shares equal nodes. So a side that stays the same when one element is changed
    // depends on the other alone.
    let a = element(&builder);
    let b = element(&builder);
    let mixed = compared(&builder, &a, &b)?;
    let of_a = compared(&builder, &a, &a)?;
    let of_b = compared(&builder, &b, &b)?;
    let mut descending = Vec::new();
    for ((&pair, &[a, other_a]), &[b, other_b]) in mixed.iter().zip(&of_a).zip(&of_b) {
        if a != other_a || b != other_b || (pair != [a, b] && pair != [b, a]) {
            return None;
        }
        descending.push(pair != [a, b]);
    }

    let keys = Builder::new();
    let only = element(&keys);
    for [key, _] in compared(&keys, &only, &only)? {
        keys.output("key", key);
    }
    Some((Scalar(keys.finish().ok()?), descending))
}

pub fn sort<'g>(node: &Node<'_, 'g>) -> Outcome<Vec<Expr<'g>>> {
    let [body] = node.regions()?;
    let rank = node.operands.first().ok_or("it has no operand")?.rank();
    let listed = node.listed("dimension", 1, Some(-1))?[0]
        .as_const()
        .unwrap_or_default();
    ensure!(
        (-(rank as i64)..rank as i64).contains(&listed),
        "{} has no axis {listed}",
        node.operands[0].ty()
    );
    let axis = listed.rem_euclid(rank as i64) as usize;
    let last = rank - 1;
    let comparator = Scalar::of(node, body, 2 * node.operands.len())?;
    let (keys, descending) =
        keys(&comparator.0).ok_or("its comparator must compare keys, one after another")?;
    ensure!(
        node.operands.iter().all(|x| x.rank() == rank),
        "its operands differ in rank"
    );
    let rows: Vec<Expr> = node
        .operands
        .iter()
        .map(|x| x.move_axis(axis, last))
        .collect();

    // Each sort is stable, so the most significant key comes last.
    let mut order: Option<Expr> = None;
    for (key, descending) in keys.map(node, &rows)?.into_iter().zip(descending).rev() {
        let positions = node.builder.apply(
            ArgSort { descending },
            &[order.map_or(key, |order| take_along(key, last, order))],
        );
        order = Some(order.map_or(positions, |order| take_along(order, last, positions)));
    }
    let order = order.ok_or("its comparator has no key")?;
    Ok(rows
        .into_iter()
        .map(|x| take_along(x, last, order).move_axis(last, axis))
        .collect())
}

pub fn top_k<'g>(node: &Node<'_, 'g>) -> Outcome<Vec<Expr<'g>>> {
    let nested = node
        .optional("composite_attributes")
        .and_then(|attributes| attributes.field("k"));
    let count = nested.or(node.optional("k")).and_then(Attribute::as_ints);
    let (Some(&[count]), [x]) = (count.as_deref(), node.exactly()?) else {
        return Err("`k` must be a number".into());
    };
    largest(x, &count.into())
}

pub fn dynamic_top_k<'g>(node: &Node<'_, 'g>) -> Outcome<Vec<Expr<'g>>> {
    let [x, count] = node.exactly()?;
    largest(x, &Dim::product(&node.bind_dims(count.reshape(&[]))?))
}

fn largest<'g>(x: Expr<'g>, count: &Dim) -> Outcome<Vec<Expr<'g>>> {
    ensure!(x.rank() > 0, "a scalar has no largest entries");
    let [values, positions] = sorted_prefix(x, x.last_axis(), count, true);
    Ok(vec![values, positions.cast(DType::I32)])
}
