//! The panel of the cores' utilization.

use ratatui::Frame;
use ratatui::layout::Rect;
use ratatui::style::{Color, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::Paragraph;
use schwann_telemetry::CoreReport;

use super::widgets::{bar, panel};

/// The width of a core's number and its percentage.
const LABELS_WIDTH: usize = 9;
/// Room for those and the mark of a claim. With less, each core gets one character.
const MIN_CELL_WIDTH: usize = LABELS_WIDTH + 2;
/// From this width on, a cell names the process that has claimed its core.
const WIDE_CELL_WIDTH: usize = 36;

/// As many columns as keep the `cores` within a third of the `screen`.
pub fn column_count(cores: usize, screen: Rect) -> usize {
    let max_rows = (usize::from(screen.height) / 3).max(1);
    let columns = cores.div_ceil(max_rows).max(cores.clamp(1, 2));
    let width = usize::from(panel("").inner(screen).width).max(1);
    if columns * MIN_CELL_WIDTH <= width {
        columns
    } else {
        width
    }
}

pub fn draw(frame: &mut Frame, area: Rect, cores: &[CoreReport], columns: usize) {
    let block = panel("Cores");
    let width = usize::from(block.inner(area).width) / columns;
    let lines: Vec<Line> = cores
        .chunks(columns)
        .map(|row| row.iter().flat_map(|core| cell(core, width)).collect())
        .collect();
    frame.render_widget(Paragraph::new(lines).block(block), area);
}

fn cell(core: &CoreReport, width: usize) -> Vec<Span<'static>> {
    if width < MIN_CELL_WIDTH {
        return vec![narrow_cell(core)];
    }
    let claim = match core.claimed_by {
        Some(pid) if width >= WIDE_CELL_WIDTH => format!(" pid {pid:<8}"),
        None if width >= WIDE_CELL_WIDTH => " ".repeat(13),
        Some(_) => "* ".into(),
        None => "  ".into(),
    };
    let color = if core.utilization > 0.9 {
        Color::LightGreen
    } else {
        Color::Green
    };
    let bar_width = width.saturating_sub(LABELS_WIDTH + claim.len());
    let mut spans = vec![format!("{:3} ", core.core).dim()];
    spans.extend(bar(&[(core.utilization, color)], bar_width));
    spans.push(format!(" {:3.0}%", core.utilization * 100.0).into());
    spans.push(claim.dim());
    spans
}

/// One character that is as high as the core is busy, and cyan if a process has claimed it.
fn narrow_cell(core: &CoreReport) -> Span<'static> {
    const LEVELS: [&str; 8] = ["▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"];
    let color = if core.claimed_by.is_some() {
        Color::Cyan
    } else {
        Color::Green
    };
    LEVELS[(core.utilization * (LEVELS.len() - 1) as f64).round() as usize].fg(color)
}
