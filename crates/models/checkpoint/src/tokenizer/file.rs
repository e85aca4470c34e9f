//! The parts of a `tokenizer.json`.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::{RawValue, to_raw_value};

use super::added::{AddedTokens, Entry};
use super::config::SpecialTokens;
use super::find_step;
use crate::error::{Error, Result};
use crate::{file, json};

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct TokenizerFile {
    #[serde(skip)]
    path: PathBuf,
    /// The truncation that was last used with the file. Like `padding`, it is not written back.
    #[serde(skip_serializing)]
    pub truncation: Value,
    #[serde(skip_serializing)]
    pub padding: Value,
    pub added_tokens: Vec<Entry>,
    pub normalizer: Value,
    pub pre_tokenizer: Value,
    pub post_processor: Value,
    pub decoder: Value,
    /// The vocabulary and the merges stay raw text, since parsed JSON takes twenty times the
    /// memory.
    model: BTreeMap<String, Box<RawValue>>,
}

/// The kinds of vocabulary that tokenizer classes are made for.
#[derive(Clone, Copy, PartialEq)]
pub enum VocabularyKind {
    ByteLevelBpe,
    CharacterBpe,
    Unigram,
    WordPiece,
    Other,
}

/// The tokens of the model, without the added ones.
pub struct Vocabulary {
    pub ids: HashMap<String, u32>,
    pub size: u32,
}

fn unreadable(path: &Path, error: &serde_json::Error) -> Error {
    if error.is_data() {
        Error::Tokenizer {
            path: path.into(),
            problem: error.to_string(),
        }
    } else {
        Error::unsupported(
            path,
            format!("the tokenizer is damaged ({error}); download it again"),
        )
    }
}

impl TokenizerFile {
    pub fn read(path: &Path) -> Result<Self> {
        let parts: Self =
            json::parse(&file::text(path)?).map_err(|error| unreadable(path, &error))?;
        Ok(Self {
            path: path.into(),
            ..parts
        })
    }

    /// A file with nothing but the vocabulary of a `vocab.txt`.
    pub fn from_word_pieces(path: &Path) -> Result<Self> {
        let text = file::text(path)?;
        let pieces: BTreeMap<&str, u32> = text.lines().map(str::trim_end).zip(0..).collect();
        let mut parts = Self {
            path: path.into(),
            ..Self::default()
        };
        parts.model.insert(
            "vocab".into(),
            to_raw_value(&pieces).expect("it is plain data"),
        );
        Ok(parts)
    }

    /// Fails if a `vocab.txt` lacks the CLS, SEP or unknown token.
    pub fn expect_tokens(&self, added: &AddedTokens, special: &SpecialTokens) -> Result<()> {
        let mut needed = ["cls_token", "sep_token", "unk_token"]
            .into_iter()
            .filter_map(|name| special.get(name));
        match needed.find(|token| !added.is_in_vocabulary(token)) {
            Some(token) => Err(Error::damaged(
                &self.path,
                format!("it lacks the token {token}"),
            )),
            None => Ok(()),
        }
    }

    fn model_field(&self, name: &str) -> &str {
        self.model.get(name).map_or("null", |raw| raw.get())
    }

    /// The kind of the vocabulary. Older files do not state it, so it is told from the fields.
    pub fn kind(&self) -> VocabularyKind {
        let is_byte_level = [&self.pre_tokenizer, &self.decoder]
            .iter()
            .any(|step| find_step(step, "ByteLevel").is_some());
        if self.is_bpe() {
            if is_byte_level {
                VocabularyKind::ByteLevelBpe
            } else {
                VocabularyKind::CharacterBpe
            }
        } else if self.model_field("vocab").starts_with('[') {
            VocabularyKind::Unigram
        } else if self.model.contains_key("max_input_chars_per_word") {
            VocabularyKind::WordPiece
        } else {
            VocabularyKind::Other
        }
    }

    pub fn is_bpe(&self) -> bool {
        self.model.contains_key("merges")
    }

    pub fn vocabulary(&self) -> Result<Vocabulary> {
        let text = self.model_field("vocab");
        let unfit = |error| Error::Tokenizer {
            path: self.path.clone(),
            problem: format!("{error} of `model.vocab`"),
        };
        if self.kind() == VocabularyKind::Unigram {
            let scored: Vec<(String, f64)> = serde_json::from_str(text).map_err(unfit)?;
            let size = scored.len() as u32;
            return Ok(Vocabulary {
                ids: scored
                    .into_iter()
                    .map(|(token, _)| token)
                    .zip(0..)
                    .collect(),
                size,
            });
        }
        let ids: HashMap<String, u32> = serde_json::from_str(text).map_err(unfit)?;
        Ok(Vocabulary {
            size: ids.len() as u32,
            ids,
        })
    }

    /// Keeps the vocabulary and the merges, and replaces the model's other fields by those of the
    /// object `options`.
    pub fn set_model_options(&mut self, options: &Value) {
        self.model
            .retain(|name, _| name == "vocab" || name == "merges");
        for (name, value) in options.as_object().into_iter().flatten() {
            self.model
                .insert(name.clone(), to_raw_value(value).expect("it is plain data"));
        }
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("it is plain data")
    }
}
