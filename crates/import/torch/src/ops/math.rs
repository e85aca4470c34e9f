//! Arithmetic, comparisons and activations, element by element.

use schwann_decompose::math::{
    atan2, floored_remainder, is_negative, is_positive, reciprocal, rsqrt,
};
use schwann_decompose::{Outcome, activation, scale};
use schwann_ir::ops::{Assert, BinaryFn, Comparison, Gelu, UnaryFn};
use schwann_ir::{DType, Expr};

use crate::call::Call;

pub fn binary<'g>(call: &Call<'_, 'g>, function: BinaryFn) -> Outcome<Expr<'g>> {
    Ok(call
        .operand("self")?
        .binary(function, call.operand("other")?))
}

/// `x` times the argument `factor`, without a node where that is 1.
pub fn times<'g>(call: &Call<'_, 'g>, x: Expr<'g>, factor: &str) -> Outcome<Expr<'g>> {
    let factor = call.value(factor)?.cast(x.dtype());
    Ok(if factor.as_scalar() == Some(1.0) {
        x
    } else {
        x * factor
    })
}

pub fn scaled<'g>(call: &Call<'_, 'g>, function: BinaryFn) -> Outcome<Expr<'g>> {
    Ok(call
        .operand("self")?
        .binary(function, times(call, call.operand("other")?, "alpha")?))
}

pub fn bitwise<'g>(call: &Call<'_, 'g>, function: BinaryFn) -> Outcome<Expr<'g>> {
    Ok(call.stored("self")?.binary(function, call.stored("other")?))
}

pub fn divide<'g>(call: &Call<'_, 'g>) -> Outcome<Expr<'g>> {
    let dividend = call.operand("self")?;
    let divisor = call.operand("other")?;
    let floors = call.if_given("rounding_mode", |call, name| {
        call.choice(name, &[("trunc", false), ("floor", true)])
    })?;
    let plain = dividend / divisor;
    Ok(match floors {
        None => plain,
        Some(false) => truncate(plain),
        // A quotient that is only rounded up to a whole number must not count as that.
        Some(true) => {
            let remainder = dividend.binary(BinaryFn::Rem, divisor);
            let truncated = whole((dividend - remainder) / divisor, UnaryFn::Round);
            let is_floored =
                remainder.compare(Comparison::Equal, floored_remainder(dividend, divisor));
            let exact = is_floored.select(truncated, truncated - 1.0);
            let by_zero = divisor.compare(Comparison::Equal, divisor.scalar(0.0));
            if plain.dtype().is_float() {
                by_zero.select(plain, exact)
            } else {
                exact
            }
        }
    })
}

/// Rounds floats. Integers are whole already.
pub fn whole(x: Expr<'_>, rounding: UnaryFn) -> Expr<'_> {
    if x.dtype().is_float() {
        x.unary(rounding)
    } else {
        x
    }
}

pub fn truncate(x: Expr<'_>) -> Expr<'_> {
    if x.dtype().is_float() {
        is_negative(x).select(x.unary(UnaryFn::Ceil), x.unary(UnaryFn::Floor))
    } else {
        x
    }
}

pub fn power<'g>(call: &Call<'_, 'g>) -> Outcome<Expr<'g>> {
    let base = call.operand("self")?;
    let exponent = call.operand("exponent")?;
    Ok(
        match exponent
            .as_scalar()
            .filter(|_| exponent.rank() == 0 && base.dtype().is_float())
        {
            Some(0.5) => base.unary(UnaryFn::Sqrt),
            Some(-0.5) => rsqrt(base),
            Some(-1.0) => reciprocal(base),
            _ if base.dtype().is_integer() => {
                // In PyTorch an integer 0 to a negative power is 0. The IR leaves that case
                // undefined.
                let zero = base.scalar(0.0);
                let has_zero_base = base.compare(Comparison::Equal, zero);
                let is_pole =
                    has_zero_base.binary(BinaryFn::And, exponent.compare(Comparison::Less, zero));
                is_pole.select(zero, base.binary(BinaryFn::Pow, exponent))
            }
            _ => base.binary(BinaryFn::Pow, exponent),
        },
    )
}

pub fn arctan2<'g>(call: &Call<'_, 'g>) -> Outcome<Expr<'g>> {
    Ok(atan2(call.operand("self")?, call.operand("other")?))
}

pub fn compare<'g>(
    call: &Call<'_, 'g>,
    comparison: Comparison,
    names: [&str; 2],
) -> Outcome<Expr<'g>> {
    let left = call.value(names[0])?;
    let right = call.value(names[1])?;
    let dtype = promoted([
        (left, call.is_tensor(names[0])),
        (right, call.is_tensor(names[1])),
    ]);
    Ok(left.cast(dtype).compare(comparison, right.cast(dtype)))
}

/// The type in which PyTorch compares two values, each of which may be a tensor. The higher kind
/// wins; within a kind, tensors with axes come before those without, and those before numbers.
fn promoted(values: [(Expr<'_>, bool); 2]) -> DType {
    let kind = |dtype: DType| u8::from(dtype != DType::Bool) + u8::from(dtype.is_float());
    let rank = |(x, is_tensor): (Expr, bool)| (kind(x.dtype()), is_tensor, x.rank() > 0);
    let [lower, higher] = if rank(values[0]) > rank(values[1]) {
        [values[1], values[0]]
    } else {
        values
    };
    match [lower.0.dtype(), higher.0.dtype()] {
        [_, DType::F64] if !higher.1 => DType::F32,
        [a, b] if a == b || rank(lower) < rank(higher) => b,
        [a, b] if [a, b].contains(&DType::F64) => DType::F64,
        [a, _] if a.is_float() => DType::F32,
        _ => DType::I64,
    }
}

/// PyTorch's operator has no result. This one's is true, unless it fails.
pub fn assertion<'g>(call: &Call<'_, 'g>) -> Outcome<Expr<'g>> {
    let message = call
        .if_given("assert_msg", Call::word)?
        .unwrap_or("expected a tensor that is not zero");
    Ok(call.builder.apply(
        Assert {
            message: message.into(),
        },
        &[call.stored("self")?.reshape(&[])],
    ))
}

pub fn is_infinite<'g>(call: &Call<'_, 'g>) -> Outcome<Expr<'g>> {
    let x = call.tensor("self")?;
    let x = if x.dtype().is_float() {
        x
    } else {
        x.cast(DType::F32)
    };
    Ok(x.unary(UnaryFn::Abs)
        .compare(Comparison::Equal, x.scalar(f64::INFINITY)))
}

pub fn clamp<'g>(call: &Call<'_, 'g>, low: &str, high: &str) -> Outcome<Expr<'g>> {
    let x = call.operand("self")?;
    let raised = call
        .if_given(low, Call::operand)?
        .map_or(x, |low| x.max(low));
    Ok(call
        .if_given(high, Call::operand)?
        .map_or(raised, |high| raised.min(high)))
}

pub fn gelu<'g>(call: &Call<'_, 'g>) -> Outcome<Expr<'g>> {
    let tanh = call.choice("approximate", &[("none", false), ("tanh", true)])?;
    Ok(call.builder.apply(Gelu { tanh }, &[call.operand("self")?]))
}

pub fn leaky_relu<'g>(call: &Call<'_, 'g>) -> Outcome<Expr<'g>> {
    let x = call.operand("self")?;
    Ok(is_positive(x).select(x, x * call.operand("negative_slope")?))
}

pub fn exponential_linear<'g>(call: &Call<'_, 'g>) -> Outcome<Expr<'g>> {
    let curve = activation::exponential_linear(
        call.operand("self")?,
        call.float("alpha")?,
        call.float("input_scale")?,
    );
    Ok(scale(curve, call.float("scale")?))
}
