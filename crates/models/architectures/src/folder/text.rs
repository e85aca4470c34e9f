//! The tokenizer, the chat templates and the special tokens of a folder.

use serde_json::Value;

use crate::config::Config;
use crate::error::Result;
use crate::tokenizer::{self, TOKENIZER, TOKENIZER_CONFIG};
use crate::usage::Files;
use crate::{ControlTokens, ModelConfig, file};

pub const TEMPLATE: &str = "chat_template.jinja";
pub const TOOL_TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";

/// `config` is that of the model.
pub fn describe(files: &Files, config: &Config, card: &mut ModelConfig) -> Result<()> {
    let settings = files.config(TOKENIZER_CONFIG)?;
    let text_of = |name: &str| files.find(name).map(|path| file::text(&path)).transpose();
    card.chat_template = text_of(TEMPLATE)?;
    card.tool_template = text_of(TOOL_TEMPLATE)?;
    // Templates in files replace all those of the settings.
    if card.chat_template.is_none() && card.tool_template.is_none() {
        card.chat_template = template(&settings, "default");
        card.tool_template = template(&settings, "tool_use");
    }
    if settings.is_set("sanitize_control_tokens") {
        card.control_tokens = match settings.optional::<Vec<&str>>("chat_control_tokens")? {
            Some(tokens) => ControlTokens::Listed(tokens.into_iter().map(String::from).collect()),
            None => ControlTokens::InTemplate,
        };
    }

    if files.find(TOKENIZER).is_some() {
        let tokenizer = tokenizer::read(files, config)?;
        card.add_end_tokens(tokenizer.end_token.map(i64::from));
        card.tokenizer = Some(tokenizer.json);
        card.special_tokens = tokenizer.special_tokens;
        card.cleans_up_spaces = tokenizer.cleans_up_spaces;
    }
    Ok(())
}

/// The field holds the default template, or several by their names.
fn template(settings: &Config, name: &str) -> Option<String> {
    let template = match settings.value("chat_template")? {
        Value::Array(named) => &named.iter().find(|entry| entry["name"] == name)?["template"],
        Value::Object(named) => named.get(name)?,
        template => Some(template).filter(|_| name == "default")?,
    };
    template.as_str().map(String::from)
}
