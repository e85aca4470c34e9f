//! What `schwann.torch.Trainer` builds on.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use numpy::{PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use schwann::internal::training::{setting, unwrap, wrap};
use schwann_autodiff::GRADIENT_SUFFIX;
use schwann_comm::Channel;
use schwann_compiler::{Format, Share, Style, TensorPlan};
use schwann_ir::Tensor;
use schwann_ir::ops::{Custom, Implementation, ShapeAndType};
use schwann_runtime::{ExecutionContext, lend_zeros};
use schwann_train::{Axis, Batch, Group, Mesh, Objective, Optimizer, Parallelism, TrainingConfig};

use crate::arguments;
use crate::arrays::{self, Shared};
use crate::error::{failure, without_gil};

/// Steps on memory that arrays share with it.
#[pyclass(module = "schwann._native")]
pub struct Trainer {
    /// Only because a class must be `Sync`. Python's borrowing already keeps two threads apart.
    core: Mutex<Core>,
    host: ExecutionContext,
    format: Format,
    mesh: Mesh,
}

type Arrays<'py> = Vec<Bound<'py, PyUntypedArray>>;

struct Core {
    trainer: schwann_train::Trainer,
    objectives: Vec<Objective>,
}

/// How the ranks divide a step.
#[derive(FromPyObject)]
pub struct Division {
    tp_degree: usize,
    /// The style of each weight.
    tp_plan: Option<HashMap<String, String>>,
    sequence_parallel: bool,
    pp_degree: usize,
    zero1: bool,
}

impl Division {
    fn parallelism(self) -> PyResult<Parallelism> {
        let styled = |(name, style): (String, String)| {
            let unknown = || {
                failure(format!(
                    "`{name}` cannot be split as `{style}`; choose {}",
                    Style::ALL.map(Style::name).join(", ")
                ))
            };
            Ok((
                name.as_str().into(),
                Style::ALL
                    .into_iter()
                    .find(|own| own.name() == style)
                    .ok_or_else(unknown)?,
            ))
        };
        let styles = self
            .tp_plan
            .map(|plan| plan.into_iter().map(styled).collect::<PyResult<_>>())
            .transpose()?;
        let plan = TensorPlan {
            styles,
            splits_tokens: self.sequence_parallel,
            ..TensorPlan::default()
        };
        Ok(Parallelism {
            tensor: self.tp_degree,
            plan,
            pipeline: self.pp_degree,
            divides_optimizer: self.zero1,
        })
    }
}

/// This process's rank in its MPI job, and the number of ranks. The first call waits for all of
/// them.
#[pyfunction]
pub fn job(py: Python) -> PyResult<(usize, usize)> {
    Ok(without_gil(py, schwann_comm::launched)?
        .map_err(failure)?
        .map_or((0, 1), |rank| (rank.index(), rank.count())))
}

/// A parameter group of a PyTorch optimizer.
#[derive(FromPyObject)]
pub struct Settings {
    kind: String,
    rate: f64,
    decay: f64,
    step: u64,
    /// The momentum and the dampening, or the betas.
    shares: [f64; 2],
    eps: f64,
    /// Which of those that the optimizer has are on, by PyTorch's names.
    flags: Vec<String>,
}

impl Settings {
    fn group(&self) -> Group {
        let Self {
            rate,
            decay,
            step,
            shares,
            eps,
            ..
        } = self;
        let has = |flag: &str| self.flags.iter().any(|own| own == flag);
        let optimizer = match self.kind.as_str() {
            "sgd" => Optimizer::Sgd {
                momentum: shares[0],
                dampening: shares[1],
                nesterov: has("nesterov"),
            },
            "adam" => Optimizer::Adam {
                betas: *shares,
                eps: *eps,
                decouples: has("decoupled_weight_decay"),
            },
            _ => Optimizer::Lamb {
                betas: *shares,
                eps: *eps,
                always_adapts: has("always_adapt"),
                clips_trust: has("trust_clip"),
            },
        };
        Group {
            optimizer,
            rate: *rate,
            decay: *decay,
            step: *step,
        }
    }
}

#[pymethods]
impl Trainer {
    #[new]
    #[pyo3(signature = (seed, division, **keywords))]
    fn new(
        py: Python,
        seed: u64,
        division: Division,
        keywords: Option<&Bound<PyDict>>,
    ) -> PyResult<Self> {
        let options = arguments::options(keywords)?;
        let (own, count) = job(py)?;
        let mesh = Mesh::new(division.parallelism()?, own, count).map_err(failure)?;
        let (mut hosts, format) = without_gil(py, || setting(&options, 1))?.map_err(failure)?;
        let host = hosts.remove(0);
        let mut seed = seed.to_le_bytes();
        announce(py, &host, &mut seed)?;
        let core = Core {
            trainer: schwann_train::Trainer::new(u64::from_le_bytes(seed), &host),
            objectives: Vec::new(),
        };
        Ok(Self {
            core: core.into(),
            host,
            format,
            mesh,
        })
    }

    /// Which of the data-parallel ranks this one is, and their number.
    fn data_place(&self) -> (usize, usize) {
        (self.mesh.place(Axis::Data), self.mesh.size(Axis::Data))
    }

    /// Whether it works on copies of PyTorch's tensors, as ranks and GPUs do, and not in their
    /// memory.
    fn keeps_copies(&self) -> bool {
        self.mesh.count() > 1 || self.host.device.is_some()
    }

    /// Gives `array` the elements that it has on rank 0.
    fn announce(&self, name: &str, array: &Bound<PyUntypedArray>) -> PyResult<()> {
        announce(array.py(), &self.host, Shared::new(name, array)?.as_mut())
    }

    /// Copies this rank's share of a variable, or of one `moment` of it, out of the whole `array`.
    fn load(
        &mut self,
        objective: usize,
        name: &str,
        moment: Option<&str>,
        array: &Bound<PyAny>,
    ) -> PyResult<()> {
        let (name, whole, core) = (
            variable(name, moment),
            unwrap(arrays::to_tensor(name, array)?),
            self.core(),
        );
        let Some(share) = core
            .objective(objective)?
            .holding(&name)
            .map(|own| own.share)
        else {
            return Ok(());
        };
        if share.count != whole.len() {
            return Err(failure(schwann_train::Error::Misfit(name)));
        }
        let mut memory = lend_zeros(share.len() * whole.dtype().size()).map_err(failure)?;
        share.take(whole.bytes(), (*memory).as_mut());
        core.trainer.insert(name, memory);
        Ok(())
    }

    /// Whether this rank has a share of the variable.
    fn has(&mut self, name: &str) -> bool {
        self.core().trainer.variable(name).is_some()
    }

    /// The first rank that gives another `intention`, once all have given theirs.
    fn dissenter(&self, py: Python, intention: &[u8]) -> PyResult<Option<usize>> {
        let Some(rank) = &self.host.rank else {
            return Ok(None);
        };
        without_gil(py, || rank.dissenter("intention", intention))?.map_err(failure)
    }

    /// Makes a moment start from zero again.
    fn forget(&mut self, name: &str, moment: &str) {
        let name = variable(name, Some(moment));
        self.core().trainer.retain(|other| other != &*name);
    }

    /// Copies the shares of all ranks into the whole `array`.
    fn gather(
        &mut self,
        name: &str,
        moment: Option<&str>,
        array: &Bound<PyUntypedArray>,
    ) -> PyResult<()> {
        let name = variable(name, moment);
        let rank = self.host.rank.clone().filter(|rank| rank.count() > 1);
        let Core {
            trainer,
            objectives,
        } = self.core();
        let mut whole = Shared::new(&name, array)?;
        let count = array.len();
        without_gil(array.py(), || trainer.fetch())?.map_err(failure)?;
        let holding = objectives
            .iter()
            .find_map(|objective| objective.holding(&name))
            .filter(|own| own.is_first);
        let own = holding.map(|own| own.share).zip(trainer.variable(&name));
        let mut put = |share: Share, part: &[u8]| {
            if share.count != count || part.len() != share.len() * array.dtype().itemsize() {
                return Err(failure(schwann_train::Error::Misfit(name.clone())));
            }
            share.put(part, whole.as_mut());
            Ok(())
        };
        let Some(rank) = rank else {
            return own.map_or(Ok(()), |(share, part)| put(share, part));
        };
        let share = serde_json::to_vec(&own.as_ref().map(|(share, _)| share)).map_err(failure)?;
        let bytes = own.map_or(&[][..], |(_, bytes)| bytes);
        let exchange = || {
            Ok::<_, schwann_comm::Error>((
                rank.exchange(&name, &share)?,
                rank.exchange(&name, bytes)?,
            ))
        };
        let (shares, parts) = without_gil(array.py(), exchange)?.map_err(failure)?;
        for (share, part) in shares.iter().zip(parts) {
            serde_json::from_slice::<Option<Share>>(share)
                .map_err(failure)?
                .map_or(Ok(()), |share| put(share, &part))?;
        }
        Ok(())
    }

    /// The bytes of each variable on this rank.
    fn memory(&mut self) -> HashMap<String, usize> {
        self.core()
            .trainer
            .variables()
            .map(|(name, memory)| (name.to_string(), memory.len()))
            .collect()
    }

    /// Makes `array` the memory of a variable, or of one `moment` of it.
    fn share(
        &mut self,
        name: &str,
        moment: Option<&str>,
        array: &Bound<PyUntypedArray>,
    ) -> PyResult<()> {
        let name = variable(name, moment);
        let memory = Shared::new(&name, array)?;
        let trainer = &mut self.core().trainer;
        let own = memory.as_ref().as_ptr_range();
        for (other, theirs) in trainer
            .variables()
            .filter(|(other, _)| **other != name)
            .map(|(other, memory)| (other, memory.as_ptr_range()))
        {
            if own.start.max(theirs.start) < own.end.min(theirs.end) {
                return Err(failure(format!(
                    "`{name}` and `{other}` overlap in memory; make them one tensor, or clone one"
                )));
            }
        }
        trainer.insert(name, Box::new(memory));
        Ok(())
    }

    /// Adds the objective that the ATen graph `text` computes. Gives its number, and the parameters
    /// that it trains. Each of the `callbacks` is a function and its gradient, from a list of
    /// arrays to another.
    fn add(
        &mut self,
        py: Python,
        text: &str,
        groups: HashMap<String, usize>,
        callbacks: HashMap<String, (Py<PyAny>, Py<PyAny>)>,
        clip: Option<f64>,
        recomputes: bool,
    ) -> PyResult<(usize, Vec<String>)> {
        let mut host = self.host.clone();
        for (name, (function, gradient)) in callbacks {
            host.operators.insert(
                schwann_torch::CALLBACKS,
                &format!("{name}{GRADIENT_SUFFIX}"),
                Arc::new(Callback(gradient)),
            );
            host.operators.insert(
                schwann_torch::CALLBACKS,
                &name,
                Arc::new(Callback(function)),
            );
        }
        let groups = groups
            .into_iter()
            .map(|(name, group)| (name.into(), group))
            .collect();
        let recipe = TrainingConfig {
            groups,
            format: self.format,
            clip,
            recomputes,
            samples: false,
            mesh: self.mesh.clone(),
        };
        let objective = without_gil(py, || {
            let module = schwann_torch::import(text, Vec::new()).map_err(failure)?;
            Objective::new(module, recipe, host).map_err(failure)
        })??;
        let trained = objective.trained().map(|name| name.to_string()).collect();
        let objectives = &mut self.core().objectives;
        objectives
            .iter()
            .try_for_each(|earlier| objective.expect_divided_as(earlier))
            .map_err(failure)?;
        objectives.push(objective);
        Ok((objectives.len() - 1, trained))
    }

    /// Drops all objectives.
    fn clear(&mut self) {
        self.core().objectives.clear();
        // The next may be divided otherwise.
        if self.keeps_copies() {
            self.core().trainer.retain(|_| false);
        }
    }

    /// Takes the inputs and the weight of each batch. Gives the outputs of each, the loss first,
    /// and the norm of the gradients if it was taken.
    fn step<'py>(
        &mut self,
        py: Python<'py>,
        objective: usize,
        batches: Vec<(Vec<Bound<'py, PyAny>>, f64)>,
        groups: Option<Vec<Settings>>,
    ) -> PyResult<(Vec<Arrays<'py>>, Option<f64>)> {
        let groups: Option<Vec<Group>> =
            groups.map(|all| all.iter().map(Settings::group).collect());
        let batches = batches
            .iter()
            .map(|(inputs, weight)| Ok((tensors(inputs)?, *weight)))
            .collect::<PyResult<Vec<_>>>()?;
        let Core {
            trainer,
            objectives,
        } = self.core();
        let objective = objectives.get_mut(objective).ok_or_else(no_objective)?;
        let batch = |turn: usize| {
            Ok::<_, schwann_train::Error>(Batch {
                inputs: batches[turn].0.clone(),
                weight: batches[turn].1,
            })
        };
        let step = || {
            schwann_runtime::on_openmp(|| {
                trainer.step(objective, batches.len(), batch, groups.as_deref())
            })
        };
        let reports = without_gil(py, step)?.map_err(failure)?;
        let norm = reports.last().and_then(|last| last.norm);
        let outputs = reports
            .into_iter()
            .map(|report| to_arrays(py, report.outputs))
            .collect::<PyResult<_>>()?;
        Ok((outputs, norm))
    }

    /// The kinds of step that have been compiled for the objectives.
    fn compilations(&mut self) -> usize {
        self.core()
            .objectives
            .iter()
            .map(Objective::compilations)
            .sum()
    }
}

impl Trainer {
    fn core(&mut self) -> &mut Core {
        self.core.get_mut().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Core {
    fn objective(&self, number: usize) -> PyResult<&Objective> {
        self.objectives.get(number).ok_or_else(no_objective)
    }
}

fn no_objective() -> PyErr {
    failure("there is no such objective")
}

fn variable(name: &str, moment: Option<&str>) -> schwann_ir::Name {
    moment.map_or(name.into(), |moment| {
        schwann_train::Trainer::moment(name, moment)
    })
}

/// Gives `bytes` the contents that they have on rank 0.
fn announce(py: Python, host: &ExecutionContext, bytes: &mut [u8]) -> PyResult<()> {
    let (Some(rank), channel) = (&host.rank, Channel::of("announcement")) else {
        return Ok(());
    };
    let announce = || match rank.index() {
        // The others answer, so that rank 0 never holds a whole model for each of them.
        0 => rank.others().try_for_each(|peer| {
            rank.send(peer, channel, (&*bytes).into());
            rank.receive(peer, channel).map(drop)
        }),
        _ => rank
            .receive_exactly(0, channel, bytes.len())
            .map(|message| {
                bytes.copy_from_slice(&message);
                rank.send(0, channel, [][..].into());
            }),
    };
    without_gil(py, announce)?.map_err(failure)
}

fn tensors(arrays: &[Bound<PyAny>]) -> PyResult<Vec<Tensor>> {
    arrays
        .iter()
        .enumerate()
        .map(|(place, array)| arrays::to_tensor(&place.to_string(), array).map(unwrap))
        .collect()
}

fn to_arrays(py: Python<'_>, tensors: Vec<Tensor>) -> PyResult<Arrays<'_>> {
    tensors
        .into_iter()
        .enumerate()
        .map(|(place, tensor)| arrays::to_array(py, &place.to_string(), wrap(tensor)))
        .collect()
}

/// An operator that stays in PyTorch.
struct Callback(Py<PyAny>);

impl Implementation for Callback {
    fn infer_shapes(
        &self,
        _: &Custom,
        _: &[ShapeAndType],
        _: usize,
    ) -> Result<Vec<ShapeAndType>, String> {
        Err("only PyTorch knows its results".into())
    }

    fn run(&self, _: &Custom, inputs: &[Tensor], _: usize) -> Result<Vec<Tensor>, String> {
        let call = |py: Python| {
            tensors(
                &self
                    .0
                    .bind(py)
                    .call1((to_arrays(py, inputs.to_vec())?,))?
                    .extract::<Vec<_>>()?,
            )
        };
        Python::attach(call).map_err(|error| error.to_string())
    }
}
