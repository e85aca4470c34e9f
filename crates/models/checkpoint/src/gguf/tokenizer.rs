//! Makes a `tokenizer.json` of GGUF's metadata, for byte-level and for SentencePiece vocabularies.

use std::collections::HashMap;

use serde_json::{Value, json};

use crate::ModelConfig;
use crate::config::Config;
use crate::error::Result;
use crate::tokenizer::pre_tokenizer::{
    PRE_TOKENIZERS, PreTokenizer, byte_level, sentence_piece_decoder,
};

/// The values of `token_type`.
const NORMAL: i64 = 1;
const UNKNOWN: i64 = 2;
const CONTROL: i64 = 3;
const USER_DEFINED: i64 = 4;

/// The metadata has room for only a few end tokens, so the usual ones are also recognized by their
/// text, whatever their type.
const END_TOKENS: [&str; 10] = [
    "<EOT>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|end|>",
    "<|eom_id|>",
    "<|eot_id|>",
    "<|im_end|>",
    "<｜end▁of▁sentence｜>",
];

/// The chat template's variables, and the fields that hold their token ids.
const SPECIAL_TOKENS: [(&str, &str); 4] = [
    ("bos_token", "bos_token_id"),
    ("eos_token", "eos_token_id"),
    ("pad_token", "padding_token_id"),
    ("unk_token", "unknown_token_id"),
];

pub fn fill_model_config(metadata: &Config, model: &mut ModelConfig) -> Result<()> {
    model.chat_template = metadata
        .optional::<&str>("tokenizer.chat_template")?
        .map(String::from);
    model.tool_template = metadata
        .optional::<&str>("tokenizer.chat_template.tool_use")?
        .map(String::from);
    let config = metadata.section("tokenizer.ggml");
    for key in ["eos_token_id", "eot_token_id", "eom_token_id"] {
        model.add_end_tokens(config.optional(key)?);
    }
    let to_tokenizer_json = match config.or("model", "none")? {
        "none" | "no_vocab" => return Ok(()),
        "gpt2" => Vocabulary::byte_level,
        "llama" => Vocabulary::sentence_piece,
        _ => return Err(config.not_among("model", ["gpt2", "llama"])),
    };
    let vocabulary = Vocabulary::read(&config, model.vocab_size)?;
    model.tokenizer = Some(to_tokenizer_json(&vocabulary)?.to_string());
    let ends = vocabulary
        .of_kind(&[CONTROL, UNKNOWN])
        .filter(|(_, token)| END_TOKENS.contains(token));
    model.add_end_tokens(ends.map(|(id, _)| id as i64));
    for (variable, key) in SPECIAL_TOKENS {
        if let Some((_, token)) = vocabulary.named(key)? {
            model.special_tokens.insert(variable.into(), token.into());
        }
    }
    Ok(())
}

struct Vocabulary<'a> {
    config: &'a Config,
    tokens: Vec<&'a str>,
    kinds: Vec<i64>,
    ids: HashMap<&'a str, usize>,
}

impl<'a> Vocabulary<'a> {
    fn read(config: &'a Config, vocab_size: usize) -> Result<Self> {
        let tokens: Vec<&str> = config.required("tokens")?;
        if tokens.len() > vocab_size {
            return Err(config.invalid(
                "tokens",
                format!("no longer than the table of {vocab_size} embeddings"),
            ));
        }
        let mut kinds = config.or("token_type", vec![NORMAL; tokens.len()])?;
        if kinds.len() != tokens.len() {
            return Err(config.invalid("token_type", "as long as the list of tokens"));
        }
        for (token, kind) in tokens.iter().zip(&mut kinds) {
            if END_TOKENS.contains(token) && *kind != UNKNOWN {
                *kind = CONTROL;
            }
        }
        let ids = tokens
            .iter()
            .enumerate()
            .map(|(id, &token)| (token, id))
            .collect();
        Ok(Self {
            config,
            tokens,
            kinds,
            ids,
        })
    }

    fn of_kind(&self, kinds: &[i64]) -> impl Iterator<Item = (usize, &'a str)> {
        self.tokens
            .iter()
            .copied()
            .enumerate()
            .filter(|&(id, _)| kinds.contains(&self.kinds[id]))
    }

    /// The token whose id is in the field `key`. Converters write ids beyond the vocabulary to mean
    /// none.
    fn named(&self, key: &str) -> Result<Option<(usize, &'a str)>> {
        let id = self
            .config
            .optional::<i64>(key)?
            .and_then(|id| usize::try_from(id).ok());
        Ok(id.and_then(|id| Some((id, *self.tokens.get(id)?))))
    }

    fn byte_level(&self) -> Result<Value> {
        let pre_tokenizer = self.config.choice("pre", "", &PRE_TOKENIZERS)?;
        let merges: Vec<&str> = self.config.required("merges")?;
        let merges: Option<Vec<_>> = merges.iter().map(|merge| merge.split_once(' ')).collect();
        let merges = merges.ok_or_else(|| {
            self.config
                .invalid("merges", "pairs of tokens, with a space between")
        })?;

        let is_tiktoken = matches!(pre_tokenizer, PreTokenizer::Llama3 | PreTokenizer::Tekken);
        let mut tokenizer = self.tokenizer(&merges, is_tiktoken)?;
        tokenizer["normalizer"] =
            json!((pre_tokenizer == PreTokenizer::Qwen2).then(|| json!({"type": "NFC"})));
        tokenizer["pre_tokenizer"] =
            json!({"type": "Sequence", "pretokenizers": pre_tokenizer.steps()});
        tokenizer["decoder"] = byte_level(true);
        tokenizer["model"]["ignore_merges"] = is_tiktoken.into();
        Ok(tokenizer)
    }

    fn sentence_piece(&self) -> Result<Value> {
        let adds_space = self.config.or("add_space_prefix", true)?;
        let mut normalizers =
            vec![json!({"type": "Replace", "pattern": {"String": " "}, "content": "▁"})];
        if adds_space {
            normalizers.push(json!({"type": "Prepend", "prepend": "▁"}));
        }
        let mut tokenizer = self.tokenizer(&self.merges_by_score()?, true)?;
        tokenizer["normalizer"] = json!({"type": "Sequence", "normalizers": normalizers});
        tokenizer["decoder"] = sentence_piece_decoder(adds_space);
        tokenizer["model"]["unk_token"] =
            json!(self.of_kind(&[UNKNOWN]).next().map(|(_, token)| token));
        tokenizer["model"]["fuse_unk"] = true.into();
        tokenizer["model"]["byte_fallback"] = true.into();
        Ok(tokenizer)
    }

    /// SentencePiece joins any two neighbours that make a token, the one with the best score first.
    fn merges_by_score(&self) -> Result<Vec<(&'a str, &'a str)>> {
        /// The work for a token grows with the square of its length. Real ones have at most 48
        /// bytes.
        const MAX_BYTES: usize = 256;
        let scores: Vec<f32> = self.config.required("scores")?;
        if scores.len() != self.tokens.len() {
            return Err(self
                .config
                .invalid("scores", "as long as the list of tokens"));
        }
        let mut tokens: Vec<_> = self.of_kind(&[NORMAL]).collect();
        if tokens.iter().any(|(_, token)| token.len() > MAX_BYTES) {
            return Err(self.config.invalid(
                "tokens",
                format!("a list of tokens of at most {MAX_BYTES} bytes"),
            ));
        }
        tokens.sort_by(|&(a, _), &(b, _)| scores[b].total_cmp(&scores[a]));
        let cuts = tokens.into_iter().flat_map(|(_, token)| {
            token
                .char_indices()
                .skip(1)
                .map(|(at, _)| token.split_at(at))
        });
        Ok(cuts
            .filter(|(left, right)| self.ids.contains_key(left) && self.ids.contains_key(right))
            .collect())
    }

    /// The parts of a `tokenizer.json` that both kinds of vocabulary share. `adds_bos` is the
    /// default of `add_bos_token`.
    fn tokenizer(&self, merges: &[(&str, &str)], adds_bos: bool) -> Result<Value> {
        let added = self
            .of_kind(&[UNKNOWN, CONTROL, USER_DEFINED])
            .map(|(id, token)| {
                json!({
                    "id": id, "content": token, "special": self.kinds[id] != USER_DEFINED,
                    "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
                })
            });
        Ok(json!({
            "version": "1.0",
            "added_tokens": added.collect::<Value>(),
            "post_processor": self.post_processor(adds_bos)?,
            "model": {"type": "BPE", "vocab": self.ids, "merges": merges},
        }))
    }

    fn post_processor(&self, adds_bos: bool) -> Result<Value> {
        let bos = if self.config.or("add_bos_token", adds_bos)? {
            self.named("bos_token_id")?
        } else {
            None
        };
        let eos = if self.config.or("add_eos_token", false)? {
            self.named("eos_token_id")?
        } else {
            None
        };
        let special = |token: Option<(usize, &str)>| {
            token.map(|(_, id)| json!({"SpecialToken": {"id": id, "type_id": 0}}))
        };
        let template = |text: &str| -> Vec<Value> {
            let text = json!({"Sequence": {"id": text, "type_id": 0}});
            [special(bos), Some(text), special(eos)]
                .into_iter()
                .flatten()
                .collect()
        };
        let tokens = bos.into_iter().chain(eos);
        let tokens =
            tokens.map(|(id, token)| (token, json!({"id": token, "ids": [id], "tokens": [token]})));
        Ok(json!({
            "type": "TemplateProcessing",
            "single": template("A"),
            "pair": ([template("A"), template("B")].concat()),
            "special_tokens": tokens.collect::<Value>(),
        }))
    }
}
