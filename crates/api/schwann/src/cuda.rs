//! Tensors that another library keeps on an NVIDIA GPU. Runs read and write them in place, in the
//! order of that library's stream. The Python package's support for PyTorch builds on this.

use std::any::Any;
use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use schwann_runtime::{
    Cancellation, DeviceOutputs, DeviceTensor, ExecutionContext, ForeignMemory, RunControl,
    RunError,
};

use crate::error::Cause;
use crate::signature::Given;
use crate::tensor_parallel::Paging;
use crate::{DType, Error, ErrorKind, Model, OperatorError, Value};

/// Adds a folder in which to look for NVRTC, cuBLASLt and cuDNN where the system's loader does not
/// find them. This loads nothing.
#[cfg(feature = "gpu")]
pub fn add_library_folder(folder: impl Into<std::path::PathBuf>) {
    schwann_cuda::nvidia::add_library_folder(folder.into());
}

/// A dense tensor in row-major order, in the memory of a GPU. Cloning shares the elements.
#[derive(Clone)]
pub struct CudaTensor {
    dtype: DType,
    shape: Vec<usize>,
    ordinal: usize,
    address: usize,
    owner: Arc<dyn Any + Send + Sync>,
}

impl CudaTensor {
    /// What the address of a tensor must be a multiple of.
    pub const ALIGNMENT: usize = ForeignMemory::ALIGNMENT;

    /// The tensor at `address` on the GPU that CUDA numbers `ordinal`.
    ///
    /// # Safety
    ///
    /// All its elements must be allocated there, in the GPU's primary context, until `owner` has
    /// been dropped and the streams that it was used on have done the work queued by then.
    #[allow(unsafe_code)]
    pub unsafe fn new(
        dtype: DType,
        shape: &[usize],
        ordinal: usize,
        address: usize,
        owner: impl Any + Send + Sync,
    ) -> Self {
        Self {
            dtype,
            shape: shape.to_vec(),
            ordinal,
            address,
            owner: Arc::new(owner),
        }
    }

    /// CUDA's number for the GPU.
    pub fn ordinal(&self) -> usize {
        self.ordinal
    }

    /// The tensor as the device of `context` uses it on `stream`. `name` is for errors.
    pub(crate) fn on(
        &self,
        context: &ExecutionContext,
        stream: usize,
        name: &dyn fmt::Display,
    ) -> Result<DeviceTensor, Cause> {
        let ordinal = self.ordinal;
        let device = context.device.as_ref();
        let Some(device) = device.filter(|device| device.cuda_ordinal() == Some(ordinal)) else {
            return Err(unsuitable(format!(
                "`{name}` is on cuda:{ordinal}, but the model runs on {}; move the tensor, or \
                 choose the device `cuda:{ordinal}`",
                context.device_name()
            )));
        };
        if !self.address.is_multiple_of(Self::ALIGNMENT) {
            return Err(unsuitable(format!(
                "`{name}` does not start at a multiple of {} bytes; copy it first",
                Self::ALIGNMENT
            )));
        }
        let memory = ForeignMemory {
            address: self.address,
            len: self.shape.iter().product::<usize>() * self.dtype.size(),
            stream,
            owner: Box::new(self.owner.clone()),
        };
        #[allow(unsafe_code)]
        // SAFETY: the caller of `new` vouches for the memory, whose GPU and alignment are right.
        let memory = unsafe { device.wrap(memory) };
        Ok(DeviceTensor {
            dtype: self.dtype,
            shape: self.shape.clone(),
            memory: memory.map_err(|error| Cause::of_kind(ErrorKind::System, error))?,
        })
    }
}

impl fmt::Debug for CudaTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?} on cuda:{}", self.dtype, self.shape, self.ordinal)
    }
}

/// An input that may be on a GPU.
#[derive(Clone, Debug)]
pub enum Argument {
    /// It is in the host's memory.
    Host(Value),
    /// It is on the GPU that the model runs on.
    Cuda(CudaTensor),
}

/// Provides the memory for the outputs of a run that stay on the GPU.
pub trait CudaOutputs: Sync {
    /// Whether the model's output at this index stays there, if it is a plain tensor.
    fn wants(&self, output: usize) -> bool;

    /// A new tensor for that output, with any contents. It is asked for once in a run.
    fn allocate(
        &self,
        output: usize,
        dtype: DType,
        shape: &[usize],
    ) -> Result<CudaTensor, OperatorError>;
}

impl Model {
    /// Like [`Model::run_values`], for a model on a CUDA device and inputs that may be on it. The
    /// run is ordered on `stream`, a `CUstream`, and may not have finished when this returns.
    ///
    /// It gives each output's name, and its value unless that is in a tensor of `outputs`.
    pub fn run_on_stream<N: AsRef<str>>(
        &self,
        inputs: impl IntoIterator<Item = (N, Argument)>,
        outputs: &dyn CudaOutputs,
        stream: usize,
    ) -> Result<Vec<(String, Option<Value>)>, Error> {
        let start = Instant::now();
        let cancellation = Cancellation {
            deadline: self.deadline(start),
            is_abandoned: None,
        };
        let outcome = self.compute_on_stream(inputs, outputs, stream, cancellation);
        self.count(start, &outcome);
        outcome
    }

    fn compute_on_stream<N: AsRef<str>>(
        &self,
        inputs: impl IntoIterator<Item = (N, Argument)>,
        outputs: &dyn CudaOutputs,
        stream: usize,
        cancellation: Cancellation,
    ) -> Result<Vec<(String, Option<Value>)>, Error> {
        self.expect_no_state()?;
        let mut given = Vec::new();
        for (name, argument) in inputs {
            let argument = match argument {
                Argument::Host(value) => Given::Host(value),
                Argument::Cuda(tensor) => {
                    Given::Device(tensor.on(&self.context, stream, &name.as_ref())?)
                }
            };
            given.push((name, argument));
        }
        if self.run_options.dynamic_batch {
            let message = "`dynamic_batch` splits and pads batches on the host; give the inputs \
                           there, or export the model with a free batch axis";
            return Err(unsuitable(message.into()).into());
        }
        let overriding = self.overriding(&given)?;
        let model = overriding.as_deref().unwrap_or(self);

        let wanted: Vec<bool> = (0..model.outputs.len())
            .map(|output| outputs.wants(output))
            .collect();
        let allocate = |output: usize, dtype: DType, shape: &[usize]| {
            let name = &model.outputs[output].name;
            let failed = |error: &dyn fmt::Display| {
                RunError::Device(format!("output `{name}` got no memory: {error}"))
            };
            let tensor = outputs.allocate(output, dtype, shape);
            let tensor = tensor.map_err(|error| failed(&error))?;
            let tensor = tensor.on(&model.context, stream, name);
            Ok(tensor.map_err(|error| failed(&error))?.memory)
        };
        let control = RunControl {
            device_outputs: Some(DeviceOutputs {
                wanted: &wanted,
                allocate: &allocate,
            }),
            stream: Some(stream),
            cancellation,
            ..RunControl::default()
        };
        let results = model.compute_placed(given, control, Paging::default())?;
        let named = model.outputs.iter().zip(results).map(|(port, result)| {
            let value = result.into_host().map(|datum| model.value_of(port, datum));
            (port.name.to_string(), value)
        });
        Ok(named.collect())
    }
}

fn unsuitable(message: String) -> Cause {
    Cause::of_kind(ErrorKind::Input, message)
}
