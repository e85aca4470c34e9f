//! Loop nests that move a pointer through each operand.

use std::ops::Range;

pub(crate) use schwann_runtime::kernel::{Pointers, Strides};
use smallvec::SmallVec;

use crate::{Layout, MAX_OPERANDS};

/// One loop: its trip count, and the bytes by which each operand moves in an iteration.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Axis {
    pub len: usize,
    pub strides: Strides,
}

impl Axis {
    pub const UNIT: Self = Self {
        len: 1,
        strides: [0; MAX_OPERANDS],
    };

    /// Axis `axis` of the first operand, and of those others for which `shares` holds. The rest
    /// have stride 0.
    pub fn of(operands: &[Layout], axis: usize, shares: impl Fn(usize) -> bool) -> Self {
        let mut result = Self {
            len: operands[0].shape[axis],
            ..Self::UNIT
        };
        for (index, operand) in operands.iter().enumerate() {
            if index > 0 && !shares(index) {
                continue;
            }
            assert_eq!(
                operand.shape[axis], result.len,
                "operand {index} differs on axis {axis}"
            );
            result.strides[index] = operand.strides[axis];
        }
        result
    }

    /// Axis `axis` of one operand.
    pub fn only(operands: &[Layout], operand: usize, axis: usize) -> Self {
        let mut result = Self {
            len: operands[operand].shape[axis],
            ..Self::UNIT
        };
        result.strides[operand] = operands[operand].strides[axis];
        result
    }
}

/// An iteration space: nested loops, with adjacent ones merged where all strides allow it. Points
/// are numbered in row-major order.
#[derive(Clone, Debug)]
pub(crate) struct Space {
    pub outer: SmallVec<[Axis; 2]>,
    pub inner: Axis,
}

impl Space {
    /// `axes` are ordered from the outermost.
    pub fn new(axes: impl IntoIterator<Item = Axis>) -> Self {
        let mut merged: SmallVec<[Axis; 2]> = SmallVec::new();
        for axis in axes.into_iter().filter(|axis| axis.len != 1) {
            let spans = axis
                .strides
                .map(|stride| stride.wrapping_mul(axis.len as isize));
            match merged.last_mut() {
                Some(outer) if outer.strides == spans => {
                    *outer = Axis {
                        len: outer.len * axis.len,
                        ..axis
                    };
                }
                _ => merged.push(axis),
            }
        }
        Self {
            inner: merged.pop().unwrap_or(Axis::UNIT),
            outer: merged,
        }
    }

    /// The loops over `axes` of all operands.
    pub fn of(operands: &[Layout], axes: Range<usize>) -> Self {
        Self::new(axes.map(|axis| Axis::of(operands, axis, |_| true)))
    }

    pub fn len(&self) -> usize {
        self.outer
            .iter()
            .fold(self.inner.len, |len, axis| len * axis.len)
    }

    /// The pointers at `point`, and how many points are left in its innermost loop.
    #[inline(always)]
    fn seek(&self, origin: &Pointers, point: usize) -> (Pointers, usize) {
        let (mut rest, inner) = if point < self.inner.len {
            (0, point)
        } else {
            (point / self.inner.len, point % self.inner.len)
        };
        let mut at = origin.advance(&self.inner.strides, inner);
        for axis in self.outer.iter().rev() {
            at = at.advance(&axis.strides, rest % axis.len);
            rest /= axis.len;
        }
        (at, self.inner.len - inner)
    }

    /// The pointers at `point`.
    #[inline(always)]
    pub fn at(&self, origin: &Pointers, point: usize) -> Pointers {
        self.seek(origin, point).0
    }

    /// Covers `points` with runs of the innermost loop. Gives the start and the length of each.
    #[inline(always)]
    pub fn runs(
        &self,
        origin: Pointers,
        mut points: Range<usize>,
    ) -> impl Iterator<Item = (Pointers, usize)> {
        std::iter::from_fn(
            #[inline(always)]
            move || {
                if points.is_empty() {
                    return None;
                }
                let (at, left) = self.seek(&origin, points.start);
                let len = left.min(points.len());
                points.start += len;
                Some((at, len))
            },
        )
    }

    /// Walks the points from `first` on.
    #[inline(always)]
    pub fn cursor(&self, origin: Pointers, first: usize) -> Cursor<'_> {
        Cursor {
            space: self,
            origin,
            at: origin,
            point: first,
            left: 0,
        }
    }

    /// For each point, the distance of one operand from its origin in bytes.
    pub fn offsets(&self, operand: usize) -> Vec<isize> {
        let mut offsets = vec![0];
        for axis in self.outer.iter().chain([&self.inner]) {
            let mut longer = Vec::with_capacity(offsets.len() * axis.len);
            for start in offsets {
                for index in 0..axis.len as isize {
                    longer.push(start + index * axis.strides[operand]);
                }
            }
            offsets = longer;
        }
        offsets
    }
}

/// Goes through the points of a [`Space`] one by one.
pub(crate) struct Cursor<'a> {
    space: &'a Space,
    origin: Pointers,
    at: Pointers,
    point: usize,
    left: usize,
}

impl Cursor<'_> {
    /// The pointers at the next point.
    #[inline(always)]
    pub fn step(&mut self) -> Pointers {
        if self.left == 0 {
            (self.at, self.left) = self.space.seek(&self.origin, self.point);
            self.point += self.left;
        }
        let current = self.at;
        self.at = current.advance(&self.space.inner.strides, 1);
        self.left -= 1;
        current
    }
}
