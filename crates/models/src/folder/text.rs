//! The tokenizer, the chat template and the special tokens of a folder.

use std::path::Path;

use serde_json::Value;

use crate::config::Config;
use crate::error::Result;
use crate::{Card, file};

pub fn describe(folder: &Path, card: &mut Card) -> Result<()> {
    let text_of = |name: &str| Some(folder.join(name)).filter(|path| path.exists()).map(|path| file::text(&path));
    let settings = Config::read_if_present(&folder.join("tokenizer_config.json"))?;
    let older = Config::read_if_present(&folder.join("special_tokens_map.json"))?;

    card.tokenizer = text_of("tokenizer.json").transpose()?;
    card.chat_template = text_of("chat_template.jinja").transpose()?.or_else(|| template(&settings));
    for (name, token) in older.fields().iter().chain(settings.fields()) {
        if let Some(text) = token.as_str().or(token["content"].as_str()).filter(|_| name.ends_with("_token")) {
            card.special_tokens.insert(name.clone(), text.into());
        }
    }
    Ok(())
}

/// The field holds one template, or a list of named ones.
fn template(settings: &Config) -> Option<String> {
    let template = match settings.value("chat_template")? {
        Value::Array(named) => &named.iter().find(|entry| entry["name"] == "default")?["template"],
        template => template,
    };
    template.as_str().map(String::from)
}
