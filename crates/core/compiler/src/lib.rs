//! From a graph to a plan.
//!
//! 1. [`specialize`] assumes likely equalities between sizes, under guards.
//! 2. [`optimize`] simplifies the graph and recovers composites from their spelled-out forms.
//! 3. [`shard`] splits it among ranks, for tensor parallelism.
//! 4. [`plan`] cuts it into segments, fuses operators, picks layouts, and hoists the work on frozen
//!    weights out of the run.
//!
//! Only the last step depends on the hardware, which it knows as a [`Backend`]. Sizes stay symbolic
//! throughout.
#![forbid(unsafe_code)]

mod axes;
mod backend;
mod batch;
mod device_assignment;
mod fp8;
mod fusion;
mod hoist;
mod in_place;
pub mod lower;
mod merge_matmuls;
mod partition;
mod passes;
mod precision;
mod quantized;
mod shard;
mod specialize;
mod subgraph;
mod weight_quantization;
mod widen;

pub use backend::{Backend, Backends, EpilogueCandidate};
pub use batch::BatchIndependence;
pub use hoist::frozen_buffers;
pub use passes::{optimize, optimize_for_device, simplify};
pub use precision::{Layer, Precision, weight_behind};
use schwann_ir::{Expr, Graph, Op, Type};
pub use schwann_plan::Format;
use schwann_plan::Plan;
pub use shard::{Sharded, Style, TensorPlan, TensorShard, cut_stages, shard};
pub use specialize::{Assumptions, Specialized, specialize};
pub use subgraph::{Dependencies, SubgraphExtractor};
pub use weight_quantization::{
    Blocks, InputStatistics, QuantizationPlan, QuantizedWeight, Rotation, WeightFormat,
};

/// The plan that runs `graph` on `backends`.
pub fn plan(graph: &Graph, backends: Backends, precision: &Precision) -> Plan {
    let backend = backends.primary();
    let expanded = expand_composites(graph, backend, precision);
    let mut graph = widen::widen(expanded.as_ref().unwrap_or(graph), backend);
    if backend.multiplies_integers() {
        graph = quantized::use_integers(&graph);
    }
    if backend.merges_matmuls()
        && let Some(merged) = merge_matmuls::merge_matmuls(&graph, backend, precision)
    {
        graph = merged;
    }
    if let Some(quantized) = fp8::quantize_operands(&graph, backend, precision) {
        graph = quantized;
    }
    partition::plan(&graph, backends, precision)
}

/// `graph` without the composites that `backend` wants expanded, if it has any.
fn expand_composites(graph: &Graph, backend: &dyn Backend, precision: &Precision) -> Option<Graph> {
    type Expands<'a> = &'a dyn Fn(&Op, &[Type]) -> bool;
    fn expansion<'g>(expr: Expr<'g>, expands: Expands) -> Option<Expr<'g>> {
        let (op, operands) = expr.definition()?;
        let types: Vec<Type> = operands.iter().map(|operand| operand.ty()).collect();
        expands(&op, &types).then(|| op.expand(&operands))?
    }
    fn has_any(graph: &Graph, expands: Expands) -> bool {
        graph.nodes().iter().any(|node| {
            let types = node.operands.iter().map(|&value| graph.ty(value).clone());
            let mut regions = node.op.regions().into_iter();
            expands(&node.op, &Vec::from_iter(types))
                || regions.any(|region| has_any(region, expands))
        })
    }
    let expands: Expands = &|op, types| backend.expands(op, types, precision);
    has_any(graph, expands).then(|| {
        graph
            .rewrite(&|expr| expansion(expr, expands).unwrap_or(expr))
            .expect("a composite has the type of its expansion")
    })
}
