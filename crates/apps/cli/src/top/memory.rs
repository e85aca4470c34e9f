//! The panel of the memory that the models' processes use.

use ratatui::Frame;
use ratatui::layout::Rect;
use ratatui::style::{Color, Stylize};
use ratatui::text::Line;
use ratatui::widgets::Paragraph;
use schwann::system::MemoryCategory;
use schwann::text;
use schwann_telemetry::{ProcessReport, Report};

use super::widgets::{BORDER_HEIGHT, bar, panel};

const CATEGORIES: [(MemoryCategory, &str, Color); 3] = [
    (MemoryCategory::Weights, "weights", Color::Blue),
    (MemoryCategory::KvCache, "KV cache", Color::Magenta),
    (MemoryCategory::Scratch, "scratch", Color::Yellow),
];

/// The border, the bar, and a line for each category and for the rest.
pub const HEIGHT: u16 = BORDER_HEIGHT + 1 + CATEGORIES.len() as u16 + 1;

struct Slice {
    name: &'static str,
    bytes: u64,
    color: Color,
}

pub fn draw(frame: &mut Frame, area: Rect, report: &Report) {
    let block = panel(format!(
        "Memory: {} of {} in use",
        text::bytes(report.memory.used_bytes),
        text::bytes(report.memory.total_bytes)
    ));
    let slices = slices(&report.processes);
    let total = slices.iter().map(|slice| slice.bytes).sum::<u64>().max(1);
    let shares: Vec<_> = slices
        .iter()
        .map(|slice| (slice.bytes as f64 / total as f64, slice.color))
        .collect();
    let mut lines = vec![Line::from(bar(&shares, block.inner(area).width.into()))];
    for Slice { name, bytes, color } in slices {
        let legend = format!("{name:9}{:>10}", text::bytes(bytes));
        lines.push(Line::from(vec!["■ ".fg(color), legend.into()]));
    }
    frame.render_widget(Paragraph::new(lines).block(block), area);
}

/// The memory of all `processes` by category, and then the rest of their resident memory.
fn slices(processes: &[ProcessReport]) -> Vec<Slice> {
    let resident = processes.iter().filter_map(|own| own.resident_bytes);
    let mut rest: u64 = resident.sum();
    let mut slices = Vec::new();
    for (category, name, color) in CATEGORIES {
        let bytes = processes.iter().map(|own| own.bytes(category)).sum();
        rest = rest.saturating_sub(bytes);
        slices.push(Slice { name, bytes, color });
    }
    slices.push(Slice {
        name: "other",
        bytes: rest,
        color: Color::Gray,
    });
    slices
}
