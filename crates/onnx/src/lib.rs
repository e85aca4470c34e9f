//! Imports ONNX models. The quirks of the format end here: what comes out is a plain [`Module`].
//!
//! - Weights point into the mapped file, and importing does not read them.
//! - Each free input axis gets its own symbol. Shapes that the file stores for other values are not trusted.
//! - Operators are lowered to their plainest form; fusing them and folding weights is left to the compiler.
//! - A file that is damaged, or asks for something that cannot be honoured, gives an [`ImportError`].

mod error;
mod file;
mod model;
mod node;
mod ops;
mod order;
mod proto;
mod scope;
mod symbols;
mod tensor;

use std::path::Path;

use bytes::Bytes;
use schwann_ir::Module;

pub use error::{ImportError, UnsupportedOperator};

/// Imports the model at `path`. Neither it nor its external data may be written to while the weights are in use.
pub fn import(path: &Path) -> Result<Module, ImportError> {
    let bytes = file::map(path).map_err(|error| ImportError::Unreadable { path: path.into(), error })?;
    let model = file::decode(bytes).map_err(|reason| ImportError::NotAModel { path: Some(path.into()), reason })?;
    model::lower(&model, path.parent())
}

/// Imports a serialized model. Its external data, if it has any, is looked for in `folder`.
pub fn import_bytes(model: Bytes, folder: Option<&Path>) -> Result<Module, ImportError> {
    let model = file::decode(model).map_err(|reason| ImportError::NotAModel { path: None, reason })?;
    model::lower(&model, folder)
}
