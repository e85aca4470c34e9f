//! What `interpolate` calls.

use schwann_decompose::filter::{self, Filter};
use schwann_decompose::resize::{AxisResize, Mapping, Method, Resampler, Rounding};
use schwann_decompose::window::FIRST_SPATIAL;
use schwann_decompose::{Outcome, ensure};
use schwann_ir::ops::UnaryFn;
use schwann_ir::{DType, Dim, Expr};

use crate::call::Call;

/// With antialiasing PyTorch follows Pillow.
pub const SMOOTH_CUBIC: Filter = Filter::Cubic { slope: -0.5 };

/// The input, and how its spatial axes change. Scales that the caller gave hold, rather than the
/// ratio of the sizes.
fn resizes<'g>(call: &Call<'_, 'g>) -> Outcome<(Expr<'g>, Vec<AxisResize<'g>>)> {
    call.allow(&["output_size"]);
    let x = call.operand(if call.has("input") { "input" } else { "self" })?;
    ensure!(
        x.dtype().is_float() && x.rank() == call.shape().len(),
        "{} is not supported",
        x.ty()
    );
    let apart = call
        .if_given("scales_h", Call::float)?
        .zip(call.if_given("scales_w", Call::float)?);
    let scales = call
        .if_given("scale_factors", Call::floats)?
        .or(apart.map(|(height, width)| vec![height, width]));
    let resize = |(axis, to): (usize, &Dim)| {
        let by_ratio = AxisResize::by_ratio(x, axis, to.clone(), [to, &x.dim(axis)]);
        match scales
            .as_ref()
            .and_then(|scales| scales.get(axis - FIRST_SPATIAL))
        {
            Some(&scale)
                if by_ratio
                    .factor
                    .is_none_or(|factor| factor > 1 && factor as f64 != scale) =>
            {
                AxisResize::by_scale(x, axis, to.clone(), call.builder.scalar(DType::F64, scale))
            }
            _ => by_ratio,
        }
    };
    Ok((
        x,
        call.shape()
            .iter()
            .enumerate()
            .skip(FIRST_SPATIAL)
            .map(resize)
            .collect(),
    ))
}

/// Output entry `i` is input entry `floor((i + offset) / scale)`. PyTorch computes that in
/// `float32`, whose rounding decides ties.
pub fn nearest<'g>(call: &Call<'_, 'g>, offset: f64) -> Outcome<Expr<'g>> {
    let (mut x, resizes) = resizes(call)?;
    let (repeated, picked): (Vec<_>, Vec<_>) = resizes
        .into_iter()
        .partition(|resize| resize.factor.is_some());
    for resize in picked.iter().rev() {
        let centers = call.builder.iota(&resize.to).cast(DType::F32) + offset;
        let positions = centers * (resize.scale[1] / resize.scale[0]).cast(DType::F32);
        x = x.gather(
            resize.axis,
            filter::clamp(positions.unary(UnaryFn::Floor), &resize.from),
        );
    }
    let method = Method::Nearest(Rounding::Down);
    Ok(Resampler {
        method,
        mapping: Mapping::Asymmetric,
        outside: 0.0,
    }
    .apply(x, repeated))
}

pub fn interpolate<'g>(call: &Call<'_, 'g>, filter: Filter, antialias: bool) -> Outcome<Expr<'g>> {
    let (x, resizes) = resizes(call)?;
    let aligns_corners = call.flag("align_corners");
    ensure!(
        !(antialias && aligns_corners),
        "antialiasing with aligned corners is not supported"
    );
    let method = Method::Interpolate {
        filter,
        antialias,
        excludes_outside: antialias,
    };
    let mapping = if aligns_corners {
        Mapping::AlignCorners
    } else {
        Mapping::HalfPixel
    };
    Ok(Resampler {
        method,
        mapping,
        outside: 0.0,
    }
    .apply(x, resizes))
}
