//! The tokens that a model's `generation_config.json` rules out or insists on.

use std::sync::Arc;

use schwann_checkpoint::{GenerationConfig, ModelConfig};

use crate::SamplingParams;

#[derive(Clone)]
pub struct Bans {
    config: Arc<GenerationConfig>,
    end_tokens: Arc<[u32]>,
    /// The prompt, and the output so far.
    tokens: Vec<u32>,
    prompt_length: usize,
    max_tokens: Option<usize>,
}

impl Bans {
    /// Absent if there are none. `prompt` is what the decoder has read.
    pub fn new(card: &ModelConfig, params: &SamplingParams, prompt: &[u32]) -> Option<Self> {
        let own = &card.generation;
        let mut config = GenerationConfig {
            suppress_tokens: own.suppress_tokens.clone(),
            ..GenerationConfig::default()
        };
        // These could leave no token that a schema allows.
        if params.json_schema.is_none() {
            config = GenerationConfig {
                min_new_tokens: own.min_new_tokens,
                min_length: own.min_length,
                no_repeat_ngram_size: own.no_repeat_ngram_size,
                bad_words_ids: own.bad_words_ids.clone(),
                begin_suppress_tokens: own.begin_suppress_tokens.clone(),
                forced_bos_token_id: own.forced_bos_token_id,
                forced_eos_token_id: own.forced_eos_token_id.clone(),
                ..config
            };
        }
        (config != GenerationConfig::default()).then(|| Self {
            config: Arc::new(config),
            end_tokens: card.end_tokens.as_slice().into(),
            tokens: prompt.into(),
            prompt_length: prompt.len(),
            max_tokens: params.max_tokens,
        })
    }

    pub fn record(&mut self, token: u32) {
        self.tokens.push(token);
    }

    /// In the order of transformers' logits processors.
    pub fn apply(&self, logits: &mut [f32]) {
        let config = &*self.config;
        let written = self.tokens.len() - self.prompt_length;
        if let Some(size) = config.no_repeat_ngram_size {
            for run in self.tokens.windows(size) {
                self.ban_completion(run, logits);
            }
        }
        for run in &config.bad_words_ids {
            if !matches!(run[..], [token] if self.end_tokens.contains(&token)) {
                self.ban_completion(run, logits);
            }
        }
        let least = config.min_new_tokens.or(config
            .min_length
            .map(|length| length.saturating_sub(self.prompt_length)));
        if least.is_some_and(|least| written < least) {
            ban(&self.end_tokens, logits);
        }

        let first = config
            .forced_bos_token_id
            .filter(|_| self.prompt_length == 1);
        if written == 0 {
            force(first.as_slice(), logits);
        }
        if self.max_tokens == Some(written + 1) {
            force(&config.forced_eos_token_id, logits);
        }
        ban(&config.suppress_tokens, logits);
        if written == usize::from(first.is_some()) {
            ban(&config.begin_suppress_tokens, logits);
        }
    }

    /// Bans the last token of `run` if the others have just come.
    fn ban_completion(&self, run: &[u32], logits: &mut [f32]) {
        if let Some((&last, start)) = run.split_last()
            && self.tokens.ends_with(start)
        {
            ban(&[last], logits);
        }
    }
}

fn set(tokens: &[u32], value: f32, logits: &mut [f32]) {
    for &token in tokens {
        if let Some(logit) = logits.get_mut(token as usize) {
            *logit = value;
        }
    }
}

fn ban(tokens: &[u32], logits: &mut [f32]) {
    set(tokens, f32::NEG_INFINITY, logits);
}

/// Leaves only `tokens`, if there are any.
fn force(tokens: &[u32], logits: &mut [f32]) {
    if !tokens.is_empty() {
        logits.fill(f32::NEG_INFINITY);
        set(tokens, 0.0, logits);
    }
}
