//! The options for compiling and loading a model.
//!
//! Each is declared once, in the table below. The Rust methods, the flags of the command line,
//! Python's keywords and C's names all come from there.

mod choice;
mod spec;
mod table;

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

pub(crate) use choice::{Choice, DeviceChoice, GpuChoice, UnknownChoice};
use schwann_compiler::{Format, WeightFormat};
use schwann_cpu::{Isa, Target};
use schwann_data::task_config::Pooling;
use schwann_runtime::{ExecutionContext, Store};
pub use spec::{OptionGroup, OptionSpec, OptionType, OptionValue};
pub(crate) use table::{first_paragraph, option_table};

use crate::context::PlacementOptions;
use crate::custom::OperatorRegistry;
use crate::error::Cause;
use crate::language::KvCacheType;
use crate::precision::{AutoCast, PrecisionOptions};
use crate::running::RunOptions;
use crate::task_config::Overrides;
use crate::{Error, Operator, Samples};

/// How to compile or load a model. Values are checked when the options are used.
#[derive(Clone, Debug, Default)]
pub struct Options {
    pub(crate) placement: PlacementOptions,
    pub(crate) run_options: RunOptions,
    pub(crate) operators: OperatorRegistry,
    pub(crate) skips_cache: bool,
    /// `None` is the CPU that the process runs on.
    target: Option<Target>,
    pub(crate) limits: BTreeMap<String, RangeInclusive<usize>>,
    pub(crate) precision: PrecisionOptions,
    pub(crate) kv_cache: Option<KvCacheType>,
    pub(crate) task_overrides: Overrides,
    pub(crate) cache_tokens: Option<usize>,
    pub(crate) prefix_cache: Option<bool>,
    pub(crate) draft: Option<PathBuf>,
    /// The weights of other models, which this model shares where it has equal ones.
    pub(crate) siblings: Vec<Store>,
    /// The names that could not be parsed. A builder method cannot fail, so they are reported when
    /// the options are used.
    unknown_choices: Vec<UnknownChoice>,
}

option_table! {
    impl Options;

    /// Where the model runs: cpu, gpu, cuda, or gpu:N or cuda:N as `schwann ls` numbers them.
    ///
    /// `gpu` is `cuda` where an NVIDIA card has its driver and libraries, and otherwise the best
    /// `gpu:N` that is not emulated. What a GPU cannot run stays on the CPU.
    #[option(device: Text, Placement, "DEVICE", default = "cpu")]
    pub fn device(mut self, device: impl Into<String>) -> Self {
        let device = self.parse("the device", device, DeviceChoice::parse);
        self.placement.device = device.unwrap_or_default();
        self
    }

    /// The most threads for one run, or for each of its stages or ranks.
    #[option(threads: Integer, Placement, "N", default = "the physical cores that this process may use")]
    pub fn threads(mut self, threads: usize) -> Self {
        self.placement.threads = Some(threads);
        self
    }

    /// Keep to these of the process's cores, which count from 0, such as 0-3,6.
    ///
    /// Models on different cores run side by side without disturbing each other.
    #[option(cores: Cores, Placement, "LIST")]
    pub fn cores(mut self, cores: impl IntoIterator<Item = usize>) -> Self {
        self.placement.cores = Some(cores.into_iter().collect());
        self
    }

    /// Divide the cores among this many replicas, which share one copy of the weights.
    ///
    /// Each replica takes one run at a time. A batch is split among the idle replicas if that
    /// cannot change its outputs.
    #[option(replicas: Integer, Placement, "N")]
    pub fn replicas(mut self, count: usize) -> Self {
        self.placement.replicas = Some(count);
        self
    }

    /// Divide each replica into this many pipeline stages of about equal work.
    #[option(stages: Integer, Placement, "N")]
    pub fn stages(mut self, count: usize) -> Self {
        self.placement.stages = Some(count);
        self
    }

    /// Split each layer among this many tensor-parallel ranks: groups of cores, or the processes of
    /// an MPI job.
    ///
    /// In a job that `mpiexec` or `srun` has started, rank 0 gets the model. On the other ranks,
    /// opening the model serves rank 0 and then ends the process.
    #[option(tp_degree: Integer, Placement, "N")]
    pub fn tp_degree(mut self, ranks: usize) -> Self {
        self.placement.tp_degree = Some(ranks);
        self
    }

    /// Let a model that was exported for a fixed batch take any number of rows.
    ///
    /// The rows are divided among several runs, or padded, and only if that cannot change the
    /// outputs.
    #[option(dynamic_batch: Bool(Some(false)), Run, "BOOL")]
    pub fn dynamic_batch(mut self, is_on: bool) -> Self {
        self.run_options.dynamic_batch = is_on;
        self
    }

    /// Give up a run that takes longer, its waiting included.
    ///
    /// The error is of the kind [`ErrorKind::Timeout`](crate::ErrorKind::Timeout).
    #[option(timeout: Seconds, Run, "SECONDS")]
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.run_options.timeout = Some(timeout);
        self
    }

    /// Fail on NaN in an output, and name the first step that gave one.
    #[option(check_nan: Bool(Some(false)), Run, "BOOL")]
    pub fn check_nan(mut self, is_on: bool) -> Self {
        self.run_options.check_nan = is_on;
        self
    }

    /// Run the code of this shared library for its custom operators.
    ///
    /// The library is built against `schwann.h`. It runs in this process, so name only one that
    /// you trust.
    #[option(operators: Path, Operators, "LIBRARY", repeat = true)]
    pub fn operator_library(mut self, path: impl Into<PathBuf>) -> Self {
        self.operators.libraries.push(path.into());
        self
    }

    /// Use the compile cache.
    ///
    /// The cache is on by default, and `SCHWANN_CACHE_URL` says where it is.
    #[option(cache: Bool(Some(true)), Compilation, "BOOL")]
    pub fn cache(mut self, is_on: bool) -> Self {
        self.skips_cache = !is_on;
        self
    }

    /// The CPUs to pack an artifact's weights for; any other packs them again on loading.
    ///
    /// [`Model::save`](crate::Model::save) follows it. The choices are `native`, `avx2`,
    /// `avx2-vnni`, `avx512`, `avx512-vnni`, `avx512-bf16`, `neon`, `neon-dotprod`, `neon-i8mm` and
    /// `portable`.
    #[option(target: Choice(<Option<Target>>::names()), Compilation, "TARGET", default = "native")]
    pub fn target(mut self, target: impl Into<String>) -> Self {
        self.target = self.parse("the target", target, Choice::parse).flatten();
        self
    }

    /// Allow only these sizes for an input axis, such as batch=1..64 (both ends included) or
    /// sequence=128.
    ///
    /// Any other size is an error. A single size is compiled in.
    #[option(dim: Dim, Compilation, "NAME=SIZES", repeat = true)]
    pub fn dim(mut self, name: impl Into<String>, sizes: RangeInclusive<usize>) -> Self {
        self.limits.insert(name.into(), sizes);
        self
    }

    /// Round the operands of the matmuls and convolutions with weights (matmult), or also of the
    /// others outside attention (all).
    ///
    /// `none` rounds nothing.
    #[option(
        auto_cast: Choice(AutoCast::names()), Precision, "SCOPE",
        default = "as stored, or none; matmult with a type, an error budget or a quantized \
                   language model"
    )]
    pub fn auto_cast(mut self, scope: impl Into<String>) -> Self {
        self.precision.auto_cast = self.parse("auto-cast", scope, Choice::parse);
        self
    }

    /// The type that auto-cast rounds to; auto is int16 where that is faster, fp16 on tensor cores,
    /// or the fastest mix within an error budget.
    ///
    /// The choices are `auto`, `bf16`, `fp16`, `tf32`, `fp8_e4m3`, `int16` and `int8`.
    #[option(auto_cast_type: Choice(Format::names()), Precision, "TYPE", default = "auto")]
    pub fn auto_cast_type(mut self, name: impl Into<String>) -> Self {
        self.precision.auto_cast_type = self.parse("the auto-cast type", name, Choice::parse);
        self
    }

    /// The format to store the large weights in.
    ///
    /// The choices are `bf16`, `int8`, `int4`, and `f32`, which leaves the weights as they are.
    #[option(
        weights: Choice(WeightFormat::names()), Precision, "FORMAT", default = "f32, or as stored"
    )]
    pub fn weights(mut self, format: impl Into<String>) -> Self {
        self.precision.weights = self.parse("the format of the weights", format, Choice::parse);
        self
    }

    /// The type of a language model's KV cache; a narrower one decodes long contexts faster.
    ///
    /// The choices are `f32`, `bf16` and `int8`.
    #[option(
        kv_cache: Choice(KvCacheType::names()), Precision, "TYPE",
        default = "as stored; bf16 with quantized weights, or else f32"
    )]
    pub fn kv_cache(mut self, name: impl Into<String>) -> Self {
        self.kv_cache = self.parse("the type of the KV cache", name, Choice::parse);
        self
    }

    /// Measure the error against f32 on these inputs: a file of texts, an image, a .npz file, or a
    /// folder of them.
    ///
    /// [`Model::describe`](crate::Model::describe) has the result.
    #[option(samples: Samples, Precision, "PATH")]
    pub fn samples(mut self, samples: Samples) -> Self {
        self.precision.samples = Some(samples);
        self
    }

    /// Keep the most sensitive layers wider, until the error on every sample is within this budget
    /// with a margin.
    #[option(max_error: Number, Precision, "E")]
    pub fn max_error(mut self, budget: f64) -> Self {
        self.precision.max_error = Some(budget);
        self
    }

    /// How the vectors of a text's tokens are pooled into one embedding.
    ///
    /// The choices are `cls`, `max`, `mean`, `mean_sqrt_len_tokens`, `weightedmean` and
    /// `lasttoken`.
    #[option(pooling: Choice(Pooling::names()), Text, "MODE", default = "the model's, or mean")]
    pub fn pooling(mut self, mode: impl Into<String>) -> Self {
        self.task_overrides.pooling = self.parse("pooling", mode, Choice::parse);
        self
    }

    /// Whether to scale each embedding to length 1.
    #[option(normalize: Bool(None), Text, "BOOL", default = "the model's")]
    pub fn normalize(mut self, is_on: bool) -> Self {
        self.task_overrides.normalize = Some(is_on);
        self
    }

    /// Cut each text to this many tokens, special ones included.
    #[option(max_length: Integer, Text, "N", default = "the model's limit")]
    pub fn max_length(mut self, tokens: usize) -> Self {
        self.task_overrides.max_length = Some(tokens);
        self
    }

    /// Put this before each text, such as 'query: '.
    #[option(prefix: Text, Text, "TEXT", default = "the model's default prompt")]
    pub fn prefix(mut self, text: impl Into<String>) -> Self {
        self.task_overrides.prefix = Some(text.into());
        self
    }

    /// The most tokens in a language model's KV cache, over all its sequences.
    ///
    /// On a CPU only the tokens in use cost memory. A GPU holds them all from the start.
    #[option(
        cache_tokens: Integer, KvCache, "N",
        default = "16 whole contexts or one for each thread, within a quarter of the memory that \
                   the weights leave (512 MiB on a GPU without CUDA) or 8,192 tokens if that is more"
    )]
    pub fn cache_tokens(mut self, tokens: usize) -> Self {
        self.cache_tokens = Some(tokens);
        self
    }

    /// Let a prompt reuse the KV cache of an earlier prompt that has the same prefix.
    ///
    /// Prefix caching is on by default.
    #[option(prefix_cache: Bool(Some(true)), KvCache, "BOOL")]
    pub fn prefix_cache(mut self, is_on: bool) -> Self {
        self.prefix_cache = Some(is_on);
        self
    }

    /// Speculative decoding, which changes no answer: auto, none, ngram, or a smaller language
    /// model with the same vocabulary.
    ///
    /// `ngram` guesses that the prompt or the answer repeats. `auto` is `ngram` on a CPU, and
    /// `none` on a GPU. A model is a path or a hub id.
    #[option(draft: Path, Speculation, "DRAFTER", default = "auto")]
    pub fn draft(mut self, drafter: impl Into<PathBuf>) -> Self {
        self.draft = Some(drafter.into());
        self
    }
}

impl Options {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Lets `operator` compute the ONNX nodes of this domain and name. An artifact holds only those
    /// names.
    #[must_use]
    pub fn operator(mut self, domain: &str, name: &str, operator: impl Operator) -> Self {
        self.operators.add(domain, name, operator);
        self
    }

    /// Parses the name that was given for `setting`, or keeps the error for [`Options::validate`].
    fn parse<T>(
        &mut self,
        setting: &'static str,
        name: impl Into<String>,
        parse: fn(&'static str, &str) -> Result<T, UnknownChoice>,
    ) -> Option<T> {
        self.unknown_choices
            .retain(|earlier| earlier.setting != setting);
        match parse(setting, &name.into()) {
            Ok(value) => Some(value),
            Err(error) => {
                self.unknown_choices.push(error);
                None
            }
        }
    }

    /// Fails if an option was given a name that is not among its choices, or needs a Cargo feature
    /// that is off.
    pub(crate) fn validate(&self) -> Result<(), Error> {
        match self.unknown_choices.first() {
            Some(error) => Err(Cause::UnknownChoice(error.clone()).into()),
            None => Ok(crate::features::check_options(self)?),
        }
    }

    /// The number of tensor-parallel ranks.
    pub(crate) fn degree(&self) -> usize {
        self.placement.tp_degree.unwrap_or(1)
    }

    /// The CPUs that a model which runs in `context` is saved for.
    pub(crate) fn target_on(&self, context: &ExecutionContext) -> Target {
        self.target.unwrap_or(Isa::of(context.machine).target())
    }

    /// The name and the value of each option that was given and that changes what is compiled. The
    /// value of `samples` is their number.
    pub(crate) fn compiling(&self) -> Vec<(&'static str, String)> {
        // No field is left out by `..`, so that a new one cannot be forgotten here.
        let Self {
            target,
            limits,
            precision:
                PrecisionOptions {
                    auto_cast,
                    auto_cast_type,
                    weights,
                    samples,
                    max_error,
                },
            kv_cache,
            task_overrides:
                Overrides {
                    pooling,
                    normalize,
                    max_length,
                    prefix,
                },
            placement: _,
            run_options: _,
            operators: _,
            skips_cache: _,
            cache_tokens: _,
            prefix_cache: _,
            draft: _,
            siblings: _,
            unknown_choices: _,
        } = self;
        let entries = [
            entry("target", target.map(Target::name)),
            entry("auto_cast", auto_cast.map(Choice::choice_name)),
            entry("auto_cast_type", auto_cast_type.map(Choice::choice_name)),
            entry("weights", weights.map(Choice::choice_name)),
            entry("kv_cache", kv_cache.map(Choice::choice_name)),
            entry("samples", samples.as_ref().map(|samples| samples.count)),
            entry("max_error", *max_error),
            entry("pooling", pooling.map(Choice::choice_name)),
            entry("normalize", *normalize),
            entry("max_length", *max_length),
            entry("prefix", prefix.as_ref()),
        ];
        let mut given: Vec<_> = entries.into_iter().flatten().collect();
        for (name, sizes) in limits {
            given.push(("dim", format!("{name}={}..{}", sizes.start(), sizes.end())));
        }
        given
    }
}

fn entry(name: &'static str, value: Option<impl ToString>) -> Option<(&'static str, String)> {
    Some((name, value?.to_string()))
}
