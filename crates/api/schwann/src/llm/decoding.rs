//! The sampling options. Each is declared once, in the table below, from which the command line,
//! Python, C and the server derive theirs.

use std::sync::Arc;

use schwann_llm::{Cancellation, SamplingParams};

use crate::options::option_table;

/// How to choose tokens and when to stop. Values are checked when it is used.
///
/// What is not set comes from the model's `generation_config.json`. Where that is silent too,
/// decoding is greedy, until the model ends its answer or the context is full.
#[derive(Clone, Debug, Default)]
pub struct Decoding(pub(super) SamplingParams);

option_table! {
    impl Decoding;

    /// The most tokens of an output.
    #[option(
        max_tokens: Integer, Stopping, "N",
        default = "the model's, or until it ends or the context is full"
    )]
    pub fn max_tokens(mut self, count: usize) -> Self {
        self.0.max_tokens = Some(count);
        self
    }

    /// Go on after an end token.
    #[option(ignore_eos: Bool(Some(false)), Stopping, "BOOL")]
    pub fn ignore_eos(mut self, ignore: bool) -> Self {
        self.0.ignore_eos = ignore;
        self
    }

    /// End the output before this text.
    ///
    /// Each call adds a stop string.
    #[option(stop: Text, Stopping, "TEXT", repeat = true)]
    pub fn stop(mut self, text: impl Into<String>) -> Self {
        self.0.stop.push(text.into());
        self
    }

    /// Divide the logits by this before sampling; 0 takes the likeliest token.
    #[option(
        temperature: Number, Sampling, "X",
        default = "the model's; else 0, or 1 with a filter, a seed or several outputs without beams"
    )]
    pub fn temperature(mut self, temperature: f32) -> Self {
        self.0.temperature = Some(temperature);
        self
    }

    /// Sample among this many of the likeliest tokens.
    #[option(top_k: Integer, Sampling, "K")]
    pub fn top_k(mut self, count: usize) -> Self {
        self.0.top_k = Some(count);
        self
    }

    /// Sample among the fewest tokens that have this share of the probability that top-k leaves.
    #[option(top_p: Number, Sampling, "P")]
    pub fn top_p(mut self, share: f32) -> Self {
        self.0.top_p = Some(share);
        self
    }

    /// Sample among the tokens that have at least this share of the likeliest one's probability.
    #[option(min_p: Number, Sampling, "P")]
    pub fn min_p(mut self, share: f32) -> Self {
        self.0.min_p = Some(share);
        self
    }

    /// Make sampling repeatable, whatever else is being generated.
    #[option(seed: Integer, Sampling, "N")]
    pub fn seed(mut self, seed: u64) -> Self {
        self.0.seed = Some(seed);
        self
    }

    /// Scale down the logits of the tokens in the prompt or the output, such as by 1.1.
    ///
    /// Positive logits are divided by `factor`, and negative ones are multiplied by it.
    #[option(repetition_penalty: Number, Sampling, "X")]
    pub fn repetition_penalty(mut self, factor: f32) -> Self {
        self.0.repetition_penalty = Some(factor);
        self
    }

    /// Subtract this from the logit of each token that is in the output.
    #[option(presence_penalty: Number, Sampling, "X")]
    pub fn presence_penalty(mut self, amount: f32) -> Self {
        self.0.presence_penalty = Some(amount);
        self
    }

    /// Subtract this from a token's logit for each time that the token is in the output.
    #[option(frequency_penalty: Number, Sampling, "X")]
    pub fn frequency_penalty(mut self, amount: f32) -> Self {
        self.0.frequency_penalty = Some(amount);
        self
    }

    /// Report each token's log-probability, and those of this many of the likeliest in its place.
    #[option(logprobs: Integer, Outputs, "N")]
    pub fn logprobs(mut self, top: usize) -> Self {
        self.0.logprobs = Some(top);
        self
    }

    /// Give this many outputs.
    ///
    /// They share one prefill of the prompt.
    #[option(outputs: Integer, Outputs, "N")]
    pub fn outputs(mut self, count: usize) -> Self {
        self.0.outputs = Some(count);
        self
    }

    /// Search for the likeliest outputs with this many beams.
    ///
    /// Nothing is streamed until the search ends.
    #[option(beams: Integer, Outputs, "N")]
    pub fn beams(mut self, count: usize) -> Self {
        self.0.beams = Some(count);
        self
    }

    /// Divide a beam's log-probability by its length to this power.
    #[option(length_penalty: Number, Outputs, "X", default = "1")]
    pub fn length_penalty(mut self, power: f32) -> Self {
        self.0.length_penalty = Some(power);
        self
    }

    /// Answer with JSON that is valid under this JSON schema.
    ///
    /// `schema` is the schema's text.
    #[option(json_schema: Json, Constraint, "SCHEMA")]
    pub fn json_schema(mut self, schema: impl Into<String>) -> Self {
        self.0.json_schema = Some(schema.into());
        self
    }
}

impl Decoding {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The thread that waits for tokens calls `is_cancelled` between steps, those of the prefill
    /// included. Once it returns true, the work stops with an error.
    #[must_use]
    pub fn cancel_when(mut self, is_cancelled: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        self.0.cancellation = Some(Cancellation(Arc::new(is_cancelled)));
        self
    }

    /// Takes the defaults of OpenAI's API wherever neither the caller nor the model says otherwise:
    /// tokens are sampled, and an output ends at `max_tokens` if that is given.
    #[must_use]
    pub fn openai_defaults(mut self, max_tokens: Option<usize>) -> Self {
        self.0.samples_by_default = true;
        self.0.default_max_tokens = max_tokens;
        self
    }
}
