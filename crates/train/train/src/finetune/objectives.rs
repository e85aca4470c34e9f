//! What is trained of a checkpoint, and how.

use crate::{Estimate, Mesh, Objective, TrainingConfig};
use schwann_architectures::training::TrainableModel;
use schwann_compiler::Format;
use schwann_ir::{Graph, Name, Sizes, Symbol, Variable};
use schwann_runtime::ExecutionContext;

use crate::finetune::{Error, Settings, ensure, loss};

/// What changes the cost of a run, and its result only by rounding.
#[derive(Clone, Default)]
pub struct Execution {
    /// Whether most activations are computed again rather than kept.
    pub recomputes: bool,
    /// Who else takes part.
    pub mesh: Mesh,
}

/// An objective, with the names of its inputs.
pub(crate) struct Goal {
    pub objective: Objective,
    pub inputs: Vec<Name>,
}

impl Goal {
    pub fn learning(
        model: &Graph,
        settings: &Settings,
        execution: &Execution,
        host: &ExecutionContext,
    ) -> Result<Self, Error> {
        let weights = model.variables();
        for prefix in &settings.freeze {
            let matches = weights.iter().any(|weight| weight.name.starts_with(prefix));
            let example = &weights[weights.len() / 2].name;
            ensure!(
                matches,
                "the name of no weight begins with `{prefix}`; they are like `{example}`"
            );
        }
        let is_trained = |weight: &&Variable| {
            weight.update.is_none()
                && !settings
                    .freeze
                    .iter()
                    .any(|prefix| weight.name.starts_with(prefix))
        };
        let groups = weights
            .iter()
            .filter(is_trained)
            .map(|weight| (weight.name.clone(), usize::from(weight.ty.rank() < 2)));
        let format = Format::from_name(settings.auto_cast_type).unwrap_or_default();
        let Execution { recomputes, mesh } = execution.clone();
        let recipe = TrainingConfig {
            groups: groups.collect(),
            format,
            clip: settings.max_grad_norm,
            recomputes,
            samples: true,
            mesh,
        };
        ensure!(!recipe.groups.is_empty(), "all weights are frozen");
        Self::new(model, false, recipe, host)
    }

    pub fn validating(
        model: &Graph,
        counts_hits: bool,
        mesh: &Mesh,
        host: &ExecutionContext,
    ) -> Result<Self, Error> {
        Self::new(
            model,
            counts_hits,
            TrainingConfig {
                mesh: mesh.clone(),
                ..TrainingConfig::default()
            },
            host,
        )
    }

    fn new(
        model: &Graph,
        counts_hits: bool,
        recipe: TrainingConfig,
        host: &ExecutionContext,
    ) -> Result<Self, Error> {
        let module = loss::objective(model, counts_hits).map_err(crate::Error::from)?;
        let inputs = module
            .graph
            .inputs()
            .iter()
            .map(|port| port.name.clone())
            .collect();
        Ok(Self {
            objective: Objective::new(module, recipe, host.clone())?,
            inputs,
        })
    }
}

/// What an update of a language model costs one rank, if its own batches have the size that
/// `settings` give and this `length`.
pub fn estimate(
    trainee: &TrainableModel,
    settings: &Settings,
    length: usize,
    execution: &Execution,
    host: &ExecutionContext,
) -> Result<Estimate, Error> {
    let goal = Goal::learning(&trainee.graph(true)?, settings, execution, host)?;
    let mut sizes = Sizes::default();
    for (name, size) in [("batch", settings.batch_size), ("length", length)] {
        sizes.set(&Symbol::new(name), size as i64);
    }
    Ok(goal
        .objective
        .estimate(&sizes, settings.accumulation, &settings.groups(1, 1))?)
}
