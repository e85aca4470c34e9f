//! A report for spreadsheets, with a row for each step.

use serde_json::json;

use super::Report;

pub(super) fn render(report: &Report) -> String {
    let mut rows = Vec::new();
    for section in &report.sections {
        for (index, step) in section.steps.iter().enumerate() {
            let mut row = json!({"model": section.model, "phase": section.phase, "step": index});
            for (name, value) in json!(step).as_object().expect("a step is a struct") {
                row[name] = value.clone();
            }
            row["nodes"] = step.nodes.join(", ").into();
            rows.push(row);
        }
    }
    crate::text::csv(&rows)
}
