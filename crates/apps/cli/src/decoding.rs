//! The arguments that `generate` and `chat` share: a language model, and how to choose its tokens.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use schwann::{Decoding, LLM};

use crate::arguments::ModelArguments;

#[derive(Args)]
#[command(mut_arg("model", |model| model.help(LANGUAGE_HELP)))]
pub struct LanguageArguments {
    /// The most tokens in the KV cache [default: 16 whole contexts, within 2 GiB]
    #[arg(long, value_name = "N")]
    cache_tokens: Option<usize>,
    #[command(flatten)]
    model: ModelArguments,
}

const LANGUAGE_HELP: &str = "A checkpoint folder, a GGUF file, a .schwann artifact, or a Hugging Face id: `org/name[@revision][:file.gguf]`";

impl LanguageArguments {
    pub fn open(&self) -> Result<LLM> {
        let options = self
            .cache_tokens
            .into_iter()
            .fold(self.model.options()?, schwann::Options::cache_tokens);
        Ok(LLM::open(&self.model.model, &options)?)
    }
}

#[derive(Args)]
#[command(next_help_heading = "Decoding")]
pub struct DecodingArguments {
    /// The most tokens of an answer [default: the model's, or until it ends or the context is full]
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
    /// How freely to draw; 0 takes the likeliest token [default: the model's; else 0, or 1 with a
    /// filter, a seed or several outputs]
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    temperature: Option<f32>,
    /// Draw among this many of the likeliest tokens
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Draw among the fewest tokens that have this share of the probability
    #[arg(long, value_name = "P")]
    top_p: Option<f32>,
    /// Draw among the tokens that have at least this share of the likeliest one's probability
    #[arg(long, value_name = "P")]
    min_p: Option<f32>,
    /// Make the draws repeatable
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Scale down the logits of tokens in the prompt or the answer, such as by 1.1
    #[arg(long, value_name = "X")]
    repetition_penalty: Option<f32>,
    /// Take this from the logit of each token in the answer
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    presence_penalty: Option<f32>,
    /// Take this from a token's logit for each time that it is in the answer
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    frequency_penalty: Option<f32>,
    /// End the answer before this text; may be given several times
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
    /// Answer with JSON that is valid under the schema in this file
    #[arg(long, value_name = "FILE")]
    json_schema: Option<PathBuf>,
}

impl DecodingArguments {
    pub fn decoding(&self) -> Result<Decoding> {
        let mut decoding = self.stop.iter().fold(Decoding::new(), Decoding::stop);
        decoding = self
            .max_tokens
            .into_iter()
            .fold(decoding, Decoding::max_tokens);
        decoding = self
            .temperature
            .into_iter()
            .fold(decoding, Decoding::temperature);
        decoding = self.top_k.into_iter().fold(decoding, Decoding::top_k);
        decoding = self.top_p.into_iter().fold(decoding, Decoding::top_p);
        decoding = self.min_p.into_iter().fold(decoding, Decoding::min_p);
        decoding = self.seed.into_iter().fold(decoding, Decoding::seed);
        decoding = self
            .repetition_penalty
            .into_iter()
            .fold(decoding, Decoding::repetition_penalty);
        decoding = self
            .presence_penalty
            .into_iter()
            .fold(decoding, Decoding::presence_penalty);
        decoding = self
            .frequency_penalty
            .into_iter()
            .fold(decoding, Decoding::frequency_penalty);
        let Some(path) = &self.json_schema else {
            return Ok(decoding);
        };
        let schema = fs::read_to_string(path)
            .with_context(|| format!("cannot read `{}`", path.display()))?;
        Ok(decoding.json_schema(schema.trim_start_matches('\u{feff}')))
    }
}
