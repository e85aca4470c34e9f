//! The settings of one generation.

use std::fmt;
use std::sync::Arc;

use schwann_checkpoint::{EarlyStopping, GenerationConfig};

use crate::Error;

/// How to choose tokens and when to stop. Values are checked when it is used.
///
/// What is not set comes from the model's `generation_config.json`. Where that is silent too, the
/// likeliest token is taken, until the model ends its answer or the context is full.
#[derive(Clone, Debug, Default)]
pub struct Decoding {
    pub(crate) max_tokens: Option<usize>,
    pub(crate) ignore_eos: bool,
    pub(crate) stop: Vec<String>,
    temperature: Option<f32>,
    pub(crate) top_k: Option<usize>,
    pub(crate) top_p: Option<f32>,
    pub(crate) min_p: Option<f32>,
    pub(crate) seed: Option<u64>,
    pub(crate) repetition_penalty: Option<f32>,
    pub(crate) presence_penalty: Option<f32>,
    pub(crate) frequency_penalty: Option<f32>,
    pub(crate) logprobs: Option<usize>,
    outputs: Option<usize>,
    pub(crate) beams: Option<usize>,
    pub(crate) length_penalty: Option<f32>,
    pub(crate) json_schema: Option<String>,
    pub(crate) cancellation: Option<Cancellation>,
    pub(crate) early_stopping: EarlyStopping,
    samples_by_default: bool,
    default_max_tokens: Option<usize>,
}

#[derive(Clone)]
pub(crate) struct Cancellation(pub Arc<dyn Fn() -> bool + Send + Sync>);

impl fmt::Debug for Cancellation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Cancellation")
    }
}

impl Decoding {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The most tokens of an output.
    #[must_use]
    pub fn max_tokens(self, count: usize) -> Self {
        Self {
            max_tokens: Some(count),
            ..self
        }
    }

    /// Whether to go on after an end token.
    #[must_use]
    pub fn ignore_eos(self, ignore: bool) -> Self {
        Self {
            ignore_eos: ignore,
            ..self
        }
    }

    /// Adds a string before which the text ends.
    #[must_use]
    pub fn stop(mut self, text: impl Into<String>) -> Self {
        self.stop.push(text.into());
        self
    }

    /// Divides the logits before a token is drawn; 0 takes the likeliest. By default tokens are
    /// drawn if the model says so, or if a filter, a seed or several outputs without beams are
    /// asked for: at its temperature, or else at 1.
    #[must_use]
    pub fn temperature(self, temperature: f32) -> Self {
        Self {
            temperature: Some(temperature),
            ..self
        }
    }

    /// Draws among this many of the likeliest tokens.
    #[must_use]
    pub fn top_k(self, count: usize) -> Self {
        Self {
            top_k: Some(count),
            ..self
        }
    }

    /// Draws among the fewest tokens that have this share of the probability that
    /// [`top_k`](Self::top_k) leaves.
    #[must_use]
    pub fn top_p(self, share: f32) -> Self {
        Self {
            top_p: Some(share),
            ..self
        }
    }

    /// Draws among the tokens that have at least this share of the likeliest one's probability.
    #[must_use]
    pub fn min_p(self, share: f32) -> Self {
        Self {
            min_p: Some(share),
            ..self
        }
    }

    /// Makes the draws repeatable, whatever else is being generated.
    #[must_use]
    pub fn seed(self, seed: u64) -> Self {
        Self {
            seed: Some(seed),
            ..self
        }
    }

    /// Divides the positive logits of tokens in the prompt or the output, and multiplies the
    /// negative ones.
    #[must_use]
    pub fn repetition_penalty(self, factor: f32) -> Self {
        Self {
            repetition_penalty: Some(factor),
            ..self
        }
    }

    /// Is taken from the logit of each token in the output.
    #[must_use]
    pub fn presence_penalty(self, amount: f32) -> Self {
        Self {
            presence_penalty: Some(amount),
            ..self
        }
    }

    /// Is taken from the logit of a token once for each time that it is in the output.
    #[must_use]
    pub fn frequency_penalty(self, amount: f32) -> Self {
        Self {
            frequency_penalty: Some(amount),
            ..self
        }
    }

    /// Reports the log-probability of each token, and those of the `top` likeliest in its place.
    #[must_use]
    pub fn logprobs(self, top: usize) -> Self {
        Self {
            logprobs: Some(top),
            ..self
        }
    }

    /// How many outputs to give. The prompt is read once.
    #[must_use]
    pub fn outputs(self, count: usize) -> Self {
        Self {
            outputs: Some(count),
            ..self
        }
    }

    /// Searches for the likeliest outputs with this many beams. Nothing is streamed until the
    /// search ends.
    #[must_use]
    pub fn beams(self, count: usize) -> Self {
        Self {
            beams: Some(count),
            ..self
        }
    }

    /// A beam's score is its log-probability over its length to this power, which is 1 by default.
    #[must_use]
    pub fn length_penalty(self, power: f32) -> Self {
        Self {
            length_penalty: Some(power),
            ..self
        }
    }

    /// Allows only tokens that lead to a JSON value which is valid under `schema`, the text of a
    /// JSON schema.
    #[must_use]
    pub fn json_schema(self, schema: impl Into<String>) -> Self {
        Self {
            json_schema: Some(schema.into()),
            ..self
        }
    }

    /// The thread that waits for tokens calls `is_cancelled` between steps, those that read the
    /// prompt included. Once it returns true, the work stops with an error.
    #[must_use]
    pub fn cancel_when(self, is_cancelled: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        Self {
            cancellation: Some(Cancellation(Arc::new(is_cancelled))),
            ..self
        }
    }

    /// The defaults of OpenAI's API, for where neither the caller nor the model says otherwise:
    /// tokens are drawn, and there may be a limit on them.
    #[doc(hidden)]
    #[must_use]
    pub fn openai_defaults(self, max_tokens: Option<usize>) -> Self {
        Self {
            samples_by_default: true,
            default_max_tokens: max_tokens,
            ..self
        }
    }

    /// Fills in what the caller left open. A default that would conflict with the caller's settings
    /// is left out.
    pub(crate) fn with_model_defaults(&self, model: &GenerationConfig) -> Self {
        let mut merged = self.clone();
        merged.max_tokens = self
            .max_tokens
            .or(model.max_new_tokens)
            .or(self.default_max_tokens);
        merged.repetition_penalty = self.repetition_penalty.or(model.repetition_penalty);
        if self.beams.is_none() && self.temperature.is_none() && model.num_beams.is_some() {
            let search = Self {
                beams: model.num_beams,
                ..merged.clone()
            };
            if search
                .search_width()
                .is_some_and(|beams| search.validate_search(beams).is_ok())
            {
                merged = search;
            }
        }
        if merged.search_width().is_some() {
            merged.length_penalty = self.length_penalty.or(model.length_penalty);
            merged.early_stopping = model.early_stopping;
            return merged;
        }

        if self.sampling_temperature().is_some()
            || model.do_sample.unwrap_or(self.samples_by_default)
        {
            merged.temperature = self.temperature.or(model.temperature).or(Some(1.0));
            merged.top_k = self.top_k.or(model.top_k);
            merged.top_p = self
                .top_p
                .or(model.top_p.map(|share| share.max(f32::MIN_POSITIVE)));
            merged.min_p = self.min_p.or(model.min_p);
        }
        if self.stop.is_empty() && self.json_schema.is_none() {
            merged.stop.clone_from(&model.stop_strings);
        }
        merged
    }

    /// Applies the model's `max_length`, which also counts the `prompt_tokens`, unless there is
    /// another limit.
    pub(crate) fn with_max_length(
        &self,
        model: &GenerationConfig,
        prompt_tokens: usize,
    ) -> Result<Self, Error> {
        match (self.max_tokens, model.max_length) {
            (None, Some(limit)) if prompt_tokens >= limit => Err(Error::BeyondMaxLength {
                tokens: prompt_tokens,
                limit,
            }),
            (None, Some(limit)) => Ok(self.clone().max_tokens(limit - prompt_tokens)),
            _ => Ok(self.clone()),
        }
    }

    pub(crate) fn output_count(&self) -> usize {
        self.outputs.unwrap_or(1)
    }

    /// A single beam is plain decoding.
    pub(crate) fn search_width(&self) -> Option<usize> {
        self.beams.filter(|&beams| beams > 1)
    }

    /// Absent if the likeliest token is taken.
    pub(crate) fn sampling_temperature(&self) -> Option<f32> {
        let has_filter = self.top_k.is_some() || self.top_p.is_some() || self.min_p.is_some();
        let wants_variety =
            self.seed.is_some() || (self.output_count() > 1 && self.search_width().is_none());
        self.temperature
            .or((has_filter || wants_variety).then_some(1.0))
            .filter(|&temperature| temperature > 0.0)
    }

    pub(crate) fn validate(&self) -> Result<(), Error> {
        let positive = "1 or more";
        let up_to_128 = "1 to 128";
        let finite = "a finite number";
        check("max_tokens", self.max_tokens, positive, |count| count > 0)?;
        check(
            "temperature",
            self.temperature,
            "a finite number from 0",
            |value| value.is_finite() && value >= 0.0,
        )?;
        check("top_k", self.top_k, positive, |count| count > 0)?;
        check("top_p", self.top_p, "a number above 0, up to 1", |share| {
            share > 0.0 && share <= 1.0
        })?;
        check("min_p", self.min_p, "a number from 0 to 1", |share| {
            (0.0..=1.0).contains(&share)
        })?;
        let is_factor = |factor: f32| factor.is_finite() && factor > 0.0;
        check(
            "repetition_penalty",
            self.repetition_penalty,
            "a finite number above 0",
            is_factor,
        )?;
        check(
            "presence_penalty",
            self.presence_penalty,
            finite,
            f32::is_finite,
        )?;
        check(
            "frequency_penalty",
            self.frequency_penalty,
            finite,
            f32::is_finite,
        )?;
        check(
            "length_penalty",
            self.length_penalty,
            finite,
            f32::is_finite,
        )?;
        check("logprobs", self.logprobs, "0 to 128", |count| count <= 128)?;
        check("outputs", self.outputs, up_to_128, |count| {
            (1..=128).contains(&count)
        })?;
        check("beams", self.beams, up_to_128, |count| {
            (1..=128).contains(&count)
        })?;
        check(
            "a stop string",
            self.stop.contains(&String::new()).then_some("empty"),
            "some text",
            |_| false,
        )?;
        if self.json_schema.is_some() && self.ignore_eos {
            return Err(Error::Conflict("a JSON schema", "ignore_eos"));
        }
        match self.search_width() {
            Some(beams) => self.validate_search(beams),
            None => check(
                "length_penalty",
                self.length_penalty.map(|_| "used alone"),
                "2 or more beams",
                |_| false,
            ),
        }
    }

    fn validate_search(&self, beams: usize) -> Result<(), Error> {
        check(
            "outputs",
            self.outputs,
            "no more than there are beams",
            |count| count <= beams,
        )?;
        let others = [
            ("sampling", self.sampling_temperature().is_some()),
            ("stop strings", !self.stop.is_empty()),
            ("logprobs", self.logprobs.is_some()),
            ("a JSON schema", self.json_schema.is_some()),
        ];
        let conflict = others.into_iter().find(|&(_, is_set)| is_set);
        conflict.map_or(Ok(()), |(other, _)| {
            Err(Error::Conflict("beam search", other))
        })
    }
}

fn check<T: Copy + ToString>(
    setting: &'static str,
    value: Option<T>,
    allowed: &'static str,
    is_allowed: impl Fn(T) -> bool,
) -> Result<(), Error> {
    match value {
        Some(value) if !is_allowed(value) => Err(Error::Setting {
            setting,
            found: value.to_string(),
            allowed,
        }),
        _ => Ok(()),
    }
}
