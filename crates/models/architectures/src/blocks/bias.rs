//! Attention biases: what is added to the scores, by position. Each has the shape
//! `[heads or 1, queries or 1, keys]`.

use schwann_checkpoint::{Config, Result};
use schwann_ir::ops::Comparison;
use schwann_ir::{DType, Expr, Tensor};

/// Hides the keys that lie `window` or more positions back.
pub fn sliding_window<'g>(queries: Expr<'g>, keys: Expr<'g>, window: usize) -> Expr<'g> {
    let is_too_old = keys.compare(Comparison::AtMost, (queries - window as f64).unsqueeze(1));
    additive_mask(is_too_old).unsqueeze(0)
}

/// Hides the keys whose `mask`, `[batch, keys]`, is zero. This bias has a leading batch axis.
pub fn padding_mask(mask: Expr<'_>) -> Expr<'_> {
    let is_padding = mask.compare(Comparison::Equal, mask.scalar(0.0));
    additive_mask(is_padding).unsqueeze(1).unsqueeze(1)
}

fn additive_mask(is_hidden: Expr<'_>) -> Expr<'_> {
    let builder = is_hidden.builder();
    let hidden = builder.scalar(DType::F32, f32::MIN.into());
    let visible = builder.scalar(DType::F32, 0.0);
    is_hidden.select(hidden, visible)
}

/// ALiBi: a penalty in proportion to distance. The query's position shifts a whole row of scores
/// alike, so it is left out.
pub fn alibi(keys: Expr<'_>, heads: usize) -> Expr<'_> {
    // The heads beyond a power of two take the slopes that lie between those of the others.
    let regular = 1 << heads.ilog2();
    let exponents = (0..heads).map(|head| {
        if head < regular {
            head as f64 + 1.0
        } else {
            (head - regular) as f64 + 0.5
        }
    });
    let slopes = exponents.map(|exponent| (-8.0 * exponent / regular as f64).exp2());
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
    pub const DEFAULT: Self = Self {
        count: 32,
        max_distance: 128,
    };

    pub fn read(config: &Config) -> Result<Self> {
        const COUNT: &str = "relative_attention_num_buckets";
        const DISTANCE: &str = "relative_attention_max_distance";
        const MAX_DISTANCE: usize = 1 << 14;
        let count = config.or(COUNT, Self::DEFAULT.count)?;
        let max_distance = config.or(DISTANCE, Self::DEFAULT.max_distance)?;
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

    /// The bias between the positions `queries` and `keys`, from a `table` of `[buckets, heads]`.
    /// If attention is `bidirectional`, half the buckets go to keys that follow the query.
    pub fn bias<'g>(
        self,
        table: Expr<'g>,
        queries: Expr<'g>,
        keys: Expr<'g>,
        bidirectional: bool,
    ) -> Expr<'g> {
        let reach = self.max_distance as i64;
        let per_direction = if bidirectional {
            self.count / 2
        } else {
            self.count
        };
        let buckets = (-reach..=reach).map(|offset| match offset {
            ..=0 => self.bucket(-offset as usize, per_direction) as i128,
            _ if bidirectional => {
                (per_direction + self.bucket(offset as usize, per_direction)) as i128
            }
            _ => 0,
        });
        let buckets = table.builder().constant(Tensor::from_ints(
            DType::I64,
            &[2 * self.max_distance + 1],
            buckets,
        ));
        let offset = (keys - queries.unsqueeze(1))
            .max(keys.scalar(-reach as f64))
            .min(keys.scalar(reach as f64));
        table
            .gather(0, buckets)
            .transpose_matrix()
            .gather(1, offset + reach as f64)
    }

    fn bucket(self, distance: usize, buckets: usize) -> usize {
        let exact = buckets / 2;
        if distance < exact {
            return distance;
        }
        // In `f32`, as in training: some distances lie right on the edge of a bucket.
        let log = f64::from(distance as f32 / exact as f32).ln() as f32;
        let fraction = log / (self.max_distance as f64 / exact as f64).ln() as f32;
        (exact + (fraction * (buckets - exact) as f32) as usize).min(buckets - 1)
    }
}
