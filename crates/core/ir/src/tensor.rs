//! Dense tensors in host memory.

use std::fmt;

use bytes::Bytes;
use half::{bf16, f16};

use crate::{DType, Dim, Element, List, Type};

/// A dense, row-major array. Cloning shares the elements.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Tensor {
    dtype: DType,
    shape: Vec<usize>,
    /// Little-endian, with no promise of alignment: it may point into a model file.
    data: Bytes,
}

/// Why a tensor could not be made or read.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum TensorError {
    /// The data does not have the size that the shape implies.
    #[error("a {dtype} tensor of shape {shape:?} cannot be made from {bytes} bytes of data")]
    WrongLength {
        /// The element type.
        dtype: DType,
        /// The shape.
        shape: Vec<usize>,
        /// The size of the data.
        bytes: usize,
    },
    /// The elements were asked for as another type.
    #[error("the tensor holds {actual}, not {requested}")]
    WrongType {
        /// What it holds.
        actual: DType,
        /// What was asked for.
        requested: DType,
    },
}

struct Elements<T>(Vec<T>);

impl<T: Element> AsRef<[u8]> for Elements<T> {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }
}

impl Tensor {
    /// A tensor that takes over `values`, in row-major order, without copying them.
    pub fn new<T: Element>(shape: &[usize], values: Vec<T>) -> Result<Self, TensorError> {
        Self::from_bytes(T::DTYPE, shape, Bytes::from_owner(Elements(values)))
    }

    /// A tensor over little-endian, row-major bytes, which need no alignment and are not copied.
    pub fn from_bytes(
        dtype: DType,
        shape: &[usize],
        data: impl Into<Bytes>,
    ) -> Result<Self, TensorError> {
        let mut data = data.into();
        if shape
            .iter()
            .try_fold(dtype.size(), |bytes, &size| bytes.checked_mul(size))
            != Some(data.len())
        {
            return Err(TensorError::WrongLength {
                dtype,
                shape: shape.to_vec(),
                bytes: data.len(),
            });
        }
        if dtype == DType::Bool && data.iter().any(|&byte| byte > 1) {
            data = data.iter().map(|&byte| byte.min(1)).collect();
        }
        Ok(Self {
            dtype,
            shape: shape.to_vec(),
            data,
        })
    }

    /// The same tensor, in memory that goes back to the system as soon as it is dropped. That is
    /// for weights that only wait to be packed: the allocator would keep their memory, and so hold
    /// a model twice.
    #[must_use]
    pub fn off_heap(self) -> Self {
        const MIN_BYTES: usize = 64 << 10;
        if self.data.len() < MIN_BYTES {
            return self;
        }
        let Ok(mut memory) = memmap2::MmapMut::map_anon(self.data.len()) else {
            return self;
        };
        memory.copy_from_slice(&self.data);
        Self {
            data: Bytes::from_owner(memory),
            ..self
        }
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.data.len() / self.dtype.size()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.data.is_empty()
    }

    /// The elements as little-endian bytes.
    pub fn bytes(&self) -> &Bytes {
        &self.data
    }

    /// Gives up the bytes.
    pub fn into_bytes(self) -> Bytes {
        self.data
    }

    /// A copy of the elements, which must be of type `T`.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>, TensorError> {
        if T::DTYPE != self.dtype {
            return Err(TensorError::WrongType {
                actual: self.dtype,
                requested: T::DTYPE,
            });
        }
        Ok(self.read().collect())
    }

    /// This tensor, or a copy if its bytes are not aligned for its elements, which must be of type
    /// `T`.
    pub fn aligned<T: Element>(self) -> Result<Self, TensorError> {
        let is_fit = self.dtype == T::DTYPE && self.data.as_ptr().cast::<T>().is_aligned();
        if is_fit {
            Ok(self)
        } else {
            Self::new(&self.shape, self.to_vec::<T>()?)
        }
    }

    /// Its type in a graph.
    pub fn ty(&self) -> Type {
        Type::new(self.dtype, self.shape.iter().map(|&size| Dim::from(size)))
    }

    /// The elements, widened or rounded to `f64`.
    pub fn floats(&self) -> Vec<f64> {
        match self.dtype {
            DType::F16 => self.read().map(f16::to_f64).collect(),
            DType::BF16 => self.read().map(bf16::to_f64).collect(),
            DType::F32 => self.read::<f32>().map(f64::from).collect(),
            DType::F64 => self.read().collect(),
            _ => match self.dtype.minifloat() {
                Some(format) => self.data.iter().map(|&byte| format.decode(byte)).collect(),
                None => self.ints().into_iter().map(|value| value as f64).collect(),
            },
        }
    }

    /// Whether any element is NaN.
    pub fn has_nan(&self) -> bool {
        match self.dtype {
            // Without an early exit, so that it is vectorized.
            DType::F32 => self
                .read()
                .fold(false, |found, value: f32| found | value.is_nan()),
            dtype => dtype.is_float() && self.floats().into_iter().any(f64::is_nan),
        }
    }

    /// The elements as integers. Floats are truncated.
    pub fn ints(&self) -> Vec<i128> {
        fn widen<T: Element + Into<i128>>(tensor: &Tensor) -> Vec<i128> {
            tensor.read::<T>().map(Into::into).collect()
        }
        let spare = 8 * self.dtype.size() - self.dtype.bits();
        match self.dtype {
            DType::Bool | DType::U8 => widen::<u8>(self),
            DType::U16 => widen::<u16>(self),
            DType::U32 => widen::<u32>(self),
            DType::U64 => widen::<u64>(self),
            DType::I8 => widen::<i8>(self),
            DType::I16 => widen::<i16>(self),
            DType::I32 => widen::<i32>(self),
            DType::I64 => widen::<i64>(self),
            DType::U4 | DType::U2 => self
                .read::<u8>()
                .map(|byte| (byte << spare >> spare).into())
                .collect(),
            DType::I4 | DType::I2 => self
                .read::<i8>()
                .map(|byte| (byte << spare >> spare).into())
                .collect(),
            _ => self
                .floats()
                .into_iter()
                .map(|value| value as i128)
                .collect(),
        }
    }

    /// Converts `values` to `dtype`: floats round to nearest, integers truncate and saturate.
    ///
    /// # Panics
    /// If `values` does not fill `shape`.
    pub fn from_floats(
        dtype: DType,
        shape: &[usize],
        values: impl IntoIterator<Item = f64>,
    ) -> Self {
        let values = values.into_iter();
        match dtype {
            DType::Bool => Self::collect(shape, values.map(|value| value != 0.0)),
            DType::U8 => Self::collect(shape, values.map(|value| value as u8)),
            DType::U16 => Self::collect(shape, values.map(|value| value as u16)),
            DType::U32 => Self::collect(shape, values.map(|value| value as u32)),
            DType::U64 => Self::collect(shape, values.map(|value| value as u64)),
            DType::I8 => Self::collect(shape, values.map(|value| value as i8)),
            DType::I16 => Self::collect(shape, values.map(|value| value as i16)),
            DType::I32 => Self::collect(shape, values.map(|value| value as i32)),
            DType::I64 => Self::collect(shape, values.map(|value| value as i64)),
            DType::F16 => Self::collect(shape, values.map(with_sticky_bit).map(f16::from_f64)),
            DType::BF16 => Self::collect(shape, values.map(with_sticky_bit).map(bf16::from_f64)),
            DType::F32 => Self::collect(shape, values.map(|value| value as f32)),
            DType::F64 => Self::collect(shape, values),
            _ => match dtype.minifloat() {
                Some(format) => Self {
                    dtype,
                    ..Self::collect(shape, values.map(|value| format.encode(value)))
                },
                None => {
                    let (lowest, highest) = dtype.finite_range().into_inner();
                    Self::from_ints(
                        dtype,
                        shape,
                        values
                            .map(|value| value.clamp(lowest, highest) as i128)
                            .collect::<Vec<_>>(),
                    )
                }
            },
        }
    }

    /// Converts `values` to `dtype`: integers wrap, floats round to nearest.
    ///
    /// # Panics
    /// If `values` does not fill `shape`.
    pub fn from_ints(
        dtype: DType,
        shape: &[usize],
        values: impl IntoIterator<Item = i128>,
    ) -> Self {
        let values = values.into_iter();
        if !dtype.is_integer() {
            return Self::from_floats(
                dtype,
                shape,
                values.map(|value| value as f64).collect::<Vec<_>>(),
            );
        }
        let mask = (1 << dtype.bits()) - 1;
        let bytes: Vec<u8> = values
            .flat_map(|value| (value & mask).to_le_bytes().into_iter().take(dtype.size()))
            .collect();
        Self::from_bytes(dtype, shape, bytes).expect("the values fill the shape")
    }

    fn collect<T: Element>(shape: &[usize], values: impl Iterator<Item = T>) -> Self {
        Self::new(shape, values.collect()).expect("the values fill the shape")
    }

    fn read<T: Element>(&self) -> impl Iterator<Item = T> {
        self.data
            .chunks_exact(size_of::<T>())
            .map(bytemuck::checked::pod_read_unaligned)
    }

    /// The bytes of the element at a row-major position.
    pub(crate) fn element(&self, position: usize) -> &[u8] {
        &self.data[position * self.dtype.size()..][..self.dtype.size()]
    }

    /// The row-major position of `index`.
    pub(crate) fn position(&self, index: impl IntoIterator<Item = usize>) -> usize {
        index
            .into_iter()
            .zip(&self.shape)
            .fold(0, |position, (at, size)| position * size + at)
    }
}

/// Calls `visit` with every index of `shape`, in row-major order.
pub(crate) fn for_each_index(shape: &[usize], mut visit: impl FnMut(&[usize])) {
    let mut index = vec![0; shape.len()];
    for _ in 0..shape.iter().product::<usize>() {
        visit(&index);
        for (at, &size) in index.iter_mut().zip(shape).rev() {
            *at = if *at + 1 < size { *at + 1 } else { 0 };
            if *at > 0 {
                break;
            }
        }
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const MAX_SHOWN: usize = 64;
        write!(f, "{}{}", self.dtype, List(&self.shape))?;
        match self.len() {
            // The debug form is part of a kernel's identity, so it must keep what `f64` loses: NaN
            // payloads and the low bits of 64-bit integers.
            ..=MAX_SHOWN if self.has_nan() => write!(f, " {:?} {:x}", self.floats(), self.data),
            ..=MAX_SHOWN if self.dtype.is_integer() => write!(f, " {:?}", self.ints()),
            ..=MAX_SHOWN => write!(f, " {:?}", self.floats()),
            _ => Ok(()),
        }
    }
}

/// Folds the low word of `x` into a sticky bit of the high word. `half` drops the low word, and
/// would otherwise round a value just above a tie as a tie.
fn with_sticky_bit(x: f64) -> f64 {
    f64::from_bits((x.to_bits() >> 32 | u64::from(x.to_bits() as u32 != 0)) << 32)
}
