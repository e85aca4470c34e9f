//! A loss, with the steps that have been compiled for it.

use std::collections::{BTreeMap, HashMap};

use schwann_autodiff::Sweep;
use schwann_compiler::{Format, Plan, Precision, simplify};
use schwann_ir::{Builder, DType, Graph, Module, Name, Type, TypeError, Variable};
use schwann_runtime::{Executable, ExecutionContext, Store};

use crate::portion::Portion;
use crate::step::{self, Phase};
use crate::{Error, Holding, Mesh, relay};

/// How an objective is trained.
#[derive(Clone, Debug, Default)]
pub struct TrainingConfig {
    /// The variables that are trained, each with the place of its [`Group`](crate::Group).
    pub groups: BTreeMap<Name, usize>,
    /// What the operands of its products are rounded to, in both directions.
    pub format: Format,
    /// The longest that all gradients together may be.
    pub clip: Option<f64>,
    /// Whether most activations are computed again rather than kept.
    pub recomputes: bool,
    /// Whether an update gives out a sample of each gradient.
    pub samples: bool,
    /// Who else takes part. The host must be that rank of such a job.
    pub mesh: Mesh,
}

/// A graph whose first output is a loss. An output that is named after a variable, such as a
/// running mean, updates that.
pub struct Objective {
    pub(crate) portion: Portion,
    pub(crate) recipe: TrainingConfig,
    pub(crate) host: ExecutionContext,
    /// Those of the recipe's variables that the loss depends on.
    trained: Vec<Name>,
    /// What this rank has of those.
    pub(crate) parameters: Vec<Parameter>,
    /// Whether gradients pass through `float16`, in which small ones would vanish.
    pub(crate) scales_loss: bool,
    store: Store,
    compiled: HashMap<Phase, Compiled>,
}

pub(crate) struct Parameter {
    pub name: Name,
    pub ty: Type,
    pub group: usize,
}

pub(crate) struct Compiled {
    /// In a stage that others follow, the forward pass. It gives a flag, and then more inputs for
    /// the rest.
    pub forward: Option<Program>,
    pub rest: Program,
}

pub(crate) struct Program {
    pub executable: Executable,
    pub variables: Vec<Variable>,
    /// The names of what a run gives.
    pub outputs: Vec<Name>,
}

impl Objective {
    /// Nothing is compiled before a step needs it. Without any groups, it can only be evaluated.
    pub fn new(
        module: Module,
        recipe: TrainingConfig,
        host: ExecutionContext,
    ) -> Result<Self, Error> {
        let graph = simplify(&module.graph)?;
        let loss = graph.outputs().first().map(|port| graph.ty(port.value));
        if !loss.is_some_and(|loss| loss.dtype.is_float() && loss.count().is(1)) {
            return Err(Error::NoLoss(
                loss.map_or("nothing".into(), Type::to_string),
            ));
        }
        if recipe.format == Format::Int8 {
            return Err(Error::TooNarrow);
        }
        let trained = trained(&graph, &recipe, &host)?;
        let has_halves = graph
            .nodes()
            .iter()
            .flat_map(|node| &node.results)
            .any(|&value| graph.ty(value).dtype == DType::F16);
        let scales_loss = has_halves || recipe.format == Format::Fp16;
        let store = Store::borrowing(module.weights);
        let is_wide = |own: &Variable| own.ty.dtype == DType::F64 && trained.contains(&own.name);
        if let Some(wide) = graph
            .variables()
            .into_iter()
            .find(is_wide)
            .filter(|_| recipe.mesh.count() > 1)
        {
            return Err(TypeError(format!(
                "ranks cannot sum the gradients of `{}`, which is float64; make it float32",
                wide.name
            ))
            .into());
        }
        let portion = Portion::of(&graph, &recipe.mesh)?;
        let own = portion
            .graph
            .variables()
            .into_iter()
            .filter(|own| trained.binary_search(&own.name).is_ok());
        let parameters = own
            .map(|Variable { name, ty, .. }| Parameter {
                group: recipe.groups[&name],
                name,
                ty,
            })
            .collect();
        Ok(Self {
            portion,
            recipe,
            host,
            trained,
            parameters,
            scales_loss,
            store,
            compiled: HashMap::new(),
        })
    }

    /// The variables that its steps update by their gradients, on any rank.
    pub fn trained(&self) -> impl Iterator<Item = &Name> {
        self.trained.iter()
    }

    /// What this rank has of a weight, or of one of its [moments](crate::Trainer::moment).
    pub fn holding(&self, variable: &str) -> Option<Holding> {
        let of = |name, is_moment| self.portion.holding(name, is_moment, &self.recipe.mesh);
        of(variable, false).or_else(|| {
            of(
                variable
                    .rsplit_once(':')
                    .filter(|&(_, what)| what != step::SUM)?
                    .0,
                true,
            )
        })
    }

    /// Fails unless the two can work on the same memory.
    pub fn expect_divided_as(&self, other: &Self) -> Result<(), Error> {
        let differs = |(name, held): &(&Name, _)| {
            other
                .portion
                .variables
                .get(*name)
                .is_some_and(|theirs| theirs != *held)
        };
        let has_moved = |name: &&Name| {
            other.trained.contains(name) && !other.portion.variables.contains_key(*name)
        };
        let own = &self.portion.variables;
        let found = own
            .iter()
            .find(differs)
            .map(|(name, _)| name)
            .or_else(|| own.keys().find(has_moved));
        found
            .filter(|_| self.recipe.mesh.count() > 1)
            .map_or(Ok(()), |name| Err(Error::Redivided(name.clone())))
    }

    /// The number of kinds of step that have been compiled.
    pub fn compilations(&self) -> usize {
        self.compiled.len()
    }

    pub(crate) fn compiled(&mut self, phase: &Phase) -> Result<(&Portion, &Compiled), Error> {
        if !self.compiled.contains_key(phase) {
            let (forward, rest) = self.graphs(phase)?;
            let compiled = Compiled {
                forward: forward.map(|own| self.program(&own)).transpose()?,
                rest: self.program(&rest)?,
            };
            self.compiled.insert(phase.clone(), compiled);
        }
        Ok((&self.portion, &self.compiled[phase]))
    }

    /// Those of the two parts of [`Compiled`].
    pub(crate) fn graphs(&self, phase: &Phase) -> Result<(Option<Graph>, Graph), Error> {
        let step = step::build(self, phase)?;
        let mesh = &self.recipe.mesh;
        if *phase == Phase::Evaluate || mesh.neighbours()[1].is_none() {
            return Ok((
                None,
                if mesh.count() == 1 {
                    self.host.optimize(&step)
                } else {
                    simplify(&step)
                }?,
            ));
        }
        let [forward, rest] = relay::halves(&simplify(&step)?)?;
        Ok((Some(forward), rest))
    }

    pub(crate) fn plan(&self, graph: &Graph) -> Plan {
        // On tensor cores `Auto` is `Fp16` that cannot overflow. No scale of the loss could help
        // the forward pass with that.
        let has_tensor_cores = self.host.gpu().is_some_and(|gpu| gpu.tensor_cores);
        let format = if self.recipe.format == Format::Fp16 && has_tensor_cores {
            Format::Auto
        } else {
            self.recipe.format
        };
        // No weight is frozen here, so every product counts as one of computed tensors.
        let precision = Precision {
            weighted: format,
            computed: format,
            ..Precision::default()
        };
        self.host.plan(graph, &precision)
    }

    fn program(&mut self, graph: &Graph) -> Result<Program, Error> {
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
        let executable = Executable::new(self.plan(graph), &mut self.store, self.host.clone())?;
        Ok(Program {
            executable,
            variables,
            outputs,
        })
    }
}

fn trained(
    graph: &Graph,
    recipe: &TrainingConfig,
    host: &ExecutionContext,
) -> Result<Vec<Name>, Error> {
    let builder = Builder::new();
    let mut asked = graph.variables();
    asked.retain(|variable| recipe.groups.contains_key(&variable.name));
    let loss = graph.inline(&builder, &graph.declare_inputs(&builder))?[0];
    let sweep = Sweep::new(
        loss,
        &asked
            .iter()
            .map(|own| builder.variable(own.name.clone(), own.ty.clone()))
            .collect::<Vec<_>>(),
    );
    sweep.check(&host.operators)?;
    if sweep.reached().is_empty() && !recipe.groups.is_empty() {
        return Err(Error::NothingToTrain);
    }
    Ok(sweep
        .reached()
        .into_iter()
        .map(|place| asked[place].name.clone())
        .collect())
}
