//! Training steps of captured programs.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use schwann_autodiff::GRADIENT_SUFFIX;
use schwann_compiler::Format;
use schwann_ir::ops::{Custom, Implementation, ShapeAndType};
use schwann_ir::{self as ir, Datum, Name};
use schwann_runtime::{Allocation, ExecutionContext, Placed};
use schwann_train::{Mesh, MeshAxis, TrainingConfig};

use super::error::{TrainError, failed};
use super::{Parallelism, ParamGroup, TrainingSetup};
use crate::cuda::{Argument, CudaTensor};
use crate::error::Cause;
use crate::{Error, OperatorError, Options, Tensor, Value};

/// A function that a step calls for an operator that stays in the framework.
pub type Callback = Box<dyn Fn(Vec<Tensor>) -> Result<Vec<Tensor>, OperatorError> + Send + Sync>;

/// A captured program whose first output is a loss, and how it is trained.
#[must_use]
pub struct Objective {
    program: String,
    groups: BTreeMap<Name, usize>,
    callbacks: BTreeMap<String, Callback>,
    max_grad_norm: Option<f64>,
    checkpointing: bool,
}

impl Objective {
    /// `program` is in the [ATen dialect](crate::capture::Dialect::Aten), and declares its weights
    /// as variables. An output that has the name of a variable, such as a running mean, is that
    /// variable's next value.
    pub fn new(program: impl Into<String>) -> Self {
        Self {
            program: program.into(),
            groups: BTreeMap::new(),
            callbacks: BTreeMap::new(),
            max_grad_norm: None,
            checkpointing: false,
        }
    }

    /// Trains the variable `name`, with the [`ParamGroup`] at index `group` of each update.
    pub fn parameter(mut self, name: &str, group: usize) -> Self {
        self.groups.insert(name.into(), group);
        self
    }

    /// Supplies the operator that the program calls back as `name`. `backward` takes the inputs and
    /// the gradient of each float output, and returns the gradient of each float input.
    pub fn callback(mut self, name: &str, forward: Callback, backward: Callback) -> Self {
        self.callbacks.insert(name.into(), forward);
        self.callbacks
            .insert(format!("{name}{GRADIENT_SUFFIX}"), backward);
        self
    }

    /// Clips the global gradient norm to `limit`.
    pub fn max_grad_norm(mut self, limit: f64) -> Self {
        self.max_grad_norm = Some(limit);
        self
    }

    /// Whether most activations are recomputed in the backward pass rather than kept.
    pub fn checkpointing(mut self, recomputes: bool) -> Self {
        self.checkpointing = recomputes;
        self
    }
}

impl fmt::Debug for Objective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Objective")
            .field("groups", &self.groups)
            .finish_non_exhaustive()
    }
}

/// The inputs of one forward and backward pass.
#[derive(Clone, Debug)]
pub struct Batch {
    /// The inputs of the objective, in order. The ranks of one data-parallel replica need the same.
    pub inputs: Vec<Tensor>,
    /// What the batch's loss is multiplied by. The gradients of all batches and all data-parallel
    /// ranks are summed.
    pub weight: f64,
}

/// A [`Batch`] whose inputs may be on a GPU.
#[derive(Clone, Debug)]
pub struct CudaBatch {
    /// The inputs of the objective, in order. All are tensors.
    pub inputs: Vec<Argument>,
    /// As [`Batch::weight`].
    pub weight: f64,
}

/// The results of a step.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StepOutput {
    /// For each batch, the outputs of the objective. The first is the loss, as the mean over the
    /// data-parallel ranks.
    pub outputs: Vec<Vec<Tensor>>,
    /// The global gradient norm before clipping, if clipping or loss scaling needed it.
    pub grad_norm: Option<f64>,
}

/// Runs training steps, each of which is one compiled graph: the forward pass, the backward pass
/// and the optimizer's update.
///
/// Add an [`Objective`], give each of its variables memory by [`lend`](Self::lend) or
/// [`load`](Self::load), and call [`step`](Self::step). The optimizer's
/// [moments](Self::moment_name) are variables too, and start as zeros if they are not given.
///
/// In an MPI job each process is one rank, and all ranks make the same calls.
pub struct Trainer {
    trainer: schwann_train::Trainer,
    objectives: Vec<schwann_train::Objective>,
    context: ExecutionContext,
    format: Format,
    mesh: Mesh,
}

impl Trainer {
    /// A trainer without objectives. Rank 0's `seed` determines dropout and stochastic rounding.
    /// `options` are read as by [`FineTuning::options`](super::FineTuning::options), and custom
    /// operators too.
    pub fn new(seed: u64, parallelism: &Parallelism, options: &Options) -> Result<Self, Error> {
        let TrainingSetup {
            mut contexts,
            format,
        } = TrainingSetup::new(options, 1)?;
        let context = contexts.remove(0);
        let mesh = parallelism.mesh_of(&context)?;
        let mut seed = seed.to_le_bytes();
        broadcast(&context, &mut seed)?;
        Ok(Self {
            trainer: schwann_train::Trainer::new(u64::from_le_bytes(seed), &context),
            objectives: Vec::new(),
            context,
            format,
            mesh,
        })
    }

    /// The index of this rank's data-parallel replica. Ranks with the same index need the same
    /// batches.
    pub fn data_rank(&self) -> usize {
        self.mesh.index(MeshAxis::Data)
    }

    /// The number of data-parallel replicas.
    pub fn data_size(&self) -> usize {
        self.mesh.size(MeshAxis::Data)
    }

    /// Whether steps work on the trainer's own copies of the variables, as they do on a GPU and on
    /// several ranks. If so, use [`load`](Self::load) and [`gather`](Self::gather) rather than
    /// [`lend`](Self::lend). Tensors that are [on the GPU already](Self::lend_cuda) need no copy.
    pub fn keeps_copies(&self) -> bool {
        self.mesh.count() > 1 || self.context.device.is_some()
    }

    /// Adds `objective`, and returns its index. It is compiled by the first step that uses it.
    pub fn add_objective(&mut self, objective: Objective) -> Result<usize, Error> {
        let mut context = self.context.clone();
        for (name, callback) in objective.callbacks {
            context.operators.insert(
                schwann_torch::CALLBACKS,
                &name,
                Arc::new(CallbackOperator(callback)),
            );
        }
        let config = TrainingConfig {
            groups: objective.groups,
            format: self.format,
            max_grad_norm: objective.max_grad_norm,
            checkpointing: objective.checkpointing,
            samples_gradients: false,
            mesh: self.mesh.clone(),
        };
        let module = schwann_torch::import(&objective.program, Vec::new()).map_err(Cause::model)?;
        let objective = schwann_train::Objective::new(module, config, context).map_err(failed)?;
        for earlier in &self.objectives {
            objective.expect_sharded_like(earlier).map_err(failed)?;
        }
        self.objectives.push(objective);
        Ok(self.objectives.len() - 1)
    }

    /// The parameters that the loss of an objective depends on, and that its steps therefore
    /// update.
    pub fn trained(&self, objective: usize) -> Result<Vec<String>, Error> {
        let objective = self
            .objectives
            .get(objective)
            .ok_or(TrainError::NoSuchObjective)?;
        Ok(objective.trained().map(|name| name.to_string()).collect())
    }

    /// Removes all objectives. A trainer that [keeps copies](Self::keeps_copies) drops those too,
    /// since the next objective may shard them differently.
    pub fn clear(&mut self) {
        self.objectives.clear();
        if self.keeps_copies() {
            let lent = self.trainer.lent().clone();
            self.trainer.retain(|name| lent.contains_key(name));
        }
    }

    /// The number of steps that have been compiled for the current objectives.
    pub fn compilations(&self) -> usize {
        self.objectives
            .iter()
            .map(schwann_train::Objective::compilations)
            .sum()
    }

    /// The name of the variable that holds a `moment` of `parameter`. Moments have PyTorch's names:
    /// `exp_avg`, `exp_avg_sq` and `momentum_buffer`.
    pub fn moment_name(parameter: &str, moment: &str) -> String {
        schwann_train::Trainer::moment(parameter, moment).to_string()
    }

    /// Makes `memory` the storage of the variable `name`, which steps update in place. It must not
    /// overlap another variable's.
    pub fn lend(
        &mut self,
        name: &str,
        memory: impl AsRef<[u8]> + AsMut<[u8]> + Send + 'static,
    ) -> Result<(), Error> {
        let others = self.trainer.variables();
        let others = others.map(|(other, bytes)| (other, bytes.as_ptr_range()));
        expect_no_overlap(name, memory.as_ref().as_ptr_range(), others)?;
        self.trainer.insert(name.into(), Box::new(memory));
        Ok(())
    }

    /// Like [`lend`](Self::lend), for a `tensor` on the GPU that the trainer runs on, which its
    /// owner uses on `stream`.
    pub fn lend_cuda(
        &mut self,
        name: &str,
        tensor: &CudaTensor,
        stream: usize,
    ) -> Result<(), Error> {
        let addresses = |memory: &Arc<dyn Allocation>| {
            let start = memory.address().unwrap_or(0);
            start..start + memory.size()
        };
        let memory = tensor.on(&self.context, stream, &name)?.memory;
        let others = self.trainer.lent().iter();
        let others = others.map(|(other, memory)| (other, addresses(memory)));
        expect_no_overlap(name, addresses(&memory), others)?;
        self.trainer.lend(name.into(), memory).map_err(failed)
    }

    /// Copies this rank's shard of the variable `name` out of `whole`. Does nothing if the
    /// objective gives this rank no shard of it.
    pub fn load(&mut self, objective: usize, name: &str, whole: &Tensor) -> Result<(), Error> {
        let objective = self
            .objectives
            .get(objective)
            .ok_or(TrainError::NoSuchObjective)?;
        self.trainer
            .load_shard(objective, name, whole.dtype().size(), whole.as_bytes())
            .map_err(failed)
    }

    /// Copies the current value of the variable `name` from all ranks into `whole`, whose elements
    /// take `element_size` bytes each.
    pub fn gather(
        &mut self,
        name: &str,
        element_size: usize,
        whole: &mut [u8],
    ) -> Result<(), Error> {
        let rank = self.context.rank.as_deref();
        self.trainer
            .gather(&self.objectives, rank, name, element_size, whole)
            .map_err(failed)
    }

    /// Drops the variable `name`. A moment then starts from zero again.
    pub fn remove(&mut self, name: &str) {
        self.trainer.retain(|other| other != name);
    }

    /// Whether this rank has memory for the variable `name`.
    pub fn contains(&self, name: &str) -> bool {
        self.trainer.variable(name).is_some()
    }

    /// The name of each variable on this rank, and the bytes that it takes there.
    pub fn memory(&self) -> impl Iterator<Item = (&str, usize)> {
        self.trainer
            .variables()
            .map(|(name, bytes)| (&**name, bytes.len()))
    }

    /// Computes the gradients of `batches`, and updates the parameters by the settings of their
    /// `groups`.
    ///
    /// Without `groups`, the gradients accumulate for a later step; such steps, and the one that
    /// ends them, take one batch each. If a loss is not finite, the step fails and changes no
    /// parameter.
    pub fn step(
        &mut self,
        objective: usize,
        batches: &[Batch],
        groups: Option<&[ParamGroup]>,
    ) -> Result<StepOutput, Error> {
        let on_host = |Batch { inputs, weight }: &Batch| {
            schwann_train::Batch::on_host(inputs.iter().map(|input| input.0.clone()), *weight)
        };
        let batches: Vec<_> = batches.iter().map(on_host).collect();
        self.run_step(objective, &batches, groups, None)
    }

    /// Like [`step`](Self::step), on a CUDA device and ordered on `stream`, a `CUstream`. The
    /// results come to the host.
    pub fn step_on_stream(
        &mut self,
        objective: usize,
        batches: &[CudaBatch],
        groups: Option<&[ParamGroup]>,
        stream: usize,
    ) -> Result<StepOutput, Error> {
        let mut placed = Vec::new();
        for batch in batches {
            let mut inputs = Vec::new();
            for (index, input) in batch.inputs.iter().enumerate() {
                inputs.push(match input {
                    Argument::Cuda(tensor) => {
                        let name = format_args!("input {index}");
                        Placed::Device(tensor.on(&self.context, stream, &name)?)
                    }
                    Argument::Host(Value::Tensor(own)) => {
                        Placed::Host(Datum::Tensor(own.0.clone()))
                    }
                    Argument::Host(_) => return Err(TrainError::NoTensor(index).into()),
                });
            }
            let weight = batch.weight;
            placed.push(schwann_train::Batch { inputs, weight });
        }
        self.run_step(objective, &placed, groups, Some(stream))
    }

    fn run_step(
        &mut self,
        objective: usize,
        batches: &[schwann_train::Batch],
        groups: Option<&[ParamGroup]>,
        stream: Option<usize>,
    ) -> Result<StepOutput, Error> {
        let objective = self
            .objectives
            .get_mut(objective)
            .ok_or(TrainError::NoSuchObjective)?;
        if batches.is_empty() || groups.is_some_and(|groups| groups.len() < objective.group_count())
        {
            return Err(TrainError::IncompleteStep.into());
        }
        let batch = |index: usize| Ok(batches[index].clone());
        self.trainer.stream = stream;
        let results = self
            .trainer
            .step(objective, batches.len(), batch, groups)
            .map_err(failed)?;
        let grad_norm = results.last().and_then(|last| last.grad_norm);
        let mut outputs = Vec::new();
        for result in results {
            outputs.push(result.outputs.into_iter().map(Tensor).collect());
        }
        Ok(StepOutput { outputs, grad_norm })
    }

    /// Overwrites `bytes` with the contents that they have on rank 0.
    pub fn broadcast(&self, bytes: &mut [u8]) -> Result<(), Error> {
        broadcast(&self.context, bytes)
    }

    /// Waits until all ranks have called it, and returns the first rank whose `bytes` differ from
    /// this rank's.
    pub fn first_differing_rank(&self, bytes: &[u8]) -> Result<Option<usize>, Error> {
        match &self.context.rank {
            Some(rank) => rank
                .first_differing_rank("agreement", bytes)
                .map_err(failed),
            None => Ok(None),
        }
    }
}

impl fmt::Debug for Trainer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Trainer")
            .field("objectives", &self.objectives.len())
            .finish_non_exhaustive()
    }
}

/// Fails if the `addresses` of the variable `name` overlap those of one of the `others`.
fn expect_no_overlap<'a, A: Ord + Copy>(
    name: &str,
    addresses: Range<A>,
    others: impl Iterator<Item = (&'a Name, Range<A>)>,
) -> Result<(), TrainError> {
    for (other, range) in others {
        let overlaps = addresses.start.max(range.start) < addresses.end.min(range.end);
        if overlaps && **other != *name {
            return Err(TrainError::Overlap {
                name: name.into(),
                other: other.to_string(),
            });
        }
    }
    Ok(())
}

fn broadcast(context: &ExecutionContext, bytes: &mut [u8]) -> Result<(), Error> {
    match &context.rank {
        Some(rank) => schwann_train::broadcast(rank, bytes).map_err(failed),
        None => Ok(()),
    }
}

/// A [`Callback`] as a custom operator. The captured program states its result types.
struct CallbackOperator(Callback);

impl Implementation for CallbackOperator {
    fn infer_shapes(
        &self,
        _: &Custom,
        _: &[ShapeAndType],
        _: usize,
    ) -> Result<Vec<ShapeAndType>, String> {
        Err("only PyTorch knows its results".into())
    }

    fn run(&self, _: &Custom, inputs: &[ir::Tensor], _: usize) -> Result<Vec<ir::Tensor>, String> {
        let inputs = inputs.iter().cloned().map(Tensor).collect();
        let outputs = (self.0)(inputs).map_err(|error| error.to_string())?;
        Ok(outputs.into_iter().map(|output| output.0).collect())
    }
}
