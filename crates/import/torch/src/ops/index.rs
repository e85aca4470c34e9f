//! Gathers, scatters and advanced indexing.

use schwann_decompose::index::{
    checked, element_coordinates, gather_at, non_negative, take_along, write_at,
};
use schwann_decompose::slice::{part, position};
use schwann_decompose::{Outcome, axes, ensure};
use schwann_ir::ops::{Cast, Comparison, Param, Update};
use schwann_ir::{DType, Dim, Expr};

use super::layout::sliced;
use crate::call::Call;

pub fn embedding<'g>(call: &Call<'_, 'g>) -> Outcome<Expr<'g>> {
    let table = call.tensor("weight")?;
    let indices = call.tensor("indices")?;
    let rows = table.gather(0, non_negative(indices));
    let padding = call.int("padding_idx")?;
    let stored = table
        .matches::<Cast, 1>()
        .map_or(table, |(_, [stored])| stored);
    call.allow(&["sparse"]);
    // The other arguments concern only the gradient.
    if stored
        .matches::<Param, 0>()
        .is_none_or(|(param, [])| param.frozen)
    {
        call.allow(&["scale_grad_by_freq"]);
        return Ok(rows);
    }
    let is_padding = indices
        .compare(Comparison::Equal, indices.scalar(padding as f64))
        .unsqueeze(indices.rank());
    Ok(if padding < 0 {
        rows
    } else {
        is_padding.select(rows.detach(), rows)
    })
}

pub fn index_select<'g>(call: &Call<'_, 'g>) -> Outcome<Expr<'g>> {
    let x = call.tensor("self")?;
    Ok(x.gather(
        call.axis("dim", x)?,
        non_negative(call.tensor("index")?).with_rank(1),
    ))
}

/// `self`, the axis that is indexed, and indices of the same rank.
fn along<'g>(call: &Call<'_, 'g>) -> Outcome<(Expr<'g>, usize, Expr<'g>)> {
    let x = call.tensor("self")?;
    let indices = non_negative(call.tensor("index")?);
    ensure!(
        indices.rank() == x.rank(),
        "{} and its indices {} differ in rank",
        x.ty(),
        indices.ty()
    );
    Ok((x, call.axis("dim", x)?, indices))
}

pub fn gather<'g>(call: &Call<'_, 'g>) -> Outcome<Expr<'g>> {
    call.allow(&["sparse_grad"]);
    let (x, axis, indices) = along(call)?;
    Ok(take_along(x, axis, indices))
}

/// The source may be larger than the indices.
fn updates<'g>(call: &Call<'_, 'g>, indices: Expr<'g>) -> Outcome<Expr<'g>> {
    let source = call.stored(if call.has("src") { "src" } else { "value" })?;
    let used = (0..source.rank()).fold(source, |source, axis| {
        part(source, axis, &Dim::ZERO, &indices.dim(axis))
    });
    Ok(used.broadcast(&indices.shape()))
}

pub fn scatter<'g>(call: &Call<'_, 'g>, update: Update) -> Outcome<Expr<'g>> {
    let (x, axis, indices) = along(call)?;
    Ok(write_at(
        x,
        &element_coordinates(x, axis, indices),
        updates(call, indices)?,
        update,
    ))
}

pub fn scatter_reduce<'g>(call: &Call<'_, 'g>) -> Outcome<Expr<'g>> {
    let reductions = [
        ("sum", (Update::Add, 0.0)),
        ("prod", (Update::Mul, 1.0)),
        ("amax", (Update::Max, f64::NEG_INFINITY)),
        ("amin", (Update::Min, f64::INFINITY)),
    ];
    let (mut x, axis, indices) = along(call)?;
    let (update, neutral): (Update, f64) = call.choice("reduce", &reductions)?;
    let coordinates = element_coordinates(x, axis, indices);
    if !call.flag("include_self") {
        // As a boolean, -∞ would be true.
        let neutral = if x.dtype() == DType::Bool {
            neutral.max(0.0)
        } else {
            neutral
        };
        x = write_at(
            x,
            &coordinates,
            x.scalar(neutral).broadcast(&indices.shape()),
            Update::Replace,
        );
    }
    Ok(write_at(x, &coordinates, updates(call, indices)?, update))
}

/// Indexing with a tensor for each of some axes, as in NumPy.
struct Indexing<'g> {
    /// Brings the indexed axes to the front.
    perm: Vec<usize>,
    indices: Vec<Expr<'g>>,
    /// What the indices broadcast to.
    shape: Vec<Dim>,
    /// Where that shape goes in the result: in place of the indexed axes if they are adjacent, and
    /// else in front.
    location: usize,
}

impl<'g> Indexing<'g> {
    fn of(x: Expr<'g>, given: &[Option<Expr<'g>>]) -> Outcome<Self> {
        let indices: Vec<Expr> = given.iter().flatten().copied().collect();
        ensure!(
            !indices.is_empty() && given.len() <= x.rank(),
            "the indices do not fit {}",
            x.ty()
        );
        ensure!(
            indices.iter().all(|index| !is_mask(*index)),
            "the size of what a mask selects depends on data"
        );
        let (indexed, others): (Vec<usize>, Vec<usize>) =
            (0..x.rank()).partition(|&axis| given.get(axis).is_some_and(Option::is_some));
        let are_adjacent = indexed[indexed.len() - 1] - indexed[0] < indexed.len();
        Ok(Self {
            location: if are_adjacent { indexed[0] } else { 0 },
            shape: indices
                .iter()
                .fold(Vec::new(), |shape, index| index.common_shape(&shape)),
            perm: [indexed, others].concat(),
            indices,
        })
    }

    fn coordinates(&self, x: Expr<'g>) -> Vec<Expr<'g>> {
        self.indices
            .iter()
            .zip(&self.perm)
            .map(|(&index, &axis)| checked(index, &x.dim(axis)))
            .collect()
    }
}

fn is_mask(index: Expr<'_>) -> bool {
    matches!(index.dtype(), DType::Bool | DType::U8)
}

pub fn advanced_index<'g>(call: &Call<'_, 'g>) -> Outcome<Expr<'g>> {
    let x = call.tensor("self")?;
    let indexing = Indexing::of(x, &call.optional_tensors("indices")?)?;
    if let [only] = indexing.indices[..] {
        return Ok(x.gather(indexing.location, only));
    }
    let picked = gather_at(x.transpose(&indexing.perm), &indexing.coordinates(x));
    let count = indexing.shape.len();
    Ok((0..indexing.location).fold(picked, |picked, axis| picked.move_axis(count + axis, axis)))
}

pub fn index_put<'g>(call: &Call<'_, 'g>) -> Outcome<Expr<'g>> {
    let x = call.tensor("self")?;
    let values = call.stored("values")?;
    let given = call.optional_tensors("indices")?;
    let adds = call.flag("accumulate");
    if let [before @ .., Some(mask)] = &given[..]
        && is_mask(*mask)
        && before.iter().all(Option::is_none)
        && values.ty().count().is(1)
    {
        let mask = axes::align(mask.cast(DType::Bool), before.len(), x.rank());
        let value = values.reshape(&[]);
        return Ok(mask.select(if adds { x + value } else { value }, x));
    }
    let indexing = Indexing::of(x, &given)?;
    let Indexing {
        perm,
        shape,
        location,
        ..
    } = &indexing;
    let count = indexing.shape.len();
    let others: Vec<Dim> = perm[indexing.indices.len()..]
        .iter()
        .map(|&axis| x.dim(axis))
        .collect();
    let values = values.broadcast(&[&others[..*location], shape, &others[*location..]].concat());
    let values = (0..count).fold(values, |values, axis| {
        values.move_axis(location + axis, axis)
    });
    let update = if adds { Update::Add } else { Update::Replace };
    let mut back = vec![0; perm.len()];
    for (to, &from) in perm.iter().enumerate() {
        back[from] = to;
    }
    Ok(write_at(x.transpose(perm), &indexing.coordinates(x), values, update).transpose(&back))
}

pub fn slice_scatter<'g>(call: &Call<'_, 'g>) -> Outcome<Expr<'g>> {
    let x = call.tensor("self")?;
    let source = call.stored("src")?;
    let (axis, start, step) = sliced(call, x)?;
    if step == 1 {
        return Ok(splice(x, axis, &start.smaller(&x.dim(axis)), source));
    }
    let positions = call.builder.iota(&source.dim(axis)) * step as f64 + call.builder.size(&start);
    Ok(write_at(
        x.move_axis(axis, 0),
        &[positions],
        source.move_axis(axis, 0),
        Update::Replace,
    )
    .move_axis(0, axis))
}

pub fn select_scatter<'g>(call: &Call<'_, 'g>) -> Outcome<Expr<'g>> {
    let x = call.tensor("self")?;
    let axis = call.axis("dim", x)?;
    Ok(splice(
        x,
        axis,
        &position(&call.size("index")?, &x.dim(axis)),
        call.stored("src")?.unsqueeze(axis),
    ))
}

/// `x` with `source` in place of its entries from `start`.
fn splice<'g>(x: Expr<'g>, axis: usize, start: &Dim, source: Expr<'g>) -> Expr<'g> {
    let end = start + &source.dim(axis);
    let mut parts = vec![
        part(x, axis, &Dim::ZERO, start),
        source,
        part(x, axis, &end, &(&x.dim(axis) - &end)),
    ];
    parts.retain(|&part| part == source || !part.dim(axis).is(0));
    if parts.len() == 1 {
        source
    } else {
        x.builder().concat(&parts, axis)
    }
}

pub fn diagonal<'g>(call: &Call<'_, 'g>) -> Outcome<Expr<'g>> {
    let x = call.tensor("self")?;
    let offset = call.int("offset")? as f64;
    let last = call.shape().len().saturating_sub(1);
    let rows = call.axis("dim1", x)?;
    let columns = call.axis("dim2", x)?;
    let positions = call.builder.iota(&call.dim(last)?);
    let others = (0..x.rank()).filter(|axis| ![rows, columns].contains(axis));
    let matrices = x.transpose(
        &[rows, columns]
            .into_iter()
            .chain(others)
            .collect::<Vec<_>>(),
    );
    Ok(gather_at(
        matrices,
        &[positions + (-offset).max(0.0), positions + offset.max(0.0)],
    )
    .move_axis(0, last))
}

/// `as_strided` of a contiguous tensor. The capture leaves the other cases to PyTorch.
pub fn as_strided<'g>(call: &Call<'_, 'g>) -> Outcome<Expr<'g>> {
    call.allow(&["size"]);
    let x = call.tensor("self")?;
    let builder = call.builder;
    let rank = call.shape().len();
    let offset = builder.size(
        &call
            .if_given("storage_offset", Call::size)?
            .unwrap_or_default(),
    );
    let mut positions = offset;
    for (axis, (size, stride)) in call.shape().iter().zip(call.sizes("stride")?).enumerate() {
        positions = positions + axes::align(builder.iota(size) * builder.size(&stride), axis, rank);
    }
    Ok(x.reshape(&[x.ty().count()]).gather(0, positions))
}
