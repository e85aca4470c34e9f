//! The settings that decide the result of a run, besides its model and its data.

use std::f64::consts::PI;

use schwann_compiler::Format;
use serde::{Serialize, Serializer};

use crate::{Optimizer, ParamGroup};

/// The optimizer of a fine-tuning run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum OptimizerKind {
    /// AdamW, with PyTorch's default betas and epsilon.
    AdamW,
    /// SGD, with a momentum of 0.9.
    Sgd,
    /// LAMB, with timm's default betas and epsilon.
    Lamb,
}

/// How the learning rate changes after the warm-up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Schedule {
    /// It falls linearly to zero.
    Linear,
    /// It falls to zero along half a period of a cosine.
    Cosine,
    /// It stays at its peak.
    Constant,
}

/// The hyperparameters of a run. They are stored under the names of their command-line options, and
/// a resumed run must have the same.
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct Hyperparameters {
    /// The number of passes over the examples.
    pub epochs: usize,
    /// The examples in a batch, over all data-parallel ranks.
    pub batch_size: usize,
    /// The batches in one update.
    pub accumulation: usize,
    /// The optimizer.
    pub optimizer: OptimizerKind,
    /// The peak learning rate.
    pub learning_rate: f64,
    /// How the learning rate changes after the warm-up.
    pub schedule: Schedule,
    /// The updates over which the learning rate rises.
    pub warmup: usize,
    /// The weight decay of matrices and filters. Biases and norms have none.
    pub weight_decay: f64,
    /// The limit that the global gradient norm is clipped to.
    pub max_grad_norm: Option<f64>,
    /// Weights whose names begin with one of these prefixes are not trained.
    pub freeze: Vec<String>,
    /// The seed of new weights, the order of the examples, and dropout.
    pub seed: u64,
    /// The format that matmul operands are rounded to.
    #[serde(serialize_with = "format_name")]
    pub auto_cast_type: Format,
}

fn format_name<S: Serializer>(format: &Format, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(format.name())
}

impl Default for Hyperparameters {
    fn default() -> Self {
        Self {
            epochs: 3,
            batch_size: 8,
            accumulation: 1,
            optimizer: OptimizerKind::AdamW,
            learning_rate: 5e-5,
            schedule: Schedule::Linear,
            warmup: 0,
            weight_decay: 0.01,
            max_grad_norm: Some(1.0),
            freeze: Vec::new(),
            seed: 0,
            auto_cast_type: Format::default(),
        }
    }
}

impl Hyperparameters {
    /// The learning rate of update `step` of `steps`, counted from 1.
    pub(crate) fn learning_rate_at(&self, step: usize, steps: usize) -> f64 {
        let progress = (step - 1).saturating_sub(self.warmup) as f64
            / steps.saturating_sub(self.warmup).max(1) as f64;
        let fraction = match self.schedule {
            _ if step <= self.warmup => step as f64 / self.warmup as f64,
            Schedule::Linear => 1.0 - progress,
            Schedule::Cosine => (1.0 + (PI * progress).cos()) / 2.0,
            Schedule::Constant => 1.0,
        };
        self.learning_rate * fraction
    }

    /// The parameter groups of update `step` of `steps`: first the weights that decay, then the
    /// others.
    pub(crate) fn groups(&self, step: usize, steps: usize) -> [ParamGroup; 2] {
        let optimizer = match self.optimizer {
            OptimizerKind::AdamW => Optimizer::Adam {
                betas: [0.9, 0.999],
                eps: 1e-8,
                decoupled_weight_decay: true,
            },
            OptimizerKind::Sgd => Optimizer::Sgd {
                momentum: 0.9,
                dampening: 0.0,
                nesterov: false,
            },
            OptimizerKind::Lamb => Optimizer::Lamb {
                betas: [0.9, 0.999],
                eps: 1e-6,
                always_adapt: false,
                trust_clip: false,
            },
        };
        [self.weight_decay, 0.0].map(|weight_decay| ParamGroup {
            optimizer,
            learning_rate: self.learning_rate_at(step, steps),
            weight_decay,
            step: step as u64,
        })
    }
}
