//! Fits a language model to where it runs: its graph, its KV cache, and the size of its engine
//! steps.

use schwann_artifact::Definition;
use schwann_compiler::{Backend, Format, WeightFormat};
use schwann_ir::{DType, Graph};
use schwann_llm::{DeviceConfig, with_sampling_head};
use schwann_runtime::ExecutionContext;

use super::kv_cache::with_cache_dtype;
use crate::error::Cause;
use crate::language::{KvCacheType, MODEL_CONFIG};
use crate::{Error, Model};

/// What runs in place of `definition`, if that is a language model which needs fitting.
///
/// Its KV cache gets the type that the user has chosen. On a device, the cache is otherwise
/// `bfloat16` where that loses little, and the graph gets the sampling head.
pub(crate) fn fitted_definition(
    definition: &Definition,
    context: &ExecutionContext,
) -> Result<Option<Definition>, Error> {
    let device = context.backends().device;
    let prefers_bf16 = device.is_some_and(|backend| rounds_to_bf16(definition, backend));
    let cache_dtype = match KvCacheType::stored_in(definition)? {
        Some(chosen) => Some(chosen.dtype()),
        None => prefers_bf16.then_some(DType::BF16),
    };
    if !definition.metadata.contains_key(MODEL_CONFIG) || device.is_none() && cache_dtype.is_none()
    {
        return Ok(None);
    }
    let mut graph = match cache_dtype {
        Some(dtype) => with_cache_dtype(&definition.graph, dtype).map_err(Cause::Invalid)?,
        None => definition.graph.clone(),
    };
    if let Some(backend) = device {
        // A GPU without `int64` would send all logits to the host for the head's indices.
        let with_head = with_sampling_head(&graph).map_err(Cause::Invalid)?;
        if unsupported_nodes(&with_head, backend) <= unsupported_nodes(&graph, backend) {
            graph = with_head;
        }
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
