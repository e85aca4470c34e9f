//! Extends a graph to give a row of numbers for each input.
//!
//! Pooling reads tokens only through a slice or a product with the mask, so the compiler sees that
//! padding is dead.

use schwann_checkpoint::graph_inputs::ATTENTION_MASK;
use schwann_ir::ops::{Comparison, Reduction, UnaryFn};
use schwann_ir::{Builder, DType, Dim, Expr, Graph, Port, Type, TypeError};

use super::{Dense, Embedding, Head, Pooling, TaskConfig};

impl TaskConfig {
    /// `graph` with one output, the embeddings or the logits as `float32[batch, width]`. A prefix
    /// has `prefix_tokens`.
    pub fn answering(&self, graph: &Graph, prefix_tokens: usize) -> Result<Graph, TypeError> {
        let builder = Builder::new();
        let inputs = graph.declare_inputs(&builder);
        let outputs = graph.inline(&builder, &inputs)?;
        let place = |ports: &[Port], name: &str| ports.iter().position(|port| &*port.name == name);
        let mask = place(graph.inputs(), ATTENTION_MASK).map(|place| inputs[place]);
        let missing = || TypeError(format!("it has no output `{}`", self.output));
        let output =
            outputs[place(graph.outputs(), &self.output).ok_or_else(missing)?].cast(DType::F32);
        let answer = match &self.head {
            Head::Embedding(embedding) => embedding.of(output, mask, prefix_tokens),
            Head::Labels(labels) => output.reshape(&[output.dim(0), labels.names.len().into()]),
        };
        builder.output("answer", answer);
        builder.finish()
    }
}

impl Embedding {
    fn of<'g>(&self, output: Expr<'g>, mask: Option<Expr<'g>>, prefix_tokens: usize) -> Expr<'g> {
        /// Leaves a vector of zeros as it is.
        const LEAST_NORM: f64 = 1e-12;
        let builder = output.builder();
        builder.set_origin("pooling");
        let mut x = output;
        if !self.pooling.is_empty() {
            let tokens = Tokens::new(
                output,
                mask,
                if self.pools_prefix { 0 } else { prefix_tokens },
            );
            x = builder.concat(
                &self
                    .pooling
                    .iter()
                    .map(|&mode| tokens.pool(mode))
                    .collect::<Vec<_>>(),
                1,
            );
        }
        x = self.dense.iter().fold(x, |x, layer| layer.apply(x));
        if self.normalize {
            builder.set_origin("normalize");
            x = x
                / (x * x)
                    .reduce(Reduction::Sum, &[1])
                    .unary(UnaryFn::Sqrt)
                    .max(x.scalar(LEAST_NORM));
        }
        x.reshape(&[x.dim(0), x.dim(1)])
    }
}

struct Tokens<'g> {
    /// `[batch, length, width]`.
    states: Expr<'g>,
    /// `[batch, length, 1]`: one for the tokens that count, else zero.
    counts: Expr<'g>,
    /// `[length, 1]`, from zero.
    places: Expr<'g>,
    /// The first that counts.
    first: usize,
}

impl<'g> Tokens<'g> {
    fn new(output: Expr<'g>, mask: Option<Expr<'g>>, first: usize) -> Self {
        // Each place in a map of features is a token.
        let states = match output.rank() {
            4 => output
                .reshape(&[output.dim(0), output.dim(1), output.dim(2) * output.dim(3)])
                .transpose_matrix(),
            _ => output,
        };
        let places = output
            .builder()
            .iota(&states.dim(1))
            .cast(DType::F32)
            .unsqueeze(1);
        let mut counts = mask.map_or(output.scalar(1.0), |mask| {
            mask.cast(DType::F32).unsqueeze(2)
        });
        if first > 0 {
            counts = counts
                * places
                    .scalar(first as f64)
                    .compare(Comparison::AtMost, places)
                    .cast(DType::F32);
        }
        Self {
            states,
            counts: counts.broadcast(&[states.dim(0), states.dim(1), Dim::ONE]),
            places,
            first,
        }
    }

    /// As `[batch, width]`.
    fn pool(&self, mode: Pooling) -> Expr<'g> {
        let Self {
            states,
            counts,
            places,
            first,
        } = *self;
        let sum = |x: Expr<'g>| x.reduce(Reduction::Sum, &[1]);
        let total = |weights| sum(weights).max(states.scalar(1.0));
        let pooled = match mode {
            Pooling::Cls => states.slice(1, &first.into(), &Dim::ONE, 1),
            Pooling::Max => (states * counts + (counts - 1.0) * f64::from(f32::MAX))
                .reduce(Reduction::Max, &[1]),
            Pooling::Mean => sum(states * counts) / total(counts),
            Pooling::MeanSqrtLenTokens => sum(states * counts) / total(counts).unary(UnaryFn::Sqrt),
            Pooling::Weightedmean => {
                let weights = counts * (places + 1.0);
                sum(states * weights) / total(weights)
            }
            Pooling::Lasttoken => {
                let last = (counts * places).reduce(Reduction::Max, &[1]);
                sum(states * places.compare(Comparison::Equal, last).cast(DType::F32))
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
        let product =
            x.matmul(param(&self.weight, &[self.width.into(), x.dim(1)]).transpose_matrix());
        let sums = self
            .bias
            .as_ref()
            .map_or(product, |bias| product + param(bias, &[self.width.into()]));
        if self.tanh {
            sums.unary(UnaryFn::Tanh)
        } else {
            sums
        }
    }
}
