//! Element types.

use std::fmt;
use std::ops::RangeInclusive;

use half::{bf16, f16};

use crate::minifloat::{Minifloat, Specials};

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// One byte that holds 0 or 1.
    Bool,
    /// Signed 8-bit integer.
    I8,
    /// Signed 16-bit integer.
    I16,
    /// Signed 32-bit integer.
    I32,
    /// Signed 64-bit integer.
    I64,
    /// Unsigned 8-bit integer.
    U8,
    /// Unsigned 16-bit integer.
    U16,
    /// Unsigned 32-bit integer.
    U32,
    /// Unsigned 64-bit integer.
    U64,
    /// IEEE half precision.
    F16,
    /// The upper half of an `f32`.
    BF16,
    /// IEEE single precision.
    F32,
    /// IEEE double precision.
    F64,
    /// 8 bits, 4 of them exponent; no infinities.
    F8E4M3FN,
    /// 8 bits, 4 of them exponent; no infinities and no negative zero.
    F8E4M3FNUZ,
    /// The upper half of an `F16`.
    F8E5M2,
    /// 8 bits, 5 of them exponent; no infinities and no negative zero.
    F8E5M2FNUZ,
    /// A power of two.
    F8E8M0FNU,
    /// 4 bits, 2 of them exponent, in the low bits of a byte.
    F4E2M1FN,
    /// Signed 4-bit integer, in the low bits of a byte.
    I4,
    /// Unsigned 4-bit integer, in the low bits of a byte.
    U4,
    /// Signed 2-bit integer, in the low bits of a byte.
    I2,
    /// Unsigned 2-bit integer, in the low bits of a byte.
    U2,
}

impl DType {
    /// Every element type.
    pub const ALL: &[DType] = {
        use DType::*;
        &[
            Bool, I8, I16, I32, I64, U8, U16, U32, U64, F16, BF16, F32, F64, F8E4M3FN, F8E4M3FNUZ,
            F8E5M2, F8E5M2FNUZ, F8E8M0FNU, F4E2M1FN, I4, U4, I2, U2,
        ]
    };

    /// The name that NumPy or ml_dtypes uses, such as `float32`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Bool => "bool",
            Self::I8 => "int8",
            Self::I16 => "int16",
            Self::I32 => "int32",
            Self::I64 => "int64",
            Self::U8 => "uint8",
            Self::U16 => "uint16",
            Self::U32 => "uint32",
            Self::U64 => "uint64",
            Self::F16 => "float16",
            Self::BF16 => "bfloat16",
            Self::F32 => "float32",
            Self::F64 => "float64",
            Self::F8E4M3FN => "float8_e4m3fn",
            Self::F8E4M3FNUZ => "float8_e4m3fnuz",
            Self::F8E5M2 => "float8_e5m2",
            Self::F8E5M2FNUZ => "float8_e5m2fnuz",
            Self::F8E8M0FNU => "float8_e8m0fnu",
            Self::F4E2M1FN => "float4_e2m1fn",
            Self::I4 => "int4",
            Self::U4 => "uint4",
            Self::I2 => "int2",
            Self::U2 => "uint2",
        }
    }

    /// The inverse of [`DType::name`].
    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|dtype| dtype.name() == name)
    }

    /// The number of this type in ONNX's `TensorProto.DataType`, which the C interfaces use too.
    #[doc(hidden)]
    pub fn onnx_code(self) -> i32 {
        match self {
            Self::F32 => 1,
            Self::U8 => 2,
            Self::I8 => 3,
            Self::U16 => 4,
            Self::I16 => 5,
            Self::I32 => 6,
            Self::I64 => 7,
            Self::Bool => 9,
            Self::F16 => 10,
            Self::F64 => 11,
            Self::U32 => 12,
            Self::U64 => 13,
            Self::BF16 => 16,
            Self::F8E4M3FN => 17,
            Self::F8E4M3FNUZ => 18,
            Self::F8E5M2 => 19,
            Self::F8E5M2FNUZ => 20,
            Self::U4 => 21,
            Self::I4 => 22,
            Self::F4E2M1FN => 23,
            Self::F8E8M0FNU => 24,
            Self::U2 => 25,
            Self::I2 => 26,
        }
    }

    /// The inverse of [`DType::onnx_code`].
    #[doc(hidden)]
    pub fn from_onnx_code(code: i64) -> Option<Self> {
        Self::ALL
            .iter()
            .copied()
            .find(|dtype| i64::from(dtype.onnx_code()) == code)
    }

    /// Bytes in one element.
    pub fn size(self) -> usize {
        match self {
            Self::I16 | Self::U16 | Self::F16 | Self::BF16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
            _ => 1,
        }
    }

    /// The significant bits of an element: fewer than its size for the sub-byte types.
    #[doc(hidden)]
    pub fn bits(self) -> usize {
        match self {
            Self::I2 | Self::U2 => 2,
            Self::I4 | Self::U4 | Self::F4E2M1FN => 4,
            _ => 8 * self.size(),
        }
    }

    /// The range of finite values, rounded to `f64`.
    #[doc(hidden)]
    pub fn finite_range(self) -> RangeInclusive<f64> {
        let span = 2_f64.powi(self.bits() as i32);
        let highest = match self {
            Self::Bool => return 0.0..=1.0,
            Self::U2 | Self::U4 | Self::U8 | Self::U16 | Self::U32 | Self::U64 => {
                return 0.0..=span - 1.0;
            }
            Self::F8E8M0FNU => return 2_f64.powi(-127)..=2_f64.powi(127),
            Self::F16 => f16::MAX.into(),
            Self::BF16 => bf16::MAX.into(),
            Self::F32 => f32::MAX.into(),
            Self::F64 => f64::MAX,
            _ => match self.minifloat() {
                Some(format) => format.highest(),
                None => return -span / 2.0..=span / 2.0 - 1.0,
            },
        };
        -highest..=highest
    }

    pub(crate) fn minifloat(self) -> Option<Minifloat> {
        let (exponent_bits, mantissa_bits, bias, specials) = match self {
            Self::F8E4M3FN => (4, 3, 7, Specials::HighestIsNan),
            Self::F8E4M3FNUZ => (4, 3, 8, Specials::NegativeZeroIsNan),
            Self::F8E5M2 => (5, 2, 15, Specials::Ieee),
            Self::F8E5M2FNUZ => (5, 2, 16, Specials::NegativeZeroIsNan),
            Self::F8E8M0FNU => (8, 0, 127, Specials::HighestIsNan),
            Self::F4E2M1FN => (2, 1, 1, Specials::None),
            _ => return None,
        };
        Some(Minifloat {
            exponent_bits,
            mantissa_bits,
            bias,
            specials,
        })
    }

    /// Whether this is a floating-point type.
    pub fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::BF16 | Self::F32 | Self::F64) || self.minifloat().is_some()
    }

    /// Whether this is a signed or unsigned integer type. `Bool` is neither.
    pub fn is_integer(self) -> bool {
        !self.is_float() && self != Self::Bool
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// A Rust type that a tensor can hold.
pub trait Element: sealed::Plain {
    /// The element type that it stands for.
    const DTYPE: DType;
}

mod sealed {
    /// Other crates cannot name this trait, so its bounds and the items of
    /// [`Element`](super::Element) may change.
    pub trait Plain: bytemuck::NoUninit + bytemuck::CheckedBitPattern + Send + Sync {}
}

macro_rules! elements {
    ($($rust:ty => $dtype:ident),*) => {
        $(impl sealed::Plain for $rust {}
        impl Element for $rust {
            const DTYPE: DType = DType::$dtype;
        })*
    };
}

elements!(bool => Bool, i8 => I8, i16 => I16, i32 => I32, i64 => I64, u8 => U8, u16 => U16, u32 => U32, u64 => U64,
    f16 => F16, bf16 => BF16, f32 => F32, f64 => F64);
