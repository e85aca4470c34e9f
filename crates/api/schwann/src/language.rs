//! What every compiled model is asked about being a language model. The module `llm` runs one.

use schwann_artifact::Definition;
use schwann_checkpoint::graph_inputs::{DECODER, ENCODER, LOGIT_ROWS};
use schwann_compiler::{Format, Precision};
use schwann_runtime::Placed;

use crate::error::Cause;
use crate::options::Choice;
use crate::{ErrorKind, Model};

/// The key of a language model's `ModelConfig` in an artifact's metadata.
pub(crate) const MODEL_CONFIG: &str = "language";

/// The key of the chosen [`KvCacheType`] in an artifact's metadata. The stored graph keeps the type
/// that it was imported with, and is changed on loading.
const KV_CACHE: &str = "kv_cache";

/// The type in which the KV cache holds keys and values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum KvCacheType {
    F32,
    Bf16,
    Int8,
}

impl KvCacheType {
    /// Makes this the type of the cache of `definition`.
    pub(crate) fn store_in(self, definition: &mut Definition) -> Result<(), Cause> {
        if !definition.metadata.contains_key(MODEL_CONFIG) {
            let message = "only a language model has a KV cache; leave `kv_cache` out";
            return Err(Cause::of_kind(ErrorKind::Option, message));
        }
        let name = self.choice_name().into();
        definition.metadata.insert(KV_CACHE.into(), name);
        Ok(())
    }

    /// The type that has been chosen for `definition`, if any.
    #[cfg(feature = "llm")]
    pub(crate) fn stored_in(definition: &Definition) -> Result<Option<Self>, Cause> {
        let Some(name) = definition.metadata.get(KV_CACHE) else {
            return Ok(None);
        };
        let name = name.as_str().unwrap_or_default();
        let parsed = Self::parse("the type of the artifact's KV cache", name);
        parsed.map(Some).map_err(Cause::UnknownChoice)
    }

    #[cfg(feature = "llm")]
    pub(crate) fn dtype(self) -> schwann_ir::DType {
        match self {
            Self::F32 => schwann_ir::DType::F32,
            Self::Bf16 => schwann_ir::DType::BF16,
            Self::Int8 => schwann_ir::DType::I8,
        }
    }
}

/// The name that profiles give a run of `model` on `inputs`: `prefill`, `decode`, or `run` if it is
/// not a language model. A step that verifies drafts counts as `decode`.
pub(crate) fn phase(model: &Model, inputs: &[Placed]) -> &'static str {
    /// With logits for more tokens than a draft has, the caller has asked for those of a prompt.
    const MAX_DECODE_TOKENS: usize = 16;
    let rows = |name: &str| {
        let index = model
            .inputs
            .iter()
            .position(|port| *port.name == *name)
            .filter(|_| !model.state.is_empty())?;
        inputs[index].shape()?.first().copied()
    };
    let Some((tokens, sequences)) = rows(DECODER.tokens).zip(rows(DECODER.page_table)) else {
        return "run";
    };
    let logit_rows = rows(LOGIT_ROWS).unwrap_or(0);
    let decode_tokens = logit_rows.clamp(sequences, sequences * MAX_DECODE_TOKENS);
    if tokens + rows(ENCODER.tokens).unwrap_or(0) > decode_tokens {
        "prefill"
    } else {
        "decode"
    }
}

/// The precision of a language model whose options ask for none. Quantized weights get `int16`
/// arithmetic, whose error is small beside their own.
pub(crate) fn default_precision(is_quantized: bool) -> Precision {
    let mut precision = Precision::default();
    if is_quantized {
        precision.weighted = Format::Auto;
    }
    precision
}
