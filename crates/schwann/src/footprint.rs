//! What a language model would cost, from its configuration alone. It is compiled as ever, but for its weights' values.

use std::path::Path;

use schwann_compiler::{Plan, WeightFormat, optimize, outline_compression};
use schwann_ir::{Dim, Op};
use schwann_models::PAGE;
use schwann_runtime::Store;
use serde::Serialize;

use crate::error::Cause;
use crate::{Error, Options, language};

/// The sizes that decide a language model's memory and speed.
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
    /// The part of that which each step reads. The rest are tables, of which it looks up a few rows.
    pub streamed_bytes: usize,
    /// The KV cache of one token.
    pub token_bytes: usize,
    /// The arithmetic with weights for each token that it writes, where a multiply-add counts as two.
    pub token_flops: usize,
    /// The instruction set that it is packed for.
    pub isa: String,
    /// The most threads for a step.
    pub threads: usize,
}

impl Footprint {
    /// That of the checkpoint whose `config.json` is at `path`, with the `weights` and `threads` of `options`.
    pub fn of(path: impl AsRef<Path>, options: &Options) -> Result<Self, Error> {
        let (machine, format) = (options.host()?.machine, options.precision.weights(WeightFormat::F32)?);
        let (cache, precision) = language::arithmetic(matches!(format, WeightFormat::Int8 | WeightFormat::Int4));
        let (graph, card) = schwann_models::outline(path.as_ref(), cache).map_err(Cause::Checkpoint)?;
        let count = |dims: &[Dim]| Dim::product(dims).as_size().unwrap_or(0);
        let counts = graph.nodes().iter().map(|node| match &node.op {
            Op::Param(param) => [count(&param.ty.shape), 0],
            Op::MatMul(_) => {
                [0, 2 * graph.ty(node.operands[1]).shape.last_chunk::<2>().map_or(0, |matrix| count(matrix))]
            }
            _ => [0; 2],
        });
        let [parameters, token_flops] = counts.fold([0; 2], |all, own| [all[0] + own[0], all[1] + own[1]]);
        let optimized = optimize(&outline_compression(&graph, format)).map_err(Cause::Invalid)?;
        let [packed, plain] = Store::bytes_read(&Plan::new(&optimized, machine.isa.target(), &precision));
        Ok(Self {
            parameters,
            context_length: card.context_length,
            vocabulary: card.vocabulary,
            weight_bytes: packed + plain,
            streamed_bytes: packed,
            token_bytes: language::page_bytes(&graph).ok_or(Cause::NotLanguage)?.iter().sum::<usize>() / PAGE,
            token_flops,
            isa: machine.isa.target().name().into(),
            threads: machine.threads,
        })
    }
}
