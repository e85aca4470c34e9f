//! Opens a GPU.

use std::sync::Arc;

use schwann_runtime::Device;

use crate::ErrorKind;
use crate::error::Cause;
use crate::options::GpuChoice;

#[cfg(feature = "gpu")]
pub(crate) fn open(choice: GpuChoice) -> Result<Arc<dyn Device>, Cause> {
    match choice {
        GpuChoice::Cuda(index) => open_cuda(index),
        GpuChoice::Wgpu(index) => open_wgpu(Some(index)),
        GpuChoice::Best => open_cuda(0).or_else(|_| open_wgpu(None)),
    }
}

#[cfg(not(feature = "gpu"))]
pub(crate) fn open(_choice: GpuChoice) -> Result<Arc<dyn Device>, Cause> {
    let message = crate::features::lacking("gpu", "running on a GPU");
    Err(Cause::of_kind(ErrorKind::Option, message))
}

#[cfg(feature = "gpu")]
fn open_cuda(index: usize) -> Result<Arc<dyn Device>, Cause> {
    schwann_cuda::open(index).map_err(|error| match error {
        schwann_cuda::nvidia::Error::NoSuchCard { .. } => Cause::of_kind(ErrorKind::Option, error),
        _ => Cause::of_kind(ErrorKind::System, error),
    })
}

#[cfg(feature = "gpu")]
fn open_wgpu(index: Option<usize>) -> Result<Arc<dyn Device>, Cause> {
    schwann_wgpu::open(index).map_err(|error| match error {
        schwann_wgpu::Error::NoSuchGpu { .. } => Cause::of_kind(ErrorKind::Option, error),
        _ => Cause::of_kind(ErrorKind::System, error),
    })
}
