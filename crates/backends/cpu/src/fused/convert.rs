//! The casts between `f32` and narrower types that quantized models spend their time in.

use schwann_ir::{DType, Op};

use super::{Arguments, Routine};
use crate::simd::{MAX_LANES, Simd, Vector, dispatch};

pub(super) fn routine(op: &Op, dtypes: &[DType]) -> Option<Routine> {
    let (Op::Cast(cast), &[from]) = (op, dtypes) else {
        return None;
    };
    macro_rules! casts {
        ($($from:ident $to:ident),*) => {
            match (from, cast.to) {
                $((DType::$from, DType::$to) => |arguments: &Arguments| {
                    // SAFETY: the caller of a routine vouches for its arguments.
                    dispatch!(arguments.isa, |simd| unsafe {
                        rows(simd, arguments, DType::$from, DType::$to)
                    });
                    Ok(())
                },)*
                _ => return None,
            }
        };
    }
    Some(Routine {
        run: casts!(U8 F32, I8 F32, I32 F32, BF16 F32, F16 F32, F32 U8, F32 I8, F32 I16),
        result_size: cast.to.size(),
    })
}

/// Casts a tile. Both types should be constants.
#[inline(always)]
unsafe fn rows<S: Simd>(simd: S, arguments: &Arguments, from_type: DType, to_type: DType) {
    let Arguments {
        rows,
        columns,
        output,
        sources: [source, ..],
        ..
    } = *arguments;
    let whole = columns - columns % S::LANES;
    let rest = columns % S::LANES;
    for row in 0..rows {
        // SAFETY: whole vectors lie within the row, and what is left of it goes through buffers
        // that hold one.
        unsafe {
            for column in (0..whole).step_by(S::LANES) {
                vector(
                    simd,
                    output.at(row, column),
                    source.at(row, column),
                    from_type,
                    to_type,
                );
            }
            if rest > 0 {
                let mut from = [0_u8; 4 * MAX_LANES];
                let mut to = [0_u8; 4 * MAX_LANES];
                from.as_mut_ptr()
                    .copy_from_nonoverlapping(source.at(row, whole), rest * from_type.size());
                vector(simd, to.as_mut_ptr(), from.as_ptr(), from_type, to_type);
                output
                    .at::<u8>(row, whole)
                    .copy_from_nonoverlapping(to.as_ptr(), rest * to_type.size());
            }
        }
    }
}

#[inline(always)]
unsafe fn vector<S: Simd>(simd: S, to: *mut u8, from: *const u8, from_type: DType, to_type: DType) {
    // SAFETY: each side has a vector's worth of its type.
    unsafe {
        let x = match from_type {
            DType::U8 => simd.load_codes(from, 0, 0xff),
            DType::I8 => simd.load_codes(from, 0, 0x7f) - simd.load_codes(from, 0, 0x80),
            DType::I32 => simd.load(from.cast()).integers_as_floats(),
            DType::BF16 => simd.load_bf16(from),
            DType::F16 => simd.load_f16(from),
            _ => simd.load(from.cast()),
        };
        match to_type {
            DType::U8 => simd.store_narrow(to, 1, truncate(x, 0.0, u8::MAX.into())),
            DType::I8 => simd.store_narrow(to, 1, truncate(x, i8::MIN.into(), i8::MAX.into())),
            DType::I16 => simd.store_narrow(to, 2, truncate(x, i16::MIN.into(), i16::MAX.into())),
            _ => simd.store(to.cast(), x),
        }
    }
}

/// Converts to integers as Rust's `as` does: towards zero, saturating, and 0 for NaN.
#[inline(always)]
fn truncate<V: Vector>(x: V, lowest: f32, highest: f32) -> V {
    let zero = x.splat(0.0);
    let positive = zero.at_least(x).at_most(x.splat(highest)).floor();
    let negative = if lowest < 0.0 {
        zero.at_least(zero - x).at_most(x.splat(-lowest)).floor()
    } else {
        zero
    };
    (positive - negative).round_to_integers()
}
