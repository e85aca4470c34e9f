//! Scaled dot-product attention.

use super::composite::widen;
use super::{BinaryFn, Comparison, Composite, QuantizeRows, Reduction, Softmax};
use crate::requirement::Requirements;
use crate::text::{attrs, keywords};
use crate::types::ensure;
use crate::{DType, Dim, Expr, Type, TypeError};

keywords! {
    /// What a query gives when its softmax is NaN, as it is when all its scores are minus infinity.
    pub enum EmptyRows {
        /// Zeros.
        Zeros = "zeros",
        /// NaN.
        Nan = "nan",
    }
}

keywords! {
    /// How the tokens of several sequences are laid out.
    pub enum Sequences {
        /// One sequence for each index of the leading axes.
        Dense = "dense",
        /// Sequences follow one another along the token axis. Two more operands,
        /// `int64[sequences + 1]`, hold the ascending offsets of their queries and of their keys,
        /// from 0 to the number of tokens.
        Packed = "packed",
        /// Like `Packed`, but keys and values are `[.., pages, page size, head dim]`, and the key
        /// offsets only give lengths. A third operand, `int64[sequences, most pages]`, lists the
        /// pages of each sequence.
        Paged = "paged",
    }
}

/// `softmax(scale * q kᵀ + bias) v`.
///
/// The operands are queries `[.., m, d]`, keys `[.., n, d]` and values `[.., n, e]`; then the
/// tables that [`Sequences`] describes; then an optional bias `[.., m, n]`, whose `n` for paged
/// keys is the token capacity of a row of the page table. For grouped-query attention, keys and
/// values are broadcast over the heads that share them. With `float32` queries, keys and values may
/// be `bfloat16`, and paged ones may be the `int8` rows of [`QuantizeRows`].
#[derive(Clone, Debug, PartialEq)]
pub struct Attention {
    /// Multiplies the dot products.
    pub scale: f64,
    /// Whether a query sees only the keys up to its own position, with the last query at the last
    /// key.
    pub causal: bool,
    /// Whether a bias below [`Attention::MASKED`] replaces the score, even one that is not finite.
    pub masking: bool,
    /// What a query that sees no key gives.
    pub empty_rows: EmptyRows,
    /// The layout of the tokens.
    pub sequences: Sequences,
}
attrs!(Attention "attention" { scale, causal, masking, empty_rows, sequences });

impl Sequences {
    /// The number of operands that describe the layout.
    pub fn tables(self) -> usize {
        match self {
            Self::Dense => 0,
            Self::Packed => 2,
            Self::Paged => 3,
        }
    }
}

impl Attention {
    /// A bias below this swallows any finite dot product that is added to it.
    pub const MASKED: f64 = -1e30;

    /// The attention weights of dense attention: the softmax that multiplies the values.
    pub fn weights<'g>(&self, q: Expr<'g>, k: Expr<'g>, bias: Option<Expr<'g>>) -> Expr<'g> {
        let queries = TokenPositions::dense(q, q.rank().saturating_sub(2));
        let keys = TokenPositions::dense(k, k.rank().saturating_sub(2));
        self.masked_weights(q, k, bias, queries, keys)
    }

    fn masked_weights<'g>(
        &self,
        q: Expr<'g>,
        k: Expr<'g>,
        bias: Option<Expr<'g>>,
        queries: TokenPositions<'g>,
        keys: TokenPositions<'g>,
    ) -> Expr<'g> {
        let mut scores = q.matmul(k.transpose_matrix()) * self.scale;
        if let Some(bias) = bias {
            let is_masked = bias.compare(Comparison::Less, bias.scalar(Self::MASKED));
            scores = if self.masking {
                is_masked.select(bias, scores + bias)
            } else {
                scores + bias
            };
        }
        if self.causal || self.sequences != Sequences::Dense {
            let last_visible = if self.causal {
                queries.position.unsqueeze(1)
            } else {
                keys.position.scalar(-1.0)
            };
            let same_sequence = queries
                .sequence
                .unsqueeze(1)
                .compare(Comparison::Equal, keys.sequence);
            let visible = same_sequence.binary(
                BinaryFn::And,
                keys.position.compare(Comparison::AtMost, last_visible),
            );
            scores = visible.select(scores, scores.scalar(f64::NEG_INFINITY));
        }
        let weights = q.builder().apply(Softmax {}, &[scores]);
        match self.empty_rows {
            EmptyRows::Zeros => weights.is_nan().select(weights.scalar(0.0), weights),
            EmptyRows::Nan => weights,
        }
    }
}

impl Composite for Attention {
    fn infer(
        &self,
        operands: &[&Type],
        requirements: &mut Requirements,
    ) -> Result<Type, TypeError> {
        let [q, k, v, rest @ ..] = operands else {
            return Err(TypeError("expected queries, keys and values".into()));
        };
        q.expect_float()?;
        let (batch, [queries, head_dim]) = q.split_last()?;
        let (value_axes, [value_len]) = v.split_last()?;
        let key_axes = if self.sequences == Sequences::Paged {
            2
        } else {
            1
        };
        ensure!(
            value_axes.len() == batch.len() + key_axes,
            "values {v} do not go with queries {q}"
        );
        let keys = &value_axes[batch.len()..];
        let tensor = |tail: &[Dim], last: &Dim| {
            q.with_shape(batch.iter().chain(tail).chain([last]).cloned())
        };
        let (stored, scale_len) = match (q.dtype, k.dtype) {
            (DType::F32, DType::BF16) => (k.dtype, 0),
            (DType::F32, DType::I8) if self.sequences == Sequences::Paged => {
                (k.dtype, QuantizeRows::SCALE_BYTES)
            }
            _ => (q.dtype, 0),
        };
        let scale_len = Dim::from(scale_len);
        requirements.same_type(
            k,
            &tensor(keys, &(head_dim + &scale_len)).with_dtype(stored),
        )?;
        requirements.same_type(v, &tensor(keys, value_len).with_dtype(stored))?;
        if stored == DType::I8 {
            requirements.at_most(&scale_len, value_len)?;
        }
        let value_dim = &(value_len - &scale_len);

        let split = rest
            .split_at_checked(self.sequences.tables())
            .filter(|(_, bias)| bias.len() <= 1);
        let Some((tables, bias)) = split else {
            return Err(TypeError(format!(
                "{} attention cannot take {} operands",
                self.sequences,
                operands.len()
            )));
        };
        if let [bias] = bias {
            let columns = if let [_, _, table] = tables {
                table.dim(1)? * &keys[1]
            } else {
                keys[0].clone()
            };
            requirements.same_type(bias, &tensor(std::slice::from_ref(queries), &columns))?;
        }
        if let [offsets, key_offsets, pages @ ..] = tables {
            let ends = Type::new(DType::I64, [offsets.dim(0)?.clone()]);
            let sequences = &ends.shape[0] - &Dim::ONE;
            requirements.at_most(&queries.smaller(&Dim::ONE), &sequences)?;
            requirements.same_type(offsets, &ends)?;
            requirements.same_type(key_offsets, &ends)?;
            if let [table] = pages {
                requirements
                    .same_type(table, &ends.with_shape([sequences, table.dim(1)?.clone()]))?;
            }
        }
        Ok(tensor(std::slice::from_ref(queries), value_dim))
    }

    fn expand<'g>(&self, operands: &[Expr<'g>]) -> Expr<'g> {
        let [q, mut k, mut v] = [0, 1, 2].map(|operand| match operands[operand].dtype() {
            DType::I8 => QuantizeRows::dequantize(operands[operand]),
            _ => widen(operands[operand]),
        });
        let axis = q.rank() - 2;
        let (queries, keys) = match self.sequences {
            Sequences::Dense => (
                TokenPositions::dense(q, axis),
                TokenPositions::dense(k, axis),
            ),
            Sequences::Packed => (
                TokenPositions::packed(q, axis, operands[3]),
                TokenPositions::packed(k, axis, operands[4]),
            ),
            Sequences::Paged => {
                let table = operands[5];
                let page_size = k.dim(axis + 1);
                [k, v] = [k, v].map(|pages| {
                    let tokens = [table.ty().count() * page_size.clone(), pages.dim(axis + 2)];
                    pages
                        .gather(axis, table)
                        .reshape(&[&pages.shape()[..axis], &tokens].concat())
                });
                (
                    TokenPositions::packed(q, axis, operands[3]),
                    TokenPositions::paged(operands[4], table.dim(1) * page_size),
                )
            }
        };

        let bias = operands
            .get(3 + self.sequences.tables())
            .copied()
            .map(widen)
            .map(|bias| {
                if self.sequences != Sequences::Paged {
                    return bias;
                }
                let rows = &bias.shape()[..=axis];
                let each = [operands[5].dim(0), bias.dim(axis + 1)];
                bias.unsqueeze(axis + 1)
                    .broadcast(&[rows, &each].concat())
                    .reshape(&[rows, &[k.dim(axis)]].concat())
            });
        self.masked_weights(q, k, bias, queries, keys)
            .matmul(v)
            .cast(operands[0].dtype())
    }
}

/// For each token, its sequence and its position in it, counted so that the last token is at -1.
struct TokenPositions<'g> {
    sequence: Expr<'g>,
    position: Expr<'g>,
}

impl<'g> TokenPositions<'g> {
    fn dense(x: Expr<'g>, axis: usize) -> Self {
        let index = x.builder().iota(&x.dim(axis));
        Self {
            sequence: index * 0.0,
            position: index - x.builder().size(&x.dim(axis)),
        }
    }

    fn packed(x: Expr<'g>, axis: usize, offsets: Expr<'g>) -> Self {
        let index = x.builder().iota(&x.dim(axis));
        let ends = Self::shifted(offsets, 1);
        let ended = ends
            .compare(Comparison::AtMost, index.unsqueeze(1))
            .cast(DType::I64);
        let sequence = ended.reduce(Reduction::Sum, &[1]).reshape(&index.shape());
        Self {
            sequence,
            position: index - ends.gather(0, sequence),
        }
    }

    /// Each sequence has `capacity` slots; the unused ones get a position of 0 or more.
    fn paged(offsets: Expr<'g>, capacity: Dim) -> Self {
        let builder = offsets.builder();
        let lengths = Self::shifted(offsets, 1) - Self::shifted(offsets, 0);
        let index = builder.iota(&(&lengths.dim(0) * &capacity));
        let capacity = builder.size(&capacity);
        let sequence = index / capacity;
        Self {
            sequence,
            position: index - sequence * capacity - lengths.gather(0, sequence),
        }
    }

    fn shifted(offsets: Expr<'g>, by: i64) -> Expr<'g> {
        offsets.slice(0, &by.into(), &(offsets.dim(0) - Dim::ONE), 1)
    }
}
