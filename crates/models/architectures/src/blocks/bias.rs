//! What is added to the scores of attention, by position. Each is
//! `[heads or 1, queries or 1, keys]`.

use schwann_ir::ops::Comparison;
use schwann_ir::{DType, Expr, Tensor};

use schwann_checkpoint::Config;
use schwann_checkpoint::Result;

/// Hides the keys that lie `window` or more positions back.
pub fn sliding_window<'g>(queries: Expr<'g>, keys: Expr<'g>, window: usize) -> Expr<'g> {
    let is_too_old = keys.compare(Comparison::AtMost, (queries - window as f64).unsqueeze(1));
    let [hidden, visible] =
        [f32::MIN.into(), 0.0].map(|bias| keys.builder().scalar(DType::F32, bias));
    is_too_old.select(hidden, visible).unsqueeze(0)
}

/// Hides the keys whose `mask`, `[batch, keys]`, is zero. It has one more axis than the others, for
/// the batch.
pub fn padding(mask: Expr<'_>) -> Expr<'_> {
    let [hidden, visible] =
        [f32::MIN.into(), 0.0].map(|bias| mask.builder().scalar(DType::F32, bias));
    mask.compare(Comparison::Equal, mask.scalar(0.0))
        .select(hidden, visible)
        .unsqueeze(1)
        .unsqueeze(1)
}

/// A penalty in proportion to distance. The query's position shifts a whole row alike, so it is
/// left out.
pub fn alibi(keys: Expr<'_>, heads: usize) -> Expr<'_> {
    // The heads beyond a power of two take the slopes that lie between those of the others.
    let regular = 1 << heads.ilog2();
    let steps = (0..heads).map(|head| {
        if head < regular {
            head as f64 + 1.0
        } else {
            (head - regular) as f64 + 0.5
        }
    });
    let slopes = steps.map(|step| (-8.0 * step / regular as f64).exp2());
    keys.builder()
        .constant(Tensor::from_floats(DType::F32, &[heads, 1, 1], slopes))
        * keys.cast(DType::F32)
}

/// T5's learned bias: short distances have a bucket each, and longer ones share buckets on a
/// logarithmic scale.
#[derive(Clone, Copy)]
pub struct RelativeBuckets {
    pub count: usize,
    /// From here on all distances share the last bucket.
    max_distance: usize,
}

impl RelativeBuckets {
    pub const USUAL: Self = Self {
        count: 32,
        max_distance: 128,
    };

    pub fn read(config: &Config) -> Result<Self> {
        const COUNT: &str = "relative_attention_num_buckets";
        const DISTANCE: &str = "relative_attention_max_distance";
        const MAX_DISTANCE: usize = 1 << 14;
        let count = config.or(COUNT, Self::USUAL.count)?;
        let max_distance = config.or(DISTANCE, Self::USUAL.max_distance)?;
        if count < 4 {
            return Err(config.invalid(COUNT, "at least 4"));
        }
        if max_distance <= count / 2 || max_distance > MAX_DISTANCE {
            return Err(config.invalid(
                DISTANCE,
                format!("above half the {count} buckets, and at most {MAX_DISTANCE}"),
            ));
        }
        Ok(Self {
            count,
            max_distance,
        })
    }

    /// `table` is `[buckets, heads]`. An encoder, which looks `both_ways`, gives half the buckets
    /// to later keys.
    pub fn bias<'g>(
        self,
        table: Expr<'g>,
        queries: Expr<'g>,
        keys: Expr<'g>,
        both_ways: bool,
    ) -> Expr<'g> {
        let reach = self.max_distance as i64;
        let each_way = if both_ways {
            self.count / 2
        } else {
            self.count
        };
        let buckets = (-reach..=reach).map(|ahead| match ahead {
            ..=0 => self.bucket(-ahead as usize, each_way) as i128,
            _ if both_ways => (each_way + self.bucket(ahead as usize, each_way)) as i128,
            _ => 0,
        });
        let buckets = table.builder().constant(Tensor::from_ints(
            DType::I64,
            &[2 * self.max_distance + 1],
            buckets,
        ));
        let ahead = (keys - queries.unsqueeze(1))
            .max(keys.scalar(-reach as f64))
            .min(keys.scalar(reach as f64));
        table
            .gather(0, buckets)
            .transpose_matrix()
            .gather(1, ahead + reach as f64)
    }

    fn bucket(self, distance: usize, buckets: usize) -> usize {
        let exact = buckets / 2;
        if distance < exact {
            return distance;
        }
        // In `f32`, as in training: some distances lie right on the edge of a bucket.
        let log = f64::from(distance as f32 / exact as f32).ln() as f32;
        let share = log / (self.max_distance as f64 / exact as f64).ln() as f32;
        (exact + (share * (buckets - exact) as f32) as usize).min(buckets - 1)
    }
}
