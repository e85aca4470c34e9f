//! Recovers attention from `softmax(scores) v`, however the scores are scaled, biased and masked.

use schwann_ir::ops::{
    Attention, BinaryFn, Compare, Comparison, EmptyRows, MatMul, Select, Sequences, Softmax,
    UnaryFn,
};
use schwann_ir::{DType, Expr, Op};

use super::{as_scaled, settle, unscale};

pub(super) fn recover(expr: Expr<'_>) -> Option<Expr<'_>> {
    let (_, [weights, v]) = expr
        .matches::<MatMul, 2>()
        .filter(|_| expr.dtype() == DType::F32)?;
    let (weights, empty_rows) =
        without_nan_guard(weights).map_or((weights, EmptyRows::Nan), |raw| (raw, EmptyRows::Zeros));
    let (_, [scores]) = weights.matches::<Softmax, 1>()?;
    let Scores {
        q,
        keys_transposed,
        scale,
        bias,
        masking,
    } = Scores::of(scores, 6)?;

    let (q_scale, q) = unscale(q);
    let (k_scale, keys_transposed) = unscale(keys_transposed);
    let attention = Attention {
        scale: scale * q_scale * k_scale,
        causal: false,
        masking,
        empty_rows,
        sequences: Sequences::Dense,
    };
    let operands: Vec<Expr> = [q, settle(keys_transposed.transpose_matrix()), v]
        .into_iter()
        .chain(bias)
        .collect();
    Some(expr.builder().apply(attention, &operands))
}

/// Drops a bias of zeros, which is what a mask that hides nothing becomes.
pub(super) fn drop_zero_bias(expr: Expr<'_>) -> Option<Expr<'_>> {
    let (Op::Attention(attention), operands) = expr.definition()? else {
        return None;
    };
    let (rest, bias) = operands.split_at(3 + attention.sequences.tables());
    (bias.first()?.as_scalar()? == 0.0).then(|| expr.builder().apply(attention, rest))
}

/// `x`, if `expr` is `x` with zeros for its NaNs.
fn without_nan_guard(expr: Expr<'_>) -> Option<Expr<'_>> {
    let (_, [is_nan, zero, x]) = expr.matches::<Select, 3>()?;
    let (compare, operands) = is_nan.as_unary(UnaryFn::Not)?.matches::<Compare, 2>()?;
    (compare.comparison == Comparison::Equal && operands == [x, x] && zero.as_scalar() == Some(0.0))
        .then_some(x)
}

/// `scale * q keys_transposed + bias`.
struct Scores<'g> {
    q: Expr<'g>,
    keys_transposed: Expr<'g>,
    scale: f64,
    bias: Option<Expr<'g>>,
    /// Whether the bias stands for a choice between the score and a very low constant.
    masking: bool,
}

impl<'g> Scores<'g> {
    /// Looks for the matmul at most `depth` nodes below `expr`.
    fn of(expr: Expr<'g>, depth: usize) -> Option<Self> {
        if let Some((_, [q, keys_transposed])) = expr.matches::<MatMul, 2>() {
            return Some(Self {
                q,
                keys_transposed,
                scale: 1.0,
                bias: None,
                masking: false,
            });
        }
        let depth = depth.checked_sub(1)?;
        let biased = |inner: Expr<'g>, change: &dyn Fn(Expr<'g>) -> Expr<'g>| {
            let scores = Self::of(inner, depth)?;
            let bias = scores
                .bias
                .unwrap_or_else(|| expr.scalar(0.0).broadcast(&expr.shape()));
            Some(Self {
                bias: Some(settle(change(bias))),
                ..scores
            })
        };

        if let Some((by, inner)) = as_scaled(expr) {
            // A mask must stay low enough to be one.
            let scores = Self::of(inner, depth).filter(|scores| !scores.masking || by > 1e-6)?;
            return Some(Self {
                scale: scores.scale * by,
                bias: scores.bias.map(|bias| settle(bias * by)),
                ..scores
            });
        }
        if let Some([inner, term]) = expr.as_binary(BinaryFn::Sub) {
            return biased(inner, &|bias| bias - term);
        }
        if let Some((_, [condition, a, b])) = expr.matches::<Select, 3>() {
            let masks = |fill: Expr| {
                fill.as_scalar()
                    .is_some_and(|fill| fill < Attention::MASKED)
            };
            let scores = match (masks(a), masks(b)) {
                (true, _) => biased(b, &|bias| condition.select(a, bias)),
                (_, true) => biased(a, &|bias| condition.select(bias, b)),
                _ => None,
            };
            return scores.map(|scores| Self {
                masking: true,
                ..scores
            });
        }
        expr.as_either_order(BinaryFn::Add)
            .find_map(|[inner, term]| biased(inner, &|bias| bias + term))
    }
}
