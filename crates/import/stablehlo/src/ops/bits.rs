//! Operations on bits, written as arithmetic that wraps.

use schwann_decompose::bits::{self, Shift, integers_like, reinterpret, signed, unsigned};
use schwann_ir::ops::{BinaryFn, Reduction};
use schwann_ir::{DType, Dim, Expr, Tensor};

use super::{axes, math};
use crate::error::{Outcome, ensure};
use crate::node::Node;

/// Integers in the total order of floats: from -NaN over -0 and 0 to NaN.
pub fn ordered(x: Expr<'_>) -> Expr<'_> {
    if !x.dtype().is_float() {
        return x;
    }
    let bits = signed(x);
    math::is_below(bits, 0.0).select(bits.binary(BinaryFn::Xor, bits.scalar(f64::INFINITY)), bits)
}

pub fn shift<'g>(node: &Node<'_, 'g>, how: Shift) -> Outcome<Expr<'g>> {
    let [x, amount] = node.exactly()?;
    Ok(bits::shift(x, amount, how)?)
}

/// The value of each digit of `width` bits in the unsigned `dtype`, the lowest first.
fn place_values<'g>(node: &Node<'_, 'g>, dtype: DType, width: usize) -> Expr<'g> {
    let count = dtype.bits() / width;
    node.builder.constant(Tensor::from_ints(
        dtype,
        &[count],
        (0..count).map(|digit| 1 << (digit * width)),
    ))
}

/// The operand, shifted right by each multiple of `width`, along a new last axis.
fn shifts<'g>(node: &Node<'_, 'g>, width: usize) -> Outcome<Expr<'g>> {
    let [x] = node.exactly()?.map(unsigned);
    Ok(x.unsqueeze(x.rank()) / place_values(node, x.dtype(), width))
}

fn row_sums(x: Expr<'_>) -> Expr<'_> {
    axes::squeeze(x.reduce(Reduction::Sum, &[x.last_axis()]), &[x.last_axis()])
}

pub fn popcount<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let shifts = shifts(node, 1)?;
    Ok(row_sums(shifts.binary(BinaryFn::And, shifts.scalar(1.0))).cast(node.operands[0].dtype()))
}

pub fn leading_zeros<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    Ok(row_sums(
        math::is_equal(shifts(node, 1)?, 0.0).cast(node.operands[0].dtype()),
    ))
}

/// Where the widths differ, the narrow side has a last axis for the parts of a wide element.
pub fn bitcast<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let [x] = node.exactly()?;
    let to = node.result()?.dtype;
    ensure!(
        ![x.dtype(), to].contains(&DType::Bool),
        "the bits of booleans cannot be converted"
    );
    let width = x.dtype().bits();
    let digits = integers_like(to)[1];
    let bits = if to.bits() < width {
        shifts(node, to.bits())?.cast(digits)
    } else if to.bits() > width {
        let count = to.bits() / width;
        ensure!(
            x.shape().last() == Some(&Dim::from(count)),
            "{} must end in an axis of {count}",
            x.ty()
        );
        row_sums(unsigned(x).cast(digits) * place_values(node, digits, width))
    } else {
        x
    };
    Ok(reinterpret(bits, to))
}
