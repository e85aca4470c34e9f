//! The table of processes and their models.

use ratatui::Frame;
use ratatui::layout::{Constraint, Rect};
use ratatui::style::Stylize;
use ratatui::text::Line;
use ratatui::widgets::{Cell, Paragraph, Row, Table};
use schwann::system::ProcessInfo;
use schwann::text::{self, printable};
use schwann_telemetry::{ModelReport, ModelState, ProcessReport};

use super::widgets::panel;

pub const NO_MODELS: &str = "No process of this user has a model open.";

const MIN_NAME_WIDTH: u16 = 20;
/// The heading and the width of each column after the name. A narrow screen drops the last ones.
const COLUMNS: [(&str, u16); 10] = [
    ("runs", 9),
    ("failed", 6),
    ("runs/s", 7),
    ("GFLOP/s", 7),
    ("p50", 9),
    ("p99", 9),
    ("memory", 9),
    ("cores", 9),
    ("precision", 14),
    ("device", 7),
];

type Cells = [String; COLUMNS.len()];

/// Draws the table from `first_row` on, which is lowered if that would leave lines empty.
pub fn draw(frame: &mut Frame, area: Rect, processes: &[ProcessReport], first_row: &mut usize) {
    let keys = Line::from(" ↑↓ scroll  q quit ").dim().right_aligned();
    let block = panel("Models").title_bottom(keys);
    if processes.is_empty() {
        frame.render_widget(Paragraph::new(NO_MODELS.dim()).block(block), area);
        return;
    }
    let inner = block.inner(area);
    let columns = fitting_columns(inner.width);
    let mut rows = Vec::new();
    for process in processes {
        rows.push(row(process_title(process), process_cells(process), columns));
        for model in &process.models {
            let name = format!("  {}", printable(&model.state.info.name));
            rows.push(row(name.into(), model_cells(model), columns));
        }
    }
    let visible_rows = usize::from(inner.height).saturating_sub(1);
    *first_row = rows.len().saturating_sub(visible_rows).min(*first_row);

    let mut widths = vec![Constraint::Fill(1)];
    for &(_, width) in &COLUMNS[..columns] {
        widths.push(Constraint::Length(width));
    }
    let headings = COLUMNS.map(|(heading, _)| heading.into());
    let table = Table::new(rows.into_iter().skip(*first_row), widths)
        .header(row("".into(), headings, columns).dim())
        .block(block);
    frame.render_widget(table, area);
}

/// How many of the [`COLUMNS`] fit into `width` beside the name.
fn fitting_columns(width: u16) -> usize {
    let mut used = MIN_NAME_WIDTH;
    for (index, (_, column_width)) in COLUMNS.iter().enumerate() {
        used += 1 + column_width;
        if used > width {
            return index;
        }
    }
    COLUMNS.len()
}

fn row(name: Line<'static>, cells: Cells, columns: usize) -> Row<'static> {
    let mut row = vec![Cell::from(name)];
    for text in &cells[..columns] {
        row.push(Line::from(printable(text)).right_aligned().into());
    }
    Row::new(row)
}

/// The tag of a process if it has one, and otherwise its program.
pub fn process_name(process: &ProcessInfo) -> &str {
    if process.tag.is_empty() {
        &process.command
    } else {
        &process.tag
    }
}

/// The cores that a model is kept to, or `any`.
pub fn cores_of(model: &ModelState) -> &str {
    if model.info.cores.is_empty() {
        "any"
    } else {
        &model.info.cores
    }
}

fn process_title(process: &ProcessReport) -> Line<'static> {
    let pid = format!("{} ", process.info.pid);
    let name = printable(process_name(&process.info));
    Line::from(vec![pid.cyan(), name.bold()])
}

fn process_cells(process: &ProcessReport) -> Cells {
    let memory = process.resident_bytes.map(text::bytes).unwrap_or_default();
    let cores = process
        .cpu_usage
        .map(|cores| format!("{cores:.1} busy"))
        .unwrap_or_default();
    ["", "", "", "", "", "", &memory, &cores, "", ""].map(String::from)
}

fn model_cells(model: &ModelReport) -> Cells {
    let latency = |percentile: &str| match model.latency_seconds.get(percentile) {
        Some(&seconds) => text::time(seconds),
        None => "-".into(),
    };
    let decimals = if model.runs_per_second < 1000.0 { 1 } else { 0 };
    [
        model.state.completed_runs().to_string(),
        model.state.failed_runs().to_string(),
        format!("{:.decimals$}", model.runs_per_second),
        format!("{:.1}", model.gflops),
        latency("p50"),
        latency("p99"),
        text::bytes(model.state.total_bytes()),
        cores_of(&model.state).into(),
        model.state.info.precision.clone(),
        model.state.device().into(),
    ]
}
