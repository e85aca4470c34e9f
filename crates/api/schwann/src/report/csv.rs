//! Tables for spreadsheets.

use serde_json::{Value, json};

use crate::report::Report;

/// One line for each of `rows`, which are objects with the same keys, after a line of those.
pub fn table(rows: &[Value]) -> String {
    let objects = || rows.iter().filter_map(Value::as_object);
    let heading = objects().take(1).map(|row| row.keys().cloned().collect());
    let lines = heading.chain(objects().map(|row| row.values().map(cell).collect::<Vec<_>>()));
    lines.map(|cells| cells.join(",") + "\r\n").collect()
}

fn cell(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => {
            // A spreadsheet would run it as a formula, quoted or not.
            let guard = if text.trim_start().starts_with(['=', '+', '-', '@']) {
                "'"
            } else {
                ""
            };
            format!("\"{guard}{}\"", text.replace('"', "\"\""))
        }
        Value::Array(_) | Value::Object(_) => cell(&value.to_string().into()),
        plain => plain.to_string(),
    }
}

pub(crate) fn of(report: &Report) -> String {
    let rows = report.sections.iter().flat_map(|section| {
        section.steps.iter().enumerate().map(|(index, step)| {
            let mut row = json!({"model": section.model, "phase": section.phase, "step": index});
            for (row, own) in row.as_object_mut().into_iter().zip(json!(step).as_object()) {
                row.extend(own.clone());
            }
            row["nodes"] = step.nodes.join(", ").into();
            row
        })
    });
    table(&rows.collect::<Vec<_>>())
}
