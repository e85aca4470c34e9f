//! Convolution and pooling: operators that slide a window over the spatial axes of a padded image.

use schwann_ir::ops::{BinaryFn, Comparison, Conv, Reduction};
use schwann_ir::{Dim, Expr, List, MAX_SIZE};

use super::axes::{self, ceil_div};
use super::widen;
use crate::error::{Outcome, ensure};
use crate::node::{Node, missing};

/// The batch axis and the channel axis come before the spatial ones.
pub const FIRST_SPATIAL: usize = 2;

#[derive(Clone, Copy)]
pub enum Padding {
    Listed,
    None,
    /// As much as gives one window for each stride of the input. An odd entry goes to the front, or else behind.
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
            ("SAME_UPPER", Self::Same { odd_in_front: false }),
            ("SAME_LOWER", Self::Same { odd_in_front: true }),
        ];
        let padding = node.choice("auto_pad", &paddings)?;
        let is_consistent = matches!(padding, Self::Listed) || pads.iter().all(|&amount| amount == 0);
        ensure!(is_consistent, "`pads` and `auto_pad` cannot both be given");
        Ok(padding)
    }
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
        let sizes = checked("kernel_shape", kernel, count, 1)?;
        let (strides, dilations) = (listed(node, "strides", count, 1)?, listed(node, "dilations", count, 1)?);
        let pads = listed(node, "pads", 2 * count, 0)?;
        let padding = Padding::of(node, &pads)?;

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

    /// The windows of an image that is padded already. Their entries run along new last axes.
    fn slide<'g>(&self, padded: Expr<'g>) -> Expr<'g> {
        (0..self.sizes.len()).fold(padded, |x, axis| {
            x.windows(FIRST_SPATIAL + axis, self.sizes[axis], self.strides[axis], self.dilations[axis])
        })
    }

    fn reduce<'g>(&self, windows: Expr<'g>, reduction: Reduction) -> Expr<'g> {
        let inside: Vec<usize> = (FIRST_SPATIAL + self.sizes.len()..).take(self.sizes.len()).collect();
        windows.reduce(reduction, &inside).reshape(&axes::without(&windows.shape(), &inside))
    }

    fn pool<'g>(&self, padded: Expr<'g>, reduction: Reduction) -> Expr<'g> {
        self.reduce(self.slide(padded), reduction)
    }
}

/// An attribute of `len` numbers, whose default is also their least value.
pub fn listed(node: &Node<'_, '_>, name: &str, len: usize, default: i64) -> Outcome<Vec<usize>> {
    match node.ints(name)? {
        Some(values) if !values.is_empty() => checked(name, values, len, default),
        _ => Ok(vec![default as usize; len]),
    }
}

pub fn checked(name: &str, values: &[i64], len: usize, least: i64) -> Outcome<Vec<usize>> {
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
    let (kernel, groups) = kernel_and_groups(node, filters)?;
    let window = Window::of(node, x, &kernel, false)?;
    let padded = window.pad(x, 0.0);
    Ok(node.builder.apply(Conv { strides: window.strides, dilations: window.dilations, groups }, &[padded, filters]))
}

pub fn kernel_and_groups(node: &Node<'_, '_>, filters: Expr<'_>) -> Outcome<(Vec<i64>, usize)> {
    let kernel: Option<Vec<i64>> = filters.shape().iter().skip(FIRST_SPATIAL).map(Dim::as_const).collect();
    let kernel = kernel.ok_or("filters whose size is not fixed are not supported yet")?;
    let agrees = node.ints("kernel_shape")?.is_none_or(|declared| declared == kernel);
    ensure!(agrees, "`kernel_shape` does not match the filters {}", filters.ty());
    let groups = usize::try_from(node.int("group", 1)?).map_err(|_| "`group` cannot be negative")?;
    Ok((kernel, groups))
}

/// The second output has the flat position in the input of the first largest entry of each window.
pub fn max_pool<'g>(node: &Node<'_, 'g>) -> Outcome<Vec<Expr<'g>>> {
    let (x, is_column_major) = (node.input(0)?, node.flag("storage_order", false)?);
    let window = Window::of_pool(node, x)?;
    let entries = window.slide(window.pad(x, f64::NEG_INFINITY));
    let largest = window.reduce(entries, Reduction::Max);
    if node.proto.output.len() < 2 {
        return Ok(vec![largest]);
    }
    let is_largest = entries.compare(Comparison::Equal, axes::align(largest, 0, entries.rank()));
    let flat = node.builder.iota(&x.ty().count());
    let positions = window.slide(window.pad(flat.reshape(&x.shape()), f64::INFINITY));
    let candidates = is_largest.binary(BinaryFn::Or, entries.is_nan()).select(positions, flat.scalar(f64::INFINITY));
    let mut first = window.reduce(candidates, Reduction::Min);
    if is_column_major {
        let perm: Vec<usize> = (0..FIRST_SPATIAL).chain((FIRST_SPATIAL..x.rank()).rev()).collect();
        let renumbered = flat.reshape(&x.transpose(&perm).shape()).transpose(&perm);
        first = renumbered.reshape(&flat.shape()).gather(0, first);
    }
    Ok(vec![largest, first])
}

/// The sum of each window of a pooling node.
pub fn sums<'g>(node: &Node<'_, 'g>, x: Expr<'g>) -> Outcome<Expr<'g>> {
    let window = Window::of_pool(node, x)?;
    Ok(window.pool(window.pad(x, 0.0), Reduction::Sum))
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
