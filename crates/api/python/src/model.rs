//! `schwann.Model`.

use std::sync::Arc;

use numpy::PyUntypedArray;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict, PyTuple};
use pyo3::{IntoPyObjectExt, intern};
use schwann::cuda::Argument;
use schwann::{Input, Tensor, TensorInfo};

use crate::error::{failure, from_facade, unsuitable, without_gil};
use crate::inputs::{self, Item};
use crate::pending::Pending;
use crate::{arguments, arrays, cuda, tasks, values};

/// A model that is ready to run, made by `compile` or `load`. Several threads may run it at once.
#[pyclass(frozen, weakref, module = "schwann")]
pub struct Model(pub(crate) Arc<schwann::Model>);

impl From<schwann::Model> for Model {
    fn from(model: schwann::Model) -> Self {
        Self(model.into())
    }
}

#[pymethods]
impl Model {
    /// Computes the outputs, in the model's order, as new arrays. Every input must have exactly the
    /// model's dtype.
    ///
    /// A sequence is a list of arrays, and an absent optional is `None`.
    ///
    /// On a CUDA device, inputs may be PyTorch's CUDA tensors. The outputs then are too, and the
    /// run is ordered on PyTorch's current stream.
    fn run<'py>(&self, inputs: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyDict>> {
        let py = inputs.py();
        let arguments = values::arguments_from_python(inputs)?;
        let mut given = Vec::with_capacity(arguments.len());
        for (name, argument) in &arguments {
            match argument {
                Argument::Host(value) => given.push((name, value)),
                Argument::Cuda(tensor) => {
                    let outputs = cuda::run(py, &self.0, &arguments, tensor.ordinal(), |_| true)?;
                    return outputs.into_py_dict(py);
                }
            }
        }
        // Cloned, so that the last reference to each array is dropped with the GIL held.
        let outputs = without_gil(py, || {
            self.0
                .run_values(given.iter().map(|&(name, value)| (name, value.clone())))
        })?;
        values::outputs_to_python(py, outputs.map_err(from_facade)?)
    }

    /// Starts a run on a copy of `inputs`, and returns a `concurrent.futures.Future` of its outputs
    /// at once.
    ///
    /// Submissions that wait together share a run, if that cannot change their outputs. One that is
    /// at fault fails alone.
    fn submit<'py>(&self, inputs: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let py = inputs.py();
        let given = values::inputs_from_python(inputs)?;
        let pending = without_gil(py, || {
            self.0.submit(
                given
                    .iter()
                    .map(|(name, value)| (name, values::copy(value))),
            )
        })?;
        py.import("schwann._futures")?
            .call_method1("collect", (Pending(pending.into()),))
    }

    /// A vector for each text or image, as `float32[len(inputs), width]`.
    ///
    /// A text that is over the model's length limit is cut, with a `TruncationWarning`; with
    /// `truncate=False` it is an error.
    ///
    /// An image is a path, the bytes of a file, a PIL image, or a `uint8` array of
    /// `[height, width, channels]`.
    #[pyo3(signature = (inputs, *, truncate=None), text_signature = "($self, inputs, *, truncate=True)")]
    fn embed<'py>(
        &self,
        inputs: &Bound<'py, PyAny>,
        truncate: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyUntypedArray>> {
        let py = inputs.py();
        let values = inputs::list("inputs", inputs)?;
        let width = without_gil(py, || self.0.embed([""; 0]))?
            .map_err(failure)?
            .shape()[1];
        let answers = tasks::answer_all(
            py,
            &self.0,
            &values,
            tasks::truncates(truncate)?,
            Item::new,
            |inputs| {
                Ok(self
                    .0
                    .embed(inputs)?
                    .to_vec::<f32>()?
                    .chunks(width)
                    .map(<[f32]>::to_vec)
                    .collect())
            },
        )?;
        let rows = tasks::warn_of_truncation(py, answers)?;
        arrays::to_array(
            py,
            "embeddings",
            Tensor::new(&[rows.len(), width], rows.concat()).map_err(failure)?,
        )
    }

    /// For each text, pair of texts or image, its `top_k` likeliest labels as `(label, score)`, the
    /// best first.
    #[pyo3(signature = (inputs, top_k=None, *, truncate=None), text_signature = "($self, inputs, top_k=5, *, truncate=True)")]
    fn classify(
        &self,
        inputs: &Bound<PyAny>,
        top_k: Option<&Bound<PyAny>>,
        truncate: Option<&Bound<PyAny>>,
    ) -> PyResult<Vec<Vec<(String, f32)>>> {
        let positive = |value| arguments::count(value).filter(|&count| count > 0);
        let top_k = top_k.map_or(Ok(5), |k| {
            positive(k).ok_or_else(|| unsuitable("`top_k`", "a positive int", k))
        })?;
        let values = inputs::list("inputs", inputs)?;
        let classify = |inputs: &[Input]| self.0.classify(inputs, top_k);
        let answers = tasks::answer_all(
            inputs.py(),
            &self.0,
            &values,
            tasks::truncates(truncate)?,
            Item::new,
            classify,
        )?;
        tasks::warn_of_truncation(inputs.py(), answers)
    }

    /// The relevance of each document to `query`, as `float32[len(documents)]` in their order.
    /// Higher is better.
    #[pyo3(signature = (query, documents, *, truncate=None), text_signature = "($self, query, documents, *, truncate=True)")]
    fn rerank<'py>(
        &self,
        query: &Bound<'py, PyAny>,
        documents: &Bound<'py, PyAny>,
        truncate: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyUntypedArray>> {
        let py = query.py();
        let query = inputs::text("`query`", query)?;
        let values = inputs::list("documents", documents)?;
        let pair = |subject: &str, value: &Bound<PyAny>| {
            Ok(Item::Input(Input::pair(
                &query,
                inputs::text(subject, value)?,
            )))
        };
        let answers = tasks::answer_all(
            py,
            &self.0,
            &values,
            tasks::truncates(truncate)?,
            pair,
            |pairs| self.0.score(pairs),
        )?;
        let scores = tasks::warn_of_truncation(py, answers)?;
        arrays::to_array(
            py,
            "scores",
            Tensor::new(&[scores.len()], scores).map_err(failure)?,
        )
    }

    /// For each text or pair of texts, whether it is over the model's length limit, and so would be
    /// cut. It only tokenizes.
    fn is_truncated(&self, inputs: &Bound<PyAny>) -> PyResult<Vec<bool>> {
        let values = inputs::list("inputs", inputs)?;
        let answers =
            tasks::answer_all(inputs.py(), &self.0, &values, true, Item::new, |inputs| {
                self.0.prepare_all(inputs).map(|all| vec![(); all.len()])
            })?;
        Ok(answers.iter().map(|answer| answer.is_truncated).collect())
    }

    /// Writes the model as one artifact. An existing file is replaced in one step, or not at all.
    fn save(&self, path: &Bound<PyAny>) -> PyResult<()> {
        let file = arguments::path("path", path)?;
        without_gil(path.py(), || self.0.save(file))?.map_err(failure)
    }

    /// The name, dtype and shape of each input.
    #[getter]
    fn inputs<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        without_gil(py, || self.0.describe())?
            .inputs
            .iter()
            .map(|info| tensor_info(py, info))
            .collect()
    }

    /// The name, dtype and shape of each output.
    #[getter]
    fn outputs<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        without_gil(py, || self.0.describe())?
            .outputs
            .iter()
            .map(|info| tensor_info(py, info))
            .collect()
    }

    /// Its arithmetic, and the error that was measured on samples, as `schwann inspect --json` has
    /// them.
    #[getter]
    fn precision<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let json = serde_json::to_string(&without_gil(py, || self.0.describe())?.precision)
            .map_err(failure)?;
        py.import("json")?.call_method1("loads", (json,))
    }

    fn __repr__(&self, py: Python) -> PyResult<String> {
        let list = |ports: &[TensorInfo]| {
            ports
                .iter()
                .map(TensorInfo::to_string)
                .collect::<Vec<_>>()
                .join(", ")
        };
        let description = without_gil(py, || self.0.describe())?;
        Ok(format!(
            "<schwann.Model ({}) -> ({})>",
            list(&description.inputs),
            list(&description.outputs)
        ))
    }
}

fn tensor_info<'py>(py: Python<'py>, info: &TensorInfo) -> PyResult<Bound<'py, PyAny>> {
    let size = |label: &String| match label.parse::<usize>() {
        Ok(size) => size.into_bound_py_any(py),
        Err(_) => label.into_bound_py_any(py),
    };
    let shape = PyTuple::new(
        py,
        info.shape.iter().map(size).collect::<PyResult<Vec<_>>>()?,
    )?;
    py.import("schwann")?
        .getattr(intern!(py, "TensorInfo"))?
        .call1((&info.name, info.dtype.name(), shape, info.container))
}
