//! Converts between [`SchwannTensor`] and the types of the IR.

use std::ptr;

use schwann_ir::ops::ShapeAndType;
use schwann_ir::{DType, List};

use crate::plugin::{SCHWANN_MAX_RANK, SchwannTensor};

const _: () = assert!(SCHWANN_MAX_RANK == schwann_ir::MAX_RANK);

impl SchwannTensor {
    /// A tensor whose fields are all zero.
    pub(crate) const BLANK: Self = Self {
        name: ptr::null(),
        dtype: 0,
        rank: 0,
        shape: [0; _],
        data: ptr::null_mut(),
        bytes: 0,
    };

    /// A tensor of this `dtype` and `shape`, without a name or data.
    pub fn describing(dtype: DType, shape: impl IntoIterator<Item = i64>) -> Self {
        let mut tensor = Self {
            dtype: dtype.onnx_code(),
            ..Self::BLANK
        };
        for (slot, size) in tensor.shape.iter_mut().zip(shape) {
            *slot = size;
            tensor.rank += 1;
        }
        tensor
    }

    /// The tensor's type and sizes, or what is wrong with them.
    pub(crate) fn shape_and_type(&self) -> Result<ShapeAndType, String> {
        let dtype = DType::from_onnx_code(self.dtype.into())
            .ok_or_else(|| format!("has no valid dtype ({})", self.dtype))?;
        let shape = self
            .shape
            .get(..self.rank)
            .ok_or_else(|| format!("has more than {SCHWANN_MAX_RANK} axes"))?;
        Ok((dtype, shape.into()))
    }

    /// The tensor's type, its shape and the bytes of its elements, or what is wrong with them.
    pub fn extent(&self) -> Result<(DType, Vec<usize>, usize), String> {
        let (dtype, sizes) = self.shape_and_type()?;
        let impossible = || format!("has the impossible shape {}", List(&sizes));
        let mut shape = Vec::new();
        let mut bytes = dtype.size();
        for &size in &sizes {
            let size = usize::try_from(size).map_err(|_| impossible())?;
            bytes = bytes.checked_mul(size).ok_or_else(impossible)?;
            shape.push(size);
        }
        Ok((dtype, shape, bytes))
    }
}
