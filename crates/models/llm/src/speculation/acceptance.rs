//! Estimates how often draft tokens are accepted.

/// The prior counts as this many observations.
const PRIOR_WEIGHT: f32 = 4.0;
/// About so many observations are remembered, since one answer may both quote and invent.
const MEMORY: f32 = 24.0;

/// A moving average of the share of accepted tokens.
#[derive(Clone, Copy)]
pub(super) struct AcceptanceRate {
    rate: f32,
    weight: f32,
}

impl AcceptanceRate {
    pub fn new(prior: f32) -> Self {
        Self {
            rate: prior,
            weight: PRIOR_WEIGHT,
        }
    }

    pub fn get(self) -> f32 {
        self.rate
    }

    pub fn record(&mut self, is_accepted: bool) {
        self.weight = (self.weight + 1.0).min(MEMORY);
        self.rate += (f32::from(is_accepted) - self.rate) / self.weight;
    }
}

/// Whether each of the `drafted` tokens is the `actual` one, up to the first that is not. Those
/// after it followed a wrong token, so they say nothing about the drafter.
pub(super) fn outcomes(drafted: &[u32], actual: &[u32]) -> Vec<bool> {
    let mut outcomes = Vec::new();
    for (drafted, actual) in drafted.iter().zip(actual) {
        outcomes.push(drafted == actual);
        if drafted != actual {
            break;
        }
    }
    outcomes
}
