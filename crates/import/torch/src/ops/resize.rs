//! What `interpolate` calls.

use schwann_decompose::filter::{self, Filter};
use schwann_decompose::resize::{Mapping, Method, Resampler, Rounding, Stretch};
use schwann_decompose::window::FIRST_SPATIAL;
use schwann_decompose::{Outcome, ensure};
use schwann_ir::ops::UnaryFn;
use schwann_ir::{DType, Dim, Expr};

use crate::call::Call;

/// With antialiasing PyTorch follows Pillow.
pub const SMOOTH_CUBIC: Filter = Filter::Cubic { slope: -0.5 };

/// The input, and how its spatial axes change. Scales that the caller gave hold, rather than the
/// ratio of the sizes.
fn stretches<'g>(call: &Call<'_, 'g>) -> Outcome<(Expr<'g>, Vec<Stretch<'g>>)> {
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
    let stretch = |(axis, to): (usize, &Dim)| {
        let by_ratio = Stretch::by_ratio(x, axis, to.clone(), [to, &x.dim(axis)]);
        match scales
            .as_ref()
            .and_then(|scales| scales.get(axis - FIRST_SPATIAL))
        {
            Some(&scale)
                if by_ratio
                    .factor
                    .is_none_or(|factor| factor > 1 && factor as f64 != scale) =>
            {
                Stretch::by_scale(x, axis, to.clone(), call.builder.scalar(DType::F64, scale))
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
            .map(stretch)
            .collect(),
    ))
}

/// An entry is taken from `offset` into its own stretch. PyTorch finds that in `float32`, whose
/// rounding decides ties.
pub fn nearest<'g>(call: &Call<'_, 'g>, offset: f64) -> Outcome<Expr<'g>> {
    let (x, stretches) = stretches(call)?;
    let (repeated, picked): (Vec<_>, Vec<_>) = stretches
        .into_iter()
        .partition(|stretch| stretch.factor.is_some());
    let x = picked.iter().rev().fold(
        x,
        |x,
         Stretch {
             axis,
             from,
             to,
             scale,
             ..
         }| {
            let places = (call.builder.iota(to).cast(DType::F32) + offset)
                * (scale[1] / scale[0]).cast(DType::F32);
            x.gather(*axis, filter::clamp(places.unary(UnaryFn::Floor), from))
        },
    );
    let method = Method::Nearest(Rounding::Down);
    Ok(Resampler {
        method,
        mapping: Mapping::Asymmetric,
        outside: 0.0,
    }
    .apply(x, repeated))
}

pub fn blend<'g>(call: &Call<'_, 'g>, filter: Filter, antialias: bool) -> Outcome<Expr<'g>> {
    let (x, stretches) = stretches(call)?;
    let aligns_corners = call.flag("align_corners");
    ensure!(
        !(antialias && aligns_corners),
        "antialiasing with aligned corners is not supported"
    );
    let method = Method::Blend {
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
    .apply(x, stretches))
}
