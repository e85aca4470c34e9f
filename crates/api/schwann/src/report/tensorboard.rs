//! A report for TensorBoard: each measure as a series over the steps, and the steps as a table.

use crate::report::events::{self, Value};
use crate::report::{Report, Section};

pub(super) fn of(report: &Report) -> Vec<u8> {
    let mut file = events::opening(0);
    for (section, number) in report.sections.iter().zip(1..) {
        let tag =
            |measure: &str| format!("{number}. {}/{measure}", section.title().replace('/', " "));
        file.extend(events::at(
            0,
            vec![Value::text(tag("steps"), markdown(section))],
        ));
        for (index, cost) in section.steps.iter().map(|step| &step.cost).enumerate() {
            let measures = [
                ("microseconds", cost.seconds * 1e6),
                ("gflops", cost.gflops),
                ("gb_per_second", cost.gb_per_second),
                ("share_of_roof", cost.share_of_roof),
            ];
            file.extend(events::at(
                index,
                measures
                    .map(|(name, value)| Value::point(tag(name), value))
                    .into(),
            ));
        }
    }
    file
}

fn markdown(section: &Section) -> String {
    // As entities, which neither Markdown nor HTML takes for anything but text.
    let text = |text: &str| -> String {
        text.chars()
            .map(|c| {
                if c.is_alphanumeric() || " /.,".contains(c) {
                    c.into()
                } else {
                    format!("&#{};", c as u32)
                }
            })
            .collect()
    };
    let rows = section.steps.iter().enumerate().map(|(index, step)| {
        let cost = &step.cost;
        let kernel = text(&step.kernel);
        let nodes = text(&step.nodes.join(", "));
        format!(
            "| {index} | {:.1} | {:.1} | {:.0}% | {kernel} | {nodes} |\n",
            cost.seconds * 1e6,
            cost.gflops,
            cost.share_of_roof * 100.0
        )
    });
    rows.fold(
        "| step | µs | GFLOP/s | of roof | kernel | layers |\n|--:|--:|--:|--:|---|---|\n".into(),
        |all, row| all + &row,
    )
}
