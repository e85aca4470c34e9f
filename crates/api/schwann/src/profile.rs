//! Records where the time of runs goes.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use schwann_runtime::StepTime;
use serde::Serialize;

use crate::Model;

/// Bounds the memory of a record to about 100 MB.
const MAX_STEPS: usize = 200_000;

static RECORDS: Mutex<Vec<Arc<Mutex<Record>>>> = Mutex::new(Vec::new());
/// Their number, which every run looks at.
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
    /// Those that succeeded, in the order in which they ended.
    pub runs: Vec<RunProfile>,
    /// Those that came after 200,000 steps.
    pub dropped_runs: usize,
}

/// One run of a plan: a request, a part of one, or a step of a language model.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RunProfile {
    /// The model's name.
    pub model: String,
    /// `run`; for a language model `prefill` if it reads any prompt, and else `decode`.
    pub phase: &'static str,
    /// Its arithmetic.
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
    /// The shape of the value that it works towards.
    pub shape: Vec<usize>,
    /// The nodes of the source model that it computes.
    pub nodes: Vec<String>,
    /// The stage of the pipeline that runs it, from 0.
    pub stage: usize,
    /// When it began.
    pub start: f64,
    /// How long it took.
    pub seconds: f64,
    /// Its arithmetic in matrix products, where a multiply-add counts as two.
    pub flops: u64,
    /// What it must read and write, each byte once; but nothing of a KV cache.
    pub bytes: u64,
    /// For each thread that took part, its number in the run, and when it began and ended.
    pub spans: Vec<(usize, [f64; 2])>,
    /// Those that it is the first to write.
    pub temporaries: Vec<Temporary>,
}

/// A buffer that lives within a run.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Temporary {
    /// Its place in the run's memory.
    pub offset: usize,
    /// Its size.
    pub bytes: usize,
    /// For how many steps it lives.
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

    /// The runs that have ended since then.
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
    /// Gives a run to each profiler.
    pub(crate) fn record(&self, phase: &'static str, calls: &[StepTime]) {
        // What runs while a model is compiled is no run of the user's.
        let Some(identity) = self.context.meter.info() else {
            return;
        };
        for record in lock(&RECORDS).iter() {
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
                model: identity.name.clone(),
                phase,
                precision: identity.precision.clone(),
                device: self.context.device_name(),
                isa: identity.isa.clone(),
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
        let temporaries = call.temporaries.iter().map(|(place, steps)| Temporary {
            offset: place.start,
            bytes: place.len(),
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
            temporaries: temporaries.collect(),
        }
    }
}
