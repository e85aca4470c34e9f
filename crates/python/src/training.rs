//! What `schwann.torch.Trainer` builds on.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use numpy::PyUntypedArray;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use schwann::training::{setting, unwrap, wrap};
use schwann_compiler::Format;
use schwann_grad::GRADIENT_SUFFIX;
use schwann_ir::Tensor;
use schwann_ir::ops::{Custom, Implementation, Outline};
use schwann_runtime::Host;
use schwann_train::{Group, Objective, Optimizer, Recipe};

use crate::arguments;
use crate::arrays::{self, Shared};
use crate::error::{failure, without_gil};

/// Steps on memory that arrays share with it.
#[pyclass(module = "schwann._native")]
pub struct Trainer {
    /// Only because a class must be `Sync`. Python's borrowing already keeps two threads apart.
    core: Mutex<Core>,
    host: Host,
    format: Format,
}

struct Core {
    trainer: schwann_train::Trainer,
    objectives: Vec<Objective>,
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
        let (Self { rate, decay, step, shares, eps, .. }, has) =
            (self, |flag: &str| self.flags.iter().any(|own| own == flag));
        let optimizer = match self.kind.as_str() {
            "sgd" => Optimizer::Sgd { momentum: shares[0], dampening: shares[1], nesterov: has("nesterov") },
            "adam" => Optimizer::Adam { betas: *shares, eps: *eps, decouples: has("decoupled_weight_decay") },
            _ => Optimizer::Lamb {
                betas: *shares,
                eps: *eps,
                always_adapts: has("always_adapt"),
                clips_trust: has("trust_clip"),
            },
        };
        Group { optimizer, rate: *rate, decay: *decay, step: *step }
    }
}

#[pymethods]
impl Trainer {
    #[new]
    #[pyo3(signature = (seed, **keywords))]
    fn new(seed: u64, keywords: Option<&Bound<PyDict>>) -> PyResult<Self> {
        let (host, format) = setting(&arguments::options(keywords)?).map_err(failure)?;
        let core = Core { trainer: schwann_train::Trainer::new(seed, &host), objectives: Vec::new() };
        Ok(Self { core: core.into(), host, format })
    }

    /// Makes `array` the memory of a variable, or of one `moment` of it.
    fn share(&mut self, name: &str, moment: Option<&str>, array: &Bound<PyUntypedArray>) -> PyResult<()> {
        let name = moment.map_or(name.into(), |moment| schwann_train::Trainer::moment(name, moment));
        let (memory, variables) = (Shared::new(&name, array)?, &mut self.core().trainer.variables);
        variables.remove(&name);
        let own = memory.as_ref().as_ptr_range();
        for (other, theirs) in variables.iter().map(|(other, memory)| (other, (**memory).as_ref().as_ptr_range())) {
            if own.start.max(theirs.start) < own.end.min(theirs.end) {
                return Err(failure(format!(
                    "`{name}` and `{other}` overlap in memory; make them one tensor, or clone one"
                )));
            }
        }
        variables.insert(name, Box::new(memory));
        Ok(())
    }

    /// Adds the objective that the ATen graph `text` computes. Gives its number, and the parameters that it trains.
    /// Each of the `callbacks` is a function and its gradient, from a list of arrays to another.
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
                schwann_aten::CALLBACKS,
                &format!("{name}{GRADIENT_SUFFIX}"),
                Arc::new(Callback(gradient)),
            );
            host.operators.insert(schwann_aten::CALLBACKS, &name, Arc::new(Callback(function)));
        }
        let groups = groups.into_iter().map(|(name, group)| (name.into(), group)).collect();
        let recipe = Recipe { groups, format: self.format, clip, recomputes, samples: false };
        let objective = without_gil(py, || {
            let module = schwann_aten::import(text, Vec::new()).map_err(failure)?;
            Objective::new(module, recipe, host).map_err(failure)
        })??;
        let (trained, objectives) =
            (objective.trained().map(|name| name.to_string()).collect(), &mut self.core().objectives);
        objectives.push(objective);
        Ok((objectives.len() - 1, trained))
    }

    /// Drops all objectives.
    fn clear(&mut self) {
        self.core().objectives.clear();
    }

    /// Gives the outputs, and the norm of the gradients if it was taken.
    fn step<'py>(
        &mut self,
        py: Python<'py>,
        objective: usize,
        inputs: Vec<Bound<'py, PyAny>>,
        weight: f64,
        groups: Option<Vec<Settings>>,
    ) -> PyResult<(Vec<Bound<'py, PyUntypedArray>>, Option<f64>)> {
        let groups: Option<Vec<Group>> = groups.map(|all| all.iter().map(Settings::group).collect());
        let (inputs, Core { trainer, objectives }) = (tensors(&inputs)?, self.core());
        let objective = objectives.get_mut(objective).ok_or_else(|| failure("there is no such objective"))?;
        let step = || schwann_runtime::on_openmp(|| trainer.step(objective, &inputs, weight, groups.as_deref()));
        let report = without_gil(py, step)?.map_err(failure)?;
        Ok((to_arrays(py, report.outputs)?, report.norm))
    }

    /// The kinds of step that have been compiled for the objectives.
    fn compilations(&mut self) -> usize {
        self.core().objectives.iter().map(Objective::compilations).sum()
    }
}

impl Trainer {
    fn core(&mut self) -> &mut Core {
        self.core.get_mut().unwrap_or_else(PoisonError::into_inner)
    }
}

fn tensors(arrays: &[Bound<PyAny>]) -> PyResult<Vec<Tensor>> {
    arrays.iter().enumerate().map(|(place, array)| arrays::to_tensor(&place.to_string(), array).map(unwrap)).collect()
}

fn to_arrays(py: Python<'_>, tensors: Vec<Tensor>) -> PyResult<Vec<Bound<'_, PyUntypedArray>>> {
    tensors
        .into_iter()
        .enumerate()
        .map(|(place, tensor)| arrays::to_array(py, &place.to_string(), wrap(tensor)))
        .collect()
}

/// An operator that stays in PyTorch.
struct Callback(Py<PyAny>);

impl Implementation for Callback {
    fn outline(&self, _: &Custom, _: &[Outline], _: usize) -> Result<Vec<Outline>, String> {
        Err("only PyTorch knows its results".into())
    }

    fn run(&self, _: &Custom, inputs: &[Tensor], _: usize) -> Result<Vec<Tensor>, String> {
        let call =
            |py: Python| tensors(&self.0.bind(py).call1((to_arrays(py, inputs.to_vec())?,))?.extract::<Vec<_>>()?);
        Python::attach(call).map_err(|error| error.to_string())
    }
}
