//! The arguments that say where and how a model runs, and change nothing of what is compiled.

use std::num::NonZeroUsize;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{ArgAction, Args};
use schwann::{Description, OptionGroup, OptionSpec, OptionType, OptionValue, Options};

use crate::UsageError;
use crate::flags::{Flags, Selection};

/// `--threads` also counts for compiling, and `--timeout` means something else to the server, so
/// those two are selected elsewhere.
struct Running;

impl Selection for Running {
    const HEADING: Option<&str> = Some("Running");

    fn includes(spec: &OptionSpec) -> bool {
        matches!(spec.group, OptionGroup::Placement | OptionGroup::Run)
            && !matches!(spec.name, "threads" | "timeout")
    }
}

// The server takes `--cores` once for each model.
#[derive(Args)]
#[command(mut_arg("cores", |cores| cores.action(ArgAction::Append)))]
pub struct RunningArguments {
    #[command(flatten)]
    flags: Flags<Running>,
}

impl RunningArguments {
    /// Sets the options of the model at `index`, of the `count` that the command opens.
    pub fn add_to(&self, options: Options, index: usize, count: usize) -> Result<Options> {
        let options = self.flags.add_to(options)?;
        let cores: Vec<_> = self.flags.values("cores").collect();
        if cores.len() <= 1 {
            return Ok(options);
        }
        ensure!(
            cores.len() == count,
            UsageError("give `--cores` once, or once for each model".into())
        );
        Ok(options.set("cores", cores[index].clone())?)
    }

    /// Whether the model is split among several tensor-parallel ranks.
    pub fn has_ranks(&self) -> bool {
        let mut degrees = self.flags.values("tp_degree");
        matches!(degrees.next(), Some(OptionValue::Integer(2..)))
    }
}

/// The fields of a report that say where `model` runs: each group of cores that it is kept to, and
/// its number of ranks.
pub fn fields(model: &Description) -> Vec<(&'static str, String)> {
    let mut fields = Vec::new();
    for (index, cores) in model.cores.iter().enumerate() {
        let mut line = cores.clone();
        if model.replicas > 1 {
            line += &format!(", replica {}", index / model.stages);
        }
        if model.stages > 1 {
            line += &format!(", stage {}", index % model.stages);
        }
        fields.push(("cores", line));
    }
    if model.tp_degree > 1 {
        fields.push(("ranks", model.tp_degree.to_string()));
    }
    fields
}

/// Reads a time as the library's options do.
pub fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    match OptionType::Seconds.parse(text)? {
        OptionValue::Seconds(time) => Ok(time),
        other => unreachable!("seconds were parsed as {other:?}"),
    }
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
