//! Text to tokens and back, by a `tokenizer.json`.

use std::collections::HashSet;
use std::fmt::Display;

use crate::Error;

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    special: HashSet<u32>,
}

fn damaged(problem: impl Display) -> Error {
    Error::Tokenizer(problem.to_string())
}

impl Tokenizer {
    pub fn parse(json: &str) -> Result<Self, Error> {
        let mut inner: tokenizers::Tokenizer = json.parse().map_err(damaged)?;
        // A file keeps whichever limits were last used with it.
        inner.with_padding(None).with_truncation(None).map_err(damaged)?;
        let added = inner.get_added_tokens_decoder();
        let special = added.into_iter().filter(|(_, token)| token.special).map(|(id, _)| id).collect();
        Ok(Self { inner, special })
    }

    /// With the special tokens that the model expects around a text.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>, Error> {
        let encoding = self.inner.encode_fast(text, true).map_err(damaged)?;
        let is_added = encoding.get_special_tokens_mask();
        match encoding.get_ids() {
            // A text that was laid out by a chat template has its own BOS.
            [first, second, ..] if first == second && is_added[..2] == [1, 0] => Ok(encoding.get_ids()[1..].into()),
            tokens => Ok(tokens.into()),
        }
    }

    /// With no special tokens but those that `text` spells out.
    pub fn encode_verbatim(&self, text: &str) -> Result<Vec<u32>, Error> {
        Ok(self.inner.encode_fast(text, false).map_err(damaged)?.get_ids().into())
    }

    /// Leaves out the tokens that are not text.
    pub fn decode(&self, tokens: &[u32]) -> Result<String, Error> {
        self.inner.decode(tokens, true).map_err(damaged)
    }

    /// False for special tokens, and for the ids that only pad a model's vocabulary.
    pub fn is_text(&self, token: u32) -> bool {
        !self.special.contains(&token) && self.inner.id_to_token(token).is_some()
    }
}
