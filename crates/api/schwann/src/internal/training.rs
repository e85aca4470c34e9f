//! What the options mean for training.

use schwann_compiler::Format;
use schwann_runtime::ExecutionContext;

use crate::error::Cause;
use crate::{Error, Options, Tensor};

/// That of this process alone.
pub fn host(options: &Options) -> Result<ExecutionContext, Error> {
    options.context()
}

/// The context of each rank of this process, and what the operands of products are rounded to.
/// Outside an MPI job it has all the `ranks`.
pub fn setting(options: &Options, ranks: usize) -> Result<(Vec<ExecutionContext>, Format), Error> {
    let context = options.context()?;
    let format = options
        .precision
        .precision(false)?
        .unwrap_or_default()
        .weighted;
    if context.device.is_some() && matches!(format, Format::Int16 | Format::Int8) {
        return Err(Cause::FormatOnGpu(format.name()).into());
    }
    Ok((
        options.rank_contexts(&context, ranks)?,
        context.gpu().map_or(format, |gpu| format.on_gpu(gpu)),
    ))
}

/// As the crates below have it.
pub fn unwrap(tensor: Tensor) -> schwann_ir::Tensor {
    tensor.0
}

/// The inverse of [`unwrap`].
pub fn wrap(tensor: schwann_ir::Tensor) -> Tensor {
    Tensor(tensor)
}
