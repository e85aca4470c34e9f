//! Options for compiling and loading.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use schwann_kernels::{Isa, Target};
use schwann_runtime::{Machine, available_cores};

use crate::Error;
use crate::error::Cause;

pub(crate) const MAX_THREADS: usize = 1024;

/// How to compile or load a model. Values are checked when the options are used.
#[derive(Clone, Debug, Default)]
pub struct Options {
    threads: Option<usize>,
    target: Option<String>,
    pub(crate) limits: BTreeMap<String, RangeInclusive<usize>>,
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
    let unknown = || Cause::UnknownTarget { setting, name: name.into(), choices: Target::ALL.map(Target::name).into() };
    Ok(Some(Target::from_name(name).ok_or_else(unknown)?))
}
