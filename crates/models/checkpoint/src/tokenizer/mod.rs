//! The tokenizer that transformers makes of a model's files, as the text of one `tokenizer.json`.
//!
//! transformers does not use a `tokenizer.json` as it is. Most tokenizer classes keep only its
//! vocabulary, and build the other steps from `tokenizer_config.json`. All classes add the tokens
//! that the files beside it name.

mod added;
mod class;
mod config;
mod file;
pub(crate) mod pre_tokenizer;

use std::collections::BTreeMap;

use serde_json::Value;

use self::added::AddedTokens;
use self::class::Class;
use self::config::TokenizerConfig;
use self::file::TokenizerFile;
use crate::file_names::{TOKENIZER, WORD_PIECES};
use crate::{Config, Error, ModelFiles, Result};

/// A tokenizer with all its settings applied.
pub struct Tokenizer {
    /// The text of a `tokenizer.json`.
    pub json: String,
    /// The special tokens by their names, such as `eos_token`.
    pub special_tokens: BTreeMap<String, String>,
    /// The id of the `eos_token`, if the files name one.
    pub end_token: Option<u32>,
    /// Whether decoding removes the space before punctuation and contractions.
    pub cleans_up_spaces: bool,
    /// Set if the tokenizer truncates on the left. It is an error only for a model that truncates
    /// its inputs.
    pub truncation_refusal: Option<Error>,
}

/// Reads `tokenizer.json`, or else `vocab.txt`, and the files that go with it. `config` is the
/// model's `config.json`.
pub fn read(files: &ModelFiles, config: &Config) -> Result<Tokenizer> {
    let tokenizer_config = TokenizerConfig::read(files)?;
    let options = &tokenizer_config.config;
    options.refuse("split_special_tokens")?;
    options.refuse("fast_tokenizer_files")?;

    let (mut file, class) = match files.find(TOKENIZER) {
        Some(path) => {
            let file = TokenizerFile::read(&path)?;
            let class = Class::choose(options, config, &file)?;
            (file, class)
        }
        None => {
            Class::expect_bert(options, config)?;
            let path = files
                .find(WORD_PIECES)
                .unwrap_or_else(|| WORD_PIECES.into());
            (TokenizerFile::from_word_pieces(&path)?, Class::Bert)
        }
    };

    let special = tokenizer_config.special_tokens(class, &file)?;
    let added = AddedTokens::gather(
        &file,
        class,
        tokenizer_config.listed_tokens(files, &file)?,
        &special,
    )?;
    if files.find(TOKENIZER).is_none() {
        file.expect_tokens(&added, &special)?;
    }
    class.rebuild(&mut file, options, config, &special, &added)?;

    let special_tokens = special
        .named
        .iter()
        .map(|(name, token)| (name.clone(), token.content.clone()))
        .collect();
    let end_token = special
        .get("eos_token")
        .filter(|_| options.is_set("eos_token"))
        .and_then(|text| added.id(text));
    // transformers leaves the spaces of a BPE tokenizer alone, since it spells them out.
    let cleans_up_spaces = options.is_set("clean_up_tokenization_spaces")
        && (!file.is_bpe()
            || options
                .is_set("clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"));
    let truncation_refusal = expect_truncation_at_end(options, &file).err();
    file.added_tokens = added.into_entries();
    Ok(Tokenizer {
        json: file.to_json(),
        special_tokens,
        end_token,
        cleans_up_spaces,
        truncation_refusal,
    })
}

/// Fails if long texts are meant to lose their beginning.
fn expect_truncation_at_end(options: &Config, file: &TokenizerFile) -> Result<()> {
    const SIDE: &str = "truncation_side";
    if options.value(SIDE).is_none() && file.truncation["direction"] == "Left" {
        return Err(options.error(
            SIDE,
            "and `tokenizer.json` truncates on the left, but only the right is supported",
        ));
    }
    options.choice(SIDE, "right", &[("right", ())])
}

/// The first step of type `kind` in a normalizer, a pre-tokenizer or a decoder, which may be a
/// sequence of steps.
fn find_step<'a>(step: &'a Value, kind: &str) -> Option<&'a Value> {
    if step["type"] == kind {
        return Some(step);
    }
    let lists = ["normalizers", "pretokenizers", "decoders"]
        .into_iter()
        .filter_map(|key| step[key].as_array());
    lists.flatten().find_map(|inner| find_step(inner, kind))
}
