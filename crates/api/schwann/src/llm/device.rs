//! Fits a language model to a GPU: its graph, the size of its engine steps, and its KV cache.

use schwann_artifact::Definition;
use schwann_compiler::{Backend, Format, WeightFormat};
use schwann_ir::{Builder, DType, Expr, Graph, Op, TypeError};
use schwann_llm::{DeviceConfig, with_sampling_head};
use schwann_runtime::ExecutionContext;

use crate::error::Cause;
use crate::language::MODEL_CONFIG;
use crate::{Error, Model};

/// What runs in place of `definition` if it is a language model on a device: the graph with the
/// sampling head, and with a `bfloat16` KV cache where that loses little.
pub(crate) fn definition_for_device(
    definition: &Definition,
    context: &ExecutionContext,
) -> Result<Option<Definition>, Error> {
    let backend = context.backends().device;
    let Some(backend) = backend.filter(|_| definition.metadata.contains_key(MODEL_CONFIG)) else {
        return Ok(None);
    };
    let mut graph = if rounds_to_bf16(definition, backend) {
        with_cache_dtype(&definition.graph, DType::BF16).map_err(Cause::Invalid)?
    } else {
        definition.graph.clone()
    };
    // A GPU without `int64` would send all logits to the host for the head's indices.
    let with_head = with_sampling_head(&graph).map_err(Cause::Invalid)?;
    if unsupported_nodes(&with_head, backend) <= unsupported_nodes(&graph, backend) {
        graph = with_head;
    }
    Ok(Some(Definition {
        graph,
        axis_names: definition.axis_names.clone(),
        limits: definition.limits.clone(),
        precision: definition.precision.clone(),
        weights: definition.weights,
        metadata: Default::default(),
    }))
}

/// Whether the matmuls that make keys and values round their operands as coarsely as `bfloat16`.
fn rounds_to_bf16(definition: &Definition, backend: &dyn Backend) -> bool {
    let requested = definition.precision.weighted;
    let format = backend.matmul_format(requested, true);
    matches!(format, Format::Bf16 | Format::Fp8E4M3)
        || requested != Format::F32 && definition.weights == WeightFormat::Bf16
}

/// The number of elementwise nodes that `backend` leaves to the host.
fn unsupported_nodes(graph: &Graph, backend: &dyn Backend) -> usize {
    let nodes = graph.nodes().iter();
    nodes
        .filter(|node| node.op.is_elementwise() && !backend.supports(graph, node))
        .count()
}

/// A step graph with its KV cache in `dtype`. Attention reads a cache of either type.
fn with_cache_dtype(graph: &Graph, dtype: DType) -> Result<Graph, TypeError> {
    let state = graph.state();
    let builder = Builder::new();
    let mut copies: Vec<Option<Expr>> = vec![None; graph.value_count()];
    for port in graph.inputs() {
        let mut ty = graph.ty(port.value).clone();
        if state.iter().any(|state| state.before == port.value) {
            ty.dtype = dtype;
        }
        copies[port.value.index()] = Some(builder.input(port.name.clone(), ty));
    }
    for node in graph.nodes() {
        builder.set_origin(node.origin.clone());
        let operands = node.operands.iter();
        let mut operands: Vec<Expr> = operands.flat_map(|value| copies[value.index()]).collect();
        if let (Op::Scatter(_), [cache, _, updates]) = (&node.op, &mut operands[..]) {
            *updates = updates.cast(cache.dtype());
        }
        let results = builder.apply_all(node.op.clone(), &operands);
        for (value, copy) in node.results.iter().zip(results) {
            copies[value.index()] = Some(copy);
        }
    }
    for port in graph.outputs() {
        let copy = copies[port.value.index()].expect("an output is defined");
        builder.output(port.name.clone(), copy);
    }
    builder.finish()
}

/// How the scheduler has to drive `model`, if that is on a device.
pub(super) fn device_config(model: &Model) -> Option<DeviceConfig> {
    /// Enough to keep tensor cores busy.
    const PREFILL_TOKENS: usize = 2048;
    /// A desktop resets a GPU whose run takes seconds.
    const PREFILL_TOKENS_WITHOUT_TENSOR_CORES: usize = 512;
    let backend = model.context.backends().device?;
    Some(DeviceConfig {
        prefill_tokens: match backend.matmul_format(Format::Auto, true) {
            Format::F32 => PREFILL_TOKENS_WITHOUT_TENSOR_CORES,
            _ => PREFILL_TOKENS,
        },
        has_sampling_head: model.as_run().graph.inputs().len()
            > model.definition.graph.inputs().len(),
    })
}
