//! What the options mean for training. This is the way in for the command line and the Python package, and no part of the
//! public interface.

use schwann_compiler::Format;
use schwann_runtime::Host;

use crate::{Error, Options, Tensor};

/// The cores, and what the operands of products are rounded to.
pub fn setting(options: &Options) -> Result<(Host, Format), Error> {
    let host = options.host()?;
    let format = options.precision.precision(host.machine.isa.target())?.unwrap_or_default().weighted;
    Ok((host, format))
}

/// As the crates below have it.
pub fn unwrap(tensor: Tensor) -> schwann_ir::Tensor {
    tensor.0
}

/// The inverse of [`unwrap`].
pub fn wrap(tensor: schwann_ir::Tensor) -> Tensor {
    Tensor(tensor)
}
