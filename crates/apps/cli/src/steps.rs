//! A profile as text.

use schwann::report::{Cost, Report, Section};

use crate::table::{self, Align};
use crate::terminal::printable;

/// Longer names would push a step onto two lines. JSON has them whole.
const MAX_KERNEL_WIDTH: usize = 32;
const MAX_NODE_WIDTH: usize = 48;

/// The summaries come last, where they stay on the screen. `conditions` are told with each.
pub fn lines(report: &Report, conditions: Vec<(&'static str, String)>) -> Vec<String> {
    let summary = |section: &Section| {
        let own = [
            ("model", section.title()),
            ("precision", section.precision.clone()),
            ("device", section.device.clone()),
            ("isa", section.isa.clone()),
            ("threads", section.threads.to_string()),
            ("roof", table::roof(section.roof)),
            (
                "times",
                format!("medians of {}", table::count(section.runs, "run")),
            ),
        ];
        [
            kernel_table(section),
            table::fields(own.into_iter().chain(conditions.clone())),
        ]
    };
    let dropped = (report.dropped_runs > 0).then(|| {
        vec![format!(
            "{} later runs were not recorded",
            report.dropped_runs
        )]
    });
    let steps = |section: &Section| {
        let title = (report.sections.len() > 1).then(|| printable(&section.title()));
        title
            .into_iter()
            .chain(step_table(section))
            .collect::<Vec<_>>()
    };
    let parts = report
        .sections
        .iter()
        .map(steps)
        .chain(report.sections.iter().flat_map(summary))
        .chain(dropped);
    parts.collect::<Vec<_>>().join(&String::new())
}

fn step_table(section: &Section) -> Vec<String> {
    use Align::*;
    let heading = [
        "step", "time", "share", "GFLOP/s", "bytes", "of roof", "kernel", "shape", "node",
    ]
    .map(String::from);
    let rows = section.steps.iter().enumerate().map(|(index, step)| {
        let [time, share, gflops, bytes, of_roof] = cells(&step.cost);
        let kernel = shortened(&step.kernel, MAX_KERNEL_WIDTH);
        let shape = table::shape(&step.shape);
        [
            index.to_string(),
            time,
            share,
            gflops,
            bytes,
            of_roof,
            kernel,
            shape,
            source(&step.nodes),
        ]
    });
    table::columns(
        [Right, Right, Right, Right, Right, Right, Left, Left, Left],
        [heading].into_iter().chain(rows),
    )
}

fn kernel_table(section: &Section) -> Vec<String> {
    use Align::*;
    let heading = [
        "steps", "time", "share", "GFLOP/s", "bytes", "of roof", "kernel",
    ]
    .map(String::from);
    let row = |steps: usize, cost: &Cost, name: &str| {
        let [time, share, gflops, bytes, of_roof] = cells(cost);
        [
            steps.to_string(),
            time,
            share,
            gflops,
            bytes,
            of_roof,
            name.into(),
        ]
    };
    let rows = section
        .kernels
        .iter()
        .map(|kernel| row(kernel.steps, &kernel.cost, &kernel.kernel));
    let total = row(section.steps.len(), &section.total, "total");
    table::columns(
        [Right, Right, Right, Right, Right, Right, Left],
        [heading].into_iter().chain(rows).chain([total]),
    )
}

fn cells(cost: &Cost) -> [String; 5] {
    [
        table::time(cost.seconds),
        format!("{:.1}%", cost.share_of_run * 100.0),
        if cost.flops > 0 {
            format!("{:.1}", cost.gflops)
        } else {
            String::new()
        },
        table::bytes(cost.bytes),
        format!("{:.0}%", cost.share_of_roof * 100.0),
    ]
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
    letters[..kept]
        .iter()
        .chain(&['…'])
        .chain(&letters[letters.len() - kept..])
        .collect()
}
