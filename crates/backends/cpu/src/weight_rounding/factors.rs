//! Fits the factors of a rotation to its input and its weights.
//!
//! After the rotation, the error is spread evenly over the channels. It is then the product of the
//! mean square of the scaled activations and that of the scaled weights. That is least if both are
//! equally large in each channel.

use schwann_compiler::Blocks;
use schwann_ir::Tensor;
use schwann_runtime::{Machine, for_each};

use super::band::{MAX_BLOCK_LEN, read_block};
use crate::Isa;
use crate::quantize::hadamard::SIGNS;
use crate::simd::{Simd, Vector, dispatch};

/// The factor of each channel of an input that has the sums of `squares`, and that is multiplied by
/// `weights`.
pub(super) fn fit(weights: &[(&Tensor, Blocks)], squares: &[f32], machine: Machine) -> Vec<f32> {
    let mut weight_squares = vec![0.0; squares.len()];
    for &(weight, blocks) in weights {
        let own = relative(&column_squares(weight, blocks, machine));
        for (total, own) in weight_squares.iter_mut().zip(own) {
            *total += own * blocks.rows as f32;
        }
    }
    let ratios = relative(&weight_squares).into_iter().zip(relative(squares));
    let signed = ratios.zip(SIGNS.iter().cycle());
    signed
        .map(|((weight, input), sign)| sign * (weight / input).powf(0.25))
        .collect()
}

/// `squares` over their median, kept within bounds: a channel that the samples left silent may yet
/// be used. All are 1 if they say nothing.
fn relative(squares: &[f32]) -> Vec<f32> {
    const FLOOR: f32 = 0.05;
    const CEILING: f32 = 1e12;
    let mut sorted = squares.to_vec();
    sorted.sort_unstable_by(f32::total_cmp);
    let median = sorted[sorted.len() / 2];
    if !median.is_normal() || squares.iter().any(|square| !square.is_finite()) {
        return vec![1.0; squares.len()];
    }
    let bounded = |square: &f32| (square / median + FLOOR).min(CEILING);
    squares.iter().map(bounded).collect()
}

/// The sum of squares of each column of `weight`, whose rows are whole blocks.
fn column_squares(weight: &Tensor, blocks: Blocks, machine: Machine) -> Vec<f32> {
    /// The rows of a task. It is fixed, so that the sums do not depend on the threads.
    const ROWS: usize = 256;
    let isa = Isa::of(machine);
    let mut partial = vec![0.0; blocks.rows.div_ceil(ROWS) * blocks.row_len];
    let tasks = partial.chunks_mut(blocks.row_len).enumerate();
    for_each(machine.threads, tasks, |(task, sums)| {
        let rows = task * ROWS..blocks.rows.min((task + 1) * ROWS);
        dispatch!(isa, |simd| sum_squares(simd, weight, blocks, rows, sums));
    });
    let mut sums = vec![0.0; blocks.row_len];
    for own in partial.chunks(blocks.row_len) {
        for (sum, own) in sums.iter_mut().zip(own) {
            *sum += own;
        }
    }
    sums
}

#[inline(always)]
fn sum_squares<S: Simd>(
    simd: S,
    weight: &Tensor,
    blocks: Blocks,
    rows: std::ops::Range<usize>,
    sums: &mut [f32],
) {
    let mut totals = vec![simd.splat(0.0); sums.len()];
    let mut values = [simd.splat(0.0); MAX_BLOCK_LEN];
    for first_row in rows.step_by(S::LANES) {
        for (block, totals) in totals.chunks_mut(blocks.block_len).enumerate() {
            read_block(simd, weight, blocks, first_row, block, &mut values);
            for (total, &value) in totals.iter_mut().zip(&values) {
                *total = value.mul_add(value, *total);
            }
        }
    }
    for (sum, total) in sums.iter_mut().zip(totals) {
        *sum = simd.sum_lanes(total);
    }
}
