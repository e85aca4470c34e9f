//! Gives each weight its bits under `int4`.
//!
//! A small matrix causes about as much error as a large one, and a further bit for it costs far
//! less: in a language model, the key and value projections are a sixteenth of the weights and a
//! third of the error.

use schwann_ir::ops::{Dequantize, Levels};

use super::uses::Use;

/// What the sizes of all matrices of a model mean for each one.
pub(super) struct Sizes {
    mean: usize,
    /// The size of the smallest matrix that is not within the smallest twelfth of all values.
    least_of_bulk: usize,
}

impl Sizes {
    pub fn new(mut sizes: Vec<usize>) -> Self {
        sizes.sort_unstable();
        let total: usize = sizes.iter().sum();
        let mut spent = 0;
        let exceeds = |size: &&usize| {
            spent += *size;
            spent > total / 12
        };
        Self {
            mean: total / sizes.len().max(1),
            least_of_bulk: sizes.iter().find(exceeds).copied().unwrap_or(0),
        }
    }

    /// The codes of a weight with `size` elements, of those that every kernel reads in place.
    pub fn plain(&self, used: Use, size: usize) -> Dequantize {
        let is_bulk = used != Use::Table && size >= self.least_of_bulk;
        Dequantize::even(if is_bulk { 4 } else { 8 })
    }

    /// The codes of a weight with `size` elements, in a calibrated model.
    ///
    /// A further bit quarters the error, so it pays as well for a matrix of a quarter of the usual
    /// size as for the others.
    pub fn calibrated(&self, used: Use, size: usize) -> Dequantize {
        /// Below this size, a further bit takes less than 384 KiB.
        const SMALL: usize = 3 << 20;
        /// A table is often the output head too, whose errors no later layer averages out.
        const SMALL_TABLE: usize = 64 << 20;
        let further = match used {
            Use::Table => 1 + usize::from(size < SMALL_TABLE),
            _ => usize::from(size < SMALL) + usize::from(4 * size <= self.mean),
        };
        match further {
            0 => Dequantize::uneven(Levels::Normal),
            further => Dequantize::even(4 + further),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_classes_of_small_matrices_keep_eight_bits() {
        let least = |sizes: &[usize]| Sizes::new(sizes.repeat(30)).least_of_bulk;
        assert_eq!(least(&[9, 3, 3, 9, 24, 24, 24]), 9);
        assert_eq!(least(&[9, 9, 9, 9, 24, 24, 24]), 9);
        assert_eq!(least(&[5]), 5);
    }

    #[test]
    fn matrices_that_are_small_or_smaller_than_the_rest_get_a_further_bit() {
        let bits = |layer: [usize; 4]| {
            let sizes = Sizes::new(layer.repeat(30));
            layer.map(|size| sizes.calibrated(Use::Rows, size).bits)
        };
        assert_eq!(bits([4, 16, 56, 56].map(|size| size << 20)), [5, 4, 4, 4]);
        assert_eq!(bits([4, 16, 56, 56].map(|size| size << 16)), [6, 5, 4, 4]);
    }
}
