//! Opens language models. They are compiled like any other; their cache is the graph's state.

use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use schwann_checkpoint::graph_inputs::{DECODER, ENCODER, PAGE_COUNT};
use schwann_checkpoint::{ModelConfig, PAGE_SIZE};
use schwann_compiler::{Format, Precision, WeightFormat};
use schwann_ir::{DType, Datum, Dim, Graph, Op, Sizes};
use schwann_llm::{KvCacheConfig, KvTensorSize, PageCopy, Scheduler};
use schwann_runtime::counters::MemoryCategory;
use schwann_runtime::{ExecutionContext, Mirror, RunControl};

use crate::error::Cause;
use crate::tensor_parallel::Paging;
use crate::{Error, Model, Options, Tensor, Value};

/// Its key in an artifact's metadata.
pub(crate) const MODEL_CONFIG: &str = "language";

/// A model, and what feeds it tokens.
pub(crate) struct Language {
    pub model: Arc<Model>,
    pub scheduler: Scheduler,
}

/// `model` was compiled from a checkpoint.
pub(crate) fn open(model: Model, options: &Options) -> Result<Language, Error> {
    let model = Arc::new(model);
    let card = model
        .definition
        .metadata
        .get(MODEL_CONFIG)
        .and_then(|card| serde_json::from_value::<ModelConfig>(card.clone()).ok());
    let (card, whole) = card
        .zip(state_sizes(&model.definition.graph))
        .ok_or(Cause::NotLanguage)?;
    let tokens = match options.cache_tokens {
        Some(0) => return Err(Cause::EmptyCache.into()),
        Some(tokens) => tokens,
        None => usual_cache_tokens(&card, page_bytes(&whole), model.context.device.is_some()),
    };
    let shared = model.usual.sharded.as_ref();
    let states = shared
        .and_then(|shared| state_sizes(&shared.graph))
        .unwrap_or(whole.clone());
    let all_layers = page_bytes(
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

    let network = model.clone();
    let used = Mutex::new(model.context.meter.charge(MemoryCategory::KvCache));
    let forward = move |inputs: Vec<(&'static str, schwann_ir::Tensor)>,
                        cache: &mut [&mut [u8]],
                        copied: &[PageCopy]| {
        // Pages come into use in order, and cost memory from then on.
        let slots = inputs
            .iter()
            .filter(|(name, _)| [DECODER.slots, ENCODER.slots].contains(name))
            .flat_map(|(_, slots)| slots.ints());
        let pages = slots.max().map_or(0, |last| last as usize / PAGE_SIZE + 1);
        used.lock()
            .unwrap_or_else(PoisonError::into_inner)
            .raise_to(pages * all_layers);

        let inputs = inputs
            .into_iter()
            .map(|(name, tensor)| (name, Value::Tensor(Tensor(tensor))))
            .collect();
        let start = Instant::now();
        let paging = Paging {
            pages: tokens.div_ceil(PAGE_SIZE),
            copied: copied.to_vec(),
        };
        let mut mirrors = mirrors.lock().unwrap_or_else(PoisonError::into_inner);
        for (mirror, size) in mirrors.iter_mut().filter(|_| !copied.is_empty()) {
            mirror
                .copy_within(&size.copy_offsets(paging.pages, copied), size.page_bytes)
                .map_err(|error| error.to_string())?;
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
        let outputs = network.compute_paged(inputs, control, paging);
        network.count(start, &outputs);
        Ok(outputs
            .map_err(|error| error.to_string())?
            .get("logits")
            .ok_or("the model gives no logits")?
            .0
            .clone())
    };
    Ok(Language {
        scheduler: Scheduler::new(card, Box::new(forward), &cache).map_err(Cause::Cache)?,
        model,
    })
}

/// What profiles call a run of `model` on `inputs`.
pub(crate) fn phase(model: &Model, inputs: &[Datum]) -> &'static str {
    let rows = |name: &str| {
        let place = model
            .inputs
            .iter()
            .position(|port| *port.name == *name)
            .filter(|_| !model.state.is_empty())?;
        inputs[place].tensor().ok()?.shape().first().copied()
    };
    match rows(DECODER.tokens).zip(rows(DECODER.page_table)) {
        Some((tokens, sequences)) if tokens + rows(ENCODER.tokens).unwrap_or(0) > sequences => {
            "prefill"
        }
        Some(_) => "decode",
        None => "run",
    }
}

/// The type of the cache, unless the checkpoint decides, and the precision. Quantized weights come
/// with `int16` arithmetic and a cache of `bfloat16`, whose errors are small beside their own.
pub(crate) fn arithmetic(is_quantized: bool) -> (Option<DType>, Precision) {
    let weighted = if is_quantized {
        Format::Auto
    } else {
        Format::F32
    };
    (
        is_quantized.then_some(DType::BF16),
        Precision {
            weighted,
            ..Precision::default()
        },
    )
}

pub(crate) fn compile(
    path: &Path,
    options: &Options,
    context: &ExecutionContext,
) -> Result<Model, Error> {
    let quantizes = matches!(
        options.precision.weights,
        Some(WeightFormat::Int8 | WeightFormat::Int4)
    );
    let (module, card) =
        schwann_architectures::import(path, arithmetic(quantizes).0).map_err(Cause::Checkpoint)?;
    let (_, precision) = arithmetic(
        quantizes
            || module
                .graph
                .nodes()
                .iter()
                .any(|node| matches!(node.op, Op::Dequantize(_))),
    );
    let metadata = [(
        MODEL_CONFIG.into(),
        serde_json::to_value(card).expect("it is plain data"),
    )]
    .into();
    Model::from_module(module, metadata, precision, options, context)
}

/// `None` unless it is the graph of a language model.
pub(crate) fn state_sizes(graph: &Graph) -> Option<Vec<KvTensorSize>> {
    let pages = graph
        .ty(graph
            .inputs()
            .iter()
            .find(|port| &*port.name == PAGE_COUNT)?
            .value)
        .shape
        .get(1)?;
    let mut sizes = Sizes::default();
    sizes.set(Dim::as_symbol(pages)?, 1);
    let states = graph.state().into_iter().map(|state| {
        let ty = graph.ty(state.before);
        let [heads, tokens, width] = ty.eval_shape(&sizes).ok()?[..] else {
            return None;
        };
        Some(KvTensorSize {
            heads,
            page_bytes: tokens * width * ty.dtype.size(),
        })
    });
    states.collect()
}

/// The memory of one page in all of them.
pub(crate) fn page_bytes(states: &[KvTensorSize]) -> usize {
    states
        .iter()
        .map(|state| state.heads * state.page_bytes)
        .sum()
}

/// Room for several whole contexts, as far as a bounded amount of memory allows.
fn usual_cache_tokens(card: &ModelConfig, page_bytes: usize, is_on_gpu: bool) -> usize {
    const CONTEXTS: usize = 16;
    const LEAST: usize = 8192;
    // A GPU commits all of it at once.
    let bytes: usize = if is_on_gpu { 512 << 20 } else { 2 << 30 };
    (bytes / page_bytes.max(1) * PAGE_SIZE).max(LEAST).min(
        card.context_length
            .saturating_mul(CONTEXTS)
            .max(2 * PAGE_SIZE),
    )
}
