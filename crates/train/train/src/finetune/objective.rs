//! The objectives of a run: a model's logits with a cross-entropy loss, for training and for
//! validation.

use std::collections::BTreeMap;

use schwann_architectures::training::TrainableModel;
use schwann_decompose::loss::cross_entropy;
use schwann_decompose::reduce::{arg_extreme, sum};
use schwann_ir::ops::{Comparison, Reduction};
use schwann_ir::{Builder, DType, Graph, Module, Name, Sizes, Symbol, Type, TypeError, Variable};
use schwann_runtime::ExecutionContext;

use super::RunConfig;
use crate::error::ensure;
use crate::{Error, Estimate, Mesh, Objective, TrainingConfig};

/// The label of a padding position, which the loss ignores.
pub(super) const IGNORED: i64 = -100;
/// The input that holds the labels.
pub(super) const LABELS: &str = "labels";

/// An objective, with the names of the inputs that a batch must supply.
pub(super) struct ModelObjective {
    pub objective: Objective,
    pub inputs: Vec<Name>,
}

impl ModelObjective {
    /// The objective that trains the weights of `model` that are not frozen.
    pub fn for_training(
        model: &Graph,
        config: &RunConfig,
        context: &ExecutionContext,
    ) -> Result<Self, Error> {
        let hyperparameters = &config.hyperparameters;
        let config = TrainingConfig {
            groups: param_groups(&model.variables(), &hyperparameters.freeze)?,
            format: hyperparameters.auto_cast_type,
            max_grad_norm: hyperparameters.max_grad_norm,
            checkpointing: config.checkpointing,
            samples_gradients: true,
            mesh: config.mesh.clone(),
        };
        Self::new(with_loss(model, false)?, config, context)
    }

    /// The objective that evaluates `model` in `float32`. See [`with_loss`] for `counts_correct`.
    pub fn for_validation(
        model: &Graph,
        counts_correct: bool,
        mesh: &Mesh,
        context: &ExecutionContext,
    ) -> Result<Self, Error> {
        let config = TrainingConfig {
            mesh: mesh.clone(),
            ..TrainingConfig::default()
        };
        Self::new(with_loss(model, counts_correct)?, config, context)
    }

    fn new(
        graph: Graph,
        config: TrainingConfig,
        context: &ExecutionContext,
    ) -> Result<Self, Error> {
        let inputs = graph
            .inputs()
            .iter()
            .map(|port| port.name.clone())
            .collect();
        let module = Module {
            graph,
            ..Module::default()
        };
        Ok(Self {
            objective: Objective::new(module, config, context.clone())?,
            inputs,
        })
    }
}

/// The weights to train, each with its index in
/// [`Hyperparameters::groups`](super::Hyperparameters::groups).
fn param_groups(weights: &[Variable], freeze: &[String]) -> Result<BTreeMap<Name, usize>, Error> {
    for prefix in freeze {
        ensure!(
            weights.iter().any(|weight| weight.name.starts_with(prefix)),
            "the name of no weight begins with `{prefix}`; they are like `{}`",
            weights[weights.len() / 2].name
        );
    }
    let mut groups = BTreeMap::new();
    for weight in weights {
        let is_buffer = weight.update.is_some();
        let is_frozen = freeze.iter().any(|prefix| weight.name.starts_with(prefix));
        if !is_buffer && !is_frozen {
            let decays = weight.ty.rank() >= 2;
            groups.insert(weight.name.clone(), if decays { 0 } else { 1 });
        }
    }
    ensure!(!groups.is_empty(), "all weights are frozen");
    Ok(groups)
}

/// `model` with an input for the labels, and the mean cross-entropy in place of its logits. If it
/// `counts_correct`, the second output is the number of rows whose largest logit is that of the
/// label.
fn with_loss(model: &Graph, counts_correct: bool) -> Result<Graph, TypeError> {
    let builder = Builder::new();
    let outputs = model.inline(&builder, &model.declare_inputs(&builder))?;
    let (logits, updates): (Vec<_>, Vec<_>) = model
        .outputs()
        .iter()
        .zip(outputs)
        .partition(|(port, _)| &*port.name == "logits");
    let logits = logits[0].1;
    builder.set_origin("loss");
    let labels = builder.input(LABELS, Type::new(DType::I64, [logits.dim(0)]));
    let losses = cross_entropy(logits, labels, IGNORED);
    builder.output("loss", sum(losses.each, &[0]) / sum(losses.counts(), &[0]));
    if counts_correct {
        let predicted = arg_extreme(logits, 1, Reduction::Max, false).reshape(&labels.shape());
        let is_correct = predicted.compare(Comparison::Equal, labels);
        builder.output("correct", sum(is_correct.cast(DType::F32), &[0]));
    }
    for (port, update) in updates {
        builder.output(port.name.clone(), update);
    }
    builder.finish()
}

/// What an update of a language model costs one rank, if that rank's own batches have the
/// configured batch size and `length` tokens in each row.
pub fn estimate(
    model: &TrainableModel,
    config: &RunConfig,
    length: usize,
    context: &ExecutionContext,
) -> Result<Estimate, Error> {
    let hyperparameters = &config.hyperparameters;
    let training = ModelObjective::for_training(&model.training_graph()?, config, context)?;
    let mut sizes = Sizes::default();
    sizes.set(&Symbol::new("batch"), hyperparameters.batch_size as i64);
    sizes.set(&Symbol::new("length"), length as i64);
    let groups = hyperparameters.groups(1, 1);
    training
        .objective
        .estimate(&sizes, hyperparameters.accumulation, &groups)
}
