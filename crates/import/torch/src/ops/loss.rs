//! Losses.

use schwann_decompose::norm::log_softmax_along;
use schwann_decompose::reduce::sum;
use schwann_decompose::{Outcome, axes, ensure, loss, scale};
use schwann_ir::Expr;

use crate::call::Call;

/// The target holds labels, or a probability for each class.
pub fn cross_entropy<'g>(call: &Call<'_, 'g>) -> Outcome<Expr<'g>> {
    let given = call.operand("self")?;
    let target = call.tensor("target")?;
    let weights = call.if_given("weight", Call::operand)?;
    let ignored = call.int("ignore_index")?;
    let smoothing = call.float("label_smoothing")?;
    let last = given.last_axis();
    ensure!(given.rank() > 0, "its logits have no axis of classes");
    let classes_last = |x: Expr<'g>| x.move_axis(last.min(1), last);
    let logits = classes_last(given);
    let classes = call
        .builder
        .size(&given.dim(last.min(1)))
        .cast(given.dtype());
    let soft_target_loss = |probabilities: Expr<'g>| {
        let terms = log_softmax_along(logits, last)
            * weights.map_or(probabilities, |weights| probabilities * weights);
        -sum(terms, &[last]).reshape(&logits.shape()[..last])
    };
    let uniform = logits.scalar(smoothing) / classes;
    let (each, counts) = if target.dtype().is_float() {
        let each = soft_target_loss(
            classes_last(target.cast(logits.dtype())) * (1.0 - smoothing) + uniform,
        );
        (each, each.scalar(1.0).broadcast(&each.shape()))
    } else {
        let losses = loss::cross_entropy(logits, target.reshape(&logits.shape()[..last]), ignored);
        let weighted =
            |x: Expr<'g>| weights.map_or(x, |weights| x * weights.gather(0, losses.labels));
        let each = scale(weighted(losses.each), 1.0 - smoothing);
        let smoothed = || {
            each + losses
                .is_ignored
                .select(each.scalar(0.0), soft_target_loss(uniform))
        };
        (
            if smoothing > 0.0 { smoothed() } else { each },
            weighted(losses.counts()),
        )
    };
    let total = |x: Expr<'g>| sum(axes::merge(x, 0..x.rank()), &[0]);
    let reduced = match call.int("reduction")? {
        0 => each,
        1 => total(each) / total(counts),
        _ => total(each),
    };
    Ok(reduced.reshape(call.shape()))
}
