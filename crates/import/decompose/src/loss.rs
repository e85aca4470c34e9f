//! Losses.

use schwann_ir::ops::{Comparison, CrossEntropy};
use schwann_ir::{DType, Expr};

use crate::index::non_negative;

/// The cross-entropy of each row of `logits`, along the last axis, and whether that row counts. The
/// `labels` lack that axis. A row whose label is `ignored` has no loss; any other label outside the
/// classes fails.
pub fn cross_entropy<'g>(logits: Expr<'g>, labels: Expr<'g>, ignored: i64) -> Losses<'g> {
    let builder = logits.builder();
    let labels = labels.cast(DType::I64);
    let is_ignored = labels.compare(Comparison::Equal, builder.size(&ignored.into()));
    let labels = is_ignored.select(labels.scalar(0.0), non_negative(labels));
    let each = builder
        .apply(CrossEntropy {}, &[logits, labels.unsqueeze(labels.rank())])
        .reshape(&labels.shape());
    Losses {
        each: is_ignored.select(each.scalar(0.0), each),
        is_ignored,
        labels,
    }
}

/// What [`cross_entropy`] gives, all in the shape of the labels.
pub struct Losses<'g> {
    /// The loss of each row.
    pub each: Expr<'g>,
    /// Whether the row's label is the ignored one.
    pub is_ignored: Expr<'g>,
    /// The label of each row; 0 for an ignored row.
    pub labels: Expr<'g>,
}

impl<'g> Losses<'g> {
    /// One for each row that counts, and zero for the others.
    pub fn counts(&self) -> Expr<'g> {
        self.is_ignored
            .select(self.each.scalar(0.0), self.each.scalar(1.0))
    }
}
