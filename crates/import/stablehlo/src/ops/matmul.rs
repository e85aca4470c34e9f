//! Matmuls and convolutions.

use schwann_decompose::axes::{merge, regroup, reversed};
use schwann_decompose::conv_transpose::{self, ConvTransposeAxis};
use schwann_ir::ops::{Conv, MatMul};
use schwann_ir::{DType, Dim, Expr};

use super::axes::{self, others, sizes_of};
use super::slice::{Padding, known, positive};
use crate::error::{Outcome, ensure};
use crate::node::Node;

/// The operands in a type whose sums of products can be rounded to `result`.
fn promoted<'g>(operands: [Expr<'g>; 2], result: DType) -> [Expr<'g>; 2] {
    let types = operands.map(Expr::dtype);
    let are_narrow = types
        .iter()
        .all(|dtype| matches!(dtype, DType::U8 | DType::I8 | DType::I16));
    let common = match result {
        DType::I32 if are_narrow => return operands,
        DType::Bool => DType::I32,
        _ => {
            let mut widest = result;
            for dtype in types {
                if dtype.bits() > widest.bits() {
                    widest = dtype;
                }
            }
            widest
        }
    };
    operands.map(|operand| operand.cast(common))
}

/// An operand of a `dot_general`, and the roles of its axes.
struct DotOperand<'g> {
    x: Expr<'g>,
    batch: Vec<usize>,
    contracted: Vec<usize>,
}

impl<'g> DotOperand<'g> {
    fn free(&self) -> Vec<usize> {
        others(self.x.rank(), &[&self.batch[..], &self.contracted].concat())
    }

    fn contracts_last_axis(&self) -> bool {
        self.contracted.contains(&self.x.last_axis())
    }

    /// The axes of the result are those of the batch, its own free ones, and those of `right`.
    fn contract(&self, right: &Self) -> Expr<'g> {
        let a = self.x;
        let b = right.x;
        let rows = self.free();
        let columns = right.free();
        let merged = |x: Expr<'g>, axes: &[usize]| vec![Dim::product(&sizes_of(x, axes))];
        let batch = sizes_of(a, &self.batch);
        // A linear layer keeps its leading axes, so that what follows can fuse with it.
        let row_sizes = if batch.is_empty() && !rows.is_empty() {
            sizes_of(a, &rows)
        } else {
            merged(a, &rows)
        };
        let left = a.transpose(&[&self.batch[..], &rows, &self.contracted].concat());
        let left = left.reshape(&[batch.clone(), row_sizes, merged(a, &self.contracted)].concat());
        let matrix = b.transpose(&[&right.batch[..], &right.contracted, &columns].concat());
        let matrix = matrix.reshape(
            &[
                sizes_of(b, &right.batch),
                merged(b, &right.contracted),
                merged(b, &columns),
            ]
            .concat(),
        );
        let product = if batch.is_empty() {
            left.matmul(matrix)
        } else {
            a.builder().apply(MatMul {}, &[left, matrix])
        };
        product.reshape(&[batch, sizes_of(a, &rows), sizes_of(b, &columns)].concat())
    }
}

pub fn dot<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let dtype = node.result()?.dtype;
    let [a, b] = promoted(node.exactly()?, dtype);
    let [left, right] = [(a, a.last_axis()), (b, 0)].map(|(x, axis)| DotOperand {
        x,
        batch: Vec::new(),
        contracted: vec![axis],
    });
    Ok(left.contract(&right).cast(dtype))
}

pub fn dot_general<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let dtype = node.result()?.dtype;
    let [a, b] = promoted(node.exactly()?, dtype);
    let operand = |x: Expr<'g>, batch, contracted| -> Outcome<DotOperand> {
        Ok(DotOperand {
            x,
            batch: node.axes(batch, x.rank())?,
            contracted: node.axes(contracted, x.rank())?,
        })
    };
    let left = operand(a, "lhs_batching_dimensions", "lhs_contracting_dimensions")?;
    let right = operand(b, "rhs_batching_dimensions", "rhs_contracting_dimensions")?;
    let fits =
        left.batch.len() == right.batch.len() && left.contracted.len() == right.contracted.len();
    ensure!(
        fits,
        "its dimension numbers do not fit {} and {}",
        a.ty(),
        b.ty()
    );
    if left.contracts_last_axis() || !right.contracts_last_axis() {
        return Ok(left.contract(&right).cast(dtype));
    }
    // An einsum may put the values of an attention, or the weights of a layer, on the left.
    let batch = left.batch.len();
    let rows = left.free().len();
    let columns = right.free().len();
    let positions: Vec<usize> = (0..batch)
        .chain((batch + rows..).take(columns))
        .chain(batch..batch + rows)
        .collect();
    Ok(axes::arrange(right.contract(&left), &positions).cast(dtype))
}

/// The axes that have the two `roles` in a layout such as `[b, 0, 1, f]`, and then the spatial
/// ones.
fn layout(
    node: &Node<'_, '_>,
    name: &'static str,
    roles: [&str; 2],
    rank: usize,
) -> Outcome<Vec<usize>> {
    let listed = node
        .attribute(name)?
        .as_list()
        .filter(|listed| listed.len() == rank && rank >= 2)
        .unwrap_or_default();
    let labels = roles
        .map(String::from)
        .into_iter()
        .chain((2..rank).map(|axis| (axis - 2).to_string()));
    let order: Option<_> = labels
        .map(|label| listed.iter().position(|own| own.as_text() == Some(&label)))
        .collect();
    Ok(order.ok_or_else(|| {
        format!("its dimension numbers do not name the {rank} axes of each tensor")
    })?)
}

pub fn convolution<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let operands: [Expr; 2] = node.exactly()?;
    convolve(
        node,
        operands,
        &node.listed("padding", 2 * operands[0].rank().saturating_sub(2), Some(0))?,
    )
}

pub fn dynamic_convolution<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let [x, filters, pairs] = node.exactly()?;
    convolve(
        node,
        [x, filters],
        &known(pairs, 2 * x.rank().saturating_sub(2), "amounts of padding")?,
    )
}

fn convolve<'g>(node: &Node<'_, 'g>, operands: [Expr<'g>; 2], pairs: &[Dim]) -> Outcome<Expr<'g>> {
    let dtype = node.result()?.dtype;
    let rank = operands[0].rank();
    let count = pairs.len() / 2;
    let [x, filters] = promoted(operands, dtype);
    let mut x = x.transpose(&layout(node, "input_layout", ["b", "f"], rank)?);
    let filters = filters.transpose(&layout(node, "kernel_layout", ["o", "i"], rank)?);
    let is_reversed = node.listed("window_reversal", count, Some(0))?;
    let filters = (2..rank)
        .filter(|axis| !is_reversed[axis - 2].is(0))
        .fold(filters, reversed);
    let ones = |name, len| positive(&node.listed(name, len, Some(1))?, name);
    let strides = ones("window_strides", count)?;
    let dilations = ones("rhs_dilation", count)?;
    let batch_groups = ones("batch_group_count", 1)?[0];
    let feature_groups = ones("feature_group_count", 1)?[0];
    if batch_groups > 1 {
        // Each part of the batch meets its own filters, as a group of channels does.
        let shape = x.shape();
        let groups = Dim::from(batch_groups);
        let entries = shape[0].floor_div(&groups);
        let channels = &groups * &shape[1];
        let split = x.reshape(&[&[groups, entries.clone()], &shape[1..]].concat());
        x = split
            .move_axis(0, 1)
            .reshape(&[&[entries, channels], &shape[2..]].concat());
    }

    let spacing = ones("lhs_dilation", count)?;
    let groups = batch_groups * feature_groups;
    let sums = if spacing.iter().any(|&distance| distance > 1)
        && strides.iter().all(|&stride| stride == 1)
    {
        as_conv_transpose(x, filters, groups, &spacing, &dilations, pairs)?
    } else {
        let spacing: Vec<Dim> = [1, 1].into_iter().chain(spacing).map(Dim::from).collect();
        let padded = Padding::of_window(&[&[Dim::ZERO; 4], pairs].concat(), &spacing)
            .apply(x, x.scalar(0.0))?;
        node.builder.apply(
            Conv {
                strides,
                dilations,
                groups,
            },
            &[padded, filters],
        )
    };
    Ok(axes::arrange(sums, &layout(node, "output_layout", ["b", "f"], rank)?).cast(dtype))
}

/// With zeros between the entries of its input, a convolution is the transposed one with mirrored
/// filters.
fn as_conv_transpose<'g>(
    x: Expr<'g>,
    filters: Expr<'g>,
    groups: usize,
    spacing: &[usize],
    dilations: &[usize],
    pairs: &[Dim],
) -> Outcome<Expr<'g>> {
    let sizes = positive(&filters.shape(), "the sizes of filters")?;
    let spatial_axes = sizes[2..].iter().enumerate().map(|(axis, &size)| {
        let stride = spacing[axis];
        let dilation = dilations[axis];
        let reach = Dim::from((size - 1) * dilations[axis]);
        let front = &reach - &pairs[2 * axis];
        let spaced = (x.dim(2 + axis) - Dim::ONE) * stride.into() + Dim::ONE;
        ConvTransposeAxis {
            size,
            stride,
            dilation,
            len: &(&spaced - &front) + &pairs[2 * axis + 1],
            front,
        }
    });
    let grouped = regroup(
        (2..sizes.len()).fold(filters, reversed),
        0..1,
        &[groups.into(), (sizes[0] / groups).into()],
    );
    let swapped = merge(grouped.move_axis(2, 1), 0..2);
    Ok(conv_transpose::convolve(
        x,
        swapped,
        None,
        groups,
        &spatial_axes.collect::<Vec<_>>(),
    )?)
}
