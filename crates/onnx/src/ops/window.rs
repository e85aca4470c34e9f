//! Convolution and pooling: operators that slide a window over the spatial axes of a padded image.

use schwann_ir::ops::{Conv, Reduction};
use schwann_ir::{Dim, Expr, List, MAX_SIZE};

use super::axes::{self, ceil_div};
use super::widen;
use crate::error::{Outcome, ensure};
use crate::node::{Node, missing};

/// The batch axis and the channel axis come before the spatial ones.
const FIRST_SPATIAL: usize = 2;

#[derive(Clone, Copy)]
enum Padding {
    Listed,
    None,
    /// As much as gives one window for each stride of the input. An odd entry goes to the front, or else behind.
    Same {
        odd_in_front: bool,
    },
}

/// How a window moves. The padding is given for every axis, the rest for the spatial ones.
struct Window {
    sizes: Vec<usize>,
    strides: Vec<usize>,
    dilations: Vec<usize>,
    before: Vec<Dim>,
    after: Vec<Dim>,
    /// `after`, and the room for a last window that hangs over the edge.
    after_with_overhang: Vec<Dim>,
}

impl Window {
    fn of(node: &Node<'_, '_>, x: Expr<'_>, kernel: &[i64], ceil_mode: bool) -> Outcome<Self> {
        let shape = axes::image_shape(x)?;
        let count = shape.len() - FIRST_SPATIAL;
        let listed = |name, len, default| match node.ints(name)? {
            Some(values) if !values.is_empty() => checked(name, values, len, default),
            _ => Ok(vec![default as usize; len]),
        };
        let sizes = checked("kernel_shape", kernel, count, 1)?;
        let (strides, dilations, pads) =
            (listed("strides", count, 1)?, listed("dilations", count, 1)?, listed("pads", 2 * count, 0)?);
        let paddings = [
            ("NOTSET", Padding::Listed),
            ("", Padding::Listed),
            ("VALID", Padding::None),
            ("SAME_UPPER", Padding::Same { odd_in_front: false }),
            ("SAME_LOWER", Padding::Same { odd_in_front: true }),
        ];
        let padding = node.choice("auto_pad", &paddings)?;
        let is_consistent = matches!(padding, Padding::Listed) || pads.iter().all(|&amount| amount == 0);
        ensure!(is_consistent, "`pads` and `auto_pad` cannot both be given");

        let [mut before, mut after, mut after_with_overhang] = [(); 3].map(|()| vec![Dim::ZERO; FIRST_SPATIAL]);
        for (axis, size) in shape[FIRST_SPATIAL..].iter().enumerate() {
            let (stride, reach) = (strides[axis] as i64, Dim::from((sizes[axis] - 1) * dilations[axis]));
            let [front, back] = match padding {
                Padding::Listed | Padding::None => [pads[axis].into(), pads[count + axis].into()],
                Padding::Same { odd_in_front } => same_padding(size, &reach, stride, odd_in_front),
            };
            // `stride - 1` more entries round the count up; at most `reach` let no window start behind the input.
            let overhangs = ceil_mode && !matches!(padding, Padding::Same { .. });
            let room = if overhangs { (&back + &Dim::from(stride - 1)).smaller(&reach) } else { back.clone() };
            before.push(front);
            after.push(back.smaller(&room));
            after_with_overhang.push(room);
        }
        Ok(Self { sizes, strides, dilations, before, after, after_with_overhang })
    }

    fn of_pool(node: &Node<'_, '_>, x: Expr<'_>) -> Outcome<Self> {
        let kernel = node.ints("kernel_shape")?.ok_or_else(|| missing("kernel_shape"))?;
        Self::of(node, x, kernel, node.flag("ceil_mode", false)?)
    }

    fn pad<'g>(&self, x: Expr<'g>, fill: f64) -> Expr<'g> {
        x.pad(&self.before, &self.after_with_overhang, fill)
    }

    /// Reduces each window of an image that is padded already.
    fn pool<'g>(&self, padded: Expr<'g>, reduction: Reduction) -> Expr<'g> {
        let count = self.sizes.len();
        let windows = (0..count).fold(padded, |x, axis| {
            x.windows(FIRST_SPATIAL + axis, self.sizes[axis], self.strides[axis], self.dilations[axis])
        });
        let inside: Vec<usize> = (FIRST_SPATIAL + count..).take(count).collect();
        windows.reduce(reduction, &inside).reshape(&axes::without(&windows.shape(), &inside))
    }
}

fn checked(name: &str, values: &[i64], len: usize, least: i64) -> Outcome<Vec<usize>> {
    let is_valid = values.len() == len && values.iter().all(|value| (least..=MAX_SIZE).contains(value));
    ensure!(is_valid, "`{name}` must be {len} numbers from {least} to {MAX_SIZE}, not {}", List(values));
    Ok(values.iter().map(|&value| value as usize).collect())
}

/// `reach` is the distance from the first entry of a window to its last.
fn same_padding(size: &Dim, reach: &Dim, stride: i64, odd_in_front: bool) -> [Dim; 2] {
    let last_start = (ceil_div(size, stride) - Dim::ONE) * stride.into();
    let total = (&(&last_start + reach) - &(size - &Dim::ONE)).larger(&Dim::ZERO);
    let half = total.floor_div(&2_i64.into());
    if odd_in_front { [&total - &half, half] } else { [half.clone(), total - half] }
}

pub fn conv<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let sums = convolve(node, node.input(0)?, node.input(1)?)?;
    Ok(node.optional_input(2).map_or(sums, |bias| sums + axes::per_channel(bias, sums)))
}

/// The convolution that the attributes of `node` describe.
pub fn convolve<'g>(node: &Node<'_, 'g>, x: Expr<'g>, filters: Expr<'g>) -> Outcome<Expr<'g>> {
    let kernel: Option<Vec<i64>> = filters.shape().iter().skip(FIRST_SPATIAL).map(Dim::as_const).collect();
    let kernel = kernel.ok_or("filters whose size is not fixed are not supported yet")?;
    let agrees = node.ints("kernel_shape")?.is_none_or(|declared| declared == kernel);
    ensure!(agrees, "`kernel_shape` does not match the filters {}", filters.ty());
    let groups = usize::try_from(node.int("group", 1)?).map_err(|_| "`group` cannot be negative")?;

    let window = Window::of(node, x, &kernel, false)?;
    let padded = window.pad(x, 0.0);
    Ok(node.builder.apply(Conv { strides: window.strides, dilations: window.dilations, groups }, &[padded, filters]))
}

pub fn max_pool<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    // It applies only to the output of indices, which is refused.
    node.allow(&["storage_order"]);
    let x = node.input(0)?;
    let window = Window::of_pool(node, x)?;
    Ok(window.pool(window.pad(x, f64::NEG_INFINITY), Reduction::Max))
}

/// Padding is counted if the node says so; the overhang of a last window never is.
pub fn average_pool<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let input = node.input(0)?;
    let (x, window) = (widen(input), Window::of_pool(node, input)?);
    let counts_padding = node.flag("count_include_pad", false)?;
    let sums = window.pool(window.pad(x, 0.0), Reduction::Sum);

    let (mut counted, mut before, mut after) =
        (input.shape(), window.before.clone(), window.after_with_overhang.clone());
    counted[..FIRST_SPATIAL].fill(Dim::ONE);
    if counts_padding {
        for axis in FIRST_SPATIAL..counted.len() {
            counted[axis] = &(&counted[axis] + &window.before[axis]) + &window.after[axis];
            (before[axis], after[axis]) = (Dim::ZERO, &after[axis] - &window.after[axis]);
        }
    }
    let counts = if before.iter().chain(&after).all(|amount| amount.is(0)) {
        x.scalar(window.sizes.iter().map(|&size| size as f64).product())
    } else {
        window.pool(x.scalar(1.0).broadcast(&counted).pad(&before, &after, 0.0), Reduction::Sum)
    };
    Ok((sums / counts).cast(input.dtype()))
}
