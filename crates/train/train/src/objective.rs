//! A loss, with the steps that have been compiled for it.

use std::collections::{BTreeMap, HashMap};

use schwann_autodiff::BackwardPass;
use schwann_compiler::{Format, Precision, simplify};
use schwann_ir::{Builder, DType, Graph, Module, Name, Type, TypeError, Variable};
use schwann_plan::Plan;
use schwann_runtime::{Executable, ExecutionContext, Store};

use crate::shard::{ModelShard, VariableShard};
use crate::step::pipeline::{self, SplitStep};
use crate::step::{self, Phase};
use crate::{Error, Mesh};

/// How an objective is trained.
#[derive(Clone, Debug, Default)]
pub struct TrainingConfig {
    /// The variables to train, each with the index of its [`ParamGroup`](crate::ParamGroup).
    pub groups: BTreeMap<Name, usize>,
    /// The format that matmul operands are rounded to, in the forward and the backward pass.
    pub format: Format,
    /// The limit that the global gradient norm is clipped to.
    pub max_grad_norm: Option<f64>,
    /// Whether most activations are recomputed in the backward pass rather than kept.
    pub checkpointing: bool,
    /// Whether an update also returns a sample of each gradient.
    pub samples_gradients: bool,
    /// The ranks that take part. The execution context must belong to the same rank of that job.
    pub mesh: Mesh,
}

/// A graph whose first output is a loss. An output that has the name of a variable, such as a
/// running mean, is that variable's next value.
pub struct Objective {
    pub(crate) shard: ModelShard,
    pub(crate) config: TrainingConfig,
    pub(crate) context: ExecutionContext,
    /// The variables of the config's groups that the loss depends on, sorted by name.
    trained: Vec<Name>,
    /// The trained variables that this rank holds a shard of, sorted by name.
    pub(crate) parameters: Vec<Parameter>,
    /// Whether gradients pass through `float16`, in which small ones would vanish without loss
    /// scaling.
    pub(crate) scales_loss: bool,
    store: Store,
    compiled: HashMap<Phase, SplitStep<StepProgram>>,
}

/// This rank's shard of a trained variable.
pub(crate) struct Parameter {
    pub name: Name,
    pub ty: Type,
    /// The index of its parameter group.
    pub group: usize,
}

/// A compiled step, or one part of a [`SplitStep`].
pub(crate) struct StepProgram {
    pub executable: Executable,
    pub variables: Vec<Variable>,
    /// The names of the results of a run, which leave out the updates of variables.
    pub outputs: Vec<Name>,
}

impl Objective {
    /// Checks and shards `module`. Nothing is compiled before a step needs it. An objective whose
    /// config has no groups can only be evaluated.
    pub fn new(
        module: Module,
        config: TrainingConfig,
        context: ExecutionContext,
    ) -> Result<Self, Error> {
        let graph = simplify(&module.graph)?;
        let loss = graph.outputs().first().map(|port| graph.ty(port.value));
        if !loss.is_some_and(|loss| loss.dtype.is_float() && loss.count().is(1)) {
            return Err(Error::NoLoss(
                loss.map_or("nothing".into(), Type::to_string),
            ));
        }
        if config.format == Format::Int8 {
            return Err(Error::TooNarrow);
        }
        let trained = trained_variables(&graph, &config, &context)?;
        let has_f16 = graph
            .nodes()
            .iter()
            .flat_map(|node| &node.results)
            .any(|&value| graph.ty(value).dtype == DType::F16);
        let scales_loss = has_f16 || config.format == Format::Fp16;
        let store = Store::borrowing(module.weights);
        if config.mesh.count() > 1 {
            for Variable { name, ty, .. } in graph.variables() {
                if ty.dtype == DType::F64 && trained.contains(&name) {
                    return Err(Error::Invalid(TypeError(format!(
                        "ranks cannot sum the gradients of `{name}`, which is float64; make it float32"
                    ))));
                }
            }
        }
        let shard = ModelShard::new(&graph, &config.mesh)?;
        let mut parameters = Vec::new();
        for Variable { name, ty, .. } in shard.graph.variables() {
            if trained.binary_search(&name).is_ok() {
                let group = config.groups[&name];
                parameters.push(Parameter { name, ty, group });
            }
        }
        Ok(Self {
            shard,
            config,
            context,
            trained,
            parameters,
            scales_loss,
            store,
            compiled: HashMap::new(),
        })
    }

    /// The variables that steps update by their gradients, on any rank.
    pub fn trained(&self) -> impl Iterator<Item = &Name> {
        self.trained.iter()
    }

    /// The number of parameter groups that an update must have settings for.
    pub fn group_count(&self) -> usize {
        self.config
            .groups
            .values()
            .max()
            .map_or(0, |last| last.saturating_add(1))
    }

    /// What this rank holds of a weight, or of one of its [moments](crate::Trainer::moment).
    pub(crate) fn shard_of(&self, variable: &str) -> Option<VariableShard> {
        let mesh = &self.config.mesh;
        if let Some(shard) = self.shard.weight_shard(variable, mesh) {
            return Some(shard);
        }
        match variable.rsplit_once(':')? {
            (_, step::ACCUMULATOR) => None,
            (parameter, _) => self.shard.optimizer_shard(parameter, mesh),
        }
    }

    /// Fails unless this objective shards the variables as `other` does, so that the two can share
    /// a trainer.
    pub fn expect_sharded_like(&self, other: &Self) -> Result<(), Error> {
        if self.config.mesh.count() == 1 {
            return Ok(());
        }
        for (name, layout) in &self.shard.variables {
            let agrees = match other.shard.variables.get(name) {
                Some(other_layout) => other_layout == layout,
                // If `other` trains it, it does so on another rank.
                None => !other.trained.contains(name),
            };
            if !agrees {
                return Err(Error::Resharded(name.clone()));
            }
        }
        Ok(())
    }

    /// The number of steps that have been compiled: one for each phase and set of update rules.
    pub fn compilations(&self) -> usize {
        self.compiled.len()
    }

    /// The step for `phase`, which is compiled on first use.
    pub(crate) fn compiled(
        &mut self,
        phase: &Phase,
    ) -> Result<(&ModelShard, &SplitStep<StepProgram>), Error> {
        if !self.compiled.contains_key(phase) {
            let SplitStep { forward, rest } = self.graphs(phase)?;
            let compiled = SplitStep {
                forward: forward.map(|graph| self.program(&graph)).transpose()?,
                rest: self.program(&rest)?,
            };
            self.compiled.insert(phase.clone(), compiled);
        }
        Ok((&self.shard, &self.compiled[phase]))
    }

    /// The optimized graphs of the step for `phase`.
    pub(crate) fn graphs(&self, phase: &Phase) -> Result<SplitStep<Graph>, Error> {
        let step = step::build(self, phase)?;
        let mesh = &self.config.mesh;
        if *phase != Phase::Evaluate && mesh.later_stages() > 0 {
            return Ok(pipeline::split(&simplify(&step)?)?);
        }
        let rest = if mesh.count() == 1 {
            self.context.optimize(&step)?
        } else {
            simplify(&step)?
        };
        Ok(SplitStep {
            forward: None,
            rest,
        })
    }

    pub(crate) fn plan(&self, graph: &Graph) -> Plan {
        // Where a device's `Auto` is `Fp16`, it adds protection against overflow. Loss scaling
        // cannot give the forward pass that.
        let device = self.context.backends().device;
        let auto = device.map(|backend| backend.matmul_format(Format::Auto, true));
        let format = if self.config.format == Format::Fp16 && auto == Some(Format::Fp16) {
            Format::Auto
        } else {
            self.config.format
        };
        // No weight is frozen here, so every matmul counts as one of computed operands.
        let precision = Precision {
            weighted: format,
            computed: format,
            ..Precision::default()
        };
        self.context.plan(graph, &precision)
    }

    fn program(&mut self, graph: &Graph) -> Result<StepProgram, Error> {
        let variables = graph.variables();
        let is_update = |name: &&Name| {
            variables
                .iter()
                .any(|variable| variable.name == **name && variable.update.is_some())
        };
        let outputs = graph
            .outputs()
            .iter()
            .map(|port| &port.name)
            .filter(|name| !is_update(name))
            .cloned()
            .collect();
        let executable = Executable::new(self.plan(graph), &mut self.store, self.context.clone())?;
        Ok(StepProgram {
            executable,
            variables,
            outputs,
        })
    }
}

/// The variables of the groups that the loss depends on. Fails if an operator between them and the
/// loss has no gradient.
fn trained_variables(
    graph: &Graph,
    config: &TrainingConfig,
    context: &ExecutionContext,
) -> Result<Vec<Name>, Error> {
    let builder = Builder::new();
    let mut candidates = graph.variables();
    candidates.retain(|variable| config.groups.contains_key(&variable.name));
    let loss = graph.inline(&builder, &graph.declare_inputs(&builder))?[0];
    let mut leaves = Vec::new();
    for variable in &candidates {
        leaves.push(builder.variable(variable.name.clone(), variable.ty.clone()));
    }
    let pass = BackwardPass::new(loss, &leaves);
    pass.check(&context.operators)?;
    if pass.reached().is_empty() && !config.groups.is_empty() {
        return Err(Error::NothingToTrain);
    }
    Ok(pass
        .reached()
        .into_iter()
        .map(|index| candidates[index].name.clone())
        .collect())
}
