//! The options whose value is one of a few names, and the types that the names are parsed into.

use schwann_compiler::{Format, WeightFormat};
use schwann_cpu::Target;
use schwann_data::task_config::Pooling;

use crate::language::KvCacheType;
use crate::precision::AutoCast;

/// A name that is not among the choices of a setting.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{setting} cannot be `{name}`; choose one of {}", choices.join(", "))]
pub(crate) struct UnknownChoice {
    pub setting: &'static str,
    pub name: String,
    pub choices: Vec<&'static str>,
}

/// A type whose values users give by name.
pub(crate) trait Choice: Copy + PartialEq {
    /// Every value that users may choose, with its name.
    fn choices() -> Vec<(&'static str, Self)>;

    fn names() -> Vec<&'static str> {
        Self::choices().into_iter().map(|(name, _)| name).collect()
    }

    /// `setting` is what the error calls the option or the variable.
    fn parse(setting: &'static str, name: &str) -> Result<Self, UnknownChoice> {
        match Self::choices().into_iter().find(|(own, _)| *own == name) {
            Some((_, value)) => Ok(value),
            None => Err(UnknownChoice {
                setting,
                name: name.into(),
                choices: Self::names(),
            }),
        }
    }

    /// The inverse of [`Choice::parse`].
    fn choice_name(self) -> &'static str {
        let found = Self::choices().into_iter().find(|(_, own)| *own == self);
        found.expect("the value was parsed from a name").0
    }
}

/// `None` is the CPU that the process runs on.
impl Choice for Option<Target> {
    fn choices() -> Vec<(&'static str, Self)> {
        let mut choices = vec![("native", None)];
        choices.extend(Target::ALL.map(|target| (target.name(), Some(target))));
        choices
    }
}

impl Choice for AutoCast {
    fn choices() -> Vec<(&'static str, Self)> {
        vec![
            ("none", Self::None),
            ("matmult", Self::WithWeights),
            ("all", Self::All),
        ]
    }
}

/// `f32` is left out, since that is no cast.
impl Choice for Format {
    fn choices() -> Vec<(&'static str, Self)> {
        let formats = [
            Self::Auto,
            Self::Bf16,
            Self::Fp16,
            Self::Tf32,
            Self::Fp8E4M3,
            Self::Int16,
            Self::Int8,
        ];
        formats.map(|format| (format.name(), format)).into()
    }
}

impl Choice for WeightFormat {
    fn choices() -> Vec<(&'static str, Self)> {
        Self::ALL.map(|format| (format.name(), format)).into()
    }
}

impl Choice for KvCacheType {
    fn choices() -> Vec<(&'static str, Self)> {
        vec![
            ("f32", Self::F32),
            ("bf16", Self::Bf16),
            ("int8", Self::Int8),
        ]
    }
}

impl Choice for Pooling {
    fn choices() -> Vec<(&'static str, Self)> {
        Self::NAMES.into()
    }
}

/// The device that the options ask for.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum DeviceChoice {
    #[default]
    Cpu,
    Gpu(GpuChoice),
}

/// A GPU, and the back end that drives it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum GpuChoice {
    /// wgpu's best adapter.
    Best,
    /// wgpu's adapter with this number.
    Wgpu(usize),
    /// CUDA's card with this number.
    Cuda(usize),
}

impl DeviceChoice {
    pub(crate) fn parse(setting: &'static str, name: &str) -> Result<Self, UnknownChoice> {
        let numbered = name.split_once(':');
        match (name, numbered.map(|(api, index)| (api, index.parse()))) {
            ("cpu", _) => Ok(Self::Cpu),
            ("gpu", _) => Ok(Self::Gpu(GpuChoice::Best)),
            ("cuda", _) => Ok(Self::Gpu(GpuChoice::Cuda(0))),
            (_, Some(("gpu", Ok(index)))) => Ok(Self::Gpu(GpuChoice::Wgpu(index))),
            (_, Some(("cuda", Ok(index)))) => Ok(Self::Gpu(GpuChoice::Cuda(index))),
            _ => Err(UnknownChoice {
                setting,
                name: name.into(),
                choices: vec!["cpu", "gpu", "gpu:N", "cuda", "cuda:N"],
            }),
        }
    }
}
