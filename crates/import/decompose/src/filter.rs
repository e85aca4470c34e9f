//! The filters that interpolate between the entries of an axis.

use schwann_ir::ops::{Comparison, UnaryFn};
use schwann_ir::{DType, Dim, Expr};

/// The usual slope of the cubic filter at a distance of 1.
pub const CUBIC_SLOPE: f32 = -0.75;

/// How the weight of an entry falls with its distance.
#[derive(Clone, Copy)]
pub enum Filter {
    /// Along a straight line.
    Linear,
    /// Keys' cubic convolution.
    Cubic {
        /// The slope at a distance of 1, which is Keys' parameter `a`.
        slope: f64,
    },
}

impl Filter {
    /// The radius of the filter's support.
    pub fn radius(self) -> i64 {
        match self {
            Self::Linear => 1,
            Self::Cubic { .. } => 2,
        }
    }

    /// The weight of an entry that lies at a signed `offset` from the sampled position.
    pub fn weight(self, offset: Expr<'_>) -> Expr<'_> {
        let distance = offset
            .unary(UnaryFn::Abs)
            .min(offset.scalar(self.radius() as f64));
        match self {
            Self::Linear => -distance + 1.0,
            Self::Cubic { slope } => {
                let near = (distance * (slope + 2.0) - (slope + 3.0)) * distance * distance + 1.0;
                let far = (((distance - 5.0) * distance + 8.0) * distance - 4.0) * slope;
                distance
                    .compare(Comparison::Less, distance.scalar(1.0))
                    .select(near, far)
            }
        }
    }
}

/// The `radius` whole numbers on each side of every position, along a new last axis, and their
/// offsets from it.
pub fn neighbours<'g>(positions: Expr<'g>, radius: &Dim) -> (Expr<'g>, Expr<'g>) {
    let builder = positions.builder();
    let positions = positions.unsqueeze(positions.rank());
    let steps = (builder.iota(&(radius + radius)) - builder.size(&(radius - &Dim::ONE)))
        .cast(positions.dtype());
    let below = positions.unary(UnaryFn::Floor);
    (below + steps, steps - (positions - below))
}

/// Moves positions beyond the ends of an axis of `size` to those ends.
pub fn clamp<'g>(positions: Expr<'g>, size: &Dim) -> Expr<'g> {
    let last = positions
        .builder()
        .size(&(size - &Dim::ONE))
        .cast(positions.dtype());
    positions.min(last).max(positions.scalar(0.0))
}

/// The float type in which elements of `dtype` are interpolated.
pub fn interpolation_type(dtype: DType) -> DType {
    if dtype == DType::F32 || dtype.size() < 4 {
        DType::F32
    } else {
        DType::F64
    }
}
