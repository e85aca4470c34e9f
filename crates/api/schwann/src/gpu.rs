//! Opens a GPU.

use std::sync::Arc;

use schwann_runtime::Device;

use crate::ErrorKind;
use crate::error::Cause;

/// Opens the GPU with this `index`, or else the best one.
#[cfg(feature = "gpu")]
pub(crate) fn open(index: Option<usize>) -> Result<Arc<dyn Device>, Cause> {
    schwann_wgpu::open(index).map_err(|error| match error {
        schwann_wgpu::Error::NoSuchGpu { .. } => Cause::of_kind(ErrorKind::Option, error),
        _ => Cause::of_kind(ErrorKind::System, error),
    })
}

#[cfg(not(feature = "gpu"))]
pub(crate) fn open(_index: Option<usize>) -> Result<Arc<dyn Device>, Cause> {
    let message = crate::features::lacking("gpu", "running on a GPU");
    Err(Cause::of_kind(ErrorKind::Option, message))
}
