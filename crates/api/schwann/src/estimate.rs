//! Estimates a language model's memory and decode speed from its `config.json` alone. The model is
//! compiled as usual, but no weights are read.
//!
//! ```no_run
//! use schwann::estimate::{Footprint, Hardware};
//! use schwann::system::Roofline;
//!
//! let footprint = Footprint::of("config.json", &schwann::Options::new().weights("int4"))?;
//! let here = Hardware::ThisMachine(Roofline::of_cpu(&footprint.isa, footprint.threads));
//! println!("{} bytes", footprint.memory(8, 4096).total_bytes);
//! println!("{:.0} tokens/s", footprint.decode_speed(8, 4096, here).tokens_per_second);
//! # Ok::<(), schwann::Error>(())
//! ```

use std::path::Path;

use schwann_checkpoint::PAGE_SIZE;
use schwann_compiler::{Backends, QuantizationPlan, TensorPlan, WeightFormat, optimize, shard};
use schwann_cpu::Isa;
use schwann_ir::ops::Group;
use schwann_ir::{Dim, Graph, Op, Sizes};
use schwann_runtime::{Demand, Store};
use serde::Serialize;

use crate::context::MAX_RANKS;
use crate::error::Cause;
use crate::llm::kv_cache::with_cache_dtype;
use crate::llm::model::{kv_cache_dtype, not_language, page_bytes, state_sizes};
use crate::system::Roofline;
use crate::{Error, Options, language};

/// The share of the memory bandwidth that the matmuls of decode reach, as measured on Zen 4.
const SHARE_OF_BANDWIDTH: f64 = 0.9;
/// The share of the peak arithmetic that they reach there.
const SHARE_OF_PEAK: f64 = 0.6;
/// The share of the bandwidth that attention reaches, which reads the KV cache page by page.
const KV_CACHE_SHARE_OF_BANDWIDTH: f64 = 0.9;
/// The cost of a barrier, and of the small kernels between the matmuls.
const SECONDS_PER_STEP: f64 = 2e-6;
/// The measured memory of the code, the plan and the temporaries.
const RUNTIME_BYTES: u64 = 28_000_000;
/// The measured memory of a tokenizer's tables, for each token of the vocabulary.
const TOKENIZER_BYTES_PER_TOKEN: u64 = 600;

/// The sizes that decide a language model's memory and speed. With several ranks, the bytes and the
/// arithmetic are those of the first, which has the largest shard.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Footprint {
    /// The number of values in the model's weights.
    pub parameters: usize,
    /// The most tokens in a sequence.
    pub context_length: usize,
    /// The bytes that a rank sends to the others for each token that it decodes.
    pub sent_bytes_per_token: usize,
    /// The instruction set that the weights would be packed for.
    pub isa: String,
    /// The most threads for one kernel call.
    pub threads: usize,
    vocab_size: usize,
    /// All weights, as this machine packs them.
    weight_bytes: usize,
    /// The weights that each decode step reads whole. The rest are embedding tables.
    streamed_bytes: usize,
    experts: ExpertShares,
    kv_cache_bytes_per_token: usize,
    /// The arithmetic with weights, where a multiply-add counts as two.
    flops_per_token: usize,
    /// How many times its rate for `float32` this machine does that arithmetic at.
    integer_speedup: f64,
    /// The kernel calls in one decode step.
    steps: usize,
}

/// What share of the streamed weights belongs to experts, and what share of those a token uses.
#[derive(Clone, Copy, Debug)]
struct ExpertShares {
    of_weights: f64,
    active: f64,
}

/// The memory that one rank needs.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct MemoryEstimate {
    /// The packed weights.
    pub weight_bytes: u64,
    /// The KV cache.
    pub cache_bytes: u64,
    /// The tokenizer, the logits and the runtime.
    pub other_bytes: u64,
    /// The sum of the other three.
    pub total_bytes: u64,
}

/// The speed of decode, leaving out the communication between ranks.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct SpeedEstimate {
    /// The tokens of all sequences together.
    pub tokens_per_second: f64,
    /// What bounds the speed: `arithmetic` or `bandwidth`.
    pub limit: &'static str,
}

/// The machine that a speed is estimated for.
#[derive(Clone, Copy, Debug)]
pub enum Hardware {
    /// This machine, whose integer instructions may speed up quantized weights.
    ThisMachine(Roofline),
    /// Another machine, of which only the roofline is known.
    Other(Roofline),
}

impl Footprint {
    /// The footprint of the checkpoint whose `config.json` is at `path`, with the `weights`,
    /// `kv_cache`, `threads` and `tp_degree` of `options`.
    pub fn of(path: impl AsRef<Path>, options: &Options) -> Result<Self, Error> {
        let machine = options.context()?.machine;
        let format = options.precision.weights(WeightFormat::F32)?;
        let is_quantized = matches!(format, WeightFormat::Int8 | WeightFormat::Int4);
        let cache = kv_cache_dtype(is_quantized);
        let precision = language::default_precision(is_quantized);
        let (mut whole, config) =
            schwann_architectures::outline(path.as_ref(), cache).map_err(Cause::model)?;
        if let Some(chosen) = options.kv_cache {
            whole = with_cache_dtype(&whole, chosen.dtype()).map_err(Cause::Invalid)?;
        }
        let quantized = QuantizationPlan::calibrated(&whole, format).apply(&whole);
        let graph = first_shard(&quantized, options.degree())?;
        let backends = Backends::host_only(machine.kernels.backend());
        let plan = schwann_compiler::plan(&graph, backends, &precision);
        let bytes = Store::bytes_read(&plan);
        let state_sizes = state_sizes(&graph).ok_or_else(not_language)?;
        let demand = Demand::of(&plan, &one_token(&graph), machine).map_err(Cause::Prepare)?;
        let sizes = MatrixSizes::of(&graph);
        let segments = plan.program.segments();
        Ok(Self {
            parameters: parameter_count(&whole),
            context_length: config.context_length,
            sent_bytes_per_token: demand.sent,
            isa: machine.isa_name(),
            threads: machine.threads,
            vocab_size: config.vocab_size,
            weight_bytes: bytes.total(),
            streamed_bytes: bytes.prepared,
            kv_cache_bytes_per_token: page_bytes(&state_sizes) / PAGE_SIZE,
            flops_per_token: 2 * (sizes.dense + sizes.active_experts),
            experts: sizes.expert_shares(),
            integer_speedup: match Isa::of(machine).target().int8_dot_type() {
                Some(_) if is_quantized => 4.0,
                _ => 1.0,
            },
            steps: segments.iter().map(|segment| segment.steps.len()).sum(),
        })
    }

    /// The memory for `batch` sequences of `length` tokens each.
    pub fn memory(&self, batch: usize, length: usize) -> MemoryEstimate {
        let batch = batch as u64;
        let weight_bytes = self.weight_bytes as u64;
        let cache_bytes = (length.div_ceil(PAGE_SIZE) as u64)
            .saturating_mul((PAGE_SIZE * self.kv_cache_bytes_per_token) as u64)
            .saturating_mul(batch);
        let logit_bytes = batch.saturating_mul(size_of::<f32>() as u64);
        let other_bytes = logit_bytes
            .saturating_add(TOKENIZER_BYTES_PER_TOKEN)
            .saturating_mul(self.vocab_size as u64)
            .saturating_add(RUNTIME_BYTES);
        MemoryEstimate {
            weight_bytes,
            cache_bytes,
            other_bytes,
            total_bytes: weight_bytes
                .saturating_add(cache_bytes)
                .saturating_add(other_bytes),
        }
    }

    /// The speed of decoding `batch` sequences that have reached `length` tokens each.
    pub fn decode_speed(&self, batch: usize, length: usize, hardware: Hardware) -> SpeedEstimate {
        let (roofline, speedup) = match hardware {
            Hardware::ThisMachine(roofline) => (roofline, self.integer_speedup),
            Hardware::Other(roofline) => (roofline, 1.0),
        };
        let bandwidth = roofline.bandwidth_gb_per_second * 1e9;
        let peak = roofline.peak_gflops * speedup * 1e9;
        let cache_bytes = self.memory(batch, length).cache_bytes;

        // The sequences share one pass over the weights, which mostly overlaps their arithmetic.
        let idle = self.experts.of_weights * (1.0 - self.experts.active).powf(batch as f64);
        let streaming =
            self.streamed_bytes as f64 * (1.0 - idle) / (SHARE_OF_BANDWIDTH * bandwidth);
        // Bringing the weights into the registers costs about as much as one more sequence.
        let computing = (batch as f64 + 1.0) * self.flops_per_token as f64 / (SHARE_OF_PEAK * peak);
        let attention = cache_bytes as f64 / (KV_CACHE_SHARE_OF_BANDWIDTH * bandwidth);
        let overhead = self.steps as f64 * SECONDS_PER_STEP;
        SpeedEstimate {
            tokens_per_second: batch as f64 / (streaming.hypot(computing) + attention + overhead),
            limit: if computing > streaming.max(attention) {
                "arithmetic"
            } else {
                "bandwidth"
            },
        }
    }
}

/// The optimized graph of the first of `degree` tensor-parallel ranks.
fn first_shard(graph: &Graph, degree: usize) -> Result<Graph, Cause> {
    if !(1..=MAX_RANKS).contains(&degree) {
        return Err(Cause::RankCount(degree));
    }
    let group = Group {
        ranks: (0..degree).collect(),
        place: 0,
    };
    let optimized = optimize(graph).map_err(Cause::Invalid)?;
    let sharded = shard(&optimized, &group, &TensorPlan::default()).map_err(Cause::Invalid)?;
    Ok(sharded.graph)
}

/// Sizes that make every free axis of the inputs 1.
fn one_token(graph: &Graph) -> Sizes {
    let mut sizes = Sizes::default();
    for input in graph.inputs() {
        for symbol in graph.ty(input.value).shape.iter().flat_map(Dim::symbols) {
            sizes.set(symbol, 1);
        }
    }
    sizes
}

fn parameter_count(graph: &Graph) -> usize {
    let mut count = 0;
    for node in graph.nodes() {
        if let Op::Param(param) = &node.op {
            count += element_count(&param.ty.shape);
        }
    }
    count
}

/// The elements of the matrices that have a fixed size.
#[derive(Default)]
struct MatrixSizes {
    dense: usize,
    experts: usize,
    /// Those of the experts that one token goes to.
    active_experts: usize,
}

impl MatrixSizes {
    fn of(graph: &Graph) -> Self {
        let one_token = one_token(graph);
        let mut sizes = Self::default();
        for node in graph.nodes() {
            let shape = |operand: usize| &graph.ty(node.operands[operand]).shape;
            match node.op {
                Op::MatMul(_) => sizes.dense += element_count(&shape(1)[shape(1).len() - 2..]),
                Op::GroupedMatMul(op) => {
                    let rows = shape(0)[0].eval(&one_token).unwrap_or(0) as usize;
                    sizes.experts += element_count(shape(1));
                    sizes.active_experts += element_count(shape(1)) / op.groups * rows;
                }
                _ => {}
            }
        }
        sizes
    }

    fn expert_shares(&self) -> ExpertShares {
        ExpertShares {
            of_weights: self.experts as f64 / (self.experts + self.dense).max(1) as f64,
            active: self.active_experts as f64 / self.experts.max(1) as f64,
        }
    }
}

/// The elements of a fixed `shape`, or 0 for a symbolic one.
fn element_count(shape: &[Dim]) -> usize {
    Dim::product(shape).as_size().unwrap_or(0)
}
