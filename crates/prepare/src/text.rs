//! Texts to tokens, by a `tokenizer.json`.

use schwann_models::usage::Text;
use tokenizers::{Encoding, PostProcessor, TruncationParams, truncate_encodings};

use crate::Error;

/// A tokenizer with a model's prefix and length limit.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    settings: Text,
    prefix_tokens: usize,
}

/// A text or a pair of them, framed by special tokens.
#[derive(Clone, Debug, Hash)]
pub struct Tokens {
    /// Their places in the vocabulary.
    pub ids: Vec<u32>,
    /// For each, the text of the pair that it belongs to.
    pub types: Vec<u32>,
}

fn refused(problem: tokenizers::Error) -> Error {
    Error::Text(problem.to_string())
}

impl Tokenizer {
    /// `json` is the text of a `tokenizer.json`.
    pub fn parse(json: &str, settings: &Text) -> Result<Self, Error> {
        let damaged = |problem: tokenizers::Error| Error::Tokenizer(problem.to_string());
        let mut inner: tokenizers::Tokenizer = json.parse().map_err(damaged)?;
        // A file keeps whichever limits were last used with it.
        inner.with_padding(None).with_truncation(None).map_err(damaged)?;
        let mut tokenizer = Self { inner, settings: settings.clone(), prefix_tokens: 0 };

        let prefix = tokenizer.inner.encode_fast(tokenizer.cased(&settings.prefix), true).map_err(damaged)?;
        let least = prefix.len() + 1;
        if settings.max_length < least {
            return Err(Error::NoRoom { length: settings.max_length, least });
        }
        if !settings.prefix.is_empty() {
            tokenizer.prefix_tokens = prefix.len() - usize::from(prefix.get_special_tokens_mask().last() == Some(&1));
        }
        Ok(tokenizer)
    }

    /// The tokens that come before each text if there is a prefix, special ones included.
    pub fn prefix_tokens(&self) -> usize {
        self.prefix_tokens
    }

    /// Cuts what is over the limit from the end, and in a pair from the longer text.
    pub fn encode(&self, first: &str, second: Option<&str>) -> Result<Tokens, Error> {
        let frame = self.inner.get_post_processor().map_or(0, |frame| frame.added_tokens(second.is_some()));
        let length = self.settings.max_length;
        let room = length.checked_sub(frame + 1).ok_or(Error::NoRoom { length, least: frame + 1 })? + 1;
        let (first, second) =
            (self.start_of(&self.settings.prefix, first)?, second.map(|text| self.start_of("", text)).transpose()?);
        let limit = TruncationParams { max_length: room, ..TruncationParams::default() };
        let (mut first, mut second) = truncate_encodings(first, second, &limit).map_err(refused)?;
        // Otherwise every combination of the pieces that were cut off would be framed too.
        second.iter_mut().chain([&mut first]).for_each(|text| text.set_overflowing(Vec::new()));
        let framed = self.inner.post_process(first, second, true).map_err(refused)?;
        if framed.is_empty() {
            return Err(Error::Text("it has no tokens".into()));
        }
        Ok(Tokens { ids: framed.get_ids().into(), types: framed.get_type_ids().into() })
    }

    /// The tokens of `prefix` and `text`, or of enough of a long text that those within the limit are the same.
    fn start_of(&self, prefix: &str, text: &str) -> Result<Encoding, Error> {
        /// More than a cut through a word can change.
        const MARGIN: usize = 128;
        /// Twice what a token of English has.
        const BYTES_PER_TOKEN: usize = 8;
        let enough = self.settings.max_length.saturating_add(MARGIN);
        let mut bytes = enough.saturating_mul(BYTES_PER_TOKEN);
        loop {
            let start = [prefix, &text[..text.floor_char_boundary(bytes)]].concat();
            let tokens = self.inner.encode_fast(self.cased(&start), false).map_err(refused)?;
            if bytes >= text.len() || tokens.len() >= enough {
                return Ok(tokens);
            }
            bytes *= 4;
        }
    }

    fn cased(&self, text: &str) -> String {
        if self.settings.lowercase { text.chars().flat_map(char::to_lowercase).collect() } else { text.into() }
    }
}
