//! A model's defaults for generating text.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::config::Config;
use crate::error::Result;

/// The defaults of `generation_config.json`, under its names. Artifacts store them as JSON.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct GenerationConfig {
    /// Whether tokens are sampled rather than chosen greedily, if the model says.
    pub do_sample: Option<bool>,
    /// Divides the logits before sampling.
    pub temperature: Option<f32>,
    /// Samples among this many of the likeliest tokens.
    pub top_k: Option<usize>,
    /// Samples among the likeliest tokens that together have this probability.
    pub top_p: Option<f32>,
    /// Samples among the tokens with at least this fraction of the likeliest one's probability.
    pub min_p: Option<f32>,
    /// Scales down the logits of tokens that have come before.
    pub repetition_penalty: Option<f32>,
    /// The most tokens of an output.
    pub max_new_tokens: Option<usize>,
    /// The most tokens of a prompt and its output, unless `max_new_tokens` is set.
    pub max_length: Option<usize>,
    /// The tokens of an output before it may end.
    pub min_new_tokens: Option<usize>,
    /// The tokens of a prompt and its output before it may end, unless `min_new_tokens` is set.
    pub min_length: Option<usize>,
    /// The number of beams in a beam search, from 2.
    pub num_beams: Option<usize>,
    /// The power of a beam's length that divides its log-probability.
    pub length_penalty: Option<f32>,
    /// When a beam search ends.
    pub early_stopping: EarlyStopping,
    /// No n-gram of this size occurs twice.
    pub no_repeat_ngram_size: Option<usize>,
    /// Token sequences that are never generated.
    pub bad_words_ids: Vec<Vec<u32>>,
    /// Tokens that are never generated.
    pub suppress_tokens: Vec<u32>,
    /// Tokens that no output starts with.
    pub begin_suppress_tokens: Vec<u32>,
    /// The token that follows a prompt of one token, such as a decoder's start token.
    pub forced_bos_token_id: Option<u32>,
    /// An output that reaches its limit ends with one of these.
    pub forced_eos_token_id: Vec<u32>,
    /// Strings that end the text.
    pub stop_strings: Vec<String>,
}

/// When a beam search ends, once it has as many finished outputs as beams.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EarlyStopping {
    /// When no beam beats them at its present length.
    #[default]
    Heuristic,
    /// At once.
    AtOnce,
    /// When no beam could beat them at any length.
    Never,
}

/// What transformers assumes, and what its older releases wrote into every config.
const DEFAULT_TOP_K: usize = 50;
const DEFAULT_MAX_LENGTH: usize = 20;

/// Fields that are not supported, each with the value at which it does nothing.
const REFUSED: [(&str, f64); 13] = [
    ("constraints", 0.0),
    ("dola_layers", 0.0),
    ("encoder_no_repeat_ngram_size", 0.0),
    ("encoder_repetition_penalty", 1.0),
    ("exponential_decay_length_penalty", 0.0),
    ("force_words_ids", 0.0),
    ("guidance_scale", 1.0),
    ("max_time", 0.0),
    ("num_beam_groups", 1.0),
    ("num_return_sequences", 1.0),
    ("sequence_bias", 0.0),
    ("token_healing", 0.0),
    ("watermarking_config", 0.0),
];

/// Unsupported fields that matter only if the model samples.
const REFUSED_IN_SAMPLING: [(&str, f64); 5] = [
    ("epsilon_cutoff", 0.0),
    ("eta_cutoff", 0.0),
    ("num_beams", 1.0),
    ("top_h", 0.0),
    ("typical_p", 1.0),
];

impl GenerationConfig {
    /// From `generation_config.json`, or from the `config.json` of a model that has none.
    pub(crate) fn read(config: &Config, vocabulary: usize) -> Result<Self> {
        let do_sample = config.optional("do_sample")?;
        let samples = do_sample == Some(true);
        refuse(config, &REFUSED)?;
        if samples {
            refuse(config, &REFUSED_IN_SAMPLING)?;
        } else {
            refuse(config, &[("penalty_alpha", 0.0)])?;
        }

        let forced = |key: &str| {
            let tokens: Vec<u32> = config.or(key, Vec::new())?;
            if tokens.iter().all(|&token| (token as usize) < vocabulary) {
                Ok(tokens)
            } else {
                Err(config.invalid(key, "a token of the vocabulary"))
            }
        };
        let early_stopping = match config.value("early_stopping") {
            None | Some(Value::Bool(false)) => EarlyStopping::Heuristic,
            Some(Value::Bool(true)) => EarlyStopping::AtOnce,
            Some(_) => config.choice("early_stopping", "", &[("never", EarlyStopping::Never)])?,
        };
        let num_beams = count(config, "num_beams")?.filter(|&beams| beams > 1);
        if num_beams.is_some() {
            config.refuse("stop_strings")?;
        }
        let stop_strings: Vec<&str> = config.or("stop_strings", Vec::new())?;
        let has_top_k = config.value("top_k").is_some();
        Ok(Self {
            do_sample,
            temperature: temperature(config, "temperature")?,
            top_k: if samples && !has_top_k {
                Some(DEFAULT_TOP_K)
            } else {
                count(config, "top_k")?
            },
            top_p: probability(config, "top_p")?,
            min_p: probability(config, "min_p")?,
            repetition_penalty: penalty(config, "repetition_penalty")?,
            max_new_tokens: count(config, "max_new_tokens")?,
            max_length: count(config, "max_length")?.filter(|&length| length != DEFAULT_MAX_LENGTH),
            min_new_tokens: count(config, "min_new_tokens")?,
            min_length: count(config, "min_length")?,
            num_beams,
            length_penalty: config.optional("length_penalty")?,
            early_stopping,
            no_repeat_ngram_size: count(config, "no_repeat_ngram_size")?,
            bad_words_ids: config.or("bad_words_ids", Vec::new())?,
            suppress_tokens: suppressed(config, "suppress_tokens")?,
            begin_suppress_tokens: suppressed(config, "begin_suppress_tokens")?,
            forced_bos_token_id: forced("forced_bos_token_id")?.first().copied(),
            forced_eos_token_id: forced("forced_eos_token_id")?,
            stop_strings: stop_strings
                .into_iter()
                .filter(|text| !text.is_empty())
                .map(String::from)
                .collect(),
        })
    }

    /// From the section `general.sampling` of a GGUF file. llama.cpp always samples, so a file that
    /// has one does.
    pub(crate) fn read_gguf(config: &Config) -> Result<Self> {
        refuse(config, &[("mirostat", 0.0), ("xtc_probability", 0.0)])?;
        // The repetition penalty always counts all tokens, which is llama.cpp's window of -1.
        let window = config.or("penalty_last_n", -1_i64)?;
        let repetition_penalty = penalty(config, "penalty_repeat")?.filter(|_| window != 0);
        if window > 0 && repetition_penalty.is_some_and(|penalty| penalty != 1.0) {
            config.refuse("penalty_last_n")?;
        }
        let samples = ["temp", "top_k", "top_p", "min_p"]
            .iter()
            .any(|key| config.value(key).is_some());
        Ok(Self {
            do_sample: samples.then_some(true),
            temperature: temperature(config, "temp")?,
            top_k: count(config, "top_k")?,
            top_p: probability(config, "top_p")?,
            min_p: probability(config, "min_p")?,
            repetition_penalty,
            ..Self::default()
        })
    }
}

fn refuse(config: &Config, settings: &[(&str, f64)]) -> Result<()> {
    for &(key, neutral) in settings {
        if config.value(key).and_then(Value::as_f64) != Some(neutral) {
            config.refuse(key)?;
        }
    }
    Ok(())
}

/// The positive count at `key`. Zero and negative numbers turn a setting off.
fn count(config: &Config, key: &str) -> Result<Option<usize>> {
    Ok(config
        .optional::<i64>(key)?
        .and_then(|count| usize::try_from(count).ok())
        .filter(|&count| count > 0))
}

/// The token ids at `key`. A negative id stands for no token.
fn suppressed(config: &Config, key: &str) -> Result<Vec<u32>> {
    Ok(config
        .or::<Vec<i64>>(key, Vec::new())?
        .into_iter()
        .filter_map(|id| u32::try_from(id).ok())
        .collect())
}

fn temperature(config: &Config, key: &str) -> Result<Option<f32>> {
    number(config, key, "a number from 0", |value| value >= 0.0)
}

fn probability(config: &Config, key: &str) -> Result<Option<f32>> {
    number(config, key, "a number from 0 to 1", |value| {
        (0.0..=1.0).contains(&value)
    })
}

fn penalty(config: &Config, key: &str) -> Result<Option<f32>> {
    number(config, key, "a number above 0", |value| value > 0.0)
}

fn number(
    config: &Config,
    key: &str,
    expected: &str,
    is_allowed: fn(f32) -> bool,
) -> Result<Option<f32>> {
    match config.optional::<f32>(key)? {
        Some(value) if !(value.is_finite() && is_allowed(value)) => {
            Err(config.invalid(key, expected))
        }
        value => Ok(value),
    }
}
