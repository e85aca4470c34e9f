//! The bits of integers, and shifts of them, written as arithmetic that wraps.

use schwann_ir::ops::{BinaryFn, Comparison, Reinterpret};
use schwann_ir::{DType, Expr};

use crate::math::bitwise_not;
use crate::{Outcome, ensure};

/// The signed and the unsigned type that are as wide as `dtype`.
pub fn integers_like(dtype: DType) -> [DType; 2] {
    match dtype.bits() {
        2 => [DType::I2, DType::U2],
        4 => [DType::I4, DType::U4],
        8 => [DType::I8, DType::U8],
        16 => [DType::I16, DType::U16],
        32 => [DType::I32, DType::U32],
        _ => [DType::I64, DType::U64],
    }
}

/// The same bits as another type.
pub fn reinterpret(x: Expr<'_>, to: DType) -> Expr<'_> {
    if x.dtype() == to {
        x
    } else {
        x.builder().apply(Reinterpret { to }, &[x])
    }
}

/// The same bits as signed integers.
pub fn signed(x: Expr<'_>) -> Expr<'_> {
    reinterpret(x, integers_like(x.dtype())[0])
}

/// The same bits as unsigned integers.
pub fn unsigned(x: Expr<'_>) -> Expr<'_> {
    reinterpret(x, integers_like(x.dtype())[1])
}

/// The kind of a bit shift.
#[derive(Clone, Copy)]
pub enum Shift {
    /// To the left.
    Left,
    /// Logical, to the right.
    Right,
    /// Arithmetic, to the right.
    RightWithSign,
}

/// Shifts `x` by `amount`. An amount that is negative or too large shifts all bits out.
pub fn shift<'g>(x: Expr<'g>, amount: Expr<'g>, how: Shift) -> Outcome<Expr<'g>> {
    ensure!(
        x.dtype().is_integer(),
        "expected integers, found {}",
        x.ty()
    );
    let is_below = |x: Expr<'g>, limit: f64| x.compare(Comparison::Less, x.scalar(limit));
    let x = x.broadcast(&x.common_shape(&amount.shape()));
    let amount = unsigned(amount.unbroadcast());
    let width = x.dtype().bits() as f64;
    let power = amount
        .scalar(2.0)
        .binary(BinaryFn::Pow, amount.min(amount.scalar(width - 1.0)));
    let scale = |bits: Expr<'g>, scaling: BinaryFn| {
        let keeps_bits = is_below(amount, width);
        let scaled = bits.binary(scaling, reinterpret(power, bits.dtype()));
        if keeps_bits.as_scalar() == Some(1.0) {
            scaled
        } else {
            keeps_bits.select(scaled, bits.scalar(0.0))
        }
    };
    let shifted = match how {
        Shift::Left => scale(x, BinaryFn::Mul),
        Shift::Right => scale(unsigned(x), BinaryFn::Div),
        // Division truncates, so a negative number is complemented before and after. A power that
        // wrapped to the lowest number gives 0, as it should.
        Shift::RightWithSign => {
            let complement = |bits| is_below(signed(x), 0.0).select(bitwise_not(bits), bits);
            complement(scale(complement(signed(x)), BinaryFn::Div))
        }
    };
    Ok(reinterpret(shifted, x.dtype()))
}
