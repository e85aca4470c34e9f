//! Options for compiling and loading.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use schwann_kernels::{Isa, Target};
use schwann_runtime::{Machine, available_cores};

use crate::error::Cause;
use crate::precision::Request;
use crate::tasks::Overrides;
use crate::{Error, Samples};

pub(crate) const MAX_THREADS: usize = 1024;

/// How to compile or load a model. Values are checked when the options are used.
#[derive(Clone, Debug, Default)]
pub struct Options {
    threads: Option<usize>,
    target: Option<String>,
    pub(crate) limits: BTreeMap<String, RangeInclusive<usize>>,
    pub(crate) precision: Request,
    pub(crate) usage: Overrides,
    pub(crate) cache_tokens: Option<usize>,
    pub(crate) prefix_cache: Option<bool>,
}

impl Options {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The most threads for one run. By default, the cores that the affinity mask and the cgroup's quota allow.
    #[must_use]
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// The CPUs that [`Model::save`](crate::Model::save) packs the weights for: `native`, which is the default,
    /// `avx2`, `avx2-vnni`, `avx512`, `avx512-vnni`, `avx512-bf16`, `neon` or `portable`. It is only a hint: any other
    /// CPU packs them again when it loads them.
    #[must_use]
    pub fn target(self, target: impl Into<String>) -> Self {
        Self { target: Some(target.into()), ..self }
    }

    /// Allows only these sizes for the input axes called `name`; any other is an error. A single size is compiled in.
    #[must_use]
    pub fn dim(mut self, name: impl Into<String>, sizes: RangeInclusive<usize>) -> Self {
        self.limits.insert(name.into(), sizes);
        self
    }

    /// Which products round their operands: `none`, `matmult` for those with weights, or `all` outside attention. By default `none`, or
    /// what an artifact was compiled with; but `matmult` if a type or an error budget is given.
    #[must_use]
    pub fn auto_cast(mut self, scope: impl Into<String>) -> Self {
        self.precision.auto_cast = Some(scope.into());
        self
    }

    /// What they round them to: `bf16`, `fp16`, `int16`, `int8`, or `auto`, which is the default. That is `int16`
    /// where it is faster, or under an error budget the fastest mix that keeps to it.
    #[must_use]
    pub fn auto_cast_type(mut self, name: impl Into<String>) -> Self {
        self.precision.auto_cast_type = Some(name.into());
        self
    }

    /// What to store the large weights as: `bf16`, `int8`, `int4`, or `f32`, which leaves them as they are.
    #[must_use]
    pub fn weights(mut self, format: impl Into<String>) -> Self {
        self.precision.weights = Some(format.into());
        self
    }

    /// Measures the error against `f32` on these inputs. [`Model::describe`](crate::Model::describe) has the result.
    #[must_use]
    pub fn samples(mut self, samples: Samples) -> Self {
        self.precision.samples = Some(samples);
        self
    }

    /// Keeps the most sensitive layers wider, until the error on every sample is within `budget` with a margin.
    #[must_use]
    pub fn max_error(mut self, budget: f64) -> Self {
        self.precision.max_error = Some(budget);
        self
    }

    /// How [`Model::embed`](crate::Model::embed) makes one vector of those of all tokens: `cls`, `max`, `mean`,
    /// `mean_sqrt_len_tokens`, `weightedmean` or `lasttoken`. By default as the model's files say, or else `mean`.
    #[must_use]
    pub fn pooling(mut self, mode: impl Into<String>) -> Self {
        self.usage.pooling = Some(mode.into());
        self
    }

    /// Whether embeddings are scaled to a length of one. By default only if the model's files say so.
    #[must_use]
    pub fn normalize(mut self, is_on: bool) -> Self {
        self.usage.normalize = Some(is_on);
        self
    }

    /// The number of tokens that a text is cut to, special ones included. By default the model's own limit.
    #[must_use]
    pub fn max_length(mut self, tokens: usize) -> Self {
        self.usage.max_length = Some(tokens);
        self
    }

    /// What goes before each text, such as `query: `. By default the model's default prompt, if it has one.
    #[must_use]
    pub fn prefix(mut self, text: impl Into<String>) -> Self {
        self.usage.prefix = Some(text.into());
        self
    }

    /// The most tokens in a language model's KV cache, over all its sequences. Only those in use cost memory. By default
    /// 16 whole contexts, or what fits in 2 GiB if that is less and still 8,192 tokens.
    #[must_use]
    pub fn cache_tokens(self, tokens: usize) -> Self {
        Self { cache_tokens: Some(tokens), ..self }
    }

    /// Whether a prompt may reuse the cache of an earlier one that began like it, as it does by default.
    #[must_use]
    pub fn prefix_cache(self, is_on: bool) -> Self {
        Self { prefix_cache: Some(is_on), ..self }
    }

    /// What to run on. `SCHWANN_ISA` caps the instruction set.
    pub(crate) fn machine(&self) -> Result<Machine, Error> {
        let threads = self.threads.unwrap_or_else(|| available_cores().min(MAX_THREADS));
        if !(1..=MAX_THREADS).contains(&threads) {
            return Err(Cause::Threads(threads).into());
        }
        let cap = std::env::var_os("SCHWANN_ISA").filter(|name| !name.is_empty());
        let cap = parse_target("SCHWANN_ISA", cap.as_ref().map(|name| name.to_string_lossy()).as_deref())?;
        Ok(Machine { isa: Isa::best_within(cap.unwrap_or(Target::Avx512Bf16)), threads })
    }

    /// What to save for, unless it is this machine.
    pub(crate) fn foreign_target(&self) -> Result<Option<Target>, Error> {
        parse_target("the target", self.target.as_deref())
    }
}

fn parse_target(setting: &'static str, name: Option<&str>) -> Result<Option<Target>, Error> {
    let Some(name) = name.filter(|&name| name != "native") else { return Ok(None) };
    let unknown = || Cause::unknown(setting, name, ["native"].into_iter().chain(Target::ALL.map(Target::name)));
    Ok(Some(Target::from_name(name).ok_or_else(unknown)?))
}
