//! Multi-head attention: what the standard operator and Microsoft's operators have in common.
//!
//! Tensors are `[batch, heads, tokens, head dim]`. All masks are added up into one bias.

use schwann_ir::ops::{Attention, Comparison, EmptyRows, Sequences, Softmax, UnaryFn};
use schwann_ir::{DType, Dim, Expr};

use super::widen;
use crate::error::{Outcome, ensure};
use crate::node::Node;

/// The sizes of `x`, which must have `N` axes.
pub fn shape_of<const N: usize>(x: Expr<'_>) -> Outcome<[Dim; N]> {
    x.shape()
        .try_into()
        .map_err(|_| format!("expected {N} axes, found {}", x.ty()))
}

/// An attribute that counts heads.
pub fn count(node: &Node<'_, '_>, name: &str) -> Outcome<Dim> {
    let count = node.required_int(name)?;
    ensure!(count > 0, "`{name}` cannot be {count}");
    Ok(count.into())
}

/// Cuts the last axis of `[batch, tokens, hidden]` into heads.
pub fn split<'g>(x: Expr<'g>, heads: &Dim) -> Outcome<Expr<'g>> {
    let [batch, tokens, hidden] = shape_of(x)?;
    Ok(
        x.reshape(&[batch, tokens, heads.clone(), hidden.floor_div(heads)])
            .move_axis(2, 1),
    )
}

/// Undoes [`split`].
pub fn merge(x: Expr<'_>) -> Expr<'_> {
    x.move_axis(1, 2)
        .reshape(&[x.dim(0), x.dim(2), x.dim(1) * x.dim(3)])
}

/// Reshapes a vector with an entry for each sequence to `[batch, 1, 1, 1]`.
pub fn per_batch(values: Expr<'_>) -> Expr<'_> {
    values
        .cast(DType::I64)
        .reshape(&[values.ty().count(), Dim::ONE, Dim::ONE, Dim::ONE])
}

/// The scores at each stage of an attention that is spelled out in primitives.
pub struct Stages<'g> {
    pub products: Expr<'g>,
    pub capped: Expr<'g>,
    pub biased: Expr<'g>,
    pub weights: Expr<'g>,
}

/// An attention whose masks are being gathered. Several query heads may share a key head.
pub struct Heads<'g> {
    queries: Expr<'g>,
    keys: Expr<'g>,
    values: Expr<'g>,
    scale: f64,
    /// If positive, scores are soft-capped with tanh to lie within this bound.
    pub softcap: f64,
    bias: Option<Expr<'g>>,
    /// Causal as the IR means it, with the last query at the last key.
    causal: bool,
}

impl<'g> Heads<'g> {
    /// The default `scale` is `1 / sqrt(head dim)`.
    pub fn new([mut queries, keys, values]: [Expr<'g>; 3], scale: Option<f64>) -> Outcome<Self> {
        let [.., head_dim] = shape_of::<4>(queries)?;
        shape_of::<4>(keys)?;
        shape_of::<4>(values)?;
        let scale = match (scale, head_dim.as_const()) {
            (Some(scale), _) => scale,
            (None, Some(head_dim)) => (head_dim as f64).sqrt().recip(),
            // The operator's scale is a constant, so a symbolic one goes into the queries.
            (None, None) => {
                let size = queries.builder().size(&head_dim);
                let root = size.cast(widen(queries).dtype()).unary(UnaryFn::Sqrt);
                queries = (widen(queries) / root).cast(queries.dtype());
                1.0
            }
        };
        Ok(Self {
            queries,
            keys,
            values,
            scale,
            softcap: 0.0,
            bias: None,
            causal: false,
        })
    }

    /// The position of each key.
    pub fn key_positions(&self) -> Expr<'g> {
        self.keys.builder().iota(&self.keys.dim(2))
    }

    /// The position of each query among the keys, as a column, given that of the first.
    pub fn query_positions(&self, first: Expr<'g>) -> Expr<'g> {
        first.builder().iota(&self.queries.dim(2)).unsqueeze(1) + first
    }

    pub fn add_bias(&mut self, bias: Expr<'g>) {
        let bias = bias.cast(self.queries.dtype());
        self.bias = Some(self.bias.map_or(bias, |earlier| earlier + bias));
    }

    /// Adds `penalty` to the scores of the keys that are not `allowed`.
    pub fn penalize(&mut self, allowed: Expr<'g>, penalty: f64) {
        self.add_bias(allowed.select(self.queries.scalar(0.0), self.queries.scalar(penalty)));
    }

    /// Hides the keys at which `low <= high` does not hold.
    pub fn keep(&mut self, low: Expr<'g>, high: Expr<'g>) {
        self.penalize(low.compare(Comparison::AtMost, high), f64::NEG_INFINITY);
    }

    /// Hides the keys that come after a query, given the position of the first query.
    pub fn mask_causally(&mut self, first: Expr<'g>) {
        if first.as_sizes() == Some(vec![self.keys.dim(2) - self.queries.dim(2)]) {
            self.causal = true;
        } else {
            self.keep(self.key_positions(), self.query_positions(first));
        }
    }

    /// The weighted values. A query that sees no key gives zeros.
    pub fn attend(&self) -> Expr<'g> {
        if self.softcap > 0.0 {
            return self.weigh(self.stages().weights);
        }
        let values = self.shared(self.values.cast(self.queries.dtype()));
        let mut operands = vec![self.grouped(self.queries), self.shared(self.keys), values];
        operands.extend(
            self.bias
                .map(|bias| self.grouped(bias.broadcast(&self.shape_ending_in(self.keys.dim(2))))),
        );
        let scale = self.scale;
        let causal = self.causal;
        let masking = self.bias.is_some();
        let op = Attention {
            scale,
            causal,
            masking,
            empty_rows: EmptyRows::Zeros,
            sequences: Sequences::Dense,
        };
        values
            .builder()
            .apply(op, &operands)
            .reshape(&self.shape_ending_in(self.values.dim(3)))
    }

    /// The sum of the values under `weights`, which has an entry for each query and key.
    pub fn weigh(&self, weights: Expr<'g>) -> Expr<'g> {
        let sums = self
            .grouped(weights)
            .matmul(self.shared(self.values.cast(weights.dtype())));
        sums.cast(self.queries.dtype())
            .reshape(&self.shape_ending_in(self.values.dim(3)))
    }

    pub fn stages(&self) -> Stages<'g> {
        let builder = self.keys.builder();
        let shape = self.shape_ending_in(self.keys.dim(2));
        let keys = self.shared(widen(self.keys)).transpose_matrix();
        let products =
            (self.grouped(widen(self.queries)).matmul(keys) * self.scale).reshape(&shape);
        let capped = if self.softcap > 0.0 {
            (products / self.softcap).unary(UnaryFn::Tanh) * self.softcap
        } else {
            products
        };
        let mut biased = self
            .bias
            .map_or(capped, |bias| capped + widen(bias).broadcast(&shape));
        if self.causal {
            let positions =
                self.query_positions(builder.size(&(self.keys.dim(2) - self.queries.dim(2))));
            let is_visible = self.key_positions().compare(Comparison::AtMost, positions);
            biased = is_visible.select(biased, biased.scalar(f64::NEG_INFINITY));
        }
        let weights = builder.apply(Softmax {}, &[biased]);
        Stages {
            products,
            capped,
            biased,
            weights: weights.is_nan().select(weights.scalar(0.0), weights),
        }
    }

    fn shape_ending_in(&self, last: Dim) -> [Dim; 4] {
        [
            self.queries.dim(0),
            self.queries.dim(1),
            self.queries.dim(2),
            last,
        ]
    }

    /// The axes before the tokens, with one for the query heads that share a key head, if any do.
    fn leading_axes(&self) -> Vec<Dim> {
        let batch = self.queries.dim(0);
        let heads = self.queries.dim(1);
        let key_heads = self.keys.dim(1);
        if heads == key_heads {
            vec![batch, heads]
        } else {
            vec![batch, key_heads.clone(), heads.floor_div(&key_heads)]
        }
    }

    fn grouped(&self, x: Expr<'g>) -> Expr<'g> {
        x.reshape(&[self.leading_axes(), vec![x.dim(2), x.dim(3)]].concat())
    }

    fn shared(&self, x: Expr<'g>) -> Expr<'g> {
        let shape = [self.leading_axes(), vec![x.dim(2), x.dim(3)]].concat();
        if shape.len() > x.rank() {
            x.unsqueeze(2)
        } else {
            x
        }
        .broadcast(&shape)
    }
}
