//! What a model is compiled from.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use schwann_compiler::Precision;
use schwann_runtime::ExecutionContext;

use crate::error::Cause;
use crate::model::Metadata;
use crate::{Error, Model, Options, task_config};

#[derive(Clone)]
pub(crate) enum Source {
    /// An ONNX, StableHLO or GGUF file, or the folder of a checkpoint.
    File(PathBuf),
    /// An ONNX model.
    Bytes(Bytes),
    #[cfg(feature = "frameworks")]
    Captured(crate::capture::Program),
}

impl Source {
    pub(crate) fn compile(
        &self,
        options: &Options,
        context: &ExecutionContext,
    ) -> Result<Model, Error> {
        let mut module = match self {
            #[cfg(feature = "tasks")]
            Self::File(folder) if schwann_architectures::is_encoder(folder) => {
                let mut module =
                    schwann_architectures::import_encoder(folder).map_err(Cause::model)?;
                let metadata =
                    task_config::read_metadata(folder, &mut module).map_err(Cause::model)?;
                return Model::from_module(
                    module,
                    metadata,
                    Precision::default(),
                    options,
                    context,
                )?
                .checked();
            }
            #[cfg(feature = "llm")]
            Self::File(path) if schwann_checkpoint::is_checkpoint(path) => {
                return crate::llm::model::compile(path, options, context);
            }
            Self::File(folder) if folder.is_dir() => {
                return Err(Cause::PlainFolder(folder.clone()).into());
            }
            #[cfg(feature = "frameworks")]
            Self::File(path) if schwann_stablehlo::is_stablehlo(path) => {
                schwann_stablehlo::import_file(path).map_err(Cause::model)?
            }
            Self::File(path) => {
                schwann_onnx::import(path, &context.operators).map_err(Cause::Import)?
            }
            Self::Bytes(bytes) => schwann_onnx::import_with(
                bytes.clone(),
                None,
                &context.operators,
                &Default::default(),
            )
            .map_err(Cause::Import)?,
            #[cfg(feature = "frameworks")]
            Self::Captured(program) => program.import()?,
        };
        let defaults = std::mem::take(&mut module.defaults);
        let metadata = match self {
            Self::File(path) => task_config::read_metadata_or_reason(path, &mut module),
            _ => Metadata::new(),
        };
        Model::from_module(module, metadata, Precision::default(), options, context)?
            .with_defaults(defaults, self, options)
    }

    /// All files that compiling reads, by names that do not depend on where the model is.
    pub(crate) fn files(&self) -> BTreeMap<String, PathBuf> {
        let Self::File(path) = self else {
            return BTreeMap::new();
        };
        let mut files = schwann_checkpoint::sources(path);
        if schwann_checkpoint::is_checkpoint(path) {
            if path.is_file() {
                files.insert(String::new(), path.clone());
            }
        } else {
            files.extend(Self::onnx_files(path))
        }
        files
    }

    /// The ONNX file at `path` and its external data, named as in [`Source::files`]. The importer
    /// refuses data that lies elsewhere.
    pub(crate) fn onnx_files(path: &Path) -> impl Iterator<Item = (String, PathBuf)> {
        let data = schwann_onnx::external_files(path).unwrap_or_default();
        let data = data
            .into_iter()
            .filter(|location| schwann_onnx::stays_inside(location));
        data.map(|location| (format!("data/{location}"), path.with_file_name(location)))
            .chain([(String::new(), path.into())])
    }
}
