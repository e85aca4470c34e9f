//! Operations on bits, written as arithmetic that wraps.

use schwann_formulas::math::bitwise_not;
use schwann_ir::ops::{BinaryFn, Reduction, Reinterpret};
use schwann_ir::{DType, Dim, Expr, Tensor};

use super::{axes, math};
use crate::error::{Outcome, ensure};
use crate::node::Node;

/// The signed and the unsigned type that are as wide as `dtype`.
fn integers_like(dtype: DType) -> [DType; 2] {
    match dtype.bits() {
        2 => [DType::I2, DType::U2],
        4 => [DType::I4, DType::U4],
        8 => [DType::I8, DType::U8],
        16 => [DType::I16, DType::U16],
        32 => [DType::I32, DType::U32],
        _ => [DType::I64, DType::U64],
    }
}

fn reinterpret(x: Expr<'_>, to: DType) -> Expr<'_> {
    if x.dtype() == to { x } else { x.builder().apply(Reinterpret { to }, &[x]) }
}

fn signed(x: Expr<'_>) -> Expr<'_> {
    reinterpret(x, integers_like(x.dtype())[0])
}

fn unsigned(x: Expr<'_>) -> Expr<'_> {
    reinterpret(x, integers_like(x.dtype())[1])
}

/// Integers in the total order of floats: from -NaN over -0 and 0 to NaN.
pub fn ordered(x: Expr<'_>) -> Expr<'_> {
    if !x.dtype().is_float() {
        return x;
    }
    let bits = signed(x);
    math::is_below(bits, 0.0).select(bits.binary(BinaryFn::Xor, bits.scalar(f64::INFINITY)), bits)
}

/// Scales the unsigned bits of `x` by a power of two. An amount that is negative or too large shifts all of them out.
fn shifted<'g>(x: Expr<'g>, amount: Expr<'g>, scaling: BinaryFn) -> Outcome<Expr<'g>> {
    ensure!(x.dtype().is_integer(), "expected integers, found {}", x.ty());
    let (bits, amount, width) = (unsigned(x), unsigned(amount.unbroadcast()), x.dtype().bits() as f64);
    let power = bits.scalar(2.0).binary(BinaryFn::Pow, amount.min(amount.scalar(width - 1.0)));
    let (keeps_bits, scaled) = (math::is_below(amount, width), bits.binary(scaling, power));
    let kept = if keeps_bits.as_scalar() == Some(1.0) { scaled } else { keeps_bits.select(scaled, bits.scalar(0.0)) };
    Ok(reinterpret(kept, x.dtype()))
}

pub fn shift_left<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let [x, amount] = node.exactly()?;
    shifted(x, amount, BinaryFn::Mul)
}

pub fn shift_right_logical<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let [x, amount] = node.exactly()?;
    shifted(x, amount, BinaryFn::Div)
}

/// The complement of a negative number takes zeros where the number takes ones.
pub fn shift_right_arithmetic<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let [x, amount] = node.exactly()?;
    let complement = |values| math::is_below(signed(x), 0.0).select(bitwise_not(values), values);
    shifted(complement(x), amount, BinaryFn::Div).map(complement)
}

/// The worth of each digit of `width` bits in the unsigned `dtype`, the lowest first.
fn place_values<'g>(node: &Node<'_, 'g>, dtype: DType, width: usize) -> Expr<'g> {
    let count = dtype.bits() / width;
    node.builder.constant(Tensor::from_ints(dtype, &[count], (0..count).map(|digit| 1 << (digit * width))))
}

/// The operand, shifted right by each multiple of `width`, along a new last axis.
fn shifts<'g>(node: &Node<'_, 'g>, width: usize) -> Outcome<Expr<'g>> {
    let [x] = node.exactly()?.map(unsigned);
    Ok(x.unsqueeze(x.rank()) / place_values(node, x.dtype(), width))
}

fn row_sums(x: Expr<'_>) -> Expr<'_> {
    axes::squeeze(x.reduce(Reduction::Sum, &[x.last_axis()]), &[x.last_axis()])
}

pub fn ones<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let shifts = shifts(node, 1)?;
    Ok(row_sums(shifts.binary(BinaryFn::And, shifts.scalar(1.0))).cast(node.operands[0].dtype()))
}

pub fn leading_zeros<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    Ok(row_sums(math::is_equal(shifts(node, 1)?, 0.0).cast(node.operands[0].dtype())))
}

/// Where the widths differ, the narrow side has a last axis for the parts of a wide element.
pub fn bitcast<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let ([x], to) = (node.exactly()?, node.result()?.dtype);
    ensure!(![x.dtype(), to].contains(&DType::Bool), "the bits of booleans cannot be converted");
    let (width, digits) = (x.dtype().bits(), integers_like(to)[1]);
    let bits = if to.bits() < width {
        shifts(node, to.bits())?.cast(digits)
    } else if to.bits() > width {
        let count = to.bits() / width;
        ensure!(x.shape().last() == Some(&Dim::from(count)), "{} must end in an axis of {count}", x.ty());
        row_sums(unsigned(x).cast(digits) * place_values(node, digits, width))
    } else {
        x
    };
    Ok(reinterpret(bits, to))
}
