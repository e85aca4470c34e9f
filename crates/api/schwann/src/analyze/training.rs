//! Finds out what keeps a model from being trained.

use std::path::Path;

use schwann_architectures::training::TrainableModel;

use super::{ModelFormat, blockers_of};
use crate::error::Cause;
use crate::hub::{self, Purpose};
use crate::{Error, Options};

/// Why a `model` that can be compiled cannot be trained, such as operators that have no gradient.
pub fn training_blockers(model: impl AsRef<Path>, options: &Options) -> Result<Vec<String>, Error> {
    let path = &*hub::resolve(model, Purpose::Inference)?.path;
    let operators = options.operators.load()?;
    let graph = match ModelFormat::of(path) {
        ModelFormat::Checkpoint => {
            let graph = TrainableModel::open(path, None).and_then(|model| model.training_graph());
            return Ok(blockers_of(graph));
        }
        ModelFormat::Artifact => {
            let artifact = schwann_artifact::read(path).map_err(|error| Cause::Artifact {
                path: path.into(),
                error,
            })?;
            artifact.definition.graph
        }
        ModelFormat::StableHlo => {
            let module = schwann_stablehlo::import_file(path).map_err(Cause::model)?;
            module.graph
        }
        ModelFormat::Onnx => {
            let module = schwann_onnx::import(path, &operators).map_err(Cause::Import)?;
            module.graph
        }
    };
    Ok(schwann_autodiff::obstacles(&graph, &operators)
        .iter()
        .map(|node| format!("`{}` at `{}` has no gradient", node.operator, node.origin))
        .collect())
}
