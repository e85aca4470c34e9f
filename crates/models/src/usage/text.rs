//! The tokenizer, the prefix and the length limit of a model that reads text.

use schwann_ir::Graph;
use serde_json::Value;

use super::read::Files;
use super::{Text, word_pieces};
use crate::config::Config;
use crate::encoders::longest_text;
use crate::error::Result;
use crate::file;

/// The settings of a sentence-transformers model as a whole.
pub const SENTENCE_SETTINGS: &str = "config_sentence_transformers.json";
const TOKENIZER: &str = "tokenizer.json";
/// The limit of nearly all encoders, for one whose files state none.
const USUAL_LENGTH: usize = 512;

pub fn has_tokenizer(files: &Files) -> bool {
    files.find(TOKENIZER).or_else(|| files.find(word_pieces::VOCABULARY)).is_some()
}

/// Also gives the text of a `tokenizer.json`.
pub fn read(files: &Files, config: &Config, graph: &Graph) -> Result<(Text, String)> {
    let (settings, module) = (files.config("tokenizer_config.json")?, files.config("sentence_bert_config.json")?);
    settings.choice("truncation_side", "right", &[("right", ())])?;
    ["processing_kwargs", "query_expansion"].iter().try_for_each(|key| module.refuse(key))?;
    module.choice(
        "transformer_task",
        "feature-extraction",
        &[("feature-extraction", ()), ("sequence-classification", ())],
    )?;
    let tokenizer = match files.find(TOKENIZER) {
        Some(path) => file::text(&path)?,
        None => word_pieces::tokenizer(files, &settings, config)?,
    };

    let fixed = graph.inputs().iter().find_map(|port| graph.ty(port.value).shape[1].as_size());
    let longest = fixed.map_or_else(|| longest_text(config), |length| Ok(Some(length)))?;
    // A tokenizer without a limit states a huge one. That of `tokenizer.json` is only the last one that was used.
    let stated = module.optional("max_seq_length")?.or(settings.optional("model_max_length").unwrap_or(None));
    let max_length = stated.into_iter().chain(longest).min().unwrap_or(USUAL_LENGTH);
    let (prefix, lowercase) = (default_prompt(&files.config(SENTENCE_SETTINGS)?)?, module.or("do_lower_case", false)?);
    Ok((Text { prefix, lowercase, max_length, longest }, tokenizer))
}

fn default_prompt(settings: &Config) -> Result<String> {
    const NAME: &str = "default_prompt_name";
    let Some(name) = settings.optional::<&str>(NAME)? else { return Ok(String::new()) };
    let prompt = settings.object("prompts")?.value(name).and_then(Value::as_str).map(String::from);
    prompt.ok_or_else(|| settings.invalid(NAME, "the name of one of the `prompts`"))
}
