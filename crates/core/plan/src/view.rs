//! Strided views with symbolic sizes. Most operators that move elements are only a change of view.

use schwann_ir::{DType, Dim, Sizes, Type};

/// The elements `offset + Σ index[axis] * strides[axis]` of a buffer.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct View {
    /// The index of the buffer in its segment.
    pub buffer: usize,
    /// The element type.
    pub dtype: DType,
    /// Where the first element is, in elements.
    pub offset: Dim,
    /// The size of each axis.
    pub shape: Vec<Dim>,
    /// The distance between the entries of each axis, in elements.
    pub strides: Vec<Dim>,
}

impl View {
    /// A whole buffer, whose axes lie in memory in `order`, from the outermost.
    pub fn in_order(buffer: usize, dtype: DType, shape: &[Dim], order: &[usize]) -> Self {
        let mut strides = vec![Dim::ZERO; shape.len()];
        let mut stride = Dim::ONE;
        for &axis in order.iter().rev() {
            strides[axis] = stride.clone();
            stride = &stride * &shape[axis];
        }
        Self {
            buffer,
            dtype,
            offset: Dim::ZERO,
            shape: shape.to_vec(),
            strides,
        }
    }

    /// A whole buffer in row-major order.
    pub fn dense(buffer: usize, dtype: DType, shape: &[Dim]) -> Self {
        Self::in_order(buffer, dtype, shape, &row_major(shape.len()))
    }

    /// The element type and the shape.
    pub fn ty(&self) -> Type {
        Type::new(self.dtype, self.shape.clone())
    }

    /// The number of axes.
    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// The sizes that locate its elements.
    pub fn dims(&self) -> impl Iterator<Item = &Dim> {
        self.shape.iter().chain(&self.strides).chain([&self.offset])
    }

    /// Whether the two are the same elements in the same arrangement.
    pub fn coincides_with(&self, other: &View) -> bool {
        (self.buffer, &self.offset, &self.shape) == (other.buffer, &other.offset, &other.shape)
            && (0..self.rank())
                .all(|axis| self.shape[axis].is(1) || self.strides[axis] == other.strides[axis])
    }

    /// Whether its elements follow one another in row-major order.
    pub fn is_dense(&self) -> bool {
        self.coincides_with(&Self {
            offset: self.offset.clone(),
            ..Self::dense(self.buffer, self.dtype, &self.shape)
        })
    }

    /// Whether the entries of `axis` are neighbours in memory.
    pub fn is_contiguous(&self, axis: usize) -> bool {
        self.strides[axis].is(1) || self.shape[axis].is(1)
    }

    /// Whether `axis` is broadcast: all its entries are the same memory.
    pub fn repeats(&self, axis: usize) -> bool {
        self.strides[axis].is(0) || self.shape[axis].is(1)
    }

    /// Whether some element appears more than once because an axis is broadcast.
    pub fn is_broadcast(&self) -> bool {
        (0..self.rank()).any(|axis| self.strides[axis].is(0) && !self.shape[axis].is(1))
    }

    /// The view with one entry for each broadcast axis, except for the axis `kept`.
    pub fn without_repeats(&self, kept: usize) -> Self {
        let size = |axis: usize| {
            if axis != kept && self.repeats(axis) {
                Dim::ONE
            } else {
                self.shape[axis].clone()
            }
        };
        Self {
            shape: (0..self.rank()).map(size).collect(),
            ..self.clone()
        }
    }

    /// The same bytes as `dtype`, if its rows are contiguous and whole elements of that.
    pub fn retyped(&self, dtype: DType) -> Option<Self> {
        let convert =
            |count: &Dim| (count * &self.dtype.size().into()).exact_div(&dtype.size().into());
        let axis = self.rank() - 1;
        let mut view = Self {
            dtype,
            offset: convert(&self.offset)?,
            ..self.clone()
        };
        view.shape[axis] = convert(&self.shape[axis]).filter(|_| self.strides[axis].is(1))?;
        for outer in 0..axis {
            view.strides[outer] = if self.repeats(outer) {
                Dim::ZERO
            } else {
                convert(&self.strides[outer])?
            };
        }
        Some(view)
    }

    /// The axes from the largest stride to the smallest.
    pub fn order(&self) -> Vec<usize> {
        /// Any large value for the symbols ranks nested strides correctly.
        const TYPICAL: i64 = 1000;
        let mut sizes = Sizes::default();
        for symbol in self.strides.iter().flat_map(Dim::symbols) {
            sizes.set(symbol, TYPICAL);
        }
        let mut order = row_major(self.rank());
        order.sort_by_key(|&axis| {
            std::cmp::Reverse(
                self.strides[axis]
                    .eval(&sizes)
                    .map_or(u64::MAX, i64::unsigned_abs),
            )
        });
        order
    }

    /// Axis `i` of the result is axis `axes[i]` of this. An axis that is left out stays at its
    /// first entry.
    pub fn select(&self, axes: &[usize]) -> Self {
        let pick = |dims: &[Dim]| axes.iter().map(|&axis| dims[axis].clone()).collect();
        Self {
            shape: pick(&self.shape),
            strides: pick(&self.strides),
            ..self.clone()
        }
    }

    /// The `len` entries of `axis` from `start` on, `step` apart.
    pub fn slice(&self, axis: usize, start: &Dim, len: &Dim, step: i64) -> Self {
        let mut view = self.clone();
        view.offset = &self.offset + &(start * &self.strides[axis]);
        view.shape[axis] = len.clone();
        view.strides[axis] = &self.strides[axis] * &step.into();
        view
    }

    /// Inserts an axis before `axis`.
    pub fn insert(&self, axis: usize, size: &Dim, stride: Dim) -> Self {
        let mut view = self.clone();
        view.shape.insert(axis, size.clone());
        view.strides.insert(axis, stride);
        view
    }

    /// Replaces `axis` by `count` parts of `len` entries each.
    pub fn split(&self, axis: usize, count: &Dim, len: &Dim) -> Self {
        self.slice(axis, &Dim::ZERO, len, 1)
            .insert(axis, count, &self.strides[axis] * len)
    }

    /// `count` windows along `axis`, whose entries make a new last axis.
    pub fn windows(
        &self,
        axis: usize,
        count: &Dim,
        size: &Dim,
        stride: usize,
        dilation: usize,
    ) -> Self {
        self.slice(axis, &Dim::ZERO, count, stride as i64).insert(
            self.rank(),
            size,
            &self.strides[axis] * &dilation.into(),
        )
    }

    /// The view repeated to fill `shape`, by NumPy's rules.
    pub fn broadcast(&self, shape: &[Dim]) -> Self {
        let added = shape.len() - self.rank();
        let stride = |axis: usize| match axis.checked_sub(added) {
            None => Dim::ZERO,
            Some(own) if self.shape[own] == shape[axis] => self.strides[own].clone(),
            // A stride that is known to be 0 promises an entry to repeat.
            Some(own) if !self.shape[own].is(1) && self.shape[own].is_at_most(&Dim::ONE) => {
                &Dim::ONE - &self.shape[own]
            }
            // The factor is 0 if the size is 1, which may be known only at run time.
            Some(own) => {
                &self.strides[own]
                    * &(&self.shape[own] - &Dim::ONE)
                        .larger(&Dim::ZERO)
                        .smaller(&Dim::ONE)
            }
        };
        Self {
            shape: shape.to_vec(),
            strides: (0..shape.len()).map(stride).collect(),
            ..self.clone()
        }
    }

    /// The same elements in `shape`, which has as many, if strides can express that.
    pub fn reshape(&self, shape: &[Dim]) -> Option<Self> {
        // Runs of evenly spaced elements, as (length, stride), from the outermost.
        let mut runs: Vec<(Dim, Dim)> = Vec::new();
        for (size, stride) in self
            .shape
            .iter()
            .zip(&self.strides)
            .filter(|(size, _)| !size.is(1))
        {
            match runs.last_mut() {
                Some(outer) if outer.1 == size * stride => {
                    *outer = (&outer.0 * size, stride.clone())
                }
                _ => runs.push((size.clone(), stride.clone())),
            }
        }
        let (mut left, mut stride) = runs.pop().unwrap_or((Dim::ONE, Dim::ONE));
        let mut strides = vec![Dim::ZERO; shape.len()];
        for (size, own) in shape.iter().zip(&mut strides).rev() {
            if left.is(1)
                && let Some(next) = runs.pop()
            {
                (left, stride) = next;
            }
            // The outermost run takes whatever remains, since the counts are equal.
            if !runs.is_empty() {
                left = left.exact_div(size)?;
            }
            *own = stride.clone();
            stride = &stride * size;
        }
        runs.is_empty().then(|| Self {
            shape: shape.to_vec(),
            strides,
            ..self.clone()
        })
    }
}

/// The axes in row-major order: `0, 1, ..`.
pub fn row_major(rank: usize) -> Vec<usize> {
    (0..rank).collect()
}

/// `order` with `axis` moved to the innermost place.
pub fn with_innermost(order: &[usize], axis: usize) -> Vec<usize> {
    order
        .iter()
        .copied()
        .filter(|&other| other != axis)
        .chain([axis])
        .collect()
}

/// The axis of `reshaped` that is `axis` of `shape`, if a reshape between the two leaves that
/// alone.
pub fn surviving_axis(shape: &[Dim], axis: usize, reshaped: &[Dim]) -> Option<usize> {
    let before = Dim::product(&shape[..axis]);
    (0..reshaped.len())
        .find(|&other| reshaped[other] == shape[axis] && Dim::product(&reshaped[..other]) == before)
}
