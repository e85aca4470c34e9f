//! Publishes a model's identity, memory and runs for `schwann ls`, `top` and `monitor`.

use std::collections::HashMap;
use std::path::Path;
use std::time::Instant;

use schwann_compiler::{Format, WeightFormat};
use schwann_plan::Location;
use schwann_runtime::Store;
use schwann_runtime::counters::{MemoryCategory, ModelInfo, RunStatus};
use schwann_runtime::topology::Cores;

use crate::{Error, ErrorKind, Model};

impl Model {
    /// Starts the model's counters. What ran while it was compiled does not count.
    pub(crate) fn published(self, path: Option<&Path>) -> Self {
        let context = &self.context;
        let definition = &self.definition;
        context.meter.publish(ModelInfo {
            name: path.map_or("(from memory)".into(), name_of),
            precision: match (definition.weights, definition.precision.weighted) {
                (WeightFormat::F32, Format::Auto) => "auto-cast".into(),
                (WeightFormat::F32, format) => format.name().into(),
                (weights, _) => format!("{} weights", weights.name()),
            },
            device: context.device_name(),
            isa: context.machine.isa_name(),
            threads: context.threads(),
            cores: Cores::from_iter(
                context
                    .placement
                    .groups()
                    .into_iter()
                    .flat_map(|cores| cores.to_vec()),
            )
            .to_string(),
        });
        let mut weights = context.meter.charge(MemoryCategory::Weights);
        weights.raise_to(self.resident_weight_bytes());
        let plan = self.usual.executable.plan();
        let mut on_gpu = context.meter.charge(MemoryCategory::Gpu);
        on_gpu.raise_to(Store::bytes_read_at(plan, Location::Device).total());
        Self {
            _weights: vec![weights, on_gpu],
            ..self
        }
    }

    fn resident_weight_bytes(&self) -> usize {
        // Of a mapped file, only what runs read is in memory.
        if self.provenance.is_some() || self.cached.as_ref().is_some_and(|entry| entry.hit) {
            return Store::bytes_read_at(self.usual.executable.plan(), Location::Host).total();
        }
        // A packed copy may stand in for a weight.
        let table = self.store().table;
        let buffers = table
            .weights
            .values()
            .map(|weight| weight.tensor.bytes())
            .chain(table.prepared.values());
        buffers
            .map(|bytes| (bytes.as_ptr(), bytes.len()))
            .collect::<HashMap<_, _>>()
            .values()
            .sum()
    }

    /// Counts a run that was asked for at `start`.
    pub(crate) fn count<T>(&self, start: Instant, outcome: &Result<T, Error>) {
        let status = match outcome.as_ref().map_err(Error::kind) {
            Ok(_) => RunStatus::Completed,
            Err(ErrorKind::Input) => RunStatus::IncorrectInput,
            Err(ErrorKind::Timeout) => RunStatus::TimedOut,
            Err(ErrorKind::NotANumber) => RunStatus::NumericalError,
            Err(_) => RunStatus::Failed,
        };
        self.context.meter.ran(status, start.elapsed());
    }
}

/// The name to show for the model at `path`: its hub id if it is in the hub's cache, or else the
/// last part of the path that is more telling than `model` or `onnx`.
fn name_of(path: &Path) -> String {
    let path = std::path::absolute(path).unwrap_or_else(|_| path.into());
    let mut parts: Vec<_> = path
        .iter()
        .rev()
        .map(|part| part.to_string_lossy())
        .collect();
    if let Some(id) = parts.iter().find_map(|part| part.strip_prefix("models--")) {
        return id.replacen("--", "/", 1);
    }
    if let Some(stem) = path.file_stem().filter(|_| !path.is_dir()) {
        parts[0] = stem.to_string_lossy();
    }
    let is_telling = |part: &str| !["model", "onnx", "/"].contains(&part);
    let name = parts.into_iter().find(|part| is_telling(part));
    name.map_or_else(|| "model".into(), Into::into)
}
