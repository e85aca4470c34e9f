//! What is trained of a checkpoint, and how.

use schwann_compiler::Format;
use schwann_ir::{Graph, Name, Sizes, Symbol, Variable};
use schwann_architectures::training::Trainee;
use schwann_runtime::Host;
use crate::{Estimate, Mesh, Objective, Recipe};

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
    pub fn learning(model: &Graph, settings: &Settings, execution: &Execution, host: &Host) -> Result<Self, Error> {
        let weights = model.variables();
        for prefix in &settings.freeze {
            let (matches, example) =
                (weights.iter().any(|weight| weight.name.starts_with(prefix)), &weights[weights.len() / 2].name);
            ensure!(matches, "the name of no weight begins with `{prefix}`; they are like `{example}`");
        }
        let is_trained = |weight: &&Variable| {
            weight.update.is_none() && !settings.freeze.iter().any(|prefix| weight.name.starts_with(prefix))
        };
        let groups =
            weights.iter().filter(is_trained).map(|weight| (weight.name.clone(), usize::from(weight.ty.rank() < 2)));
        let (format, Execution { recomputes, mesh }) =
            (Format::from_name(settings.auto_cast_type).unwrap_or_default(), execution.clone());
        let recipe =
            Recipe { groups: groups.collect(), format, clip: settings.max_grad_norm, recomputes, samples: true, mesh };
        ensure!(!recipe.groups.is_empty(), "all weights are frozen");
        Self::new(model, false, recipe, host)
    }

    pub fn validating(model: &Graph, counts_hits: bool, mesh: &Mesh, host: &Host) -> Result<Self, Error> {
        Self::new(model, counts_hits, Recipe { mesh: mesh.clone(), ..Recipe::default() }, host)
    }

    fn new(model: &Graph, counts_hits: bool, recipe: Recipe, host: &Host) -> Result<Self, Error> {
        let module = loss::objective(model, counts_hits).map_err(crate::Error::from)?;
        let inputs = module.graph.inputs().iter().map(|port| port.name.clone()).collect();
        Ok(Self { objective: Objective::new(module, recipe, host.clone())?, inputs })
    }
}

/// What an update of a language model costs one rank, if its own batches have the size that `settings` give and this `length`.
pub fn estimate(
    trainee: &Trainee,
    settings: &Settings,
    length: usize,
    execution: &Execution,
    host: &Host,
) -> Result<Estimate, Error> {
    let (goal, mut sizes) = (Goal::learning(&trainee.graph(true)?, settings, execution, host)?, Sizes::default());
    [("batch", settings.batch_size), ("length", length)]
        .into_iter()
        .for_each(|(name, size)| sizes.set(&Symbol::new(name), size as i64));
    Ok(goal.objective.estimate(&sizes, settings.accumulation, &settings.groups(1, 1))?)
}
