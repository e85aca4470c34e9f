//! `schwann calc --train`.

use std::num::NonZeroUsize;
use std::path::Path;

use anyhow::{Result, ensure};
use schwann::train::{self, Estimate, Workload};
use serde::Serialize;

use super::Calc;
use crate::UsageError;
use crate::table::{self, Align};

/// The cost of an update on the first rank of a pipeline stage, which has the largest shard.
#[derive(Serialize)]
struct Stage {
    weight_bytes: usize,
    optimizer_bytes: usize,
    /// Gradients and activations.
    work_bytes: usize,
    total_bytes: usize,
    /// What the rank sends in each update.
    sent_bytes: usize,
    fits: Option<bool>,
}

impl Stage {
    /// `memory` is what a rank has, if the user has said.
    fn new(estimate: Estimate, memory: Option<u64>) -> Self {
        let total_bytes = estimate.weights + estimate.optimizer + estimate.work;
        Self {
            weight_bytes: estimate.weights,
            optimizer_bytes: estimate.optimizer,
            work_bytes: estimate.work,
            total_bytes,
            sent_bytes: estimate.sent,
            fits: memory.map(|memory| total_bytes as u64 <= memory),
        }
    }

    fn row(&self, index: usize) -> [String; 7] {
        let bytes = |bytes: usize| table::bytes(bytes as u64);
        let verdict = match self.fits {
            Some(false) => "does not fit",
            _ => "",
        };
        [
            index.to_string(),
            bytes(self.weight_bytes),
            bytes(self.optimizer_bytes),
            bytes(self.work_bytes),
            bytes(self.total_bytes),
            bytes(self.sent_bytes),
            verdict.into(),
        ]
    }
}

/// The only value of a list argument, or else `default`.
fn single(given: &[NonZeroUsize], default: usize) -> Result<usize> {
    ensure!(
        given.len() < 2,
        UsageError("`--train` takes one batch size and one length".into())
    );
    Ok(given.first().map_or(default, |value| value.get()))
}

impl Calc {
    pub(super) fn training(&self, config: &Path) -> Result<Vec<String>> {
        let batch_size = single(&self.batch_size, 1)?;
        let length = single(&self.length, 2048)?;
        let workload = Workload {
            batch_size,
            length,
            accumulation: self.accumulation.get(),
            checkpointing: self.checkpointing,
        };
        let ranks = self.parallel.ranks();
        let mut stages = Vec::new();
        for estimate in train::estimate(config, workload, &self.parallel.parallelism())? {
            stages.push(Stage::new(estimate, self.memory));
        }
        if self.json {
            return table::json(&serde_json::json!({
                "ranks": ranks,
                "batch": batch_size,
                "length": length,
                "stages": stages,
            }));
        }

        let runs = table::count(workload.accumulation, "run");
        let update = format!("{runs} of {batch_size} x {length} tokens on each data-parallel rank");
        let mut lines = table::fields([
            ("ranks", format!("{ranks}; the bytes are those of one")),
            ("update", update),
        ]);
        let heading = [
            "stage",
            "weights",
            "optimizer",
            "work",
            "together",
            "sent",
            "",
        ];
        let mut rows = vec![heading.map(String::from)];
        for (index, stage) in stages.iter().enumerate() {
            rows.push(stage.row(index));
        }
        lines.push(String::new());
        lines.extend(table::columns([Align::Right; 7], rows));
        Ok(lines)
    }
}
