//! Resize and Upsample, one axis after another.
//!
//! The entries to read and their weights are computed in the graph from the sizes, so these may stay symbolic; where
//! they are fixed, the plan does that work once.

use schwann_ir::ops::{Comparison, Reduction, UnaryFn};
use schwann_ir::{DType, Dim, Expr};

use super::filter::{self, CUBIC_SLOPE, Filter};
use super::slice::part;
use super::stretch::{self, Stretch};
use super::{axes, reduce};
use crate::error::{Outcome, ensure};
use crate::node::{Node, missing};
use crate::proto::AttributeType;

/// Up to this many entries are gathered one by one, so that their weighted sum is a single formula.
const MAX_UNROLLED_TAPS: usize = 4;

/// Where an entry of the result lies in the input.
#[derive(Clone, Copy, PartialEq)]
enum Mapping {
    HalfPixel,
    HalfPixelSymmetric,
    /// As `HalfPixel`, but a lone entry lies at 0.
    PytorchHalfPixel,
    /// As `HalfPixel`, but half an entry further.
    TensorFlowHalfPixel,
    AlignCorners,
    Asymmetric,
    /// As `AlignCorners`, in a region that may reach beyond the input.
    Crop,
}

#[derive(Clone, Copy, PartialEq)]
enum Rounding {
    HalfDown,
    HalfUp,
    Down,
    Up,
    /// Before opset 11: up when shrinking, else down.
    ByDirection,
}

#[derive(Clone, Copy)]
enum Method {
    Nearest(Rounding),
    Blend { filter: Filter, antialias: bool, excludes_outside: bool },
}

/// Upsample, and Resize before opset 11.
pub fn upsample<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let x = node.input(0)?;
    let scales = match node.attribute("scales", AttributeType::Floats)? {
        Some(list) => list.floats.iter().map(|&scale| node.builder.scalar(DType::F32, scale.into())).collect(),
        None => stretch::entries(node.optional_input(1).ok_or_else(|| missing("scales"))?, x.rank())?,
    };
    let linear = Method::Blend { filter: Filter::Linear, antialias: false, excludes_outside: false };
    let method = node.choice("mode", &[("nearest", Method::Nearest(Rounding::ByDirection)), ("linear", linear)])?;
    let stretches = stretch::by_scales(node, x, &(0..x.rank()).collect::<Vec<_>>(), &scales)?;
    Ok(Resampler { method, mapping: Mapping::Asymmetric, outside: 0.0 }.apply(x, stretches))
}

pub fn resize<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    if node.opset < 11 {
        return upsample(node);
    }
    let (x, resampler) = (node.input(0)?, Resampler::of(node)?);
    let resized = node.ints("axes")?.map_or(Ok((0..x.rank()).collect()), |axes| axes::resolve_all(axes, x.rank()))?;
    // Opset 11 writes an empty tensor for an input that is absent.
    let given = |index| node.optional_input(index).filter(|input| !input.ty().count().is(0));
    let policies = [("stretch", None), ("not_larger", Some(Reduction::Min)), ("not_smaller", Some(Reduction::Max))];
    let common_scale = node.choice("keep_aspect_ratio_policy", &policies)?;
    let mut stretches = match (given(2), given(3)) {
        (Some(scales), None) => stretch::by_scales(node, x, &resized, &stretch::entries(scales, resized.len())?)?,
        (None, Some(_)) => stretch::to_sizes(x, &resized, &node.sizes(3)?, common_scale)?,
        _ => return Err("expected either scales or sizes".into()),
    };
    if let (Some(region), Mapping::Crop) = (given(1), resampler.mapping) {
        let bounds = stretch::entries(region, 2 * resized.len())?;
        for (index, stretch) in stretches.iter_mut().enumerate() {
            let region = [bounds[index], bounds[resized.len() + index]];
            stretch.region = Some(region).filter(|region| region.map(Expr::as_scalar) != [Some(0.0), Some(1.0)]);
        }
    }
    Ok(resampler.apply(x, stretches))
}

struct Resampler {
    method: Method,
    mapping: Mapping,
    /// The value where a region reaches beyond the input.
    outside: f64,
}

impl Resampler {
    fn of(node: &Node<'_, '_>) -> Outcome<Self> {
        let mappings = [
            ("half_pixel", Mapping::HalfPixel),
            ("half_pixel_symmetric", Mapping::HalfPixelSymmetric),
            ("pytorch_half_pixel", Mapping::PytorchHalfPixel),
            ("tf_half_pixel_for_nn", Mapping::TensorFlowHalfPixel),
            ("align_corners", Mapping::AlignCorners),
            ("asymmetric", Mapping::Asymmetric),
            ("tf_crop_and_resize", Mapping::Crop),
        ];
        let roundings = [
            ("round_prefer_floor", Rounding::HalfDown),
            ("round_prefer_ceil", Rounding::HalfUp),
            ("floor", Rounding::Down),
            ("ceil", Rounding::Up),
        ];
        let (antialias, excludes_outside) = (node.flag("antialias", false)?, node.flag("exclude_outside", false)?);
        let blend = |filter| Method::Blend { filter, antialias, excludes_outside };
        let methods = [
            ("nearest", Method::Nearest(node.choice("nearest_mode", &roundings)?)),
            ("linear", blend(Filter::Linear)),
            ("cubic", blend(Filter::Cubic { slope: node.float("cubic_coeff_a", CUBIC_SLOPE)? })),
        ];
        let method = node.choice("mode", &methods)?;
        ensure!(!antialias || matches!(method, Method::Blend { .. }), "mode `nearest` cannot have `antialias`");
        let mapping = node.choice("coordinate_transformation_mode", &mappings)?;
        Ok(Self { method, mapping, outside: node.float("extrapolation_value", 0.0)? })
    }

    fn apply<'g>(&self, x: Expr<'g>, mut stretches: Vec<Stretch<'g>>) -> Expr<'g> {
        stretches.retain(|stretch| stretch.factor != Some(1) || stretch.region.is_some());
        // Inner axes are the dearest to gather from, so they go before the others have grown.
        stretches.sort_by_key(|stretch| std::cmp::Reverse(stretch.axis));
        let (repeated, sampled): (Vec<_>, Vec<_>) = stretches.iter().partition(|stretch| self.only_repeats(stretch));
        let resampled = match self.method {
            Method::Nearest(rounding) => sampled.iter().fold(x, |x, stretch| self.pick(x, stretch, rounding)),
            Method::Blend { .. } if sampled.is_empty() => x,
            Method::Blend { filter, antialias, excludes_outside } => {
                let blended = sampled.iter().fold(x.cast(filter::blend_type(x.dtype())), |x, stretch| {
                    self.blend(x, stretch, filter, antialias, excludes_outside)
                });
                if x.dtype().is_float() { blended } else { blended.unary(UnaryFn::Round) }.cast(x.dtype())
            }
        };
        let cropped = sampled.iter().filter(|stretch| stretch.region.is_some());
        cropped.fold(repeat(resampled, &repeated), |result, stretch| {
            let is_inside = is_inside(self.places(stretch, DType::F64), &stretch.from);
            axes::align(is_inside, stretch.axis, x.rank()).select(result, x.scalar(self.outside))
        })
    }

    /// Whether each entry of the input just appears several times in a row.
    fn only_repeats(&self, stretch: &Stretch) -> bool {
        use {Mapping::*, Rounding::*};
        let (Method::Nearest(rounding), Some(factor)) = (self.method, stretch.factor) else { return false };
        match (self.mapping, rounding) {
            (HalfPixel | HalfPixelSymmetric | PytorchHalfPixel, HalfDown | HalfUp) => true,
            (Asymmetric | TensorFlowHalfPixel, Down | ByDirection) => true,
            (Asymmetric, HalfDown) => factor == 2,
            _ => false,
        }
    }

    /// The place in the input of each entry of the result. Dividing last keeps ties and whole numbers exact.
    fn places<'g>(&self, stretch: &Stretch<'g>, dtype: DType) -> Expr<'g> {
        let Stretch { from, to, .. } = stretch;
        let [numerator, denominator] = stretch.scale.map(|term| term.cast(dtype));
        let builder = numerator.builder();
        let real = |size: &Dim| builder.size(size).cast(dtype);
        let unscale = |length: Expr<'g>| length * denominator / numerator;
        let (entries, gaps) = (builder.iota(to).cast(dtype), to - &Dim::ONE);
        let centers = unscale(entries + 0.5);
        let has_gaps = || real(&gaps.smaller(&Dim::ONE));
        let (last, divisor) = (real(&(from - &Dim::ONE)), real(&gaps.larger(&Dim::ONE)));
        match (self.mapping, stretch.region) {
            (Mapping::HalfPixel, _) => centers - 0.5,
            (Mapping::HalfPixelSymmetric, _) => centers - 0.5 + (real(from) - unscale(real(to))) * 0.5,
            (Mapping::PytorchHalfPixel, _) => (centers - 0.5) * has_gaps(),
            (Mapping::TensorFlowHalfPixel, _) => centers,
            (Mapping::Asymmetric, _) => unscale(entries),
            (Mapping::AlignCorners, _) => entries * last / divisor,
            (Mapping::Crop, region) => {
                let [start, end] = region.unwrap_or([last.scalar(0.0), last.scalar(1.0)]).map(|at| at.cast(dtype));
                // A lone entry lies in the middle.
                let steps = entries + (-has_gaps() + 1.0) * 0.5;
                steps * (end - start) * last / divisor + start * last
            }
        }
    }

    /// Places are computed in `f64`: here the least error could pick another entry.
    fn pick<'g>(&self, x: Expr<'g>, stretch: &Stretch<'g>, rounding: Rounding) -> Expr<'g> {
        let places = self.places(stretch, DType::F64);
        let rounded = match rounding {
            Rounding::HalfDown => (places - 0.5).unary(UnaryFn::Ceil),
            Rounding::HalfUp => (places + 0.5).unary(UnaryFn::Floor),
            Rounding::Down => places.unary(UnaryFn::Floor),
            Rounding::Up => places.unary(UnaryFn::Ceil),
            Rounding::ByDirection => {
                let shrinks = stretch.scale[0].compare(Comparison::Less, stretch.scale[1]);
                shrinks.select(places.unary(UnaryFn::Ceil), places.unary(UnaryFn::Floor))
            }
        };
        x.gather(stretch.axis, filter::clamp(rounded, &stretch.from))
    }

    /// `antialias` widens the filter by as much as the axis shrinks.
    fn blend<'g>(
        &self,
        x: Expr<'g>,
        stretch: &Stretch<'g>,
        filter: Filter,
        antialias: bool,
        excludes_outside: bool,
    ) -> Expr<'g> {
        let radius = Dim::from(filter.radius());
        let radius = if antialias { stretch.bound_in_input(&radius).larger(&radius) } else { radius };
        let (taps, mut offsets) = filter::neighbours(self.places(stretch, x.dtype()), &radius);
        if antialias {
            offsets = offsets * (stretch.scale[0] / stretch.scale[1]).cast(x.dtype()).min(x.scalar(1.0));
        }
        let mut weights = filter.weight(offsets);
        if excludes_outside {
            weights = is_inside(taps, &stretch.from).select(weights, x.scalar(0.0));
        }
        if antialias || excludes_outside {
            weights = weights / reduce::sum(weights, &[1]);
        }
        weighted_sum(x, stretch.axis, filter::clamp(taps, &stretch.from), weights)
    }
}

fn is_inside<'g>(places: Expr<'g>, size: &Dim) -> Expr<'g> {
    places.compare(Comparison::Equal, filter::clamp(places, size))
}

/// `taps` and `weights` have a row for each entry of the new `axis`.
fn weighted_sum<'g>(x: Expr<'g>, axis: usize, taps: Expr<'g>, weights: Expr<'g>) -> Expr<'g> {
    let term = |tap: usize| {
        let column = |table: Expr<'g>| part(table, 1, &tap.into(), &Dim::ONE).reshape(&[table.dim(0)]);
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
fn repeat<'g>(x: Expr<'g>, stretches: &[&Stretch<'g>]) -> Expr<'g> {
    let (mut spaced, mut repeated, mut merged) = (Vec::new(), Vec::new(), Vec::new());
    for (axis, size) in x.shape().into_iter().enumerate() {
        spaced.push(size.clone());
        repeated.push(size.clone());
        match stretches.iter().find(|stretch| stretch.axis == axis).and_then(|stretch| stretch.factor) {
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
