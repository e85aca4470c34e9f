//! Texts to tokens, by a `tokenizer.json`.

mod chunked;
#[cfg(test)]
mod tests;

use std::borrow::Cow;

use tokenizers::{Encoding, PostProcessor, Token};

use crate::Error;
use crate::task_config::Text;

/// A tokenizer with a model's prefix and length limit.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    settings: Text,
    prefix_tokens: usize,
}

/// The tokens of a text or of a pair of texts, special tokens included.
#[derive(Clone, Debug, Hash)]
pub struct TokenizedText {
    /// The token ids.
    pub ids: Vec<u32>,
    /// The token type ids, which tell the two texts of a pair apart.
    pub types: Vec<u32>,
    /// Whether tokens were cut off to keep to the length limit.
    pub is_truncated: bool,
}

fn refused(problem: tokenizers::Error) -> Error {
    Error::Text(problem.to_string())
}

impl Tokenizer {
    /// Loads a tokenizer. `json` is the text of a `tokenizer.json`.
    pub fn parse(json: &str, settings: &Text) -> Result<Self, Error> {
        let damaged = |problem: tokenizers::Error| Error::Tokenizer(problem.to_string());
        let mut inner: tokenizers::Tokenizer = json.parse().map_err(damaged)?;
        // A file keeps whichever limits were last used with it.
        inner
            .with_padding(None)
            .with_truncation(None)
            .map_err(damaged)?;
        let mut tokenizer = Self {
            inner,
            settings: settings.clone(),
            prefix_tokens: 0,
        };

        let prefix = tokenizer
            .inner
            .encode_fast(tokenizer.with_prefix(&settings.prefix, ""), true)
            .map_err(damaged)?;
        let least = prefix.len() + 1;
        if settings.max_length < least {
            return Err(Error::NoRoom {
                length: settings.max_length,
                least,
            });
        }
        if !settings.prefix.is_empty() {
            tokenizer.prefix_tokens =
                prefix.len() - usize::from(prefix.get_special_tokens_mask().last() == Some(&1));
        }
        Ok(tokenizer)
    }

    /// The tokens that come before each text if there is a prefix, special ones included.
    pub fn prefix_tokens(&self) -> usize {
        self.prefix_tokens
    }

    /// Fails if `tokens`, which this tokenizer made, are not those of the whole text.
    pub fn expect_whole(&self, tokens: &TokenizedText) -> Result<(), Error> {
        if tokens.is_truncated {
            Err(Error::TooLong {
                limit: self.settings.max_length,
            })
        } else {
            Ok(())
        }
    }

    /// Tokenizes a text or a pair. Cuts what is over the limit from the end, and in a pair from the
    /// longer text.
    pub fn encode(&self, first: &str, second: Option<&str>) -> Result<TokenizedText, Error> {
        let special = self
            .inner
            .get_post_processor()
            .map_or(0, |processor| processor.added_tokens(second.is_some()));
        let length = self.settings.max_length;
        if length <= special {
            return Err(Error::NoRoom {
                length,
                least: special + 1,
            });
        }
        let room = length - special;
        let mut texts = match second {
            Some(second) => self.first_ids_of_pair(first, second, room)?.into(),
            None => vec![self.first_ids(&self.settings.prefix, first, room.saturating_add(1))?],
        };
        let is_truncated = texts.iter().map(Vec::len).sum::<usize>() > room;
        match &mut texts[..] {
            [first, second] => {
                let (shorter, longer) = if first.len() <= second.len() {
                    (first, second)
                } else {
                    (second, first)
                };
                shorter.truncate(room / 2);
                longer.truncate(room - shorter.len());
            }
            single => single[0].truncate(room),
        }
        let tokens = TokenizedText {
            is_truncated,
            ..self.add_special_tokens(&texts)?
        };
        if tokens.ids.is_empty() {
            return Err(Error::Text("it has no tokens".into()));
        }
        Ok(tokens)
    }

    /// Adds the special tokens to one text or two. The library post-processes a placeholder for
    /// each text, since its own form of a token is large.
    fn add_special_tokens(&self, texts: &[Vec<u32>]) -> Result<TokenizedText, Error> {
        let placeholder = |index: u32| {
            Encoding::from_tokens(
                vec![Token::new(u32::MAX - index, String::new(), (0, 0))],
                index,
            )
        };
        let second = (texts.len() > 1).then(|| placeholder(1));
        let template = self
            .inner
            .post_process(placeholder(0), second, true)
            .map_err(refused)?;
        let mut tokens = TokenizedText {
            ids: Vec::new(),
            types: Vec::new(),
            is_truncated: false,
        };
        for (&id, &type_id) in template.get_ids().iter().zip(template.get_type_ids()) {
            match texts.get((u32::MAX - id) as usize) {
                Some(text) => tokens.ids.extend(text),
                None => tokens.ids.push(id),
            }
            tokens.types.resize(tokens.ids.len(), type_id);
        }
        Ok(tokens)
    }

    /// Enough ids of two texts to fill `room`, and to tell which is the longer: that one gets the
    /// odd token.
    fn first_ids_of_pair(
        &self,
        first: &str,
        second: &str,
        room: usize,
    ) -> Result<[Vec<u32>; 2], Error> {
        /// Texts that both have this many tokens count as equally long, so that the work is
        /// bounded.
        const MAX_COMPARED: usize = 1 << 14;
        let mut enough = room.saturating_add(1);
        loop {
            let texts = [
                self.first_ids(&self.settings.prefix, first, enough)?,
                self.first_ids("", second, enough)?,
            ];
            if room.is_multiple_of(2)
                || enough >= MAX_COMPARED
                || texts.iter().any(|ids| ids.len() < enough)
            {
                return Ok(texts);
            }
            enough *= 4;
        }
    }

    /// The first `count` ids of `prefix` and `text`, or all if there are fewer.
    fn first_ids(&self, prefix: &str, text: &str, count: usize) -> Result<Vec<u32>, Error> {
        /// More tokens than a cut through a word can change.
        const MARGIN: usize = 128;
        /// Twice what a token of English has.
        const BYTES_PER_TOKEN: usize = 8;
        let enough = count.saturating_add(MARGIN);
        let head = &text[..text.floor_char_boundary(enough.saturating_mul(BYTES_PER_TOKEN))];
        if head.len() <= chunked::CHUNK_BYTES {
            let encoding = self
                .inner
                .encode_fast(self.with_prefix(prefix, head), false)
                .map_err(refused)?;
            if head.len() == text.len() || encoding.len() >= enough {
                return Ok(encoding.get_ids().iter().copied().take(count).collect());
            }
        }
        let mut ids = chunked::tokenize(&self.inner, &self.with_prefix(prefix, text), count)
            .map_err(refused)?;
        ids.truncate(count);
        Ok(ids)
    }

    /// `prefix` and `text` as the tokenizer gets them.
    fn with_prefix<'a>(&self, prefix: &str, text: &'a str) -> Cow<'a, str> {
        if self.settings.lowercase {
            prefix
                .chars()
                .chain(text.chars())
                .flat_map(char::to_lowercase)
                .collect()
        } else if prefix.is_empty() {
            text.into()
        } else {
            [prefix, text].concat().into()
        }
    }
}
