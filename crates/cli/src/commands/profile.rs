//! `schwann profile`.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;

use anyhow::Result;
use clap::Args;
use schwann::StepProfile;
use serde::Serialize;

use crate::arguments::ModelArguments;
use crate::inputs::{InputArguments, InputReport};
use crate::precision;
use crate::table::{self, Align};

/// Longer names would push a step onto two lines. JSON has them whole.
const MAX_KERNEL_WIDTH: usize = 32;
const MAX_NODE_WIDTH: usize = 48;

const EXAMPLES: &str = "\
Without --input it times random samples, whose sizes --dim chooses. GFLOP/s counts matrix products only.

Examples:
  schwann profile model.schwann --input inputs.npz --threads 1
  schwann profile model.onnx --dim batch=8 --runs 50 --json";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Profile {
    #[command(flatten)]
    model: ModelArguments,
    #[command(flatten)]
    inputs: InputArguments,
    /// Report the median of this many runs, after one to warm up
    #[arg(long, value_name = "N", default_value = "10")]
    runs: NonZeroUsize,
    /// Report as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report<'a> {
    #[serde(flatten)]
    inputs: InputReport<'a>,
    precision: String,
    isa: &'a str,
    threads: usize,
    runs: usize,
    peak_gflops: f64,
    total: Cost,
    steps: Vec<Step<'a>>,
    /// The slowest first.
    kernels: Vec<Kernel<'a>>,
}

#[derive(Serialize)]
struct Step<'a> {
    kernel: &'a str,
    shape: &'a [usize],
    nodes: &'a [String],
    stage: usize,
    #[serde(flatten)]
    cost: Cost,
}

#[derive(Serialize)]
struct Kernel<'a> {
    kernel: &'a str,
    steps: usize,
    #[serde(flatten)]
    cost: Cost,
}

/// What some steps take together.
#[derive(Serialize)]
struct Cost {
    seconds: f64,
    share_of_run: f64,
    flops: u64,
    gflops: f64,
    share_of_peak: f64,
}

impl Profile {
    pub fn execute(&self) -> Result<Vec<String>> {
        let model = self.model.open()?;
        let inputs = self.inputs.read_or_sample(&model)?;
        let profile = model.profile(inputs.named(), self.runs.get())?;
        let report = Report::new(&profile, inputs.report(), precision::summary(&model.describe().precision));
        if self.json { table::json(&report) } else { Ok(report.lines()) }
    }
}

impl<'a> Report<'a> {
    fn new(profile: &'a schwann::Profile, inputs: InputReport<'a>, precision: String) -> Self {
        let ratio = |part: f64, whole: f64| if whole > 0.0 { part / whole } else { 0.0 };
        let run_seconds = profile.steps.iter().map(|step| step.seconds).sum();
        let cost = |steps: &[&StepProfile]| {
            let (seconds, flops) = steps.iter().fold((0.0, 0), |sum, step| (sum.0 + step.seconds, sum.1 + step.flops));
            let gflops = ratio(flops as f64 / 1e9, seconds);
            let (share_of_run, share_of_peak) = (ratio(seconds, run_seconds), ratio(gflops, profile.peak_gflops));
            Cost { seconds, share_of_run, flops, gflops, share_of_peak }
        };
        let mut by_kernel = BTreeMap::<&str, Vec<_>>::new();
        profile.steps.iter().for_each(|step| by_kernel.entry(&step.kernel).or_default().push(step));
        let mut kernels: Vec<_> =
            by_kernel.iter().map(|(kernel, steps)| Kernel { kernel, steps: steps.len(), cost: cost(steps) }).collect();
        kernels.sort_by(|a, b| b.cost.seconds.total_cmp(&a.cost.seconds));
        let step = |step: &'a StepProfile| Step {
            kernel: &step.kernel,
            shape: &step.shape,
            nodes: &step.nodes,
            stage: step.stage,
            cost: cost(&[step]),
        };
        Self {
            inputs,
            precision,
            isa: &profile.isa,
            threads: profile.threads,
            runs: profile.runs,
            peak_gflops: profile.peak_gflops,
            total: cost(&profile.steps.iter().collect::<Vec<_>>()),
            steps: profile.steps.iter().map(step).collect(),
            kernels,
        }
    }

    /// The summaries come last, where they stay on the screen.
    fn lines(&self) -> Vec<String> {
        let conditions = table::fields(self.inputs.fields().chain([
            ("precision", self.precision.clone()),
            ("isa", self.isa.into()),
            ("threads", self.threads.to_string()),
            ("peak", format!("{:.1} GFLOP/s in float32", self.peak_gflops)),
            ("times", format!("medians of {} runs, after one to warm up", self.runs)),
        ]));
        [self.step_table(), self.kernel_table(), conditions].join(&String::new())
    }

    fn step_table(&self) -> Vec<String> {
        use Align::*;
        let heading = ["step", "time", "share", "GFLOP/s", "of peak", "kernel", "shape", "node"].map(String::from);
        let rows = self.steps.iter().enumerate().map(|(index, step)| {
            let [time, share, gflops, of_peak] = step.cost.cells();
            let (kernel, shape) = (shortened(step.kernel, MAX_KERNEL_WIDTH), table::shape(step.shape));
            [index.to_string(), time, share, gflops, of_peak, kernel, shape, source(step.nodes)]
        });
        table::columns([Right, Right, Right, Right, Right, Left, Left, Left], [heading].into_iter().chain(rows))
    }

    fn kernel_table(&self) -> Vec<String> {
        use Align::*;
        let heading = ["steps", "time", "share", "GFLOP/s", "of peak", "kernel"].map(String::from);
        let row = |steps: usize, cost: &Cost, name: &str| {
            let [time, share, gflops, of_peak] = cost.cells();
            [steps.to_string(), time, share, gflops, of_peak, name.into()]
        };
        let rows = self.kernels.iter().map(|kernel| row(kernel.steps, &kernel.cost, kernel.kernel));
        let total = row(self.steps.len(), &self.total, "total");
        table::columns([Right, Right, Right, Right, Right, Left], [heading].into_iter().chain(rows).chain([total]))
    }
}

impl Cost {
    fn cells(&self) -> [String; 4] {
        let if_counted = |text: String| if self.flops > 0 { text } else { String::new() };
        [
            table::time(self.seconds),
            format!("{:.1}%", self.share_of_run * 100.0),
            if_counted(format!("{:.1}", self.gflops)),
            if_counted(format!("{:.0}%", self.share_of_peak * 100.0)),
        ]
    }
}

/// The first node, and how many more are fused with it.
fn source(nodes: &[String]) -> String {
    match nodes {
        [] => String::new(),
        [only] => shortened(only, MAX_NODE_WIDTH),
        [first, rest @ ..] => format!("{} +{}", shortened(first, MAX_NODE_WIDTH), rest.len()),
    }
}

/// Keeps both ends: one has the layer, the other the operator.
fn shortened(name: &str, width: usize) -> String {
    let letters: Vec<char> = name.chars().collect();
    if letters.len() <= width {
        return name.into();
    }
    let kept = (width - 1) / 2;
    letters[..kept].iter().chain(&['…']).chain(&letters[letters.len() - kept..]).collect()
}
