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
    if x.dtype() == to { x } else { x.builder().apply(Reinterpret { to }, &[x]) }
}

/// The same bits as signed integers.
pub fn signed(x: Expr<'_>) -> Expr<'_> {
    reinterpret(x, integers_like(x.dtype())[0])
}

/// The same bits as unsigned integers.
pub fn unsigned(x: Expr<'_>) -> Expr<'_> {
    reinterpret(x, integers_like(x.dtype())[1])
}

/// Where the bits go, and what takes their place.
#[derive(Clone, Copy, PartialEq)]
pub enum Shift {
    /// Zeros come in.
    Left,
    /// Zeros come in.
    Right,
    /// Copies of the highest bit come in.
    RightWithSign,
}

/// An amount that is negative or too large shifts all bits out.
pub fn shift<'g>(x: Expr<'g>, amount: Expr<'g>, how: Shift) -> Outcome<Expr<'g>> {
    ensure!(x.dtype().is_integer(), "expected integers, found {}", x.ty());
    let is_below = |x: Expr<'g>, limit: f64| x.compare(Comparison::Less, x.scalar(limit));
    if how == Shift::RightWithSign {
        // The complement of a negative number takes zeros where the number takes ones.
        let complement = |values| is_below(signed(x), 0.0).select(bitwise_not(values), values);
        return shift(complement(x), amount, Shift::Right).map(complement);
    }
    let (bits, amount, width) = (unsigned(x), unsigned(amount.unbroadcast()), x.dtype().bits() as f64);
    let power = bits.scalar(2.0).binary(BinaryFn::Pow, amount.min(amount.scalar(width - 1.0)));
    let (keeps_bits, scaled) = (is_below(amount, width), if how == Shift::Left { bits * power } else { bits / power });
    let kept = if keeps_bits.as_scalar() == Some(1.0) { scaled } else { keeps_bits.select(scaled, bits.scalar(0.0)) };
    Ok(reinterpret(kept, x.dtype()))
}
