//! Reductions over sliding windows: pooling and scans.

use schwann_decompose::axes::reversed;
use schwann_ir::ops::{Reduction, Scan, ScanReduction};
use schwann_ir::{Dim, Expr};

use super::reduce::{Reducer, is_identity};
use super::slice::{Padding, known, positive};
use crate::error::Outcome;
use crate::node::Node;

/// How a window moves along every axis.
struct Window {
    sizes: Vec<Dim>,
    strides: Vec<usize>,
    dilations: Vec<usize>,
    padding: Padding,
}

impl Window {
    fn new(
        sizes: Vec<Dim>,
        strides: &[Dim],
        base_dilations: &[Dim],
        dilations: &[Dim],
        padding: &[Dim],
    ) -> Outcome<Self> {
        Ok(Self {
            sizes,
            strides: positive(strides, "strides")?,
            dilations: positive(dilations, "dilations")?,
            padding: Padding::of_window(padding, base_dilations),
        })
    }

    /// The axes on which the window is larger than 1 or strided.
    fn moving_axes(&self) -> Vec<usize> {
        (0..self.sizes.len())
            .filter(|&axis| !self.sizes[axis].is(1) || self.strides[axis] != 1)
            .collect()
    }

    /// JAX writes a cumulative sum or product as windows that are as long as the axis, and hang
    /// over one end.
    fn as_scan<'g>(&self, reducer: &Reducer<'g>, x: Expr<'g>) -> Option<Expr<'g>> {
        let [axis] = self.moving_axes().try_into().ok()?;
        let [reduction] = reducer.reductions()?.try_into().ok()?;
        let scan = match reduction {
            Reduction::Sum => ScanReduction::Sum,
            Reduction::Product => ScanReduction::Product,
            Reduction::Max | Reduction::Min => return None,
        };
        let none = vec![Dim::ZERO; x.rank()];
        let Padding {
            before,
            after,
            between,
        } = &self.padding;
        let mut overhang = none.clone();
        overhang[axis] = x.dim(axis) - Dim::ONE;
        let is_plain = [self.strides[axis], self.dilations[axis]] == [1, 1] && *between == none;
        if !is_plain
            || self.sizes[axis] != x.dim(axis)
            || !is_identity(reducer.initial[0], reduction)
        {
            return None;
        }
        let total = |entries| {
            x.builder().apply(
                Scan {
                    reduction: scan,
                    axis,
                },
                &[entries],
            )
        };
        if [before, after] == [&overhang, &none] {
            return Some(total(x));
        }
        ([before, after] == [&none, &overhang]).then(|| reversed(total(reversed(x, axis)), axis))
    }

    fn reduce<'g>(
        &self,
        node: &Node<'_, 'g>,
        reducer: &Reducer<'g>,
        tensors: &[Expr<'g>],
    ) -> Outcome<Vec<Expr<'g>>> {
        if let Some(totals) = self.as_scan(reducer, tensors[0]) {
            return Ok(vec![totals]);
        }
        let sizes = positive(&self.sizes, "the sizes of a window")?;
        let moving = self.moving_axes();
        let slide = |(&x, &initial): (&Expr<'g>, &Expr<'g>)| {
            let step = |x: Expr<'g>, &axis: &usize| {
                x.windows(axis, sizes[axis], self.strides[axis], self.dilations[axis])
            };
            Ok(moving.iter().fold(self.padding.apply(x, initial)?, step))
        };
        let windows = tensors
            .iter()
            .zip(&reducer.initial)
            .map(slide)
            .collect::<Outcome<Vec<_>>>()?;
        reducer.apply(
            node,
            &windows,
            &(sizes.len()..).take(moving.len()).collect::<Vec<_>>(),
        )
    }
}

pub fn reduce_window<'g>(node: &Node<'_, 'g>) -> Outcome<Vec<Expr<'g>>> {
    let [body] = node.regions()?;
    let (reducer, tensors) = Reducer::of(node, body, &node.operands)?;
    let rank = tensors[0].rank();
    let window = Window::new(
        node.listed("window_dimensions", rank, None)?,
        &node.listed("window_strides", rank, Some(1))?,
        &node.listed("base_dilations", rank, Some(1))?,
        &node.listed("window_dilations", rank, Some(1))?,
        &node.listed("padding", 2 * rank, Some(0))?,
    )?;
    window.reduce(node, &reducer, &tensors)
}

/// The custom call whose last operands are the attributes of `reduce_window`.
pub fn dynamic_reduce_window<'g>(node: &Node<'_, 'g>) -> Outcome<Vec<Expr<'g>>> {
    let (operands, settings) = node
        .operands
        .split_last_chunk::<5>()
        .ok_or("the operands for its window are missing")?;
    let called = node
        .attribute("called_computations")?
        .as_list()
        .and_then(|called| called.first()?.as_text());
    let (reducer, tensors) = Reducer::of(
        node,
        &node.function(called.ok_or("it names no reducer")?)?,
        operands,
    )?;
    let rank = tensors[0].rank();
    let [sizes, strides, base_dilations, dilations, padding] = *settings;
    let read = |values, len| known(values, len, "settings of a window");
    let window = Window::new(
        read(sizes, rank)?,
        &read(strides, rank)?,
        &read(base_dilations, rank)?,
        &read(dilations, rank)?,
        &read(padding, 2 * rank)?,
    )?;
    window.reduce(node, &reducer, &tensors)
}
