//! Error-aware rounding, as in GPTQ: each weight's error is made up for by those that are rounded
//! later, as far as their inputs are correlated with its own.
//!
//! With `e` as the errors of a row and `G` as the Gram matrix of the inputs, the row's squared error
//! on those inputs is `e' G e`. Written as `G = (I + A)' D (I + A)`, with `A` below the diagonal, it
//! is the sum of `D[j] * (e[j] + A[j] e)^2`. So weight `j` is rounded after adding `A[j] e` to it.

use schwann_compiler::{InputStatistics, Rotation};
use schwann_runtime::{Machine, for_each};

use super::band::MAX_BLOCK_LEN;
use super::grid::{Grid, reciprocal};
use crate::Isa;
use crate::quantize::hadamard::butterflies;
use crate::simd::{Simd, Vector, dispatch};

/// How errors are passed on within one window of channels.
pub(super) struct Feedback {
    /// The channels of the window.
    pub len: usize,
    /// `len` by `len`, with `A` below its diagonal.
    matrix: Vec<f32>,
}

impl Feedback {
    /// One for each Gram matrix that has been `measured`.
    pub fn of_windows(
        rotation: &Rotation,
        measured: InputStatistics,
        factors: &[f32],
        machine: Machine,
    ) -> Vec<Self> {
        let grams = rotation.windows().zip(measured.grams);
        let mut all = Vec::from_iter(grams.map(|(window, matrix)| Self {
            len: window.len(),
            matrix,
        }));
        let isa = Isa::of(machine);
        let tasks = all.iter_mut().zip(rotation.windows());
        for_each(machine.threads, tasks, |(own, window)| {
            dispatch!(isa, |_simd| {
                own.rotate(&factors[window], rotation.block_len);
                own.factorize(measured.rows);
            });
        });
        all
    }

    /// Turns the Gram matrix into a multiple of that of the rotated inputs.
    #[inline(always)]
    fn rotate(&mut self, factors: &[f32], block_len: usize) {
        for _side in 0..2 {
            for row in self.matrix.chunks_mut(self.len) {
                for (entry, factor) in row.iter_mut().zip(factors) {
                    *entry *= factor;
                }
                row.chunks_mut(block_len).for_each(butterflies);
            }
            for row in 0..self.len {
                for column in 0..row {
                    self.matrix
                        .swap(row * self.len + column, column * self.len + row);
                }
            }
        }
    }

    /// Turns the Gram matrix of so many `samples` into `A`, or into zeros if it says nothing.
    #[inline(always)]
    fn factorize(&mut self, samples: usize) {
        // The fewer samples there are, the more of their correlation is chance.
        let damping = (2.0 * self.len as f32 / samples as f32).clamp(0.05, 1.0);
        for diagonal in self.matrix.iter_mut().step_by(self.len + 1) {
            *diagonal *= 1.0 + damping;
        }
        for last in (0..self.len).rev() {
            let (earlier, row) = self.matrix.split_at_mut(last * self.len);
            let inverse = row[last].recip();
            for (index, other) in earlier.chunks_mut(self.len).enumerate() {
                let share = row[index] * inverse;
                for (entry, own) in other[..=index].iter_mut().zip(&*row) {
                    *entry -= share * own;
                }
            }
            for entry in &mut row[..last] {
                *entry *= inverse;
            }
        }
        if self.matrix.iter().any(|entry| !entry.is_finite()) {
            self.matrix.fill(0.0);
        }
    }

    /// As [`Grid::round_block`], for the block of the window that follows those with `errors`. Adds
    /// its own errors to those.
    #[inline(always)]
    pub fn round_block<S: Simd>(
        &self,
        simd: S,
        grid: &Grid,
        values: &mut [S::F32],
        errors: &mut Vec<S::F32>,
    ) -> S::F32 {
        let start = errors.len();
        let zero = simd.splat(0.0);
        let carried = self.carried(simd, errors, values.len());

        // The scale has to suit where the earlier errors will push the values.
        let mut pushed = [zero; MAX_BLOCK_LEN];
        for index in 0..values.len() {
            let push = self.within_block(carried[index], errors, start);
            errors.push(zero - push);
            pushed[index] = values[index] + push;
        }
        errors.truncate(start);
        let scale = grid.best_scale(simd, &pushed[..values.len()]);

        let inverse = reciprocal(scale);
        for (value, &carried) in values.iter_mut().zip(&carried) {
            let push = self.within_block(carried, errors, start);
            let level = grid.nearest((*value + push) * inverse);
            errors.push(*value - level * scale);
            *value = level;
        }
        scale
    }

    /// What `errors` add to each of the next `count` weights.
    #[inline(always)]
    fn carried<S: Simd>(
        &self,
        simd: S,
        errors: &[S::F32],
        count: usize,
    ) -> [S::F32; MAX_BLOCK_LEN] {
        /// The sums that share each load of an error.
        const TILE: usize = 8;
        let start = errors.len();
        let mut carried = [simd.splat(0.0); MAX_BLOCK_LEN];
        for (tile, carried) in carried[..count].as_chunks_mut().0.iter_mut().enumerate() {
            let first = start + tile * TILE;
            let rows: [&[f32]; TILE] =
                std::array::from_fn(|row| &self.matrix[(first + row) * self.len..][..start]);
            let mut sums = [simd.splat(0.0); TILE];
            for (index, error) in errors.iter().enumerate() {
                for (sum, row) in sums.iter_mut().zip(rows) {
                    *sum = error.mul_add(simd.splat(row[index]), *sum);
                }
            }
            *carried = sums;
        }
        carried
    }

    /// `sum` plus what the `errors` from `start` on add to the next weight.
    #[inline(always)]
    fn within_block<V: Vector>(&self, mut sum: V, errors: &[V], start: usize) -> V {
        let row = &self.matrix[errors.len() * self.len..];
        for (error, &share) in errors.iter().zip(row).skip(start) {
            sum = error.mul_add(sum.splat(share), sum);
        }
        sum
    }
}
