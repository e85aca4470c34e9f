//! Between [`SchwannTensor`] and the types of the IR.

use std::ptr;

use schwann_ir::ops::ShapeAndType;
use schwann_ir::{DType, List};

use crate::plugin::{SCHWANN_MAX_RANK, SchwannTensor};

const _: () = assert!(SCHWANN_MAX_RANK == schwann_ir::MAX_RANK);

impl SchwannTensor {
    /// All zeros.
    pub(crate) const BLANK: Self = Self {
        name: ptr::null(),
        dtype: 0,
        rank: 0,
        shape: [0; _],
        data: ptr::null_mut(),
        bytes: 0,
    };

    /// One without a name or data.
    pub fn describing(dtype: DType, shape: impl IntoIterator<Item = i64>) -> Self {
        let mut tensor = Self {
            dtype: dtype.onnx_code(),
            ..Self::BLANK
        };
        for (place, size) in tensor.shape.iter_mut().zip(shape) {
            *place = size;
            tensor.rank = tensor.rank + 1;
        }
        tensor
    }

    /// Its type and sizes, or what is wrong with them.
    pub(crate) fn shape_and_type(&self) -> Result<ShapeAndType, String> {
        let dtype = DType::from_onnx_code(self.dtype.into())
            .ok_or_else(|| format!("has no valid dtype ({})", self.dtype))?;
        let shape = self
            .shape
            .get(..self.rank)
            .ok_or_else(|| format!("has more than {SCHWANN_MAX_RANK} axes"))?;
        Ok((dtype, shape.into()))
    }

    /// Its type, its shape and the bytes of its elements, or what is wrong with them.
    pub fn extent(&self) -> Result<(DType, Vec<usize>, usize), String> {
        let (dtype, sizes) = self.shape_and_type()?;
        let shape: Option<Vec<usize>> = sizes.iter().map(|&size| size.try_into().ok()).collect();
        let bytes = shape.as_ref().and_then(|shape| {
            shape
                .iter()
                .try_fold(dtype.size(), |all, &size| all.checked_mul(size))
        });
        let (shape, bytes) = shape
            .zip(bytes)
            .ok_or_else(|| format!("has the impossible shape {}", List(&sizes)))?;
        Ok((dtype, shape, bytes))
    }
}
