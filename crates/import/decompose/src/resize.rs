//! Resizes, one axis after another.
//!
//! The entries to read and their weights are computed in the graph from the sizes, so these may
//! stay symbolic; where they are fixed, the plan does that work once.

use schwann_ir::ops::{Comparison, UnaryFn};
use schwann_ir::{DType, Dim, Expr};

use crate::filter::{self, Filter};
use crate::slice::part;
use crate::{axes, reduce};

/// Up to this many entries are gathered one by one, so that their weighted sum fuses into one
/// elementwise kernel.
const MAX_UNROLLED_TAPS: usize = 4;

/// How one axis changes.
pub struct AxisResize<'g> {
    /// The axis.
    pub axis: usize,
    /// Its size in the input.
    pub from: Dim,
    /// Its new size.
    pub to: Dim,
    /// A numerator and a denominator, in `f64`. `to` is `from` times their quotient, rounded.
    pub scale: [Expr<'g>; 2],
    /// The scale, if it is known to be a whole number.
    pub factor: Option<i64>,
    /// The start and the end of the part that is resized, as fractions of the axis; `None` for all
    /// of it.
    pub region: Option<[Expr<'g>; 2]>,
}

impl<'g> AxisResize<'g> {
    /// An axis of `x`, whose scale is the quotient of `ratio`.
    pub fn by_ratio(x: Expr<'g>, axis: usize, to: Dim, ratio: [&Dim; 2]) -> Self {
        let factor = ratio[0]
            .exact_div(ratio[1])
            .and_then(|factor| factor.as_const())
            .filter(|&factor| factor > 0);
        let scale = ratio.map(|term| x.builder().size(term).cast(DType::F64));
        Self {
            axis,
            from: x.dim(axis),
            to,
            scale,
            factor,
            region: None,
        }
    }

    /// An axis of `x`, whose scale may depend on data.
    pub fn by_scale(x: Expr<'g>, axis: usize, to: Dim, scale: Expr<'g>) -> Self {
        let scale = scale.cast(DType::F64);
        Self {
            axis,
            from: x.dim(axis),
            to,
            scale: [scale, scale.scalar(1.0)],
            factor: None,
            region: None,
        }
    }

    /// An upper bound on `length` divided by the scale. Rounding has added at most a half to `to`.
    fn bound_in_input(&self, length: &Dim) -> Dim {
        let halves = (&(&self.to + &self.to) - &Dim::ONE).larger(&Dim::ONE);
        (length * &(&self.from + &self.from)).floor_div(&halves) + Dim::ONE
    }
}

/// Where an entry of the result lies in the input.
#[derive(Clone, Copy, PartialEq)]
pub enum Mapping {
    /// The outer edges of the first and the last entries meet.
    HalfPixel,
    /// `HalfPixel`, centred on the middle of the axis.
    HalfPixelSymmetric,
    /// `HalfPixel`, but a lone entry lies at 0.
    PytorchHalfPixel,
    /// `HalfPixel`, but half an entry further.
    TensorFlowHalfPixel,
    /// The centres of the first and the last entries meet.
    AlignCorners,
    /// The centres of the first entries meet.
    Asymmetric,
    /// `AlignCorners`, in a region that may reach beyond the input.
    Crop,
}

/// Which of its two neighbours a fractional coordinate rounds to.
#[derive(Clone, Copy, PartialEq)]
pub enum Rounding {
    /// The nearer, or else the earlier.
    HalfDown,
    /// The nearer, or else the later.
    HalfUp,
    /// The earlier.
    Down,
    /// The later.
    Up,
    /// Up when shrinking, else down.
    ByDirection,
}

/// How an entry of the result is made.
#[derive(Clone, Copy)]
pub enum Method {
    /// It is one entry of the input.
    Nearest(Rounding),
    /// It is a weighted sum.
    Interpolate {
        /// Gives the weights.
        filter: Filter,
        /// Whether the filter widens by as much as the axis shrinks.
        antialias: bool,
        /// Whether coordinates beyond the ends have no weight, rather than repeat the end.
        excludes_outside: bool,
    },
}

/// A way to resize.
pub struct Resampler {
    /// Nearest neighbour or interpolation.
    pub method: Method,
    /// How output coordinates map to input coordinates.
    pub mapping: Mapping,
    /// The value where a region reaches beyond the input.
    pub outside: f64,
}

impl Resampler {
    /// Resizes the given axes of `x`.
    pub fn apply<'g>(&self, x: Expr<'g>, mut resizes: Vec<AxisResize<'g>>) -> Expr<'g> {
        resizes.retain(|resize| resize.factor != Some(1) || resize.region.is_some());
        // Inner axes are the most expensive to gather from, so they go before the others have
        // grown.
        resizes.sort_by_key(|resize| std::cmp::Reverse(resize.axis));
        let (repeated, sampled): (Vec<_>, Vec<_>) =
            resizes.iter().partition(|resize| self.only_repeats(resize));
        let mut result = x;
        match self.method {
            Method::Nearest(rounding) => {
                for resize in &sampled {
                    result = self.nearest(result, resize, rounding);
                }
            }
            Method::Interpolate { .. } if sampled.is_empty() => {}
            Method::Interpolate {
                filter,
                antialias,
                excludes_outside,
            } => {
                result = result.cast(filter::interpolation_type(x.dtype()));
                for resize in &sampled {
                    result = self.interpolate(result, resize, filter, antialias, excludes_outside);
                }
                if !x.dtype().is_float() {
                    result = result.unary(UnaryFn::Round);
                }
                result = result.cast(x.dtype());
            }
        }
        result = repeat(result, &repeated);
        for resize in sampled.iter().filter(|resize| resize.region.is_some()) {
            let is_inside = is_inside(self.coordinates(resize, DType::F64), &resize.from);
            result = axes::align(is_inside, resize.axis, x.rank())
                .select(result, x.scalar(self.outside));
        }
        result
    }

    /// Whether each entry of the input just appears several times in a row.
    fn only_repeats(&self, resize: &AxisResize) -> bool {
        use Mapping::*;
        use Rounding::*;
        let (Method::Nearest(rounding), Some(factor)) = (self.method, resize.factor) else {
            return false;
        };
        match (self.mapping, rounding) {
            (HalfPixel | HalfPixelSymmetric | PytorchHalfPixel, HalfDown | HalfUp) => true,
            (Asymmetric | TensorFlowHalfPixel, Down | ByDirection) => true,
            (Asymmetric, HalfDown) => factor == 2,
            _ => false,
        }
    }

    /// The coordinate in the input of each entry of the result. Dividing last keeps ties and whole
    /// numbers exact.
    fn coordinates<'g>(&self, resize: &AxisResize<'g>, dtype: DType) -> Expr<'g> {
        let AxisResize { from, to, .. } = resize;
        let [numerator, denominator] = resize.scale.map(|term| term.cast(dtype));
        let builder = numerator.builder();
        let real = |size: &Dim| builder.size(size).cast(dtype);
        let unscale = |length: Expr<'g>| length * denominator / numerator;
        let entries = builder.iota(to).cast(dtype);
        let gaps = to - &Dim::ONE;
        let centers = unscale(entries + 0.5);
        let has_gaps = || real(&gaps.smaller(&Dim::ONE));
        let last = real(&(from - &Dim::ONE));
        let divisor = real(&gaps.larger(&Dim::ONE));
        match (self.mapping, resize.region) {
            (Mapping::HalfPixel, _) => centers - 0.5,
            (Mapping::HalfPixelSymmetric, _) => {
                centers - 0.5 + (real(from) - unscale(real(to))) * 0.5
            }
            (Mapping::PytorchHalfPixel, _) => (centers - 0.5) * has_gaps(),
            (Mapping::TensorFlowHalfPixel, _) => centers,
            (Mapping::Asymmetric, _) => unscale(entries),
            (Mapping::AlignCorners, _) => entries * last / divisor,
            (Mapping::Crop, region) => {
                let [start, end] = region
                    .unwrap_or([last.scalar(0.0), last.scalar(1.0)])
                    .map(|at| at.cast(dtype));
                // A lone entry lies in the middle.
                let steps = entries + (-has_gaps() + 1.0) * 0.5;
                steps * (end - start) * last / divisor + start * last
            }
        }
    }

    /// Coordinates are computed in `f64`: here the least error could nearest another entry.
    fn nearest<'g>(&self, x: Expr<'g>, resize: &AxisResize<'g>, rounding: Rounding) -> Expr<'g> {
        let coordinates = self.coordinates(resize, DType::F64);
        let rounded = match rounding {
            Rounding::HalfDown => (coordinates - 0.5).unary(UnaryFn::Ceil),
            Rounding::HalfUp => (coordinates + 0.5).unary(UnaryFn::Floor),
            Rounding::Down => coordinates.unary(UnaryFn::Floor),
            Rounding::Up => coordinates.unary(UnaryFn::Ceil),
            Rounding::ByDirection => {
                let shrinks = resize.scale[0].compare(Comparison::Less, resize.scale[1]);
                shrinks.select(
                    coordinates.unary(UnaryFn::Ceil),
                    coordinates.unary(UnaryFn::Floor),
                )
            }
        };
        x.gather(resize.axis, filter::clamp(rounded, &resize.from))
    }

    fn interpolate<'g>(
        &self,
        x: Expr<'g>,
        resize: &AxisResize<'g>,
        filter: Filter,
        antialias: bool,
        excludes_outside: bool,
    ) -> Expr<'g> {
        let radius = Dim::from(filter.radius());
        let radius = if antialias {
            resize.bound_in_input(&radius).larger(&radius)
        } else {
            radius
        };
        let (taps, mut offsets) = filter::neighbours(self.coordinates(resize, x.dtype()), &radius);
        if antialias {
            offsets = offsets
                * (resize.scale[0] / resize.scale[1])
                    .cast(x.dtype())
                    .min(x.scalar(1.0));
        }
        let mut weights = filter.weight(offsets);
        if excludes_outside {
            weights = is_inside(taps, &resize.from).select(weights, x.scalar(0.0));
        }
        if antialias || excludes_outside {
            weights = weights / reduce::sum(weights, &[1]);
        }
        weighted_sum(x, resize.axis, filter::clamp(taps, &resize.from), weights)
    }
}

fn is_inside<'g>(coordinates: Expr<'g>, size: &Dim) -> Expr<'g> {
    coordinates.compare(Comparison::Equal, filter::clamp(coordinates, size))
}

/// `taps` and `weights` have a row for each entry of the new `axis`.
fn weighted_sum<'g>(x: Expr<'g>, axis: usize, taps: Expr<'g>, weights: Expr<'g>) -> Expr<'g> {
    let term = |tap: usize| {
        let column =
            |table: Expr<'g>| part(table, 1, &tap.into(), &Dim::ONE).reshape(&[table.dim(0)]);
        x.gather(axis, column(taps)) * axes::align(column(weights), axis, x.rank())
    };
    match taps.dim(1).as_size() {
        Some(count @ ..=MAX_UNROLLED_TAPS) => (1..count).fold(term(0), |sum, tap| sum + term(tap)),
        _ => {
            let terms = x.gather(axis, taps) * axes::align(weights, axis, x.rank() + 1);
            reduce::sum(terms, &[axis + 1]).reshape(&axes::without(&terms.shape(), &[axis + 1]))
        }
    }
}

/// Repeats entries along all the axes with one copy.
fn repeat<'g>(x: Expr<'g>, resizes: &[&AxisResize<'g>]) -> Expr<'g> {
    let mut spaced = Vec::new();
    let mut repeated = Vec::new();
    let mut merged = Vec::new();
    for (axis, size) in x.shape().into_iter().enumerate() {
        spaced.push(size.clone());
        repeated.push(size.clone());
        match resizes
            .iter()
            .find(|resize| resize.axis == axis)
            .and_then(|resize| resize.factor)
        {
            Some(factor) => {
                spaced.push(Dim::ONE);
                repeated.push(factor.into());
                merged.push(size * factor.into());
            }
            None => merged.push(size),
        }
    }
    x.reshape(&spaced).broadcast(&repeated).reshape(&merged)
}
