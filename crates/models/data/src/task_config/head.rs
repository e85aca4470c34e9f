//! Appends a task's head to a graph: pooling, dense layers and normalization.
//!
//! Pooling reads tokens only through a slice or a multiplication by the mask, so the compiler sees
//! that padding is dead.

use schwann_checkpoint::graph_inputs::ATTENTION_MASK;
use schwann_ir::ops::{Comparison, Reduction, UnaryFn};
use schwann_ir::{Builder, DType, Dim, Expr, Graph, Port, Type, TypeError};

use super::{Dense, Embedding, Head, Pooling, TaskConfig};

impl TaskConfig {
    /// `graph` with the head appended. Its one output is the embeddings or the logits, as
    /// `float32[batch, size]`. `prefix_tokens` is the length of the prefix of each text.
    pub fn with_head(&self, graph: &Graph, prefix_tokens: usize) -> Result<Graph, TypeError> {
        let builder = Builder::new();
        let inputs = graph.declare_inputs(&builder);
        let outputs = graph.inline(&builder, &inputs)?;
        let index_of =
            |ports: &[Port], name: &str| ports.iter().position(|port| &*port.name == name);
        let mask = index_of(graph.inputs(), ATTENTION_MASK).map(|index| inputs[index]);
        let missing = || TypeError(format!("it has no output `{}`", self.output));
        let output =
            outputs[index_of(graph.outputs(), &self.output).ok_or_else(missing)?].cast(DType::F32);
        let answer = match &self.head {
            Head::Embedding(embedding) => embedding.apply(output, mask, prefix_tokens),
            Head::Labels(labels) => output.reshape(&[output.dim(0), labels.names.len().into()]),
        };
        builder.output("answer", answer);
        builder.finish()
    }
}

impl Embedding {
    fn apply<'g>(
        &self,
        output: Expr<'g>,
        mask: Option<Expr<'g>>,
        prefix_tokens: usize,
    ) -> Expr<'g> {
        /// Leaves a vector of zeros as it is.
        const MIN_NORM: f64 = 1e-12;
        let builder = output.builder();
        builder.set_origin("pooling");
        let mut x = output;
        if !self.pooling.is_empty() {
            let first = if self.pools_prefix { 0 } else { prefix_tokens };
            let tokens = TokenStates::new(output, mask, first);
            let pooled: Vec<_> = self.pooling.iter().map(|&mode| tokens.pool(mode)).collect();
            x = builder.concat(&pooled, 1);
        }
        for layer in &self.dense {
            x = layer.apply(x);
        }
        if self.normalize {
            builder.set_origin("normalize");
            let norm = (x * x).reduce(Reduction::Sum, &[1]).unary(UnaryFn::Sqrt);
            x = x / norm.max(x.scalar(MIN_NORM));
        }
        x.reshape(&[x.dim(0), x.dim(1)])
    }
}

struct TokenStates<'g> {
    /// `[batch, length, hidden size]`.
    states: Expr<'g>,
    /// `[batch, length, 1]`: one for the tokens that are pooled, else zero.
    included: Expr<'g>,
    /// `[length, 1]`, from zero.
    positions: Expr<'g>,
    /// The position of the first token that is pooled.
    first: usize,
}

impl<'g> TokenStates<'g> {
    fn new(output: Expr<'g>, mask: Option<Expr<'g>>, first: usize) -> Self {
        // Each pixel of a feature map counts as a token.
        let states = match output.rank() {
            4 => output
                .reshape(&[output.dim(0), output.dim(1), output.dim(2) * output.dim(3)])
                .transpose_matrix(),
            _ => output,
        };
        let positions = output
            .builder()
            .iota(&states.dim(1))
            .cast(DType::F32)
            .unsqueeze(1);
        let mut included = mask.map_or(output.scalar(1.0), |mask| {
            mask.cast(DType::F32).unsqueeze(2)
        });
        if first > 0 {
            included = included
                * positions
                    .scalar(first as f64)
                    .compare(Comparison::AtMost, positions)
                    .cast(DType::F32);
        }
        Self {
            states,
            included: included.broadcast(&[states.dim(0), states.dim(1), Dim::ONE]),
            positions,
            first,
        }
    }

    /// The pooled states, as `[batch, hidden size]`.
    fn pool(&self, mode: Pooling) -> Expr<'g> {
        let Self {
            states,
            included,
            positions,
            first,
        } = *self;
        let sum = |x: Expr<'g>| x.reduce(Reduction::Sum, &[1]);
        let total = |weights| sum(weights).max(states.scalar(1.0));
        let pooled = match mode {
            Pooling::Cls => states.slice(1, &first.into(), &Dim::ONE, 1),
            Pooling::Max => (states * included + (included - 1.0) * f64::from(f32::MAX))
                .reduce(Reduction::Max, &[1]),
            Pooling::Mean => sum(states * included) / total(included),
            Pooling::MeanSqrtLenTokens => {
                sum(states * included) / total(included).unary(UnaryFn::Sqrt)
            }
            Pooling::Weightedmean => {
                let weights = included * (positions + 1.0);
                sum(states * weights) / total(weights)
            }
            Pooling::Lasttoken => {
                let last = (included * positions).reduce(Reduction::Max, &[1]);
                sum(states * positions.compare(Comparison::Equal, last).cast(DType::F32))
            }
        };
        pooled.reshape(&[states.dim(0), states.dim(2)])
    }
}

impl Dense {
    fn apply<'g>(&self, x: Expr<'g>) -> Expr<'g> {
        let param = |name: &str, shape: &[Dim]| {
            x.builder()
                .param(name, Type::new(DType::F32, shape.to_vec()))
        };
        x.builder().set_origin(self.weight.as_str());
        let weight = param(&self.weight, &[self.out_features.into(), x.dim(1)]);
        let mut y = x.matmul(weight.transpose_matrix());
        if let Some(bias) = &self.bias {
            y = y + param(bias, &[self.out_features.into()]);
        }
        if self.tanh { y.unary(UnaryFn::Tanh) } else { y }
    }
}
