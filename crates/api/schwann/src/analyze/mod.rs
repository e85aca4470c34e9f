//! Finds out what keeps a model from being compiled or trained, without compiling it.
//!
//! ```
//! use schwann::analyze::Analysis;
//!
//! # std::env::set_current_dir("../../..").unwrap();
//! let analysis = Analysis::of("examples/digits/model.onnx", &schwann::Options::new())?;
//! assert!(analysis.blockers.is_empty());
//! assert!(analysis.operators.iter().any(|operator| operator.name == "Conv"));
//! # Ok::<(), schwann::Error>(())
//! ```

#[cfg(feature = "train")]
mod training;

use std::path::{Path, PathBuf};

#[cfg(feature = "frameworks")]
use schwann_stablehlo::is_stablehlo;
use serde::Serialize;
#[cfg(feature = "train")]
pub use training::training_blockers;

use crate::error::Cause;
use crate::hub::{self, Purpose};
use crate::{Error, Options};

/// The kind of file or folder that holds a model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ModelFormat {
    /// An ONNX file.
    Onnx,
    /// StableHLO text.
    StableHlo,
    /// A Hugging Face checkpoint or a GGUF file, which names an architecture.
    Checkpoint,
    /// A compiled model.
    Artifact,
}

impl ModelFormat {
    /// The format of the local file or folder at `path`. What is in no other format counts as ONNX.
    pub fn of(path: impl AsRef<Path>) -> Self {
        let path = path.as_ref();
        if schwann_artifact::is_artifact(path) {
            Self::Artifact
        } else if schwann_checkpoint::is_checkpoint(path) {
            Self::Checkpoint
        } else if is_stablehlo(path) {
            Self::StableHlo
        } else {
            Self::Onnx
        }
    }
}

/// Without the importer, only the extension tells.
#[cfg(not(feature = "frameworks"))]
fn is_stablehlo(path: &Path) -> bool {
    path.extension()
        .is_some_and(|extension| extension == "mlir" || extension == "stablehlo")
}

/// What a model asks of the importer.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Analysis {
    /// What the model is stored as.
    pub format: ModelFormat,
    /// The operators of an ONNX model and its subgraphs, the most used first. Other formats have
    /// none.
    pub operators: Vec<OperatorUse>,
    /// Why the model cannot be compiled: every unsupported ONNX operator, or else the first error.
    pub blockers: Vec<String>,
}

/// An ONNX operator that a model uses.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct OperatorUse {
    /// The operator's name.
    pub name: String,
    /// Its domain; `ai.onnx` for the standard one.
    pub domain: String,
    /// The version of the domain that the model imports.
    pub opset: i64,
    /// The number of nodes that use it.
    pub count: usize,
    /// Whether the importer knows it. A node may still use it in a way that is not supported.
    pub supported: bool,
}

/// An ONNX operator that can be imported.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct SupportedOperator {
    /// The operator's name.
    pub name: &'static str,
    /// Its domain; `ai.onnx` for the standard one.
    pub domain: &'static str,
}

/// All ONNX operators that can be imported, by domain and name.
pub fn onnx_operators() -> Vec<SupportedOperator> {
    schwann_onnx::supported_operators()
        .into_iter()
        .map(|(domain, name)| SupportedOperator { name, domain })
        .collect()
}

/// The files that hold the external data of the ONNX file at `path`. There are none if `path` is
/// not a valid ONNX file.
pub fn external_data_files(path: impl AsRef<Path>) -> Vec<PathBuf> {
    let path = path.as_ref();
    schwann_onnx::external_files(path)
        .unwrap_or_default()
        .iter()
        .map(|location| path.with_file_name(location))
        .collect()
}

impl Analysis {
    /// Analyzes whatever [`compile`](crate::compile) takes as a `model`, with the custom operators
    /// of `options`. It fails if the file is no model, or is an artifact that does not load.
    pub fn of(model: impl AsRef<Path>, options: &Options) -> Result<Self, Error> {
        let path = &*hub::resolve(model, Purpose::Inference)?.path;
        let custom_operators = options.operators.load()?;
        let format = ModelFormat::of(path);
        let mut operators = Vec::new();
        let blockers = match format {
            ModelFormat::Artifact => {
                crate::load(path, options)?;
                Vec::new()
            }
            #[cfg(feature = "tasks")]
            ModelFormat::Checkpoint if schwann_architectures::is_encoder(path) => {
                blockers_of(schwann_architectures::import_encoder(path))
            }
            #[cfg(feature = "llm")]
            ModelFormat::Checkpoint => blockers_of(schwann_architectures::import(path, None)),
            #[cfg(feature = "frameworks")]
            ModelFormat::StableHlo => blockers_of(schwann_stablehlo::import_file(path)),
            ModelFormat::Onnx => {
                let onnx = schwann_onnx::analyze(path, &custom_operators).map_err(Cause::Import)?;
                for operator in onnx.operators {
                    operators.push(OperatorUse {
                        name: operator.name,
                        domain: operator.domain,
                        opset: operator.opset,
                        count: operator.count,
                        supported: operator.is_supported,
                    });
                }
                onnx.blockers
            }
            #[cfg(not(all(feature = "frameworks", feature = "llm")))]
            _ => blockers_of(crate::features::check_model(path)),
        };
        Ok(Self {
            format,
            operators,
            blockers,
        })
    }
}

fn blockers_of<T>(outcome: Result<T, impl ToString>) -> Vec<String> {
    match outcome {
        Ok(_) => Vec::new(),
        Err(error) => vec![error.to_string()],
    }
}
