//! Primitives that work on each element by itself. Floats are computed in `f64`; integers wrap.

use super::{Context, Primitive, exactly};
use crate::requirement::Requirements;
use crate::text::{attrs, keywords};
use crate::types::ensure;
use crate::{DType, EvalError, Tensor, Type, TypeError};

keywords! {
    /// A function of one number.
    pub enum UnaryFn {
        /// `-x`.
        Neg = "neg",
        /// `|x|`.
        Abs = "abs",
        /// Logical negation, of booleans.
        Not = "not",
        /// The square root.
        Sqrt = "sqrt",
        /// `e^x`.
        Exp = "exp",
        /// The natural logarithm.
        Log = "log",
        /// The hyperbolic tangent.
        Tanh = "tanh",
        /// `1 / (1 + e^-x)`.
        Sigmoid = "sigmoid",
        /// The error function.
        Erf = "erf",
        /// The sine.
        Sin = "sin",
        /// The cosine.
        Cos = "cos",
        /// The inverse sine.
        Asin = "asin",
        /// The inverse cosine.
        Acos = "acos",
        /// The inverse tangent.
        Atan = "atan",
        /// Rounds down.
        Floor = "floor",
        /// Rounds up.
        Ceil = "ceil",
        /// Rounds to the nearest integer, ties to even.
        Round = "round",
    }
}

impl UnaryFn {
    /// The function on floats.
    pub fn of_float(self, x: f64) -> f64 {
        match self {
            Self::Neg => -x,
            Self::Abs => x.abs(),
            Self::Not => f64::from(x == 0.0),
            Self::Sqrt => x.sqrt(),
            Self::Exp => x.exp(),
            Self::Log => x.ln(),
            Self::Tanh => x.tanh(),
            Self::Sigmoid => 1.0 / (1.0 + (-x).exp()),
            Self::Erf => libm::erf(x),
            Self::Sin => x.sin(),
            Self::Cos => x.cos(),
            Self::Asin => x.asin(),
            Self::Acos => x.acos(),
            Self::Atan => x.atan(),
            Self::Floor => x.floor(),
            Self::Ceil => x.ceil(),
            Self::Round => x.round_ties_even(),
        }
    }
}

/// Applies a function to each element.
#[derive(Clone, Debug, PartialEq)]
pub struct Unary {
    /// The function.
    pub function: UnaryFn,
}
attrs!(Unary "unary" { function });

impl Primitive for Unary {
    fn infer(&self, operands: &[&Type], _: &mut Requirements) -> Result<Type, TypeError> {
        let [x] = exactly(operands)?;
        let accepted = match self.function {
            UnaryFn::Not => x.dtype == DType::Bool,
            UnaryFn::Neg | UnaryFn::Abs => x.dtype != DType::Bool,
            _ => x.dtype.is_float(),
        };
        ensure!(
            accepted,
            "`{}` is not defined for {}",
            self.function,
            x.dtype
        );
        Ok(x.clone())
    }

    fn eval(&self, operands: &[&Tensor], context: &Context) -> Result<Tensor, EvalError> {
        let x = operands[0];
        Ok(match self.function {
            UnaryFn::Neg if x.dtype().is_integer() => {
                context.ints(x.ints().into_iter().map(|x| -x))
            }
            UnaryFn::Abs if x.dtype().is_integer() => {
                context.ints(x.ints().into_iter().map(i128::abs))
            }
            function => context.floats(x.floats().into_iter().map(|x| function.of_float(x))),
        })
    }
}

keywords! {
    /// A function of two numbers of one type.
    pub enum BinaryFn {
        /// `a + b`.
        Add = "add",
        /// `a - b`.
        Sub = "sub",
        /// `a * b`.
        Mul = "mul",
        /// `a / b`; integers truncate.
        Div = "div",
        /// The remainder of a truncating division, which has the sign of `a`.
        Rem = "rem",
        /// `a` to the power `b`.
        Pow = "pow",
        /// The larger; NaN if either is.
        Max = "max",
        /// The smaller; NaN if either is.
        Min = "min",
        /// Logical or bitwise and.
        And = "and",
        /// Logical or bitwise or.
        Or = "or",
        /// Logical or bitwise exclusive or.
        Xor = "xor",
    }
}

impl BinaryFn {
    /// The function on floats. The bitwise ones are not defined there, and give NaN.
    pub fn of_floats(self, a: f64, b: f64) -> f64 {
        match self {
            Self::Add => a + b,
            Self::Sub => a - b,
            Self::Mul => a * b,
            Self::Div => a / b,
            Self::Rem => a % b,
            Self::Pow => a.powf(b),
            Self::Max if !a.is_nan() && !b.is_nan() => a.max(b),
            Self::Min if !a.is_nan() && !b.is_nan() => a.min(b),
            Self::Max | Self::Min | Self::And | Self::Or | Self::Xor => f64::NAN,
        }
    }

    pub(super) fn of_ints(self, a: i128, b: i128) -> Result<i128, EvalError> {
        Ok(match self {
            Self::Add => a.wrapping_add(b),
            Self::Sub => a.wrapping_sub(b),
            Self::Mul => a.wrapping_mul(b),
            Self::Div => a.checked_div(b).ok_or(EvalError::DivisionByZero)?,
            Self::Rem => a.checked_rem(b).ok_or(EvalError::DivisionByZero)?,
            Self::Pow => match u32::try_from(b) {
                Ok(power) => a.wrapping_pow(power),
                Err(_) => (a as f64).powf(b as f64) as i128,
            },
            Self::Max => a.max(b),
            Self::Min => a.min(b),
            Self::And => a & b,
            Self::Or => a | b,
            Self::Xor => a ^ b,
        })
    }
}

/// Applies a function to each pair of elements.
#[derive(Clone, Debug, PartialEq)]
pub struct Binary {
    /// The function.
    pub function: BinaryFn,
}
attrs!(Binary "binary" { function });

impl Primitive for Binary {
    fn infer(
        &self,
        operands: &[&Type],
        requirements: &mut Requirements,
    ) -> Result<Type, TypeError> {
        let [a, b] = exactly(operands)?;
        requirements.same_type(a, b)?;
        let accepted = match self.function {
            BinaryFn::And | BinaryFn::Or | BinaryFn::Xor => !a.dtype.is_float(),
            BinaryFn::Max | BinaryFn::Min => true,
            _ => a.dtype != DType::Bool,
        };
        ensure!(
            accepted,
            "`{}` is not defined for {}",
            self.function,
            a.dtype
        );
        Ok(a.clone())
    }

    fn eval(&self, operands: &[&Tensor], context: &Context) -> Result<Tensor, EvalError> {
        let a = operands[0];
        let b = operands[1];
        if a.dtype().is_float() {
            return Ok(context.floats(
                a.floats()
                    .into_iter()
                    .zip(b.floats())
                    .map(|(a, b)| self.function.of_floats(a, b)),
            ));
        }
        let values = a
            .ints()
            .into_iter()
            .zip(b.ints())
            .map(|(a, b)| self.function.of_ints(a, b));
        Ok(context.ints(values.collect::<Result<Vec<_>, _>>()?))
    }
}

keywords! {
    /// A comparison. None holds for NaN.
    pub enum Comparison {
        /// `a == b`.
        Equal = "equal",
        /// `a < b`.
        Less = "less",
        /// `a <= b`.
        AtMost = "at_most",
    }
}

impl Comparison {
    /// Whether it holds.
    pub fn holds<T: PartialOrd>(self, a: T, b: T) -> bool {
        match self {
            Self::Equal => a == b,
            Self::Less => a < b,
            Self::AtMost => a <= b,
        }
    }
}

/// Compares each pair of elements.
#[derive(Clone, Debug, PartialEq)]
pub struct Compare {
    /// The comparison.
    pub comparison: Comparison,
}
attrs!(Compare "compare" { comparison });

impl Primitive for Compare {
    fn infer(
        &self,
        operands: &[&Type],
        requirements: &mut Requirements,
    ) -> Result<Type, TypeError> {
        let [a, b] = exactly(operands)?;
        requirements.same_type(a, b)?;
        Ok(a.with_dtype(DType::Bool))
    }

    fn eval(&self, operands: &[&Tensor], context: &Context) -> Result<Tensor, EvalError> {
        let a = operands[0];
        let b = operands[1];
        Ok(if a.dtype().is_float() {
            context.ints(
                a.floats()
                    .into_iter()
                    .zip(b.floats())
                    .map(|(a, b)| self.comparison.holds(a, b).into()),
            )
        } else {
            context.ints(
                a.ints()
                    .into_iter()
                    .zip(b.ints())
                    .map(|(a, b)| self.comparison.holds(a, b).into()),
            )
        })
    }
}

/// Takes the second operand where the first holds, and the third elsewhere.
#[derive(Clone, Debug, PartialEq)]
pub struct Select {}
attrs!(Select "select" {});

impl Primitive for Select {
    fn infer(
        &self,
        operands: &[&Type],
        requirements: &mut Requirements,
    ) -> Result<Type, TypeError> {
        let [condition, if_true, if_false] = exactly(operands)?;
        requirements.same_type(condition, &if_true.with_dtype(DType::Bool))?;
        requirements.same_type(if_true, if_false)?;
        Ok(if_true.clone())
    }

    fn eval(&self, operands: &[&Tensor], context: &Context) -> Result<Tensor, EvalError> {
        let condition = operands[0];
        Ok(context.pick(|index| {
            let position = condition.position(index.iter().copied());
            let is_true = condition.element(position) != [0];
            let chosen = if is_true { operands[1] } else { operands[2] };
            chosen.element(position)
        }))
    }
}

/// Converts each element. Floats become integers by truncating and saturating; integers wrap.
#[derive(Clone, Debug, PartialEq)]
pub struct Cast {
    /// The new element type.
    pub to: DType,
}
attrs!(Cast "cast" { to });

impl Primitive for Cast {
    fn infer(&self, operands: &[&Type], _: &mut Requirements) -> Result<Type, TypeError> {
        let [x] = exactly(operands)?;
        Ok(x.with_dtype(self.to))
    }

    fn eval(&self, operands: &[&Tensor], context: &Context) -> Result<Tensor, EvalError> {
        let x = operands[0];
        Ok(if x.dtype().is_float() {
            context.floats(x.floats())
        } else {
            context.ints(x.ints())
        })
    }
}

/// Reads the bits of each element as another type of the same width.
#[derive(Clone, Debug, PartialEq)]
pub struct Reinterpret {
    /// The new element type.
    pub to: DType,
}
attrs!(Reinterpret "reinterpret" { to });

impl Primitive for Reinterpret {
    fn infer(&self, operands: &[&Type], _: &mut Requirements) -> Result<Type, TypeError> {
        let [x] = exactly(operands)?;
        ensure!(
            x.dtype.bits() == self.to.bits(),
            "{} and {} differ in width",
            x.dtype,
            self.to
        );
        Ok(x.with_dtype(self.to))
    }

    fn eval(&self, operands: &[&Tensor], context: &Context) -> Result<Tensor, EvalError> {
        Ok(
            Tensor::from_bytes(self.to, &context.shape, operands[0].bytes().clone())
                .expect("the same size"),
        )
    }
}
