//! Repetition, presence and frequency penalties, followed by the model's [`Bans`].

use std::collections::HashMap;

use super::Bans;
use crate::SamplingParams;

#[derive(Clone)]
pub struct Penalties {
    repetition: f32,
    presence: f32,
    frequency: f32,
    /// How often each token is in the output. Those that are only in the prompt have 0.
    counts: HashMap<u32, u32>,
    bans: Option<Bans>,
}

impl Penalties {
    /// `None` if no logit would change.
    pub fn new(params: &SamplingParams, prompt: &[u32], bans: Option<Bans>) -> Option<Self> {
        let repetition = params.repetition_penalty.unwrap_or(1.0);
        let presence = params.presence_penalty.unwrap_or(0.0);
        let frequency = params.frequency_penalty.unwrap_or(0.0);
        if repetition == 1.0 && presence == 0.0 && frequency == 0.0 && bans.is_none() {
            return None;
        }
        Some(Self {
            repetition,
            presence,
            frequency,
            counts: prompt.iter().map(|&token| (token, 0)).collect(),
            bans,
        })
    }

    pub fn record(&mut self, token: u32) {
        *self.counts.entry(token).or_default() += 1;
        if let Some(bans) = &mut self.bans {
            bans.record(token);
        }
    }

    pub fn apply(&self, logits: &mut [f32]) {
        for (&token, &count) in &self.counts {
            let Some(logit) = logits.get_mut(token as usize) else {
                continue;
            };
            let scaled = if *logit < 0.0 {
                *logit * self.repetition
            } else {
                *logit / self.repetition
            };
            *logit = if count == 0 {
                scaled
            } else {
                scaled - self.presence - self.frequency * count as f32
            };
        }
        if let Some(bans) = &self.bans {
            bans.apply(logits);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_repetition_looks_at_the_prompt() {
        let params = SamplingParams {
            repetition_penalty: Some(2.0),
            presence_penalty: Some(0.5),
            frequency_penalty: Some(0.25),
            ..Default::default()
        };
        let mut penalties = Penalties::new(&params, &[0, 1], None).unwrap();
        for token in [2, 3, 3] {
            penalties.record(token);
        }
        let mut logits = [4.0, -4.0, 4.0, 4.0, 4.0];
        penalties.apply(&mut logits);
        assert_eq!(logits, [2.0, -8.0, 1.25, 1.0, 4.0]);
    }
}
