//! Added tokens, which are matched in a text before the rest of it is split.

use std::collections::{BTreeMap, HashMap, HashSet};

use serde::{Deserialize, Serialize};

use super::class::Class;
use super::config::SpecialTokens;
use super::file::{TokenizerFile, Vocabulary};
use crate::error::Result;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct AddedToken {
    pub content: String,
    #[serde(default)]
    pub single_word: bool,
    #[serde(default)]
    pub lstrip: bool,
    #[serde(default)]
    pub rstrip: bool,
    /// If it is not stated, a token is normalized unless it is special.
    pub normalized: Option<bool>,
    #[serde(default)]
    pub special: bool,
}

impl AddedToken {
    pub fn new(content: &str, special: bool) -> Self {
        Self {
            content: content.into(),
            special,
            ..Self::default()
        }
    }

    fn with_defaults(&self) -> Self {
        Self {
            normalized: self.normalized.or(Some(!self.special)),
            ..self.clone()
        }
    }
}

/// An item of `added_tokens` in a `tokenizer.json`.
#[derive(Serialize, Deserialize)]
pub struct Entry {
    pub id: u32,
    #[serde(flatten)]
    pub token: AddedToken,
}

/// The added tokens with their ids. As in the `tokenizers` library, a token that the vocabulary
/// lacks gets the next free id, whichever id a file states.
pub struct AddedTokens {
    vocabulary: Vocabulary,
    entries: HashMap<String, Entry>,
    next_id: u32,
}

impl AddedTokens {
    /// Adds tokens in the order in which transformers does. `listed` has the tokens that have ids
    /// in the files.
    pub fn gather(
        file: &TokenizerFile,
        class: Class,
        listed: BTreeMap<u32, AddedToken>,
        special: &SpecialTokens,
    ) -> Result<Self> {
        let vocabulary = file.vocabulary()?;
        let mut added = Self {
            next_id: vocabulary.size,
            vocabulary,
            entries: HashMap::new(),
        };
        if !class.rebuilds() {
            for entry in &file.added_tokens {
                added.add(&entry.token);
            }
        }

        let mut pending: Vec<AddedToken> = listed
            .into_values()
            .filter(|token| !added.has_exactly(token))
            .collect();
        let known: HashSet<String> = added
            .entries
            .keys()
            .cloned()
            .chain(pending.iter().map(|token| token.content.clone()))
            .collect();
        pending.extend(
            special
                .all()
                .filter(|token| !known.contains(&token.content))
                .cloned(),
        );
        for mut token in pending {
            token.special |= special
                .named
                .iter()
                .any(|(_, named)| named.content == token.content);
            added.add(&token);
        }

        if class == Class::Qwen2 {
            for token in special.all() {
                added.add(&AddedToken::new(&token.content, true));
            }
        }
        Ok(added)
    }

    fn has_exactly(&self, token: &AddedToken) -> bool {
        self.entries
            .get(&token.content)
            .is_some_and(|entry| entry.token == token.with_defaults())
    }

    fn add(&mut self, token: &AddedToken) {
        if token.content.is_empty() {
            return;
        }
        let id = self.id(&token.content).unwrap_or(self.next_id);
        if id == self.next_id {
            self.next_id += 1;
        }
        self.entries.insert(
            token.content.clone(),
            Entry {
                id,
                token: token.with_defaults(),
            },
        );
    }

    /// The id of an added token, or of one in the vocabulary.
    pub fn id(&self, content: &str) -> Option<u32> {
        self.entries
            .get(content)
            .map(|entry| entry.id)
            .or_else(|| self.vocabulary.ids.get(content).copied())
    }

    pub fn is_in_vocabulary(&self, content: &str) -> bool {
        self.vocabulary.ids.contains_key(content)
    }

    pub fn into_entries(self) -> Vec<Entry> {
        let mut entries: Vec<Entry> = self.entries.into_values().collect();
        entries.sort_by(|a, b| (a.id, &a.token.content).cmp(&(b.id, &b.token.content)));
        entries
    }
}
