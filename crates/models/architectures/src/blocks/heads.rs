//! How a row of activations divides into attention heads.

use schwann_ir::ops::{Attention, EmptyRows, Sequences};
use schwann_ir::{Dim, Expr};

use super::Network;
use schwann_checkpoint::Config;
use schwann_checkpoint::Result;

/// Bounds the tables that are computed for each head, or for each place in one, before any weight
/// confirms them.
const MAX: usize = 1 << 12;

#[derive(Clone, Copy)]
pub struct Heads {
    pub queries: usize,
    /// Divides `queries`. There are as many heads of values.
    pub keys: usize,
    /// The width of one head.
    pub size: usize,
}

impl Heads {
    /// As many heads as the field `count` says, which divide `width` among them.
    pub fn dividing(config: &Config, count: &str, width: usize) -> Result<Self> {
        let queries: usize = config.required(count)?;
        if !width.is_multiple_of(queries) || queries.max(width / queries) > MAX {
            return Err(config.invalid(
                count,
                format!("a divisor of the width, {width}, with both factors up to {MAX}"),
            ));
        }
        Ok(Self {
            queries,
            keys: queries,
            size: width / queries,
        })
    }

    /// As many heads as the field `count` says, each as wide as the field `size` says, or else as
    /// `default`.
    pub fn sized(config: &Config, count: &str, size: &str, default: usize) -> Result<Self> {
        let bounded = |key: &str, value: usize| {
            if value <= MAX {
                Ok(value)
            } else {
                Err(config.invalid(key, format!("at most {MAX}")))
            }
        };
        let queries = bounded(count, config.required(count)?)?;
        Ok(Self {
            queries,
            keys: queries,
            size: bounded(size, config.or(size, default)?)?,
        })
    }

    /// With as many heads of keys as the field `count` says, if it is there.
    pub fn sharing_keys(self, config: &Config, count: &str) -> Result<Self> {
        let keys = config.or(count, self.queries)?;
        if !self.queries.is_multiple_of(keys) {
            return Err(config.invalid(count, format!("a divisor of the {} heads", self.queries)));
        }
        Ok(Self { keys, ..self })
    }

    pub fn width(self) -> usize {
        self.queries * self.size
    }

    /// What keeps the variance of a dot product at that of one term.
    pub fn scale(self) -> f64 {
        (self.size as f64).sqrt().recip()
    }

    /// `[tokens, heads * size]` as `[tokens, heads, size]`.
    pub fn split(self, x: Expr<'_>) -> Expr<'_> {
        x.reshape(&[
            x.dim(0),
            x.dim(1).floor_div(&self.size.into()),
            self.size.into(),
        ])
    }

    /// Attention among all the tokens of each sequence, on rows of `[batch, length, heads * size]`.
    /// `bias` broadcasts to `[batch, heads, length, length]`.
    pub fn attend_both_ways<'g>(
        self,
        network: &Network,
        rows: [Expr<'g>; 3],
        bias: Option<Expr<'g>>,
    ) -> Expr<'g> {
        let batch = rows[0].dim(0);
        let length = rows[0].dim(1);
        let by_head = [
            batch.clone(),
            length.clone(),
            self.queries.into(),
            self.size.into(),
        ];
        let mut operands = rows
            .map(|rows| rows.reshape(&by_head).move_axis(2, 1))
            .to_vec();
        operands.extend(
            bias.map(|bias| bias.broadcast(&[batch, self.queries.into(), length.clone(), length])),
        );
        let empty_rows = EmptyRows::Nan;
        let sequences = Sequences::Dense;
        let attention = Attention {
            scale: self.scale(),
            causal: false,
            masking: false,
            empty_rows,
            sequences,
        };
        network
            .attend(attention, &operands)
            .move_axis(1, 2)
            .reshape(&rows[0].shape())
    }

    /// Queries, keys and values from rows that hold all three of one head, then those of the next.
    pub fn split_by_head(self, x: Expr<'_>) -> [Expr<'_>; 3] {
        let x = x.reshape(&[x.dim(0), self.queries.into(), (3 * self.size).into()]);
        [0, 1, 2].map(|part| x.slice(2, &Dim::from(part * self.size), &self.size.into(), 1))
    }

    /// Queries, keys and values from rows that hold all the queries, then all the keys, then all
    /// the values.
    pub fn split_by_kind(self, x: Expr<'_>) -> [Expr<'_>; 3] {
        [0, 1, 2].map(|part| {
            self.split(x.slice(1, &Dim::from(part * self.width()), &self.width().into(), 1))
        })
    }
}
