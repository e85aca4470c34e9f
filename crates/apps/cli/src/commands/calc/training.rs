//! `schwann calc --train`.

use std::num::NonZeroUsize;
use std::path::Path;

use anyhow::{Result, ensure};
use schwann::Options;
use schwann_architectures::training::{Subject, TrainableModel};
use schwann_runtime::ExecutionContext;
use schwann_train::Estimate;
use schwann_train::finetune::{Execution, Method, Schedule, Settings, estimate};
use serde::Serialize;

use super::Calc;
use crate::UsageError;
use crate::table::{self, Align};

/// The first rank of a stage, which has the largest share.
#[derive(Serialize)]
struct Stage {
    weight_bytes: usize,
    optimizer_bytes: usize,
    /// Gradients and activations.
    work_bytes: usize,
    total_bytes: usize,
    /// In each update.
    sent_bytes: usize,
    fits: Option<bool>,
}

impl Calc {
    pub(super) fn training(&self, config: &Path) -> Result<Vec<String>> {
        let one = |given: &[NonZeroUsize], usual: usize| {
            ensure!(
                given.len() < 2,
                UsageError("`--train` takes one batch size and one length".into())
            );
            Ok(given.first().map_or(usual, |own| own.get()))
        };
        let batch_size = one(&self.batch_size, 1)?;
        let length = one(&self.length, 2048)?;
        let trainee = TrainableModel::open(config, None)?;
        ensure!(
            trainee.subject == Subject::Language,
            "this is not a language model"
        );
        let settings = Settings {
            epochs: 1,
            batch_size,
            accumulation: self.accumulation.get(),
            optimizer: Method::AdamW,
            learning_rate: 1.0,
            schedule: Schedule::Constant,
            warmup: 0,
            weight_decay: 0.01,
            max_grad_norm: Some(1.0),
            freeze: Vec::new(),
            seed: 0,
            auto_cast_type: "f32",
        };
        let ranks = self.parallel.ranks();
        let host: ExecutionContext = schwann::internal::training::host(&Options::new())?;
        ensure!(
            ranks <= 1 << 16,
            UsageError("that is too many ranks".into())
        );
        let stages = (0..ranks)
            .step_by(ranks / self.parallel.pp_degree)
            .map(|rank| {
                let execution = Execution {
                    recomputes: self.checkpointing,
                    mesh: self.parallel.mesh(rank, ranks)?,
                };
                let Estimate {
                    weights,
                    optimizer,
                    work,
                    sent,
                } = estimate(&trainee, &settings, length, &execution, &host)?;
                let total_bytes = weights + optimizer + work;
                let fits = self.memory.map(|memory| total_bytes as u64 <= memory);
                Ok(Stage {
                    weight_bytes: weights,
                    optimizer_bytes: optimizer,
                    work_bytes: work,
                    total_bytes,
                    sent_bytes: sent,
                    fits,
                })
            });
        let stages = stages.collect::<Result<Vec<_>>>()?;
        if self.json {
            return table::json(
                &serde_json::json!({ "ranks": ranks, "batch": batch_size, "length": length, "stages": stages }),
            );
        }

        let each = format!(
            "{} of {batch_size} x {length} tokens on each data-parallel rank",
            table::count(settings.accumulation, "run")
        );
        let facts = table::fields([
            ("ranks", format!("{ranks}; the bytes are those of one")),
            ("update", each),
        ]);
        let heading = [
            "stage",
            "weights",
            "optimizer",
            "work",
            "together",
            "sent",
            "",
        ]
        .map(String::from);
        let rows = stages.iter().enumerate().map(|(place, own)| {
            let [weights, optimizer, work, total, sent] = [
                own.weight_bytes,
                own.optimizer_bytes,
                own.work_bytes,
                own.total_bytes,
                own.sent_bytes,
            ]
            .map(|bytes| table::bytes(bytes as u64));
            [
                place.to_string(),
                weights,
                optimizer,
                work,
                total,
                sent,
                if own.fits == Some(false) {
                    "does not fit"
                } else {
                    ""
                }
                .into(),
            ]
        });
        Ok([
            facts,
            table::columns([Align::Right; 7], [heading].into_iter().chain(rows)),
        ]
        .join(&String::new()))
    }
}
