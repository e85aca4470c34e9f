//! Operators that reshape, slice, pad or fill tensors. Most sizes among their arguments show in
//! the result's shape.

use schwann_decompose::slice::{self, Border, part, position};
use schwann_decompose::{Outcome, axes, ensure};
use schwann_ir::{DType, Dim, Expr, MAX_SIZE};

use crate::call::Call;

pub fn reshape<'g>(call: &Call<'_, 'g>) -> Outcome<Expr<'g>> {
    call.allow(&["size", "dim"]);
    Ok(call.tensor("self")?.reshape(call.shape()))
}

pub fn expand<'g>(call: &Call<'_, 'g>) -> Outcome<Expr<'g>> {
    call.allow(&["size", "implicit"]);
    Ok(call.tensor("self")?.broadcast(call.shape()))
}

pub fn copy<'g>(call: &Call<'_, 'g>) -> Outcome<Expr<'g>> {
    call.allow(&["self"]);
    Ok(call.stored("src")?.broadcast(call.shape()))
}

pub fn fill<'g>(call: &Call<'_, 'g>, value: &str) -> Outcome<Expr<'g>> {
    call.allow(&["self", "size"]);
    Ok(call.stored(value)?.broadcast(call.shape()))
}

pub fn empty<'g>(call: &Call<'_, 'g>) -> Outcome<Expr<'g>> {
    call.allow(&["size", "stride", "physical_layout"]);
    Ok(call
        .builder
        .scalar(call.dtype(), 0.0)
        .broadcast(call.shape()))
}

pub fn range<'g>(call: &Call<'_, 'g>) -> Outcome<Expr<'g>> {
    call.allow(&["end"]);
    let wide = if call.dtype().is_float() {
        DType::F64
    } else {
        DType::I64
    };
    let term = |name, neutral| -> Outcome<_> {
        Ok(call
            .if_given(name, Call::value)?
            .filter(|term| term.as_scalar() != Some(neutral))
            .map(|term| term.cast(wide)))
    };
    let step = term("step", 1.0)?;
    let start = term("start", 0.0)?;
    let positions = call.builder.iota(&call.dim(0)?);
    let steps = step.map_or(positions, |step| positions.cast(wide) * step);
    Ok(start.map_or(steps, |start| steps.cast(wide) + start))
}

pub fn permute<'g>(call: &Call<'_, 'g>) -> Outcome<Expr<'g>> {
    let x = call.tensor("self")?;
    Ok(x.transpose(&axes::resolve_all(&call.ints("dims")?, x.rank())?))
}

pub fn flip<'g>(call: &Call<'_, 'g>) -> Outcome<Expr<'g>> {
    let x = call.tensor("self")?;
    Ok(axes::resolve_all(&call.ints("dims")?, x.rank())?
        .into_iter()
        .fold(x, axes::reversed))
}

pub fn concatenate<'g>(call: &Call<'_, 'g>) -> Outcome<Expr<'g>> {
    let axis = axes::resolve(call.int("dim")?, call.shape().len())?;
    let mut parts = call.tensors("tensors")?;
    // An empty vector goes with tensors of any rank.
    parts.retain(|part| !part.ty().count().is(0));
    let parts: Vec<Expr> = parts.iter().map(|part| part.cast(call.dtype())).collect();
    Ok(match parts[..] {
        [] => call
            .builder
            .scalar(call.dtype(), 0.0)
            .broadcast(call.shape()),
        [only] => only,
        _ => call.builder.concat(&parts, axis),
    })
}

pub fn split<'g>(call: &Call<'_, 'g>) -> Outcome<Vec<Expr<'g>>> {
    call.allow(&["split_size", "split_sizes"]);
    let x = call.tensor("self")?;
    let mut start = Dim::ZERO;
    let axis = call.axis("dim", x)?;
    let parts = call.results().iter().map(|result| {
        let len = result.shape.get(axis).ok_or("its parts lack that axis")?;
        let taken = part(x, axis, &start, len);
        start = &start + len;
        Ok(taken)
    });
    parts.collect()
}

/// The axis of `x` that a call slices, the first entry, and the step.
pub fn sliced(call: &Call<'_, '_>, x: Expr<'_>) -> Outcome<(usize, Dim, i64)> {
    call.allow(&["end"]);
    let axis = call.axis("dim", x)?;
    let start = call.if_given("start", Call::size)?.unwrap_or_default();
    // An empty slice may start anywhere, and any longer step also takes just one entry.
    Ok((
        axis,
        position(&start, &x.dim(axis)).larger(&Dim::ZERO),
        call.int("step")?.min(MAX_SIZE),
    ))
}

pub fn slice<'g>(call: &Call<'_, 'g>) -> Outcome<Expr<'g>> {
    let x = call.tensor("self")?;
    let (axis, start, step) = sliced(call, x)?;
    Ok(if step == 1 {
        part(x, axis, &start, &call.dim(axis)?)
    } else {
        x.slice(axis, &start, &call.dim(axis)?, step)
    })
}

pub fn select<'g>(call: &Call<'_, 'g>) -> Outcome<Expr<'g>> {
    let x = call.tensor("self")?;
    let axis = call.axis("dim", x)?;
    Ok(part(
        x,
        axis,
        &position(&call.size("index")?, &x.dim(axis)),
        &Dim::ONE,
    )
    .reshape(call.shape()))
}

pub fn unfold<'g>(call: &Call<'_, 'g>) -> Outcome<Expr<'g>> {
    let x = call.tensor("self")?;
    let size = call.for_each_axis("size", 1, 1)?;
    let step = call.for_each_axis("step", 1, 1)?;
    Ok(x.windows(call.axis("dimension", x)?, size[0], step[0], 1))
}

pub fn repeat<'g>(call: &Call<'_, 'g>) -> Outcome<Expr<'g>> {
    let repeats = call.sizes("repeats")?;
    let x = call.tensor("self")?.with_rank(repeats.len());
    let spaced: Vec<Dim> = x
        .shape()
        .into_iter()
        .flat_map(|size| [Dim::ONE, size])
        .collect();
    let repeated: Vec<Dim> = repeats
        .into_iter()
        .zip(x.shape())
        .flat_map(<[Dim; 2]>::from)
        .collect();
    Ok(x.reshape(&spaced)
        .broadcast(&repeated)
        .reshape(call.shape()))
}

pub fn roll<'g>(call: &Call<'_, 'g>) -> Outcome<Expr<'g>> {
    let given = call.tensor("self")?;
    let mut dims = call.ints("dims")?;
    let mut x = given;
    if dims.is_empty() {
        x = given.reshape(&[given.ty().count()]);
        dims = vec![0];
    }
    for (dim, shift) in dims.into_iter().zip(call.sizes("shifts")?) {
        let axis = axes::resolve(dim, x.rank())?;
        let size = x.dim(axis);
        let period = x.dim(axis).larger(&Dim::ONE);
        let moved = &shift - &(&shift.floor_div(&period) * &period);
        let kept = &size - &moved;
        if !moved.is(0) {
            x = call.builder.concat(
                &[
                    part(x, axis, &kept, &moved),
                    part(x, axis, &Dim::ZERO, &kept),
                ],
                axis,
            );
        }
    }
    Ok(x.reshape(&given.shape()))
}

/// What is added before and after each axis of `x`, and `x` without what negative amounts cut off.
fn margins<'g>(call: &Call<'_, 'g>, name: &str) -> Outcome<(Expr<'g>, [Vec<Dim>; 2])> {
    let mut x = call.tensor("self")?;
    let amounts = call.sizes(name)?;
    ensure!(
        amounts.len() <= 2 * x.rank(),
        "it pads more axes than {} has",
        x.ty()
    );
    let mut before = vec![Dim::ZERO; x.rank()];
    let mut after = before.clone();
    // The last axis comes first.
    for (axis, [front, back]) in (0..x.rank()).rev().zip(amounts.as_chunks().0) {
        before[axis] = front.larger(&Dim::ZERO);
        after[axis] = back.larger(&Dim::ZERO);
        let front_cut = &before[axis] - front;
        let back_cut = &after[axis] - back;
        x = part(
            x,
            axis,
            &front_cut,
            &(&(x.dim(axis) - back_cut) - &front_cut),
        );
    }
    Ok((x, [before, after]))
}

pub fn pad<'g>(call: &Call<'_, 'g>) -> Outcome<Expr<'g>> {
    let (x, [before, after]) = margins(call, "pad")?;
    Ok(x.pad(&before, &after, call.float("value")?))
}

pub fn extend<'g>(call: &Call<'_, 'g>, border: Border) -> Outcome<Expr<'g>> {
    let cuts = call
        .sizes("padding")?
        .iter()
        .any(|amount| amount.as_const().is_some_and(|amount| amount < 0));
    ensure!(!cuts, "negative amounts are not supported");
    let (x, [before, after]) = margins(call, "padding")?;
    Ok((0..before.len()).fold(x, |x, axis| {
        slice::extend(x, axis, &before[axis], &after[axis], border)
    }))
}
