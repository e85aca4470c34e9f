//! A model's [`TaskConfig`] in its metadata, and the options that change it.
//!
//! This needs no Cargo feature, so that every build compiles an ONNX model to the same artifact.

use std::path::Path;

use schwann_artifact::Definition;
use schwann_data::task_config::{Companions, Embedding, Head, Modality, Pooling, TaskConfig, Text};
use schwann_ir::Module;
use serde::Deserialize;
use serde_json::Value;

use crate::error::Cause;
use crate::model::Metadata;
use crate::{Error, ErrorKind};

// The keys in an artifact's metadata, which are part of its format.
const TASK_CONFIG: &str = "usage";
pub(crate) const TOKENIZER: &str = "tokenizer";
/// Why the files beside an ONNX model gave it no task config.
const UNUSABLE: &str = "unusable";

/// The options that override the task config.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Overrides {
    pub pooling: Option<Pooling>,
    pub normalize: Option<bool>,
    pub max_length: Option<usize>,
    pub prefix: Option<String>,
}

/// Why one of the [`Overrides`] does not suit a model.
#[derive(Debug, thiserror::Error)]
enum OverrideError {
    #[error("`{option}` has no effect on this model, {because}; leave it out")]
    NoEffect {
        option: &'static str,
        because: String,
    },
    #[error(
        "texts cannot have {length} tokens, since the model has room for {longest}; choose a lower max length"
    )]
    BeyondModel { length: usize, longest: usize },
}

impl From<OverrideError> for Error {
    fn from(error: OverrideError) -> Self {
        Cause::of_kind(ErrorKind::Option, error).into()
    }
}

/// The metadata from the files that come with the model at `path`. Their weights are added to
/// `module`.
pub(crate) fn read_metadata(
    path: &Path,
    module: &mut Module,
) -> Result<Metadata, schwann_checkpoint::Error> {
    let Some(Companions {
        config,
        tokenizer,
        weights,
    }) = schwann_data::task_config::read(path, &module.graph)?
    else {
        return Ok(Metadata::new());
    };
    module.weights.extend(weights);
    let tokenizer = tokenizer.map(|text| (TOKENIZER.into(), Value::String(text)));
    Ok([entry(&config)].into_iter().chain(tokenizer).collect())
}

/// As [`read_metadata`], for a model that can run without those files. A failure is kept until the
/// task config is needed.
pub(crate) fn read_metadata_or_reason(path: &Path, module: &mut Module) -> Metadata {
    read_metadata(path, module).unwrap_or_else(|error| {
        // An artifact does not tell where it was compiled. The files may lie one folder up.
        let folders = path
            .ancestors()
            .skip(1)
            .take(2)
            .filter(|folder| folder.file_name().is_some());
        let mut message = error.to_string();
        for folder in folders {
            message = message.replace(&format!("`{}/", folder.display()), "`");
        }
        [(UNUSABLE.into(), message.into())].into()
    })
}

fn entry(config: &TaskConfig) -> (String, Value) {
    (
        TASK_CONFIG.into(),
        serde_json::to_value(config).expect("it is plain data"),
    )
}

/// The task config in the metadata, or why there is none.
pub(crate) fn stored(definition: &Definition) -> Result<TaskConfig, String> {
    const NO_FILES: &str = "it came with no `tokenizer.json`, `vocab.txt` or `preprocessor_config.json`; put the one \
                            that it was trained with beside it";
    match definition.metadata.get(TASK_CONFIG) {
        Some(config) => TaskConfig::deserialize(config).map_err(|error| {
            format!("its pre- and post-processing settings are damaged or from a later release ({error}); compile it again")
        }),
        None if definition.metadata.contains_key(crate::language::MODEL_CONFIG) => Err(
            "it is a language model, which takes settings such as `max_tokens` with each prompt"
                .into(),
        ),
        None => Err(definition
            .metadata
            .get(UNUSABLE)
            .and_then(Value::as_str)
            .unwrap_or(NO_FILES)
            .into()),
    }
}

impl Overrides {
    pub(crate) fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub(crate) fn apply(&self, definition: &mut Definition) -> Result<(), Error> {
        let mut config = stored(definition);
        if let Some(mode) = self.pooling {
            let embedding = embedding(&mut config, "pooling")?;
            match embedding.pooling.len() {
                0 => return Err(no_effect("pooling", "whose graph pools by itself").into()),
                2.. if !embedding.dense.is_empty() => {
                    return Err(
                        no_effect("pooling", "whose last layers need several poolings").into(),
                    );
                }
                _ => embedding.pooling = vec![mode],
            }
        }
        if let Some(normalize) = self.normalize {
            embedding(&mut config, "normalize")?.normalize = normalize;
        }
        if let Some(length) = self.max_length {
            let text = text(&mut config, "max length")?;
            if let Some(longest) = text.longest.filter(|&longest| longest < length) {
                return Err(OverrideError::BeyondModel { length, longest }.into());
            }
            text.max_length = length;
        }
        if let Some(prefix) = &self.prefix {
            text(&mut config, "prefix")?.prefix.clone_from(prefix);
        }
        if let Ok(config) = config
            && !self.is_empty()
        {
            definition.metadata.extend([entry(&config)]);
        }
        Ok(())
    }
}

fn no_effect(option: &'static str, because: impl Into<String>) -> OverrideError {
    OverrideError::NoEffect {
        option,
        because: because.into(),
    }
}

fn embedding<'a>(
    config: &'a mut Result<TaskConfig, String>,
    option: &'static str,
) -> Result<&'a mut Embedding, OverrideError> {
    match config {
        Ok(TaskConfig {
            head: Head::Embedding(embedding),
            ..
        }) => Ok(embedding),
        Ok(_) => Err(no_effect(option, "which gives no embeddings")),
        Err(reason) => Err(no_effect(
            option,
            format!("which gives no embeddings ({reason})"),
        )),
    }
}

fn text<'a>(
    config: &'a mut Result<TaskConfig, String>,
    option: &'static str,
) -> Result<&'a mut Text, OverrideError> {
    match config {
        Ok(TaskConfig {
            modality: Modality::Text(text),
            ..
        }) => Ok(text),
        Ok(_) => Err(no_effect(option, "which reads images")),
        Err(reason) => Err(no_effect(
            option,
            format!("which encodes no texts ({reason})"),
        )),
    }
}
