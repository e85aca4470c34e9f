//! What becomes of a model's scores, `[samples, targets]`: probabilities and labels.

use schwann_ir::Expr;
use schwann_ir::ops::{Comparison, Reduction, Softmax, UnaryFn};

use crate::error::Outcome;
use crate::node::Node;
use crate::ops::{reduce, vector};

#[derive(Clone, Copy, PartialEq)]
pub enum Transform {
    None,
    Softmax,
    Logistic,
    /// A softmax over the scores that are not zero.
    SoftmaxZero,
}

impl Transform {
    /// In the order of their numbers.
    pub const NAMES: [(&str, Self); 4] = [
        ("NONE", Self::None),
        ("SOFTMAX", Self::Softmax),
        ("LOGISTIC", Self::Logistic),
        ("SOFTMAX_ZERO", Self::SoftmaxZero),
    ];

    pub fn of(node: &Node<'_, '_>) -> Outcome<Self> {
        node.choice("post_transform", &Self::NAMES)
    }

    pub fn apply(self, scores: Expr<'_>) -> Expr<'_> {
        match self {
            Self::None => scores,
            Self::Softmax => scores.builder().apply(Softmax {}, &[scores]),
            Self::Logistic => scores.unary(UnaryFn::Sigmoid),
            Self::SoftmaxZero => {
                let is_zero = scores.compare(Comparison::Equal, scores.scalar(0.0));
                is_zero.select(
                    scores,
                    Self::Softmax.apply(is_zero.select(scores.scalar(f64::NEG_INFINITY), scores)),
                )
            }
        }
    }
}

/// The labels of the classes, which the attribute `name` holds.
pub fn labels<'n>(node: &Node<'n, '_>, name: &str) -> Outcome<&'n [i64]> {
    let labels = node.ints(name)?.filter(|labels| !labels.is_empty());
    labels.ok_or_else(|| {
        format!(
            "`{name}` lists no classes; labels that are strings are not supported, so use integers"
        )
    })
}

/// For each sample, the label of the first class that has the best score.
pub fn best_label<'g>(node: &Node<'_, 'g>, labels: &[i64], scores: Expr<'g>) -> Expr<'g> {
    let best = reduce::arg_extreme(scores, 1, Reduction::Max, false).reshape(&[scores.dim(0)]);
    node.table("labels", vector(labels)).gather(0, best)
}
