//! Turns the option `draft` into a drafter for speculative decoding.

use std::path::Path;
use std::sync::Arc;

use schwann_checkpoint::ModelConfig;
use schwann_llm::{Drafter, ModelDrafter, NgramDrafter};
use schwann_runtime::Store;

use super::{failed, model};
use crate::analyze::ModelFormat;
use crate::error::Cause;
use crate::hub::{self, Purpose};
use crate::{Error, ErrorKind, Model, Options};

/// What the option asks for.
pub(super) enum DraftChoice<'a> {
    Auto,
    None,
    Ngram,
    Model(&'a Path),
}

/// Where drafts come from.
pub(super) enum DraftSource {
    None,
    Ngram,
    Model(Arc<Model>),
}

impl<'a> DraftChoice<'a> {
    pub(super) fn of(options: &'a Options) -> Result<Self, Error> {
        let Some(draft) = &options.draft else {
            return Ok(Self::Auto);
        };
        match draft.to_str() {
            Some("auto") => Ok(Self::Auto),
            Some("none") => Ok(Self::None),
            Some("ngram") => Ok(Self::Ngram),
            Some("mtp") => Err(refusal(
                "drafting with a model's own multi-token prediction layers (`mtp`) is not supported",
            )),
            // A hub id has a slash, so this is more likely a misspelt choice than a model.
            Some(name) if !name.contains('/') && !draft.exists() => Err(refusal(&format!(
                "`draft` cannot be `{name}`, and there is no such file"
            ))),
            _ => Ok(Self::Model(draft)),
        }
    }
}

fn refusal(problem: &str) -> Error {
    let message = format!("{problem}; give auto, none, ngram or a smaller language model");
    Cause::of_kind(ErrorKind::Option, message).into()
}

impl DraftSource {
    /// Opens what `options` name to draft for `target`.
    pub(super) fn open(target: &Model, options: &Options) -> Result<Self, Error> {
        Ok(match DraftChoice::of(options)? {
            // On a device, verifying downloads logits and needs shapes that decode does not.
            DraftChoice::Auto if target.context.device.is_some() => Self::None,
            DraftChoice::None => Self::None,
            DraftChoice::Auto | DraftChoice::Ngram => Self::Ngram,
            DraftChoice::Model(name) => Self::Model(open_model(name, target, options)?.into()),
        })
    }

    /// A drafter for `target`, whose config is `config`.
    pub(super) fn drafter(
        &self,
        target: &Model,
        config: &ModelConfig,
        options: &Options,
    ) -> Result<Option<Box<dyn Drafter>>, Error> {
        Ok(match self {
            Self::None => None,
            Self::Ngram => Some(Box::new(NgramDrafter::default())),
            Self::Model(draft) => {
                let scheduler = model::scheduler(draft, options)?;
                let cost = step_bytes(draft) as f32 / step_bytes(target) as f32;
                let drafter = ModelDrafter::new(scheduler, config, cost).map_err(failed)?;
                Some(Box::new(drafter))
            }
        })
    }
}

/// Compiles a draft model for the device and the cores of `options`.
fn open_model(name: &Path, target: &Model, options: &Options) -> Result<Model, Error> {
    let path = hub::resolve(name, Purpose::Generation)?.path;
    let mut own = Options::new().cache(!options.skips_cache);
    own.placement = options.placement.clone();
    own.placement.tp_degree = None;
    // Its errors change no answer, so a checkpoint gets the format that is fast and all but exact.
    if path.is_dir() && ModelFormat::of(&path) == ModelFormat::Checkpoint {
        own = own.weights("int8");
    }
    let draft = crate::compile(path, &own)?;
    let name = name.display();
    if draft.state.is_empty() {
        return Err(refusal(&format!(
            "the draft `{name}` is not a language model"
        )));
    }
    if step_bytes(&draft) > step_bytes(target) {
        return Err(refusal(&format!(
            "the draft `{name}` is larger than the model"
        )));
    }
    Ok(draft)
}

/// The bytes of weights that a step reads, which bound the speed of decode.
fn step_bytes(model: &Model) -> usize {
    Store::bytes_read(model.usual.executable.plan()).total() * model::rank_count(model)
}
