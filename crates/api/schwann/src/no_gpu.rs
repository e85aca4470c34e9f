//! Refuses to open a GPU, in a build without that feature.

use std::sync::Arc;

use schwann_runtime::Device;

use crate::ErrorKind;
use crate::error::Cause;
use crate::options::GpuChoice;

pub(crate) fn open(_choice: GpuChoice) -> Result<Arc<dyn Device>, Cause> {
    let message = crate::features::lacking("gpu", "running on a GPU");
    Err(Cause::of_kind(ErrorKind::Option, message))
}
