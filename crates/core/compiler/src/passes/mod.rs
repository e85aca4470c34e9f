//! Rewrites that every back end shares.
//!
//! A rule looks at one new expression, whose operands are already in their final form, and may
//! offer an equivalent. Every rule's result has fewer or cheaper nodes on the path, so rewriting
//! terminates.

mod arithmetic;
mod attention;
mod dead;
mod gelu;
mod movement;
mod norm;
mod polynomial;
mod softmax;
mod swish;

use dead::LiveCounts;
use schwann_ir::ops::BinaryFn;
use schwann_ir::{Expr, Graph, TypeError};

type Rule = for<'g> fn(Expr<'g>) -> Option<Expr<'g>>;

const RULES: &[Rule] = &[
    movement::drop_identity,
    movement::merge_views,
    movement::transpose_as_reshape,
    movement::split_before_transpose,
    movement::unflatten_matmul,
    movement::gather_before_dequantize,
    arithmetic::compute_before_broadcast,
    arithmetic::merge_scales,
    arithmetic::drop_zero,
    arithmetic::expand_power,
    arithmetic::count_from_zero,
    gelu::recover,
    swish::recover,
    softmax::recover,
    norm::recover,
    norm::absorb_affine,
    attention::recover,
    attention::drop_zero_bias,
];

/// Simplifies `graph`, recovers its composites and leaves out its dead work. Results may change by
/// rounding.
pub fn optimize(graph: &Graph) -> Result<Graph, TypeError> {
    optimize_with(graph, LiveCounts::Exact)
}

/// As [`optimize`], for a device, where each new shape takes long to prepare. A little of a batch's
/// padding is kept, so that shapes repeat.
pub fn optimize_for_device(graph: &Graph) -> Result<Graph, TypeError> {
    optimize_with(graph, LiveCounts::Bucketed)
}

fn optimize_with(graph: &Graph, counts: LiveCounts) -> Result<Graph, TypeError> {
    let settled = graph.rewrite(&settle)?;
    dead::skip(&settled, counts)?.map_or(Ok(settled), |lean| lean.rewrite(&settle))
}

/// Optimizes `graph` for training: as [`optimize`] does, but it keeps padding tokens, whose removal
/// has no gradient.
pub fn simplify(graph: &Graph) -> Result<Graph, TypeError> {
    let settled = graph.rewrite(&settle)?;
    dead::move_slices_up(&settled)?.map_or(Ok(settled), |lean| lean.rewrite(&settle))
}

/// Applies only the rewrite rules, which leave all collectives in place and in order.
pub(crate) fn tidy(graph: &Graph) -> Result<Graph, TypeError> {
    graph.rewrite(&settle)
}

/// Applies rules to `expr` until none matches. Rules call this on the inner nodes that they make.
fn settle(mut expr: Expr<'_>) -> Expr<'_> {
    while let Some(better) = RULES
        .iter()
        .find_map(|rule| rule(expr).filter(|&better| better != expr))
    {
        expr = better;
    }
    expr
}

/// `expr` as `(scale, x)`, if it is a float `x` multiplied or divided by a constant.
fn as_scaled(expr: Expr<'_>) -> Option<(f64, Expr<'_>)> {
    let product = expr
        .as_either_order(BinaryFn::Mul)
        .find_map(|[x, by]| Some((by.as_scalar()?, x)));
    let quotient = || {
        expr.as_binary(BinaryFn::Div)
            .and_then(|[x, by]| Some((by.as_scalar()?.recip(), x)))
    };
    product
        .or_else(quotient)
        .filter(|(scale, _)| expr.dtype().is_float() && scale.is_normal())
}

/// `expr` as `(scale, x)`, with a scale of 1 if it is not scaled by a constant.
fn unscale(expr: Expr<'_>) -> (f64, Expr<'_>) {
    as_scaled(expr).unwrap_or((1.0, expr))
}

/// Whether a constant of the model stands for `exact`, given that it was rounded to `f32` along the
/// way.
fn is_close(found: f64, exact: f64) -> bool {
    (found - exact).abs() <= 1e-6 * exact.abs()
}
