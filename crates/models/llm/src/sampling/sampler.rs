//! Picks one token from a row of logits: the likeliest, or a random one.

use std::f32::consts::LN_2;
use std::hash::{BuildHasher, RandomState};

use fastrand::Rng;

use super::Scores;
use super::head::{Draws, MAX_TOP_K, Method};
use super::scores::NEGLIGIBLE;
use crate::{Error, Logprob, SamplingParams};

/// Applies temperature, top-k, top-p and min-p in that order, as transformers does. Tokens with
/// equal logits are kept or dropped together.
#[derive(Clone)]
pub struct Sampler {
    /// `None` for greedy decoding.
    temperature: Option<f32>,
    top_k: Option<usize>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    random: Rng,
}

impl Sampler {
    pub(crate) fn new(params: &SamplingParams) -> Self {
        // The hasher's keys come from the system. A forked child inherits them, so the process id
        // is mixed in.
        let fresh = || RandomState::new().hash_one(std::process::id());
        Self {
            temperature: params.sampling_temperature(),
            top_k: params.top_k.filter(|&count| count < usize::MAX),
            top_p: params.top_p.filter(|&top_p| top_p < 1.0),
            min_p: params.min_p,
            random: Rng::with_seed(params.seed.unwrap_or_else(fresh)),
        }
    }

    /// A sampler with the same parameters and an independent random stream.
    pub(crate) fn split(&mut self) -> Self {
        Self {
            random: self.random.fork(),
            ..*self
        }
    }

    pub(crate) fn sample(&mut self, logits: &[f32]) -> Result<u32, Error> {
        let scores = Scores::new(logits)?;
        let Some(temperature) = self.temperature else {
            return Ok(scores.argmax());
        };
        let top_k_floor = self
            .top_k
            .map_or(f32::MIN, |count| scores.floor_of_top(count));
        let floor = self.min_p.map_or(top_k_floor, |min_p| {
            top_k_floor.max(scores.max() + temperature * min_p.ln())
        });
        let mut weights = scores.weigh(temperature, floor);
        if self.top_p.is_none() {
            return Ok(weights.token_at(self.quantile()));
        }
        let total = if floor == top_k_floor {
            weights.total
        } else {
            scores.weigh(temperature, top_k_floor).total
        };
        // Rejection sampling, which needs no sort. If a token is not in the nucleus, the whole
        // nucleus is among the likelier tokens.
        loop {
            let token = weights.token_at(self.quantile());
            weights = scores.weigh(temperature, logits[token as usize].next_up());
            if self.is_in_nucleus(weights.total, total) {
                return Ok(token);
            }
        }
    }

    /// Takes the random number for one draw.
    pub(super) fn quantile(&mut self) -> f64 {
        self.random.f64()
    }

    /// Whether top-p keeps a token, given the weight of the `likelier` tokens and of all.
    pub(super) fn is_in_nucleus(&self, likelier: f64, total: f64) -> bool {
        self.top_p
            .is_none_or(|top_p| likelier < f64::from(top_p) * total)
    }

    /// How the sampling head can find the next token, if it can.
    pub(crate) fn method(&self) -> Option<Method> {
        let Some(temperature) = self.temperature else {
            return Some(Method::Greedy);
        };
        if self.top_k.is_some_and(|count| count > MAX_TOP_K) {
            return None;
        }
        let min_p_floor = self.min_p.map_or(f32::MIN, f32::ln);
        let mut ahead = self.clone();
        let draws = Draws {
            inverse_temperature: temperature.recip().min(f32::MAX),
            floor: temperature * min_p_floor.max(NEGLIGIBLE * LN_2),
            top_k: self.top_k,
            quantiles: std::array::from_fn(|_| ahead.quantile() as f32),
        };
        Some(match self.top_p {
            Some(_) => Method::Nucleus(draws),
            None => Method::Draw(draws),
        })
    }
}

/// The log-probability of `token`, and of the `top` likeliest tokens.
pub fn logprob(logits: &[f32], token: u32, top: usize) -> Result<Logprob, Error> {
    let scores = Scores::new(logits)?;
    let log_sum = scores.log_sum_exp();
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
    fn assert_distribution(params: SamplingParams, weights: [f32; 5]) {
        const SAMPLES: usize = 10_000;
        let mut logits = vec![f32::NEG_INFINITY; 5 * SPACING];
        for (logit, probability) in logits.iter_mut().step_by(SPACING).zip(PROBABILITIES) {
            *logit = probability.ln() + 7.0;
        }
        let mut sampler = Sampler::new(&SamplingParams {
            seed: Some(1),
            ..params
        });
        let mut counts = [0; 5 * SPACING];
        for _ in 0..SAMPLES {
            counts[sampler.sample(&logits).unwrap() as usize] += 1;
        }
        let counts: Vec<usize> = counts.into_iter().step_by(SPACING).collect();
        assert_eq!(counts.iter().sum::<usize>(), SAMPLES);
        for (&count, weight) in counts.iter().zip(weights) {
            let error = count as f32 / SAMPLES as f32 - weight / weights.iter().sum::<f32>();
            assert!(
                error.abs() < 0.02 && (count == 0) == (weight == 0.0),
                "{counts:?}"
            );
        }
    }

    #[test]
    fn temperature_shapes_the_distribution() {
        assert_distribution(SamplingParams::default(), PROBABILITIES);
        assert_distribution(
            SamplingParams {
                temperature: Some(0.5),
                ..Default::default()
            },
            PROBABILITIES.map(|probability| probability * probability),
        );
        assert_distribution(
            SamplingParams {
                temperature: Some(f32::MAX),
                ..Default::default()
            },
            [1.0; 5],
        );
        for temperature in [0.0, 1e-44] {
            assert_distribution(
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
        assert_distribution(
            SamplingParams {
                top_k: Some(3),
                ..Default::default()
            },
            [0.15, 0.4, 0.0, 0.3, 0.0],
        );
        assert_distribution(
            SamplingParams {
                top_k: Some(usize::MAX),
                min_p: Some(0.0),
                ..Default::default()
            },
            PROBABILITIES,
        );
        assert_distribution(
            SamplingParams {
                top_p: Some(0.8),
                ..Default::default()
            },
            [0.15, 0.4, 0.0, 0.3, 0.0],
        );
        assert_distribution(
            SamplingParams {
                top_p: Some(1e-30),
                ..Default::default()
            },
            [0.0, 1.0, 0.0, 0.0, 0.0],
        );
        assert_distribution(
            SamplingParams {
                min_p: Some(0.2),
                ..Default::default()
            },
            [0.15, 0.4, 0.0, 0.3, 0.1],
        );
        assert_distribution(
            SamplingParams {
                top_k: Some(3),
                top_p: Some(0.8),
                ..Default::default()
            },
            [0.0, 0.4, 0.0, 0.3, 0.0],
        );
        assert_distribution(
            SamplingParams {
                top_p: Some(0.5),
                min_p: Some(0.5),
                ..Default::default()
            },
            [0.0, 0.4, 0.0, 0.3, 0.0],
        );
    }
}
