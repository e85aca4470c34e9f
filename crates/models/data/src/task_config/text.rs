//! The tokenizer, the prefix and the length limit of a model that reads text.

use schwann_checkpoint::encoder_config::context_length;
use schwann_checkpoint::file_names::{
    SENTENCE_MODULE_CONFIGS, SENTENCE_TRANSFORMERS_CONFIG, TOKENIZER_CONFIG,
};
use schwann_checkpoint::{Config, ModelFiles, Result, tokenizer};
use schwann_ir::Graph;
use serde_json::Value;

use super::Text;

/// The limit of nearly all encoders, for one whose files state none.
const DEFAULT_LENGTH: usize = 512;
const MAX_STATED_LENGTH: f64 = (1 << 24) as f64;

/// The preprocessing of texts, and the contents of a `tokenizer.json`.
pub fn read(files: &ModelFiles, config: &Config, graph: &Graph) -> Result<(Text, String)> {
    let settings = files.config(TOKENIZER_CONFIG)?;
    let module_file = SENTENCE_MODULE_CONFIGS
        .into_iter()
        .find(|name| files.find(name).is_some());
    let module = files.config(module_file.unwrap_or(SENTENCE_MODULE_CONFIGS[0]))?;
    module.refuse_all(&[
        "processing_kwargs",
        "processor_kwargs",
        "query_expansion",
        "tokenizer_args",
    ])?;
    module.choice(
        "transformer_task",
        "feature-extraction",
        &[("feature-extraction", ()), ("sequence-classification", ())],
    )?;
    let tokenizer = tokenizer::read(files, config)?;
    if let Some(refusal) = tokenizer.truncation_refusal {
        return Err(refusal);
    }

    let fixed = graph
        .inputs()
        .iter()
        .find_map(|port| graph.ty(port.value).shape[1].as_size());
    let longest = fixed.map_or_else(|| context_length(config), |length| Ok(Some(length)))?;
    // A tokenizer without a limit states a huge one. The limit in `tokenizer.json` is ignored: it
    // is only the last one that was used.
    let stated = module
        .optional("max_seq_length")?
        .or(stated_length(&settings));
    let max_length = stated
        .into_iter()
        .chain(longest)
        .min()
        .unwrap_or(DEFAULT_LENGTH);
    let prefix = default_prompt(&files.config(SENTENCE_TRANSFORMERS_CONFIG)?)?;
    let lowercase = module.or("do_lower_case", false)?;
    Ok((
        Text {
            prefix,
            lowercase,
            max_length,
            longest,
        },
        tokenizer.json,
    ))
}

fn stated_length(settings: &Config) -> Option<usize> {
    let length = settings
        .value(settings.either("max_len", "model_max_length"))?
        .as_f64()?;
    (1.0..=MAX_STATED_LENGTH)
        .contains(&length)
        .then_some(length as usize)
}

fn default_prompt(settings: &Config) -> Result<String> {
    const NAME: &str = "default_prompt_name";
    let Some(name) = settings.optional::<&str>(NAME)? else {
        return Ok(String::new());
    };
    let prompt = settings
        .object("prompts")?
        .value(name)
        .and_then(Value::as_str)
        .map(String::from);
    prompt.ok_or_else(|| settings.invalid(NAME, "the name of one of the `prompts`"))
}
