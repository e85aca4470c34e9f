//! Writes the `tokenizer.json` that BERT's older files stand for.

use serde_json::{Map, Value, json};

use super::read::Files;
use crate::config::Config;
use crate::error::{Error, Result};
use crate::file;

/// A piece on each line.
pub const VOCABULARY: &str = "vocab.txt";

/// Other tokenizers have such a file too, but split or frame a text in their own way.
const CLASSES: [(&str, ()); 4] =
    [("BertTokenizer", ()), ("BertTokenizerFast", ()), ("DistilBertTokenizer", ()), ("DistilBertTokenizerFast", ())];

/// `settings` are those of the tokenizer, and `config` those of the model.
pub fn tokenizer(files: &Files, settings: &Config, config: &Config) -> Result<String> {
    let path = files.find(VOCABULARY).unwrap_or_else(|| VOCABULARY.into());
    if settings.value("tokenizer_class").is_none() {
        config.choice("model_type", "bert", &[("bert", ()), ("distilbert", ())])?;
    }
    settings.choice("tokenizer_class", "BertTokenizer", &CLASSES)?;
    let pieces: Map<_, _> = file::text(&path)?.lines().zip(0..).map(|(piece, id)| (piece.into(), json!(id))).collect();
    let special = |key: &str, usual: &str| {
        let token = settings.value(key).and_then(|token| token.as_str().or(token["content"].as_str())).unwrap_or(usual);
        let id = pieces.get(token).ok_or_else(|| Error::damaged(&path, format!("it lacks the token {token}")))?;
        Ok::<_, Error>((token.to_owned(), id.clone()))
    };
    let (first, last, unknown) =
        (special("cls_token", "[CLS]")?, special("sep_token", "[SEP]")?, special("unk_token", "[UNK]")?);
    let optional = [special("pad_token", "[PAD]"), special("mask_token", "[MASK]")];

    let specials = [&first, &last, &unknown].into_iter().chain(optional.iter().flatten());
    let specials = specials.map(|(token, id)| added_token(token, id, true));
    let later = files.config("added_tokens.json")?;
    let mut added: Vec<_> =
        specials.chain(later.fields().iter().map(|(token, id)| added_token(token, id, false))).collect();
    added.sort_by_key(|token| token["id"].as_u64());
    let tokenizer = json!({
        "added_tokens": added,
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": true,
            "handle_chinese_chars": settings.or("tokenize_chinese_chars", true)?,
            "strip_accents": settings.optional::<bool>("strip_accents")?,
            "lowercase": settings.or("do_lower_case", true)?,
        },
        "pre_tokenizer": { "type": "BertPreTokenizer" },
        "post_processor": { "type": "BertProcessing", "cls": first, "sep": last },
        "model": {
            "type": "WordPiece",
            "unk_token": unknown.0,
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": pieces,
        },
    });
    Ok(tokenizer.to_string())
}

fn added_token(content: &str, id: &Value, is_special: bool) -> Value {
    json!({
        "id": id,
        "content": content,
        "special": is_special,
        "normalized": !is_special,
        "single_word": false,
        "lstrip": false,
        "rstrip": false,
    })
}
