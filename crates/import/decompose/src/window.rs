//! Convolution and pooling: operators that slide a window over the spatial axes of a padded image.

use schwann_ir::ops::{BinaryFn, Comparison, Conv, Reduction};
use schwann_ir::{Dim, Expr};

use crate::{axes, widen};

/// The batch axis and the channel axis come before the spatial ones.
pub const FIRST_SPATIAL: usize = 2;

/// How a window moves along one spatial axis.
pub struct WindowAxis {
    /// The entries of the window, at least 1.
    pub size: usize,
    /// The distance between windows, at least 1.
    pub stride: usize,
    /// The distance between the entries of a window, at least 1.
    pub dilation: usize,
    /// The padding before and after the axis.
    pub padding: [Dim; 2],
    /// Whether a last window may hang over the edge of the padding.
    pub ceil_mode: bool,
}

/// How a window moves. The padding is given for every axis, the rest for the spatial ones.
pub struct Window {
    sizes: Vec<usize>,
    strides: Vec<usize>,
    dilations: Vec<usize>,
    before: Vec<Dim>,
    after: Vec<Dim>,
    /// `after`, and the room for a last window that hangs over the edge.
    after_with_overhang: Vec<Dim>,
}

impl FromIterator<WindowAxis> for Window {
    fn from_iter<I: IntoIterator<Item = WindowAxis>>(slides: I) -> Self {
        let mut before = vec![Dim::ZERO; FIRST_SPATIAL];
        let mut after = before.clone();
        let mut after_with_overhang = before.clone();
        let mut sizes = Vec::new();
        let mut strides = Vec::new();
        let mut dilations = Vec::new();
        for slide in slides {
            let WindowAxis {
                size,
                stride,
                dilation,
                padding: [front, back],
                ceil_mode,
            } = slide;
            // `stride - 1` more entries round the count up; at most `reach` let no window start
            // behind the input.
            let reach = Dim::from((size - 1) * dilation);
            let room = if ceil_mode {
                (&back + &Dim::from(stride - 1)).smaller(&reach)
            } else {
                back.clone()
            };
            before.push(front);
            after.push(back.smaller(&room));
            after_with_overhang.push(room);
            sizes.push(size);
            strides.push(stride);
            dilations.push(dilation);
        }
        Self {
            sizes,
            strides,
            dilations,
            before,
            after,
            after_with_overhang,
        }
    }
}

impl Window {
    /// The convolution of `x`, without a bias.
    pub fn convolve<'g>(self, x: Expr<'g>, filters: Expr<'g>, groups: usize) -> Expr<'g> {
        let padded = self.pad(x, 0.0);
        x.builder().apply(
            Conv {
                strides: self.strides,
                dilations: self.dilations,
                groups,
            },
            &[padded, filters],
        )
    }

    /// The largest entry of each window.
    pub fn max_pool<'g>(&self, x: Expr<'g>) -> Expr<'g> {
        self.pool(self.pad(x, f64::NEG_INFINITY), Reduction::Max)
    }

    /// The flat position in `x` of the first largest entry of each window.
    pub fn max_pool_indices<'g>(&self, x: Expr<'g>) -> Expr<'g> {
        let entries = self.slide(self.pad(x, f64::NEG_INFINITY));
        let is_largest = entries.compare(
            Comparison::Equal,
            axes::align(self.max_pool(x), 0, entries.rank()),
        );
        let flat = x.builder().iota(&x.ty().count());
        let positions = self.slide(self.pad(flat.reshape(&x.shape()), f64::INFINITY));
        let candidates = is_largest
            .binary(BinaryFn::Or, entries.is_nan())
            .select(positions, flat.scalar(f64::INFINITY));
        self.reduce(candidates, Reduction::Min)
    }

    /// The sum of each window.
    pub fn sum_pool<'g>(&self, x: Expr<'g>) -> Expr<'g> {
        self.pool(self.pad(x, 0.0), Reduction::Sum)
    }

    /// The mean of each window. The overhang of a last window is never counted.
    pub fn average_pool<'g>(&self, input: Expr<'g>, counts_padding: bool) -> Expr<'g> {
        let x = widen(input);
        let mut counted = input.shape();
        let mut before = self.before.clone();
        let mut after = self.after_with_overhang.clone();
        counted[..FIRST_SPATIAL].fill(Dim::ONE);
        if counts_padding {
            for axis in FIRST_SPATIAL..counted.len() {
                counted[axis] = &(&counted[axis] + &self.before[axis]) + &self.after[axis];
                before[axis] = Dim::ZERO;
                after[axis] = &after[axis] - &self.after[axis];
            }
        }
        let counts = if before.iter().chain(&after).all(|amount| amount.is(0)) {
            x.scalar(self.sizes.iter().map(|&size| size as f64).product())
        } else {
            self.pool(
                x.scalar(1.0).broadcast(&counted).pad(&before, &after, 0.0),
                Reduction::Sum,
            )
        };
        (self.sum_pool(x) / counts).cast(input.dtype())
    }

    fn pad<'g>(&self, x: Expr<'g>, fill: f64) -> Expr<'g> {
        x.pad(&self.before, &self.after_with_overhang, fill)
    }

    /// The windows of an image that is padded already. Their entries run along new last axes.
    fn slide<'g>(&self, padded: Expr<'g>) -> Expr<'g> {
        (0..self.sizes.len()).fold(padded, |x, axis| {
            x.windows(
                FIRST_SPATIAL + axis,
                self.sizes[axis],
                self.strides[axis],
                self.dilations[axis],
            )
        })
    }

    fn reduce<'g>(&self, windows: Expr<'g>, reduction: Reduction) -> Expr<'g> {
        let inside: Vec<usize> = (FIRST_SPATIAL + self.sizes.len()..)
            .take(self.sizes.len())
            .collect();
        windows
            .reduce(reduction, &inside)
            .reshape(&axes::without(&windows.shape(), &inside))
    }

    fn pool<'g>(&self, padded: Expr<'g>, reduction: Reduction) -> Expr<'g> {
        self.reduce(self.slide(padded), reduction)
    }
}
