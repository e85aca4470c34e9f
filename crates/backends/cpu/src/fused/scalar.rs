//! The instructions that have no SIMD form, as plain loops over blocks of fixed length, which the
//! compiler vectorizes where it can.
//!
//! They cover the types of masks, indices and activations. A boolean is a `u8` that holds 0 or 1.

use std::hint::select_unpredictable;

use half::f16;
use schwann_ir::ops::{BinaryFn, Comparison, UnaryFn};
use schwann_ir::{DType, EvalError, Op};

use super::{Arguments, Routine};
use crate::simd::{MAX_LANES, dispatch};

/// A routine that computes `$body` from one element of each source. The body may return an error.
macro_rules! routine {
    (|$($source:ident: $ty:ty),*| -> $result:ty $body:block) => {{
        let run = |arguments: &Arguments| {
            routine!(@rows arguments, |$($source: $ty),*| -> $result $body);
            Ok(())
        };
        Some(Routine { run, result_size: size_of::<$result>() })
    }};
    // `wide` compiles it for each instruction set. Only the hot paths of half-precision models and
    // of training are worth that.
    (wide |$($source:ident: $ty:ty),*| -> $result:ty $body:block) => {{
        let run = |arguments: &Arguments| {
            dispatch!(arguments.isa, |_simd| {
                routine!(@rows arguments, |$($source: $ty),*| -> $result $body)
            });
            Ok(())
        };
        Some(Routine { run, result_size: size_of::<$result>() })
    }};
    (@rows $arguments:ident, |$($source:ident: $ty:ty),*| -> $result:ty $body:block) => {{
        let Arguments { rows, columns, output, sources: [$($source,)* ..], .. } = *$arguments;
        let whole = columns - columns % MAX_LANES;
        for row in 0..rows {
            routine!(
                @columns (0..whole).step_by(MAX_LANES), MAX_LANES, output, row,
                |$($source: $ty),*| -> $result $body
            );
            routine!(@columns whole..columns, 1, output, row, |$($source: $ty),*| -> $result $body);
        }
    }};
    (
        @columns $columns:expr, $len:expr, $output:ident, $row:ident,
        |$($source:ident: $ty:ty),*| -> $result:ty $body:block
    ) => {
        for column in $columns {
            // SAFETY: the caller of a routine vouches for the row, or for the copies of a uniform
            // source.
            let ($($source,)*) = unsafe {
                ($($source.at::<[$ty; $len]>($row, column).read_unaligned(),)*)
            };
            let mut results = [<$result>::default(); $len];
            for (lane, result) in results.iter_mut().enumerate() {
                $(let $source = $source[lane];)*
                *result = $body;
            }
            // SAFETY: the caller of a routine vouches for the row.
            unsafe { $output.at::<[$result; $len]>($row, column).write_unaligned(results) };
        }
    };
}

/// Evaluates `$body` with `$T` naming the Rust type of `$dtype`, if it is one of those listed.
macro_rules! typed {
    ($dtype:expr, [$($variant:ident $ty:ty),*], |$T:ident| $body:expr) => {
        match $dtype {
            $(DType::$variant => {
                type $T = $ty;
                $body
            })*
            _ => None,
        }
    };
}

pub(super) fn routine(op: &Op, dtypes: &[DType]) -> Option<Routine> {
    match (op, dtypes) {
        (Op::Unary(unary), &[dtype]) => self::unary(unary.function, dtype),
        (Op::Binary(binary), &[dtype, _]) => self::binary(binary.function, dtype),
        (Op::Compare(compare), &[dtype, _]) => self::compare(compare.comparison, dtype),
        (Op::Cast(cast), &[from]) => {
            cast_narrow(from, cast.to).or_else(|| self::cast(from, cast.to))
        }
        (Op::Select(_), &[_, DType::I32 | DType::F32, _]) => {
            routine!(wide |condition: u8, a: u32, b: u32| -> u32 {
                select_unpredictable(condition != 0, a, b)
            })
        }
        (Op::Select(_), &[_, dtype, _]) => typed!(dtype, [Bool u8, I64 u64], |T| {
            routine!(|condition: u8, a: T, b: T| -> T { if condition != 0 { a } else { b } })
        }),
        _ => None,
    }
}

fn unary(function: UnaryFn, dtype: DType) -> Option<Routine> {
    match (function, dtype) {
        (UnaryFn::Not, _) => routine!(|x: u8| -> u8 { x ^ 1 }),
        (UnaryFn::Log, DType::F32) => routine!(|x: f32| -> f32 { x.ln() }),
        (UnaryFn::Asin, DType::F32) => routine!(|x: f32| -> f32 { x.asin() }),
        (UnaryFn::Acos, DType::F32) => routine!(|x: f32| -> f32 { x.acos() }),
        (UnaryFn::Atan, DType::F32) => routine!(|x: f32| -> f32 { x.atan() }),
        (UnaryFn::Neg, _) => {
            typed!(dtype, [I32 i32, I64 i64], |T| routine!(|x: T| -> T { x.wrapping_neg() }))
        }
        (UnaryFn::Abs, _) => {
            typed!(dtype, [I32 i32, I64 i64], |T| routine!(|x: T| -> T { x.wrapping_abs() }))
        }
        _ => None,
    }
}

fn binary(function: BinaryFn, dtype: DType) -> Option<Routine> {
    match (function, dtype) {
        (BinaryFn::Pow, DType::F32) => routine!(|a: f32, b: f32| -> f32 { a.powf(b) }),
        (BinaryFn::Rem, DType::F32) => routine!(|a: f32, b: f32| -> f32 { a % b }),
        _ => typed!(dtype, [Bool u8, I32 i32, I64 i64], |T| match function {
            BinaryFn::Add => routine!(|a: T, b: T| -> T { a.wrapping_add(b) }),
            BinaryFn::Sub => routine!(|a: T, b: T| -> T { a.wrapping_sub(b) }),
            BinaryFn::Mul => routine!(|a: T, b: T| -> T { a.wrapping_mul(b) }),
            BinaryFn::Div => routine!(|a: T, b: T| -> T { a.wrapping_div(divisor(b)?) }),
            BinaryFn::Rem => routine!(|a: T, b: T| -> T { a.wrapping_rem(divisor(b)?) }),
            BinaryFn::Max => routine!(|a: T, b: T| -> T { a.max(b) }),
            BinaryFn::Min => routine!(|a: T, b: T| -> T { a.min(b) }),
            BinaryFn::And => routine!(|a: T, b: T| -> T { a & b }),
            BinaryFn::Or => routine!(|a: T, b: T| -> T { a | b }),
            BinaryFn::Xor => routine!(|a: T, b: T| -> T { a ^ b }),
            BinaryFn::Pow => None,
        }),
    }
}

fn divisor<T: Default + PartialEq>(value: T) -> Result<T, EvalError> {
    if value == T::default() {
        Err(EvalError::DivisionByZero)
    } else {
        Ok(value)
    }
}

fn compare(comparison: Comparison, dtype: DType) -> Option<Routine> {
    typed!(dtype, [Bool u8, I32 i32, I64 i64, F32 f32], |T| match comparison {
        Comparison::Equal => routine!(|a: T, b: T| -> u8 { u8::from(a == b) }),
        Comparison::Less => routine!(|a: T, b: T| -> u8 { u8::from(a < b) }),
        Comparison::AtMost => routine!(|a: T, b: T| -> u8 { u8::from(a <= b) }),
    })
}

fn cast_narrow(from: DType, to: DType) -> Option<Routine> {
    match (from, to) {
        (DType::F16, DType::F32) => routine!(wide |x: f16| -> f32 { x.to_f32_const() }),
        (DType::F32, DType::F16) => routine!(wide |x: f32| -> f16 { f16::from_f32_const(x) }),
        (DType::F32, DType::BF16) => routine!(wide |x: f32| -> u16 { to_bf16(x) }),
        (DType::F32, DType::F8E4M3FN) => routine!(|x: f32| -> u8 { to_e4m3(x) }),
        (DType::F8E4M3FN, DType::F32) => routine!(|x: u8| -> f32 { from_e4m3(x) }),
        (DType::F8E4M3FN, DType::BF16) => routine!(|x: u8| -> u16 { to_bf16(from_e4m3(x)) }),
        _ => None,
    }
}

/// Rounds to the nearest, ties to even, without a branch.
#[inline(always)]
fn to_bf16(x: f32) -> u16 {
    const QUIET: u32 = 1 << 22;
    let bits = x.to_bits();
    let rounded = if x.is_nan() {
        bits | QUIET
    } else {
        bits + 0x7fff + (bits >> 16 & 1)
    };
    (rounded >> 16) as u16
}

/// The difference between the exponent biases of `f32` and of `float8_e4m3fn`, as bits of an `f32`.
const E4M3_REBIAS: u32 = (127 - 7) << 23;
const E4M3_NAN: u32 = 0x7f;
/// The codes below this one are subnormal.
const E4M3_FIRST_NORMAL: u32 = 8;
/// The distance between subnormal values.
const E4M3_UNIT: f32 = 1.0 / 512.0;

/// Rounds to the nearest, ties to even. What is too large becomes NaN.
#[inline(always)]
fn to_e4m3(x: f32) -> u8 {
    let bits = x.abs().to_bits();
    let code = if x.abs() < E4M3_FIRST_NORMAL as f32 * E4M3_UNIT {
        (x.abs() / E4M3_UNIT).round_ties_even() as u32
    } else {
        ((bits - E4M3_REBIAS + 0x7_ffff + (bits >> 20 & 1)) >> 20).min(E4M3_NAN)
    };
    (x.to_bits() >> 24 & 0x80 | code) as u8
}

#[inline(always)]
fn from_e4m3(byte: u8) -> f32 {
    let magnitude = match u32::from(byte & 0x7f) {
        E4M3_NAN => f32::NAN,
        code if code < E4M3_FIRST_NORMAL => code as f32 * E4M3_UNIT,
        code => f32::from_bits((code << 20) + E4M3_REBIAS),
    };
    f32::from_bits(u32::from(byte & 0x80) << 24 | magnitude.to_bits())
}

fn cast(from: DType, to: DType) -> Option<Routine> {
    typed!(from, [Bool u8, U8 u8, I8 i8, I16 i16, I32 i32, I64 i64, F32 f32, F64 f64], |T| {
        match to {
            DType::Bool => routine!(|x: T| -> u8 { u8::from(x != T::default()) }),
            _ => typed!(to, [U8 u8, I8 i8, I16 i16, I32 i32, I64 i64, F32 f32, F64 f64], |R| {
                routine!(|x: T| -> R { x as R })
            }),
        }
    })
}
