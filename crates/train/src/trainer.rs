//! The memory of a model in training, and the steps on it.

use std::collections::{BTreeMap, HashMap};

use schwann_formulas::random::KEY;
use schwann_ir::ops::Stream;
use schwann_ir::{DType, Datum, Name, Sizes, Tensor};
use schwann_runtime::{Control, Host, Lent, Workspaces};

use crate::step::{IS_TAKEN, NORM, Phase, SAMPLED, companion};
use crate::{Error, Group, Objective};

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

/// What a step found.
#[derive(Debug)]
pub struct Report {
    /// Those of the objective, the loss first, without the updates of variables.
    pub outputs: Vec<Tensor>,
    /// The length of all gradients before they were clipped, if it was needed.
    pub norm: Option<f64>,
    /// Some elements of the gradient of each parameter, if the recipe asks for them.
    pub samples: Vec<(Name, Tensor)>,
}

impl Report {
    /// The first output.
    pub fn loss(&self) -> f64 {
        self.outputs[0].floats()[0]
    }
}

/// Takes steps.
pub struct Trainer {
    /// The elements of each variable. The optimizer's own are added, as zeros, when they are missing.
    pub variables: BTreeMap<Name, Box<dyn Lent>>,
    /// How far it has come.
    pub progress: Progress,
    has_sums: bool,
    workspaces: Workspaces,
}

impl Trainer {
    /// One without variables.
    pub fn new(seed: u64, host: &Host) -> Self {
        let progress = Progress { seed, steps: 0, loss_scale: FIRST_LOSS_SCALE, calm_steps: 0 };
        Self {
            variables: BTreeMap::new(),
            progress,
            has_sums: false,
            workspaces: Workspaces::lasting(host.meter.clone()),
        }
    }

    /// The name of the variable that holds one of the [moments](Group::moments) of `parameter`.
    pub fn moment(parameter: &str, moment: &str) -> Name {
        companion(parameter, moment)
    }

    /// Only the forward pass. Here and in a step, the `inputs` are those of the objective without its [`KEY`].
    pub fn evaluate(&mut self, objective: &mut Objective, inputs: &[Tensor]) -> Result<Report, Error> {
        self.run(objective, &Phase::Evaluate, inputs, vec![0.0; 2]).map(|(report, _)| report)
    }

    /// Takes the gradients of `weight` times the loss. With `groups` it updates the parameters by those and any that have
    /// been saved up; without, it saves them up. If the loss is not finite, nothing changes.
    pub fn step(
        &mut self,
        objective: &mut Objective,
        inputs: &[Tensor],
        weight: f64,
        groups: Option<&[Group]>,
    ) -> Result<Report, Error> {
        let phase = groups.map_or(Phase::Accumulate, |groups| Phase::Update {
            rules: groups.iter().map(Group::rule).collect(),
            has_sums: self.has_sums,
        });
        let mut scale = if objective.scales_loss { self.progress.loss_scale } else { 1.0 };
        let report = loop {
            let coefficients = groups.into_iter().flatten().flat_map(Group::coefficients);
            match self.run(
                objective,
                &phase,
                inputs,
                [weight * scale, scale.recip()].into_iter().chain(coefficients).collect(),
            )? {
                (report, true) => break report,
                (report, _) if !report.loss().is_finite() => return Err(Error::NotFinite("loss")),
                _ if objective.scales_loss && scale > LEAST_LOSS_SCALE => {
                    (scale, self.progress.calm_steps) = (scale / 2.0, 0)
                }
                _ => return Err(Error::NotFinite("gradient")),
            }
        };
        if objective.scales_loss {
            self.progress.calm_steps = (self.progress.calm_steps + 1) % CALM_STEPS;
            self.progress.loss_scale = if self.progress.calm_steps == 0 { 2.0 * scale } else { scale };
        }
        self.progress.steps += 1;
        self.has_sums = groups.is_none();
        Ok(report)
    }

    /// Also whether the step was taken.
    fn run(
        &mut self,
        objective: &mut Objective,
        phase: &Phase,
        inputs: &[Tensor],
        settings: Vec<f64>,
    ) -> Result<(Report, bool), Error> {
        let key = |purpose: i64| {
            let own = Stream::new([self.progress.seed as i64, 2 * self.progress.steps as i64 + purpose]).key();
            Tensor::from_ints(DType::I64, &[], [own.into()])
        };
        let own = [key(1), Tensor::from_floats(DType::F32, &[settings.len()], settings)];
        let mut inputs: Vec<Datum> = inputs.iter().cloned().chain(own).map(Datum::Tensor).collect();
        if let Some(place) = objective.graph.inputs().iter().position(|port| &*port.name == KEY) {
            inputs.insert(place, Datum::Tensor(key(0)));
        }
        let (given, trained): (Vec<Name>, Vec<Name>) = (
            objective.graph.variables().into_iter().map(|own| own.name).collect(),
            objective.trained().cloned().collect(),
        );
        let compiled = objective.compiled(phase)?;

        for variable in &compiled.variables {
            let bytes = variable.ty.count().as_size().expect("a weight has a fixed size") * variable.ty.dtype.size();
            if !self.variables.contains_key(&variable.name) && given.binary_search(&variable.name).is_err() {
                self.variables.insert(variable.name.clone(), schwann_runtime::lend_zeros(bytes)?);
            }
            if self.variables.get(&variable.name).is_none_or(|memory| (**memory).as_ref().len() != bytes) {
                return Err(Error::Misfit(variable.name.clone()));
            }
        }
        // Both are in the order of their names.
        let is_used = |name: &Name| compiled.variables.binary_search_by_key(&name, |variable| &variable.name).is_ok();
        let used = self.variables.iter_mut().filter(|(name, _)| is_used(name));
        let mut state: Vec<&mut [u8]> = used.map(|(_, memory)| (**memory).as_mut()).collect();
        let control = Control { state: &mut state, workspaces: Some(&self.workspaces), ..Control::default() };
        let results = compiled.executable.run_with(&inputs, &Sizes::default(), control)?;

        let tensors = results.iter().map(|result| result.tensor().cloned()).collect::<Result<Vec<_>, _>>()?;
        let mut named: HashMap<&str, Tensor> = compiled.outputs.iter().map(|name| &**name).zip(tensors).collect();
        let is_taken = named.remove(IS_TAKEN).is_some_and(|flag| flag.ints() == [1]);
        let norm = named.remove(NORM).map(|norm| norm.floats()[0]);
        let samples = trained
            .into_iter()
            .filter_map(|name| Some((name.clone(), named.remove(&*companion(&name, SAMPLED))?)))
            .collect();
        let mut outputs = Vec::new();
        for (name, output) in compiled.outputs.iter().filter_map(|name| Some((name, named.remove(&**name)?))) {
            // The graph does not know a buffer as a variable if it only writes it.
            match self.variables.get_mut(name).map(|memory| (**memory).as_mut()) {
                Some(memory) if memory.len() != output.bytes().len() => return Err(Error::Misfit(name.clone())),
                Some(memory) if is_taken => memory.copy_from_slice(output.bytes()),
                Some(_) => {}
                None => outputs.push(output),
            }
        }
        Ok((Report { outputs, norm, samples }, is_taken))
    }
}
