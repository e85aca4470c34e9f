//! What a model tells `schwann top` and its kin.

use std::collections::HashMap;
use std::path::Path;
use std::time::Instant;

use schwann_compiler::{Format, WeightFormat};
use schwann_runtime::Store;
use schwann_runtime::counters::{MemoryCategory, ModelInfo, RunStatus};
use schwann_runtime::topology::Cores;

use crate::{Error, ErrorKind, Model};

impl Model {
    /// Starts its counters. What ran while it was compiled does not count.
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
        Self {
            _weights: Some(weights),
            ..self
        }
    }

    fn resident_weight_bytes(&self) -> usize {
        // Of a mapped file, only what runs read is in memory.
        if self.provenance.is_some() || self.cached.as_ref().is_some_and(|entry| entry.hit) {
            return Store::bytes_read(self.usual.executable.plan()).iter().sum();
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

/// Its id if it is in the hub's cache, or else the last part of its path that says something.
fn name_of(path: &Path) -> String {
    let path = std::path::absolute(path).unwrap_or_else(|_| path.into());
    let parts = || path.iter().rev().map(|part| part.to_string_lossy());
    let id = parts().find_map(|part| Some(part.strip_prefix("models--")?.replacen("--", "/", 1)));
    let own = if path.is_dir() {
        path.file_name()
    } else {
        path.file_stem()
    }
    .unwrap_or_default()
    .to_string_lossy();
    let mut telling = [own]
        .into_iter()
        .chain(parts().skip(1))
        .filter(|part| !["model", "onnx", "/"].contains(&&**part));
    id.or_else(|| telling.next().map(Into::into))
        .unwrap_or_else(|| "model".into())
}
