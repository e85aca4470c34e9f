//! A report for TensorBoard: each measure as a series over the steps, and the steps as a table.

use super::{Report, Section};
use crate::tensorboard::{self, Value};

pub(super) fn render(report: &Report) -> Vec<u8> {
    let mut file = tensorboard::header(0);
    for (section, number) in report.sections.iter().zip(1..) {
        let group = format!("{number}. {}", section.title().replace('/', " "));
        let table = Value::text(format!("{group}/steps"), markdown(section));
        file.extend(tensorboard::summary(0, vec![table]));
        for (index, step) in section.steps.iter().enumerate() {
            let measures = [
                ("microseconds", step.cost.seconds * 1e6),
                ("gflops", step.cost.gflops),
                ("gb_per_second", step.cost.gb_per_second),
                ("share_of_roof", step.cost.share_of_roof),
            ];
            let values = measures.map(|(name, x)| Value::scalar(format!("{group}/{name}"), x));
            file.extend(tensorboard::summary(index, values.into()));
        }
    }
    file
}

fn markdown(section: &Section) -> String {
    let mut table = String::from("| step | µs | GFLOP/s | of roof | kernel | layers |\n");
    table += "|--:|--:|--:|--:|---|---|\n";
    for (index, step) in section.steps.iter().enumerate() {
        table += &format!(
            "| {index} | {:.1} | {:.1} | {:.0}% | {} | {} |\n",
            step.cost.seconds * 1e6,
            step.cost.gflops,
            step.cost.share_of_roof * 100.0,
            escape(&step.kernel),
            escape(&step.nodes.join(", "))
        );
    }
    table
}

/// Writes punctuation as entities, which neither Markdown nor HTML takes for anything but text.
fn escape(text: &str) -> String {
    let mut escaped = String::new();
    for c in text.chars() {
        if c.is_alphanumeric() || " /.,".contains(c) {
            escaped.push(c);
        } else {
            escaped += &format!("&#{};", u32::from(c));
        }
    }
    escaped
}
