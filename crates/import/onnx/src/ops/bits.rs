//! Operators on the bits of integers, written as arithmetic that wraps.

use schwann_decompose::bits::{self, Shift};
use schwann_ir::ops::BinaryFn;
use schwann_ir::{DType, Dim, Expr};

use super::slice::{padded_slice, part};
use super::{axes, reduce};
use crate::error::{Outcome, ensure};
use crate::node::Node;
use crate::tensor;

/// A shift to the right keeps the sign, if the type has one.
pub fn shift<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let x = node.input(0)?;
    let amounts = node.input(1)?;
    let right = if bits::integers_like(x.dtype())[0] == x.dtype() {
        Shift::RightWithSign
    } else {
        Shift::Right
    };
    bits::shift(
        x,
        amounts,
        node.required_choice("direction", &[("LEFT", Shift::Left), ("RIGHT", right)])?,
    )
}

/// A way to write a number as `count` digits, the least significant first.
#[derive(Clone, Copy)]
struct Digits {
    radix: i64,
    count: i64,
}

impl Digits {
    fn binary(count: i64) -> Self {
        Self { radix: 2, count }
    }

    /// The codes of a group, and the bits that hold the number which they make.
    fn of_group(node: &Node<'_, '_>) -> Outcome<[Self; 2]> {
        let codes = match (
            node.optional_int("bits")?,
            node.optional_int("radix")?,
            node.optional_int("group_size")?,
        ) {
            (Some(bits @ 1..=8), None, None) => Self {
                radix: 1 << bits,
                count: 1,
            },
            (None, Some(radix @ 2..=256), Some(count @ 1..64)) => Self { radix, count },
            _ => return Err(
                "expected `bits` from 1 to 8, or else a `radix` from 2 to 256 and a `group_size`"
                    .into(),
            ),
        };
        let numbers = codes
            .radix
            .checked_pow(codes.count as u32)
            .ok_or("a group does not fit in 63 bits")?;
        Ok([codes, Self::binary(i64::from((numbers - 1).ilog2()) + 1)])
    }

    fn of_word(dtype: DType) -> Outcome<Self> {
        ensure!(
            matches!(dtype, DType::U8 | DType::U32),
            "words must be uint8 or uint32, not {dtype}"
        );
        Ok(Self::binary(8 * dtype.size() as i64))
    }

    fn place_values(self, x: Expr<'_>) -> Expr<'_> {
        x.scalar(self.radix as f64)
            .binary(BinaryFn::Pow, x.builder().iota(&self.count.into()))
    }

    /// Makes numbers of the digits along the last axis. Zeros fill up the last one.
    fn join(self, digits: Expr<'_>) -> Expr<'_> {
        let axis = digits.last_axis();
        let shape = [
            axes::ceil_div(&digits.dim(axis), self.count),
            self.count.into(),
        ];
        let groups = axes::regroup(
            padded_slice(digits, axis, &[(Dim::ZERO, Dim::product(&shape))]),
            axis..axis + 1,
            &shape,
        );
        axes::merge(
            reduce::sum(groups * self.place_values(digits), &[axis + 1]),
            axis..axis + 2,
        )
    }

    fn split(self, numbers: Expr<'_>) -> Expr<'_> {
        let shifted = numbers.unsqueeze(numbers.rank()) / self.place_values(numbers);
        let digits = shifted.binary(BinaryFn::Rem, numbers.scalar(self.radix as f64));
        axes::merge(digits, numbers.last_axis()..numbers.rank() + 1)
    }
}

pub fn pack<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let x = node.input(0)?;
    let dtype = tensor::dtype(node.int("output_type", 2)?)?;
    let axis = axes::resolve(node.int("axis", -1)?, x.rank())?;
    let [codes, group_bits] = Digits::of_group(node)?;
    let bits = group_bits.split(codes.join(x.move_axis(axis, x.last_axis()).cast(DType::I64)));
    Ok(Digits::of_word(dtype)?
        .join(bits)
        .cast(dtype)
        .move_axis(x.last_axis(), axis))
}

pub fn unpack<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let x = node.input(0)?;
    let count = node.bind_dim(node.input(1)?)?;
    let axis = axes::resolve(node.int("axis", -1)?, x.rank())?;
    let [codes, group_bits] = Digits::of_group(node)?;
    let bits = Digits::of_word(x.dtype())?.split(x.move_axis(axis, x.last_axis()).cast(DType::I64));
    let unpacked = part(
        codes.split(group_bits.join(bits)),
        x.last_axis(),
        &Dim::ZERO,
        &count,
    );
    Ok(unpacked.cast(DType::U8).move_axis(x.last_axis(), axis))
}
