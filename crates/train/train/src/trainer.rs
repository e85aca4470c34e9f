//! The memory of a model in training, and the steps on it.

use std::collections::{BTreeMap, HashMap, VecDeque};

use schwann_decompose::random::KEY;
use schwann_ir::ops::RandomStream;
use schwann_ir::{DType, Datum, Name, Sizes, Tensor};
use schwann_runtime::{Control, ExecutionContext, Lent, Mirror, Workspaces};

use crate::objective::Program;
use crate::portion::{Portion, element_count};
use crate::relay::{SENT_BACK, SENT_ON};
use crate::step::{IS_TAKEN, NORM, Phase, SAMPLED, SUM, companion, setting};
use crate::{Axis, Error, Group, Objective};

/// Small gradients vanish in `float16`, so the loss is scaled up as far as the large ones allow.
const FIRST_LOSS_SCALE: f64 = 65536.0;
/// After this many steps without an overflow, twice the scale is tried.
const CALM_STEPS: u64 = 2000;
/// Gradients that overflow even at this scale are not finite.
const LEAST_LOSS_SCALE: f64 = 1.0 / 65536.0;

/// All that later steps depend on, besides the variables.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Progress {
    /// Of all random numbers.
    pub seed: u64,
    /// Those that were taken, whether they updated or accumulated.
    pub steps: u64,
    /// For objectives that need one.
    pub loss_scale: f64,
    /// The steps since that last changed.
    pub calm_steps: u64,
}

/// What goes through the model at once.
pub struct Batch {
    /// Those of the objective, without its [`KEY`]. Ranks that share a layer or a pipeline need the
    /// same.
    pub inputs: Vec<Tensor>,
    /// What its loss counts for. The gradients of all batches and of all data-parallel ranks are
    /// added.
    pub weight: f64,
}

/// A batch whose forward pass may have been made.
struct Begun {
    phase: Phase,
    /// With the settings at `settings`, and then what that pass has saved.
    inputs: Vec<Datum>,
    settings: usize,
}

/// What a batch gave.
#[derive(Debug)]
pub struct Report {
    /// Those of the objective, the loss first, without the updates of variables. In a step that is
    /// the loss over all data-parallel ranks. In a pipeline the others are only in their own stage.
    pub outputs: Vec<Tensor>,
    /// The length of all gradients before they were clipped, if it was needed.
    pub norm: Option<f64>,
    /// Some elements of the gradient of each parameter, if the recipe asks for them.
    pub samples: Vec<(Name, Tensor)>,
    is_taken: bool,
}

impl Report {
    /// The first output.
    pub fn loss(&self) -> f64 {
        self.outputs[0].floats()[0]
    }
}

/// Takes steps.
pub struct Trainer {
    /// The optimizer's own are added, as zeros, when they are missing.
    variables: BTreeMap<Name, (Box<dyn Lent>, Mirror)>,
    /// How far it has come.
    pub progress: Progress,
    has_sums: bool,
    workspaces: Workspaces,
}

impl Trainer {
    /// One without variables.
    pub fn new(seed: u64, host: &ExecutionContext) -> Self {
        let progress = Progress {
            seed,
            steps: 0,
            loss_scale: FIRST_LOSS_SCALE,
            calm_steps: 0,
        };
        Self {
            variables: BTreeMap::new(),
            progress,
            has_sums: false,
            workspaces: Workspaces::lasting(host.meter.clone()),
        }
    }

    /// Makes `memory` hold the elements of a variable.
    pub fn insert(&mut self, name: Name, memory: Box<dyn Lent>) {
        self.variables.insert(name, (memory, Mirror::default()));
    }

    /// Keeps only the variables whose names `stay`.
    pub fn retain(&mut self, stay: impl Fn(&str) -> bool) {
        self.variables.retain(|name, _| stay(name));
    }

    /// The elements of a variable. Those that are on a GPU are as of the last [`Self::fetch`].
    pub fn variable(&self, name: &str) -> Option<&[u8]> {
        self.variables
            .get(name)
            .map(|(memory, _)| (**memory).as_ref())
    }

    /// Likewise, all of them.
    pub fn variables(&self) -> impl Iterator<Item = (&Name, &[u8])> {
        self.variables
            .iter()
            .map(|(name, (memory, _))| (name, (**memory).as_ref()))
    }

    /// Brings the variables that steps have changed on a GPU to the host.
    pub fn fetch(&mut self) -> Result<(), Error> {
        Ok(self
            .variables
            .values_mut()
            .try_for_each(|(memory, mirror)| mirror.fetch((**memory).as_mut()))?)
    }

    /// The name of the variable that holds one of the [moments](Group::moments) of `parameter`.
    pub fn moment(parameter: &str, moment: &str) -> Name {
        companion(parameter, moment)
    }

    /// Only the forward pass.
    pub fn evaluate(
        &mut self,
        objective: &mut Objective,
        inputs: Vec<Tensor>,
    ) -> Result<Report, Error> {
        let begun = self.begin(
            objective,
            Phase::Evaluate,
            inputs,
            0,
            vec![0.0; setting::COUNT],
        )?;
        self.complete(objective, begun, false)
    }

    /// Takes the gradients of `count` batches. With `groups` it updates the parameters by those;
    /// without, it saves them up for later steps, which must then have one batch each. If a loss is
    /// not finite, no parameter changes.
    pub fn step<E: From<Error> + ToString>(
        &mut self,
        objective: &mut Objective,
        count: usize,
        batch: impl Fn(usize) -> Result<Batch, E>,
        groups: Option<&[Group]>,
    ) -> Result<Vec<Report>, E> {
        let mut scale = if objective.scales_loss {
            self.progress.loss_scale
        } else {
            1.0
        };
        let reports = loop {
            let rank = objective.host.rank.clone();
            let mut attempt = || self.attempt(objective, count, &batch, groups, scale);
            let outcome = if let Some(rank) = rank {
                rank.round(attempt)
            } else {
                attempt()
            };
            match outcome {
                Ok(reports) if reports.iter().all(|report| report.is_taken) => break reports,
                _ if count > 1 => self.retain(|name| !name.ends_with(SUM)),
                _ => {}
            }
            if outcome?.iter().any(|report| !report.loss().is_finite()) {
                return Err(Error::NotFinite("loss").into());
            } else if !objective.scales_loss || scale <= LEAST_LOSS_SCALE {
                return Err(Error::NotFinite("gradient").into());
            }
            scale = scale / 2.0;
            self.progress.calm_steps = 0;
        };
        if objective.scales_loss {
            self.progress.calm_steps = (self.progress.calm_steps + 1) % CALM_STEPS;
            self.progress.loss_scale = if self.progress.calm_steps == 0 {
                2.0 * scale
            } else {
                scale
            };
        }
        self.progress.steps += count as u64;
        self.has_sums = groups.is_none();
        Ok(reports)
    }

    /// Each stage runs ahead by as many forward passes as there are stages after it, and then takes
    /// turns between forward and backward passes: 1F1B. So it keeps the activations of only that
    /// many batches.
    fn attempt<E: From<Error>>(
        &mut self,
        objective: &mut Objective,
        count: usize,
        batch: &impl Fn(usize) -> Result<Batch, E>,
        groups: Option<&[Group]>,
        scale: f64,
    ) -> Result<Vec<Report>, E> {
        let lead = objective.recipe.mesh.size(Axis::Pipeline)
            - 1
            - objective.recipe.mesh.place(Axis::Pipeline);
        let mut under_way = VecDeque::new();
        let mut reports = Vec::<Report>::new();
        for turn in 0..count + lead {
            if turn < count {
                let Batch { inputs, weight } = batch(turn)?;
                let groups = groups.filter(|_| turn + 1 == count);
                let phase = groups.map_or(Phase::Accumulate, |groups| Phase::Update {
                    rules: groups.iter().map(Group::rule).collect(),
                    has_sums: self.has_sums || count > 1,
                });
                let settings = [weight * scale, scale.recip(), 0.0]
                    .into_iter()
                    .chain(groups.into_iter().flatten().flat_map(Group::coefficients));
                under_way.push_back(self.begin(
                    objective,
                    phase,
                    inputs,
                    turn,
                    settings.collect(),
                )?);
            }
            if turn >= lead {
                let begun = under_way.pop_front().expect("it has begun");
                let vetoes = reports.iter().any(|report| !report.is_taken);
                reports.push(self.complete(objective, begun, vetoes)?);
            }
        }
        Ok(reports)
    }

    fn begin(
        &mut self,
        objective: &mut Objective,
        phase: Phase,
        inputs: Vec<Tensor>,
        turn: usize,
        settings: Vec<f64>,
    ) -> Result<Begun, Error> {
        let key = |seed: u64, purpose: i64| {
            let own = RandomStream::new([
                seed as i64,
                2 * (self.progress.steps + turn as u64) as i64 + purpose,
            ])
            .key();
            Tensor::from_ints(DType::I64, &[], [own.into()])
        };
        let own = [
            key(self.progress.seed, 1),
            Tensor::from_floats(DType::F32, &[settings.len()], settings),
        ];
        let mut inputs: Vec<Datum> = inputs.into_iter().chain(own).map(Datum::Tensor).collect();
        if let Some(place) = objective
            .portion
            .graph
            .inputs()
            .iter()
            .position(|port| &*port.name == KEY)
        {
            // Each replica drops other elements.
            let replica = objective.recipe.mesh.place(Axis::Data) as u64;
            inputs.insert(
                place,
                Datum::Tensor(key(self.progress.seed ^ replica << 40, 0)),
            );
        }
        let settings = inputs.len() - 1;
        let (portion, compiled) = objective.compiled(&phase)?;
        if let Some(forward) = &compiled.forward {
            inputs.extend(self.run(forward, portion, &inputs)?.into_iter().skip(1));
        }
        Ok(Begun {
            phase,
            inputs,
            settings,
        })
    }

    fn complete(
        &mut self,
        objective: &mut Objective,
        mut begun: Begun,
        vetoes: bool,
    ) -> Result<Report, Error> {
        if vetoes {
            let mut settings = begun.inputs[begun.settings].tensor()?.floats();
            settings[setting::VETO] = 1.0;
            begun.inputs[begun.settings] =
                Datum::Tensor(Tensor::from_floats(DType::F32, &[settings.len()], settings));
        }
        let (portion, compiled) = objective.compiled(&begun.phase)?;
        let names = &compiled.rest.outputs;
        let results = self.run(&compiled.rest, portion, &begun.inputs)?;
        let tensors = results
            .iter()
            .map(|result| result.tensor().cloned())
            .collect::<Result<Vec<_>, _>>()?;
        let mut named: HashMap<&str, Tensor> =
            names.iter().map(|name| &**name).zip(tensors).collect();
        named.retain(|name, _| ![SENT_ON, SENT_BACK].contains(name));
        let is_taken = named
            .remove(IS_TAKEN)
            .is_some_and(|flag| flag.ints() == [1]);
        let norm = named.remove(NORM).map(|norm| norm.floats()[0]);
        let samples = portion
            .variables
            .keys()
            .filter_map(|name| Some((name.clone(), named.remove(&*companion(name, SAMPLED))?)))
            .collect();
        let mut outputs = Vec::new();
        for (name, output) in names
            .iter()
            .filter_map(|name| Some((name, named.remove(&**name)?)))
        {
            // The graph does not know a buffer as a variable if it only writes it.
            match self
                .variables
                .get_mut(name)
                .map(|(memory, mirror)| ((**memory).as_mut(), mirror))
            {
                Some((memory, _)) if memory.len() != output.bytes().len() => {
                    return Err(Error::Misfit(name.clone()));
                }
                Some((memory, mirror)) if is_taken => {
                    memory.copy_from_slice(output.bytes());
                    mirror.outdate();
                }
                Some(_) => {}
                None => outputs.push(output),
            }
        }
        Ok(Report {
            outputs,
            norm,
            samples,
            is_taken,
        })
    }

    fn run(
        &mut self,
        program: &Program,
        portion: &Portion,
        inputs: &[Datum],
    ) -> Result<Vec<Datum>, Error> {
        for variable in &program.variables {
            let bytes = element_count(&variable.ty) * variable.ty.dtype.size();
            if !self.variables.contains_key(&variable.name)
                && !portion.variables.contains_key(&variable.name)
            {
                self.variables.insert(
                    variable.name.clone(),
                    (schwann_runtime::lend_zeros(bytes)?, Mirror::of_zeros()),
                );
            }
            if self
                .variable(&variable.name)
                .is_none_or(|memory| memory.len() != bytes)
            {
                return Err(Error::Misfit(variable.name.clone()));
            }
        }
        // Both are in the order of their names.
        let is_used = |name: &Name| {
            program
                .variables
                .binary_search_by_key(&name, |variable| &variable.name)
                .is_ok()
        };
        let used = self.variables.iter_mut().filter(|(name, _)| is_used(name));
        let (mut state, mut mirrors): (Vec<_>, Vec<_>) = used
            .map(|(_, (memory, mirror))| ((**memory).as_mut(), mirror))
            .unzip();
        let control = Control {
            state: &mut state,
            mirrors: &mut mirrors,
            workspaces: Some(&self.workspaces),
            ..Control::default()
        };
        Ok(program
            .executable
            .run_with(inputs, &Sizes::default(), control)?)
    }
}
