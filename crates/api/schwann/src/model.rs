//! A compiled model.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use schwann_artifact::{Artifact, Definition, Encoded, Provenance, encode};
use schwann_compiler::{
    Assumptions, Backends, Precision, Specialized, WeightFormat, optimize, specialize,
};
use schwann_cpu::{Isa, Target};
use schwann_ir::{Graph, Module, Name, Port, Requirement, Sizes, State};
use schwann_os::{Watch, write_atomically};
use schwann_runtime::counters::Charge;
use schwann_runtime::{Executable, ExecutionContext, Placed, RunControl, RunError, Store};

use crate::defaults::Defaults;
use crate::error::Cause;
use crate::running::{Batching, RunOptions};
use crate::signature::Signature;
use crate::source::Source;
use crate::tensor_parallel::{Leader, Paging, ShardedGraph};
use crate::{CacheInfo, Error, Options, custom, features};

pub(crate) type Metadata = BTreeMap<String, serde_json::Value>;

/// A model that is ready to run, at any input sizes. Several threads may run it at once.
pub struct Model {
    pub(crate) definition: Definition,
    /// What runs in place of `definition`, for a language model on a device or with a chosen type
    /// of KV cache. It is never stored.
    pub(crate) fitted: Option<Definition>,
    pub(crate) provenance: Option<Provenance>,
    pub(crate) cached: Option<CacheInfo>,
    pub(crate) context: ExecutionContext,
    pub(crate) run_options: RunOptions,
    /// The graph's state. Only a language model has any: its KV cache.
    pub(crate) state: Vec<State>,
    /// The graph's inputs, without the state.
    pub(crate) inputs: Vec<Port>,
    /// The graph's outputs, without the state.
    pub(crate) outputs: Vec<Port>,
    /// The CPUs that [`Model::save`] packs the weights for.
    pub(crate) target: Target,
    /// The variant that is compiled under the likeliest assumptions about sizes.
    pub(crate) usual: Arc<Variant>,
    pub(crate) fallbacks: Mutex<Fallbacks>,
    pub(crate) defaults: Option<Defaults>,
    pub(crate) batching: Batching,
    /// Counts the weights on the host and on a GPU.
    pub(crate) _weights: Vec<Charge>,
    #[cfg(feature = "tasks")]
    pub(crate) tasks: crate::tasks::Tasks,
}

/// The model compiled under one set of assumptions.
pub(crate) struct Variant {
    guards: Vec<Requirement>,
    /// The graph after the optimization passes.
    pub graph: Graph,
    /// With several ranks, this runs only rank 0's shard.
    pub executable: Executable,
    pub sharded: Option<ShardedGraph>,
}

/// Where the weights of a model are.
#[derive(Clone)]
pub(crate) enum Weights {
    Whole(Store),
    Split(Arc<Leader>),
}

impl From<Store> for Weights {
    fn from(store: Store) -> Self {
        Self::Whole(store)
    }
}

/// The variants for sizes that fail a guard of the usual one, and the weights to compile more
/// from. All variants share their packed weights.
pub(crate) struct Fallbacks {
    weights: Weights,
    variants: Vec<Arc<Variant>>,
}

impl Variant {
    fn new(
        specialized: Specialized,
        precision: &Precision,
        weights: &mut Weights,
        context: &ExecutionContext,
    ) -> Result<Arc<Self>, Error> {
        let graph = context
            .optimize(&specialized.graph)
            .map_err(Cause::Invalid)?;
        let (sharded, executable) = match weights {
            Weights::Whole(store) => (
                None,
                Executable::new(context.plan(&graph, precision), store, context.clone())
                    .map_err(Cause::Prepare)?,
            ),
            Weights::Split(leader) => leader
                .compile(&graph)
                .map(|(sharded, own)| (Some(sharded), own))?,
        };
        Ok(Arc::new(Self {
            guards: specialized.guards,
            graph,
            executable,
            sharded,
        }))
    }

    pub(crate) fn run(
        &self,
        inputs: &[Placed],
        sizes: &Sizes,
        control: RunControl,
        paging: Paging,
    ) -> Result<Vec<Placed>, RunError> {
        let Some(sharded) = &self.sharded else {
            return self.executable.run_placed(inputs, sizes, control);
        };
        let inputs: Vec<_> = inputs
            .iter()
            .map(Placed::to_host)
            .collect::<Result<_, _>>()?;
        let outputs = sharded.run(&self.executable, &inputs, sizes, control, paging)?;
        Ok(outputs.into_iter().map(Placed::Host).collect())
    }

    fn admits(&self, sizes: &Sizes) -> bool {
        self.guards
            .iter()
            .all(|guard| guard.holds(sizes) == Some(true))
    }
}

fn unspecialized(definition: &Definition) -> Specialized {
    Specialized {
        graph: definition.graph.clone(),
        guards: Vec::new(),
    }
}

fn specialized(definition: &Definition, witness: Option<&Sizes>) -> Result<Specialized, Error> {
    let fixed = Signature(definition).fixed_sizes();
    match specialize(
        &definition.graph,
        Assumptions {
            axis_names: &definition.axis_names,
            fixed: &fixed,
            witness,
        },
    ) {
        Ok(specialized) => Ok(specialized),
        // Either the user's sizes are impossible, or only the guesses are.
        Err(_) => {
            let value = |dim: &schwann_ir::Dim| fixed.get(dim.as_symbol()?).map(Into::into);
            definition
                .graph
                .with_dims(&|dim| dim.replace(&value))
                .map_err(Cause::Contradiction)?;
            Ok(unspecialized(definition))
        }
    }
}

impl Model {
    /// Compiles an imported module. `precision` holds unless the options ask for another.
    pub(crate) fn from_module(
        module: Module,
        metadata: Metadata,
        precision: Precision,
        options: &Options,
        context: &ExecutionContext,
    ) -> Result<Self, Error> {
        let Module {
            graph,
            weights,
            axis_names,
            ..
        } = module;
        let limits = BTreeMap::new();
        let definition = Definition {
            graph,
            axis_names,
            limits,
            precision,
            weights: WeightFormat::F32,
            metadata,
        };
        Self::new(definition, Store::borrowing(weights), options, context)
    }

    pub(crate) fn from_artifact(
        artifact: Artifact,
        options: &Options,
        context: &ExecutionContext,
    ) -> Result<Self, Error> {
        let Artifact {
            definition,
            table,
            provenance,
            file,
        } = artifact;
        let context = &ExecutionContext {
            weights_file: file,
            ..context.clone()
        };
        custom::expect_loaded(&definition.graph, &context.operators)?;
        Ok(Self {
            provenance: Some(provenance),
            ..Self::new(definition, table.into(), options, context)?
        })
    }

    pub(crate) fn new(
        mut definition: Definition,
        store: Store,
        options: &Options,
        context: &ExecutionContext,
    ) -> Result<Self, Error> {
        if !cfg!(feature = "llm") && !definition.graph.state().is_empty() {
            return Err(Cause::model(features::lacking("llm", "a language model")).into());
        }
        definition.limits.extend(options.limits.clone());
        Signature(&definition).validate()?;
        options.task_overrides.apply(&mut definition)?;
        if let Some(kv_cache) = options.kv_cache {
            kv_cache.store_in(&mut definition)?;
        }
        if options.degree() != 1
            && (context.placement.concurrency() > 1 || options.precision.samples.is_some())
        {
            return Err(Cause::NotWithRanks("replicas, stages and samples are").into());
        }
        let assemble = |definition, mut store: Store| {
            if options.degree() == 1 {
                for sibling in &options.siblings {
                    store
                        .share(sibling, context.machine)
                        .map_err(Cause::Prepare)?;
                }
                return Self::assemble(definition, store, context);
            }
            store.download().map_err(Cause::Prepare)?;
            let leader = Leader::new(&definition, store, options, context)?;
            Self::assemble(definition, Weights::Split(leader.clone()), &leader.context)
        };
        let model = options
            .precision
            .compile(
                definition,
                store,
                context,
                options.target_on(context),
                assemble,
            )?
            .with_run_options(options)?;
        #[cfg(feature = "tasks")]
        if !options.task_overrides.is_empty() {
            return model.checked();
        }
        Ok(model)
    }

    /// Applies the options that change nothing of what was compiled.
    pub(crate) fn with_run_options(self, options: &Options) -> Result<Self, Error> {
        let run_options = options.run_options;
        // A language model's steps follow one another, and serve all requests at once.
        if !self.state.is_empty()
            && (self.context.placement.concurrency() > 1 || run_options.timeout.is_some())
        {
            return Err(Cause::NotForLanguage.into());
        }
        Ok(Self {
            target: options.target_on(&self.context),
            run_options,
            ..self
        })
    }

    /// Lets runs override `names`, the inputs of `source` that have a default.
    pub(crate) fn with_defaults(
        self,
        names: BTreeSet<Name>,
        source: &Source,
        options: &Options,
    ) -> Result<Self, Error> {
        if names.is_empty() || options.degree() != 1 {
            return Ok(self);
        }
        let defaults = Defaults::new(names, source.clone(), &self.definition.precision, options)?;
        Ok(Self {
            defaults: Some(defaults),
            ..self
        })
    }

    /// Compiles `definition` as it is.
    pub(crate) fn assemble(
        definition: Definition,
        weights: impl Into<Weights>,
        context: &ExecutionContext,
    ) -> Result<Self, Error> {
        let mut weights = weights.into();
        #[cfg(feature = "llm")]
        let fitted = crate::llm::device::fitted_definition(&definition, context)?;
        #[cfg(not(feature = "llm"))]
        let fitted = None;
        let as_run = fitted.as_ref().unwrap_or(&definition);
        let usual = Variant::new(
            specialized(as_run, None)?,
            &definition.precision,
            &mut weights,
            context,
        )?;
        if let Weights::Whole(store) = &mut weights {
            store.retain_for(usual.executable.plan());
        }
        let graph = &as_run.graph;
        let state = graph.state();
        let without_state = |ports: &[Port]| {
            let is_state = |port: &Port| state.iter().any(|state| state.name == port.name);
            ports
                .iter()
                .filter(|port| !is_state(port))
                .cloned()
                .collect()
        };
        let inputs = without_state(graph.inputs());
        let outputs = without_state(graph.outputs());
        let fallbacks = Mutex::new(Fallbacks {
            weights,
            variants: Vec::new(),
        });
        Ok(Self {
            state,
            inputs,
            outputs,
            #[cfg(feature = "tasks")]
            tasks: crate::tasks::Tasks::of(&definition),
            definition,
            fitted,
            provenance: None,
            cached: None,
            context: context.clone(),
            run_options: RunOptions::default(),
            target: Isa::of(context.machine).target(),
            usual,
            fallbacks,
            defaults: None,
            batching: Batching::default(),
            _weights: Vec::new(),
        })
    }

    /// The definition that runs follow, and that the model's ports and state belong to.
    pub(crate) fn as_run(&self) -> &Definition {
        self.fitted.as_ref().unwrap_or(&self.definition)
    }

    /// Writes the model as one artifact. An existing file is replaced in one step, or not at all.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        // An artifact is packed for CPUs, wherever the model runs now.
        let for_cpus = || {
            Ok::<_, Error>(
                optimize(&specialized(&self.definition, None)?.graph).map_err(Cause::Invalid)?,
            )
        };
        let graph = self.context.device.is_some().then(for_cpus).transpose()?;
        let path = path.as_ref();
        let plan = schwann_compiler::plan(
            graph.as_ref().unwrap_or(&self.usual.graph),
            Backends::host_only(&self.target),
            &self.definition.precision,
        );
        if path
            .extension()
            .is_some_and(|extension| extension.eq_ignore_ascii_case("onnx"))
        {
            return Err(Cause::NamedLikeSource(path.into()).into());
        }
        if self.usual.sharded.is_some() {
            return Err(Cause::NotWithRanks("saving is").into());
        }
        let mut store = self.store();
        let _on_its_cores = self.context.placement.enter();
        store
            .prepare(&plan, self.context.machine)
            .map_err(Cause::Prepare)?;
        store.retain_for(&plan);
        if self.definition.weights != WeightFormat::F32 {
            // The file is meant to be small, so what would be wider than the weights is made on
            // loading.
            store.retain_replacements();
        }
        let artifact = encode(
            &self.definition,
            &store.table,
            &Store::read_plain(&plan),
            self.target.name(),
        );
        let written = write_atomically(path, |file| {
            artifact.write_to(file)?;
            self.check_file().map_err(std::io::Error::other)
        });
        Ok(written.map_err(|error| Cause::Write {
            path: path.into(),
            error,
        })?)
    }

    /// The artifact that the weights are read from, unless they have all been copied.
    pub(crate) fn mapped_file(&self) -> Option<&Watch> {
        self.context
            .weights_file
            .as_ref()
            .filter(|file| file.is_mapped())
    }

    /// Fails with [`ErrorKind::Overwritten`](crate::ErrorKind::Overwritten) if the model's artifact
    /// has been overwritten in place, so that all its runs would fail. It is cheap enough for a
    /// health check.
    pub fn check_file(&self) -> Result<(), Error> {
        if let Some(file) = self.mapped_file() {
            file.check().map_err(Cause::Overwritten)?;
        }
        Ok(())
    }

    /// Encodes the weights as this machine runs them, for the compile cache. `definition` is the
    /// model's own, with more metadata.
    pub(crate) fn encode_as_it_runs(&self, definition: &Definition) -> Result<Encoded, RunError> {
        let mut store = self.store();
        store.download()?;
        let read_plain = Store::read_plain(self.usual.executable.plan());
        Ok(encode(
            definition,
            &store.table,
            &read_plain,
            &self.context.machine.isa_name(),
        ))
    }

    pub(crate) fn weights(&self) -> Weights {
        self.fallbacks().weights.clone()
    }

    /// The weights, or with several ranks rank 0's shard of them.
    pub(crate) fn store(&self) -> Store {
        match self.weights() {
            Weights::Whole(store) => store,
            Weights::Split(leader) => leader.store(),
        }
    }

    pub(crate) fn variant_for(
        &self,
        inputs: &[Placed],
        sizes: &Sizes,
    ) -> Result<Arc<Variant>, Error> {
        /// Real models need one or two. Past this many, one without assumptions serves all other
        /// sizes.
        const MAX_VARIANTS: usize = 8;
        if self.usual.admits(sizes) {
            return Ok(self.usual.clone());
        }
        let fallbacks = &mut *self.fallbacks();
        if let Some(variant) = fallbacks
            .variants
            .iter()
            .find(|variant| variant.admits(sizes))
        {
            return Ok(variant.clone());
        }
        // Sizes that the model itself rejects deserve no variant.
        for (requirement, origin) in self.as_run().graph.requirements() {
            if requirement.holds(sizes).is_some() {
                requirement
                    .check(sizes, &origin)
                    .map_err(|error| self.failure(inputs, error.into()))?;
            }
        }
        let has_room = fallbacks.variants.len() < MAX_VARIANTS;
        let specialized = if has_room {
            specialized(self.as_run(), Some(sizes))?
        } else {
            unspecialized(self.as_run())
        };
        let variant = Variant::new(
            specialized,
            &self.definition.precision,
            &mut fallbacks.weights,
            &self.context,
        )?;
        fallbacks.variants.push(variant.clone());
        Ok(variant)
    }

    fn fallbacks(&self) -> MutexGuard<'_, Fallbacks> {
        self.fallbacks
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }
}

impl std::fmt::Debug for Model {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Model")
            .field("machine", &self.context.machine)
            .finish_non_exhaustive()
    }
}
