//! Sums up recorded runs. Its JSON is public, so fields can be added and never changed.

use std::collections::{BTreeMap, HashMap};

use crate::{Profile, RunProfile, StepProfile};
use serde::Serialize;

use crate::report::Roof;

/// Where the time of some runs went.
#[derive(Serialize)]
pub struct Report {
    /// In the order of their first runs.
    pub sections: Vec<Section>,
    /// The runs that came after the record was full.
    pub dropped_runs: usize,
    #[serde(skip)]
    pub(crate) runs: Vec<RunProfile>,
}

/// The runs of one model that called the same kernels in the same phase.
#[derive(Serialize)]
pub struct Section {
    /// Its name.
    pub model: String,
    /// `run`, or for a language model `prefill` or `decode`.
    pub phase: &'static str,
    /// Its arithmetic.
    pub precision: String,
    /// `cpu`, or its GPU.
    pub device: String,
    /// Its instruction set.
    pub isa: String,
    /// The most threads for one step.
    pub threads: usize,
    /// Their number.
    pub runs: usize,
    /// The limits of those threads, or of the GPU.
    #[serde(flatten)]
    pub roof: Roof,
    /// Of all steps.
    pub total: Cost,
    /// In order, each with its medians over the runs.
    pub steps: Vec<Step>,
    /// The slowest first.
    pub kernels: Vec<Kernel>,
    /// The place of its median run among all.
    #[serde(skip)]
    pub(crate) typical: usize,
}

/// One call of a kernel.
#[derive(Serialize)]
pub struct Step {
    /// The kernel and what is fused into it.
    pub kernel: String,
    /// Of the value that it works towards, in the median run.
    pub shape: Vec<usize>,
    /// The layers of the source model that it computes.
    pub nodes: Vec<String>,
    /// Its stage of the pipeline.
    pub stage: usize,
    /// What it takes.
    #[serde(flatten)]
    pub cost: Cost,
}

/// All calls of a kernel.
#[derive(Serialize)]
pub struct Kernel {
    /// Its name.
    pub kernel: String,
    /// Their number.
    pub steps: usize,
    /// What they take.
    #[serde(flatten)]
    pub cost: Cost,
}

/// What some steps take together.
#[derive(Serialize)]
pub struct Cost {
    /// Their time.
    pub seconds: f64,
    /// Of that of all steps.
    pub share_of_run: f64,
    /// Their arithmetic in matrix products.
    pub flops: u64,
    /// Its rate.
    pub gflops: f64,
    /// What they must read and write.
    pub bytes: u64,
    /// Its rate.
    pub gb_per_second: f64,
    /// The time that the roofline allows them, over theirs.
    pub share_of_roof: f64,
}

/// A step's seconds, flops and bytes.
type Work = (f64, u64, u64);

impl Report {
    /// It measures the machine's limits, so nothing else should be running.
    pub fn new(
        Profile {
            mut runs,
            dropped_runs,
            ..
        }: Profile,
    ) -> Self {
        for run in runs.iter_mut() {
            fit_to_spans(&mut run.steps);
        }
        let mut groups = HashMap::<_, Vec<usize>>::new();
        let mut roofs = HashMap::new();
        for (place, run) in runs.iter().enumerate() {
            let kernels: Vec<&str> = run.steps.iter().map(|step| &*step.kernel).collect();
            groups
                .entry((
                    &run.model,
                    &run.device,
                    run.phase,
                    &run.precision,
                    run.threads,
                    kernels,
                ))
                .or_default()
                .push(place);
        }
        let mut groups: Vec<_> = groups.into_values().collect();
        groups.sort();
        let sections = groups.into_iter().map(|places| {
            let RunProfile {
                device,
                isa,
                threads,
                ..
            } = &runs[places[0]];
            Section::new(
                &runs,
                places,
                *roofs
                    .entry((device, isa, threads))
                    .or_insert_with(|| Roof::of(device, isa, *threads)),
            )
        });
        Self {
            sections: sections.collect(),
            dropped_runs,
            runs,
        }
    }
}

impl Section {
    fn new(runs: &[RunProfile], mut places: Vec<usize>, roof: Roof) -> Self {
        let time = |place: &usize| {
            runs[*place]
                .steps
                .iter()
                .map(|step| step.seconds)
                .sum::<f64>()
        };
        places.sort_by(|a, b| time(a).total_cmp(&time(b)));
        let typical = places[places.len() / 2];
        let run = &runs[places[places.len() / 2]];
        let work = |index: usize| {
            let calls = || places.iter().map(|&place| &runs[place].steps[index]);
            (
                median(calls().map(|call| call.seconds)),
                median(calls().map(|call| call.flops)),
                median(calls().map(|call| call.bytes)),
            )
        };
        let works: Vec<Work> = (0..run.steps.len()).map(work).collect();
        let whole = works.iter().map(|work| work.0).sum();

        let mut by_kernel = BTreeMap::<&str, Vec<Work>>::new();
        for (step, &work) in run.steps.iter().zip(&works) {
            by_kernel.entry(&step.kernel).or_default().push(work);
        }
        let kernel = |(name, works): (&str, Vec<Work>)| Kernel {
            kernel: name.into(),
            steps: works.len(),
            cost: Cost::of(&works, whole, roof),
        };
        let mut kernels: Vec<_> = by_kernel.into_iter().map(kernel).collect();
        kernels.sort_by(|a, b| b.cost.seconds.total_cmp(&a.cost.seconds));
        let step = |(step, &work): (&StepProfile, &Work)| {
            let StepProfile {
                kernel,
                shape,
                nodes,
                stage,
                ..
            } = step.clone();
            Step {
                kernel,
                shape,
                nodes,
                stage,
                cost: Cost::of(&[work], whole, roof),
            }
        };
        Self {
            model: run.model.clone(),
            phase: run.phase,
            precision: run.precision.clone(),
            device: run.device.clone(),
            isa: run.isa.clone(),
            threads: run.threads,
            runs: places.len(),
            roof,
            total: Cost::of(&works, whole, roof),
            steps: run.steps.iter().zip(&works).map(step).collect(),
            kernels,
            typical,
        }
    }

    /// What tells it from the others.
    pub fn title(&self) -> String {
        if self.phase == "run" {
            self.model.clone()
        } else {
            format!("{}, {}", self.model, self.phase)
        }
    }
}

impl Cost {
    fn of(works: &[Work], whole: f64, roof: Roof) -> Self {
        let ratio = |part: f64, whole: f64| if whole > 0.0 { part / whole } else { 0.0 };
        let (seconds, flops, bytes) = works.iter().fold((0.0, 0, 0), |all, own| {
            (all.0 + own.0, all.1 + own.1, all.2 + own.2)
        });
        Self {
            seconds,
            share_of_run: ratio(seconds, whole),
            flops,
            gflops: ratio(flops as f64 / 1e9, seconds),
            bytes,
            gb_per_second: ratio(bytes as f64 / 1e9, seconds),
            share_of_roof: ratio(
                works
                    .iter()
                    .map(|&(_, flops, bytes)| roof.seconds(flops, bytes))
                    .sum(),
                seconds,
            ),
        }
    }
}

/// Steps are timed by the calling thread. While that is off its core the others go on without it,
/// so one step gets the time of several, and those seem to take none. Their spans tell when they
/// really began.
fn fit_to_spans(steps: &mut [StepProfile]) {
    let mut next = f64::INFINITY;
    for step in steps.iter_mut().rev() {
        let end = next.min(step.start + step.seconds);
        step.start = step
            .spans
            .iter()
            .map(|(_, [start, _])| *start)
            .fold(end.min(step.start), f64::min);
        (step.seconds, next) = (end - step.start, step.start);
    }
}

fn median<T: Copy + PartialOrd>(values: impl Iterator<Item = T>) -> T {
    let mut values: Vec<T> = values.collect();
    let middle = values.len() / 2;
    *values
        .select_nth_unstable_by(middle, |a, b| a.partial_cmp(b).expect("times are numbers"))
        .1
}

#[cfg(test)]
mod tests {
    use crate::{Options, Profiler};

    use super::*;

    #[test]
    fn steps_keep_their_times_while_the_calling_thread_is_off_its_core() {
        let model = crate::compile(
            "../../../examples/digits/model.onnx",
            &Options::new().cache(false),
        )
        .unwrap();
        let inputs = model.sample_inputs().unwrap();
        let profiler = Profiler::start();
        model
            .run(inputs.iter().map(|(name, tensor)| (name, tensor)))
            .unwrap();
        let mut profile = profiler.stop();
        // The caller is away from 1 to 7.
        let seen = [
            (0.0, 7.0, (0, [0.0, 1.0])),
            (7.0, 0.0, (1, [2.0, 5.0])),
            (7.0, 2.0, (1, [5.0, 8.0])),
        ];
        profile.runs[0].steps.truncate(seen.len());
        for (step, (start, seconds, span)) in profile.runs[0].steps.iter_mut().zip(seen) {
            step.start = start;
            step.seconds = seconds;
            step.spans = vec![span];
        }
        let times: Vec<_> = Report::new(profile).sections[0]
            .steps
            .iter()
            .map(|step| step.cost.seconds)
            .collect();
        assert_eq!(times, [2.0, 3.0, 4.0]);
    }
}
