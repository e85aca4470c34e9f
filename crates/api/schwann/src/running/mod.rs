//! Runs a model on tensors: at once (here), split among replicas (`rows`), or later and batched
//! with other runs (`submission`).

mod batch;
mod pending;
mod rows;
mod submission;

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

pub(crate) use pending::Completed;
pub use pending::Pending;
use rows::BatchAxis;
use schwann_ir::{self as ir, Datum, List, Port, Sizes};
use schwann_os::Watch;
use schwann_runtime::{Cancellation, HostBuffer, Placed, RunControl, RunError};
use submission::RowBatcher;

use crate::error::Cause;
use crate::model::Variant;
use crate::queue::Queue;
use crate::signature::{Given, Signature};
use crate::tensor_parallel::Paging;
use crate::{Error, Model, Outputs, Profiler, Tensor, Value, language, value};

/// The options that concern each run.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct RunOptions {
    pub timeout: Option<Duration>,
    pub check_nan: bool,
    pub dynamic_batch: bool,
}

/// What a model needs only once it splits or joins batches.
#[derive(Default)]
pub(crate) struct Batching {
    axis: OnceLock<Option<BatchAxis>>,
    queue: OnceLock<Arc<Queue<RowBatcher>>>,
}

impl Model {
    /// Computes the outputs. Every input must be given, by name, with exactly the model's element
    /// type.
    ///
    /// An ONNX input that has a default may be left out. The first run that gives it compiles the
    /// source again, so that must be unchanged; an artifact has only the default.
    pub fn run<'a, N: AsRef<str>>(
        &self,
        inputs: impl IntoIterator<Item = (N, &'a Tensor)>,
    ) -> Result<Outputs, Error> {
        self.run_values(value::from_tensors(inputs))
    }

    /// Like [`Model::run`], for inputs that are not all tensors. An optional input that is left out
    /// is absent.
    pub fn run_values<N: AsRef<str>>(
        &self,
        inputs: impl IntoIterator<Item = (N, Value)>,
    ) -> Result<Outputs, Error> {
        self.run_counted(inputs.into_iter().collect(), &mut [])
    }

    /// Like [`Model::run`], with some outputs computed in the start of your own `memory`, which
    /// their tensors then own.
    pub fn run_into<'a, N: AsRef<str>, M: AsRef<[u8]> + AsMut<[u8]> + Send + 'static>(
        &self,
        inputs: impl IntoIterator<Item = (N, &'a Tensor)>,
        memory: impl IntoIterator<Item = (N, M)>,
    ) -> Result<Outputs, Error> {
        let mut lent: Vec<Option<Box<dyn HostBuffer>>> =
            self.outputs.iter().map(|_| None).collect();
        for (name, memory) in memory {
            let Some(index) = self
                .outputs
                .iter()
                .position(|port| *port.name == *name.as_ref())
            else {
                let known = self
                    .outputs
                    .iter()
                    .map(|port| port.name.to_string())
                    .collect();
                return Err(Cause::UnknownOutput {
                    name: name.as_ref().into(),
                    known,
                }
                .into());
            };
            lent[index] = Some(Box::new(memory));
        }
        let mut outputs = self.run_counted(value::from_tensors(inputs).collect(), &mut lent)?;
        // An output that no kernel wrote straight into its memory is copied there.
        for ((name, output), memory) in outputs.0.iter_mut().zip(lent) {
            let (Value::Tensor(tensor), Some(mut memory)) = (output, memory) else {
                continue;
            };
            let needed = tensor.as_bytes().len();
            let found = (*memory).as_ref().len();
            let start = (*memory).as_mut().get_mut(..needed).ok_or(Cause::NoRoom {
                name: name.clone(),
                needed,
                found,
            })?;
            start.copy_from_slice(tensor.as_bytes());
            let moved = ir::Tensor::from_bytes(
                tensor.dtype(),
                tensor.shape(),
                memory.freeze().slice(..needed),
            );
            *tensor = Tensor(moved.map_err(Cause::Tensor)?);
        }
        Ok(outputs)
    }

    fn run_counted(
        &self,
        inputs: Vec<(impl AsRef<str>, Value)>,
        outputs: &mut [Option<Box<dyn HostBuffer>>],
    ) -> Result<Outputs, Error> {
        let start = Instant::now();
        let outcome = self.dispatch(
            inputs,
            outputs,
            Cancellation {
                deadline: self.deadline(start),
                is_abandoned: None,
            },
        );
        self.count(start, &outcome);
        outcome
    }

    /// The deadline of a run that is asked for at `start`.
    pub(crate) fn deadline(&self, start: Instant) -> Option<Instant> {
        start.checked_add(self.run_options.timeout?)
    }

    fn dispatch(
        &self,
        inputs: Vec<(impl AsRef<str>, Value)>,
        outputs: &mut [Option<Box<dyn HostBuffer>>],
        cancellation: Cancellation,
    ) -> Result<Outputs, Error> {
        self.expect_no_state()?;
        let overriding = self.overriding(&inputs)?;
        let model = overriding.as_deref().unwrap_or(self);
        model
            .run_in_parts(&inputs, cancellation)
            .unwrap_or_else(|| {
                model.compute(
                    inputs,
                    RunControl {
                        outputs,
                        cancellation,
                        ..RunControl::default()
                    },
                )
            })
    }

    pub(crate) fn expect_no_state(&self) -> Result<(), Error> {
        if self.state.is_empty() {
            Ok(())
        } else {
            Err(Cause::IsLanguage.into())
        }
    }

    /// The model to use instead of this one, if some of `inputs` override defaults.
    pub(crate) fn overriding<V>(
        &self,
        inputs: &[(impl AsRef<str>, V)],
    ) -> Result<Option<Arc<Self>>, Error> {
        let names = inputs.iter().map(|(name, _)| name.as_ref());
        self.defaults.as_ref().map_or(Ok(None), |defaults| {
            defaults.model_for(names, &self.context)
        })
    }

    /// One run of the plan.
    pub(crate) fn compute(
        &self,
        inputs: Vec<(impl AsRef<str>, Value)>,
        control: RunControl,
    ) -> Result<Outputs, Error> {
        self.compute_paged(inputs, control, Paging::default())
    }

    pub(crate) fn compute_paged(
        &self,
        inputs: Vec<(impl AsRef<str>, Value)>,
        control: RunControl,
        paging: Paging,
    ) -> Result<Outputs, Error> {
        let results = self.compute_placed(inputs, control, paging)?;
        let named = self.outputs.iter().zip(results).map(|(port, result)| {
            let datum = result.into_host().expect("none was wanted on the device");
            (port.name.clone(), self.value_of(port, datum))
        });
        Ok(Outputs(named.collect()))
    }

    pub(crate) fn value_of(&self, output: &Port, datum: Datum) -> Value {
        Value::from_datum(datum, self.as_run().graph.ty(output.value))
    }

    /// One run of the plan, whose inputs and outputs may be on the device.
    pub(crate) fn compute_placed(
        &self,
        inputs: Vec<(impl AsRef<str>, impl Into<Given>)>,
        control: RunControl,
        paging: Paging,
    ) -> Result<Vec<Placed>, Error> {
        let (inputs, sizes) = Signature(self.as_run()).bind(&self.inputs, inputs)?;
        let variant = self.variant_for(&inputs, &sizes)?;
        let RunControl {
            state,
            mirrors,
            outputs,
            device_outputs,
            stream,
            cancellation,
            ..
        } = control;
        let mut times = Profiler::is_any_open().then(Vec::new);
        let control = RunControl {
            state: &mut *state,
            mirrors: &mut *mirrors,
            outputs,
            device_outputs,
            stream,
            times: times.as_mut(),
            cancellation,
            ..RunControl::default()
        };
        // Before the run too, since a model may loop for ever on the wrong weights.
        self.mapped_file()
            .map_or(Ok(()), Watch::check_quickly)
            .map_err(Cause::Overwritten)?;
        let results = variant.run(&inputs, &sizes, control, paging);
        self.check_file()?;
        let results = results.map_err(|error| self.failure(&inputs, error))?;
        if let Some(calls) = &times {
            self.record(language::phase(self, &inputs), calls);
        }
        if self.run_options.check_nan
            && let Some(output) =
                first_with_nan(&results).map_err(|error| self.failure(&inputs, error))?
        {
            let cause = self.cause_of_nan(
                &variant,
                &inputs,
                &sizes,
                RunControl {
                    state,
                    mirrors,
                    stream,
                    cancellation,
                    ..RunControl::default()
                },
            );
            return Err(Cause::NotANumber {
                output: self.outputs[output].name.clone(),
                cause,
            }
            .into());
        }
        Ok(results)
    }

    /// Finds the step that gave NaN by running again, step by step. So a sound run pays only for a
    /// look at its outputs, and a NaN that the model itself discards does no harm.
    fn cause_of_nan(
        &self,
        variant: &Variant,
        inputs: &[Placed],
        sizes: &Sizes,
        control: RunControl,
    ) -> String {
        if let Ok(Some(input)) = first_with_nan(inputs) {
            return format!("so does input `{}`", self.inputs[input].name);
        }
        match variant.run(
            inputs,
            sizes,
            RunControl {
                finds_nan: true,
                ..control
            },
            Paging::default(),
        ) {
            Err(RunError::Cancelled) => {
                "there was no time left to find the step that gave it".into()
            }
            Err(error) => error.to_string(),
            Ok(_) => {
                "no step gave it in a second run, so it comes from random numbers or a stored value"
                    .into()
            }
        }
    }

    pub(crate) fn failure(&self, inputs: &[Placed], error: RunError) -> Error {
        if error == RunError::Cancelled {
            return Cause::Timeout(self.run_options.timeout.unwrap_or_default()).into();
        }
        let shapes =
            self.inputs.iter().zip(inputs).filter_map(|(port, input)| {
                Some(format!("`{}` {}", port.name, List(input.shape()?)))
            });
        let shapes: Vec<_> = shapes.collect();
        let inputs = if shapes.is_empty() {
            "no inputs".into()
        } else {
            shapes.join(", ")
        };
        Cause::Run { inputs, error }.into()
    }
}

/// The index of the first of `values` that holds NaN.
fn first_with_nan(values: &[Placed]) -> Result<Option<usize>, RunError> {
    for (index, value) in values.iter().enumerate() {
        if value.to_host()?.has_nan() {
            return Ok(Some(index));
        }
    }
    Ok(None)
}
