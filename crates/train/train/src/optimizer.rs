//! The optimizers, as formulas.
//!
//! Whatever may change from step to step, such as the rate, is worked out beforehand and reaches
//! the graph as an input.

use schwann_ir::Expr;
use schwann_ir::ops::{BinaryFn, Comparison, UnaryFn};

/// How gradients become updates. The formulas are PyTorch's, and for LAMB timm's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Optimizer {
    /// Gradient descent.
    Sgd {
        /// The share of the earlier steps that carries over.
        momentum: f64,
        /// The share of the gradient that is left out of that sum.
        dampening: f64,
        /// Whether it looks ahead.
        nesterov: bool,
    },
    /// Adam, or AdamW.
    Adam {
        /// What carries over of the mean, and of the mean square.
        betas: [f64; 2],
        /// Added to the root of that.
        eps: f64,
        /// Whether the decay goes straight to the weights, as in AdamW, rather than into their
        /// gradients.
        decouples: bool,
    },
    /// AdamW, with each tensor's step scaled to that tensor's length.
    Lamb {
        /// As for Adam.
        betas: [f64; 2],
        /// As for Adam.
        eps: f64,
        /// Whether a tensor without decay is scaled too.
        always_adapts: bool,
        /// Whether a step is never scaled up.
        clips_trust: bool,
    },
}

/// The settings that some parameters share in one step.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Group {
    /// Theirs.
    pub optimizer: Optimizer,
    /// The learning rate.
    pub rate: f64,
    /// The weight decay.
    pub decay: f64,
    /// The number of this update, from 1.
    pub step: u64,
}

/// What of a [`Group`] the graph depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Rule {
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
        clips_trust: bool,
    },
}

pub(crate) const COEFFICIENTS: usize = 6;

/// From the last value of a moment to its next.
type Recurrence<'a, 'g> = &'a dyn Fn(Expr<'g>) -> Expr<'g>;

impl Group {
    /// The names of what the optimizer keeps for each parameter, which are PyTorch's. All start
    /// from zero.
    pub fn moments(&self) -> &'static [&'static str] {
        self.rule().moments()
    }

    pub(crate) fn rule(&self) -> Rule {
        let decays = self.decay != 0.0;
        match self.optimizer {
            Optimizer::Sgd {
                momentum, nesterov, ..
            } => Rule::Sgd {
                decays,
                has_momentum: momentum != 0.0,
                nesterov,
            },
            Optimizer::Adam { decouples, .. } => Rule::Adam {
                decays_gradient: decays && !decouples,
            },
            Optimizer::Lamb {
                always_adapts,
                clips_trust,
                ..
            } => Rule::Lamb {
                adapts: decays || always_adapts,
                clips_trust,
            },
        }
    }

    /// What [`Rule::apply`] takes.
    pub(crate) fn coefficients(&self) -> [f64; COEFFICIENTS] {
        let Self {
            rate, decay, step, ..
        } = *self;
        // The corrections for starting from zero move out of the formula for each element.
        let adaptive = |[first, second]: [f64; 2], eps: f64| {
            let root = (1.0 - second.powf(step as f64)).sqrt();
            [
                1.0 - first,
                1.0 - second,
                eps * root,
                root / (1.0 - first.powf(step as f64)),
            ]
        };
        match self.optimizer {
            Optimizer::Sgd {
                momentum,
                dampening,
                ..
            } => [
                rate,
                decay,
                momentum,
                if step == 1 { 1.0 } else { 1.0 - dampening },
                0.0,
                0.0,
            ],
            Optimizer::Adam {
                betas,
                eps,
                decouples,
            } => {
                let [first, second, eps, correction] = adaptive(betas, eps);
                [
                    rate * correction,
                    if decouples { rate * decay } else { decay },
                    first,
                    second,
                    eps,
                    0.0,
                ]
            }
            Optimizer::Lamb { betas, eps, .. } => {
                let [first, second, eps, correction] = adaptive(betas, eps);
                [rate, decay, first, second, eps, correction]
            }
        }
    }
}

impl Rule {
    pub fn moments(self) -> &'static [&'static str] {
        match self {
            Self::Sgd {
                has_momentum: false,
                ..
            } => &[],
            Self::Sgd { .. } => &["momentum_buffer"],
            Self::Adam { .. } | Self::Lamb { .. } => &["exp_avg", "exp_avg_sq"],
        }
    }

    /// The next value of `weight`. `advance` is given the place of a moment and its recurrence, and
    /// returns its next value. `length` is that of a tensor of which this rank may have only a
    /// part.
    pub fn apply<'g>(
        self,
        [weight, gradient]: [Expr<'g>; 2],
        [rate, decay, first, second, eps, correction]: [Expr<'g>; COEFFICIENTS],
        length: &dyn Fn(Expr<'g>) -> Expr<'g>,
        advance: &mut dyn FnMut(usize, Recurrence<'_, 'g>) -> Expr<'g>,
    ) -> Expr<'g> {
        let mut adaptive = |g: Expr<'g>| {
            let mean = advance(0, &|mean| mean + (g - mean) * first);
            mean / (advance(1, &|square| square + (g * g - square) * second).unary(UnaryFn::Sqrt)
                + eps)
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
                    let velocity = advance(0, &|velocity| velocity * first + direction * second);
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
            Self::Lamb {
                adapts,
                clips_trust,
            } => {
                let direction = adaptive(gradient) * correction + weight * decay;
                if !adapts {
                    return weight - direction * rate;
                }
                let [own, step] = [weight, direction].map(length);
                let [one, zero] = [1.0, 0.0].map(|value| weight.scalar(value));
                let has_both = zero
                    .compare(Comparison::Less, own)
                    .binary(BinaryFn::And, zero.compare(Comparison::Less, step));
                let trust = has_both.select(own / step, one);
                weight - direction * (rate * if clips_trust { trust.min(one) } else { trust })
            }
        }
    }
}
