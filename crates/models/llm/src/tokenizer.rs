//! Text to tokens and back, by a `tokenizer.json`.

use std::collections::{HashMap, HashSet};
use std::fmt::Display;
use std::sync::OnceLock;

use schwann_checkpoint::{ControlTokens, ModelConfig};
use tokenizers::normalizer::Range;
use tokenizers::{
    Model, Normalizer, OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer, Token,
};

use crate::Error;
use crate::chat_template::Rendered;

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    special: HashSet<u32>,
    /// The added tokens that only a chat template may write, with their texts.
    control: HashMap<u32, String>,
    /// Whether decoding removes the space before punctuation and contractions.
    pub cleans_up_spaces: bool,
    /// Caches [`Self::whole_text`]. Empty unless the decoder is byte-level.
    whole_texts: Vec<OnceLock<Option<Box<str>>>>,
}

fn damaged(problem: impl Display) -> Error {
    Error::Tokenizer(problem.to_string())
}

/// Whether only the chat template may produce this added token. Some models do not mark tokens such
/// as `<|im_start|>` as special, so a token of that shape counts if the template contains it.
fn is_control(model_config: &ModelConfig, id: u32, token: &tokenizers::AddedToken) -> bool {
    let text = token.content.as_str();
    let is_in_template = || {
        model_config
            .chat_template
            .iter()
            .chain(&model_config.tool_template)
            .any(|source| source.contains(text))
    };
    let has_bars = [("<|", "|>"), ("<｜", "｜>")]
        .iter()
        .any(|(start, end)| text.starts_with(start) && text.ends_with(end));
    let is_stated = || match &model_config.control_tokens {
        ControlTokens::Unstated => has_bars && is_in_template(),
        ControlTokens::InTemplate => is_in_template(),
        ControlTokens::Listed(tokens) => tokens.contains(&token.content),
    };
    !text.trim().is_empty()
        && (token.special || model_config.end_tokens.contains(&id) || is_stated())
}

/// Whether two models mean the same by their tokens. Added tokens may differ, as they do between a
/// base model and its fine-tunes. Without both tokenizers, only the sizes can be compared.
pub fn have_same_vocabulary(a: &ModelConfig, b: &ModelConfig) -> Result<bool, Error> {
    let (Some(a_json), Some(b_json)) = (&a.tokenizer, &b.tokenizer) else {
        return Ok(a.vocab_size == b.vocab_size);
    };
    if a_json == b_json {
        return Ok(true);
    }
    let a: tokenizers::Tokenizer = a_json.parse().map_err(damaged)?;
    let b: tokenizers::Tokenizer = b_json.parse().map_err(damaged)?;
    let mut added = a.get_added_tokens_decoder();
    added.extend(b.get_added_tokens_decoder());
    let size = a.get_vocab_size(false).max(b.get_vocab_size(false)) as u32;
    Ok((0..size).all(|id| added.contains_key(&id) || a.id_to_token(id) == b.id_to_token(id)))
}

impl Tokenizer {
    pub fn parse(json: &str, model_config: &ModelConfig) -> Result<Self, Error> {
        let mut inner: tokenizers::Tokenizer = json.parse().map_err(damaged)?;
        // A file keeps whichever limits were last used with it.
        inner
            .with_padding(None)
            .with_truncation(None)
            .map_err(damaged)?;
        let added = inner.get_added_tokens_decoder();
        let special = added
            .iter()
            .filter(|(_, token)| token.special)
            .map(|(&id, _)| id)
            .collect();
        let control = added
            .into_iter()
            .filter(|(id, token)| is_control(model_config, *id, token));
        let control = control.map(|(id, token)| (id, token.content)).collect();
        let cached_tokens = match inner.get_decoder() {
            Some(tokenizers::DecoderWrapper::ByteLevel(_)) => model_config.vocab_size,
            _ => 0,
        };
        Ok(Self {
            whole_texts: vec![OnceLock::new(); cached_tokens],
            inner,
            special,
            control,
            cleans_up_spaces: model_config.cleans_up_spaces,
        })
    }

    pub fn control_tokens(&self) -> Vec<&str> {
        self.control.values().map(String::as_str).collect()
    }

    /// Tokenizes `text`, with the special tokens that the model expects around it. Fails early if
    /// it has far more than `limit` tokens.
    pub fn encode(&self, text: &str, limit: usize) -> Result<Vec<u32>, Error> {
        self.refuse_oversized(text, limit)?;
        let encoding = self.inner.encode_fast(text, true).map_err(damaged)?;
        let is_added = encoding.get_special_tokens_mask();
        match encoding.get_ids() {
            // A text that was laid out by a chat template has its own BOS.
            [first, second, ..] if first == second && is_added[..2] == [1, 0] => {
                Ok(encoding.get_ids()[1..].into())
            }
            tokens => Ok(tokens.into()),
        }
    }

    /// Tokenizes a rendered conversation. Only the control tokens that the template wrote become
    /// control tokens. Fails early if it has far more than `limit` tokens.
    pub fn encode_chat(&self, chat: &Rendered, limit: usize) -> Result<Vec<u32>, Error> {
        self.refuse_oversized(&chat.text, limit)?;
        let mut pieces = self.split_at_added_tokens(chat).map_err(damaged)?;
        if let Some(pre_tokenizer) = self.inner.get_pre_tokenizer() {
            pre_tokenizer.pre_tokenize(&mut pieces).map_err(damaged)?;
        }
        pieces
            .tokenize(|word| self.tokenize_as_text(word.get()))
            .map_err(damaged)?;
        Ok(pieces
            .into_encoding(None, 0, OffsetType::None)
            .map_err(damaged)?
            .get_ids()
            .into())
    }

    /// The added tokens of a chat, and the normalized text between them.
    fn split_at_added_tokens(&self, chat: &Rendered) -> tokenizers::Result<PreTokenizedString> {
        let normalizer = self.inner.get_normalizer();
        let found = self
            .inner
            .get_added_vocabulary()
            .extract_and_normalize(normalizer, &chat.text);
        let splits = found
            .get_splits(OffsetReferential::Original, OffsetType::Byte)
            .into_iter();
        let matches = splits.filter_map(|(_, (start, end), tokens)| {
            Some((start..end, tokens.as_ref()?.first()?.clone()))
        });
        let (spelled, kept): (Vec<_>, Vec<_>) =
            matches.partition(|(span, token)| self.is_plain_text(chat, span, token.id));
        if spelled.is_empty() {
            return Ok(found);
        }

        let mut pieces = PreTokenizedString::from(chat.text.as_str());
        pieces.split(|_, whole| {
            let slice = |span| {
                whole
                    .slice(Range::Original(span))
                    .ok_or("an added token lies within a character")
            };
            let mut splits = Vec::new();
            let mut start = 0;
            for (span, token) in &kept {
                if start < span.start {
                    splits.push((slice(start..span.start)?, None));
                }
                splits.push((slice(span.clone())?, Some(vec![token.clone()])));
                start = span.end;
            }
            if start < chat.text.len() {
                splits.push((slice(start..chat.text.len())?, None));
            }
            Ok(splits)
        })?;
        if let Some(normalizer) = normalizer {
            pieces.normalize(|text| normalizer.normalize(text))?;
        }
        Ok(pieces)
    }

    /// Whether the token that was matched at `span` is a control token which the conversation
    /// spells out, or which only the normalizer has made of other characters.
    fn is_plain_text(&self, chat: &Rendered, span: &std::ops::Range<usize>, token: u32) -> bool {
        let Some(name) = self.control.get(&token) else {
            return false;
        };
        let next_literal = chat
            .literal_offsets
            .partition_point(|&offset| offset < span.start);
        // A normalizer's offsets may be a little off.
        let start = chat
            .text
            .ceil_char_boundary((span.start + 1).saturating_sub(name.len()));
        let end = chat.text.floor_char_boundary(span.end + name.len() - 1);
        chat.literal_offsets
            .get(next_literal)
            .is_some_and(|offset| span.contains(offset))
            || !chat.text[start..end].contains(name.as_str())
    }

    /// Tokenizes `word` without control tokens. Some vocabularies, such as T5's, also hold those as
    /// ordinary pieces.
    fn tokenize_as_text(&self, word: &str) -> tokenizers::Result<Vec<Token>> {
        let model = self.inner.get_model();
        let mut tokens = Vec::new();
        for token in model.tokenize(word)? {
            let spelling = word.get(token.offsets.0..token.offsets.1);
            match self
                .control
                .get(&token.id)
                .filter(|name| spelling == Some(name.as_str()))
            {
                Some(name) => {
                    for character in name.chars() {
                        tokens.extend(model.tokenize(character.encode_utf8(&mut [0; 4]))?);
                    }
                }
                None => tokens.push(token),
            }
        }
        Ok(tokens)
    }

    /// Fails if the beginning of `text` already has far more than `limit` tokens. Tokenizing takes
    /// a hundred times the memory of a text, so a huge one is not read to its end only to be
    /// refused.
    fn refuse_oversized(&self, text: &str, limit: usize) -> Result<(), Error> {
        const PIECE_BYTES: usize = 64 << 10;
        /// Eight times what a token of English has. Some tokenizers drop any number of blanks.
        const MAX_BYTES_PER_TOKEN: usize = 32;
        let max_bytes = limit.saturating_mul(MAX_BYTES_PER_TOKEN).max(PIECE_BYTES);
        let mut tokens = 0;
        let mut start = 0;
        while text.len() - start > PIECE_BYTES.max(limit) && start < max_bytes {
            let end = text.floor_char_boundary(start + PIECE_BYTES);
            tokens += self
                .inner
                .encode_fast(&text[start..end], false)
                .map_err(damaged)?
                .len();
            // Each cut may add a few tokens.
            if tokens - tokens / 8 > limit {
                return Err(Error::FarBeyondContext { tokens, limit });
            }
            start = end;
        }
        if text.len() > max_bytes {
            return Err(Error::TooManyBytes {
                bytes: text.len(),
                limit: max_bytes,
            });
        }
        Ok(())
    }

    /// The entry of `token` in the vocabulary, with spaces for SentencePiece's marks. Empty if
    /// there is none.
    pub fn name(&self, token: u32) -> String {
        let name = self.inner.id_to_token(token).unwrap_or_default();
        if self.special.contains(&token) {
            name
        } else {
            name.replace('▁', " ")
        }
    }

    /// The text of `tokens`, without the special ones.
    pub fn decode(&self, tokens: &[u32]) -> Result<String, Error> {
        self.inner.decode(tokens, true).map_err(damaged)
    }

    /// The text of `token`, if that is known to be the same wherever it stands. A byte-level
    /// decoder only joins bytes, so there it holds for each token that has whole characters.
    pub fn whole_text(&self, token: u32) -> Option<&str> {
        let text = self.whole_texts.get(token as usize)?.get_or_init(|| {
            let text = self.decode(&[token]).ok()?;
            let is_whole = self.is_text(token) && !text.contains(char::REPLACEMENT_CHARACTER);
            is_whole.then(|| text.into())
        });
        text.as_deref()
    }

    /// False for special tokens, and for the ids that only pad a model's vocabulary.
    pub fn is_text(&self, token: u32) -> bool {
        !self.special.contains(&token) && self.inner.id_to_token(token).is_some()
    }
}
