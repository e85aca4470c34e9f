//! Activations and normalizations. Narrow floats are computed in `f32`.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use super::{Composite, Reduction, UnaryFn, exactly};
use crate::requirement::Requirements;
use crate::text::attrs;
use crate::{DType, Expr, Type, TypeError};

pub(super) fn widen(x: Expr<'_>) -> Expr<'_> {
    if x.dtype() == DType::F64 {
        x
    } else {
        x.cast(DType::F32)
    }
}

/// The Gaussian error linear unit: `x` times the probability that a standard normal is below `x`.
#[derive(Clone, Debug, PartialEq)]
pub struct Gelu {
    /// Whether that probability is approximated with a hyperbolic tangent.
    pub tanh: bool,
}
attrs!(Gelu "gelu" { tanh });

impl Gelu {
    /// The coefficient of `x^3` in the approximation.
    pub const CUBIC: f64 = 0.044715;
}

impl Composite for Gelu {
    fn infer(&self, operands: &[&Type], _: &mut Requirements) -> Result<Type, TypeError> {
        let [x] = exactly(operands)?;
        x.expect_float()?;
        Ok(x.clone())
    }

    fn expand<'g>(&self, operands: &[Expr<'g>]) -> Expr<'g> {
        let x = widen(operands[0]);
        let odd_part = if self.tanh {
            ((x + x * x * x * Self::CUBIC) * FRAC_2_PI.sqrt()).unary(UnaryFn::Tanh)
        } else {
            (x * FRAC_1_SQRT_2).unary(UnaryFn::Erf)
        };
        (x * 0.5 * (odd_part + 1.0)).cast(operands[0].dtype())
    }
}

/// `x` times its sigmoid, also known as SiLU.
#[derive(Clone, Debug, PartialEq)]
pub struct Swish {
    /// Whether a ramp from 0 at -3 to 1 at 3 stands in for the sigmoid.
    pub hard: bool,
}
attrs!(Swish "swish" { hard });

impl Composite for Swish {
    fn infer(&self, operands: &[&Type], _: &mut Requirements) -> Result<Type, TypeError> {
        let [x] = exactly(operands)?;
        x.expect_float()?;
        Ok(x.clone())
    }

    fn expand<'g>(&self, operands: &[Expr<'g>]) -> Expr<'g> {
        let x = widen(operands[0]);
        let gate = if self.hard {
            ((x + 3.0) / 6.0).max(x.scalar(0.0)).min(x.scalar(1.0))
        } else {
            x.unary(UnaryFn::Sigmoid)
        };
        (x * gate).cast(operands[0].dtype())
    }
}

/// Exponentiates each row, along the last axis, and scales it to a sum of 1.
#[derive(Clone, Debug, PartialEq)]
pub struct Softmax {}
attrs!(Softmax "softmax" {});

impl Composite for Softmax {
    fn infer(&self, operands: &[&Type], _: &mut Requirements) -> Result<Type, TypeError> {
        let [x] = exactly(operands)?;
        x.expect_float()?;
        x.split_last::<1>()?;
        Ok(x.clone())
    }

    fn expand<'g>(&self, operands: &[Expr<'g>]) -> Expr<'g> {
        let x = widen(operands[0]);
        let row = [x.last_axis()];
        let powers = (x - x.reduce(Reduction::Max, &row)).unary(UnaryFn::Exp);
        (powers / powers.reduce(Reduction::Sum, &row)).cast(operands[0].dtype())
    }
}

/// Divides each row, along the last axis, by its root mean square; then applies a gain and a bias
/// vector.
#[derive(Clone, Debug, PartialEq)]
pub struct Norm {
    /// Whether the row's mean is subtracted first: layer normalization, rather than RMS
    /// normalization.
    pub centered: bool,
    /// Added to the mean square.
    pub eps: f64,
}
attrs!(Norm "norm" { centered, eps });

impl Composite for Norm {
    fn infer(
        &self,
        operands: &[&Type],
        requirements: &mut Requirements,
    ) -> Result<Type, TypeError> {
        let [x, gain, bias] = exactly(operands)?;
        x.expect_float()?;
        let row = x.with_shape(x.split_last::<1>()?.1.clone());
        requirements.same_type(gain, &row)?;
        requirements.same_type(bias, &row)?;
        Ok(x.clone())
    }

    fn expand<'g>(&self, operands: &[Expr<'g>]) -> Expr<'g> {
        let x = widen(operands[0]);
        let gain = operands[1];
        let bias = operands[2];
        let row = [x.last_axis()];
        let x = if self.centered { x - x.mean(&row) } else { x };
        (x / ((x * x).mean(&row) + self.eps).unary(UnaryFn::Sqrt)).cast(gain.dtype()) * gain + bias
    }
}
