//! The composites that only training needs: a loss, and the backward operators that have kernels of
//! their own.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI, TAU};

use super::composite::widen;
use super::{Attention, Comparison, Composite, Gelu, Norm, Reduction, Sequences, UnaryFn, exactly};
use crate::requirement::Requirements;
use crate::text::{Attr, Attrs, Parser, attrs};
use crate::types::ensure;
use crate::{DType, Dim, Expr, Op, ParseError, Type, TypeError};

/// Minus the logarithm of the softmax of logits `[.., classes]`, at the labels `int64[.., 1]`. The
/// result has the shape of the labels. A negative label counts from the end.
#[derive(Clone, Debug, PartialEq)]
pub struct CrossEntropy {}
attrs!(CrossEntropy "cross_entropy" {});

impl CrossEntropy {
    /// `labels` with the negative ones counted from the end. A label that is out of range fails.
    pub fn resolve_labels<'g>(logits: Expr<'g>, labels: Expr<'g>) -> Expr<'g> {
        logits
            .builder()
            .iota(&logits.dim(logits.last_axis()))
            .gather(0, labels)
    }

    /// The logit at each label.
    pub fn label_logits<'g>(logits: Expr<'g>, labels: Expr<'g>) -> Expr<'g> {
        let builder = logits.builder();
        let classes = logits.dim(logits.last_axis());
        let starts =
            builder.iota(&labels.ty().count()).reshape(&labels.shape()) * builder.size(&classes);
        logits
            .reshape(&[logits.ty().count()])
            .gather(0, starts + Self::resolve_labels(logits, labels))
    }
}

impl Composite for CrossEntropy {
    fn infer(
        &self,
        operands: &[&Type],
        requirements: &mut Requirements,
    ) -> Result<Type, TypeError> {
        let [logits, labels] = exactly(operands)?;
        logits.expect_float()?;
        let losses = logits.with_shape([logits.split_last::<1>()?.0, &[Dim::ONE]].concat());
        requirements.same_type(labels, &losses.with_dtype(DType::I64))?;
        Ok(losses)
    }

    fn expand<'g>(&self, operands: &[Expr<'g>]) -> Expr<'g> {
        let x = widen(operands[0]);
        let row = [operands[0].last_axis()];
        let largest = x.reduce(Reduction::Max, &row);
        let total = (x - largest)
            .unary(UnaryFn::Exp)
            .reduce(Reduction::Sum, &row);
        (total.unary(UnaryFn::Log) + (largest - Self::label_logits(x, operands[1])))
            .cast(operands[0].dtype())
    }
}

/// The derivative of a [`Gelu`].
#[derive(Clone, Debug, PartialEq)]
pub struct GeluDerivative {
    /// Whether the GELU uses the tanh approximation.
    pub tanh: bool,
}
attrs!(GeluDerivative "gelu_derivative" { tanh });

impl Composite for GeluDerivative {
    fn infer(
        &self,
        operands: &[&Type],
        requirements: &mut Requirements,
    ) -> Result<Type, TypeError> {
        Gelu { tanh: self.tanh }.infer(operands, requirements)
    }

    fn expand<'g>(&self, operands: &[Expr<'g>]) -> Expr<'g> {
        let x = widen(operands[0]);
        let derivative = if self.tanh {
            let scale = 2.0 * FRAC_2_PI.sqrt();
            let gate = (x * (x * x * (scale * Gelu::CUBIC) + scale)).unary(UnaryFn::Sigmoid);
            gate + x * gate * (x.scalar(1.0) - gate) * (x * x * (3.0 * scale * Gelu::CUBIC) + scale)
        } else {
            (x * FRAC_1_SQRT_2).unary(UnaryFn::Erf) * 0.5
                + 0.5
                + x * (x * x * -0.5 - TAU.ln() / 2.0).unary(UnaryFn::Exp)
        };
        derivative.cast(operands[0].dtype())
    }
}

/// The gradient of a [`Norm`] for its input. The operands are that input, the gain, and the
/// gradient of the result.
#[derive(Clone, Debug, PartialEq)]
pub struct NormBackward {
    /// Whether the norm subtracts the mean; see [`Norm::centered`].
    pub centered: bool,
    /// The norm's epsilon.
    pub eps: f64,
}
attrs!(NormBackward "norm_backward" { centered, eps });

impl Composite for NormBackward {
    fn infer(
        &self,
        operands: &[&Type],
        requirements: &mut Requirements,
    ) -> Result<Type, TypeError> {
        let [x, gain, gradient] = exactly(operands)?;
        requirements.same_type(x, gradient)?;
        Norm {
            centered: self.centered,
            eps: self.eps,
        }
        .infer(&[x, gain, gain], requirements)
    }

    fn expand<'g>(&self, operands: &[Expr<'g>]) -> Expr<'g> {
        let row = [operands[0].last_axis()];
        let center = |x: Expr<'g>| if self.centered { x - x.mean(&row) } else { x };
        let x = center(widen(operands[0]));
        let gradient = widen(operands[2]) * widen(operands[1]);
        let power = (x * x).mean(&row) + self.eps;
        let projected = center(gradient) - x * ((gradient * x).mean(&row) / power);
        (projected / power.unary(UnaryFn::Sqrt)).cast(operands[0].dtype())
    }
}

/// The gradients of a dense [`Attention`] whose values are as wide as its keys.
///
/// The operands are the gradient of the attention's result, and then the attention's operands. The
/// result is `[.., m + 2 n, d]`: the gradients of the queries, the keys and the values,
/// concatenated along the token axis. The attention weights are recomputed, so the forward pass
/// need not keep them.
#[derive(Clone, Debug, PartialEq)]
pub struct AttentionBackward {
    /// The forward operator.
    pub of: Attention,
}
attrs!(AttentionBackward "attention_backward" { of });

impl Attr for Attention {
    fn write(&self, out: &mut String) {
        out.push_str(&Op::from(self.clone()).to_string()["attention".len()..]);
    }

    fn parse(parser: &mut Parser) -> Result<Self, ParseError> {
        let mut found = parser.list("(", ")", <Self as Attrs>::parse)?;
        found
            .pop()
            .filter(|_| found.is_empty())
            .ok_or_else(|| parser.error("expected one attention"))
    }
}

impl Composite for AttentionBackward {
    fn infer(
        &self,
        operands: &[&Type],
        requirements: &mut Requirements,
    ) -> Result<Type, TypeError> {
        let [gradient, q, k, v, ..] = operands else {
            return Err(TypeError(
                "expected a gradient, queries, keys and values".into(),
            ));
        };
        ensure!(
            self.of.sequences == Sequences::Dense && k.dtype == q.dtype,
            "expected dense attention in one type"
        );
        let mut result = self.of.infer(&operands[1..], requirements)?;
        requirements.same_type(gradient, &result)?;
        requirements.same_type(k, v)?;
        let tokens = q.rank() - 2;
        result.shape[tokens] = &q.shape[tokens] + &(&k.shape[tokens] + &v.shape[tokens]);
        Ok(result)
    }

    fn expand<'g>(&self, operands: &[Expr<'g>]) -> Expr<'g> {
        let [gradient, q, k, v] = [0, 1, 2, 3].map(|operand| widen(operands[operand]));
        let bias = operands.get(4).copied().map(widen);
        let weights = self.of.weights(q, k, bias);
        let weights_gradient = gradient.matmul(v.transpose_matrix());
        let mean = (weights * weights_gradient).reduce(Reduction::Sum, &[q.last_axis()]);
        let mut scores_gradient = weights * (weights_gradient - mean) * self.of.scale;
        if let Some(bias) = bias.filter(|_| self.of.masking) {
            scores_gradient = bias
                .compare(Comparison::Less, q.scalar(Attention::MASKED))
                .select(q.scalar(0.0), scores_gradient);
        }
        let parts = [
            scores_gradient.matmul(k),
            scores_gradient.transpose_matrix().matmul(q),
            weights.transpose_matrix().matmul(gradient),
        ];
        q.builder()
            .concat(&parts, q.rank() - 2)
            .cast(operands[0].dtype())
    }
}
