//! Where a model's time goes.

use std::time::Duration;

use schwann_ir::testing::random_tensor;
use schwann_ir::{Dim, EvalError, Sizes};
use schwann_runtime::{Control, StepTime};
use serde::Serialize;

use crate::error::Cause;
use crate::signature::Signature;
use crate::{Error, Model, Tensor, Value, value};

/// The steps of a run, with their times.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Profile {
    /// The number of timed runs, which followed one to warm up.
    pub runs: usize,
    /// The instruction set.
    pub isa: String,
    /// The most threads for one run.
    pub threads: usize,
    /// The measured `float32` multiply-add rate of one core with that instruction set, times the cores in use.
    pub peak_gflops: f64,
    /// The kernel calls, in order.
    pub steps: Vec<StepProfile>,
}

/// One kernel call.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct StepProfile {
    /// The kernel and what is fused into it. The names are for people, and may change between releases.
    pub kernel: String,
    /// The shape of the value that it works towards.
    pub shape: Vec<usize>,
    /// The nodes of the source model that it computes.
    pub nodes: Vec<String>,
    /// The stage of the pipeline that runs it, from 0.
    pub stage: usize,
    /// The median over the runs.
    pub seconds: f64,
    /// Its arithmetic in matrix products, where a multiply-add counts as two.
    pub flops: u64,
}

impl Model {
    /// Runs the model `runs` times, at least once, and times each step.
    pub fn profile<'a, N: AsRef<str>>(
        &self,
        inputs: impl IntoIterator<Item = (N, &'a Tensor)>,
        runs: usize,
    ) -> Result<Profile, Error> {
        let inputs: Vec<_> = value::from_tensors(inputs).collect();
        self.overriding(&inputs)?.as_deref().unwrap_or(self).time_steps(inputs, runs)
    }

    fn time_steps(&self, inputs: Vec<(impl AsRef<str>, Value)>, runs: usize) -> Result<Profile, Error> {
        self.expect_no_state()?;
        let timed_run = || {
            let (mut calls, inputs) = (Vec::new(), inputs.iter().map(|(name, value)| (name, value.clone())).collect());
            self.compute(inputs, Control { times: Some(&mut calls), ..Control::default() }).map(|_| calls)
        };
        // The same inputs make the same calls each time.
        let (calls, runs) = (timed_run()?, runs.max(1));
        let mut times = vec![Vec::new(); calls.len()];
        for _ in 0..runs {
            times.iter_mut().zip(timed_run()?).for_each(|(times, call)| times.push(call.time));
        }
        let cores = self.host.machine.threads.min(schwann_runtime::available_cores());
        Ok(Profile {
            runs,
            isa: self.host.machine.isa.target().name().into(),
            threads: self.host.machine.threads,
            peak_gflops: schwann_kernels::peak_flops(self.host.machine.isa) * cores as f64 / 1e9,
            steps: calls.iter().zip(times).map(|(call, times)| step_profile(call, times)).collect(),
        })
    }

    /// Seeded inputs for timing: floats between -2 and 2, and integers that are 0 or 1. A free axis takes the largest
    /// size that its limits allow; without limits, 1 if it is the first axis of an input and 128 otherwise.
    pub fn sample_inputs(&self) -> Result<Vec<(String, Tensor)>, Error> {
        /// Keeps a mistyped limit from exhausting the memory.
        const MAX_BYTES: usize = 1 << 32;
        self.expect_no_state()?;
        let (graph, signature) = (&self.usual.graph, Signature(&self.definition));
        let mut sizes = Sizes::default();
        for (axis, dim) in graph.inputs().iter().rev().flat_map(|port| graph.ty(port.value).shape.iter().enumerate()) {
            for symbol in Dim::symbols(dim) {
                sizes.set(
                    symbol,
                    signature.limit(symbol).map_or(if axis == 0 { 1 } else { 128 }, |range| *range.end() as i64),
                );
            }
        }
        let mut rng = fastrand::Rng::with_seed(0);
        let sample = |port: &schwann_ir::Port| {
            let (ty, fail) =
                (graph.ty(port.value), |error| Cause::Run { inputs: format!("a sample of `{}`", port.name), error });
            if ty.container.is_some() {
                return Err(Cause::NoSample(port.name.clone()).into());
            }
            let shape = ty.eval_shape(&sizes).map_err(fail)?;
            let bytes = shape.iter().product::<usize>() * ty.dtype.size();
            if bytes > MAX_BYTES {
                return Err(fail(EvalError::OutOfMemory(bytes)).into());
            }
            Ok((port.name.to_string(), Tensor(random_tensor(ty.dtype, &shape, &mut rng))))
        };
        graph.inputs().iter().map(sample).collect()
    }
}

fn step_profile(call: &StepTime, mut times: Vec<Duration>) -> StepProfile {
    times.sort();
    StepProfile {
        kernel: call.kernel.clone(),
        shape: call.shape.clone(),
        nodes: call.origins.iter().map(|origin| origin.to_string()).collect(),
        stage: call.stage,
        seconds: times.get(times.len() / 2).map_or(0.0, Duration::as_secs_f64),
        flops: call.flops,
    }
}
