//! How a row of activations divides into attention heads.

use schwann_checkpoint::{Config, Result};
use schwann_ir::ops::{Attention, EmptyRows, Sequences};
use schwann_ir::{Dim, Expr};

use super::Network;

/// The most heads, and the largest head dim. It bounds the tables that are computed from these
/// numbers before any weight confirms them.
const MAX: usize = 1 << 12;

#[derive(Clone, Copy)]
pub struct Heads {
    pub query_heads: usize,
    /// A divisor of `query_heads`. It is smaller in grouped-query attention (GQA).
    pub kv_heads: usize,
    pub head_dim: usize,
}

impl Heads {
    /// As many heads as the field `count_key` says, which divide `hidden_size` among them.
    pub fn from_hidden_size(config: &Config, count_key: &str, hidden_size: usize) -> Result<Self> {
        let query_heads: usize = config.required(count_key)?;
        if !hidden_size.is_multiple_of(query_heads)
            || query_heads.max(hidden_size / query_heads) > MAX
        {
            return Err(config.invalid(
                count_key,
                format!(
                    "a divisor of the hidden size, {hidden_size}, with both factors up to {MAX}"
                ),
            ));
        }
        Ok(Self {
            query_heads,
            kv_heads: query_heads,
            head_dim: hidden_size / query_heads,
        })
    }

    /// As many heads as the field `count_key` says. Their dim is the field `dim_key`, or else
    /// `default`.
    pub fn with_head_dim(
        config: &Config,
        count_key: &str,
        dim_key: &str,
        default: usize,
    ) -> Result<Self> {
        let bounded = |key: &str, value: usize| {
            if value <= MAX {
                Ok(value)
            } else {
                Err(config.invalid(key, format!("at most {MAX}")))
            }
        };
        let query_heads = bounded(count_key, config.required(count_key)?)?;
        Ok(Self {
            query_heads,
            kv_heads: query_heads,
            head_dim: bounded(dim_key, config.or(dim_key, default)?)?,
        })
    }

    /// GQA: these heads with as many KV heads as the field `count_key` says, if it is there.
    pub fn with_kv_heads(self, config: &Config, count_key: &str) -> Result<Self> {
        let kv_heads = config.or(count_key, self.query_heads)?;
        if !self.query_heads.is_multiple_of(kv_heads) {
            return Err(config.invalid(
                count_key,
                format!("a divisor of the {} heads", self.query_heads),
            ));
        }
        Ok(Self { kv_heads, ..self })
    }

    /// The size of all query heads together.
    pub fn query_size(self) -> usize {
        self.query_heads * self.head_dim
    }

    /// The usual scale of attention scores.
    pub fn scale(self) -> f64 {
        (self.head_dim as f64).sqrt().recip()
    }

    /// Reshapes `[tokens, heads * head dim]` to `[tokens, heads, head dim]`.
    pub fn split(self, x: Expr<'_>) -> Expr<'_> {
        x.reshape(&[
            x.dim(0),
            x.dim(1).floor_div(&self.head_dim.into()),
            self.head_dim.into(),
        ])
    }

    /// Self-attention without a causal mask. Queries, keys, values and the result are
    /// `[batch, length, heads * head dim]`. `bias` broadcasts to `[batch, heads, length, length]`.
    pub fn attend_bidirectional<'g>(
        self,
        network: &Network,
        qkv: [Expr<'g>; 3],
        bias: Option<Expr<'g>>,
    ) -> Expr<'g> {
        let batch = qkv[0].dim(0);
        let length = qkv[0].dim(1);
        let by_head = [
            batch.clone(),
            length.clone(),
            self.query_heads.into(),
            self.head_dim.into(),
        ];
        let mut operands = qkv.map(|x| x.reshape(&by_head).move_axis(2, 1)).to_vec();
        if let Some(bias) = bias {
            operands.push(bias.broadcast(&[
                batch,
                self.query_heads.into(),
                length.clone(),
                length,
            ]));
        }
        let attention = Attention {
            scale: self.scale(),
            causal: false,
            masking: false,
            empty_rows: EmptyRows::Nan,
            sequences: Sequences::Dense,
        };
        network
            .attend(attention, &operands)
            .move_axis(1, 2)
            .reshape(&qkv[0].shape())
    }

    /// Splits a fused QKV projection whose rows hold the query, key and value of one head, then
    /// those of the next.
    pub fn split_interleaved_qkv(self, x: Expr<'_>) -> [Expr<'_>; 3] {
        let x = x.reshape(&[
            x.dim(0),
            self.query_heads.into(),
            (3 * self.head_dim).into(),
        ]);
        [0, 1, 2].map(|part| {
            x.slice(
                2,
                &Dim::from(part * self.head_dim),
                &self.head_dim.into(),
                1,
            )
        })
    }

    /// Splits a fused QKV projection whose rows hold all queries, then all keys, then all values.
    pub fn split_qkv(self, x: Expr<'_>) -> [Expr<'_>; 3] {
        [0, 1, 2].map(|part| {
            self.split(x.slice(
                1,
                &Dim::from(part * self.query_size()),
                &self.query_size().into(),
                1,
            ))
        })
    }
}
