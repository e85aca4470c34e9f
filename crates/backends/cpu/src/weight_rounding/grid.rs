//! The levels that a block is rounded to, and the search for its scale.

use schwann_ir::ops::Dequantize;

use crate::simd::{Simd, Vector};

/// The reciprocal of anything smaller could overflow.
const LEAST_SCALE: f32 = 1e-37;

/// The levels of a format, less its zero point.
pub(super) struct Grid {
    middle: f32,
    /// The levels, if they are uneven.
    table: Option<[f32; 16]>,
    /// The levels that a block's largest magnitude is tried at.
    targets: Vec<f32>,
    /// Whether a scale is fitted to the levels that it has led to. With eight bits, rounding the
    /// fitted scale to `bfloat16` would lose more than that gains.
    refits: bool,
}

impl Grid {
    pub fn new(codes: Dequantize) -> Self {
        let middle = f32::from(codes.middle());
        let levels = codes.levels.map(|levels| levels.table());
        let table = levels.map(|table| table.map(|level| f32::from(level) - middle));
        let targets = match table {
            Some([lowest, .., highest]) => [0.96, 1.03, 1.1]
                .into_iter()
                .flat_map(|share| [share * lowest, share * highest])
                .collect(),
            // The negative end has one more level.
            None => [-1.0, -0.5, 0.0, 0.4, 0.8]
                .map(|beyond| -middle - beyond)
                .into(),
        };
        Self {
            middle,
            table,
            targets,
            refits: codes.bits < 8,
        }
    }

    /// The level that is nearest to `x`.
    #[inline(always)]
    pub fn nearest<V: Vector>(&self, x: V) -> V {
        let Some(table) = &self.table else {
            let rounded = x.round().at_least(x.splat(-self.middle));
            return rounded.at_most(x.splat(self.middle - 1.0));
        };
        let mut level = x.splat(table[0]);
        for index in 1..table.len() {
            let boundary = x.splat(0.5 * (table[index - 1] + table[index]));
            level = x.if_less(boundary, level, x.splat(table[index]));
        }
        level
    }

    /// The code of `level`.
    #[inline(always)]
    pub fn code<V: Vector>(&self, level: V) -> V {
        let Some(table) = &self.table else {
            return level + level.splat(self.middle);
        };
        let mut code = level.splat(0.0);
        for (index, &own) in table.iter().enumerate() {
            code = level.if_less(level.splat(own), code, level.splat(index as f32));
        }
        code
    }

    /// Replaces the `values` of a block by their nearest levels, and returns its scale.
    #[inline(always)]
    pub fn round_block<S: Simd>(&self, simd: S, values: &mut [S::F32]) -> S::F32 {
        let scale = self.best_scale(simd, values);
        let inverse = reciprocal(scale);
        for value in values {
            *value = self.nearest(*value * inverse);
        }
        scale
    }

    /// The `bfloat16` scale with the least squared error for `values`, of a few candidates.
    #[inline(always)]
    pub fn best_scale<S: Simd>(&self, simd: S, values: &[S::F32]) -> S::F32 {
        let zero = simd.splat(0.0);
        let mut extreme = zero;
        for &value in values {
            extreme = extreme.abs().if_less(value.abs(), value, extreme);
        }
        let mut best = zero;
        let mut least_error = simd.splat(f32::INFINITY);
        for &target in &self.targets {
            let mut scale = to_bf16(simd, extreme / simd.splat(target));
            let inverse = reciprocal(scale);
            let mut error = zero;
            let mut correlation = zero;
            let mut power = simd.splat(f32::MIN_POSITIVE);
            for &value in values {
                let scaled = value * inverse;
                let level = self.nearest(scaled);
                let difference = scaled - level;
                error = difference.mul_add(difference, error);
                correlation = difference.mul_add(level, correlation);
                power = level.mul_add(level, power);
            }
            // Relative to the extreme, so that no square overflows.
            let unit = scale * reciprocal(extreme);
            if self.refits {
                let change = correlation / power;
                error = error - change * correlation;
                scale = to_bf16(simd, scale.mul_add(change, scale));
            }
            let error = error * unit * unit;
            best = error.if_less(least_error, scale, best);
            least_error = least_error.at_most(error);
        }
        best
    }
}

/// `1 / scale`, or 0 if that could overflow.
#[inline(always)]
pub(super) fn reciprocal<V: Vector>(scale: V) -> V {
    let inverse = scale.splat(1.0) / scale;
    let least = scale.splat(LEAST_SCALE);
    scale.abs().if_less(least, scale.splat(0.0), inverse)
}

#[inline(always)]
fn to_bf16<S: Simd>(simd: S, x: S::F32) -> S::F32 {
    let raised = x.add_integers(simd.splat(f32::from_bits(0x8000)));
    simd.insert_bits(simd.splat(0.0), raised, 0, 0xffff_0000)
}
