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
    pub fn encode(&self, text: &str, limit: usize) -> Result<Vec<u32>, Error> {
        self.refuse_hopeless(text, limit)?;
        let encoding = self.inner.encode_fast(text, true).map_err(damaged)?;
        let is_added = encoding.get_special_tokens_mask();
        match encoding.get_ids() {
            // A text that was laid out by a chat template has its own BOS.
            [first, second, ..] if first == second && is_added[..2] == [1, 0] => Ok(encoding.get_ids()[1..].into()),
            tokens => Ok(tokens.into()),
        }
    }

    /// With no special tokens but those that `text` spells out.
    pub fn encode_verbatim(&self, text: &str, limit: usize) -> Result<Vec<u32>, Error> {
        self.refuse_hopeless(text, limit)?;
        Ok(self.inner.encode_fast(text, false).map_err(damaged)?.get_ids().into())
    }

    /// Fails if the beginning of `text` already has far more than `limit` tokens. Tokenizing takes a hundred times the
    /// memory of a text, so a huge one is not read to its end only to be refused.
    fn refuse_hopeless(&self, text: &str, limit: usize) -> Result<(), Error> {
        const PIECE_BYTES: usize = 64 << 10;
        /// Eight times what a token of English has. Some tokenizers drop any number of blanks.
        const MAX_BYTES_PER_TOKEN: usize = 32;
        let max_bytes = limit.saturating_mul(MAX_BYTES_PER_TOKEN).max(PIECE_BYTES);
        let mut tokens = 0;
        let mut start = 0;
        while text.len() - start > PIECE_BYTES.max(limit) && start < max_bytes {
            let end = text.floor_char_boundary(start + PIECE_BYTES);
            tokens += self.inner.encode_fast(&text[start..end], false).map_err(damaged)?.len();
            // Each cut may add a few tokens.
            if tokens - tokens / 8 > limit {
                return Err(Error::FarBeyondContext { tokens, limit });
            }
            start = end;
        }
        if text.len() > max_bytes {
            return Err(Error::TooManyBytes { bytes: text.len(), limit: max_bytes });
        }
        Ok(())
    }

    /// Its entry in the vocabulary, with spaces for SentencePiece's marks. Empty if there is none.
    pub fn name(&self, token: u32) -> String {
        let name = self.inner.id_to_token(token).unwrap_or_default();
        if self.special.contains(&token) { name } else { name.replace('▁', " ") }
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
