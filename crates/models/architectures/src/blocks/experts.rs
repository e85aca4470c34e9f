//! A mixture of experts: a router sends each token to a few of many feed-forward networks.

use schwann_checkpoint::{Config, Result};
use schwann_ir::ops::{ArgSort, GroupedMatMul, Reduction, Softmax};
use schwann_ir::{DType, Dim, Expr};

use super::{Activation, Scope};

/// What a family calls the weights, within a layer. A `*` stands for the number of an expert.
#[derive(Clone, Copy)]
pub struct ExpertNames {
    pub module: &'static str,
    pub router: &'static str,
    pub gate_and_up: GateAndUp,
    pub down: &'static str,
}

#[derive(Clone, Copy)]
pub enum GateAndUp {
    /// Each expert has one matrix, with the gate's rows first.
    Fused(&'static str),
    Apart([&'static str; 2]),
}

#[derive(Clone, Copy)]
pub struct Experts {
    count: usize,
    per_token: usize,
    intermediate_size: usize,
    /// Whether the shares of a token's experts are scaled to add up to 1.
    pub normalizes: bool,
    names: ExpertNames,
}

impl Experts {
    /// `size_key` is the field with the intermediate size of an expert.
    pub fn read(config: &Config, size_key: &str, names: ExpertNames) -> Result<Self> {
        const PER_TOKEN: &str = "num_experts_per_tok";
        const MAX: usize = 1 << 12;
        let count_key = config.either("num_experts", "num_local_experts");
        let count = config.required(count_key)?;
        if count > MAX {
            return Err(config.invalid(count_key, format!("at most {MAX}")));
        }
        let per_token = config.required(PER_TOKEN)?;
        if per_token > count {
            return Err(config.invalid(PER_TOKEN, format!("at most the {count} experts")));
        }
        Ok(Self {
            count,
            per_token,
            intermediate_size: config.required(size_key)?,
            normalizes: true,
            names,
        })
    }

    /// The experts of `layer` on `x`, which is `[tokens, hidden_size]`.
    pub fn apply<'g>(
        &self,
        layer: &Scope<'g>,
        x: Expr<'g>,
        hidden_size: usize,
        activation: Activation,
    ) -> Result<Expr<'g>> {
        let module = layer.enter(self.names.module);
        let (chosen, shares) =
            self.route(module.linear(self.names.router, x, self.count, false)?);
        let by_token = chosen.shape();
        let chosen = chosen.reshape(&[chosen.ty().count()]);

        // A row for each token and each of its experts, sorted so that an expert's rows are together.
        let order = ascending_order(chosen);
        let experts = chosen.gather(0, order);
        let rows = x.gather(0, order / self.per_token as f64);
        let project = |name: &str, x: Expr<'g>, shape: [usize; 2]| -> Result<Expr<'g>> {
            let matrices = module.stacked_weight(name, self.count, shape)?;
            let op = GroupedMatMul { groups: self.count };
            Ok(x.builder()
                .apply(op, &[x, matrices.transpose_matrix(), experts]))
        };
        let size = self.intermediate_size;
        let [gate, up] = match self.names.gate_and_up {
            GateAndUp::Fused(name) => {
                let both = project(name, rows, [2 * size, hidden_size])?;
                [0, size].map(|start| both.slice(1, &start.into(), &size.into(), 1))
            }
            GateAndUp::Apart([gate, up]) => [
                project(gate, rows, [size, hidden_size])?,
                project(up, rows, [size, hidden_size])?,
            ],
        };
        // The shares go into the narrower side of the last projection.
        let shares = shares.reshape(&chosen.shape()).gather(0, order);
        let hidden = activation.apply(gate) * up * shares.unsqueeze(1);
        let results = project(self.names.down, hidden, [hidden_size, size])?;

        let results = results.gather(0, ascending_order(order).reshape(&by_token));
        let total = results.reduce(Reduction::Sum, &[1]);
        Ok(total.reshape(&x.shape()))
    }

    /// The experts with the highest `scores` for each token, and their shares in its result.
    fn route<'g>(&self, scores: Expr<'g>) -> (Expr<'g>, Expr<'g>) {
        let builder = scores.builder();
        let ranking = builder.apply(ArgSort { descending: true }, &[scores]);
        let chosen = ranking.slice(1, &Dim::ZERO, &self.per_token.into(), 1);
        let places = chosen + builder.iota(&scores.dim(0)).unsqueeze(1) * self.count as f64;
        let of_chosen = |all: Expr<'g>| all.reshape(&[all.ty().count()]).gather(0, places);
        let softmax = |x: Expr<'g>| builder.apply(Softmax {}, &[x]);
        let shares = if self.normalizes {
            softmax(of_chosen(scores))
        } else {
            of_chosen(softmax(scores))
        };
        (chosen, shares)
    }
}

/// The stable order of some `indices`. They are sorted as floats, which every device can do, and
/// which hold the indices of any step exactly.
fn ascending_order(indices: Expr<'_>) -> Expr<'_> {
    let keys = indices.cast(DType::F32);
    keys.builder().apply(ArgSort { descending: false }, &[keys])
}
