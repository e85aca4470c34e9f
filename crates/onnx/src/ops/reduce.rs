//! Operators that combine the entries of axes.

use schwann_ir::ops::{BinaryFn, Comparison, Cumulate, Reduction, Running, UnaryFn};
use schwann_ir::{DType, Dim, Expr};

use super::dynamic::{self, Listed};
use super::{axes, widen};
use crate::error::Outcome;
use crate::node::Node;

/// Reduces the given axes to size 1.
type Reducer = for<'g> fn(Expr<'g>, &[usize]) -> Expr<'g>;

pub fn over_axes<'g>(node: &Node<'_, 'g>, reducer: Reducer) -> Outcome<Expr<'g>> {
    if let Some(listed) = node.varying_input(1)? {
        let (x, all_if_empty) = (node.input(0)?, !node.flag("noop_with_empty_axes", false)?);
        let listed = Listed::new(listed, x.rank());
        let result = dynamic::reduce(node, x, listed, all_if_empty, reducer)?;
        return if node.flag("keepdims", true)? { Ok(result) } else { dynamic::squeeze(node, result, listed) };
    }
    let (x, listed) = (node.input(0)?, node.axes_either_way(1)?.unwrap_or_default());
    let reduces_all = !node.flag("noop_with_empty_axes", false)? && listed.is_empty();
    let reduced = if reduces_all { (0..x.rank()).collect() } else { axes::resolve_all(&listed, x.rank())? };
    drop_unless_kept(node, reducer(x, &reduced), &reduced)
}

pub fn global_pool<'g>(node: &Node<'_, 'g>, reducer: Reducer) -> Outcome<Expr<'g>> {
    let x = node.input(0)?;
    Ok(reducer(x, &(2..axes::image_shape(x)?.len()).collect::<Vec<_>>()))
}

fn drop_unless_kept<'g>(node: &Node<'_, 'g>, result: Expr<'g>, reduced: &[usize]) -> Outcome<Expr<'g>> {
    Ok(if node.flag("keepdims", true)? { result } else { result.reshape(&axes::without(&result.shape(), reduced)) })
}

pub fn sum<'g>(x: Expr<'g>, axes: &[usize]) -> Expr<'g> {
    x.reduce(Reduction::Sum, axes)
}

pub fn max<'g>(x: Expr<'g>, axes: &[usize]) -> Expr<'g> {
    x.reduce(Reduction::Max, axes)
}

pub fn mean<'g>(x: Expr<'g>, axes: &[usize]) -> Expr<'g> {
    widen(x).mean(axes).cast(x.dtype())
}

pub fn length<'g>(x: Expr<'g>, axes: &[usize]) -> Expr<'g> {
    let real = as_real(x);
    sum(real * real, axes).unary(UnaryFn::Sqrt).cast(x.dtype())
}

pub fn log_sum<'g>(x: Expr<'g>, axes: &[usize]) -> Expr<'g> {
    sum(as_real(x), axes).unary(UnaryFn::Log).cast(x.dtype())
}

/// Shifts by the largest entry so that no power overflows; but not by an infinity, which would give NaN.
pub fn log_sum_exp<'g>(x: Expr<'g>, axes: &[usize]) -> Expr<'g> {
    let real = as_real(x);
    let largest = max(real, axes);
    let is_finite = largest.unary(UnaryFn::Abs).compare(Comparison::Less, real.scalar(f64::INFINITY));
    let shift = is_finite.select(largest, real.scalar(0.0));
    (log_sum((real - shift).unary(UnaryFn::Exp), axes) + shift).cast(x.dtype())
}

fn as_real(x: Expr<'_>) -> Expr<'_> {
    if x.dtype().is_float() { widen(x) } else { x.cast(DType::F64) }
}

pub fn position_of<'g>(node: &Node<'_, 'g>, extreme: Reduction) -> Outcome<Expr<'g>> {
    let x = node.input(0)?;
    let axis = axes::resolve(node.int("axis", 0)?, x.rank())?;
    drop_unless_kept(node, extreme_place(x, axis, extreme, node.flag("select_last_index", false)?), &[axis])
}

/// The first or last position of the extreme entry. NaN counts as extreme, as in NumPy.
pub fn extreme_place(x: Expr<'_>, axis: usize, extreme: Reduction, takes_last: bool) -> Expr<'_> {
    let mut is_extreme = x.compare(Comparison::Equal, x.reduce(extreme, &[axis]));
    if x.dtype().is_float() {
        is_extreme = is_extreme.binary(BinaryFn::Or, x.is_nan());
    }
    let places = axes::align(x.builder().iota(&x.dim(axis)), axis, x.rank());
    let pick = if takes_last { Reduction::Max } else { Reduction::Min };
    is_extreme.select(places, places.scalar(pick.identity())).reduce(pick, &[axis])
}

pub fn running_log_sum_exp<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let x = node.input(0)?;
    let axis = axes::resolve(node.int("axis", 0)?, x.rank())?;
    Ok(node.builder.apply(Cumulate { running: Running::LogSumExp, axis }, &[x]))
}

pub fn running_total<'g>(node: &Node<'_, 'g>, running: Running) -> Outcome<Expr<'g>> {
    let input = node.input(0)?;
    let (x, axis) = match node.known_constants(1)?.as_deref() {
        Some(&[axis]) => (input, axes::resolve(axis, input.rank())?),
        Some(_) => return Err("expected one axis".into()),
        None => (dynamic::around_axis(node, input, node.input(1)?)?, 1),
    };
    let (size, is_reversed) = (x.dim(axis), node.flag("reverse", false)?);
    let orient = |x: Expr<'g>| if is_reversed { x.slice(axis, &(&size - &Dim::ONE), &size, -1) } else { x };
    let mut sums = node.builder.apply(Cumulate { running, axis }, &[orient(x)]);
    if node.flag("exclusive", false)? {
        let before: Vec<Dim> = (0..x.rank()).map(|other| usize::from(other == axis).into()).collect();
        sums = sums.pad(&before, &vec![Dim::ZERO; x.rank()], f64::from(running == Running::Product)).slice(
            axis,
            &Dim::ZERO,
            &size,
            1,
        );
    }
    Ok(orient(sums).reshape(&input.shape()))
}
