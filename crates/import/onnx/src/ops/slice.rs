//! Slice, Split, Pad and CenterCropPad.

pub use schwann_decompose::slice::*;
use schwann_ir::{DType, Dim, Expr, List, MAX_SIZE};

use super::axes::{self, ceil_div};
use super::dynamic::{self, Listed};
use crate::error::{Outcome, ensure};
use crate::node::Node;

pub fn slice<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    if node.varying_input(3)?.or(node.varying_input(4)?).is_some() {
        return dynamic::slice(node);
    }
    let mut x = node.input(0)?;
    let listed = node.axes_either_way(3)?;
    let bounds = |name: &str, index: usize| match (node.optional_input(index), &listed) {
        // Bounds that were themselves sliced out of data have a length that only the axes tell.
        (Some(bounds), Some(listed)) if bounds.ty().static_shape().is_none() => {
            node.bind_signed_dims(bounds.reshape(&[listed.len().into()]))
        }
        _ => node
            .sizes_either_way(name, index)?
            .ok_or_else(|| format!("the {name} are missing")),
    };
    let starts = bounds("starts", 1)?;
    let ends = bounds("ends", 2)?;
    let listed = listed.unwrap_or_else(|| (0..starts.len() as i64).collect());
    let steps = node
        .optional_constants(4)?
        .unwrap_or_else(|| vec![1; starts.len()]);
    ensure!(
        [ends.len(), listed.len(), steps.len()] == [starts.len(); 3],
        "starts, ends, axes and steps differ in length"
    );
    for (index, axis) in axes::resolve_all(&listed, x.rank())?
        .into_iter()
        .enumerate()
    {
        // Any longer step also takes just one entry.
        let step = steps[index].clamp(-MAX_SIZE, MAX_SIZE);
        ensure!(step != 0, "a step cannot be 0");
        let (start, len) = span(&x.dim(axis), &starts[index], &ends[index], step);
        x = if step == 1 {
            part(x, axis, &start, &len)
        } else {
            x.slice(axis, &start, &len, step)
        };
    }
    Ok(x)
}

/// The first entry and the number of entries. An empty slice may start anywhere, which saves some
/// clamping.
fn span(size: &Dim, start: &Dim, end: &Dim, step: i64) -> (Dim, Dim) {
    let start = position(start, size);
    let end = position(end, size);
    let last = size - &Dim::ONE;
    let (start, distance) = if step > 0 {
        let start = start.larger(&Dim::ZERO);
        let distance = &end.smaller(size) - &start;
        (start, distance)
    } else {
        let start = if start == last {
            last
        } else {
            start.larger(&Dim::ZERO).smaller(&last)
        };
        let distance = &start - &end.larger(&-&Dim::ONE);
        (start, distance)
    };
    (start, ceil_div(&distance, step.abs()).larger(&Dim::ZERO))
}

pub fn split<'g>(node: &Node<'_, 'g>) -> Outcome<Vec<Expr<'g>>> {
    let x = node.input(0)?;
    let axis = axes::resolve(node.int("axis", 0)?, x.rank())?;
    let size = x.dim(axis);
    let count = node.proto.output.len();
    ensure!(
        count > 0 && node.int("num_outputs", count as i64)? == count as i64,
        "it cannot have {count} outputs"
    );
    let lengths = node
        .sizes_either_way("split", 1)?
        .filter(|lengths| !lengths.is_empty())
        .unwrap_or_else(|| {
            let mut lengths = vec![ceil_div(&size, count as i64); count];
            lengths[count - 1] = &size - &(&lengths[0] * &Dim::from(count - 1));
            lengths
        });
    ensure!(
        lengths.len() == count,
        "expected {count} lengths, found {}",
        List(&lengths)
    );

    // The reshape does nothing but require that the parts cover the axis.
    let mut covered = x.shape();
    covered[axis] = lengths.iter().fold(Dim::ZERO, |total, len| &total + len);
    let x = x.reshape(&covered);
    let mut start = Dim::ZERO;
    let parts = lengths.iter().map(|len| {
        let taken = part(x, axis, &start, len);
        start = &start + len;
        taken
    });
    Ok(parts.collect())
}

pub fn pad<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let x = node.input(0)?;
    let (amounts, listed) = match node.varying_input(3)? {
        Some(listed) => {
            let listed = Listed::new(listed, x.rank());
            let amounts = node.input(1)?;
            let ends = [Dim::ZERO, listed.count()]
                .map(|first| listed.spread(part(amounts, 0, &first, &listed.count()), 0.0));
            (node.bind_signed_dims(node.builder.concat(&ends, 0))?, None)
        }
        None => (
            node.sizes_either_way("pads", 1)?
                .ok_or("the pads are missing")?,
            node.optional_constants(3)?,
        ),
    };
    let fill = node
        .optional_float("value")?
        .map(|fill| x.scalar(fill))
        .or_else(|| node.optional_input(2));
    let listed = listed.unwrap_or_else(|| (0..x.rank() as i64).collect());
    ensure!(
        amounts.len() == 2 * listed.len(),
        "expected {} pads, found {}",
        2 * listed.len(),
        amounts.len()
    );
    let borders = [
        ("constant", None),
        ("edge", Some(Border::Edge)),
        ("reflect", Some(Border::Reflect)),
        ("wrap", Some(Border::Wrap)),
    ];
    let border = node.choice("mode", &borders)?;

    let mut signed = vec![[Dim::ZERO; 2]; x.rank()];
    for (index, axis) in axes::resolve_all(&listed, x.rank())?
        .into_iter()
        .enumerate()
    {
        signed[axis] = [
            amounts[index].clone(),
            amounts[listed.len() + index].clone(),
        ];
    }
    let [before, after] = [0, 1].map(|end| {
        signed
            .iter()
            .map(|pair| pair[end].larger(&Dim::ZERO))
            .collect::<Vec<_>>()
    });
    // A negative amount cuts. Written as these differences, the cuts cancel out of the result's
    // size.
    let cut = |mut x: Expr<'g>| {
        for (axis, [front, back]) in signed.iter().enumerate() {
            let front_cut = &before[axis] - front;
            let back_cut = &after[axis] - back;
            let len = &(x.dim(axis) - back_cut) - &front_cut;
            x = part(x, axis, &front_cut, &len);
        }
        x
    };
    // Borders repeat what is left after the cut, whereas a cut may reach into constant padding.
    Ok(match border {
        Some(border) => (0..x.rank()).fold(cut(x), |x, axis| {
            extend(x, axis, &before[axis], &after[axis], border)
        }),
        None => cut(surround(
            x,
            &before,
            &after,
            fill.map_or(x.scalar(0.0), |fill| fill.reshape(&[])),
        )),
    })
}

fn surround<'g>(x: Expr<'g>, before: &[Dim], after: &[Dim], fill: Expr<'g>) -> Expr<'g> {
    match fill.as_scalar() {
        Some(constant) => x.pad(before, after, constant),
        None => {
            let is_inside = x
                .builder()
                .scalar(DType::Bool, 1.0)
                .broadcast(&x.shape())
                .pad(before, after, 0.0);
            is_inside.select(x.pad(before, after, 0.0), fill)
        }
    }
}

/// Where an odd number of entries is cut or added, the odd one is at the back.
pub fn center_crop_pad<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let x = node.input(0)?;
    let sizes = node.sizes(1)?;
    let listed = node
        .ints("axes")?
        .map_or(Ok((0..x.rank()).collect()), |axes| {
            axes::resolve_all(axes, x.rank())
        })?;
    ensure!(
        sizes.len() == listed.len(),
        "expected {} sizes, found {}",
        listed.len(),
        List(&sizes)
    );
    let half = |excess: Dim| excess.larger(&Dim::ZERO).floor_div(&2_i64.into());
    let mut spans: Vec<_> = x
        .shape()
        .into_iter()
        .map(|size| (Dim::ZERO, size))
        .collect();
    for (axis, size) in listed.into_iter().zip(sizes) {
        spans[axis] = (
            half(&x.dim(axis) - &size) - half(&size - &x.dim(axis)),
            size,
        );
    }
    Ok(padded_slice(x, 0, &spans))
}
