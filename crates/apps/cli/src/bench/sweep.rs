//! The settings that a parameter sweep tries.

use anyhow::{Result, ensure};
use schwann::Options;

use crate::UsageError;

const PRECISIONS: [&str; 8] = [
    "f32", "auto", "bf16", "fp16", "tf32", "fp8_e4m3", "int16", "int8",
];

/// One `--sweep`.
#[derive(Clone)]
pub enum Axis {
    Precision(Vec<String>),
    Count(Parameter, Vec<usize>),
}

/// A number that can be varied without compiling again.
#[derive(Clone, Copy)]
pub enum Parameter {
    Threads,
    Replicas,
    Stages,
    Workers,
    Batch,
    Context,
    Clients,
}

impl Parameter {
    const ALL: [Self; 7] = [
        Self::Threads,
        Self::Replicas,
        Self::Stages,
        Self::Workers,
        Self::Batch,
        Self::Context,
        Self::Clients,
    ];

    fn name(self) -> &'static str {
        match self {
            Self::Threads => "threads",
            Self::Replicas => "replicas",
            Self::Stages => "stages",
            Self::Workers => "workers",
            Self::Batch => "batch",
            Self::Context => "context",
            Self::Clients => "clients",
        }
    }

    fn applies(self, is_language_model: bool) -> bool {
        match self {
            Self::Threads => true,
            Self::Replicas | Self::Stages | Self::Workers | Self::Batch => !is_language_model,
            Self::Context | Self::Clients => is_language_model,
        }
    }
}

/// One combination of the parameters. What is absent stays as the other options have it.
#[derive(Clone, Copy, Default)]
pub struct Setting {
    threads: Option<usize>,
    replicas: Option<usize>,
    stages: Option<usize>,
    pub workers: Option<usize>,
    pub batch: Option<usize>,
    pub context: Option<usize>,
    pub clients: Option<usize>,
}

/// All combinations of some axes.
pub struct Sweep {
    /// The options of each precision.
    pub compilations: Vec<Options>,
    /// The settings to try in each precision.
    pub settings: Vec<Setting>,
}

pub fn parse_axis(text: &str) -> Result<Axis, String> {
    let (name, values) = text.split_once('=').unwrap_or((text, ""));
    let values: Vec<&str> = values.split(',').map(str::trim).collect();
    if name == "precision" {
        if !values.iter().all(|value| PRECISIONS.contains(value)) {
            return Err(format!("choose among {}", PRECISIONS.join(", ")));
        }
        return Ok(Axis::Precision(
            values.into_iter().map(String::from).collect(),
        ));
    }
    let parameter = Parameter::ALL.into_iter().find(|own| own.name() == name);
    let counts = values
        .iter()
        .map(|value| value.parse().ok().filter(|&count| count > 0))
        .collect();
    match (parameter, counts) {
        (Some(parameter), Some(counts)) => Ok(Axis::Count(parameter, counts)),
        _ => Err(format!(
            "write NAME=1,2,4 for one of {}; or precision=f32,int8",
            Parameter::ALL.map(Parameter::name).join(", ")
        )),
    }
}

impl Sweep {
    /// Varies `options` along the `axes`, of which the last changes fastest.
    pub fn new(axes: &[Axis], options: Options) -> Result<Self> {
        let mut sweep = Self {
            compilations: vec![options.clone()],
            settings: vec![Setting::default()],
        };
        let mut seen = Vec::new();
        for axis in axes {
            let name = match axis {
                Axis::Precision(names) => {
                    let compilations = names.iter().map(|name| with_precision(&options, name));
                    sweep.compilations = compilations.collect();
                    "precision"
                }
                Axis::Count(parameter, counts) => {
                    sweep.vary(*parameter, counts);
                    parameter.name()
                }
            };
            ensure!(
                !seen.contains(&name),
                UsageError(format!("`--sweep` has `{name}` twice"))
            );
            seen.push(name);
        }
        Ok(sweep)
    }

    /// Fails if an axis means nothing for this kind of model.
    pub fn check(&self, is_language_model: bool) -> Result<()> {
        let mut setting = self.settings[0];
        let (own, others): (Vec<_>, Vec<_>) = Parameter::ALL
            .into_iter()
            .partition(|parameter| parameter.applies(is_language_model));
        let choices: Vec<_> = own.into_iter().map(Parameter::name).collect();
        for parameter in others {
            ensure!(
                setting.value_mut(parameter).is_none(),
                UsageError(format!(
                    "this model has no `{}` to sweep; choose among {} and precision",
                    parameter.name(),
                    choices.join(", ")
                ))
            );
        }
        Ok(())
    }

    fn vary(&mut self, parameter: Parameter, counts: &[usize]) {
        for mut setting in std::mem::take(&mut self.settings) {
            for &count in counts {
                *setting.value_mut(parameter) = Some(count);
                self.settings.push(setting);
            }
        }
    }
}

fn with_precision(options: &Options, name: &str) -> Options {
    match name {
        "f32" => options.clone().auto_cast("none"),
        _ => options.clone().auto_cast_type(name),
    }
}

impl Setting {
    fn value_mut(&mut self, parameter: Parameter) -> &mut Option<usize> {
        match parameter {
            Parameter::Threads => &mut self.threads,
            Parameter::Replicas => &mut self.replicas,
            Parameter::Stages => &mut self.stages,
            Parameter::Workers => &mut self.workers,
            Parameter::Batch => &mut self.batch,
            Parameter::Context => &mut self.context,
            Parameter::Clients => &mut self.clients,
        }
    }

    pub fn add_to(self, mut options: Options) -> Options {
        if let Some(threads) = self.threads {
            options = options.threads(threads);
        }
        if let Some(replicas) = self.replicas {
            options = options.replicas(replicas);
        }
        if let Some(stages) = self.stages {
            options = options.stages(stages);
        }
        options
    }

    /// The parameters that are set, such as `threads=2 batch=8`.
    pub fn label(mut self) -> String {
        let mut words = Vec::new();
        for parameter in Parameter::ALL {
            if let Some(count) = self.value_mut(parameter) {
                words.push(format!("{}={count}", parameter.name()));
            }
        }
        words.join(" ")
    }
}
