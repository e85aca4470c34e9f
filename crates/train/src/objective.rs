//! A loss, with the steps that have been compiled for it.

use std::collections::{BTreeMap, HashMap};

use schwann_compiler::{Format, Plan, Precision, optimize, simplify};
use schwann_grad::Sweep;
use schwann_ir::{Builder, DType, Graph, Module, Name, Type, Variable};
use schwann_runtime::{Executable, Host, Store};

use crate::Error;
use crate::step::{self, Phase};

/// How an objective is trained.
#[derive(Clone, Debug, Default)]
pub struct Recipe {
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
}

/// A graph whose first output is a loss. An output that is named after a variable, such as a running mean, updates that.
pub struct Objective {
    pub(crate) graph: Graph,
    pub(crate) recipe: Recipe,
    pub(crate) host: Host,
    /// Those of the recipe's variables that the loss depends on.
    pub(crate) trained: Vec<Parameter>,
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
    pub executable: Executable,
    pub variables: Vec<Variable>,
    /// The names of what a run gives.
    pub outputs: Vec<Name>,
}

impl Objective {
    /// Nothing is compiled before a step needs it. Without any groups, it can only be evaluated.
    pub fn new(module: Module, recipe: Recipe, host: Host) -> Result<Self, Error> {
        let graph = simplify(&module.graph)?;
        let loss = graph.outputs().first().map(|port| graph.ty(port.value));
        if !loss.is_some_and(|loss| loss.dtype.is_float() && loss.count().is(1)) {
            return Err(Error::NoLoss(loss.map_or("nothing".into(), Type::to_string)));
        }
        if recipe.format == Format::Int8 {
            return Err(Error::TooNarrow);
        }
        let trained = trained(&graph, &recipe, &host)?;
        let has_halves =
            graph.nodes().iter().flat_map(|node| &node.results).any(|&value| graph.ty(value).dtype == DType::F16);
        let (scales_loss, store) = (has_halves || recipe.format == Format::Fp16, Store::borrowing(module.weights));
        Ok(Self { graph, recipe, host, trained, scales_loss, store, compiled: HashMap::new() })
    }

    /// The variables that its steps update by their gradients.
    pub fn trained(&self) -> impl Iterator<Item = &Name> {
        self.trained.iter().map(|parameter| &parameter.name)
    }

    /// The number of kinds of step that have been compiled.
    pub fn compilations(&self) -> usize {
        self.compiled.len()
    }

    pub(crate) fn compiled(&mut self, phase: &Phase) -> Result<&Compiled, Error> {
        if !self.compiled.contains_key(phase) {
            let graph = optimize(&step::build(self, phase)?)?;
            // No weight is frozen here, so every product counts as one of computed tensors.
            let precision =
                Precision { weighted: self.recipe.format, computed: self.recipe.format, ..Precision::default() };
            let plan = Plan::new(&graph, self.host.machine.isa.target(), &precision);
            let variables = graph.variables();
            let is_update =
                |name: &&Name| variables.iter().any(|variable| variable.name == **name && variable.update.is_some());
            let outputs =
                graph.outputs().iter().map(|port| &port.name).filter(|name| !is_update(name)).cloned().collect();
            let executable = Executable::new(plan, &mut self.store, self.host.clone())?;
            self.compiled.insert(phase.clone(), Compiled { executable, variables, outputs });
        }
        Ok(&self.compiled[phase])
    }
}

fn trained(graph: &Graph, recipe: &Recipe, host: &Host) -> Result<Vec<Parameter>, Error> {
    let (builder, mut asked) = (Builder::new(), graph.variables());
    asked.retain(|variable| recipe.groups.contains_key(&variable.name));
    let loss = graph.inline(&builder, &graph.declare_inputs(&builder))?[0];
    let sweep = Sweep::new(
        loss,
        &asked.iter().map(|own| builder.variable(own.name.clone(), own.ty.clone())).collect::<Vec<_>>(),
    );
    sweep.check(&host.operators)?;
    if sweep.reached().is_empty() && !recipe.groups.is_empty() {
        return Err(Error::NothingToTrain);
    }
    let parameter = |Variable { name, ty, .. }: &Variable| Parameter {
        name: name.clone(),
        ty: ty.clone(),
        group: recipe.groups[name],
    };
    Ok(sweep.reached().into_iter().map(|place| parameter(&asked[place])).collect())
}
