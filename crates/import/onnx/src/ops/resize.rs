//! Resize and Upsample.

use schwann_decompose::resize::*;
use schwann_ir::ops::Reduction;
use schwann_ir::{DType, Expr};

use super::filter::{CUBIC_SLOPE, Filter};
use super::{axes, resize_scales};
use crate::error::{Outcome, ensure};
use crate::node::{Node, missing};
use crate::proto::AttributeType;

/// Upsample, and Resize before opset 11.
pub fn upsample<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let x = node.input(0)?;
    let scales = match node.attribute("scales", AttributeType::Floats)? {
        Some(list) => list
            .floats
            .iter()
            .map(|&scale| node.builder.scalar(DType::F32, scale.into()))
            .collect(),
        None => resize_scales::entries(
            node.optional_input(1).ok_or_else(|| missing("scales"))?,
            x.rank(),
        )?,
    };
    let linear = Method::Interpolate {
        filter: Filter::Linear,
        antialias: false,
        excludes_outside: false,
    };
    let method = node.choice(
        "mode",
        &[
            ("nearest", Method::Nearest(Rounding::ByDirection)),
            ("linear", linear),
        ],
    )?;
    let resizes = resize_scales::by_scales(node, x, &(0..x.rank()).collect::<Vec<_>>(), &scales)?;
    Ok(Resampler {
        method,
        mapping: Mapping::Asymmetric,
        outside: 0.0,
    }
    .apply(x, resizes))
}

pub fn resize<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    if node.opset < 11 {
        return upsample(node);
    }
    let x = node.input(0)?;
    let resampler = resampler_of(node)?;
    let resized = node
        .ints("axes")?
        .map_or(Ok((0..x.rank()).collect()), |axes| {
            axes::resolve_all(axes, x.rank())
        })?;
    // Opset 11 writes an empty tensor for an input that is absent.
    let given = |index| {
        node.optional_input(index)
            .filter(|input| !input.ty().count().is(0))
    };
    let policies = [
        ("stretch", None),
        ("not_larger", Some(Reduction::Min)),
        ("not_smaller", Some(Reduction::Max)),
    ];
    let common_scale = node.choice("keep_aspect_ratio_policy", &policies)?;
    let mut resizes = match (given(2), given(3)) {
        (Some(scales), None) => resize_scales::by_scales(
            node,
            x,
            &resized,
            &resize_scales::entries(scales, resized.len())?,
        )?,
        (None, Some(_)) => resize_scales::to_sizes(x, &resized, &node.sizes(3)?, common_scale)?,
        _ => return Err("expected either scales or sizes".into()),
    };
    if let (Some(region), Mapping::Crop) = (given(1), resampler.mapping) {
        let bounds = resize_scales::entries(region, 2 * resized.len())?;
        for (index, resize) in resizes.iter_mut().enumerate() {
            let region = [bounds[index], bounds[resized.len() + index]];
            resize.region =
                Some(region).filter(|region| region.map(Expr::as_scalar) != [Some(0.0), Some(1.0)]);
        }
    }
    Ok(resampler.apply(x, resizes))
}

fn resampler_of(node: &Node<'_, '_>) -> Outcome<Resampler> {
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
    let antialias = node.flag("antialias", false)?;
    let excludes_outside = node.flag("exclude_outside", false)?;
    let blend = |filter| Method::Interpolate {
        filter,
        antialias,
        excludes_outside,
    };
    let methods = [
        (
            "nearest",
            Method::Nearest(node.choice("nearest_mode", &roundings)?),
        ),
        ("linear", blend(Filter::Linear)),
        (
            "cubic",
            blend(Filter::Cubic {
                slope: node.float("cubic_coeff_a", CUBIC_SLOPE)?,
            }),
        ),
    ];
    let method = node.choice("mode", &methods)?;
    ensure!(
        !antialias || matches!(method, Method::Interpolate { .. }),
        "mode `nearest` cannot have `antialias`"
    );
    let mapping = node.choice("coordinate_transformation_mode", &mappings)?;
    Ok(Resampler {
        method,
        mapping,
        outside: node.float("extrapolation_value", 0.0)?,
    })
}
