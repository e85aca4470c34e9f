//! Losses of classifiers, whose scores have the classes on axis 1.

use schwann_ir::ops::Comparison;
use schwann_ir::{DType, Expr};

use super::index::{checked, gather_at};
use super::{axes, norm, reduce, widen};
use crate::error::{Outcome, ensure};
use crate::node::Node;

#[derive(Clone, Copy)]
enum LossReduction {
    WeightedMean,
    Sum,
    None,
}

pub fn negative_log_likelihood<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let x = node.input(0)?;
    Ok(of_log_probabilities(node, widen(x))?.cast(x.dtype()))
}

/// Gives the loss and the logarithms of the probabilities.
pub fn softmax_cross_entropy<'g>(node: &Node<'_, 'g>) -> Outcome<Vec<Expr<'g>>> {
    let scores = node.input(0)?;
    let logarithms = norm::log_softmax_along(widen(scores), 1);
    Ok(vec![
        of_log_probabilities(node, logarithms)?.cast(scores.dtype()),
        logarithms.cast(scores.dtype()),
    ])
}

fn of_log_probabilities<'g>(node: &Node<'_, 'g>, x: Expr<'g>) -> Outcome<Expr<'g>> {
    let shape = axes::image_shape(x)?;
    let labels = node.input(1)?;
    let builder = node.builder;
    let fits = labels.dtype().is_integer() && labels.rank() == x.last_axis();
    ensure!(fits, "{} does not hold labels for {}", labels.ty(), x.ty());
    let labels = labels
        .cast(DType::I64)
        .broadcast(&axes::without(&shape, &[1]));
    let is_ignored = node
        .optional_int("ignore_index")?
        .map(|ignored| builder.size(&ignored.into()));
    let is_ignored = is_ignored.map(|ignored| labels.compare(Comparison::Equal, ignored));
    let unless_ignored = |values: Expr<'g>| {
        is_ignored.map_or(values, |mask| mask.select(values.scalar(0.0), values))
    };

    let classes = checked(unless_ignored(labels), &shape[1]);
    let position = |axis: usize| {
        axes::align(
            builder.iota(&shape[axis]),
            axis.saturating_sub(1),
            labels.rank(),
        )
    };
    let coordinates: Vec<_> = (0..shape.len())
        .map(|axis| if axis == 1 { classes } else { position(axis) })
        .collect();
    let weights = match node.optional_input(2) {
        Some(weights) => widen(weights).reshape(&shape[1..2]).gather(0, classes),
        None => x.scalar(1.0).broadcast(&labels.shape()),
    };
    let losses = unless_ignored(-gather_at(x, &coordinates) * weights);

    let total = |values: Expr<'g>| {
        reduce::sum(values, &(0..labels.rank()).collect::<Vec<_>>()).reshape(&[])
    };
    let reductions = [
        ("mean", LossReduction::WeightedMean),
        ("sum", LossReduction::Sum),
        ("none", LossReduction::None),
    ];
    Ok(match node.choice("reduction", &reductions)? {
        LossReduction::WeightedMean => total(losses) / total(unless_ignored(weights)),
        LossReduction::Sum => total(losses),
        LossReduction::None => losses,
    })
}
