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
    /// `None` if the model bans and forces nothing. `prompt` is the decoder's input.
    pub fn new(
        model_config: &ModelConfig,
        params: &SamplingParams,
        prompt: &[u32],
    ) -> Option<Self> {
        let defaults = &model_config.generation;
        let mut config = GenerationConfig {
            suppress_tokens: defaults.suppress_tokens.clone(),
            ..GenerationConfig::default()
        };
        // These could leave no token that a schema allows.
        if params.json_schema.is_none() {
            config = GenerationConfig {
                min_new_tokens: defaults.min_new_tokens,
                min_length: defaults.min_length,
                no_repeat_ngram_size: defaults.no_repeat_ngram_size,
                bad_words_ids: defaults.bad_words_ids.clone(),
                begin_suppress_tokens: defaults.begin_suppress_tokens.clone(),
                forced_bos_token_id: defaults.forced_bos_token_id,
                forced_eos_token_id: defaults.forced_eos_token_id.clone(),
                ..config
            };
        }
        (config != GenerationConfig::default()).then(|| Self {
            config: Arc::new(config),
            end_tokens: model_config.end_tokens.as_slice().into(),
            tokens: prompt.into(),
            prompt_length: prompt.len(),
            max_tokens: params.max_tokens,
        })
    }

    pub fn record(&mut self, token: u32) {
        self.tokens.push(token);
    }

    /// Applies the rules in the order of transformers' logits processors.
    pub fn apply(&self, logits: &mut [f32]) {
        let config = &*self.config;
        let generated = self.tokens.len() - self.prompt_length;
        if let Some(size) = config.no_repeat_ngram_size {
            for ngram in self.tokens.windows(size) {
                self.ban_completion(ngram, logits);
            }
        }
        for ngram in &config.bad_words_ids {
            if !matches!(ngram[..], [token] if self.end_tokens.contains(&token)) {
                self.ban_completion(ngram, logits);
            }
        }
        let min_tokens = config.min_new_tokens.or(config
            .min_length
            .map(|length| length.saturating_sub(self.prompt_length)));
        if min_tokens.is_some_and(|min_tokens| generated < min_tokens) {
            ban(&self.end_tokens, logits);
        }

        let first = config
            .forced_bos_token_id
            .filter(|_| self.prompt_length == 1);
        if generated == 0 {
            force(first.as_slice(), logits);
        }
        if self.max_tokens == Some(generated + 1) {
            force(&config.forced_eos_token_id, logits);
        }
        ban(&config.suppress_tokens, logits);
        if generated == usize::from(first.is_some()) {
            ban(&config.begin_suppress_tokens, logits);
        }
    }

    /// Bans the last token of `ngram` if the sequence ends with its other tokens.
    fn ban_completion(&self, ngram: &[u32], logits: &mut [f32]) {
        if let Some((&last, start)) = ngram.split_last()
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
