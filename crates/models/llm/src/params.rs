//! The sampling parameters of one request: the model's defaults for them, and their ranges.

use std::fmt;
use std::sync::Arc;

use schwann_checkpoint::{EarlyStopping, GenerationConfig};

use crate::Error;

/// How to choose tokens and when to stop. `schwann::Decoding` builds it, and documents each
/// parameter for users. What is `None` comes from the model's generation config.
#[derive(Clone, Debug, Default)]
pub struct SamplingParams {
    /// The most tokens of an output.
    pub max_tokens: Option<usize>,
    /// Whether to go on after an end token.
    pub ignore_eos: bool,
    /// The strings before which the text ends.
    pub stop: Vec<String>,
    /// The divisor of the logits; 0 is greedy.
    pub temperature: Option<f32>,
    /// The first filter.
    pub top_k: Option<usize>,
    /// The second filter, on the probability that `top_k` leaves.
    pub top_p: Option<f32>,
    /// The last filter, as a share of the likeliest token's probability.
    pub min_p: Option<f32>,
    /// The seed of the request's own random numbers.
    pub seed: Option<u64>,
    /// Scales the logits of the tokens in the prompt or the output.
    pub repetition_penalty: Option<f32>,
    /// Is subtracted from the logit of each token in the output.
    pub presence_penalty: Option<f32>,
    /// Is subtracted from a token's logit for each time that it is in the output.
    pub frequency_penalty: Option<f32>,
    /// The number of alternatives to report with each token's log-probability.
    pub logprobs: Option<usize>,
    /// The number of outputs for each prompt.
    pub outputs: Option<usize>,
    /// The width of a beam search.
    pub beams: Option<usize>,
    /// The power of its length that a beam's log-probability is divided by.
    pub length_penalty: Option<f32>,
    /// When a beam search ends. The model's generation config replaces it.
    pub early_stopping: EarlyStopping,
    /// The text of a JSON schema that the output must follow.
    pub json_schema: Option<String>,
    /// Is asked between steps whether to give up.
    pub cancellation: Option<Cancellation>,
    /// Whether to sample if neither the caller nor the model says.
    pub samples_by_default: bool,
    /// The limit on an output if neither the caller nor the model sets one.
    pub default_max_tokens: Option<usize>,
}

/// Returns true once the caller wants a request to stop.
#[derive(Clone)]
pub struct Cancellation(pub Arc<dyn Fn() -> bool + Send + Sync>);

impl fmt::Debug for Cancellation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Cancellation")
    }
}

impl SamplingParams {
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
            (None, Some(limit)) => Ok(Self {
                max_tokens: Some(limit - prompt_tokens),
                ..self.clone()
            }),
            _ => Ok(self.clone()),
        }
    }

    pub(crate) fn output_count(&self) -> usize {
        self.outputs.unwrap_or(1)
    }

    /// The number of beams, if there is a beam search. A single beam is not one.
    pub(crate) fn search_width(&self) -> Option<usize> {
        self.beams.filter(|&beams| beams > 1)
    }

    /// The temperature to sample at, or `None` for greedy decoding.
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
        if self.stop.iter().any(String::is_empty) {
            return Err(out_of_range("a stop string", "empty", "some text"));
        }
        if self.json_schema.is_some() && self.ignore_eos {
            return Err(Error::Conflict("a JSON schema", "ignore_eos"));
        }
        match self.search_width() {
            Some(beams) => self.validate_search(beams),
            None if self.length_penalty.is_some() => Err(out_of_range(
                "length_penalty",
                "used alone",
                "2 or more beams",
            )),
            None => Ok(()),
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
        match others.into_iter().find(|&(_, is_set)| is_set) {
            Some((other, _)) => Err(Error::Conflict("beam search", other)),
            None => Ok(()),
        }
    }
}

fn check<T: Copy + ToString>(
    setting: &'static str,
    value: Option<T>,
    allowed: &'static str,
    is_allowed: impl Fn(T) -> bool,
) -> Result<(), Error> {
    match value {
        Some(value) if !is_allowed(value) => Err(out_of_range(setting, value, allowed)),
        _ => Ok(()),
    }
}

fn out_of_range(setting: &'static str, found: impl ToString, allowed: &'static str) -> Error {
    Error::Setting {
        setting,
        found: found.to_string(),
        allowed,
    }
}
