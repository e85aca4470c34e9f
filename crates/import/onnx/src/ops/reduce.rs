//! Operators that combine the entries of axes.

pub use schwann_decompose::reduce::*;
use schwann_ir::ops::{Reduction, Scan, ScanReduction};
use schwann_ir::{Dim, Expr};

use super::axes;
use super::dynamic::{self, Listed};
use crate::error::Outcome;
use crate::node::Node;

pub fn over_axes<'g>(node: &Node<'_, 'g>, reducer: Reducer) -> Outcome<Expr<'g>> {
    if let Some(listed) = node.varying_input(1)? {
        let x = node.input(0)?;
        let all_if_empty = !node.flag("noop_with_empty_axes", false)?;
        let listed = Listed::new(listed, x.rank());
        let result = dynamic::reduce(node, x, listed, all_if_empty, reducer)?;
        return if node.flag("keepdims", true)? {
            Ok(result)
        } else {
            dynamic::squeeze(node, result, listed)
        };
    }
    let x = node.input(0)?;
    let listed = node.axes_either_way(1)?.unwrap_or_default();
    let reduces_all = !node.flag("noop_with_empty_axes", false)? && listed.is_empty();
    let reduced = if reduces_all {
        (0..x.rank()).collect()
    } else {
        axes::resolve_all(&listed, x.rank())?
    };
    drop_unless_kept(node, reducer(x, &reduced), &reduced)
}

pub fn global_pool<'g>(node: &Node<'_, 'g>, reducer: Reducer) -> Outcome<Expr<'g>> {
    let x = node.input(0)?;
    Ok(reducer(
        x,
        &(2..axes::image_shape(x)?.len()).collect::<Vec<_>>(),
    ))
}

fn drop_unless_kept<'g>(
    node: &Node<'_, 'g>,
    result: Expr<'g>,
    reduced: &[usize],
) -> Outcome<Expr<'g>> {
    Ok(if node.flag("keepdims", true)? {
        result
    } else {
        result.reshape(&axes::without(&result.shape(), reduced))
    })
}

pub fn arg_reduce<'g>(node: &Node<'_, 'g>, extreme: Reduction) -> Outcome<Expr<'g>> {
    let x = node.input(0)?;
    let axis = axes::resolve(node.int("axis", 0)?, x.rank())?;
    drop_unless_kept(
        node,
        arg_extreme(x, axis, extreme, node.flag("select_last_index", false)?),
        &[axis],
    )
}

pub fn cumulative_log_sum_exp<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let x = node.input(0)?;
    let axis = axes::resolve(node.int("axis", 0)?, x.rank())?;
    Ok(node.builder.apply(
        Scan {
            reduction: ScanReduction::LogSumExp,
            axis,
        },
        &[x],
    ))
}

pub fn scan<'g>(node: &Node<'_, 'g>, reduction: ScanReduction) -> Outcome<Expr<'g>> {
    let input = node.input(0)?;
    let (x, axis) = match node.known_constants(1)?.as_deref() {
        Some(&[axis]) => (input, axes::resolve(axis, input.rank())?),
        Some(_) => return Err("expected one axis".into()),
        None => (dynamic::around_axis(node, input, node.input(1)?)?, 1),
    };
    let size = x.dim(axis);
    let is_reversed = node.flag("reverse", false)?;
    let orient = |x: Expr<'g>| {
        if is_reversed {
            x.slice(axis, &(&size - &Dim::ONE), &size, -1)
        } else {
            x
        }
    };
    let mut sums = node.builder.apply(Scan { reduction, axis }, &[orient(x)]);
    if node.flag("exclusive", false)? {
        let before: Vec<Dim> = (0..x.rank())
            .map(|other| usize::from(other == axis).into())
            .collect();
        sums = sums
            .pad(
                &before,
                &vec![Dim::ZERO; x.rank()],
                f64::from(reduction == ScanReduction::Product),
            )
            .slice(axis, &Dim::ZERO, &size, 1);
    }
    Ok(orient(sums).reshape(&input.shape()))
}
