//! Work on frozen weights that is done once, ahead of all runs: packing and constant folding.

use std::ops::Range;

use schwann_ir::Name;

use crate::Segment;

/// Identifies the contents of a prepared buffer, for given weights. It is a hash of the steps that
/// make the buffer and of the names of all that they read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PreparedKey(pub u64);

/// The steps that make one prepared buffer. They run on the host.
#[derive(Debug)]
pub struct Prepack {
    /// The buffer that it makes.
    pub key: PreparedKey,
    /// The size of that buffer.
    pub bytes: usize,
    /// Steps without symbolic sizes, which write buffer 0.
    pub segment: Segment,
    /// If the steps only permute and concatenate: the weights that the prepared buffer holds whole.
    /// It can then replace them, so that a model is held only once.
    pub holds: Vec<HeldWeight>,
}

/// A weight that is one contiguous part of a prepared buffer.
#[derive(Clone, Debug)]
pub struct HeldWeight {
    /// The weight's name.
    pub name: Name,
    /// Where it is in the buffer.
    pub bytes: Range<usize>,
    /// The order of its elements there.
    pub order: Order,
}

/// An order for the elements of a tensor. Counting through `shape` in row-major order visits the
/// row-major positions `Σ index[axis] * strides[axis]` of the tensor.
#[derive(Clone, Debug, PartialEq)]
pub struct Order {
    /// The length of each loop.
    pub shape: Vec<usize>,
    /// The stride of each loop, in elements.
    pub strides: Vec<usize>,
}

impl Order {
    /// Whether the order visits each of `count` positions exactly once.
    pub fn is_permutation_of(&self, count: usize) -> bool {
        if self.shape.len() != self.strides.len() {
            return false;
        }
        let mut loops: Vec<_> = self.strides.iter().zip(&self.shape).collect();
        loops.retain(|(_, size)| **size != 1);
        loops.sort();
        let mut covered = 1_usize;
        for (&stride, &size) in loops {
            match covered.checked_mul(size) {
                Some(next) if stride == covered => covered = next,
                _ => return false,
            }
        }
        covered == count
    }
}
