//! Limits on types, far above real models. They bound the work for each node, and `docs/limits.md`
//! states them.

use crate::types::ensure;
use crate::{Dim, List, TypeError};

/// The largest rank of a tensor.
pub const MAX_RANK: usize = 32;

/// The most elements that the fixed axes of a tensor may span. It leaves room to compute with
/// strides in 64 bits.
const MAX_ELEMENTS: u64 = 1 << 48;

/// The most symbols and function calls in a symbolic dim. Some operators double their number.
const MAX_COMPLEXITY: usize = 10_000;

/// How deeply the function calls in a symbolic dim may nest, since all work on a dim recurses.
pub(crate) const MAX_DIM_DEPTH: usize = 100;

/// The most terms that a product of sizes is multiplied out to. Each sum among the factors may
/// double them.
pub(crate) const MAX_TERMS: usize = 1 << 14;

/// The most nodes in one graph. An operator of a few bytes may stand for thousands.
pub(crate) const MAX_NODES: usize = 1_000_000;

const TOO_LONG: &str =
    "the expression for a size has grown too long; export the model with fixed sizes";

pub(crate) fn check_dim(size: &Dim) -> Result<(), TypeError> {
    ensure!(
        size.complexity() <= MAX_COMPLEXITY && size.depth() <= MAX_DIM_DEPTH,
        "{TOO_LONG}"
    );
    Ok(())
}

/// Checks that a tensor may have this shape.
pub(crate) fn check_shape(shape: &[Dim]) -> Result<(), TypeError> {
    ensure!(
        shape.len() <= MAX_RANK,
        "a tensor may have at most {MAX_RANK} axes, not {}",
        shape.len()
    );
    shape.iter().try_for_each(check_dim)?;
    ensure!(
        shape
            .iter()
            .map(Dim::term_count)
            .fold(1, usize::saturating_mul)
            <= MAX_TERMS,
        "{TOO_LONG}"
    );
    let fixed = || shape.iter().filter_map(Dim::as_const);
    ensure!(
        fixed().all(|size| size >= 0),
        "the shape {} has a negative size",
        List(shape)
    );
    // An empty axis counts as one: the others still have strides.
    let elements = fixed()
        .map(|size| size.max(1) as u64)
        .fold(1, u64::saturating_mul);
    ensure!(
        elements <= MAX_ELEMENTS,
        "the shape {} is too large: it spans more than 2^48 elements",
        List(shape)
    );
    let is_saturated = shape.iter().any(|size| size.magnitude() >= i64::MAX as u64);
    ensure!(
        !is_saturated,
        "the shape {} is too large: its sizes overflow 64 bits",
        List(shape)
    );
    Ok(())
}
