//! Opens language models. They are compiled like any other model, and the KV cache is the graph's
//! state.

use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use schwann_checkpoint::graph_inputs::{DECODER, ENCODER, PAGE_COUNT};
use schwann_checkpoint::{ModelConfig, PAGE_SIZE};
use schwann_compiler::WeightFormat;
use schwann_ir::{DType, Dim, Graph, Op, Sizes};
use schwann_llm::{KvCacheConfig, KvTensorSize, PageCopy, Scheduler};
use schwann_runtime::counters::MemoryCategory;
use schwann_runtime::{Device, ExecutionContext, Mirror, RunControl, Store};

use super::device::device_config;
use crate::error::Cause;
use crate::language::{MODEL_CONFIG, default_precision};
use crate::tensor_parallel::Paging;
use crate::{Error, ErrorKind, Model, Options, Tensor, Value};

/// Allocates a KV cache for `model`, and makes the scheduler that runs its forward pass.
pub(super) fn scheduler(model: &Arc<Model>, options: &Options) -> Result<Scheduler, Error> {
    observed_scheduler(model, options, |_| {})
}

/// As [`scheduler`]. `observe` gets the outputs of each forward pass first, and may take some out.
pub(super) fn observed_scheduler(
    model: &Arc<Model>,
    options: &Options,
    observe: impl Fn(&mut Vec<schwann_ir::Tensor>) + Send + Sync + 'static,
) -> Result<Scheduler, Error> {
    let config = model
        .definition
        .metadata
        .get(MODEL_CONFIG)
        .and_then(|config| serde_json::from_value::<ModelConfig>(config.clone()).ok());
    let (config, whole) = config
        .zip(state_sizes(&model.as_run().graph))
        .ok_or_else(not_language)?;
    let tokens = match options.cache_tokens {
        Some(0) => {
            let message = "the cache cannot hold 0 tokens; give more";
            return Err(Cause::of_kind(ErrorKind::Option, message).into());
        }
        Some(tokens) => tokens,
        None => default_cache_tokens(model, &config, page_bytes(&whole)),
    };
    let shared = model.usual.sharded.as_ref();
    let states = shared
        .and_then(|shared| state_sizes(&shared.graph))
        .unwrap_or(whole.clone());
    let bytes_per_page = page_bytes(
        if shared.is_some_and(|shared| shared.leader.has_all_ranks()) {
            &whole
        } else {
            &states
        },
    );
    let mirrors = Mutex::new(Vec::from_iter(
        states.iter().map(|&size| (Mirror::of_zeros(), size)),
    ));
    let cache = KvCacheConfig {
        tensors: states,
        tokens,
        prefix_caching: options.prefix_cache.unwrap_or(true),
    };

    let page_count = tokens.div_ceil(PAGE_SIZE);
    let runner = model.clone();
    let is_on_gpu = model.context.device.is_some();
    let used = Mutex::new(model.context.meter.charge(if is_on_gpu {
        MemoryCategory::Gpu
    } else {
        MemoryCategory::KvCache
    }));
    let forward = move |inputs: Vec<(&'static str, schwann_ir::Tensor)>,
                        cache: &mut [&mut [u8]],
                        copied: &[PageCopy]| {
        // Pages come into use in order, and cost memory from then on. Only padding lies beyond.
        let slots = inputs
            .iter()
            .filter(|(name, _)| [DECODER.slots, ENCODER.slots].contains(name))
            .flat_map(|(_, slots)| slots.to_vec::<i64>().unwrap_or_default());
        let pages = slots.map(|slot| slot as usize / PAGE_SIZE + 1);
        let pages = pages
            .filter(|&pages| pages <= page_count)
            .max()
            .unwrap_or(0);
        // A GPU commits all of them at once.
        let pages = if is_on_gpu { page_count } else { pages };
        used.lock()
            .unwrap_or_else(PoisonError::into_inner)
            .raise_to(pages * bytes_per_page);

        let inputs = inputs
            .into_iter()
            .map(|(name, tensor)| (name, Value::Tensor(Tensor(tensor))))
            .collect();
        let start = Instant::now();
        let paging = Paging {
            pages: page_count,
            copied: copied.to_vec(),
        };
        let mut mirrors = mirrors.lock().unwrap_or_else(PoisonError::into_inner);
        if is_on_gpu && !copied.is_empty() {
            for ((mirror, size), bytes) in mirrors.iter_mut().zip(&mut *cache) {
                let pages = bytes.len() / page_bytes(&[*size]).max(1);
                mirror
                    .copy_within(bytes, &size.copy_offsets(pages, copied), size.page_bytes)
                    .map_err(|error| error.to_string())?;
            }
        }
        let (mut state, mut mirrors): (Vec<_>, Vec<_>) = cache
            .iter_mut()
            .zip(mirrors.iter_mut())
            .map(|(bytes, (mirror, _))| (&mut **bytes, mirror))
            .unzip();
        let control = RunControl {
            state: &mut state,
            mirrors: &mut mirrors,
            ..RunControl::default()
        };
        let outputs = runner.compute_paged(inputs, control, paging);
        runner.count(start, &outputs);
        let outputs = outputs.map_err(|error| error.to_string())?;
        let mut outputs = Vec::from_iter(outputs.tensors().map(|(_, tensor)| tensor.0.clone()));
        observe(&mut outputs);
        Ok(outputs)
    };
    let scheduler = Scheduler::new(config, Box::new(forward), &cache, device_config(model))
        .map_err(|error| Cause::of_kind(ErrorKind::System, error))?;
    Ok(scheduler.with_threads(thread_count(model)))
}

/// The number of tensor-parallel ranks that share the model.
pub(super) fn rank_count(model: &Model) -> usize {
    model.context.rank.as_ref().map_or(1, |rank| rank.count())
}

/// The threads of all its ranks.
fn thread_count(model: &Model) -> usize {
    model.context.threads() * rank_count(model)
}

/// The type of the KV cache, unless the checkpoint decides. Quantized weights get `bfloat16`, whose
/// error is small beside their own.
pub(crate) fn kv_cache_dtype(is_quantized: bool) -> Option<DType> {
    is_quantized.then_some(DType::BF16)
}

/// Imports the checkpoint or the GGUF file at `path`, and compiles it.
pub(crate) fn compile(
    path: &Path,
    options: &Options,
    context: &ExecutionContext,
) -> Result<Model, Error> {
    let quantizes = matches!(
        options.precision.weights,
        Some(WeightFormat::Int8 | WeightFormat::Int4)
    );
    let (module, config) =
        schwann_architectures::import(path, kv_cache_dtype(quantizes)).map_err(Cause::model)?;
    let mut nodes = module.graph.nodes().iter();
    let is_quantized = quantizes || nodes.any(|node| matches!(node.op, Op::Dequantize(_)));
    let config = serde_json::to_value(config).expect("it is plain data");
    let metadata = [(MODEL_CONFIG.into(), config)].into();
    let precision = default_precision(is_quantized);
    Model::from_module(module, metadata, precision, options, context)
}

/// The size of each tensor of the KV cache, or `None` if `graph` is not a language model's.
pub(crate) fn state_sizes(graph: &Graph) -> Option<Vec<KvTensorSize>> {
    let mut inputs = graph.inputs().iter();
    let page_count = inputs.find(|port| &*port.name == PAGE_COUNT)?;
    let pages = graph.ty(page_count.value).shape.get(1)?;
    let mut sizes = Sizes::default();
    sizes.set(Dim::as_symbol(pages)?, 1);
    let states = graph.state().into_iter().map(|state| {
        let ty = graph.ty(state.before);
        let [heads, tokens, head_dim] = ty.eval_shape(&sizes).ok()?[..] else {
            return None;
        };
        Some(KvTensorSize {
            heads,
            page_bytes: tokens * head_dim * ty.dtype.size(),
        })
    });
    states.collect()
}

/// The memory of one page, summed over the tensors of the KV cache.
pub(crate) fn page_bytes(states: &[KvTensorSize]) -> usize {
    states
        .iter()
        .map(|state| state.heads * state.page_bytes)
        .sum()
}

/// Room for several whole contexts, as far as a bounded amount of memory allows.
fn default_cache_tokens(model: &Model, config: &ModelConfig, page_bytes: usize) -> usize {
    const CONTEXTS: usize = 16;
    const MIN_TOKENS: usize = 8192;
    // Activations and other models need room too. A GPU commits all of the cache at once, and on a
    // CPU the prefix cache fills it in time.
    let (bytes, contexts) = match model.context.device.as_deref().map(Device::memory) {
        None => {
            let weights = Store::bytes_read(model.usual.executable.plan()).total();
            let spare = memory_limit().saturating_sub(weights * rank_count(model));
            (spare / 4, CONTEXTS.max(thread_count(model)))
        }
        Some(Some(memory)) => (memory.free / 4, CONTEXTS),
        Some(None) => (512 << 20, CONTEXTS),
    };
    let fitting = bytes / page_bytes.max(1) * PAGE_SIZE;
    let useful = config.context_length.saturating_mul(contexts);
    fitting.max(MIN_TOKENS).min(useful.max(2 * PAGE_SIZE))
}

/// The memory of the machine, or the limit of this process's container if that is lower.
fn memory_limit() -> usize {
    const CGROUP_LIMITS: [&str; 2] = [
        "/sys/fs/cgroup/memory.max",
        "/sys/fs/cgroup/memory/memory.limit_in_bytes",
    ];
    let read = |path| std::fs::read_to_string(path).ok()?.trim().parse().ok();
    let limits = CGROUP_LIMITS.into_iter().filter_map(read);
    limits.fold(crate::system::memory().total_bytes, u64::min) as usize
}

pub(crate) fn not_language() -> Cause {
    Cause::model("this is not a language model; give the checkpoint, GGUF file or artifact of one")
}
