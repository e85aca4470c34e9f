//! The elements of `dense<..>` constants. They are decoded only when they are needed.

use schwann_ir::{DType, MAX_RANK, Tensor};

use super::{Cursor, Declared, Parsed};
use crate::error::{Outcome, ensure};

pub struct Dense<'t> {
    elements: &'t str,
    pub ty: Declared,
}

impl<'t> Cursor<'t> {
    /// What follows `dense<`.
    pub fn dense(&mut self) -> Parsed<Dense<'t>> {
        let elements = self.rest_of_brackets("<", ">")?.trim_ascii();
        self.expect(":")?;
        Ok(Dense {
            elements,
            ty: self.ty()?,
        })
    }
}

impl Dense<'_> {
    /// The tensor. It has rank 0 if one element stands for all.
    pub fn decode(&self) -> Outcome<Tensor> {
        let dtype = self.ty.dtype;
        let shape = self
            .ty
            .static_shape()
            .ok_or("a constant must have a fixed shape")?;
        let (bytes, may_repeat) = match self
            .elements
            .strip_prefix("\"0x")
            .and_then(|rest| rest.strip_suffix('"'))
        {
            Some(digits) => (
                from_hex(digits).ok_or("its string is not hexadecimal")?,
                true,
            ),
            None => (self.listed()?, !self.elements.starts_with('[')),
        };
        let count = shape
            .iter()
            .fold(1, |count: usize, &size| count.saturating_mul(size));
        let (shape, bytes) = match bytes.len() {
            // Older writers pack booleans into bits.
            len if dtype == DType::Bool
                && self.elements.starts_with('"')
                && len == count.div_ceil(8) =>
            {
                (
                    shape,
                    (0..count).map(|at| bytes[at / 8] >> (at % 8) & 1).collect(),
                )
            }
            len if len == dtype.size() && may_repeat => (Vec::new(), bytes),
            _ => (shape, bytes),
        };
        Ok(Tensor::from_bytes(dtype, &shape, bytes)
            .map_err(|_| format!("its elements do not make a {}", self.ty))?)
    }

    fn listed(&self) -> Outcome<Vec<u8>> {
        let is_separator = |c: char| matches!(c, '[' | ']' | ',') || c.is_ascii_whitespace();
        let dtype = self.ty.dtype;
        let mut bytes = Vec::new();
        for word in self
            .elements
            .split(is_separator)
            .filter(|word| !word.is_empty())
        {
            let element =
                element(dtype, word).ok_or_else(|| format!("`{word:.24}` is not a {dtype}"))?;
            bytes.extend_from_slice(&element);
        }
        let [opened, closed] = ['[', ']'].map(|bracket| self.elements.matches(bracket).count());
        ensure!(
            opened == closed,
            "the brackets around its elements do not match"
        );
        Ok(bytes)
    }

    /// The elements, if they are a list of integers with at most two for each axis of some tensor.
    pub fn as_ints(&self) -> Option<Vec<i64>> {
        let count = self
            .ty
            .static_shape()?
            .into_iter()
            .try_fold(1, usize::checked_mul)?;
        let is_short = count <= 2 * MAX_RANK && !self.ty.dtype.is_float();
        let values = is_short.then(|| self.decode().ok())??.ints();
        values
            .into_iter()
            .cycle()
            .take(count)
            .map(|value| value.try_into().ok())
            .collect()
    }
}

fn element(dtype: DType, word: &str) -> Option<Vec<u8>> {
    let tensor = match (word, word.strip_prefix("0x")) {
        (_, Some(digits)) => {
            let bits = u128::from_str_radix(digits, 16)
                .ok()
                .filter(|bits| bits >> dtype.bits() == 0)?;
            return Some(bits.to_le_bytes()[..dtype.size()].to_vec());
        }
        ("true" | "false", _) if dtype == DType::Bool => {
            return Some(vec![u8::from(word == "true")]);
        }
        _ if dtype.is_float() => Tensor::from_floats(dtype, &[], [word.parse().ok()?]),
        _ => {
            // The bits of a signed type may also be written as an unsigned number.
            let range = -(1 << (dtype.bits() - 1))..1 << dtype.bits();
            Tensor::from_ints(
                dtype,
                &[],
                [word.parse().ok().filter(|value| range.contains(value))?],
            )
        }
    };
    Some(tensor.bytes().to_vec())
}

fn from_hex(digits: &str) -> Option<Vec<u8>> {
    let (pairs, []) = digits.as_bytes().as_chunks::<2>() else {
        return None;
    };
    let digit = |byte: u8| char::from(byte).to_digit(16);
    pairs
        .iter()
        .map(|&[high, low]| Some((16 * digit(high)? + digit(low)?) as u8))
        .collect()
}
