//! A compiled model.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use schwann_artifact::{Artifact, Definition, Provenance};
use schwann_compiler::{Assumptions, Plan, Precision, Specialized, WeightFormat, optimize, specialize};
use schwann_ir::{Datum, EvalError, Graph, List, Module, Port, Requirement, Sizes, State};
use schwann_kernels::Target;
use schwann_runtime::{Executable, Machine, Store};

use crate::defaults::{Defaults, Source};
use crate::error::Cause;
use crate::signature::Signature;
use crate::tasks::{self, Tasks};
use crate::{Error, Options, Outputs, Tensor, Value, value};

pub(crate) type Metadata = BTreeMap<String, serde_json::Value>;

/// A model that is ready to run, at any input sizes. Several threads may run it at once.
pub struct Model {
    pub(crate) definition: Definition,
    pub(crate) provenance: Option<Provenance>,
    pub(crate) machine: Machine,
    /// That of its graph, which only a language model has.
    pub(crate) state: Vec<State>,
    /// Those of its graph, without the state.
    pub(crate) inputs: Vec<Port>,
    outputs: Vec<Port>,
    /// What to save for.
    pub(crate) target: Target,
    /// Compiled under the likeliest assumptions about sizes.
    pub(crate) usual: Arc<Variant>,
    reserve: Mutex<Reserve>,
    defaults: Option<Defaults>,
    pub(crate) tasks: Tasks,
}

/// The model compiled under one set of assumptions.
pub(crate) struct Variant {
    guards: Vec<Requirement>,
    /// After the passes.
    pub graph: Graph,
    pub executable: Executable,
}

/// What is needed only when a guard of the usual variant fails. All variants share their packed weights.
struct Reserve {
    store: Store,
    variants: Vec<Arc<Variant>>,
}

impl Variant {
    fn new(
        specialized: Specialized,
        precision: &Precision,
        store: &mut Store,
        machine: Machine,
    ) -> Result<Arc<Self>, Error> {
        let graph = optimize(&specialized.graph).map_err(Cause::Invalid)?;
        let plan = Plan::new(&graph, machine.isa.target(), precision);
        let executable = Executable::new(plan, store, machine).map_err(Cause::Prepare)?;
        Ok(Arc::new(Self { guards: specialized.guards, graph, executable }))
    }

    fn admits(&self, sizes: &Sizes) -> bool {
        self.guards.iter().all(|guard| guard.holds(sizes) == Some(true))
    }
}

fn unspecialized(definition: &Definition) -> Specialized {
    Specialized { graph: definition.graph.clone(), guards: Vec::new() }
}

fn specialized(definition: &Definition, witness: Option<&Sizes>) -> Result<Specialized, Error> {
    let fixed = Signature(definition).fixed_sizes();
    match specialize(&definition.graph, Assumptions { axis_names: &definition.axis_names, fixed: &fixed, witness }) {
        Ok(specialized) => Ok(specialized),
        // Either the user's sizes are impossible, or only the guesses are.
        Err(_) => {
            let value = |dim: &schwann_ir::Dim| fixed.get(dim.as_symbol()?).map(Into::into);
            definition.graph.with_dims(&|dim| dim.replace(&value)).map_err(Cause::Contradiction)?;
            Ok(unspecialized(definition))
        }
    }
}

impl Model {
    pub(crate) fn from_onnx(source: Source, options: &Options) -> Result<Self, Error> {
        let imported = match &source {
            Source::File(path) => schwann_onnx::import(path),
            Source::Bytes(bytes) => schwann_onnx::import_bytes(bytes.clone(), None),
        };
        let mut module = imported.map_err(Cause::Import)?;
        let names = std::mem::take(&mut module.defaults);
        let metadata = match &source {
            Source::File(path) => tasks::gather_if_sound(path, &mut module),
            Source::Bytes(_) => Metadata::new(),
        };
        let model = Self::from_parts(module, metadata, Precision::default(), options)?;
        let defaults = (!names.is_empty()).then(|| Defaults::new(names, source, &model.definition.precision, options));
        Ok(Self { defaults: defaults.transpose()?, ..model })
    }

    pub(crate) fn from_encoder(folder: &Path, options: &Options) -> Result<Self, Error> {
        let mut module = schwann_models::import_encoder(folder).map_err(Cause::Checkpoint)?;
        let metadata = tasks::gather(folder, &mut module).map_err(Cause::Checkpoint)?;
        Self::from_parts(module, metadata, Precision::default(), options)?.checked()
    }

    /// `precision` holds unless the options ask for another.
    pub(crate) fn from_module(module: Module, precision: Precision, options: &Options) -> Result<Self, Error> {
        Self::from_parts(module, Metadata::new(), precision, options)
    }

    fn from_parts(module: Module, metadata: Metadata, precision: Precision, options: &Options) -> Result<Self, Error> {
        let (Module { graph, weights, axis_names, .. }, limits) = (module, BTreeMap::new());
        let definition = Definition { graph, axis_names, limits, precision, weights: WeightFormat::F32, metadata };
        Self::new(definition, Store::borrowing(weights), options)
    }

    pub(crate) fn from_artifact(path: &Path, options: &Options) -> Result<Self, Error> {
        let artifact = schwann_artifact::read(path).map_err(|error| Cause::Artifact { path: path.into(), error })?;
        let Artifact { definition, store, provenance } = artifact;
        Ok(Self { provenance: Some(provenance), ..Self::new(definition, store, options)? })
    }

    fn new(mut definition: Definition, store: Store, options: &Options) -> Result<Self, Error> {
        let machine = options.machine()?;
        let target = options.foreign_target()?.unwrap_or(machine.isa.target());
        definition.limits.extend(options.limits.clone());
        Signature(&definition).validate()?;
        options.usage.apply(&mut definition)?;
        let model = Self { target, ..options.precision.fulfil(definition, store, machine, target)? };
        if options.usage.is_empty() { Ok(model) } else { model.checked() }
    }

    /// Compiles `definition` as it is.
    pub(crate) fn assemble(definition: Definition, mut store: Store, machine: Machine) -> Result<Self, Error> {
        let usual = Variant::new(specialized(&definition, None)?, &definition.precision, &mut store, machine)?;
        store.retain_for(usual.executable.plan());
        let (graph, state) = (&definition.graph, definition.graph.state());
        let is_passed = |port: &&Port| state.iter().all(|state| state.name != port.name);
        let [inputs, outputs] =
            [graph.inputs(), graph.outputs()].map(|ports| ports.iter().filter(is_passed).cloned().collect());
        let reserve = Mutex::new(Reserve { store, variants: Vec::new() });
        Ok(Self {
            state,
            inputs,
            outputs,
            tasks: Tasks::of(&definition),
            definition,
            provenance: None,
            machine,
            target: machine.isa.target(),
            usual,
            reserve,
            defaults: None,
        })
    }

    /// Computes the outputs. Every input must be given, by name, with exactly the model's element type.
    ///
    /// An ONNX input that has a default may be left out. The first run that gives it compiles the source again, so
    /// that must be unchanged; an artifact has only the default.
    pub fn run<'a, N: AsRef<str>>(&self, inputs: impl IntoIterator<Item = (N, &'a Tensor)>) -> Result<Outputs, Error> {
        self.run_values(value::from_tensors(inputs))
    }

    /// Like [`Model::run`], for inputs that are not all tensors. An optional input that is left out is absent.
    pub fn run_values<N: AsRef<str>>(&self, inputs: impl IntoIterator<Item = (N, Value)>) -> Result<Outputs, Error> {
        self.expect_no_state()?;
        let inputs: Vec<_> = inputs.into_iter().collect();
        self.overriding(&inputs)?.as_deref().unwrap_or(self).compute(inputs, &mut [])
    }

    pub(crate) fn expect_no_state(&self) -> Result<(), Error> {
        if self.state.is_empty() { Ok(()) } else { Err(Cause::IsLanguage.into()) }
    }

    /// The model to use instead of this one, if some of `inputs` override defaults.
    pub(crate) fn overriding(&self, inputs: &[(impl AsRef<str>, Value)]) -> Result<Option<Arc<Self>>, Error> {
        let names = inputs.iter().map(|(name, _)| name.as_ref());
        self.defaults.as_ref().map_or(Ok(None), |defaults| defaults.model_for(names))
    }

    /// `state` has the memory for each of [`Model::state`].
    pub(crate) fn compute(
        &self,
        inputs: Vec<(impl AsRef<str>, Value)>,
        state: &mut [&mut [u8]],
    ) -> Result<Outputs, Error> {
        let (inputs, sizes) = Signature(&self.definition).bind(&self.inputs, inputs)?;
        let variant = self.variant_for(&inputs, &sizes)?;
        let results = variant.executable.run_with_state(&inputs, state, &sizes, None);
        let (graph, results) =
            (&self.definition.graph, self.outputs.iter().zip(results.map_err(|error| self.failure(&inputs, error))?));
        let named = results.map(|(port, result)| (port.name.clone(), Value::from_datum(result, graph.ty(port.value))));
        Ok(Outputs(named.collect()))
    }

    /// Writes the model as one artifact. An existing file is replaced in one step, or not at all.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        let (path, plan) = (path.as_ref(), Plan::new(&self.usual.graph, self.target, &self.definition.precision));
        if path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("onnx")) {
            return Err(Cause::NamedLikeSource(path.into()).into());
        }
        let mut store = self.store();
        store.prepare(&plan, self.machine).map_err(Cause::Prepare)?;
        store.retain_for(&plan);
        if self.definition.weights != WeightFormat::F32 {
            // The file is meant to be small, so what would be wider than the weights is made on loading.
            store.retain_stand_ins();
        }
        let written =
            schwann_artifact::write(path, &self.definition, &store, &Store::read_plain(&plan), self.target.name());
        Ok(written.map_err(|error| Cause::Write { path: path.into(), error })?)
    }

    pub(crate) fn store(&self) -> Store {
        self.reserve().store.clone()
    }

    pub(crate) fn variant_for(&self, inputs: &[Datum], sizes: &Sizes) -> Result<Arc<Variant>, Error> {
        /// Real models need one or two. Past this many, one without assumptions serves all other sizes.
        const MAX_VARIANTS: usize = 8;
        if self.usual.admits(sizes) {
            return Ok(self.usual.clone());
        }
        let reserve = &mut *self.reserve();
        if let Some(variant) = reserve.variants.iter().find(|variant| variant.admits(sizes)) {
            return Ok(variant.clone());
        }
        // Sizes that the model itself rejects deserve no variant.
        for (requirement, origin) in self.definition.graph.requirements() {
            if requirement.holds(sizes).is_some() {
                requirement.check(sizes, &origin).map_err(|error| self.failure(inputs, error))?;
            }
        }
        let has_room = reserve.variants.len() < MAX_VARIANTS;
        let specialized =
            if has_room { specialized(&self.definition, Some(sizes))? } else { unspecialized(&self.definition) };
        let variant = Variant::new(specialized, &self.definition.precision, &mut reserve.store, self.machine)?;
        reserve.variants.push(variant.clone());
        Ok(variant)
    }

    pub(crate) fn failure(&self, inputs: &[Datum], error: EvalError) -> Error {
        let shapes = self
            .inputs
            .iter()
            .zip(inputs)
            .filter_map(|(port, input)| Some(format!("`{}` {}", port.name, List(input.tensor().ok()?.shape()))));
        let inputs = shapes.reduce(|all, next| format!("{all}, {next}")).unwrap_or_else(|| "no inputs".into());
        Cause::Run { inputs, error }.into()
    }

    fn reserve(&self) -> MutexGuard<'_, Reserve> {
        self.reserve.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl std::fmt::Debug for Model {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Model").field("machine", &self.machine).finish_non_exhaustive()
    }
}
