//! The optimizers' update rules, as graph expressions.
//!
//! Whatever may change from step to step, such as the learning rate, is computed outside the graph
//! and is one of its inputs. So a scheduler causes no recompilation.

use schwann_ir::Expr;
use schwann_ir::ops::{BinaryFn, Comparison, UnaryFn};

/// How gradients become updates. The rules and the names of their settings are PyTorch's, and for
/// LAMB timm's.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Optimizer {
    /// Stochastic gradient descent.
    Sgd {
        /// The fraction of the momentum buffer that carries over to the next step.
        momentum: f64,
        /// The fraction of the gradient that is left out of the momentum buffer.
        dampening: f64,
        /// Whether the momentum is Nesterov's.
        nesterov: bool,
    },
    /// Adam or AdamW.
    Adam {
        /// The decay rates of the gradient's running mean and running mean square.
        betas: [f64; 2],
        /// Added to the root of the mean square.
        eps: f64,
        /// Whether weight decay applies to the weights directly, as in AdamW, and not through their
        /// gradients.
        decoupled_weight_decay: bool,
    },
    /// LAMB: AdamW with each tensor's update scaled by the trust ratio, which is the norm of the
    /// tensor over the norm of the update.
    Lamb {
        /// The decay rates of the gradient's running mean and running mean square.
        betas: [f64; 2],
        /// Added to the root of the mean square.
        eps: f64,
        /// Whether the trust ratio also applies to tensors without weight decay.
        always_adapt: bool,
        /// Whether the trust ratio is at most 1.
        trust_clip: bool,
    },
}

/// The optimizer's settings for one group of parameters in one update.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ParamGroup {
    /// The update rule.
    pub optimizer: Optimizer,
    /// The learning rate.
    pub learning_rate: f64,
    /// The weight decay.
    pub weight_decay: f64,
    /// The number of this update, counted from 1.
    pub step: u64,
}

/// The part of a [`ParamGroup`] that decides the structure of the graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum UpdateRule {
    Sgd {
        decays: bool,
        has_momentum: bool,
        nesterov: bool,
    },
    Adam {
        decays_gradient: bool,
    },
    Lamb {
        adapts: bool,
        trust_clip: bool,
    },
}

/// The part of a [`ParamGroup`] that is an input of the graph: as numbers, or as the expressions
/// that read them.
#[derive(Clone, Copy, Default)]
pub(crate) struct Coefficients<T> {
    rate: T,
    decay: T,
    /// SGD's momentum; or `1 - beta1`.
    first: T,
    /// The gradient's weight in SGD's momentum buffer; or `1 - beta2`.
    second: T,
    eps: T,
    /// LAMB's bias correction. Adam's is folded into `rate`.
    correction: T,
}

/// The number of fields of [`Coefficients`].
pub(crate) const COEFFICIENTS: usize = 6;

impl<T> Coefficients<T> {
    pub fn from_array([rate, decay, first, second, eps, correction]: [T; COEFFICIENTS]) -> Self {
        Self {
            rate,
            decay,
            first,
            second,
            eps,
            correction,
        }
    }

    pub fn into_array(self) -> [T; COEFFICIENTS] {
        [
            self.rate,
            self.decay,
            self.first,
            self.second,
            self.eps,
            self.correction,
        ]
    }
}

/// What an [`UpdateRule`] needs from the step that it is built into.
pub(crate) trait OptimizerState<'g> {
    /// Replaces the parameter's `moment` by `next` of its last value, and returns the new value.
    fn advance(&self, moment: &str, next: impl FnOnce(Expr<'g>) -> Expr<'g>) -> Expr<'g>;

    /// The L2 norm of the tensor of which `x` is this rank's shard.
    fn norm(&self, x: Expr<'g>) -> Expr<'g>;
}

// The names of the moments are PyTorch's, and are stored in checkpoints. All start from zero.
const MOMENTUM_BUFFER: &str = "momentum_buffer";
const EXP_AVG: &str = "exp_avg";
const EXP_AVG_SQ: &str = "exp_avg_sq";

impl ParamGroup {
    pub(crate) fn rule(&self) -> UpdateRule {
        let decays = self.weight_decay != 0.0;
        match self.optimizer {
            Optimizer::Sgd {
                momentum, nesterov, ..
            } => UpdateRule::Sgd {
                decays,
                has_momentum: momentum != 0.0,
                nesterov,
            },
            Optimizer::Adam {
                decoupled_weight_decay,
                ..
            } => UpdateRule::Adam {
                decays_gradient: decays && !decoupled_weight_decay,
            },
            Optimizer::Lamb {
                always_adapt,
                trust_clip,
                ..
            } => UpdateRule::Lamb {
                adapts: decays || always_adapt,
                trust_clip,
            },
        }
    }

    pub(crate) fn coefficients(&self) -> Coefficients<f64> {
        match self.optimizer {
            Optimizer::Sgd {
                momentum,
                dampening,
                ..
            } => Coefficients {
                rate: self.learning_rate,
                decay: self.weight_decay,
                first: momentum,
                second: if self.step == 1 { 1.0 } else { 1.0 - dampening },
                ..Coefficients::default()
            },
            Optimizer::Adam {
                betas,
                eps,
                decoupled_weight_decay,
            } => {
                let mut coefficients = self.adaptive_coefficients(betas, eps);
                coefficients.rate *= std::mem::take(&mut coefficients.correction);
                if decoupled_weight_decay {
                    coefficients.decay *= self.learning_rate;
                }
                coefficients
            }
            Optimizer::Lamb { betas, eps, .. } => self.adaptive_coefficients(betas, eps),
        }
    }

    /// Folds both bias corrections into scalars, so that the graph does not apply them to each
    /// element.
    fn adaptive_coefficients(&self, [beta1, beta2]: [f64; 2], eps: f64) -> Coefficients<f64> {
        let root = (1.0 - beta2.powf(self.step as f64)).sqrt();
        Coefficients {
            rate: self.learning_rate,
            decay: self.weight_decay,
            first: 1.0 - beta1,
            second: 1.0 - beta2,
            eps: eps * root,
            correction: root / (1.0 - beta1.powf(self.step as f64)),
        }
    }
}

impl UpdateRule {
    /// Builds the next value of `weight`, and advances its moments in `state`.
    pub fn apply<'g>(
        self,
        weight: Expr<'g>,
        gradient: Expr<'g>,
        coefficients: Coefficients<Expr<'g>>,
        state: &impl OptimizerState<'g>,
    ) -> Expr<'g> {
        let Coefficients {
            rate,
            decay,
            first,
            second,
            eps,
            correction,
        } = coefficients;
        let adaptive = |g: Expr<'g>| {
            let mean = state.advance(EXP_AVG, |mean| mean + (g - mean) * first);
            let square = state.advance(EXP_AVG_SQ, |square| square + (g * g - square) * second);
            mean / (square.unary(UnaryFn::Sqrt) + eps)
        };
        match self {
            Self::Sgd {
                decays,
                has_momentum,
                nesterov,
            } => {
                let mut direction = if decays {
                    gradient + weight * decay
                } else {
                    gradient
                };
                if has_momentum {
                    let velocity = state.advance(MOMENTUM_BUFFER, |velocity| {
                        velocity * first + direction * second
                    });
                    direction = if nesterov {
                        direction + velocity * first
                    } else {
                        velocity
                    };
                }
                weight - direction * rate
            }
            Self::Adam {
                decays_gradient: true,
            } => weight - adaptive(gradient + weight * decay) * rate,
            Self::Adam {
                decays_gradient: false,
            } => weight * (-decay + 1.0) - adaptive(gradient) * rate,
            Self::Lamb { adapts, trust_clip } => {
                let direction = adaptive(gradient) * correction + weight * decay;
                if !adapts {
                    return weight - direction * rate;
                }
                let weight_norm = state.norm(weight);
                let update_norm = state.norm(direction);
                let one = weight.scalar(1.0);
                let zero = weight.scalar(0.0);
                let has_both = zero
                    .compare(Comparison::Less, weight_norm)
                    .binary(BinaryFn::And, zero.compare(Comparison::Less, update_norm));
                let mut trust = has_both.select(weight_norm / update_norm, one);
                if trust_clip {
                    trust = trust.min(one);
                }
                weight - direction * (rate * trust)
            }
        }
    }
}
