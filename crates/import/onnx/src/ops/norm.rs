//! Softmax and the normalizations. The IR's composites work on the last axis, so rows are brought
//! there.

pub use schwann_decompose::norm::*;
use schwann_ir::ops::{Comparison, Norm, Reduction, Softmax, UnaryFn};
use schwann_ir::{DType, Expr};

use super::math::reciprocal;
use super::{axes, reduce, widen};
use crate::error::{Outcome, ensure};
use crate::node::Node;
use crate::tensor;

const DEFAULT_EPSILON: f32 = 1e-5;

pub fn softmax<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    on_softmax_rows(node, |rows| node.builder.apply(Softmax {}, &[rows]))
}

pub fn log_softmax<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    on_softmax_rows(node, |rows| {
        log_softmax_along(widen(rows), rows.last_axis()).cast(rows.dtype())
    })
}

pub fn hardmax<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    on_softmax_rows(node, |rows| {
        let winner = reduce::arg_extreme(rows, rows.last_axis(), Reduction::Max, false);
        node.builder
            .iota(&rows.dim(rows.last_axis()))
            .compare(Comparison::Equal, winner)
            .cast(rows.dtype())
    })
}

/// Before opset 13 a row runs through `axis` and all later axes; from then on through `axis` alone.
fn on_softmax_rows<'g>(
    node: &Node<'_, 'g>,
    function: impl Fn(Expr<'g>) -> Expr<'g>,
) -> Outcome<Expr<'g>> {
    let x = node.input(0)?;
    let flattens = node.opset < 13;
    let axis = axes::resolve(node.int("axis", if flattens { 1 } else { -1 })?, x.rank())?;
    Ok(if flattens {
        function(merge_from(x, axis)).reshape(&x.shape())
    } else {
        function(x.move_axis(axis, x.last_axis())).move_axis(x.last_axis(), axis)
    })
}

/// The type in which the model wants the statistics. `Norm` computes in `f32`, or in `f64` for such
/// an input.
fn stash_type(node: &Node<'_, '_>, x: Expr<'_>) -> Outcome<DType> {
    let stash = tensor::dtype(node.int("stash_type", 1)?)?;
    let is_honoured = stash.is_float() && stash.size() <= widen(x).dtype().size();
    ensure!(
        is_honoured,
        "a `stash_type` of {stash} is not supported for {}",
        x.dtype()
    );
    Ok(stash)
}

pub fn layer<'g>(node: &Node<'_, 'g>) -> Outcome<Vec<Expr<'g>>> {
    over_trailing_axes(node, true, node.optional_input(2))
}

pub fn root_mean_square<'g>(node: &Node<'_, 'g>) -> Outcome<Vec<Expr<'g>>> {
    over_trailing_axes(node, false, None)
}

/// Gives the result; then, if the node has more outputs, the mean if it is taken, and the inverse
/// deviation.
fn over_trailing_axes<'g>(
    node: &Node<'_, 'g>,
    centered: bool,
    bias: Option<Expr<'g>>,
) -> Outcome<Vec<Expr<'g>>> {
    let x = node.input(0)?;
    let gain = node.input(1)?;
    let axis = axes::resolve(node.int("axis", -1)?, x.rank())?;
    let stash = stash_type(node, x)?;
    let norm = Norm {
        centered,
        eps: node.float("epsilon", DEFAULT_EPSILON)?,
    };

    let is_row = |values: Expr| values.rank() <= x.rank() - axis && values.dtype() == x.dtype();
    let mut results = vec![if is_row(gain) && bias.is_none_or(is_row) {
        normalize(&norm, x, axis, Some(gain), bias)
    } else {
        let scaled =
            normalize(&norm, x, axis, None, None).cast(gain.dtype()) * gain.broadcast(&x.shape());
        bias.map_or(scaled, |bias| scaled + bias.broadcast(&x.shape()))
    }];
    if node.proto.output.len() > 1 {
        let mut deviations = widen(x);
        let row: Vec<usize> = (axis..x.rank()).collect();
        if centered {
            let mean = deviations.mean(&row);
            results.push(mean.cast(stash));
            deviations = deviations - mean;
        }
        results.push(
            reciprocal(((deviations * deviations).mean(&row) + norm.eps).unary(UnaryFn::Sqrt))
                .cast(stash),
        );
    }
    Ok(results)
}

pub fn instance<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let x = node.input(0)?;
    axes::image_shape(x)?;
    let norm = Norm {
        centered: true,
        eps: node.float("epsilon", DEFAULT_EPSILON)?,
    };
    Ok(scale_channels(
        normalize(&norm, x, 2, None, None),
        node.input(1)?,
        node.input(2)?,
    ))
}

/// The gain and the bias have an entry for each group before opset 21, and from then on for each
/// channel.
pub fn group<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let x = node.input(0)?;
    let gain = node.input(1)?;
    let bias = node.input(2)?;
    let shape = axes::image_shape(x)?;
    let groups = node.required_int("num_groups")?;
    ensure!(groups > 0, "there cannot be {groups} groups");
    stash_type(node, x)?;
    let normalized = normalize_groups(x, groups as usize, node.float("epsilon", DEFAULT_EPSILON)?);
    Ok(if node.opset < 21 {
        scale_channels(normalized, gain, bias).reshape(&shape)
    } else {
        scale_channels(normalized.reshape(&shape), gain, bias)
    })
}

/// In training the statistics are those of the batch, and the running ones are given back, updated.
pub fn batch<'g>(node: &Node<'_, 'g>) -> Outcome<Vec<Expr<'g>>> {
    // What `spatial` says shows in the shapes of the statistics.
    node.allow(&["spatial"]);
    let x = node.input(0)?;
    let is_training = node.flag("training_mode", false)?;
    let has_more_outputs = node
        .proto
        .output
        .iter()
        .skip(1)
        .any(|name| !name.is_empty());
    ensure!(
        is_training || !has_more_outputs,
        "training mode needs opset 14 and `training_mode`"
    );
    axes::image_shape(x)?;
    let wide = widen(x);
    let momentum = node.float("momentum", 0.9)?;
    let vector = |index| node.input(index).map(|values| values.cast(wide.dtype()));
    let gain = vector(1)?;
    let bias = vector(2)?;
    let mut mean = vector(3)?;
    let mut variance = vector(4)?;
    let mut running = Vec::new();
    if is_training {
        [mean, variance] = channel_statistics(wide);
        for (index, current) in [(3, mean), (4, variance)] {
            running.push(
                (vector(index)? * momentum + current * (1.0 - momentum))
                    .cast(node.input(index)?.dtype()),
            );
        }
    }
    let normalized = normalize_channels(
        wide,
        [gain, bias, mean, variance],
        node.float("epsilon", DEFAULT_EPSILON)?,
    );
    Ok([vec![normalized.cast(x.dtype())], running].concat())
}
