//! Operators whose axes, or the markers in whose shapes, depend on data.
//!
//! The rank of each result is still known. So the sizes are worked out by graph operators and then
//! bound to new symbols, and nothing has to be compiled at run time.

use schwann_ir::ops::{ArgSort, BinaryFn, Comparison, Reduction};
use schwann_ir::{DType, Dim, Expr, MAX_RANK, MAX_SIZE};

use super::axes;
use super::math::is_negative;
use super::slice::part;
use crate::error::{Outcome, ensure};
use crate::node::Node;

/// Axes of a tensor that an input lists.
#[derive(Clone, Copy)]
pub struct Listed<'g> {
    /// `bool[count, rank]`: which axis each entry names.
    matches: Expr<'g>,
}

impl<'g> Listed<'g> {
    pub fn new(axes: Expr<'g>, rank: usize) -> Self {
        // Looking them up resolves the negative ones and refuses those that are out of range.
        let all = axes.builder().iota(&rank.into());
        Self {
            matches: all
                .gather(0, axes.reshape(&[axes.ty().count(), Dim::ONE]))
                .compare(Comparison::Equal, all),
        }
    }

    pub fn count(self) -> Dim {
        self.matches.dim(0)
    }

    /// For each axis, whether it is listed.
    fn flags(self) -> Expr<'g> {
        self.matches
            .reduce(Reduction::Max, &[0])
            .reshape(&[self.matches.dim(1)])
    }

    /// For each axis, the entry of `values` that goes with it, or else `default`.
    pub fn spread(self, values: Expr<'g>, default: f64) -> Expr<'g> {
        let values = values.cast(DType::I64).reshape(&[self.count(), Dim::ONE]);
        let picked = self
            .matches
            .select(values, values.scalar(0.0))
            .reduce(Reduction::Sum, &[0]);
        self.flags().select(
            picked.reshape(&[self.matches.dim(1)]),
            values.scalar(default),
        )
    }
}

/// The number of entries of a list of axes or sizes.
pub fn length(list: Expr) -> Outcome<usize> {
    let count = list
        .ty()
        .count()
        .as_size()
        .filter(|&count| count <= 2 * MAX_RANK);
    count.ok_or_else(|| {
        format!(
            "the rank would depend on the length of {}, which is not supported yet",
            list.ty()
        )
    })
}

fn entry(vector: Expr<'_>, index: usize) -> Expr<'_> {
    part(vector, 0, &index.into(), &Dim::ONE)
}

/// Works out the markers 0 and -1 of a shape.
pub fn reshape<'g>(
    node: &Node<'_, 'g>,
    x: Expr<'g>,
    requested: Expr<'g>,
    zero_copies: bool,
) -> Outcome<Expr<'g>> {
    let builder = node.builder;
    let rank = length(requested)?;
    let mut sizes = requested.reshape(&[rank.into()]);
    if zero_copies {
        let mut own = x.shape();
        own.resize(rank, Dim::ZERO);
        sizes = sizes
            .compare(Comparison::Equal, sizes.scalar(0.0))
            .select(builder.sizes(&own), sizes);
    }
    let is_inferred = sizes.compare(Comparison::Equal, sizes.scalar(-1.0));
    let others = is_inferred
        .select(sizes.scalar(1.0), sizes)
        .reduce(Reduction::Product, &[0]);
    let inferred = builder.size(&x.ty().count()) / others.max(others.scalar(1.0));
    let mut shape = node.bind_dims(is_inferred.select(inferred, sizes))?;
    // Sizes that were known stay known, for the operators that follow.
    for (size, known) in shape.iter_mut().zip(crate::node::known_entries(requested)) {
        if let Some(known) = known.filter(|known| !known.is(0) && Dim::ZERO.is_at_most(known)) {
            *size = known;
        }
    }
    Ok(x.reshape(&shape))
}

pub fn squeeze<'g>(node: &Node<'_, 'g>, x: Expr<'g>, listed: Listed<'g>) -> Outcome<Expr<'g>> {
    let count = listed
        .count()
        .as_size()
        .ok_or("the rank would depend on the number of axes, which is not supported yet")?;
    ensure!(count <= x.rank(), "{} has no {count} axes", x.ty());
    let kept_first = node
        .builder
        .apply(ArgSort { descending: false }, &[listed.flags()]);
    let kept = part(kept_first, 0, &Dim::ZERO, &(x.rank() - count).into());
    Ok(x.reshape(&node.bind_dims(node.builder.sizes(&x.shape()).gather(0, kept))?))
}

pub fn unsqueeze<'g>(node: &Node<'_, 'g>, x: Expr<'g>, axes: Expr<'g>) -> Outcome<Expr<'g>> {
    let is_new = Listed::new(axes, x.rank() + length(axes)?).flags();
    let old_so_far = (-is_new.cast(DType::I64) + 1.0).cumsum(0);
    let sizes = node.builder.sizes(&[vec![Dim::ONE], x.shape()].concat());
    Ok(x.reshape(
        &node.bind_dims(sizes.gather(0, is_new.select(old_so_far.scalar(0.0), old_so_far)))?,
    ))
}

/// Splits each axis into a kept and a reduced one, of which one has size 1. The reduced axes keep
/// that size.
pub fn reduce<'g>(
    node: &Node<'_, 'g>,
    x: Expr<'g>,
    listed: Listed<'g>,
    all_if_empty: bool,
    reducer: impl Fn(Expr<'g>, &[usize]) -> Expr<'g>,
) -> Outcome<Expr<'g>> {
    let sizes = node.builder.sizes(&x.shape()).unsqueeze(1);
    let mut is_reduced = listed.flags().unsqueeze(1);
    if all_if_empty {
        is_reduced = is_reduced.max(
            node.builder
                .size(&listed.count())
                .compare(Comparison::Equal, sizes.scalar(0.0)),
        );
    }
    let pairs = [
        is_reduced.select(sizes.scalar(1.0), sizes),
        is_reduced.select(sizes, sizes.scalar(1.0)),
    ];
    let split = node.bind_dims(node.builder.concat(&pairs, 1))?;
    let reduced: Vec<usize> = (1..split.len()).step_by(2).collect();
    Ok(reducer(x.reshape(&split), &reduced).reshape(&axes::without(&split, &reduced)))
}

/// `x` as `[outer, axis, inner]`.
pub fn around_axis<'g>(node: &Node<'_, 'g>, x: Expr<'g>, axis: Expr<'g>) -> Outcome<Expr<'g>> {
    let shape = x.shape();
    let choices = (0..shape.len())
        .flat_map(|at| [&shape[..at], &shape[at..=at], &shape[at + 1..]].map(Dim::product));
    let choices = node
        .builder
        .sizes(&choices.collect::<Vec<_>>())
        .reshape(&[shape.len().into(), 3_i64.into()]);
    Ok(x.reshape(&node.bind_dims(choices.gather(0, axis.reshape(&[])))?))
}

/// Looks up the entries of every axis, since any of them may be sliced, with any step.
pub fn slice<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let builder = node.builder;
    let x = node.input(0)?;
    let starts = node.input(1)?;
    let ends = node.input(2)?;
    let listed = node.optional_input(3).map_or_else(
        || length(starts).map(|count| builder.iota(&count.into())),
        Ok,
    )?;
    let listed = Listed::new(listed, x.rank());
    let sizes = builder.sizes(&x.shape());
    let bounded = |values: Expr<'g>| {
        values
            .max(values.scalar(-MAX_SIZE as f64))
            .min(values.scalar(MAX_SIZE as f64))
    };
    let steps = node
        .optional_input(4)
        .map_or(sizes.scalar(1.0).broadcast(&sizes.shape()), |steps| {
            bounded(listed.spread(steps, 1.0))
        });

    let backwards = is_negative(steps).cast(DType::I64);
    let position = |bounds: Expr<'g>, default: f64, lowest: Expr<'g>| {
        let bounds = bounded(listed.spread(bounds, default));
        is_negative(bounds)
            .select(bounds + sizes, bounds)
            .max(lowest)
            .min(sizes - backwards)
    };
    let starts = position(starts, 0.0, sizes.scalar(0.0));
    let ends = position(ends, MAX_SIZE as f64, -backwards);
    let rounding = steps - (-backwards * 2.0 + 1.0);
    let lengths = node.bind_dims(((ends - starts + rounding) / steps).max(sizes.scalar(0.0)))?;
    let take = |x: Expr<'g>, (axis, len)| {
        x.gather(
            axis,
            builder.iota(len).binary(BinaryFn::Mul, entry(steps, axis)) + entry(starts, axis),
        )
    };
    Ok(lengths.iter().enumerate().fold(x, take))
}
