//! The cost of training a language model, from its config alone.

use std::path::Path;

use schwann_architectures::training::{TrainableModel, TrainingTask};
use schwann_train::finetune::{self, Hyperparameters, RunConfig};

use super::error::{TrainError, failed, invalid_option};
use super::{Estimate, Parallelism};
use crate::hub::{self, Purpose};
use crate::{Error, Options};

const MAX_RANKS: usize = 1 << 16;

/// The size of one update of a language model.
#[derive(Clone, Copy, Debug)]
pub struct Workload {
    /// The sequences in a batch of one data-parallel rank.
    pub batch_size: usize,
    /// The tokens in each sequence.
    pub length: usize,
    /// The batches in the update.
    pub accumulation: usize,
    /// Whether most activations are recomputed in the backward pass rather than kept.
    pub checkpointing: bool,
}

/// Estimates what an update with AdamW in `float32` costs in each pipeline stage, on the stage's
/// first rank, which has the largest shard.
///
/// `model` is the `config.json` of a language model, its folder, or its hub id. No weights are
/// downloaded, and no ranks are started.
pub fn estimate(
    model: impl AsRef<Path>,
    workload: Workload,
    parallelism: &Parallelism,
) -> Result<Vec<Estimate>, Error> {
    let path = hub::resolve(model, Purpose::Config)?.path;
    let config_file = if path.is_dir() {
        path.join("config.json")
    } else {
        path
    };
    let model = TrainableModel::open(&config_file, None).map_err(failed)?;
    if model.task != TrainingTask::CausalLm {
        return Err(TrainError::NotLanguage.into());
    }
    let ranks = parallelism.ranks();
    if [
        workload.batch_size,
        workload.length,
        workload.accumulation,
        ranks,
    ]
    .contains(&0)
    {
        return Err(invalid_option("sizes and degrees must be at least 1"));
    }
    if ranks > MAX_RANKS {
        return Err(invalid_option("that is too many ranks"));
    }
    let context = Options::new().context()?;
    let mut stages = Vec::new();
    for rank in (0..ranks).step_by(ranks / parallelism.pp_degree) {
        let config = RunConfig {
            hyperparameters: Hyperparameters {
                batch_size: workload.batch_size,
                accumulation: workload.accumulation,
                ..Hyperparameters::default()
            },
            checkpointing: workload.checkpointing,
            mesh: parallelism.mesh(rank, ranks)?,
        };
        stages
            .push(finetune::estimate(&model, &config, workload.length, &context).map_err(failed)?);
    }
    Ok(stages)
}
