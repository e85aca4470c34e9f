//! The arguments that say where and how a model runs, and change nothing of what is compiled.

use std::num::NonZeroUsize;

use anyhow::{Result, ensure};
use clap::Args;
use schwann::internal::parse_cores;
pub use schwann::internal::parse_seconds;
use schwann::{Description, Options};
use schwann_runtime::topology::Cores;

use crate::UsageError;

pub const DEVICE_HELP: &str =
    "Where it runs: cpu, gpu, or gpu:N as `schwann ls` numbers them [default: cpu]";

#[derive(Args)]
#[command(next_help_heading = "Running")]
pub struct RunningArguments {
    #[arg(long, help = DEVICE_HELP)]
    device: Option<String>,
    /// Keep to these of the process's cores, which count from 0, such as 0-3,6
    #[arg(long, value_name = "LIST", value_parser = parse_cores)]
    cores: Vec<Cores>,
    /// Divide the cores among replicas, which share the weights and the rows of a batch
    #[arg(long, value_name = "N")]
    replicas: Option<usize>,
    /// Divide each replica into the stages of a pipeline
    #[arg(long, value_name = "N")]
    stages: Option<usize>,
    /// Split each layer among this many ranks: groups of cores, or the processes of an MPI job
    #[arg(long, value_name = "N")]
    pub tp_degree: Option<usize>,
    /// Let a model that was exported for a fixed batch take any number of rows
    #[arg(long)]
    dynamic_batch: bool,
    /// Fail on NaN in an output, and name the first step that gave one
    #[arg(long)]
    check_nan: bool,
}

impl RunningArguments {
    /// For the model at `place` among `count`.
    pub fn add_to(&self, mut options: Options, place: usize, count: usize) -> Result<Options> {
        let is_clear = self.cores.len() <= 1 || self.cores.len() == count;
        ensure!(
            is_clear,
            UsageError("give `--cores` once, or once for each model".into())
        );
        if let Some(cores) = self.cores.get(place).or(self.cores.first()) {
            options = options.cores(cores.iter().copied());
        }
        options = self.device.iter().fold(options, Options::device);
        options = self.replicas.into_iter().fold(options, Options::replicas);
        options = self.stages.into_iter().fold(options, Options::stages);
        options = self.tp_degree.into_iter().fold(options, Options::tp_degree);
        Ok(options
            .dynamic_batch(self.dynamic_batch)
            .check_nan(self.check_nan))
    }
}

/// A line for each group of cores, if the model is kept to some.
pub fn fields(model: &Description) -> Vec<(&'static str, String)> {
    let line = |(place, cores): (usize, &String)| {
        let replica = (model.replicas > 1).then(|| format!(", replica {}", place / model.stages));
        let stage = (model.stages > 1).then(|| format!(", stage {}", place % model.stages));
        (
            "cores",
            format!(
                "{cores}{}{}",
                replica.unwrap_or_default(),
                stage.unwrap_or_default()
            ),
        )
    };
    let ranks = (model.tp_degree > 1).then(|| ("ranks", model.tp_degree.to_string()));
    model
        .cores
        .iter()
        .enumerate()
        .map(line)
        .chain(ranks)
        .collect()
}

pub fn parse_positive(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|number: &f64| *number > 0.0 && number.is_finite())
        .ok_or("give a positive number")
}

pub fn parse_count(text: &str) -> Result<NonZeroUsize, &'static str> {
    text.parse().map_err(|_| "give a whole number from 1")
}
