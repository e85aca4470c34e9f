//! Operators that rearrange or repeat whole tensors.

use schwann_ir::{Dim, Expr, List, MAX_RANK, Relation, Requirement};

use super::axes;
use super::dynamic::{self, Listed};
use crate::error::{Outcome, ensure};
use crate::node::Node;

/// Only constants are read as the markers 0 and -1. A size that turns out to be 0 at run time means
/// an empty axis, as it did in the program that was exported.
pub fn reshape<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let x = node.input(0)?;
    let zero_copies = !node.flag("allowzero", false)?;
    let Some(requested) = node.known_sizes(1)? else {
        return dynamic::reshape(node, x, node.input(1)?, zero_copies);
    };
    ensure!(
        requested.len() <= MAX_RANK,
        "the shape has more than {MAX_RANK} axes"
    );
    let mut shape = requested.clone();
    if zero_copies {
        for (axis, size) in shape.iter_mut().enumerate().filter(|(_, size)| size.is(0)) {
            *size = x.dim(axis);
        }
    }
    if let Some(inferred) = shape.iter().position(|size| size.is(-1)) {
        let others = axes::without(&shape, &[inferred]);
        let is_determined = others.iter().filter_map(Dim::as_const).all(|size| size > 0);
        ensure!(
            is_determined,
            "the -1 in {} cannot be worked out for {}",
            List(&requested),
            x.ty()
        );
        shape[inferred] = x.ty().count().floor_div(&Dim::product(&others));
    }
    Ok(x.reshape(&shape))
}

pub fn flatten<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let x = node.input(0)?;
    let axis = node.int("axis", 1)?;
    let axis = if axis == x.rank() as i64 {
        x.rank()
    } else {
        axes::resolve(axis, x.rank())?
    };
    let shape = x.shape();
    Ok(x.reshape(&[Dim::product(&shape[..axis]), Dim::product(&shape[axis..])]))
}

pub fn squeeze<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let x = node.input(0)?;
    if let Some(listed) = node.varying_input(1)? {
        return dynamic::squeeze(node, x, Listed::new(listed, x.rank()));
    }
    let shape = x.shape();
    let is_one = |axis: usize| {
        Requirement {
            left: x.dim(axis),
            relation: Relation::Equal,
            right: Dim::ONE,
        }
        .decide()
    };
    let squeezed = match node.axes_either_way(1)?.filter(|axes| !axes.is_empty()) {
        Some(listed) => axes::resolve_all(&listed, shape.len())?,
        None => {
            let is_decided = (0..shape.len()).all(|axis| is_one(axis).is_some());
            ensure!(
                is_decided,
                "the rank would depend on the sizes of {}, which is not supported yet; give `axes`",
                x.ty()
            );
            (0..shape.len())
                .filter(|&axis| is_one(axis) == Some(true))
                .collect()
        }
    };
    for &axis in &squeezed {
        ensure!(
            is_one(axis) != Some(false),
            "axis {axis} of {} does not have size 1",
            x.ty()
        );
    }
    Ok(x.reshape(&axes::without(&shape, &squeezed)))
}

pub fn unsqueeze<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    if let Some(listed) = node.varying_input(1)? {
        return dynamic::unsqueeze(node, node.input(0)?, listed);
    }
    let x = node.input(0)?;
    let listed = node.axes_either_way(1)?.ok_or("the axes are missing")?;
    ensure!(
        listed.len() <= MAX_RANK,
        "the result has more than {MAX_RANK} axes"
    );
    let mut inserted = axes::resolve_all(&listed, x.rank() + listed.len())?;
    inserted.sort_unstable();
    let mut shape = x.shape();
    for axis in inserted {
        shape.insert(axis, Dim::ONE);
    }
    Ok(x.reshape(&shape))
}

pub fn transpose<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let x = node.input(0)?;
    let perm = match node.ints("perm")? {
        Some(perm) => axes::resolve_all(perm, x.rank())?,
        None => (0..x.rank()).rev().collect(),
    };
    Ok(x.transpose(&perm))
}

pub fn expand<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let x = node.input(0)?;
    let requested = node.sizes(1)?;
    let shape = x.common_shape(&requested);
    let fits = requested
        .iter()
        .rev()
        .zip(shape.iter().rev())
        .all(|(from, to)| {
            Requirement {
                left: from.clone(),
                relation: Relation::BroadcastsTo,
                right: to.clone(),
            }
            .decide()
                != Some(false)
        });
    ensure!(
        fits,
        "cannot broadcast {} with {}",
        x.ty(),
        List(&requested)
    );
    Ok(x.broadcast(&shape))
}

pub fn tile<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let x = node.input(0)?;
    let repeats = node.sizes(1)?;
    ensure!(
        repeats.len() == x.rank(),
        "expected a number of repeats for each axis of {}",
        x.ty()
    );
    let mut spaced = Vec::new();
    let mut repeated = Vec::new();
    let mut merged = Vec::new();
    for (size, count) in x.shape().into_iter().zip(repeats) {
        merged.push(&count * &size);
        spaced.extend([Dim::ONE, size.clone()]);
        repeated.extend([count, size]);
    }
    Ok(x.reshape(&spaced).broadcast(&repeated).reshape(&merged))
}

pub fn concat<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let parts = node.all_inputs()?;
    let axis = axes::resolve(node.required_int("axis")?, parts[0].rank())?;
    Ok(if let [only] = parts[..] {
        only
    } else {
        node.builder.concat(&parts, axis)
    })
}

/// An image that trades channels for square blocks of pixels.
struct Blocks<'g> {
    x: Expr<'g>,
    shape: [Dim; 4],
    side: Dim,
    /// Whether the position in a block is the slower part of a channel's number.
    is_block_major: bool,
}

impl<'g> Blocks<'g> {
    fn of(node: &Node<'_, 'g>) -> Outcome<Self> {
        let x = node.input(0)?;
        let side = node.required_int("blocksize")?;
        ensure!(side > 0, "the block size cannot be {side}");
        let shape = x
            .shape()
            .try_into()
            .map_err(|_| format!("expected 4 axes, found {}", x.ty()))?;
        Ok(Self {
            x,
            shape,
            side: side.into(),
            is_block_major: node.choice("mode", &[("DCR", true), ("CRD", false)])?,
        })
    }
}

pub fn depth_to_space<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let Blocks {
        x,
        shape: [batch, depth, height, width],
        side,
        is_block_major,
    } = Blocks::of(node)?;
    let channels = depth.floor_div(&(&side * &side));
    let (split, perm) = if is_block_major {
        (
            [&batch, &side, &side, &channels, &height, &width],
            [0, 3, 4, 1, 5, 2],
        )
    } else {
        (
            [&batch, &channels, &side, &side, &height, &width],
            [0, 1, 4, 2, 5, 3],
        )
    };
    Ok(x.reshape(&split.map(Dim::clone))
        .transpose(&perm)
        .reshape(&[batch, channels, &height * &side, width * side]))
}

pub fn space_to_depth<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let Blocks {
        x,
        shape: [batch, channels, height, width],
        side,
        is_block_major,
    } = Blocks::of(node)?;
    let rows = height.floor_div(&side);
    let columns = width.floor_div(&side);
    let split = [&batch, &channels, &rows, &side, &columns, &side].map(Dim::clone);
    let perm = if is_block_major {
        [0, 3, 5, 1, 2, 4]
    } else {
        [0, 1, 3, 5, 2, 4]
    };
    Ok(x.reshape(&split).transpose(&perm).reshape(&[
        batch,
        channels * (&side * &side),
        rows,
        columns,
    ]))
}
