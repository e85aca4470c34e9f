//! A report as plain text.

use std::fmt;

use super::{Cost, Report, Section};
use crate::text::Align::{Left, Right};
use crate::text::{self, Table};

/// Longer names would push a step onto two lines. The other formats have them whole.
const MAX_KERNEL_WIDTH: usize = 32;
const MAX_NODE_WIDTH: usize = 48;

impl Report {
    /// The report as tables. The summaries come last, where they stay on the screen, and each ends
    /// with `extra_fields`, such as the inputs that were used.
    pub fn lines(&self, extra_fields: &[(&str, String)]) -> Vec<String> {
        let mut parts = Vec::new();
        for section in &self.sections {
            let mut lines = Vec::new();
            if self.sections.len() > 1 {
                lines.push(text::printable(&section.title()));
            }
            lines.extend(step_table(section));
            parts.push(lines);
        }
        for section in &self.sections {
            parts.push(kernel_table(section));
            parts.push(summary(section, extra_fields));
        }
        if self.dropped_runs > 0 {
            let note = format!("{} later runs were not recorded", self.dropped_runs);
            parts.push(vec![note]);
        }
        text::paragraphs(parts)
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.lines(&[]).join("\n"))
    }
}

fn summary(section: &Section, extra_fields: &[(&str, String)]) -> Vec<String> {
    let runs = text::count(section.runs, "run");
    let mut fields = vec![
        ("model", section.title()),
        ("precision", section.precision.clone()),
        ("device", section.device.clone()),
        ("isa", section.isa.clone()),
        ("threads", section.threads.to_string()),
        ("roof", section.roofline.to_string()),
        ("times", format!("medians of {runs}")),
    ];
    fields.extend_from_slice(extra_fields);
    text::fields(fields)
}

fn step_table(section: &Section) -> Vec<String> {
    let mut table = Table::new([
        ("step", Right),
        ("time", Right),
        ("share", Right),
        ("GFLOP/s", Right),
        ("bytes", Right),
        ("of roof", Right),
        ("kernel", Left),
        ("shape", Left),
        ("node", Left),
    ]);
    for (index, step) in section.steps.iter().enumerate() {
        let [time, share, gflops, bytes, of_roof] = cost_cells(&step.cost);
        table.push([
            index.to_string(),
            time,
            share,
            gflops,
            bytes,
            of_roof,
            shortened(&step.kernel, MAX_KERNEL_WIDTH),
            text::shape(&step.shape),
            node_cell(&step.nodes),
        ]);
    }
    table.lines()
}

fn kernel_table(section: &Section) -> Vec<String> {
    let mut table = Table::new([
        ("steps", Right),
        ("time", Right),
        ("share", Right),
        ("GFLOP/s", Right),
        ("bytes", Right),
        ("of roof", Right),
        ("kernel", Left),
    ]);
    for kernel in &section.kernels {
        table.push(kernel_row(&kernel.kernel, kernel.steps, &kernel.cost));
    }
    table.push(kernel_row("total", section.steps.len(), &section.total));
    table.lines()
}

fn kernel_row(name: &str, steps: usize, cost: &Cost) -> [String; 7] {
    let steps = steps.to_string();
    let [time, share, gflops, bytes, of_roof] = cost_cells(cost);
    [steps, time, share, gflops, bytes, of_roof, name.into()]
}

fn cost_cells(cost: &Cost) -> [String; 5] {
    [
        text::time(cost.seconds),
        format!("{:.1}%", cost.share_of_run * 100.0),
        if cost.flops > 0 {
            format!("{:.1}", cost.gflops)
        } else {
            String::new()
        },
        text::bytes(cost.bytes),
        format!("{:.0}%", cost.share_of_roof * 100.0),
    ]
}

/// The first node, and how many more are fused with it.
fn node_cell(nodes: &[String]) -> String {
    match nodes {
        [] => String::new(),
        [only] => shortened(only, MAX_NODE_WIDTH),
        [first, rest @ ..] => format!("{} +{}", shortened(first, MAX_NODE_WIDTH), rest.len()),
    }
}

/// Cuts the middle out of a long `name`, whose start names the layer and whose end the operator.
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
