//! What decides the result of a run, besides its model and its data.

use std::f64::consts::PI;

use crate::{Group, Optimizer};
use serde::Serialize;

/// The optimizer.
#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Method {
    /// With PyTorch's betas and epsilon.
    AdamW,
    /// With a momentum of 0.9.
    Sgd,
    /// With timm's betas and epsilon.
    Lamb,
}

/// How the rate falls after its warm-up.
#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Schedule {
    /// In a straight line, to zero.
    Linear,
    /// In half a wave, to zero.
    Cosine,
    /// Not at all.
    Constant,
}

/// The fields have the names of their options. A run that is resumed must have the same.
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct Settings {
    /// The passes over the examples.
    pub epochs: usize,
    /// The examples that are computed together.
    pub batch_size: usize,
    /// The batches in one update.
    pub accumulation: usize,
    /// See there.
    pub optimizer: Method,
    /// The highest learning rate.
    pub learning_rate: f64,
    /// See there.
    pub schedule: Schedule,
    /// The updates over which the rate rises.
    pub warmup: usize,
    /// Of matrices and filters. Biases and norms have none.
    pub weight_decay: f64,
    /// The longest that the gradients may be together.
    pub max_grad_norm: Option<f64>,
    /// How the names of the weights begin that stay as they are.
    pub freeze: Vec<String>,
    /// Of new weights, the order of the examples, and dropout.
    pub seed: u64,
    /// The name of the format that products round to.
    pub auto_cast_type: &'static str,
}

impl Settings {
    /// For update `step` of `steps`, counted from 1: the group of the weights that decay, and that
    /// of the others.
    pub(crate) fn groups(&self, step: usize, steps: usize) -> [Group; 2] {
        let past = (step - 1).saturating_sub(self.warmup) as f64
            / steps.saturating_sub(self.warmup).max(1) as f64;
        let share = match self.schedule {
            _ if step <= self.warmup => step as f64 / self.warmup as f64,
            Schedule::Linear => 1.0 - past,
            Schedule::Cosine => (1.0 + (PI * past).cos()) / 2.0,
            Schedule::Constant => 1.0,
        };
        let optimizer = match self.optimizer {
            Method::AdamW => Optimizer::Adam {
                betas: [0.9, 0.999],
                eps: 1e-8,
                decouples: true,
            },
            Method::Sgd => Optimizer::Sgd {
                momentum: 0.9,
                dampening: 0.0,
                nesterov: false,
            },
            Method::Lamb => Optimizer::Lamb {
                betas: [0.9, 0.999],
                eps: 1e-6,
                always_adapts: false,
                clips_trust: false,
            },
        };
        [self.weight_decay, 0.0].map(|decay| Group {
            optimizer,
            rate: self.learning_rate * share,
            decay,
            step: step as u64,
        })
    }
}
