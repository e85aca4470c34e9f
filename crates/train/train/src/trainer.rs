//! Holds the variables of a model in training, and runs steps on them.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;

use schwann_decompose::random::KEY;
use schwann_ir::ops::RandomStream;
use schwann_ir::{DType, Datum, Name, Sizes, Tensor};
use schwann_runtime::{
    Allocation, ExecutionContext, HostBuffer, Mirror, Placed, RunControl, Workspaces, zeroed_buffer,
};

use crate::objective::StepProgram;
use crate::shard::{ModelShard, element_count};
use crate::step::pipeline::{SENT_BACKWARD, SENT_FORWARD};
use crate::step::{ACCUMULATOR, GRAD_NORM, GRADIENT_SAMPLE, IS_APPLIED, Phase, scalar, state_name};
use crate::{Error, MeshAxis, Objective, ParamGroup};

/// Small gradients vanish in `float16`, so the loss is scaled up as far as the large ones allow.
const INITIAL_LOSS_SCALE: f64 = 65536.0;
/// After this many steps without an overflow, the loss scale doubles.
const GROWTH_INTERVAL: u64 = 2000;
/// Gradients that overflow even at this loss scale count as not finite.
const MIN_LOSS_SCALE: f64 = 1.0 / 65536.0;

/// What later steps depend on, besides the variables and the seed. A checkpoint stores it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Progress {
    /// The batches so far, whether they updated or accumulated. Random keys derive from it.
    pub batches: u64,
    /// The dynamic loss scale, for objectives that need one.
    pub loss_scale: f64,
    /// The steps since the loss scale last changed.
    pub stable_steps: u64,
}

/// The inputs of one forward and backward pass.
#[derive(Clone)]
pub struct Batch {
    /// The objective's inputs, without its random [`KEY`]. The ranks of one data-parallel replica
    /// need the same inputs.
    pub inputs: Vec<Placed>,
    /// What the batch's loss is multiplied by. The gradients of all batches and all data-parallel
    /// ranks are summed.
    pub weight: f64,
}

impl Batch {
    /// A batch whose `inputs` are on the host.
    pub fn on_host(inputs: impl IntoIterator<Item = Tensor>, weight: f64) -> Self {
        Self {
            inputs: inputs.into_iter().map(on_host).collect(),
            weight,
        }
    }
}

/// A batch whose backward pass has yet to run.
struct PendingBatch {
    phase: Phase,
    /// The inputs of the step, and then any activations that its forward pass has saved.
    inputs: Vec<Placed>,
    /// The index in `inputs` of the step's scalars.
    scalars_index: usize,
}

/// The results of one batch.
#[derive(Debug)]
pub struct BatchOutput {
    /// The objective's outputs, without the updates of variables. The first is the loss, which in
    /// training is the mean over the data-parallel ranks. In a pipeline, the others exist only in
    /// the stage that computes them.
    pub outputs: Vec<Tensor>,
    /// The global gradient norm before clipping, if clipping or loss scaling needed it.
    pub grad_norm: Option<f64>,
    /// Some elements of each parameter's gradient, if the config asks for them.
    pub gradient_samples: Vec<(Name, Tensor)>,
    is_applied: bool,
}

impl BatchOutput {
    /// The first output, as a number.
    pub fn loss(&self) -> f64 {
        self.outputs[0].floats()[0]
    }
}

/// The purposes for which a batch has a random key.
#[derive(Clone, Copy)]
enum KeyPurpose {
    Dropout = 0,
    Rounding = 1,
}

/// Owns the memory of a model's weights and its optimizer's state, and runs the steps of
/// [`Objective`]s on it.
pub struct Trainer {
    /// Each variable's host memory, and its copy on a GPU. Missing moments and accumulators are
    /// added as zeros.
    variables: BTreeMap<Name, (Box<dyn HostBuffer>, Mirror)>,
    /// The variables that live in the caller's memory on a GPU, which the caller may use between
    /// steps.
    lent: BTreeMap<Name, Arc<dyn Allocation>>,
    /// The caller's [stream](RunControl::stream) on a GPU, on which steps are ordered.
    pub stream: Option<usize>,
    seed: u64,
    pub(crate) progress: Progress,
    /// Whether the accumulators hold gradients that no update has used.
    has_accumulated: bool,
    workspaces: Workspaces,
}

impl Trainer {
    /// A trainer without variables. `seed` determines dropout and stochastic rounding.
    pub fn new(seed: u64, context: &ExecutionContext) -> Self {
        let progress = Progress {
            batches: 0,
            loss_scale: INITIAL_LOSS_SCALE,
            stable_steps: 0,
        };
        Self {
            variables: BTreeMap::new(),
            lent: BTreeMap::new(),
            stream: None,
            seed,
            progress,
            has_accumulated: false,
            workspaces: Workspaces::lasting(context.meter.clone()),
        }
    }

    /// Makes `memory` hold the elements of a variable.
    pub fn insert(&mut self, name: Name, memory: Box<dyn HostBuffer>) {
        self.lent.remove(&name);
        self.variables.insert(name, (memory, Mirror::default()));
    }

    /// Makes `memory`, on the GPU, hold the elements of a variable. It is up to date after each
    /// step.
    pub fn lend(&mut self, name: Name, memory: Arc<dyn Allocation>) -> Result<(), Error> {
        // Its pages are touched only if an operator on the host uses the variable.
        let host = zeroed_buffer(memory.size())?;
        let mirror = Mirror::of_device(memory.clone());
        self.variables.insert(name.clone(), (host, mirror));
        self.lent.insert(name, memory);
        Ok(())
    }

    /// The name and the memory of each variable that has been [lent](Self::lend).
    pub fn lent(&self) -> &BTreeMap<Name, Arc<dyn Allocation>> {
        &self.lent
    }

    /// Sends to the lent variables what the host has written, and forgets the host's copies, which
    /// the caller's own changes would outdate.
    fn return_lent(&mut self) -> Result<(), Error> {
        for (name, (host, mirror)) in &mut self.variables {
            if !mirror.is_on_device()
                && let Some(memory) = self.lent.get(name)
            {
                mirror.flush((**host).as_ref())?;
                *mirror = Mirror::of_device(memory.clone());
            }
        }
        Ok(())
    }

    /// Drops every variable for whose name `keep` is false.
    pub fn retain(&mut self, keep: impl Fn(&str) -> bool) {
        self.variables.retain(|name, _| keep(name));
        self.lent.retain(|name, _| keep(name));
    }

    /// The bytes of a variable. On a GPU they are as of the last [`Self::fetch`].
    pub fn variable(&self, name: &str) -> Option<&[u8]> {
        self.variables
            .get(name)
            .map(|(memory, _)| (**memory).as_ref())
    }

    /// The name and the bytes of every variable, as of the last [`Self::fetch`].
    pub fn variables(&self) -> impl Iterator<Item = (&Name, &[u8])> {
        self.variables
            .iter()
            .map(|(name, (memory, _))| (name, (**memory).as_ref()))
    }

    /// Copies the variables that steps have changed on a GPU to host memory.
    pub(crate) fn fetch(&mut self) -> Result<(), Error> {
        for (memory, mirror) in self.variables.values_mut() {
            mirror.fetch((**memory).as_mut())?;
        }
        self.return_lent()
    }

    /// The name of the variable that holds a `moment` of `parameter`. Moments have PyTorch's names,
    /// such as `exp_avg`.
    pub fn moment(parameter: &str, moment: &str) -> Name {
        state_name(parameter, moment)
    }

    /// Runs only the forward pass.
    pub(crate) fn evaluate(
        &mut self,
        objective: &mut Objective,
        inputs: Vec<Tensor>,
    ) -> Result<BatchOutput, Error> {
        let scalars = vec![0.0; scalar::COUNT];
        let inputs = inputs.into_iter().map(on_host).collect();
        let pending = self.begin(objective, Phase::Evaluate, inputs, 0, scalars)?;
        self.complete(objective, pending, false)
    }

    /// Computes the gradients of `count` batches, which `batch` makes from their indices.
    ///
    /// With `groups` it then updates the parameters. Without, the gradients accumulate for later
    /// steps, which must have one batch each. A step that overflows is repeated at half the loss
    /// scale. If a loss is not finite, no parameter changes.
    pub fn step(
        &mut self,
        objective: &mut Objective,
        count: usize,
        batch: impl Fn(usize) -> Result<Batch, Error>,
        groups: Option<&[ParamGroup]>,
    ) -> Result<Vec<BatchOutput>, Error> {
        let mut scale = if objective.scales_loss {
            self.progress.loss_scale
        } else {
            1.0
        };
        let outputs = loop {
            let rank = objective.context.rank.clone();
            let mut attempt = || self.run_schedule(objective, count, &batch, groups, scale);
            let outcome = match rank {
                Some(rank) => rank.round(attempt),
                None => attempt(),
            };
            let returned = self.return_lent();
            let outcome = outcome.and_then(|outputs| returned.map(|()| outputs));
            match outcome {
                Ok(outputs) if outputs.iter().all(|output| output.is_applied) => break outputs,
                // Earlier batches of the failed attempt may have accumulated.
                _ if count > 1 => self.retain(|name| !name.ends_with(ACCUMULATOR)),
                _ => {}
            }
            if outcome?.iter().any(|output| !output.loss().is_finite()) {
                return Err(Error::NotFinite("loss"));
            }
            if !objective.scales_loss || scale <= MIN_LOSS_SCALE {
                return Err(Error::NotFinite("gradient"));
            }
            scale /= 2.0;
            self.progress.stable_steps = 0;
        };
        if objective.scales_loss {
            self.progress.stable_steps = (self.progress.stable_steps + 1) % GROWTH_INTERVAL;
            if self.progress.stable_steps == 0 {
                scale *= 2.0;
            }
            self.progress.loss_scale = scale;
        }
        self.progress.batches += count as u64;
        self.has_accumulated = groups.is_none();
        Ok(outputs)
    }

    /// Runs the batches of a step in the 1F1B schedule. A stage first runs one forward pass for
    /// each stage after it, and then alternates between forward and backward passes. That bounds
    /// the batches whose activations it keeps.
    fn run_schedule(
        &mut self,
        objective: &mut Objective,
        count: usize,
        batch: &impl Fn(usize) -> Result<Batch, Error>,
        groups: Option<&[ParamGroup]>,
        loss_scale: f64,
    ) -> Result<Vec<BatchOutput>, Error> {
        let warmup = objective.config.mesh.later_stages();
        let mut in_flight = VecDeque::new();
        let mut outputs = Vec::<BatchOutput>::new();
        for index in 0..count + warmup {
            if index < count {
                let Batch { inputs, weight } = batch(index)?;
                let mut phase = Phase::Accumulate;
                let mut scalars = vec![0.0; scalar::COUNT];
                scalars[scalar::LOSS_WEIGHT] = weight * loss_scale;
                scalars[scalar::UNSCALE] = loss_scale.recip();
                if let Some(groups) = groups
                    && index + 1 == count
                {
                    phase = Phase::Update {
                        rules: groups.iter().map(ParamGroup::rule).collect(),
                        has_accumulated: self.has_accumulated || count > 1,
                    };
                    for group in groups {
                        scalars.extend(group.coefficients().into_array());
                    }
                }
                in_flight.push_back(self.begin(objective, phase, inputs, index, scalars)?);
            }
            if index >= warmup {
                let pending = in_flight.pop_front().expect("its forward pass came first");
                let skips = outputs.iter().any(|output| !output.is_applied);
                outputs.push(self.complete(objective, pending, skips)?);
            }
        }
        Ok(outputs)
    }

    /// The random key of batch `index` of the current step.
    fn random_key(&self, seed: u64, index: usize, purpose: KeyPurpose) -> Placed {
        let batch = (self.progress.batches + index as u64) as i64;
        let key = RandomStream::new([seed as i64, 2 * batch + purpose as i64]).key();
        on_host(Tensor::from_ints(DType::I64, &[], [key.into()]))
    }

    /// Assembles the inputs of batch `index` of the current step. In a pipeline stage that is not
    /// the last, it also runs the forward pass.
    fn begin(
        &mut self,
        objective: &mut Objective,
        phase: Phase,
        mut inputs: Vec<Placed>,
        index: usize,
        scalars: Vec<f64>,
    ) -> Result<PendingBatch, Error> {
        inputs.push(self.random_key(self.seed, index, KeyPurpose::Rounding));
        inputs.push(scalars_input(scalars));
        let ports = objective.shard.graph.inputs();
        if let Some(position) = ports.iter().position(|port| &*port.name == KEY) {
            // Each replica has its own dropout mask.
            let replica = objective.config.mesh.index(MeshAxis::Data) as u64;
            let seed = self.seed ^ (replica << 40);
            inputs.insert(position, self.random_key(seed, index, KeyPurpose::Dropout));
        }
        let scalars_index = inputs.len() - 1;
        let (shard, step) = objective.compiled(&phase)?;
        if let Some(forward) = &step.forward {
            let saved = self.run(forward, shard, &inputs)?;
            inputs.extend(saved.into_iter().skip(1));
        }
        Ok(PendingBatch {
            phase,
            inputs,
            scalars_index,
        })
    }

    /// Runs the rest of a batch's step. If it `skips`, the step changes no variable.
    fn complete(
        &mut self,
        objective: &mut Objective,
        mut pending: PendingBatch,
        skips: bool,
    ) -> Result<BatchOutput, Error> {
        if skips {
            let input = &mut pending.inputs[pending.scalars_index];
            let mut scalars = input.to_host()?.tensor()?.floats();
            scalars[scalar::SKIP] = 1.0;
            *input = scalars_input(scalars);
        }
        let samples_gradients = objective.config.samples_gradients;
        let (shard, step) = objective.compiled(&pending.phase)?;
        let names = &step.rest.outputs;
        let mut results = HashMap::<&str, Tensor>::new();
        for (name, result) in names
            .iter()
            .zip(self.run(&step.rest, shard, &pending.inputs)?)
        {
            results.insert(name, result.to_host()?.tensor()?.clone());
        }
        results.remove(SENT_FORWARD);
        results.remove(SENT_BACKWARD);
        let is_applied = results
            .remove(IS_APPLIED)
            .is_some_and(|flag| flag.ints() == [1]);
        let grad_norm = results.remove(GRAD_NORM).map(|norm| norm.floats()[0]);
        let mut gradient_samples = Vec::new();
        let sampled = shard.variables.keys().filter(|_| samples_gradients);
        for name in sampled {
            if let Some(sample) = results.remove(&*state_name(name, GRADIENT_SAMPLE)) {
                gradient_samples.push((name.clone(), sample));
            }
        }
        let mut outputs = Vec::new();
        for name in names {
            let Some(output) = results.remove(&**name) else {
                continue;
            };
            // The graph knows a buffer that it only writes as an output, and not as a variable.
            let Some((memory, mirror)) = self.variables.get_mut(name) else {
                outputs.push(output);
                continue;
            };
            let memory = (**memory).as_mut();
            if memory.len() != output.bytes().len() {
                return Err(Error::VariableSize(name.clone()));
            }
            if is_applied {
                memory.copy_from_slice(output.bytes());
                mirror.outdate();
            }
        }
        Ok(BatchOutput {
            outputs,
            grad_norm,
            gradient_samples,
            is_applied,
        })
    }

    /// Runs `program` on the variables, in place.
    fn run(
        &mut self,
        program: &StepProgram,
        shard: &ModelShard,
        inputs: &[Placed],
    ) -> Result<Vec<Placed>, Error> {
        for variable in &program.variables {
            let bytes = element_count(&variable.ty) * variable.ty.dtype.size();
            match self.variable(&variable.name) {
                Some(memory) if memory.len() == bytes => {}
                None if !shard.variables.contains_key(&variable.name) => {
                    let zeros = (zeroed_buffer(bytes)?, Mirror::of_zeros());
                    self.variables.insert(variable.name.clone(), zeros);
                }
                _ => return Err(Error::VariableSize(variable.name.clone())),
            }
        }
        // The program's variables and the trainer's are both sorted by name.
        let mut wanted = program.variables.iter().peekable();
        let used = self.variables.iter_mut();
        let used = used.filter(|(name, _)| wanted.next_if(|own| own.name == **name).is_some());
        let (mut state, mut mirrors): (Vec<_>, Vec<_>) = used
            .map(|(_, (memory, mirror))| ((**memory).as_mut(), mirror))
            .unzip();
        let control = RunControl {
            state: &mut state,
            mirrors: &mut mirrors,
            workspaces: Some(&self.workspaces),
            stream: self.stream,
            ..RunControl::default()
        };
        Ok(program
            .executable
            .run_placed(inputs, &Sizes::default(), control)?)
    }
}

fn scalars_input(scalars: Vec<f64>) -> Placed {
    on_host(Tensor::from_floats(DType::F32, &[scalars.len()], scalars))
}

fn on_host(tensor: Tensor) -> Placed {
    Placed::Host(Datum::Tensor(tensor))
}
