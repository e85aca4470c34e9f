//! Records where the time of runs goes.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use schwann_runtime::StepTime;
use serde::Serialize;

use crate::Model;

/// Bounds the memory of a record to about 100 MB.
const MAX_STEPS: usize = 200_000;

/// The records of all open profilers.
static RECORDS: Mutex<Vec<Arc<Mutex<Record>>>> = Mutex::new(Vec::new());
/// The length of [`RECORDS`], which every run reads without taking the lock.
static OPEN: AtomicUsize = AtomicUsize::new(0);

/// Records every step of every model of this process, on any thread, until it is stopped or
/// dropped.
///
/// ```
/// # std::env::set_current_dir("../../..").unwrap();
/// let model = schwann::compile("examples/digits/model.onnx", &schwann::Options::new())?;
/// let inputs = model.sample_inputs()?;
/// let profiler = schwann::Profiler::start();
/// model.run(inputs.iter().map(|(name, tensor)| (name, tensor)))?;
/// assert!(profiler.stop().runs[0].steps.iter().any(|step| step.flops > 0));
/// # Ok::<(), schwann::Error>(())
/// ```
#[derive(Debug)]
pub struct Profiler(Arc<Mutex<Record>>);

#[derive(Debug)]
struct Record {
    start: Instant,
    steps: usize,
    profile: Profile,
}

/// What a [`Profiler`] has recorded.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Profile {
    /// The runs that succeeded, in the order in which they ended.
    pub runs: Vec<RunProfile>,
    /// The number of runs that were left out, since they came after 200,000 steps.
    pub dropped_runs: usize,
}

/// One run of a plan: a request, a part of one, or a step of a language model.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RunProfile {
    /// The model's name.
    pub model: String,
    /// `run`; for a language model `prefill` if the run takes any prompt tokens, and otherwise
    /// `decode`.
    pub phase: &'static str,
    /// The model's arithmetic, such as `f32` or `int8 weights`.
    pub precision: String,
    /// `cpu`, or a GPU with its number and name.
    pub device: String,
    /// The instruction set.
    pub isa: String,
    /// The most threads for one step.
    pub threads: usize,
    /// The kernel calls, in order.
    pub steps: Vec<StepProfile>,
}

/// One kernel call. Times are in seconds, from the start of the profiler.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct StepProfile {
    /// The kernel and what is fused into it. The names are for people, and may change between
    /// releases.
    pub kernel: String,
    /// The shape of the value that the step helps to compute.
    pub shape: Vec<usize>,
    /// The nodes of the source model that the step computes.
    pub nodes: Vec<String>,
    /// The pipeline stage that runs the step, from 0.
    pub stage: usize,
    /// When the step began.
    pub start: f64,
    /// How long the step took.
    pub seconds: f64,
    /// The step's arithmetic in matmuls, where a multiply-add counts as two.
    pub flops: u64,
    /// The bytes that the step must read and write, each counted once. A KV cache does not count.
    pub bytes: u64,
    /// For each thread that took part, its number in the run, and when it began and ended.
    pub spans: Vec<(usize, [f64; 2])>,
    /// On a CPU, the seconds of each chunk, which is the work that a thread takes at a time.
    pub chunks: Vec<f32>,
    /// Whether the step may run beside the one before it, with no barrier between them.
    pub overlaps: bool,
    /// The temporaries that the step is the first to write.
    pub temporaries: Vec<Temporary>,
}

/// A buffer that lives within a run.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Temporary {
    /// The buffer's offset in the run's arena.
    pub offset: usize,
    /// The buffer's size.
    pub bytes: usize,
    /// The number of steps for which the buffer is live.
    pub steps: usize,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Profiler {
    /// Begins to record.
    pub fn start() -> Self {
        let record = Arc::new(Mutex::new(Record {
            start: Instant::now(),
            steps: 0,
            profile: Profile::default(),
        }));
        lock(&RECORDS).push(record.clone());
        OPEN.fetch_add(1, Ordering::Relaxed);
        Self(record)
    }

    /// Ends the recording, and gives the runs that have finished since its start.
    pub fn stop(self) -> Profile {
        std::mem::take(&mut lock(&self.0).profile)
    }

    pub(crate) fn is_any_open() -> bool {
        OPEN.load(Ordering::Relaxed) > 0
    }
}

impl Drop for Profiler {
    fn drop(&mut self) {
        OPEN.fetch_sub(1, Ordering::Relaxed);
        lock(&RECORDS).retain(|record| !Arc::ptr_eq(record, &self.0));
    }
}

impl Model {
    /// Adds a run to the record of each open profiler.
    pub(crate) fn record(&self, phase: &'static str, calls: &[StepTime]) {
        // Runs during compilation come before the model is published, and are not the user's.
        let Some(info) = self.context.meter.info() else {
            return;
        };
        for record in &*lock(&RECORDS) {
            let Record {
                start,
                steps,
                profile,
            } = &mut *lock(record);
            *steps += calls.len();
            if *steps > MAX_STEPS && !profile.runs.is_empty() {
                profile.dropped_runs += 1;
                continue;
            }
            profile.runs.push(RunProfile {
                model: info.name.clone(),
                phase,
                precision: info.precision.clone(),
                device: self.context.device_name(),
                isa: info.isa.clone(),
                threads: self.context.machine.threads,
                steps: calls
                    .iter()
                    .map(|call| StepProfile::of(call, *start))
                    .collect(),
            });
        }
    }
}

impl StepProfile {
    fn of(call: &StepTime, origin: Instant) -> Self {
        let seconds = |time: Instant| time.saturating_duration_since(origin).as_secs_f64();
        let temporaries = call.temporaries.iter().map(|(range, steps)| Temporary {
            offset: range.start,
            bytes: range.len(),
            steps: *steps,
        });
        Self {
            kernel: call.kernel.clone(),
            shape: call.shape.clone(),
            nodes: call
                .origins
                .iter()
                .map(|origin| origin.to_string())
                .collect(),
            stage: call.stage,
            start: seconds(call.time.start),
            seconds: (call.time.end - call.time.start).as_secs_f64(),
            flops: call.flops,
            bytes: call.bytes,
            spans: call
                .spans
                .iter()
                .map(|(thread, span)| (*thread, [span.start, span.end].map(seconds)))
                .collect(),
            chunks: call.chunks.clone(),
            overlaps: call.overlaps,
            temporaries: temporaries.collect(),
        }
    }
}
