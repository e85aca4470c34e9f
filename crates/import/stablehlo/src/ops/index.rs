//! Operations that read or write windows whose starts are data.

use schwann_decompose::axes::align;
use schwann_decompose::slice::part;
use schwann_ir::ops::{BinaryFn, Comparison, Scatter, Update};
use schwann_ir::{DType, Dim, Expr};

use super::axes::{self, others, sizes_of};
use super::scalar::{Combiner, Scalar};
use super::slice::{as_size, clamped, signed, starts_of};
use crate::error::{Outcome, ensure};
use crate::node::Node;

/// The attribute names that gather and scatter have for the same five lists of axes.
struct DimensionNames {
    window: &'static str,
    collapsed: &'static str,
    operand_batching: &'static str,
    index_batching: &'static str,
    index_map: &'static str,
}

const GATHER: DimensionNames = DimensionNames {
    window: "offset_dims",
    collapsed: "collapsed_slice_dims",
    operand_batching: "operand_batching_dims",
    index_batching: "start_indices_batching_dims",
    index_map: "start_index_map",
};
const SCATTER: DimensionNames = DimensionNames {
    window: "update_window_dims",
    collapsed: "inserted_window_dims",
    operand_batching: "input_batching_dims",
    index_batching: "scatter_indices_batching_dims",
    index_map: "scatter_dims_to_operand_dims",
};

/// A batch of windows in an operand. The *outer* tensor holds their elements: the result, or the
/// updates.
struct Windows<'g> {
    batch: Vec<Dim>,
    /// For each axis of the batch, its axis in the outer tensor.
    outer_batch_axes: Vec<usize>,
    /// For each axis of the operand, its axis in the outer tensor. Without one, a window has one
    /// entry there.
    outer_axes: Vec<Option<usize>>,
    /// For each axis of the operand, where the windows start; `None` for 0. They broadcast to the
    /// batch.
    starts: Vec<Option<Expr<'g>>>,
}

impl<'g> Windows<'g> {
    fn of(
        node: &Node<'_, 'g>,
        names: DimensionNames,
        x: Expr<'g>,
        indices: Expr<'g>,
    ) -> Outcome<Self> {
        // The printer leaves out a 0.
        let vector_axis = node
            .axes("index_vector_dim", indices.rank() + 1)?
            .first()
            .copied()
            .unwrap_or(0);
        let batching = node.axes(names.operand_batching, x.rank())?;
        let index_batching = node.axes(names.index_batching, indices.rank())?;
        let indices = signed(if vector_axis == indices.rank() {
            indices.unsqueeze(vector_axis)
        } else {
            indices
        })?;
        let mapped = node.axes(names.index_map, x.rank())?;
        let batch = sizes_of(indices, &others(indices.rank(), &[vector_axis]));
        let kept = others(
            x.rank(),
            &[node.axes(names.collapsed, x.rank())?, batching.clone()].concat(),
        );
        let window_axes = node.axes(names.window, batch.len() + kept.len())?;
        let fits = window_axes.len() == kept.len()
            && indices.dim(vector_axis) == mapped.len().into()
            && batching.len() == index_batching.len()
            && !index_batching.contains(&vector_axis)
            && !batching.iter().any(|axis| mapped.contains(axis));
        ensure!(
            fits,
            "its dimension numbers do not fit {} and the indices {}",
            x.ty(),
            indices.ty()
        );

        let mut outer_axes = vec![None; x.rank()];
        let mut starts = vec![None; x.rank()];
        for (&axis, &outer_axis) in kept.iter().zip(&window_axes) {
            outer_axes[axis] = Some(outer_axis);
        }
        for (entry, axis) in mapped.into_iter().enumerate() {
            starts[axis] =
                Some(part(indices, vector_axis, &entry.into(), &Dim::ONE).reshape(&batch));
        }
        for (axis, index_axis) in batching.into_iter().zip(index_batching) {
            let own = index_axis - usize::from(index_axis > vector_axis);
            // The reshape requires the two sizes to be equal.
            starts[axis] = Some(
                align(
                    node.builder.iota(&x.dim(axis)).reshape(&batch[own..=own]),
                    own,
                    batch.len(),
                )
                .with_rank(batch.len()),
            );
        }
        Ok(Self {
            outer_batch_axes: others(batch.len() + kept.len(), &window_axes),
            batch,
            outer_axes,
            starts,
        })
    }

    /// The axes of the operand that have starts.
    fn indexed(&self) -> Vec<usize> {
        (0..self.starts.len())
            .filter(|&axis| self.starts[axis].is_some())
            .collect()
    }

    /// The axes in the outer tensor of the axes of [`Self::coordinates`].
    fn outer_coordinate_axes(&self) -> Vec<usize> {
        self.outer_batch_axes
            .iter()
            .copied()
            .chain(
                self.indexed()
                    .into_iter()
                    .filter_map(|axis| self.outer_axes[axis]),
            )
            .collect()
    }

    /// For each indexed axis, the entry that each element lies at; and the shape that all these
    /// broadcast to.
    fn coordinates(&self, lengths: &[Dim]) -> (Vec<Expr<'g>>, Vec<Dim>) {
        let rank = self.outer_coordinate_axes().len();
        let mut shape = self.batch.clone();
        let mut coordinates = Vec::new();
        for (axis, start) in self
            .starts
            .iter()
            .enumerate()
            .filter_map(|(axis, start)| Some((axis, (*start)?)))
        {
            let mut coordinate = align(start, 0, rank);
            if self.outer_axes[axis].is_some() {
                coordinate =
                    coordinate + align(start.builder().iota(&lengths[axis]), shape.len(), rank);
                shape.push(lengths[axis].clone());
            }
            coordinates.push(coordinate);
        }
        (coordinates, shape)
    }

    /// Writes `updates` into `x`. Unless they are known to be `in_range`, those that are not are
    /// dropped.
    fn write(
        mut self,
        x: Expr<'g>,
        updates: Expr<'g>,
        update: Update,
        in_range: bool,
    ) -> Outcome<Expr<'g>> {
        let rank = self.batch.len() + self.outer_axes.iter().flatten().count();
        ensure!(
            updates.rank() == rank,
            "expected updates with {rank} axes, found {}",
            updates.ty()
        );
        let lengths: Vec<Dim> = self
            .outer_axes
            .iter()
            .map(|outer_axis| outer_axis.map_or(Dim::ONE, |at| updates.dim(at)))
            .collect();
        for axis in (0..x.rank()).filter(|&axis| lengths[axis] != x.dim(axis)) {
            self.starts[axis].get_or_insert_with(|| x.builder().size(&Dim::ZERO));
        }
        let indexed = self.indexed();
        let (coordinates, shape) = self.coordinates(&lengths);
        let whole = others(x.rank(), &indexed);
        let sizes = sizes_of(x, &indexed);
        let order = [&indexed[..], &whole].concat();
        let rows = Dim::product(&sizes);
        let row = sizes_of(x, &whole);
        let in_rows =
            |x: Expr<'g>, count: &Dim| x.reshape(&[std::slice::from_ref(count), &row].concat());

        let mut table = in_rows(x.transpose(&order), &rows);
        let mut positions = flat_positions(x, &coordinates, &sizes);
        if !in_range {
            // What is dropped goes to a spare row.
            let none = vec![Dim::ZERO; table.rank()];
            table = table.pad(&none, &[&[Dim::ONE], &none[1..]].concat(), 0.0);
            for (&coordinate, size) in coordinates.iter().zip(&sizes) {
                let is_inside = (coordinate
                    .scalar(0.0)
                    .compare(Comparison::AtMost, coordinate))
                .binary(
                    BinaryFn::And,
                    coordinate.compare(Comparison::Less, x.builder().size(size)),
                );
                positions = is_inside.select(positions, x.builder().size(&rows));
            }
        }
        let count = Dim::product(&shape);
        let outer_axes: Vec<usize> = self
            .outer_coordinate_axes()
            .into_iter()
            .chain(whole.iter().filter_map(|&axis| self.outer_axes[axis]))
            .collect();
        let updates = in_rows(updates.transpose(&outer_axes), &count);
        let written = x.builder().apply(
            Scatter { axis: 0, update },
            &[
                table,
                positions.broadcast(&shape).reshape(&[count]),
                updates,
            ],
        );
        Ok(axes::arrange(
            part(written, 0, &Dim::ZERO, &rows).reshape(&sizes_of(x, &order)),
            &order,
        ))
    }
}

/// The row-major positions of `coordinates` in axes of `sizes`.
fn flat_positions<'g>(x: Expr<'g>, coordinates: &[Expr<'g>], sizes: &[Dim]) -> Expr<'g> {
    let first = coordinates
        .first()
        .copied()
        .unwrap_or_else(|| x.builder().size(&Dim::ZERO));
    coordinates
        .iter()
        .zip(sizes)
        .skip(1)
        .fold(first, |outer, (&at, size)| {
            outer * x.builder().size(size) + at
        })
}

pub fn gather<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let [x, indices] = node.exactly()?;
    read(
        node,
        x,
        indices,
        &node.listed("slice_sizes", x.rank(), None)?,
    )
}

pub fn dynamic_gather<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let [x, indices, lengths] = node.exactly()?;
    read(node, x, indices, &node.bind_dims(lengths)?)
}

fn read<'g>(
    node: &Node<'_, 'g>,
    mut x: Expr<'g>,
    indices: Expr<'g>,
    lengths: &[Dim],
) -> Outcome<Expr<'g>> {
    ensure!(
        lengths.len() == x.rank(),
        "expected a length for each axis of {}",
        x.ty()
    );
    let mut windows = Windows::of(node, GATHER, x, indices)?;
    for (axis, (start, len)) in windows.starts.iter_mut().zip(lengths).enumerate() {
        // Only an empty batch may have windows without entries there.
        let len = if windows.outer_axes[axis].is_some() || start.is_none() {
            len
        } else {
            &Dim::ONE
        };
        *start = start
            .filter(|_| *len != x.dim(axis))
            .map(|start| clamped(start, len, &x.dim(axis)));
        if let Some(common) = start.map_or(Some(Dim::ZERO), as_size) {
            x = part(x, axis, &common, len);
            *start = None;
        }
    }

    // The indexed axes become one, where the first of them is.
    let indexed = windows.indexed();
    let (coordinates, shape) = windows.coordinates(lengths);
    let first = indexed.first().copied().unwrap_or(0);
    let sizes = sizes_of(x, &indexed);
    let whole = others(x.rank(), &indexed);
    let (before, after) = whole.split_at(first);
    let merged = [
        sizes_of(x, before),
        vec![Dim::product(&sizes)],
        sizes_of(x, after),
    ]
    .concat();
    let table = x
        .transpose(&[before, &indexed, after].concat())
        .reshape(&merged);
    let picked = if indexed.is_empty() {
        x.broadcast(&[shape, x.shape()].concat())
    } else {
        table.gather(
            first,
            flat_positions(x, &coordinates, &sizes).broadcast(&shape),
        )
    };

    let outer_axes_of = |axes: &[usize]| {
        axes.iter()
            .map(|&axis| windows.outer_axes[axis])
            .collect::<Vec<_>>()
    };
    let outer_axes = [
        outer_axes_of(before),
        windows
            .outer_coordinate_axes()
            .into_iter()
            .map(Some)
            .collect(),
        outer_axes_of(after),
    ]
    .concat();
    let dropped: Vec<usize> = (0..outer_axes.len())
        .filter(|&axis| outer_axes[axis].is_none())
        .collect();
    Ok(axes::arrange(
        axes::squeeze(picked, &dropped),
        &outer_axes.into_iter().flatten().collect::<Vec<_>>(),
    ))
}

pub fn scatter<'g>(node: &Node<'_, 'g>) -> Outcome<Vec<Expr<'g>>> {
    let [body] = node.regions()?;
    let count = node.operands.len() / 2;
    ensure!(
        count > 0 && node.operands.len() % 2 == 1,
        "expected operands, indices and as many updates"
    );
    let combiners = Scalar::of(node, body, 2 * count)?.combiners();
    let combiners =
        combiners.ok_or("it may only replace, add, multiply, or keep the larger or the smaller")?;
    let write = |(index, combiner): (usize, Combiner)| {
        let x = node.operands[index];
        let updates = node.operands[count + 1 + index];
        let update = match (combiner, x.dtype()) {
            (Combiner::Second, _) => Update::Replace,
            (Combiner::By(BinaryFn::Add), _) => Update::Add,
            (Combiner::By(BinaryFn::Mul), _) => Update::Mul,
            (Combiner::By(BinaryFn::Max), _) | (Combiner::By(BinaryFn::Or), DType::Bool) => {
                Update::Max
            }
            (Combiner::By(BinaryFn::Min), _) | (Combiner::By(BinaryFn::And), DType::Bool) => {
                Update::Min
            }
            (Combiner::Minus, _) => {
                return Windows::of(node, SCATTER, x, node.operands[count])?.write(
                    x,
                    -updates,
                    Update::Add,
                    false,
                );
            }
            (Combiner::By(function), _) => {
                return Err(format!("updates by `{function}` are not supported").into());
            }
        };
        Windows::of(node, SCATTER, x, node.operands[count])?.write(x, updates, update, false)
    };
    combiners.into_iter().enumerate().map(write).collect()
}

pub fn dynamic_update_slice<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let (&[x, update], starts) = node
        .operands
        .split_first_chunk()
        .ok_or("expected an operand and an update")?;
    if update.ty() == x.ty() {
        return Ok(update);
    }
    let starts = starts_of(x, starts, &update.shape())?
        .into_iter()
        .enumerate();
    let starts = starts
        .map(|(axis, start)| Some(start).filter(|_| update.dim(axis) != x.dim(axis)))
        .collect();
    let outer_axes = (0..x.rank()).map(Some).collect();
    Windows {
        batch: Vec::new(),
        outer_batch_axes: Vec::new(),
        outer_axes,
        starts,
    }
    .write(x, update, Update::Replace, true)
}
