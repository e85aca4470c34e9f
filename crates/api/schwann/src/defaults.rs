//! Inputs that have a default: ONNX initializers that are also listed as inputs.
//!
//! They are compiled in like any weight, so they cost a run nothing. A run that overrides some gets
//! another model, which is imported from the source again with just those as inputs.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::{fs, path};

use schwann_artifact::cache::Stamp;
use schwann_compiler::Precision;
use schwann_ir::{Module, Name};
use schwann_runtime::ExecutionContext;

use crate::error::Cause;
use crate::precision::PrecisionOptions;
use crate::source::Source;
use crate::task_config::Overrides;
use crate::{Error, Model, Options};

pub(crate) struct Defaults {
    pub names: BTreeSet<Name>,
    source: Source,
    /// The source's files as they were. Users export to the same path again while a model is alive.
    stamps: Vec<(PathBuf, Stamp)>,
    precision: Precision,
    options: Options,
    /// The models that take some defaults as inputs, by those names, the most recently used first.
    models: Mutex<Vec<(BTreeSet<Name>, Arc<Model>)>>,
}

impl Defaults {
    pub(crate) fn new(
        names: BTreeSet<Name>,
        mut source: Source,
        precision: &Precision,
        options: &Options,
    ) -> Result<Self, Error> {
        let mut stamps = Vec::new();
        if let Source::File(path) = &mut source {
            // The process may change its folder.
            *path = path::absolute(&path).map_err(|_| Cause::SourceChanged(path.clone()))?;
            stamps.extend(
                Source::onnx_files(path)
                    .filter_map(|(_, file)| Some((file.clone(), Stamp::of(&file).ok()?))),
            );
        }
        // The types of the layers are settled, and the samples lack the inputs that will be
        // overridden.
        let mut options = options.clone();
        options.precision = PrecisionOptions {
            weights: options.precision.weights,
            ..PrecisionOptions::default()
        };
        options.task_overrides = Overrides::default();
        Ok(Self {
            names,
            source,
            stamps,
            precision: precision.clone(),
            options,
            models: Mutex::default(),
        })
    }

    /// The model that takes these inputs, unless none of them has a default.
    pub(crate) fn model_for<'a>(
        &self,
        inputs: impl Iterator<Item = &'a str>,
        context: &ExecutionContext,
    ) -> Result<Option<Arc<Model>>, Error> {
        /// Each model has its own copy of the weights.
        const KEPT: usize = 4;
        let overridden: BTreeSet<Name> = inputs
            .filter_map(|name| self.names.get(name).cloned())
            .collect();
        if overridden.is_empty() {
            return Ok(None);
        }
        let mut models = self.models.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(index) = models.iter().position(|(names, _)| *names == overridden) {
            models[..=index].rotate_right(1);
        } else {
            let module = self.import(&overridden, context)?;
            let model = Model::from_module(
                module,
                Default::default(),
                self.precision.clone(),
                &self.options,
                context,
            )?;
            models.insert(0, (overridden, Arc::new(model)));
            models.truncate(KEPT);
        }
        Ok(Some(models[0].1.clone()))
    }

    fn import(
        &self,
        overridden: &BTreeSet<Name>,
        context: &ExecutionContext,
    ) -> Result<Module, Cause> {
        if let Some((file, _)) = self
            .stamps
            .iter()
            .find(|(file, old)| Stamp::of(file).ok() != Some(*old))
        {
            return Err(Cause::SourceChanged(file.clone()));
        }
        let (bytes, folder) = match &self.source {
            Source::File(path) => (
                fs::read(path)
                    .map_err(|_| Cause::SourceChanged(path.clone()))?
                    .into(),
                path.parent(),
            ),
            Source::Bytes(bytes) => (bytes.clone(), None),
            #[cfg(feature = "frameworks")]
            Source::Captured(_) => unreachable!("only ONNX gives inputs a default"),
        };
        schwann_onnx::import_with(bytes, folder, &context.operators, overridden)
            .map_err(Cause::Import)
    }
}
