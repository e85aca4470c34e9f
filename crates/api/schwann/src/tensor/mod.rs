//! Arrays of numbers.

mod display;
mod rows;

use std::fmt;

use bytes::Bytes;
use schwann_ir::{self as ir, DType, Element};

use crate::Error;
use crate::error::Cause;

/// A dense array in row-major order. Cloning shares the elements.
#[derive(Clone, PartialEq)]
pub struct Tensor(pub(crate) ir::Tensor);

impl Tensor {
    /// Takes over `values` without copying them.
    pub fn new<T: Element>(shape: &[usize], values: Vec<T>) -> Result<Self, Error> {
        Ok(Self(ir::Tensor::new(shape, values).map_err(Cause::Tensor)?))
    }

    /// Uses the little-endian bytes of `owner` without copying them. They need no alignment.
    pub fn from_bytes(
        dtype: DType,
        shape: &[usize],
        owner: impl AsRef<[u8]> + Send + 'static,
    ) -> Result<Self, Error> {
        Ok(Self(
            ir::Tensor::from_bytes(dtype, shape, Bytes::from_owner(owner))
                .map_err(Cause::Tensor)?,
        ))
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.0.dtype()
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        self.0.shape()
    }

    /// A copy of the elements, which must be of type `T`.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>, Error> {
        Ok(self.0.to_vec().map_err(Cause::Tensor)?)
    }

    /// A copy of the elements as `f64`, whatever their type. Integers beyond 2^53 are rounded.
    pub fn to_f64_vec(&self) -> Vec<f64> {
        self.0.floats()
    }

    /// The elements as little-endian bytes.
    pub fn as_bytes(&self) -> &[u8] {
        self.0.bytes()
    }

    /// The same bytes, owned. A model's output that nothing else shares is not copied.
    pub fn into_bytes(self) -> Vec<u8> {
        self.0.into_bytes().into()
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
