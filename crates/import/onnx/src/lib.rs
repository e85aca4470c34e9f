//! Imports ONNX models. The quirks of the format end here: what comes out is a plain [`Module`].
//!
//! - Weights point into the mapped file, and importing does not read them.
//! - Each free input axis gets its own symbol. Shapes that the file stores for other values are not
//!   trusted.
//! - Operators are lowered to their plainest form; fusing them and folding weights is left to the
//!   compiler.
//! - A file that is damaged, or asks for something that cannot be honoured, gives an
//!   [`ImportError`].
#![forbid(unsafe_code)]

mod analysis;
mod error;
mod file;
mod function;
mod limits;
mod model;
mod node;
mod ops;
mod order;
mod proto;
mod scope;
mod tensor;

use std::collections::BTreeSet;
use std::path::Path;

pub use analysis::{Analysis, OperatorUse, analyze};
use bytes::Bytes;
pub use error::{ImportError, UnsupportedOperator};
pub use ops::supported_operators;
use schwann_ir::ops::Operators;
use schwann_ir::{Module, Name};
pub use tensor::stays_inside;

/// Imports the model at `path`. Neither it nor its external data may be written to while the
/// weights are in use.
pub fn import(path: &Path, operators: &Operators) -> Result<Module, ImportError> {
    model::lower(&open(path, operators)?, path.parent(), operators)
}

/// Imports a serialized model. Its external data, if it has any, is looked for in `folder`.
pub fn import_bytes(model: Bytes, folder: Option<&Path>) -> Result<Module, ImportError> {
    import_with(model, folder, &Operators::default(), &BTreeSet::new())
}

/// Imports a serialized model that may use custom `operators`. The inputs among
/// [`Module::defaults`] that are `overridden` lose their defaults.
pub fn import_with(
    model: Bytes,
    folder: Option<&Path>,
    operators: &Operators,
    overridden: &BTreeSet<Name>,
) -> Result<Module, ImportError> {
    let mut model = decode(model, None)?;
    model
        .graph
        .initializer
        .retain(|tensor| !overridden.contains(tensor.name.as_str()));
    model::lower(
        &model
            .inlined(operators)
            .map_err(ImportError::InvalidGraph)?,
        folder,
        operators,
    )
}

/// The locations of the external data of the model at `path`, unchecked and as the file spells
/// them.
pub fn external_files(path: &Path) -> Result<BTreeSet<String>, ImportError> {
    let model = open(path, &Operators::default())?;
    let nodes = model.all_nodes();
    let graphs = nodes
        .iter()
        .flat_map(|node| node.subgraphs())
        .chain([&model.graph]);
    let constants = nodes
        .iter()
        .flat_map(|node| &node.attribute)
        .filter_map(|attribute| attribute.t.as_deref());
    let tensors = graphs.flat_map(|graph| &graph.initializer).chain(constants);
    let entries = tensors
        .filter(|tensor| tensor.is_external)
        .flat_map(|tensor| &tensor.external_data);
    Ok(entries
        .filter(|entry| entry.key == "location")
        .map(|entry| entry.value.clone())
        .collect())
}

fn open(path: &Path, operators: &Operators) -> Result<file::Model, ImportError> {
    let bytes = schwann_os::map(path)
        .map(Bytes::from_owner)
        .map_err(|error| ImportError::Unreadable {
            path: path.into(),
            error,
        })?;
    decode(bytes, Some(path))?
        .inlined(operators)
        .map_err(ImportError::InvalidGraph)
}

fn decode(bytes: Bytes, path: Option<&Path>) -> Result<file::Model, ImportError> {
    limits::check(&bytes).map_err(ImportError::BeyondLimits)?;
    file::decode(bytes).map_err(|reason| ImportError::NotAModel {
        path: path.map(Into::into),
        reason,
    })
}
