//! What a model answers, whole or in pieces.

use std::ops::AddAssign;

/// Why an output ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finish {
    /// The model chose an end token, the text reached a stop string, or the JSON value is complete.
    Stop,
    /// The output reached its token limit, or the context is full.
    Length,
}

impl Finish {
    /// `stop` or `length`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Stop => "stop",
            Self::Length => "length",
        }
    }
}

/// How likely a token was to the model itself, before any penalty, temperature or filter.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Logprob {
    /// The natural logarithm of its probability.
    pub logprob: f32,
    /// The likeliest tokens at this position with their log-probabilities, the likeliest first.
    pub top: Vec<(u32, f32)>,
}

/// What speculative decoding has achieved. A beam search is not counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DraftStats {
    /// The engine steps that gave an output any tokens, summed over the outputs.
    pub steps: usize,
    /// The draft tokens that the model has verified.
    pub drafted_tokens: usize,
    /// Those of them that were right, each of which saved a step.
    pub accepted_tokens: usize,
}

impl DraftStats {
    /// The share of the draft tokens that were accepted, if there were any.
    pub fn acceptance_rate(&self) -> Option<f64> {
        (self.drafted_tokens > 0).then(|| self.accepted_tokens as f64 / self.drafted_tokens as f64)
    }

    /// The mean number of tokens that a step gave an output. It is 1 without speculation.
    pub fn tokens_per_step(&self) -> f64 {
        1.0 + self.accepted_tokens as f64 / self.steps.max(1) as f64
    }
}

impl AddAssign for DraftStats {
    fn add_assign(&mut self, other: Self) {
        self.steps += other.steps;
        self.drafted_tokens += other.drafted_tokens;
        self.accepted_tokens += other.accepted_tokens;
    }
}

/// The next piece of an output.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Chunk {
    /// Which of the prompt's outputs it belongs to.
    pub output: usize,
    /// The new text. It lags behind the tokens while they could be part of a character or of a stop
    /// string.
    pub text: String,
    /// The new tokens.
    pub token_ids: Vec<u32>,
    /// One for each token, if they were asked for.
    pub logprobs: Vec<Logprob>,
    /// Set in an output's last chunk.
    pub finish: Option<Finish>,
}

/// The answer to a prompt.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Completion {
    /// The generated text, without special tokens or the stop string. Empty if the model has no
    /// tokenizer.
    pub text: String,
    /// All generated tokens, including the one that ended the output.
    pub token_ids: Vec<u32>,
    /// One for each token, if they were asked for.
    pub logprobs: Vec<Logprob>,
    /// Why the output ended.
    pub finish: Finish,
    /// The length of the prompt.
    pub prompt_tokens: usize,
    /// The other outputs, if several were asked for. Those of a beam search are in falling order of
    /// score.
    pub alternatives: Vec<Completion>,
}

impl Completion {
    /// Joins all the chunks of all the outputs of a prompt.
    pub(crate) fn join(chunks: Vec<Chunk>, prompt_tokens: usize) -> Self {
        let empty = Self {
            text: String::new(),
            token_ids: Vec::new(),
            logprobs: Vec::new(),
            finish: Finish::Length,
            prompt_tokens,
            alternatives: Vec::new(),
        };
        let last = chunks.iter().map(|chunk| chunk.output).max().unwrap_or(0);
        let mut outputs = vec![empty; last + 1];
        for chunk in chunks {
            let output = &mut outputs[chunk.output];
            output.text += &chunk.text;
            output.token_ids.extend(chunk.token_ids);
            output.logprobs.extend(chunk.logprobs);
            output.finish = chunk.finish.unwrap_or(output.finish);
        }
        let first = outputs.remove(0);
        Self {
            alternatives: outputs,
            ..first
        }
    }
}
