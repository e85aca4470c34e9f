//! The arguments that `generate` and `chat` share: a language model, and its sampling options.

use std::fs;

use anyhow::{Context, Result};
use clap::Args;
use schwann::{Decoding, LLM, OptionGroup, OptionSpec, OptionValue};

use crate::arguments::ModelArguments;
use crate::flags::{Flags, Selection};

const LANGUAGE_HELP: &str = "A checkpoint folder, a GGUF file, a .schwann artifact, or a Hugging \
                             Face id: `org/name[@revision][:file.gguf]`";

pub struct CacheTokens;

impl Selection for CacheTokens {
    fn includes(spec: &OptionSpec) -> bool {
        spec.name == "cache_tokens"
    }
}

pub struct Speculation;

impl Selection for Speculation {
    fn includes(spec: &OptionSpec) -> bool {
        spec.group == OptionGroup::Speculation
    }
}

#[derive(Args)]
#[command(mut_arg("model", |model| model.help(LANGUAGE_HELP)))]
pub struct LanguageArguments {
    #[command(flatten)]
    cache: Flags<CacheTokens>,
    #[command(flatten)]
    speculation: Flags<Speculation>,
    #[command(flatten)]
    model: ModelArguments,
}

impl LanguageArguments {
    pub fn open(&self) -> Result<LLM> {
        let options = self.cache.add_to(self.model.options()?)?;
        let options = self.speculation.add_to(options)?;
        Ok(LLM::open(&self.model.model, &options)?)
    }
}

/// Every sampling option.
pub struct GenerateDecoding;

impl Selection for GenerateDecoding {
    const HEADING: Option<&str> = Some("Decoding");

    fn includes(spec: &OptionSpec) -> bool {
        Decoding::specs().any(|own| own.name == spec.name)
    }
}

/// The sampling options that suit a conversation, in which each turn has one answer that ends.
pub struct ChatDecoding;

impl Selection for ChatDecoding {
    const HEADING: Option<&str> = GenerateDecoding::HEADING;

    fn includes(spec: &OptionSpec) -> bool {
        GenerateDecoding::includes(spec)
            && spec.group != OptionGroup::Outputs
            && spec.name != "ignore_eos"
    }
}

/// The sampling options that `flags` ask for. A file that one names is read.
pub fn from_flags(flags: &Flags<impl Selection>) -> Result<Decoding> {
    let mut decoding = Decoding::new();
    for (spec, value) in flags.given() {
        let value = match value {
            OptionValue::Path(path) => fs::read_to_string(path)
                .with_context(|| format!("cannot read `{}`", path.display()))?
                .trim_start_matches('\u{feff}')
                .into(),
            other => other.clone(),
        };
        decoding = decoding.set(spec.name, value)?;
    }
    Ok(decoding)
}
