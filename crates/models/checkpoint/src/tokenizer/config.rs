//! The special and added tokens of `tokenizer_config.json`, and of the two older files that it
//! replaced.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

use super::added::AddedToken;
use super::class::Class;
use super::file::TokenizerFile;
use crate::ModelFiles;
use crate::config::Config;
use crate::error::Result;
use crate::file_names::{ADDED_TOKENS, SPECIAL_TOKENS_MAP, TOKENIZER_CONFIG};

/// The names of the special tokens that every tokenizer has, in the order in which they are added.
const NAMES: [&str; 7] = [
    "bos_token",
    "eos_token",
    "unk_token",
    "sep_token",
    "pad_token",
    "cls_token",
    "mask_token",
];
const LISTED: &str = "added_tokens_decoder";
/// A list of special tokens, or an object that names them.
const EXTRA: &str = "extra_special_tokens";
/// The older name of that list.
const ADDITIONAL: &str = "additional_special_tokens";

pub struct TokenizerConfig {
    /// The fields of `tokenizer_config.json`. In older checkpoints, those of
    /// `special_tokens_map.json` override them.
    pub config: Config,
}

pub struct SpecialTokens {
    pub named: Vec<(String, AddedToken)>,
    unnamed: Vec<AddedToken>,
}

impl SpecialTokens {
    pub fn get(&self, name: &str) -> Option<&str> {
        self.named
            .iter()
            .find(|(known, _)| known == name)
            .map(|(_, token)| token.content.as_str())
    }

    pub fn all(&self) -> impl Iterator<Item = &AddedToken> {
        self.named
            .iter()
            .map(|(_, token)| token)
            .chain(&self.unnamed)
    }
}

impl TokenizerConfig {
    pub fn read(files: &ModelFiles) -> Result<Self> {
        let mut config = files.config(TOKENIZER_CONFIG)?;
        if let Some(tokens) = config
            .fields()
            .get(ADDITIONAL)
            .filter(|_| !config.is_set(EXTRA))
        {
            config.set(EXTRA, tokens.clone());
        }
        // Once the config lists the added tokens, the two older files are ignored.
        if config.fields().contains_key(LISTED) {
            return Ok(Self { config });
        }
        let older = files.config(SPECIAL_TOKENS_MAP)?;
        for (key, value) in older.fields() {
            // For a custom name, `tokenizer_config.json` wins.
            if is_custom_name(key) && config.value(key).is_some_and(Value::is_string) {
                continue;
            }
            let mut value = value.clone();
            match (key.as_str(), &mut value) {
                (EXTRA, Value::Array(tokens)) => {
                    for token in tokens.iter_mut() {
                        mark_special(token);
                    }
                    let earlier = config
                        .value(EXTRA)
                        .and_then(Value::as_array)
                        .into_iter()
                        .flatten();
                    tokens.splice(..0, earlier.cloned());
                }
                (EXTRA, _) => {}
                (_, token) => mark_special(token),
            }
            if NAMES.contains(&key.as_str()) && !value.is_null() {
                token(&older, key, &value)?;
            }
            config.set(key, value);
        }
        Ok(Self { config })
    }

    pub fn special_tokens(&self, class: Class, file: &TokenizerFile) -> Result<SpecialTokens> {
        let config = &self.config;
        let mut named = Vec::new();
        for name in NAMES {
            let value = config
                .fields()
                .get(name)
                .cloned()
                .unwrap_or_else(|| class.default_token(name, file).into());
            if !value.is_null() {
                let mut token = token(config, name, &value)?;
                token.lstrip |= class == Class::MpNet && name == "mask_token" && value.is_string();
                named.push((name.to_owned(), token));
            }
        }

        let custom = config.fields().iter().filter(|(name, value)| {
            is_custom_name(name) && (value.is_string() || value.is_object())
        });
        let extra = config
            .value(EXTRA)
            .and_then(Value::as_object)
            .into_iter()
            .flatten();
        for (name, value) in custom.chain(extra) {
            named.push((name.clone(), token(config, name, value)?));
        }

        let has_list = config
            .fields()
            .get(EXTRA)
            .is_some_and(|tokens| !tokens.is_object());
        let key = if has_list { EXTRA } else { ADDITIONAL };
        let mut unnamed = self.list(key)?;
        if class == Class::T5
            && !has_list
            && !unnamed
                .iter()
                .any(|token| token.content.contains("<extra_id_"))
        {
            let count: usize = if config.value("extra_ids").is_some_and(|count| count == 0) {
                0
            } else {
                config.or("extra_ids", 100)?
            };
            unnamed.extend(
                (0..count).map(|index| AddedToken::new(&format!("<extra_id_{index}>"), true)),
            );
        }
        Ok(SpecialTokens { named, unnamed })
    }

    fn list(&self, key: &str) -> Result<Vec<AddedToken>> {
        let values = self
            .config
            .value(key)
            .and_then(Value::as_array)
            .into_iter()
            .flatten();
        values
            .map(|value| token(&self.config, key, value))
            .collect()
    }

    /// The tokens that come with ids: those of the config, or else those of `added_tokens.json` and
    /// `tokenizer.json`.
    pub fn listed_tokens(
        &self,
        files: &ModelFiles,
        file: &TokenizerFile,
    ) -> Result<BTreeMap<u32, AddedToken>> {
        let mut listed = BTreeMap::new();
        if self.config.fields().contains_key(LISTED) {
            let by_id = self.config.object(LISTED)?;
            for (key, value) in by_id.fields() {
                let id = key.parse().map_err(|_| {
                    self.config
                        .invalid(LISTED, "an object whose keys are token ids")
                })?;
                listed.insert(id, token(&by_id, key, value)?);
            }
            return Ok(listed);
        }

        let mut special = self.list(EXTRA)?;
        for name in NAMES {
            if let Some(value) = self.config.value(name) {
                special.push(token(&self.config, name, value)?);
            }
        }
        let by_content = files.config(ADDED_TOKENS)?;
        for content in by_content.fields().keys() {
            let is_special = special.iter().any(|token| token.content == *content);
            listed.insert(
                by_content.required(content)?,
                AddedToken::new(content, is_special),
            );
        }
        listed.extend(
            file.added_tokens
                .iter()
                .map(|entry| (entry.id, entry.token.clone())),
        );
        Ok(listed)
    }
}

/// Whether `key` names a model-specific special token, such as `image_token`.
fn is_custom_name(key: &str) -> bool {
    key.ends_with("_token") && !NAMES.contains(&key)
}

fn mark_special(token: &mut Value) {
    if let Some(fields) = token.as_object_mut() {
        fields.insert("special".into(), true.into());
    }
}

/// Parses `value`, which was found at `key`. A bare string is a special token.
fn token(config: &Config, key: &str, value: &Value) -> Result<AddedToken> {
    match value {
        Value::String(content) => Ok(AddedToken::new(content, true)),
        _ => AddedToken::deserialize(value)
            .map_err(|_| config.invalid(key, "a token: a string, or an object with its `content`")),
    }
}
