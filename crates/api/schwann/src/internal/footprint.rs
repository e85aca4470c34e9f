//! What a language model would cost, from its configuration alone. It is compiled as ever, but for
//! its weights' values.

use std::path::Path;

use schwann_checkpoint::PAGE_SIZE;
use schwann_compiler::{Plan, TensorPlan, WeightFormat, optimize, outline_compression, shard};
use schwann_ir::ops::Group;
use schwann_ir::{Dim, Graph, Op, Sizes};
use schwann_runtime::{Demand, Store};
use serde::Serialize;

use crate::context::MAX_RANKS;
use crate::error::Cause;
use crate::{Error, Options, language};

/// The sizes that decide a language model's memory and speed. With several ranks, the bytes and the
/// arithmetic are those of the first, which has the largest share.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Footprint {
    /// The number of values in its weights.
    pub parameters: usize,
    /// The most tokens in a sequence.
    pub context_length: usize,
    /// The tokens that it knows.
    pub vocabulary: usize,
    /// The memory of its weights, as this machine packs them.
    pub weight_bytes: usize,
    /// The part of that which each step reads. The rest are tables, of which it looks up a few
    /// rows.
    pub streamed_bytes: usize,
    /// The KV cache of one token.
    pub token_bytes: usize,
    /// The arithmetic with weights for each token that it writes, where a multiply-add counts as
    /// two.
    pub token_flops: usize,
    /// Whether this machine does that at twice its rate for `float32`.
    pub has_double_rate: bool,
    /// The kernel calls for each token.
    pub steps: usize,
    /// What it sends to other ranks for each token that it writes.
    pub sent_bytes: usize,
    /// The instruction set that it is packed for.
    pub isa: String,
    /// The most threads for a step.
    pub threads: usize,
}

impl Footprint {
    /// That of the checkpoint whose `config.json` is at `path`, with the `weights`, `threads` and
    /// `tp_degree` of `options`.
    pub fn of(path: impl AsRef<Path>, options: &Options) -> Result<Self, Error> {
        let machine = options.context()?.machine;
        let format = options.precision.weights(WeightFormat::F32)?;
        let is_quantized = matches!(format, WeightFormat::Int8 | WeightFormat::Int4);
        let (cache, precision) = language::arithmetic(is_quantized);
        let (graph, card) =
            schwann_architectures::outline(path.as_ref(), cache).map_err(Cause::Checkpoint)?;
        let count = |dims: &[Dim]| Dim::product(dims).as_size().unwrap_or(0);
        let total = |graph: &Graph, own: &dyn Fn(&Op, &[Dim]) -> usize| -> usize {
            graph
                .nodes()
                .iter()
                .map(|node| {
                    own(
                        &node.op,
                        node.operands
                            .get(1)
                            .map_or(&[], |&right| &graph.ty(right).shape),
                    )
                })
                .sum()
        };
        let parameters = total(&graph, &|op, _| {
            if let Op::Param(param) = op {
                count(&param.ty.shape)
            } else {
                0
            }
        });
        let degree = Some(options.degree())
            .filter(|degree| (1..=MAX_RANKS).contains(degree))
            .ok_or(Cause::RankCount(options.degree()))?;
        let whole = optimize(&outline_compression(&graph, format));
        let group = Group {
            ranks: (0..degree).collect(),
            place: 0,
        };
        let graph = whole
            .and_then(|whole| shard(&whole, &group, &TensorPlan::default()))
            .map_err(Cause::Invalid)?
            .graph;
        let token_flops = total(&graph, &|op, right| {
            right
                .last_chunk::<2>()
                .filter(|_| matches!(op, Op::MatMul(_)))
                .map_or(0, |matrix| 2 * count(matrix))
        });
        let plan = Plan::new(&graph, machine.isa.target(), &precision);
        let mut one_token = Sizes::default();
        for symbol in graph
            .inputs()
            .iter()
            .flat_map(|port| &graph.ty(port.value).shape)
            .flat_map(Dim::symbols)
        {
            one_token.set(symbol, 1);
        }
        let [packed, plain] = Store::bytes_read(&plan);
        Ok(Self {
            parameters,
            context_length: card.context_length,
            vocabulary: card.vocab_size,
            weight_bytes: packed + plain,
            streamed_bytes: packed,
            token_bytes: language::page_bytes(
                &language::state_sizes(&graph).ok_or(Cause::NotLanguage)?,
            ) / PAGE_SIZE,
            sent_bytes: Demand::of(&plan, &one_token, machine)
                .map_err(Cause::Prepare)?
                .sent,
            token_flops,
            steps: plan
                .program
                .segments()
                .into_iter()
                .map(|segment| segment.steps.len())
                .sum(),
            has_double_rate: is_quantized && machine.isa.target().has_fused_pairs(),
            isa: machine.isa.target().name().into(),
            threads: machine.threads,
        })
    }
}
