//! Rules for the composites whose expansions would keep much more, or compute much more, than they
//! need to.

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
use super::{Step, is_zero, only_where};

pub(super) fn gelu<'g>(gelu: &Gelu, step: &mut Step<'_, 'g>) -> Expr<'g> {
    let slope = step.cotangent.builder().apply(
        GeluDerivative { tanh: gelu.tanh },
        &[widen(step.operand(0))],
    );
    step.cotangent * slope.cast(step.result.dtype())
}

pub(super) fn swish<'g>(swish: &Swish, step: &mut Step<'_, 'g>) -> Expr<'g> {
    let x = widen(step.operand(0));
    let slope = if swish.hard {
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
    step.cotangent * slope.cast(step.result.dtype())
}

pub(super) fn softmax<'g>(step: &mut Step<'_, 'g>) -> Expr<'g> {
    let g = step.cotangent;
    let y = step.result();
    // A row of NaN that has been replaced by zeros stays out of the way.
    let y = y
        .is_nan()
        .select(only_where(is_zero(g).unary(UnaryFn::Not), y), y);
    y * (g - sum(g * y, &[y.last_axis()]))
}

pub(super) fn norm(norm: &Norm, step: &mut Step) {
    let g = step.cotangent;
    let row = step.operands[1].shape();
    let &Norm { centered, eps } = norm;
    step.give(0, |step| {
        g.builder().apply(
            NormBackward { centered, eps },
            &[step.operand(0), step.operand(1), g],
        )
    });
    step.give(1, |step| {
        let [gain, bias] = [1.0, 0.0].map(|neutral| g.scalar(neutral).broadcast(&row));
        summed_to(
            g * g
                .builder()
                .apply(norm.clone(), &[step.operand(0), gain, bias]),
            &row,
        )
    });
    step.give(2, |_| summed_to(g, &row));
}

pub(super) fn cross_entropy<'g>(step: &mut Step<'_, 'g>) -> Expr<'g> {
    let [g, x, loss] = [step.cotangent, step.operand(0), step.result()].map(widen);
    let labels = step.operand(1);
    // A row that is ignored may have any label, even one whose logit is minus infinity.
    let unless_ignored = |own: Expr<'g>, ignored: f64| is_zero(g).select(own.scalar(ignored), own);
    // In two steps, since large logits would swallow a small loss.
    let logarithms = x
        - unless_ignored(CrossEntropy::label_logits(x, labels), 0.0)
        - unless_ignored(loss, f64::INFINITY);
    let classes = x.builder().iota(&x.dim(x.last_axis())).cast(DType::I32);
    let is_label = classes.compare(
        Comparison::Equal,
        CrossEntropy::resolve_labels(x, labels).cast(DType::I32),
    );
    let probabilities = logarithms.unary(UnaryFn::Exp);
    (is_label.select(probabilities - 1.0, probabilities) * g).cast(step.result.dtype())
}

pub(super) fn has_fused_gradient(attention: &Attention, step: &Step) -> bool {
    let [q, k, v] = [0, 1, 2].map(|index| step.operands[index].ty());
    let has_fixed_bias = step
        .operands
        .get(3)
        .is_none_or(|&bias| !step.sweep.wants(bias));
    attention.sequences == Sequences::Dense && q.dtype == k.dtype && k == v && has_fixed_bias
}

pub(super) fn attention(attention: &Attention, step: &mut Step) {
    let g = step.cotangent;
    let mut start = Dim::ZERO;
    let operands: Vec<Expr> = [g]
        .into_iter()
        .chain((0..step.operands.len()).map(|index| step.operand(index)))
        .collect();
    let all = g.builder().apply(
        AttentionBackward {
            of: attention.clone(),
        },
        &operands,
    );
    let tokens = g.rank() - 2;
    for index in 0..3 {
        let len = step.operands[index].dim(tokens);
        step.give(index, |_| part(all, tokens, &start, &len));
        start = start + len;
    }
}
