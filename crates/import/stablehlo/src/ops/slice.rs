//! Operations that cut or extend axes.

use schwann_decompose::axes::ceil_div;
use schwann_decompose::slice::part;
use schwann_ir::ops::BinaryFn;
use schwann_ir::{DType, Dim, Expr, List, MAX_SIZE};

use crate::error::{Outcome, ensure};
use crate::node::Node;

/// The `len` elements of `values`, which must follow from the sizes of the inputs.
pub fn known(values: Expr<'_>, len: usize, role: &str) -> Outcome<Vec<Dim>> {
    let sizes = values
        .as_sizes()
        .ok_or_else(|| format!("{role} that depend on data are not supported"))?;
    ensure!(
        sizes.len() == len,
        "expected {len} {role}, found {}",
        sizes.len()
    );
    Ok(sizes)
}

/// Sizes that must be fixed and positive.
pub fn positive(sizes: &[Dim], role: &str) -> Outcome<Vec<usize>> {
    let fixed: Option<Vec<usize>> = sizes
        .iter()
        .map(|size| {
            size.as_size()
                .filter(|size| (1..=MAX_SIZE as usize).contains(size))
        })
        .collect();
    Ok(fixed.ok_or_else(|| {
        format!(
            "{role} must be fixed, from 1 to {MAX_SIZE}, not {}",
            List(sizes)
        )
    })?)
}

/// `index` as `int64`, without wrapping.
pub fn signed(index: Expr<'_>) -> Outcome<Expr<'_>> {
    ensure!(
        index.dtype().is_integer(),
        "indices must be integers, not {}",
        index.dtype()
    );
    Ok(if index.dtype() == DType::U64 {
        index.min(index.scalar(2_f64.powi(62)))
    } else {
        index
    }
    .cast(DType::I64))
}

/// The nearest start from which `len` entries lie within `size`.
pub fn clamped<'g>(start: Expr<'g>, len: &Dim, size: &Dim) -> Expr<'g> {
    start
        .min(start.builder().size(&(size - len)))
        .max(start.scalar(0.0))
}

/// The one element of `value`, if it follows from the sizes.
pub fn as_size(value: Expr<'_>) -> Option<Dim> {
    value.as_sizes().filter(|sizes| sizes.len() == 1)?.pop()
}

/// `len` entries of `axis`, `step` apart, from an `int64` scalar that keeps them in range.
fn take<'g>(x: Expr<'g>, axis: usize, start: Expr<'g>, len: &Dim, step: usize) -> Expr<'g> {
    match as_size(start) {
        _ if *len == x.dim(axis) && step == 1 => x,
        Some(start) => x.slice(axis, &start, len, step as i64),
        None => x.gather(axis, x.builder().iota(len) * step as f64 + start),
    }
}

pub fn slice<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let [x] = node.exactly()?;
    let starts = node.listed("start_indices", x.rank(), None)?;
    let limits = node.listed("limit_indices", x.rank(), None)?;
    let steps = positive(&node.listed("strides", x.rank(), None)?, "strides")?;
    Ok((0..x.rank()).fold(x, |x, axis| match steps[axis] {
        1 => part(x, axis, &starts[axis], &(&limits[axis] - &starts[axis])),
        step => x.slice(
            axis,
            &starts[axis],
            &ceil_div(&(&limits[axis] - &starts[axis]), step as i64),
            step as i64,
        ),
    }))
}

/// The scalar starts of `x`, one for each axis, clamped for parts of `lengths`.
pub fn starts_of<'g>(x: Expr<'g>, starts: &[Expr<'g>], lengths: &[Dim]) -> Outcome<Vec<Expr<'g>>> {
    let fits = [starts.len(), lengths.len()] == [x.rank(); 2]
        && starts.iter().all(|start| start.rank() == 0);
    ensure!(
        fits,
        "expected a scalar start and a length for each axis of {}",
        x.ty()
    );
    (0..x.rank())
        .map(|axis| Ok(clamped(signed(starts[axis])?, &lengths[axis], &x.dim(axis))))
        .collect()
}

pub fn dynamic_slice<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let (&x, starts) = node.operands.split_first().ok_or("it has no operand")?;
    let lengths = node.listed("slice_sizes", x.rank(), None)?;
    let starts = starts_of(x, starts, &lengths)?;
    Ok((0..x.rank()).fold(x, |x, axis| take(x, axis, starts[axis], &lengths[axis], 1)))
}

pub fn real_dynamic_slice<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let [x, starts, limits, steps] = node.exactly()?;
    let steps = positive(&known(steps, x.rank(), "strides")?, "strides")?;
    // JAX adds known lengths to starts that depend on data.
    let added = limits
        .as_binary(BinaryFn::Add)
        .filter(|[from, _]| *from == starts)
        .map(|[_, spans]| spans);
    let spans = node.bind_dims(added.unwrap_or_else(|| limits - starts))?;
    ensure!(
        spans.len() == x.rank(),
        "expected a start and a limit for each axis of {}",
        x.ty()
    );
    let starts = signed(starts)?;
    Ok(spans.into_iter().enumerate().fold(x, |x, (axis, span)| {
        let start = part(starts, 0, &axis.into(), &Dim::ONE).reshape(&[]);
        let start = if start.as_sizes().is_some() {
            start
        } else {
            clamped(start, &span, &x.dim(axis))
        };
        take(
            x,
            axis,
            start,
            &ceil_div(&span, steps[axis] as i64),
            steps[axis],
        )
    }))
}

/// What is put around and between the entries of each axis. A negative amount at an end cuts.
pub struct Padding {
    pub before: Vec<Dim>,
    pub after: Vec<Dim>,
    pub between: Vec<Dim>,
}

impl Padding {
    /// From a pair of amounts for each axis, and the distance that its entries are to have.
    pub fn of_window(pairs: &[Dim], dilations: &[Dim]) -> Self {
        let [before, after] =
            [0, 1].map(|end| pairs.iter().skip(end).step_by(2).cloned().collect());
        Self {
            before,
            after,
            between: dilations
                .iter()
                .map(|dilation| dilation - &Dim::ONE)
                .collect(),
        }
    }

    pub fn apply<'g>(&self, x: Expr<'g>, fill: Expr<'g>) -> Outcome<Expr<'g>> {
        ensure!(
            fill.rank() == 0 && fill.dtype() == x.dtype(),
            "cannot pad {} with {}",
            x.ty(),
            fill.ty()
        );
        Ok(match fill.as_scalar() {
            Some(fill) => self.with_constant(x, fill),
            None => {
                let is_inside = self.with_constant(
                    x.builder().scalar(DType::Bool, 1.0).broadcast(&x.shape()),
                    0.0,
                );
                is_inside.select(self.with_constant(x, 0.0), fill)
            }
        })
    }

    fn with_constant<'g>(&self, x: Expr<'g>, fill: f64) -> Expr<'g> {
        let spaced = self
            .between
            .iter()
            .enumerate()
            .fold(x, |x, (axis, gap)| space_out(x, axis, gap, fill));
        let added = |amounts: &[Dim]| {
            amounts
                .iter()
                .map(|amount| amount.larger(&Dim::ZERO))
                .collect::<Vec<_>>()
        };
        let before = added(&self.before);
        let after = added(&self.after);
        (0..x.rank()).fold(spaced.pad(&before, &after, fill), |padded, axis| {
            let len = &(&self.before[axis] + &spaced.dim(axis)) + &self.after[axis];
            part(padded, axis, &(&before[axis] - &self.before[axis]), &len)
        })
    }
}

fn space_out<'g>(x: Expr<'g>, axis: usize, gap: &Dim, fill: f64) -> Expr<'g> {
    if gap.is(0) {
        return x;
    }
    let mut shape = x.shape();
    let mut gaps = vec![Dim::ZERO; x.rank() + 1];
    let none = gaps.clone();
    shape[axis] = &shape[axis] * &(gap + &Dim::ONE);
    gaps[axis + 1] = gap.clone();
    let spaced = x
        .unsqueeze(axis + 1)
        .pad(&none, &gaps, fill)
        .reshape(&shape);
    let len = &shape[axis] - gap;
    // An empty axis has no gap to lose, but a free one is taken not to be empty, which keeps its
    // symbolic dim simple.
    part(
        spaced,
        axis,
        &Dim::ZERO,
        &if x.dim(axis).is(0) { Dim::ZERO } else { len },
    )
}

pub fn pad<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let [x, fill] = node.exactly()?;
    Padding {
        before: node.listed("edge_padding_low", x.rank(), None)?,
        after: node.listed("edge_padding_high", x.rank(), None)?,
        between: node.listed("interior_padding", x.rank(), None)?,
    }
    .apply(x, fill)
}

pub fn dynamic_pad<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let [x, fill, before, after, between] = node.exactly()?;
    let amounts = |values| known(values, x.rank(), "amounts of padding");
    Padding {
        before: amounts(before)?,
        after: amounts(after)?,
        between: amounts(between)?,
    }
    .apply(x, fill)
}
