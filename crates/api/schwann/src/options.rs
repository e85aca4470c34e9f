//! Options for compiling and loading.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use schwann_cpu::Target;
use schwann_runtime::{ExecutionContext, Store};

use crate::context::PlacementOptions;
use crate::custom::OperatorRegistry;
use crate::error::Cause;
use crate::precision::PrecisionOptions;
use crate::running::RunOptions;
use crate::tasks::Overrides;
use crate::{Error, Operator, Samples};

/// How to compile or load a model. Values are checked when the options are used.
#[derive(Clone, Debug, Default)]
pub struct Options {
    pub(crate) placement: PlacementOptions,
    pub(crate) run_options: RunOptions,
    pub(crate) operators: OperatorRegistry,
    pub(crate) skips_cache: bool,
    target: Option<String>,
    pub(crate) limits: BTreeMap<String, RangeInclusive<usize>>,
    pub(crate) precision: PrecisionOptions,
    pub(crate) usage: Overrides,
    pub(crate) cache_tokens: Option<usize>,
    pub(crate) prefix_cache: Option<bool>,
    /// The weights of other models, which this one shares where it has the same.
    pub(crate) siblings: Vec<Store>,
}

impl Options {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The most threads for one run, or for each of its stages or ranks. By default its cores,
    /// within the cgroup's quota.
    #[must_use]
    pub fn threads(mut self, threads: usize) -> Self {
        self.placement.threads = Some(threads);
        self
    }

    /// Where the model runs: `cpu`, which is the default; `gpu`, the best one that is not emulated;
    /// or `gpu:N`, as `schwann ls` numbers them. What a GPU cannot run stays on the CPU.
    #[must_use]
    pub fn device(mut self, device: impl Into<String>) -> Self {
        self.placement.device = Some(device.into());
        self
    }

    /// Keeps the model's work to these of the process's cores, which count from 0. Models with
    /// different cores run side by side without disturbing each other.
    #[must_use]
    pub fn cores(mut self, cores: impl IntoIterator<Item = usize>) -> Self {
        self.placement.cores = Some(cores.into_iter().collect());
        self
    }

    /// Divides the cores among this many replicas, which share one copy of the weights. Each takes
    /// one run at a time, and a batch is split among the idle ones if that cannot change its
    /// outputs.
    #[must_use]
    pub fn replicas(mut self, count: usize) -> Self {
        self.placement.replicas = Some(count);
        self
    }

    /// Divides the cores of each replica among this many stages of about equal work, through which
    /// runs follow one another.
    #[must_use]
    pub fn stages(mut self, count: usize) -> Self {
        self.placement.stages = Some(count);
        self
    }

    /// Splits the weights and the work of each layer among this many ranks, which divide the cores.
    /// In a job that `mpiexec` or `srun` has started, its processes are the ranks: rank 0 gets the
    /// model, and on the others opening it serves rank 0 and then ends the process.
    #[must_use]
    pub fn tp_degree(mut self, ranks: usize) -> Self {
        self.placement.tp_degree = Some(ranks);
        self
    }

    /// Whether a model that was exported for a fixed batch takes any number of rows, in several
    /// runs or a filled one. That is done only if it cannot change the outputs.
    #[must_use]
    pub fn dynamic_batch(mut self, is_on: bool) -> Self {
        self.run_options.dynamic_batch = is_on;
        self
    }

    /// Gives up a run that takes longer, its waiting included, with
    /// [`ErrorKind::Timeout`](crate::ErrorKind::Timeout).
    #[must_use]
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.run_options.timeout = Some(timeout);
        self
    }

    /// Whether NaN in an output is an error, which names the first step that gave one.
    #[must_use]
    pub fn check_nan(mut self, is_on: bool) -> Self {
        self.run_options.check_nan = is_on;
        self
    }

    /// Lets `operator` compute the ONNX nodes of this domain and name. An artifact holds only those
    /// names.
    #[must_use]
    pub fn operator(mut self, domain: &str, name: &str, operator: impl Operator) -> Self {
        self.operators.add(domain, name, operator);
        self
    }

    /// Takes the operators of a shared library that was built against `schwann.h`. Its code runs in
    /// this process, so name only one that you trust.
    #[must_use]
    pub fn operator_library(mut self, path: impl Into<PathBuf>) -> Self {
        self.operators.libraries.push(path.into());
        self
    }

    /// Whether compiled models are kept and found again where `SCHWANN_CACHE_URL` says, as they are
    /// by default.
    #[must_use]
    pub fn cache(self, is_on: bool) -> Self {
        Self {
            skips_cache: !is_on,
            ..self
        }
    }

    /// The CPUs that [`Model::save`](crate::Model::save) packs the weights for: `native`, which is
    /// the default, `avx2`, `avx2-vnni`, `avx512`, `avx512-vnni`, `avx512-bf16`, `neon`,
    /// `neon-dotprod`, `neon-i8mm` or `portable`. It is only a hint: any other CPU packs them again
    /// when it loads them.
    #[must_use]
    pub fn target(self, target: impl Into<String>) -> Self {
        Self {
            target: Some(target.into()),
            ..self
        }
    }

    /// Allows only these sizes for the input axes called `name`; any other is an error. A single
    /// size is compiled in.
    #[must_use]
    pub fn dim(mut self, name: impl Into<String>, sizes: RangeInclusive<usize>) -> Self {
        self.limits.insert(name.into(), sizes);
        self
    }

    /// Which products round their operands: `none`, `matmult` for those with weights, or `all`
    /// outside attention. By default `none`, or what an artifact was compiled with; but `matmult`
    /// if a type or an error budget is given.
    #[must_use]
    pub fn auto_cast(mut self, scope: impl Into<String>) -> Self {
        self.precision.auto_cast = Some(scope.into());
        self
    }

    /// What they round them to: `bf16`, `fp16`, `int16`, `int8`, or `auto`, which is the default.
    /// That is `int16` where it is faster, `fp16` on tensor cores, or under an error budget the
    /// fastest mix that keeps to it.
    #[must_use]
    pub fn auto_cast_type(mut self, name: impl Into<String>) -> Self {
        self.precision.auto_cast_type = Some(name.into());
        self
    }

    /// What to store the large weights as: `bf16`, `int8`, `int4`, or `f32`, which leaves them as
    /// they are.
    #[must_use]
    pub fn weights(mut self, format: impl Into<String>) -> Self {
        self.precision.weights = Some(format.into());
        self
    }

    /// Measures the error against `f32` on these inputs.
    /// [`Model::describe`](crate::Model::describe) has the result.
    #[must_use]
    pub fn samples(mut self, samples: Samples) -> Self {
        self.precision.samples = Some(samples);
        self
    }

    /// Keeps the most sensitive layers wider, until the error on every sample is within `budget`
    /// with a margin.
    #[must_use]
    pub fn max_error(mut self, budget: f64) -> Self {
        self.precision.max_error = Some(budget);
        self
    }

    /// How [`Model::embed`](crate::Model::embed) makes one vector of those of all tokens: `cls`,
    /// `max`, `mean`, `mean_sqrt_len_tokens`, `weightedmean` or `lasttoken`. By default as the
    /// model's files say, or else `mean`.
    #[must_use]
    pub fn pooling(mut self, mode: impl Into<String>) -> Self {
        self.usage.pooling = Some(mode.into());
        self
    }

    /// Whether embeddings are scaled to a length of one. By default only if the model's files say
    /// so.
    #[must_use]
    pub fn normalize(mut self, is_on: bool) -> Self {
        self.usage.normalize = Some(is_on);
        self
    }

    /// The number of tokens that a text is cut to, special ones included. By default the model's
    /// own limit.
    #[must_use]
    pub fn max_length(mut self, tokens: usize) -> Self {
        self.usage.max_length = Some(tokens);
        self
    }

    /// What goes before each text, such as `query: `. By default the model's default prompt, if it
    /// has one.
    #[must_use]
    pub fn prefix(mut self, text: impl Into<String>) -> Self {
        self.usage.prefix = Some(text.into());
        self
    }

    /// The most tokens in a language model's KV cache, over all its sequences. Only those in use
    /// cost memory. By default 16 whole contexts, or what fits in 2 GiB if that is less and still
    /// 8,192 tokens. A GPU holds them all from the start, and its default is what fits in 512 MiB.
    #[must_use]
    pub fn cache_tokens(self, tokens: usize) -> Self {
        Self {
            cache_tokens: Some(tokens),
            ..self
        }
    }

    /// Whether a prompt may reuse the cache of an earlier one that began like it, as it does by
    /// default.
    #[must_use]
    pub fn prefix_cache(self, is_on: bool) -> Self {
        Self {
            prefix_cache: Some(is_on),
            ..self
        }
    }

    pub(crate) fn degree(&self) -> usize {
        self.placement.tp_degree.unwrap_or(1)
    }

    /// What to save for.
    pub(crate) fn target_on(&self, context: &ExecutionContext) -> Result<Target, Error> {
        Ok(parse_target("the target", self.target.as_deref())?
            .unwrap_or(context.machine.isa.target()))
    }

    /// Those that were given and bear on what is compiled, each as a name and a value; of the
    /// samples, only their number.
    pub(crate) fn compiling(&self) -> Vec<(&'static str, String)> {
        // No field is left out by `..`, so that a new one cannot be forgotten here.
        let Self {
            target,
            limits,
            precision,
            usage,
            placement: _,
            run_options: _,
            operators: _,
            skips_cache: _,
            cache_tokens: _,
            prefix_cache: _,
            siblings: _,
        } = self;
        let PrecisionOptions {
            auto_cast,
            auto_cast_type,
            weights,
            samples,
            max_error,
        } = precision;
        let Overrides {
            pooling,
            normalize,
            max_length,
            prefix,
        } = usage;
        let given = [
            ("target", target.clone().filter(|name| name != "native")),
            ("auto_cast", auto_cast.clone()),
            ("auto_cast_type", auto_cast_type.clone()),
            ("weights", weights.clone()),
            (
                "samples",
                samples.as_ref().map(|samples| samples.count.to_string()),
            ),
            ("max_error", max_error.map(|error| error.to_string())),
            ("pooling", pooling.clone()),
            ("normalize", normalize.map(|is_on| is_on.to_string())),
            ("max_length", max_length.map(|length| length.to_string())),
            ("prefix", prefix.clone()),
        ];
        let dims = limits
            .iter()
            .map(|(name, sizes)| ("dim", format!("{name}={}..{}", sizes.start(), sizes.end())));
        given
            .into_iter()
            .filter_map(|(name, value)| Some((name, value?)))
            .chain(dims)
            .collect()
    }
}

pub(crate) fn parse_target(
    setting: &'static str,
    name: Option<&str>,
) -> Result<Option<Target>, Error> {
    let Some(name) = name.filter(|&name| name != "native") else {
        return Ok(None);
    };
    let unknown = || {
        Cause::unknown(
            setting,
            name,
            ["native"].into_iter().chain(Target::ALL.map(Target::name)),
        )
    };
    Ok(Some(Target::from_name(name).ok_or_else(unknown)?))
}
