//! Argmax, top-k and softmax over one row of logits, without sorting it.
//!
//! The row is cut into blocks whose maxima are found once, so that later passes can skip most
//! blocks. The loops over a block keep several independent lanes, which lets the compiler vectorize
//! them. A NaN counts as minus infinity.

use std::f32::consts::{LN_2, LOG2_E};

use crate::Error;

const BLOCK: usize = 128;
const LANES: usize = 16;
/// A million tokens this far below the maximum, in powers of two, would still vanish when added to
/// it in `f32`.
pub const NEGLIGIBLE: f32 = -44.0;

pub struct Scores<'a> {
    logits: &'a [f32],
    block_maxima: Vec<f32>,
    /// The largest logit, which is finite.
    max: f32,
}

impl<'a> Scores<'a> {
    pub fn new(logits: &'a [f32]) -> Result<Self, Error> {
        let block_maxima: Vec<_> = logits.chunks(BLOCK).map(max_of).collect();
        let max = max_of(&block_maxima);
        if max.is_finite() {
            Ok(Self {
                logits,
                block_maxima,
                max,
            })
        } else {
            Err(Error::NotFinite)
        }
    }

    pub fn max(&self) -> f32 {
        self.max
    }

    /// The first token with the largest logit.
    pub fn argmax(&self) -> u32 {
        self.at_least(self.max)
            .next()
            .expect("some token has the maximum")
            .0
    }

    /// At most `count` tokens with their logits, the likeliest first. Tokens with a logit of minus
    /// infinity are left out.
    pub fn top(&self, count: usize) -> Vec<(u32, f32)> {
        let mut tokens: Vec<_> = self.at_least(self.floor_of_top(count.max(1))).collect();
        tokens.sort_by(|a, b| b.1.total_cmp(&a.1));
        tokens.truncate(count);
        tokens
    }

    /// The lowest of the `count` highest logits. If fewer than `count` are finite, `f32::MIN`.
    pub fn floor_of_top(&self, count: usize) -> f32 {
        let select = |mut values: Vec<f32>| {
            if values.len() < count {
                f32::MIN
            } else {
                *values
                    .select_nth_unstable_by(count - 1, |a, b| b.total_cmp(a))
                    .1
            }
        };
        // At least `count` blocks hold a logit of at least this, so lower blocks can be skipped.
        let bound = select(self.block_maxima.clone()).max(f32::MIN);
        select(self.at_least(bound).map(|(_, logit)| logit).collect())
    }

    /// What to subtract from a logit to get its log-probability.
    pub fn log_sum_exp(&self) -> f32 {
        self.max + self.weigh(1.0, f32::MIN).total.ln() as f32
    }

    /// The distribution at `temperature` over the tokens whose logits are at least `floor`.
    pub fn weigh(&self, temperature: f32, floor: f32) -> Weights<'a> {
        let slope = (LOG2_E / temperature).min(f32::MAX);
        let curve = ExpCurve {
            max: self.max,
            slope,
            floor: floor.max(self.max + NEGLIGIBLE / slope),
        };
        let weigh = |(start, block)| (start, block, curve.sum(block));
        let blocks: Vec<_> = self.blocks_reaching(curve.floor).map(weigh).collect();
        Weights {
            total: blocks.iter().map(|&(.., weight)| f64::from(weight)).sum(),
            blocks,
            curve,
        }
    }

    fn at_least(&self, floor: f32) -> impl Iterator<Item = (u32, f32)> {
        let tokens = self
            .blocks_reaching(floor)
            .flat_map(|(start, block)| (start..).zip(block.iter().copied()));
        tokens.filter(move |&(_, logit)| logit >= floor)
    }

    /// The blocks that hold a logit of at least `floor`, each with the id of its first token.
    fn blocks_reaching(&self, floor: f32) -> impl Iterator<Item = (u32, &'a [f32])> {
        let blocks = (0..)
            .step_by(BLOCK)
            .zip(self.logits.chunks(BLOCK))
            .zip(&self.block_maxima);
        blocks
            .filter(move |&(_, &max)| max >= floor)
            .map(|(block, _)| block)
    }
}

/// Unnormalized probabilities, in which the likeliest token has 1.
pub struct Weights<'a> {
    pub total: f64,
    /// The first token, the logits and the weight of each block that has any.
    blocks: Vec<(u32, &'a [f32], f32)>,
    curve: ExpCurve,
}

impl Weights<'_> {
    /// The inverse CDF: the token at `quantile`, from 0 to 1, of the total, which must be above
    /// zero.
    pub fn token_at(&self, quantile: f64) -> u32 {
        let mut rest = quantile * self.total;
        let (start, block) = select_by_weight(
            &mut rest,
            self.blocks
                .iter()
                .map(|&(start, block, weight)| ((start, block), weight)),
        );
        select_by_weight(
            &mut rest,
            (start..).zip(block.iter().map(|&logit| self.curve.at(logit))),
        )
    }
}

/// Subtracts the weights of `items` from `rest`, and returns the item at which it runs out.
/// Rounding may leave some over, which goes to the last item that has weight.
fn select_by_weight<T>(rest: &mut f64, items: impl Iterator<Item = (T, f32)>) -> T {
    let mut items = items.filter(|&(_, weight)| weight > 0.0).peekable();
    loop {
        let (item, weight) = items.next().expect("something has weight");
        if *rest < f64::from(weight) || items.peek().is_none() {
            return item;
        }
        *rest -= f64::from(weight);
    }
}

/// From a logit to its weight: `2^(slope * (logit - max))`, or 0 below `floor`.
#[derive(Clone, Copy)]
struct ExpCurve {
    max: f32,
    slope: f32,
    floor: f32,
}

impl ExpCurve {
    /// Free of calls and branches, unlike `f32::exp2`. The relative error is below 4e-6.
    #[inline(always)]
    fn at(self, logit: f32) -> f32 {
        /// Adding this rounds to a whole number, and leaves that as a float's exponent in the
        /// lowest bits.
        const ROUNDER: f32 = (3 << 22) as f32 + 127.0;
        let power = larger(-100.0, (logit - self.max) * self.slope);
        let rounded = power + ROUNDER;
        let rest = (power - (rounded - ROUNDER)) * LN_2;
        let series = 1.0
            + rest
                * (1.0
                    + rest
                        * (0.5 + rest * (1.0 / 6.0 + rest * (1.0 / 24.0 + rest * (1.0 / 120.0)))));
        let weight = series * f32::from_bits(rounded.to_bits() << 23);
        if logit >= self.floor { weight } else { 0.0 }
    }

    fn sum(self, logits: &[f32]) -> f32 {
        fold_lanes(logits, 0.0, |sum, logit| sum + self.at(logit))
            .into_iter()
            .sum()
    }
}

fn max_of(logits: &[f32]) -> f32 {
    fold_lanes(logits, f32::NEG_INFINITY, larger)
        .into_iter()
        .fold(f32::NEG_INFINITY, larger)
}

/// The maximum in one instruction, where `f32::max` takes several. `known` is never NaN.
#[inline(always)]
fn larger(known: f32, other: f32) -> f32 {
    if other > known { other } else { known }
}

#[inline(always)]
fn fold_lanes(values: &[f32], start: f32, fold: impl Fn(f32, f32) -> f32) -> [f32; LANES] {
    let (groups, rest) = values.as_chunks::<LANES>();
    let mut lanes = [start; LANES];
    for group in groups {
        lanes = std::array::from_fn(|lane| fold(lanes[lane], group[lane]));
    }
    lanes[0] = rest.iter().fold(lanes[0], |lane, &value| fold(lane, value));
    lanes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_sorting_and_summing() {
        let mut random = fastrand::Rng::with_seed(1);
        for length in [3, 128, 1001, 5000] {
            // Few distinct values, so that there are ties.
            let mut logits: Vec<_> = (0..length)
                .map(|_| f32::from(random.i8(..)) / 4.0)
                .collect();
            (logits[0], logits[1]) = (f32::NAN, f32::NEG_INFINITY);
            let mut sorted: Vec<_> = (0..).zip(logits.iter().copied()).skip(2).collect();
            sorted.sort_by(|a, b| b.1.total_cmp(&a.1));
            let scores = Scores::new(&logits).unwrap();
            assert_eq!(scores.argmax(), sorted[0].0);
            for count in [0, 1, 7, 200, 9999] {
                assert_eq!(scores.top(count), sorted[..count.min(sorted.len())]);
            }
            let sum: f64 = sorted
                .iter()
                .map(|&(_, logit)| f64::from(logit).exp())
                .sum();
            assert!((f64::from(scores.log_sum_exp()) - sum.ln()).abs() < 1e-5);
        }
    }

    #[test]
    fn some_logit_must_be_the_highest() {
        for logits in [[f32::NAN; 2], [f32::NEG_INFINITY; 2], [0.0, f32::INFINITY]] {
            assert!(matches!(Scores::new(&logits), Err(Error::NotFinite)));
        }
    }
}
