//! The tokenizer, the chat templates and the special tokens of a folder.

use serde_json::Value;

use crate::file_names::{CHAT_TEMPLATE, TOKENIZER, TOKENIZER_CONFIG, TOOL_TEMPLATE};
use crate::{Config, ControlTokens, ModelConfig, ModelFiles, Result, file, tokenizer};

/// Adds the tokenizer and the chat templates to `model`. `config` is the model's `config.json`.
pub fn fill_model_config(
    files: &ModelFiles,
    config: &Config,
    model: &mut ModelConfig,
) -> Result<()> {
    let tokenizer_config = files.config(TOKENIZER_CONFIG)?;
    let text_of = |name: &str| files.find(name).map(|path| file::text(&path)).transpose();
    model.chat_template = text_of(CHAT_TEMPLATE)?;
    model.tool_template = text_of(TOOL_TEMPLATE)?;
    // Templates in files replace all those of `tokenizer_config.json`.
    if model.chat_template.is_none() && model.tool_template.is_none() {
        model.chat_template = template(&tokenizer_config, "default");
        model.tool_template = template(&tokenizer_config, "tool_use");
    }
    if tokenizer_config.is_set("sanitize_control_tokens") {
        model.control_tokens = match tokenizer_config
            .optional::<Vec<&str>>("chat_control_tokens")?
        {
            Some(tokens) => ControlTokens::Listed(tokens.into_iter().map(String::from).collect()),
            None => ControlTokens::InTemplate,
        };
    }

    if files.find(TOKENIZER).is_some() {
        let tokenizer = tokenizer::read(files, config)?;
        model.add_end_tokens(tokenizer.end_token.map(i64::from));
        model.tokenizer = Some(tokenizer.json);
        model.special_tokens = tokenizer.special_tokens;
        model.cleans_up_spaces = tokenizer.cleans_up_spaces;
    }
    Ok(())
}

/// The chat template called `name`. The field `chat_template` holds either the default template or
/// several named ones.
fn template(tokenizer_config: &Config, name: &str) -> Option<String> {
    let template = match tokenizer_config.value("chat_template")? {
        Value::Array(named) => &named.iter().find(|entry| entry["name"] == name)?["template"],
        Value::Object(named) => named.get(name)?,
        template => Some(template).filter(|_| name == "default")?,
    };
    template.as_str().map(String::from)
}
