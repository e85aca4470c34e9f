//! What goes with a graph to make a language model of it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::GenerationConfig;

/// What generating text needs to know besides the graph. Artifacts store it as JSON, so its fields
/// keep their names.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ModelConfig {
    /// The family, as the checkpoint names it.
    pub architecture: String,
    /// The most tokens in a sequence.
    pub context_length: usize,
    /// The width of the logits.
    #[serde(rename = "vocabulary")]
    pub vocab_size: usize,
    /// Any of these ends a reply.
    pub end_tokens: Vec<u32>,
    /// The first token of a reply, if the model is an encoder-decoder.
    pub decoder_start: Option<u32>,
    /// The text of a `tokenizer.json`.
    pub tokenizer: Option<String>,
    /// A Jinja template that makes a prompt of messages.
    pub chat_template: Option<String>,
    /// The variables of that template: `bos_token`, `eos_token` and so on.
    pub special_tokens: BTreeMap<String, String>,
    /// The template for conversations with tools, if the model has one of its own for them.
    #[serde(default, skip_serializing_if = "is_default")]
    pub tool_template: Option<String>,
    /// The added tokens that only the template may write, besides the special ones.
    #[serde(default, skip_serializing_if = "is_default")]
    pub control_tokens: ControlTokens,
    /// Whether decoding removes the space before punctuation and contractions.
    #[serde(default, skip_serializing_if = "is_default")]
    pub cleans_up_spaces: bool,
    /// The defaults for generating.
    #[serde(default, skip_serializing_if = "is_default")]
    pub generation: GenerationConfig,
}

/// Added tokens that are not special, and that a model wants read as text in messages all the same.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ControlTokens {
    /// It names none.
    #[default]
    Unstated,
    /// All that its chat template spells out.
    InTemplate,
    /// These.
    Listed(Vec<String>),
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl ModelConfig {
    /// Adds those of `ids` that the model can write. Configs often keep a default from a larger
    /// vocabulary.
    pub(crate) fn add_end_tokens(&mut self, ids: impl IntoIterator<Item = i64>) {
        let ids = ids.into_iter().filter_map(|id| u32::try_from(id).ok());
        self.end_tokens
            .extend(ids.filter(|&id| (id as usize) < self.vocab_size));
        self.end_tokens.sort_unstable();
        self.end_tokens.dedup();
    }
}
