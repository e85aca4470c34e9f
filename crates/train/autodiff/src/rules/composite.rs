//! Rules for the composites for which differentiating the expansion would save or compute far more
//! than is needed.

use schwann_decompose::activation::ramp;
use schwann_decompose::reduce::sum;
use schwann_decompose::slice::part;
use schwann_decompose::widen;
use schwann_ir::ops::{
    Attention, AttentionBackward, Comparison, CrossEntropy, Gelu, GeluDerivative, Norm,
    NormBackward, Sequences, Swish, UnaryFn,
};
use schwann_ir::{DType, Dim, Expr};

use super::movement::summed_to;
use super::{BackwardNode, is_zero, only_where};

pub(super) fn gelu<'g>(gelu: &Gelu, node: &mut BackwardNode<'_, 'g>) -> Expr<'g> {
    let derivative = node.cotangent.builder().apply(
        GeluDerivative { tanh: gelu.tanh },
        &[widen(node.operand(0))],
    );
    node.cotangent * derivative.cast(node.result.dtype())
}

pub(super) fn swish<'g>(swish: &Swish, node: &mut BackwardNode<'_, 'g>) -> Expr<'g> {
    let x = widen(node.operand(0));
    let derivative = if swish.hard {
        ramp(x, 1.0 / 6.0, 0.5)
            + only_where(
                x.unary(UnaryFn::Abs)
                    .compare(Comparison::Less, x.scalar(3.0)),
                x / 6.0,
            )
    } else {
        let gate = x.unary(UnaryFn::Sigmoid);
        gate + x * gate * (x.scalar(1.0) - gate)
    };
    node.cotangent * derivative.cast(node.result.dtype())
}

pub(super) fn softmax<'g>(node: &mut BackwardNode<'_, 'g>) -> Expr<'g> {
    let g = node.cotangent;
    let y = node.result();
    // A fully masked row is NaN. If the model replaces it by zeros, its cotangent is zero and must
    // stay so.
    let y = y
        .is_nan()
        .select(only_where(is_zero(g).unary(UnaryFn::Not), y), y);
    y * (g - sum(g * y, &[y.last_axis()]))
}

pub(super) fn norm(norm: &Norm, node: &mut BackwardNode) {
    let g = node.cotangent;
    let row = node.operands[1].shape();
    let &Norm { centered, eps } = norm;
    node.accumulate(0, |node| {
        g.builder().apply(
            NormBackward { centered, eps },
            &[node.operand(0), node.operand(1), g],
        )
    });
    node.accumulate(1, |node| {
        let gain = g.scalar(1.0).broadcast(&row);
        let bias = g.scalar(0.0).broadcast(&row);
        let normalized = g
            .builder()
            .apply(norm.clone(), &[node.operand(0), gain, bias]);
        summed_to(g * normalized, &row)
    });
    node.accumulate(2, |_| summed_to(g, &row));
}

pub(super) fn cross_entropy<'g>(node: &mut BackwardNode<'_, 'g>) -> Expr<'g> {
    let [g, x, loss] = [node.cotangent, node.operand(0), node.result()].map(widen);
    let labels = node.operand(1);
    // A row that is ignored may have any label, even one whose logit is minus infinity.
    let unless_ignored =
        |value: Expr<'g>, ignored: f64| is_zero(g).select(value.scalar(ignored), value);
    // Two subtractions, since adding a small loss to a large logit would round it away.
    let log_probabilities = x
        - unless_ignored(CrossEntropy::label_logits(x, labels), 0.0)
        - unless_ignored(loss, f64::INFINITY);
    let classes = x.builder().iota(&x.dim(x.last_axis())).cast(DType::I32);
    let is_label = classes.compare(
        Comparison::Equal,
        CrossEntropy::resolve_labels(x, labels).cast(DType::I32),
    );
    let probabilities = log_probabilities.unary(UnaryFn::Exp);
    (is_label.select(probabilities - 1.0, probabilities) * g).cast(node.result.dtype())
}

/// Whether `AttentionBackward` covers this attention, so that the scores need not be saved.
pub(super) fn has_fused_gradient(attention: &Attention, node: &BackwardNode) -> bool {
    let [q, k, v] = [0, 1, 2].map(|index| node.operands[index].ty());
    let has_fixed_bias = node
        .operands
        .get(3)
        .is_none_or(|&bias| !node.pass.needs_gradient(bias));
    attention.sequences == Sequences::Dense && q.dtype == k.dtype && k == v && has_fixed_bias
}

pub(super) fn attention(attention: &Attention, node: &mut BackwardNode) {
    let g = node.cotangent;
    let mut start = Dim::ZERO;
    let mut operands = vec![g];
    for index in 0..node.operands.len() {
        operands.push(node.operand(index));
    }
    // The gradients of Q, K and V, concatenated along the token axis.
    let gradients = g.builder().apply(
        AttentionBackward {
            of: attention.clone(),
        },
        &operands,
    );
    let tokens = g.rank() - 2;
    for index in 0..3 {
        let len = node.operands[index].dim(tokens);
        node.accumulate(index, |_| part(gradients, tokens, &start, &len));
        start = start + len;
    }
}
