//! From logits to a token.

mod bans;
mod penalties;
mod scores;

use std::hash::{BuildHasher, RandomState};

use fastrand::Rng;

use crate::{Error, Logprob, SamplingParams};

pub use bans::Bans;
pub use penalties::Penalties;
pub use scores::Scores;

/// Filters as transformers does: by temperature, then top-k, top-p and min-p. Equal logits stay or
/// go together.
#[derive(Clone)]
pub struct Sampler {
    temperature: Option<f32>,
    top_k: Option<usize>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    random: Rng,
}

impl Sampler {
    pub fn new(params: &SamplingParams) -> Self {
        // The hasher's keys come from the system. A forked child inherits them, so it mixes in what
        // sets it apart.
        let fresh = || RandomState::new().hash_one(std::process::id());
        Self {
            temperature: params.sampling_temperature(),
            top_k: params.top_k.filter(|&count| count < usize::MAX),
            top_p: params.top_p.filter(|&share| share < 1.0),
            min_p: params.min_p,
            random: Rng::with_seed(params.seed.unwrap_or_else(fresh)),
        }
    }

    /// One whose draws are independent of all others that are split off.
    pub fn split(&mut self) -> Self {
        Self {
            random: self.random.fork(),
            ..*self
        }
    }

    pub fn choose(&mut self, logits: &[f32]) -> Result<u32, Error> {
        let scores = Scores::new(logits)?;
        let Some(temperature) = self.temperature else {
            return Ok(scores.likeliest());
        };
        let top_floor = self
            .top_k
            .map_or(f32::MIN, |count| scores.floor_of_top(count));
        let floor = self.min_p.map_or(top_floor, |share| {
            top_floor.max(scores.peak() + temperature * share.ln())
        });
        let mut weights = scores.weigh(temperature, floor);
        let Some(share) = self.top_p else {
            return Ok(weights.token_at(self.random.f64()));
        };
        let total = if floor == top_floor {
            weights.total
        } else {
            scores.weigh(temperature, top_floor).total
        };
        // A token is in the nucleus if the likelier ones do not fill it. If it is not, all that is
        // in it is among them.
        loop {
            let token = weights.token_at(self.random.f64());
            weights = scores.weigh(temperature, logits[token as usize].next_up());
            if weights.total < f64::from(share) * total {
                return Ok(token);
            }
        }
    }
}

pub fn logprob(logits: &[f32], token: u32, top: usize) -> Result<Logprob, Error> {
    let scores = Scores::new(logits)?;
    let log_sum = scores.log_sum();
    let top = scores
        .top(top)
        .into_iter()
        .map(|(token, logit)| (token, logit - log_sum))
        .collect();
    Ok(Logprob {
        logprob: logits[token as usize] - log_sum,
        top,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const PROBABILITIES: [f32; 5] = [0.15, 0.4, 0.05, 0.3, 0.1];
    /// Puts each of the five in a block of its own.
    const SPACING: usize = 130;

    #[track_caller]
    fn assert_draws(params: SamplingParams, weights: [f32; 5]) {
        const DRAWS: usize = 10_000;
        let mut logits = vec![f32::NEG_INFINITY; 5 * SPACING];
        for (logit, share) in logits.iter_mut().step_by(SPACING).zip(PROBABILITIES) {
            *logit = share.ln() + 7.0;
        }
        let mut sampler = Sampler::new(&SamplingParams {
            seed: Some(1),
            ..params
        });
        let mut counts = [0; 5 * SPACING];
        for _ in 0..DRAWS {
            counts[sampler.choose(&logits).unwrap() as usize] += 1;
        }
        let counts: Vec<usize> = counts.into_iter().step_by(SPACING).collect();
        assert_eq!(counts.iter().sum::<usize>(), DRAWS);
        for (&count, weight) in counts.iter().zip(weights) {
            let error = count as f32 / DRAWS as f32 - weight / weights.iter().sum::<f32>();
            assert!(
                error.abs() < 0.02 && (count == 0) == (weight == 0.0),
                "{counts:?}"
            );
        }
    }

    #[test]
    fn temperature_shapes_the_distribution() {
        assert_draws(SamplingParams::default(), PROBABILITIES);
        assert_draws(
            SamplingParams {
                temperature: Some(0.5),
                ..Default::default()
            },
            PROBABILITIES.map(|share| share * share),
        );
        assert_draws(
            SamplingParams {
                temperature: Some(f32::MAX),
                ..Default::default()
            },
            [1.0; 5],
        );
        for temperature in [0.0, 1e-44] {
            assert_draws(
                SamplingParams {
                    temperature: Some(temperature),
                    ..Default::default()
                },
                [0.0, 1.0, 0.0, 0.0, 0.0],
            );
        }
    }

    #[test]
    fn filters_apply_in_order() {
        assert_draws(
            SamplingParams {
                top_k: Some(3),
                ..Default::default()
            },
            [0.15, 0.4, 0.0, 0.3, 0.0],
        );
        assert_draws(
            SamplingParams {
                top_k: Some(usize::MAX),
                min_p: Some(0.0),
                ..Default::default()
            },
            PROBABILITIES,
        );
        assert_draws(
            SamplingParams {
                top_p: Some(0.8),
                ..Default::default()
            },
            [0.15, 0.4, 0.0, 0.3, 0.0],
        );
        assert_draws(
            SamplingParams {
                top_p: Some(1e-30),
                ..Default::default()
            },
            [0.0, 1.0, 0.0, 0.0, 0.0],
        );
        assert_draws(
            SamplingParams {
                min_p: Some(0.2),
                ..Default::default()
            },
            [0.15, 0.4, 0.0, 0.3, 0.1],
        );
        assert_draws(
            SamplingParams {
                top_k: Some(3),
                top_p: Some(0.8),
                ..Default::default()
            },
            [0.0, 0.4, 0.0, 0.3, 0.0],
        );
        assert_draws(
            SamplingParams {
                top_p: Some(0.5),
                min_p: Some(0.5),
                ..Default::default()
            },
            [0.0, 0.4, 0.0, 0.3, 0.0],
        );
    }
}
