//! Softmax and the normalizations. Their later results are the statistics that a backward pass
//! needs.

use schwann_decompose::math::reciprocal;
use schwann_decompose::norm::{
    channel_statistics, log_softmax_along, normalize, normalize_channels, normalize_groups,
};
use schwann_decompose::{Outcome, axes, ensure};
use schwann_ir::ops::{Norm, Softmax, UnaryFn};
use schwann_ir::{DType, Dim, Expr};

use crate::call::Call;

fn with_axis<'g>(call: &Call<'_, 'g>) -> Outcome<(Expr<'g>, usize)> {
    call.allow(&["half_to_float"]);
    let x = call.operand("self")?.with_rank(1);
    Ok((x, call.axis("dim", x)?))
}

pub fn softmax<'g>(call: &Call<'_, 'g>) -> Outcome<Expr<'g>> {
    let (x, axis) = with_axis(call)?;
    let rows = call
        .builder
        .apply(Softmax {}, &[x.move_axis(axis, x.last_axis())]);
    Ok(rows.move_axis(x.last_axis(), axis).reshape(call.shape()))
}

pub fn log_softmax<'g>(call: &Call<'_, 'g>) -> Outcome<Expr<'g>> {
    let (x, axis) = with_axis(call)?;
    Ok(log_softmax_along(x, axis).reshape(call.shape()))
}

/// The input, and the first of the axes that make up a row.
pub fn with_rows<'g>(call: &Call<'_, 'g>) -> Outcome<(Expr<'g>, usize)> {
    let x = call.operand("input")?;
    let axis = x.rank().checked_sub(call.sizes("normalized_shape")?.len());
    Ok((
        x,
        axis.ok_or("the normalized shape has more axes than the input")?,
    ))
}

fn gain_and_bias<'g>(call: &Call<'_, 'g>) -> Outcome<[Option<Expr<'g>>; 2]> {
    Ok([
        call.if_given("weight", Call::operand)?,
        call.if_given("bias", Call::operand)?,
    ])
}

/// The mean and the inverse deviation over `axis` and all later axes.
fn row_statistics(x: Expr<'_>, axis: usize, eps: f64) -> [Expr<'_>; 2] {
    let row: Vec<usize> = (axis..x.rank()).collect();
    let centered_x = x - x.mean(&row);
    [
        x.mean(&row),
        inverse_deviation((centered_x * centered_x).mean(&row), eps),
    ]
}

fn inverse_deviation(variance: Expr<'_>, eps: f64) -> Expr<'_> {
    reciprocal((variance + eps).unary(UnaryFn::Sqrt))
}

pub fn layer<'g>(call: &Call<'_, 'g>) -> Outcome<Vec<Expr<'g>>> {
    let (x, axis) = with_rows(call)?;
    let eps = call.float("eps")?;
    let [mean, inverse] = row_statistics(x, axis, eps);
    let [gain, bias] = gain_and_bias(call)?;
    let norm = Norm {
        centered: true,
        eps,
    };
    Ok(vec![normalize(&norm, x, axis, gain, bias), mean, inverse])
}

pub fn root_mean_square<'g>(call: &Call<'_, 'g>) -> Outcome<Expr<'g>> {
    let (x, axis) = with_rows(call)?;
    let default_eps = if x.dtype() == DType::F64 {
        f64::EPSILON
    } else {
        f32::EPSILON.into()
    };
    let norm = Norm {
        centered: false,
        eps: call.if_given("eps", Call::float)?.unwrap_or(default_eps),
    };
    let [gain, bias] = gain_and_bias(call)?;
    Ok(normalize(&norm, x, axis, gain, bias))
}

pub fn group<'g>(call: &Call<'_, 'g>) -> Outcome<Vec<Expr<'g>>> {
    call.allow(&["N", "C", "HxW"]);
    let x = call.operand("input")?;
    let groups = call.for_each_axis("group", 1, 1)?[0];
    let eps = call.float("eps")?;
    let shape = axes::image_shape(x)?;
    let [gain, bias] = gain_and_bias(call)?;
    let rows = normalize_groups(x, groups, eps);
    let normalized = rows.reshape(&shape);
    let scaled = gain.map_or(normalized, |gain| normalized * axes::per_channel(gain, x));
    let [mean, inverse] =
        row_statistics(x.reshape(&rows.shape()), 2, eps).map(|values| axes::merge(values, 1..3));
    Ok(vec![
        bias.map_or(scaled, |bias| scaled + axes::per_channel(bias, x)),
        mean,
        inverse,
    ])
}

/// In training the statistics are those of the batch, and any running ones are given back, updated.
pub fn batch<'g>(call: &Call<'_, 'g>) -> Outcome<Vec<Expr<'g>>> {
    let x = call.operand("input")?;
    let eps = call.float("eps")?;
    let momentum = call.float("momentum")?;
    let shape = axes::image_shape(x)?;
    let [gain, bias] = gain_and_bias(call)?;
    let running = call
        .if_given("running_mean", Call::operand)?
        .zip(call.if_given("running_var", Call::operand)?);
    let normalized = |mean, variance| {
        normalize_channels(
            x,
            [
                gain.unwrap_or(x.scalar(1.0)),
                bias.unwrap_or(x.scalar(0.0)),
                mean,
                variance,
            ],
            eps,
        )
    };
    if !call.flag("training") {
        let (mean, variance) = running.ok_or("it needs running statistics")?;
        let nothing = x.scalar(0.0).broadcast(&[Dim::ZERO]);
        return Ok(vec![
            normalized(mean, variance),
            nothing,
            nothing,
            mean,
            variance,
        ]);
    }
    let [mean, variance] = channel_statistics(x);
    let count = &shape[0] * &Dim::product(&shape[2..]);
    ensure!(
        !count.is(1),
        "training needs more than one value for each channel"
    );
    let mut results = vec![
        normalized(mean, variance),
        mean,
        inverse_deviation(variance, eps),
    ];
    if let Some((old_mean, old_variance)) = running {
        let count = call.builder.size(&count).cast(x.dtype());
        let updates = [
            (old_mean, mean),
            (old_variance, variance * (count / (count - 1.0))),
        ];
        results.extend(updates.map(|(old, new)| old * (1.0 - momentum) + new * momentum));
    }
    Ok(results)
}
