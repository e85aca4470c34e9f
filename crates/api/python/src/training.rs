//! The native half of `schwann.torch.Trainer`.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use numpy::{PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use schwann::Tensor;
use schwann::capture::on_openmp;
use schwann::train::{
    self, Batch, Callback, CudaBatch, Objective, Optimizer, Parallelism, ParamGroup, StepOutput,
};

use crate::arrays::{self, Shared};
use crate::error::{failure, without_gil};
use crate::{arguments, cuda, dlpack};

type Arrays<'py> = Vec<Bound<'py, PyUntypedArray>>;

/// This process's rank in its MPI job, and the number of ranks. The first call waits for all of
/// them.
#[pyfunction]
pub fn job(py: Python) -> PyResult<(usize, usize)> {
    let job = without_gil(py, schwann::distributed::job)?.map_err(failure)?;
    Ok(job.map_or((0, 1), |job| (job.rank(), job.world_size())))
}

/// The dataclass `ParallelConfig` of `schwann.torch._ranks`.
#[derive(FromPyObject)]
pub struct ParallelConfig {
    tp_degree: usize,
    /// The style of each weight.
    tp_plan: Option<HashMap<String, String>>,
    sequence_parallel: bool,
    pp_degree: usize,
    zero1: bool,
}

impl From<ParallelConfig> for Parallelism {
    fn from(config: ParallelConfig) -> Self {
        let parallelism = Self::new()
            .tp_degree(config.tp_degree)
            .sequence_parallel(config.sequence_parallel)
            .pp_degree(config.pp_degree)
            .zero1(config.zero1);
        match config.tp_plan {
            Some(plan) => parallelism.tp_plan(plan),
            None => parallelism,
        }
    }
}

/// The dataclass `GroupSettings` of `schwann.torch._optimizer`.
#[derive(FromPyObject)]
pub struct GroupSettings {
    kind: String,
    learning_rate: f64,
    weight_decay: f64,
    step: u64,
    /// The betas; or for SGD the momentum and the dampening.
    betas: [f64; 2],
    eps: f64,
    /// The optimizer's Boolean settings that are on, by PyTorch's names.
    flags: Vec<String>,
}

impl From<GroupSettings> for ParamGroup {
    fn from(settings: GroupSettings) -> Self {
        let GroupSettings {
            kind,
            learning_rate,
            weight_decay,
            step,
            betas,
            eps,
            flags,
        } = settings;
        let has = |name: &str| flags.iter().any(|flag| flag == name);
        let optimizer = match kind.as_str() {
            "sgd" => Optimizer::Sgd {
                momentum: betas[0],
                dampening: betas[1],
                nesterov: has("nesterov"),
            },
            "adam" => Optimizer::Adam {
                betas,
                eps,
                decoupled_weight_decay: has("decoupled_weight_decay"),
            },
            _ => Optimizer::Lamb {
                betas,
                eps,
                always_adapt: has("always_adapt"),
                trust_clip: has("trust_clip"),
            },
        };
        Self {
            optimizer,
            learning_rate,
            weight_decay,
            step,
        }
    }
}

/// Runs training steps on the memory of NumPy arrays or of CUDA tensors, or on copies of arrays.
#[pyclass(module = "schwann._native")]
pub struct Trainer {
    /// The mutex only makes the class `Sync`. Python's borrow checking already keeps two threads
    /// apart.
    inner: Mutex<train::Trainer>,
}

#[pymethods]
impl Trainer {
    #[new]
    #[pyo3(signature = (seed, parallel, **keywords))]
    fn new(
        py: Python,
        seed: u64,
        parallel: ParallelConfig,
        keywords: Option<&Bound<PyDict>>,
    ) -> PyResult<Self> {
        let options = arguments::options(keywords)?;
        let parallelism = parallel.into();
        let trainer = without_gil(py, || train::Trainer::new(seed, &parallelism, &options))?;
        Ok(Self {
            inner: trainer.map_err(failure)?.into(),
        })
    }

    /// The index of this rank's data-parallel replica, and the number of replicas.
    fn data_parallel(&mut self) -> (usize, usize) {
        let trainer = self.inner();
        (trainer.data_rank(), trainer.data_size())
    }

    /// Whether steps work on copies of PyTorch's tensors, as on several ranks and on a GPU, and not
    /// in the tensors' own memory.
    fn keeps_copies(&mut self) -> bool {
        self.inner().keeps_copies()
    }

    /// Overwrites `array` with the elements that it has on rank 0.
    fn broadcast(&mut self, name: &str, array: &Bound<PyUntypedArray>) -> PyResult<()> {
        let mut memory = Shared::new(name, array)?;
        let bytes = memory.as_mut();
        self.call(array.py(), |trainer| trainer.broadcast(bytes))
    }

    /// Waits for all ranks, and returns the first whose `digest` differs from this rank's.
    fn first_differing_rank(&mut self, py: Python, digest: &[u8]) -> PyResult<Option<usize>> {
        self.call(py, |trainer| trainer.first_differing_rank(digest))
    }

    /// Makes `array` the memory of a variable, or of one `moment` of it.
    fn lend(
        &mut self,
        name: &str,
        moment: Option<&str>,
        array: &Bound<PyUntypedArray>,
    ) -> PyResult<()> {
        let name = variable_name(name, moment);
        let memory = Shared::new(&name, array)?;
        self.inner().lend(&name, memory).map_err(failure)
    }

    /// Makes a CUDA `tensor` the memory of a variable, or of one `moment` of it.
    fn lend_cuda(
        &mut self,
        name: &str,
        moment: Option<&str>,
        tensor: &Bound<PyAny>,
    ) -> PyResult<()> {
        let name = variable_name(name, moment);
        let memory = dlpack::in_place(&name, tensor)?;
        let stream = cuda::current_stream(tensor.py(), memory.ordinal())?;
        self.inner()
            .lend_cuda(&name, &memory, stream)
            .map_err(failure)
    }

    /// Copies this rank's shard of a variable, or of one `moment` of it, out of the whole `array`.
    fn load(
        &mut self,
        objective: usize,
        name: &str,
        moment: Option<&str>,
        array: &Bound<PyAny>,
    ) -> PyResult<()> {
        let whole = arrays::to_tensor(name, array)?;
        self.inner()
            .load(objective, &variable_name(name, moment), &whole)
            .map_err(failure)
    }

    /// Copies all ranks' shards of a variable, or of one `moment` of it, into the whole `array`.
    fn gather(
        &mut self,
        name: &str,
        moment: Option<&str>,
        array: &Bound<PyUntypedArray>,
    ) -> PyResult<()> {
        let name = variable_name(name, moment);
        let element_size = array.dtype().itemsize();
        let mut memory = Shared::new(&name, array)?;
        let whole = memory.as_mut();
        self.call(array.py(), |trainer| {
            trainer.gather(&name, element_size, whole)
        })
    }

    /// Whether this rank has memory for the variable.
    fn has(&mut self, name: &str) -> bool {
        self.inner().contains(name)
    }

    /// Makes a moment start from zero again.
    fn reset_moment(&mut self, name: &str, moment: &str) {
        self.inner().remove(&variable_name(name, Some(moment)));
    }

    /// The bytes of each variable on this rank.
    fn memory(&mut self) -> HashMap<String, usize> {
        let variables = self.inner().memory();
        variables
            .map(|(name, bytes)| (name.into(), bytes))
            .collect()
    }

    /// Adds the objective that the ATen graph `text` computes, and returns its index and the
    /// parameters that it trains. Each of the `callbacks` is a forward and a backward function,
    /// from a list of arrays to another.
    fn add_objective(
        &mut self,
        py: Python,
        text: &str,
        groups: HashMap<String, usize>,
        callbacks: HashMap<String, (Py<PyAny>, Py<PyAny>)>,
        max_grad_norm: Option<f64>,
        checkpointing: bool,
    ) -> PyResult<(usize, Vec<String>)> {
        let mut objective = Objective::new(text).checkpointing(checkpointing);
        if let Some(limit) = max_grad_norm {
            objective = objective.max_grad_norm(limit);
        }
        for (name, group) in groups {
            objective = objective.parameter(&name, group);
        }
        for (name, (forward, backward)) in callbacks {
            objective = objective.callback(&name, callback(forward), callback(backward));
        }
        self.call(py, |trainer| {
            let index = trainer.add_objective(objective)?;
            Ok((index, trainer.trained(index)?))
        })
    }

    /// Removes all objectives.
    fn clear(&mut self) {
        self.inner().clear();
    }

    /// Takes the inputs and the weight of each batch. Returns the outputs of each batch, the loss
    /// first, and the gradient norm if it was computed.
    fn step<'py>(
        &mut self,
        py: Python<'py>,
        objective: usize,
        batches: Vec<(Vec<Bound<'py, PyAny>>, f64)>,
        groups: Option<Vec<GroupSettings>>,
    ) -> PyResult<(Vec<Arrays<'py>>, Option<f64>)> {
        let groups = groups.map(param_groups);
        let mut converted = Vec::new();
        for (inputs, weight) in &batches {
            converted.push(Batch {
                inputs: to_tensors(inputs)?,
                weight: *weight,
            });
        }
        let step = self.call(py, |trainer| {
            on_openmp(|| trainer.step(objective, &converted, groups.as_deref()))
        })?;
        step_to_python(py, step)
    }

    /// Like `step`, for inputs that are tensors, on the current stream of the GPU `ordinal`.
    fn step_on_cuda<'py>(
        &mut self,
        py: Python<'py>,
        objective: usize,
        batches: Vec<(Vec<Bound<'py, PyAny>>, f64)>,
        groups: Option<Vec<GroupSettings>>,
        ordinal: usize,
    ) -> PyResult<(Vec<Arrays<'py>>, Option<f64>)> {
        let groups = groups.map(param_groups);
        let mut converted = Vec::new();
        for (tensors, weight) in batches {
            let numbered = tensors.iter().enumerate();
            let inputs = numbered
                .map(|(index, tensor)| dlpack::to_argument(&index.to_string(), tensor))
                .collect::<PyResult<_>>()?;
            converted.push(CudaBatch { inputs, weight });
        }
        let stream = cuda::current_stream(py, ordinal)?;
        let step = self.call(py, |trainer| {
            trainer.step_on_stream(objective, &converted, groups.as_deref(), stream)
        })?;
        step_to_python(py, step)
    }

    /// The number of steps that have been compiled for the current objectives.
    fn compilations(&mut self) -> usize {
        self.inner().compilations()
    }
}

impl Trainer {
    fn inner(&mut self) -> &mut train::Trainer {
        self.inner.get_mut().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs `work` on the trainer while other Python threads run too.
    fn call<T: Send>(
        &mut self,
        py: Python,
        work: impl FnOnce(&mut train::Trainer) -> Result<T, schwann::Error> + Send,
    ) -> PyResult<T> {
        let trainer = self.inner();
        without_gil(py, || work(trainer))?.map_err(failure)
    }
}

fn param_groups(groups: Vec<GroupSettings>) -> Vec<ParamGroup> {
    groups.into_iter().map(Into::into).collect()
}

fn step_to_python(py: Python<'_>, step: StepOutput) -> PyResult<(Vec<Arrays<'_>>, Option<f64>)> {
    let mut outputs = Vec::new();
    for tensors in step.outputs {
        outputs.push(to_arrays(py, tensors)?);
    }
    Ok((outputs, step.grad_norm))
}

fn variable_name(name: &str, moment: Option<&str>) -> String {
    match moment {
        Some(moment) => train::Trainer::moment_name(name, moment),
        None => name.into(),
    }
}

/// Wraps a Python `function` from a list of arrays to another.
fn callback(function: Py<PyAny>) -> Callback {
    Box::new(move |inputs| {
        let outputs = Python::attach(|py| {
            let outputs = function.bind(py).call1((to_arrays(py, inputs)?,))?;
            to_tensors(&outputs.extract::<Vec<_>>()?)
        });
        Ok(outputs?)
    })
}

fn to_tensors(arrays: &[Bound<PyAny>]) -> PyResult<Vec<Tensor>> {
    let numbered = arrays.iter().enumerate();
    numbered
        .map(|(index, array)| arrays::to_tensor(&index.to_string(), array))
        .collect()
}

fn to_arrays(py: Python<'_>, tensors: Vec<Tensor>) -> PyResult<Arrays<'_>> {
    let numbered = tensors.into_iter().enumerate();
    numbered
        .map(|(index, tensor)| arrays::to_array(py, &index.to_string(), tensor))
        .collect()
}
