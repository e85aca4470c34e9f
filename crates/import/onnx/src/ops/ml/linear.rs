//! Linear models.

use schwann_ir::{DType, Dim, Expr};

use super::scores::{self, Transform};
use super::{floats, samples};
use crate::error::{Outcome, ensure};
use crate::node::{Node, missing};

pub fn regressor<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let targets = node.int("targets", 1)?;
    ensure!(targets > 0, "`targets` cannot be {targets}");
    Ok(Transform::of(node)?.apply(weighted_sums(node, targets.into())?))
}

pub fn classifier<'g>(node: &Node<'_, 'g>) -> Outcome<Vec<Expr<'g>>> {
    // It tells how the model was trained.
    node.allow(&["multi_class"]);
    let labels = scores::labels(node, "classlabels_ints")?;
    let sums = weighted_sums(node, labels.len().into())?;
    Ok(vec![
        scores::best_label(node, labels, sums),
        Transform::of(node)?.apply(sums),
    ])
}

fn weighted_sums<'g>(node: &Node<'_, 'g>, targets: Dim) -> Outcome<Expr<'g>> {
    let coefficients = floats(node, "coefficients")?.ok_or_else(|| missing("coefficients"))?;
    let rows = coefficients.reshape(&[targets.clone(), coefficients.dim(0).floor_div(&targets)]);
    let sums = samples(node)?
        .cast(DType::F32)
        .matmul(rows.transpose_matrix());
    Ok(
        floats(node, "intercepts")?
            .map_or(sums, |intercepts| sums + intercepts.reshape(&[targets])),
    )
}
