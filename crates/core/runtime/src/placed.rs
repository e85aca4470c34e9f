//! Inputs and outputs of a run that may be on the device.

use std::sync::Arc;

use schwann_ir::{DType, Datum, EvalError, Sizes, Tensor, Type};

use crate::store::zeroed;
use crate::{Allocation, RunError};

/// A value, in the host's memory or in the device's.
#[derive(Clone)]
pub enum Placed {
    /// It is on the host.
    Host(Datum),
    /// It is on the device.
    Device(DeviceTensor),
}

impl Placed {
    /// The shape, unless the value is a sequence or an optional.
    pub fn shape(&self) -> Option<&[usize]> {
        match self {
            Self::Host(datum) => datum.tensor().ok().map(Tensor::shape),
            Self::Device(tensor) => Some(&tensor.shape),
        }
    }

    /// The value, if it is on the host.
    pub fn into_host(self) -> Option<Datum> {
        match self {
            Self::Host(datum) => Some(datum),
            Self::Device(_) => None,
        }
    }

    /// The value on the host, to which it is downloaded if necessary.
    pub fn to_host(&self) -> Result<Datum, RunError> {
        match self {
            Self::Host(datum) => Ok(datum.clone()),
            Self::Device(tensor) => tensor.download().map(Datum::Tensor),
        }
    }
}

/// A tensor on a device, with its elements in row-major order.
#[derive(Clone)]
pub struct DeviceTensor {
    /// The type of the elements.
    pub dtype: DType,
    /// The size of each axis.
    pub shape: Vec<usize>,
    /// The memory that starts with the elements.
    pub memory: Arc<dyn Allocation>,
}

impl DeviceTensor {
    /// The bytes of the elements. Fails if the memory is too small for them.
    pub fn byte_len(&self) -> Result<usize, RunError> {
        let mut sizes = self.shape.iter();
        let len = sizes.try_fold(self.dtype.size(), |len, &size| len.checked_mul(size));
        len.filter(|&len| len <= self.memory.size()).ok_or_else(|| {
            let message = format!(
                "{} bytes on the device are too few for a tensor of type {}",
                self.memory.size(),
                self.ty()
            );
            EvalError::WrongValue(message).into()
        })
    }

    /// Copies the tensor to the host.
    pub fn download(&self) -> Result<Tensor, RunError> {
        let mut bytes = zeroed(self.byte_len()?)?;
        self.memory.read(0, &mut bytes)?;
        let tensor = Tensor::from_bytes(self.dtype, &self.shape, bytes);
        Ok(tensor.map_err(|error| EvalError::WrongValue(error.to_string()))?)
    }

    /// Checks the tensor against `ty`, binding the symbols that `ty` introduces.
    pub(crate) fn unify(&self, ty: &Type, sizes: &mut Sizes) -> Result<(), RunError> {
        self.byte_len()?;
        if ty.container.is_none() && ty.dtype == self.dtype && sizes.unify(&ty.shape, &self.shape) {
            return Ok(());
        }
        Err(EvalError::WrongValue(format!("expected {ty}, found {}", self.ty())).into())
    }

    fn ty(&self) -> Type {
        Type::new(self.dtype, self.shape.iter().map(|&size| size.into()))
    }
}

/// The outputs of a run that stay on the device, and where their memory comes from.
#[derive(Clone, Copy)]
pub struct DeviceOutputs<'a> {
    /// For each output, whether it is wanted on the device. Sequences and optionals come to the
    /// host even so.
    pub wanted: &'a [bool],
    /// Is called once for each wanted output. No two outputs share their memory, nor does an output
    /// share that of an input.
    pub allocate: &'a OutputAllocator<'a>,
}

/// Gives memory on the device, with any contents, for the output of this index, type and shape.
pub type OutputAllocator<'a> =
    dyn Fn(usize, DType, &[usize]) -> Result<Arc<dyn Allocation>, RunError> + Sync + 'a;

impl DeviceOutputs<'_> {
    pub(crate) fn wants(&self, output: usize) -> bool {
        self.wanted.get(output) == Some(&true)
    }

    /// A tensor for `output`, whose elements are yet to be written.
    pub(crate) fn tensor(
        &self,
        output: usize,
        dtype: DType,
        shape: &[usize],
    ) -> Result<DeviceTensor, RunError> {
        let tensor = DeviceTensor {
            dtype,
            shape: shape.to_vec(),
            memory: (self.allocate)(output, dtype, shape)?,
        };
        tensor.byte_len()?;
        Ok(tensor)
    }
}
