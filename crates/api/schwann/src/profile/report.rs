//! Sums up recorded runs. The JSON is public, so fields can be added and never changed.

use std::collections::{BTreeMap, HashMap};

use serde::Serialize;

use crate::system::Roofline;
use crate::{Profile, RunProfile, StepProfile};

/// Where the time of some runs went. It prints as tables, and [`Report::save`] writes other
/// formats.
#[derive(Clone, Debug, Serialize)]
pub struct Report {
    /// The groups of like runs, in the order of their first runs.
    pub sections: Vec<Section>,
    /// The number of runs that came after the record was full.
    pub dropped_runs: usize,
    #[serde(skip)]
    pub(super) runs: Vec<RunProfile>,
}

/// The runs of one model that called the same kernels in the same phase.
#[derive(Clone, Debug, Serialize)]
pub struct Section {
    /// The model's name.
    pub model: String,
    /// `run`, or for a language model `prefill` or `decode`.
    pub phase: &'static str,
    /// The model's arithmetic, such as `f32` or `int8 weights`.
    pub precision: String,
    /// `cpu`, or a GPU with its number and name.
    pub device: String,
    /// The instruction set.
    pub isa: String,
    /// The most threads for one step.
    pub threads: usize,
    /// The number of runs.
    pub runs: usize,
    /// The limits of that many threads, or of the GPU.
    #[serde(flatten)]
    pub roofline: Roofline,
    /// The cost of all steps together.
    pub total: Cost,
    /// The steps in order, each with its medians over the runs.
    pub steps: Vec<StepSummary>,
    /// The steps summed by kernel, the slowest kernel first.
    pub kernels: Vec<KernelSummary>,
    /// The index, among all runs of the report, of this section's run of median time.
    #[serde(skip)]
    pub(super) median_run: usize,
}

/// One kernel call, over all runs of a [`Section`].
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct StepSummary {
    /// The kernel and what is fused into it.
    pub kernel: String,
    /// The shape of the value that the step helps to compute, in the median run.
    pub shape: Vec<usize>,
    /// The nodes of the source model that the step computes.
    pub nodes: Vec<String>,
    /// The pipeline stage that runs the step, from 0.
    pub stage: usize,
    /// The step's median cost.
    #[serde(flatten)]
    pub cost: Cost,
}

/// All steps of a [`Section`] that call one kernel.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct KernelSummary {
    /// The kernel's name.
    pub kernel: String,
    /// The number of steps.
    pub steps: usize,
    /// Their cost together.
    #[serde(flatten)]
    pub cost: Cost,
}

/// The time and the work of one or more steps.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Cost {
    /// The time that the steps take.
    pub seconds: f64,
    /// That time as a share of the whole run's.
    pub share_of_run: f64,
    /// The arithmetic in matmuls, where a multiply-add counts as two.
    pub flops: u64,
    /// The rate of that arithmetic.
    pub gflops: f64,
    /// The bytes that the steps must read and write.
    pub bytes: u64,
    /// The rate of that traffic.
    pub gb_per_second: f64,
    /// The least time that the roofline allows, over the time taken.
    pub share_of_roof: f64,
}

/// The medians of one step over the runs of a section.
#[derive(Clone, Copy)]
struct Work {
    seconds: f64,
    flops: u64,
    bytes: u64,
}

/// What all runs of a section have in common.
#[derive(PartialEq, Eq, Hash)]
struct SectionKey<'a> {
    model: &'a str,
    device: &'a str,
    phase: &'a str,
    precision: &'a str,
    threads: usize,
    kernels: Vec<&'a str>,
}

impl Report {
    /// Sums up `profile`. This measures the machine's roofline, so nothing else should be running.
    pub fn new(profile: Profile) -> Self {
        let mut runs = profile.runs;
        for run in &mut runs {
            fit_to_spans(&mut run.steps);
        }
        let mut rooflines = HashMap::new();
        let mut sections = Vec::new();
        for members in group_runs(&runs) {
            let first = &runs[members[0]];
            let roofline = rooflines
                .entry((&first.device, &first.isa, first.threads))
                .or_insert_with(|| Roofline::of_device(&first.device, &first.isa, first.threads));
            sections.push(Section::new(&runs, members, *roofline));
        }
        Self {
            sections,
            dropped_runs: profile.dropped_runs,
            runs,
        }
    }
}

/// The indices of the runs of each section, in the order of the sections' first runs.
fn group_runs(runs: &[RunProfile]) -> Vec<Vec<usize>> {
    let mut groups = HashMap::<SectionKey, Vec<usize>>::new();
    for (index, run) in runs.iter().enumerate() {
        let key = SectionKey {
            model: &run.model,
            device: &run.device,
            phase: run.phase,
            precision: &run.precision,
            threads: run.threads,
            kernels: run.steps.iter().map(|step| &*step.kernel).collect(),
        };
        groups.entry(key).or_default().push(index);
    }
    let mut groups: Vec<_> = groups.into_values().collect();
    groups.sort();
    groups
}

impl Section {
    /// The section of those `runs` whose indices are in `members`.
    fn new(runs: &[RunProfile], mut members: Vec<usize>, roofline: Roofline) -> Self {
        let time = |run: usize| runs[run].steps.iter().map(|step| step.seconds).sum::<f64>();
        members.sort_by(|&a, &b| time(a).total_cmp(&time(b)));
        let median_run = members[members.len() / 2];
        let run = &runs[median_run];

        let mut works = Vec::new();
        for index in 0..run.steps.len() {
            let calls = || members.iter().map(|&member| &runs[member].steps[index]);
            works.push(Work {
                seconds: median(calls().map(|call| call.seconds)),
                flops: median(calls().map(|call| call.flops)),
                bytes: median(calls().map(|call| call.bytes)),
            });
        }
        let run_seconds = works.iter().map(|work| work.seconds).sum();
        let cost = |works: &[Work]| Cost::new(works, run_seconds, roofline);

        let mut steps = Vec::new();
        let mut by_kernel = BTreeMap::<&str, Vec<Work>>::new();
        for (step, &work) in run.steps.iter().zip(&works) {
            by_kernel.entry(&step.kernel).or_default().push(work);
            steps.push(StepSummary {
                kernel: step.kernel.clone(),
                shape: step.shape.clone(),
                nodes: step.nodes.clone(),
                stage: step.stage,
                cost: cost(&[work]),
            });
        }
        let mut kernels = Vec::new();
        for (name, works) in by_kernel {
            kernels.push(KernelSummary {
                kernel: name.into(),
                steps: works.len(),
                cost: cost(&works),
            });
        }
        kernels.sort_by(|a, b| b.cost.seconds.total_cmp(&a.cost.seconds));

        Self {
            model: run.model.clone(),
            phase: run.phase,
            precision: run.precision.clone(),
            device: run.device.clone(),
            isa: run.isa.clone(),
            threads: run.threads,
            runs: members.len(),
            roofline,
            total: cost(&works),
            steps,
            kernels,
            median_run,
        }
    }

    /// The model's name, with the phase if it is a language model.
    pub fn title(&self) -> String {
        if self.phase == "run" {
            self.model.clone()
        } else {
            format!("{}, {}", self.model, self.phase)
        }
    }
}

impl Cost {
    fn new(works: &[Work], run_seconds: f64, roofline: Roofline) -> Self {
        let mut seconds = 0.0;
        let mut min_seconds = 0.0;
        let mut flops = 0;
        let mut bytes = 0;
        for work in works {
            seconds += work.seconds;
            min_seconds += roofline.min_seconds(work.flops, work.bytes);
            flops += work.flops;
            bytes += work.bytes;
        }
        let ratio = |part: f64, whole: f64| if whole > 0.0 { part / whole } else { 0.0 };
        Self {
            seconds,
            share_of_run: ratio(seconds, run_seconds),
            flops,
            gflops: ratio(flops as f64 / 1e9, seconds),
            bytes,
            gb_per_second: ratio(bytes as f64 / 1e9, seconds),
            share_of_roof: ratio(min_seconds, seconds),
        }
    }
}

/// Corrects the steps' times by the spans of their threads. Steps are timed by the calling thread,
/// and while that is descheduled the others go on without it. One step then gets the time of
/// several, and those seem to take none.
fn fit_to_spans(steps: &mut [StepProfile]) {
    let mut next_start = f64::INFINITY;
    for step in steps.iter_mut().rev() {
        let end = next_start.min(step.start + step.seconds);
        let span_starts = step.spans.iter().map(|(_, [start, _])| *start);
        step.start = span_starts.fold(end.min(step.start), f64::min);
        step.seconds = end - step.start;
        next_start = step.start;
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
    use super::*;
    use crate::{Options, Profiler};

    #[test]
    fn steps_keep_their_times_while_the_calling_thread_is_descheduled() {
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
        // The calling thread is descheduled from 1 to 7.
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
