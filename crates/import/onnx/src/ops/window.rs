//! Convolution and pooling: operators that slide a window over the spatial axes of a padded image.

pub use schwann_decompose::window::*;
use schwann_ir::{Dim, Expr, List, MAX_SIZE};

use super::axes::{self, ceil_div};
use crate::error::{Outcome, ensure};
use crate::node::{Node, missing};

#[derive(Clone, Copy)]
pub enum Padding {
    Listed,
    None,
    /// As much as gives one window for each stride of the input. An odd entry goes to the front, or
    /// else behind.
    Same {
        odd_in_front: bool,
    },
}

impl Padding {
    pub fn of(node: &Node<'_, '_>, pads: &[usize]) -> Outcome<Self> {
        let paddings = [
            ("NOTSET", Self::Listed),
            ("", Self::Listed),
            ("VALID", Self::None),
            (
                "SAME_UPPER",
                Self::Same {
                    odd_in_front: false,
                },
            ),
            ("SAME_LOWER", Self::Same { odd_in_front: true }),
        ];
        let padding = node.choice("auto_pad", &paddings)?;
        let is_consistent =
            matches!(padding, Self::Listed) || pads.iter().all(|&amount| amount == 0);
        ensure!(is_consistent, "`pads` and `auto_pad` cannot both be given");
        Ok(padding)
    }
}

fn window_of(node: &Node<'_, '_>, x: Expr<'_>, kernel: &[i64], ceil_mode: bool) -> Outcome<Window> {
    let shape = axes::image_shape(x)?;
    let count = shape.len() - FIRST_SPATIAL;
    let sizes = checked("kernel_shape", kernel, count, 1)?;
    let strides = listed(node, "strides", count, 1)?;
    let dilations = listed(node, "dilations", count, 1)?;
    let pads = listed(node, "pads", 2 * count, 0)?;
    let rule = Padding::of(node, &pads)?;
    let slide = |(axis, len): (usize, &Dim)| {
        let size = sizes[axis];
        let stride = strides[axis];
        let dilation = dilations[axis];
        let padding = match rule {
            Padding::Listed | Padding::None => [pads[axis].into(), pads[count + axis].into()],
            Padding::Same { odd_in_front } => same_padding(
                len,
                &((size - 1) * dilation).into(),
                stride as i64,
                odd_in_front,
            ),
        };
        WindowAxis {
            size,
            stride,
            dilation,
            padding,
            ceil_mode: ceil_mode && !matches!(rule, Padding::Same { .. }),
        }
    };
    Ok(shape[FIRST_SPATIAL..]
        .iter()
        .enumerate()
        .map(slide)
        .collect())
}

fn pool_window(node: &Node<'_, '_>, x: Expr<'_>) -> Outcome<Window> {
    let kernel = node
        .ints("kernel_shape")?
        .ok_or_else(|| missing("kernel_shape"))?;
    window_of(node, x, kernel, node.flag("ceil_mode", false)?)
}

/// An attribute of `len` numbers, whose default is also their least value.
pub fn listed(node: &Node<'_, '_>, name: &str, len: usize, default: i64) -> Outcome<Vec<usize>> {
    match node.ints(name)? {
        Some(values) if !values.is_empty() => checked(name, values, len, default),
        _ => Ok(vec![default as usize; len]),
    }
}

pub fn checked(name: &str, values: &[i64], len: usize, least: i64) -> Outcome<Vec<usize>> {
    let is_valid = values.len() == len
        && values
            .iter()
            .all(|value| (least..=MAX_SIZE).contains(value));
    ensure!(
        is_valid,
        "`{name}` must be {len} numbers from {least} to {MAX_SIZE}, not {}",
        List(values)
    );
    Ok(values.iter().map(|&value| value as usize).collect())
}

/// `reach` is the distance from the first entry of a window to its last.
fn same_padding(size: &Dim, reach: &Dim, stride: i64, odd_in_front: bool) -> [Dim; 2] {
    let last_start = (ceil_div(size, stride) - Dim::ONE) * stride.into();
    let total = (&(&last_start + reach) - &(size - &Dim::ONE)).larger(&Dim::ZERO);
    let half = total.floor_div(&2_i64.into());
    if odd_in_front {
        [&total - &half, half]
    } else {
        [half.clone(), total - half]
    }
}

pub fn conv<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let sums = convolve(node, node.input(0)?, node.input(1)?)?;
    Ok(node
        .optional_input(2)
        .map_or(sums, |bias| sums + axes::per_channel(bias, sums)))
}

/// The convolution that the attributes of `node` describe.
pub fn convolve<'g>(node: &Node<'_, 'g>, x: Expr<'g>, filters: Expr<'g>) -> Outcome<Expr<'g>> {
    let (kernel, groups) = kernel_and_groups(node, filters)?;
    Ok(window_of(node, x, &kernel, false)?.convolve(x, filters, groups))
}

pub fn kernel_and_groups(node: &Node<'_, '_>, filters: Expr<'_>) -> Outcome<(Vec<i64>, usize)> {
    let kernel: Option<Vec<i64>> = filters
        .shape()
        .iter()
        .skip(FIRST_SPATIAL)
        .map(Dim::as_const)
        .collect();
    let kernel = kernel.ok_or("filters whose size is not fixed are not supported yet")?;
    let agrees = node
        .ints("kernel_shape")?
        .is_none_or(|declared| declared == kernel);
    ensure!(
        agrees,
        "`kernel_shape` does not match the filters {}",
        filters.ty()
    );
    let groups =
        usize::try_from(node.int("group", 1)?).map_err(|_| "`group` cannot be negative")?;
    Ok((kernel, groups))
}

/// The second output has the flat position in the input of the first largest entry of each window.
pub fn max_pool<'g>(node: &Node<'_, 'g>) -> Outcome<Vec<Expr<'g>>> {
    let x = node.input(0)?;
    let is_column_major = node.flag("storage_order", false)?;
    let window = pool_window(node, x)?;
    let largest = window.max_pool(x);
    if node.proto.output.len() < 2 {
        return Ok(vec![largest]);
    }
    let flat = node.builder.iota(&x.ty().count());
    let mut first = window.max_pool_indices(x);
    if is_column_major {
        let perm: Vec<usize> = (0..FIRST_SPATIAL)
            .chain((FIRST_SPATIAL..x.rank()).rev())
            .collect();
        let renumbered = flat.reshape(&x.transpose(&perm).shape()).transpose(&perm);
        first = renumbered.reshape(&flat.shape()).gather(0, first);
    }
    Ok(vec![largest, first])
}

/// The sum of each window of a pooling node.
pub fn sums<'g>(node: &Node<'_, 'g>, x: Expr<'g>) -> Outcome<Expr<'g>> {
    Ok(pool_window(node, x)?.sum_pool(x))
}

pub fn average_pool<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let x = node.input(0)?;
    Ok(pool_window(node, x)?.average_pool(x, node.flag("count_include_pad", false)?))
}
