//! What generating text needs to know about a model besides its graph.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::GenerationConfig;

/// The sizes, the tokenizer and the generation defaults of a language model. Artifacts store it as
/// JSON, so the serialized names of its fields must not change.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ModelConfig {
    /// The family, as the checkpoint names it.
    pub architecture: String,
    /// The most tokens in a sequence.
    pub context_length: usize,
    /// The number of logits for each token.
    #[serde(rename = "vocabulary")]
    pub vocab_size: usize,
    /// The EOS tokens. Any of them ends an output.
    pub end_tokens: Vec<u32>,
    /// The first token of the decoder, if the model is an encoder-decoder.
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

/// Which added tokens only the chat template may produce, though they are not marked as special. In
/// a message they are plain text.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ControlTokens {
    /// The model does not say.
    #[default]
    Unstated,
    /// All added tokens that the chat template contains.
    InTemplate,
    /// The tokens in this list.
    Listed(Vec<String>),
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl ModelConfig {
    /// Adds those of `ids` that are in the vocabulary. Configs often keep a default from a larger
    /// one.
    pub(crate) fn add_end_tokens(&mut self, ids: impl IntoIterator<Item = i64>) {
        let ids = ids.into_iter().filter_map(|id| u32::try_from(id).ok());
        self.end_tokens
            .extend(ids.filter(|&id| (id as usize) < self.vocab_size));
        self.end_tokens.sort_unstable();
        self.end_tokens.dedup();
    }
}
