//! The screen of `schwann top`.

use std::collections::VecDeque;

use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Color, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{
    Block, BorderType, Cell, Padding, Paragraph, RenderDirection, Row, Sparkline, Table,
};
use schwann::system::{MemoryCategory, ProcessInfo, cpu_name};
use schwann_telemetry::{CoreReport, ModelReport, ModelState, ProcessReport, Report};

use crate::table;
use crate::terminal::printable;

pub const NO_MODELS: &str = "No process of this user has a model open.";

const CATEGORIES: [(MemoryCategory, &str, Color); 3] = [
    (MemoryCategory::Weights, "weights", Color::Blue),
    (MemoryCategory::KvCache, "KV cache", Color::Magenta),
    (MemoryCategory::Scratch, "scratch", Color::Yellow),
];
/// More than any terminal is wide.
const HISTORY: usize = 1000;
/// A core's number, its percentage and the mark of a claim. With less room it gets one character.
const LEAST_CORE_WIDTH: usize = 11;

pub struct Screen {
    cpu: String,
    report: Report,
    /// MFLOP/s of all models, the latest first.
    history: VecDeque<u64>,
    /// The first row of the table that is shown.
    offset: usize,
}

impl Screen {
    pub fn new(report: Report) -> Self {
        Self {
            cpu: cpu_name(),
            report,
            history: VecDeque::new(),
            offset: 0,
        }
    }

    pub fn update(&mut self, report: Report) {
        self.report = report;
        self.history.push_front((self.gflops() * 1e3) as u64);
        self.history.truncate(HISTORY);
    }

    pub fn scroll(&mut self, rows: isize) {
        self.offset = self.offset.saturating_add_signed(rows);
    }

    pub fn draw(&mut self, frame: &mut Frame) {
        let area = frame.area();
        let cores = self.report.cores.len();
        // As many columns as keep the cores within a third of the screen.
        let columns = cores
            .div_ceil((usize::from(area.height) / 3).max(1))
            .max(cores.min(2))
            .max(1);
        let room = usize::from(panel("").inner(area).width).max(1);
        let columns = if columns * LEAST_CORE_WIDTH <= room {
            columns
        } else {
            room
        };
        let heights = [1, cores.div_ceil(columns) as u16 + 2, 7].map(Constraint::Length);
        let [title, top, middle, bottom] =
            Layout::vertical(heights.into_iter().chain([Constraint::Fill(1)])).areas(area);
        let [left, right] = Layout::horizontal([Constraint::Fill(1); 2]).areas(middle);

        let totals = &self.report.totals;
        let name = " schwann top ".bold().reversed();
        let so_far = format!(
            "  {} so far",
            table::count(totals.runs.values().sum::<u64>() as usize, "run")
        );
        frame.render_widget(
            Line::from(vec![
                name,
                format!(" {}", printable(&self.cpu)).into(),
                so_far.dim(),
            ]),
            title,
        );
        self.draw_cores(frame, top, columns);
        self.draw_memory(frame, left);
        let history = Sparkline::default()
            .data(&self.history)
            .direction(RenderDirection::RightToLeft)
            .cyan();
        frame.render_widget(
            history.block(panel(format!("{:.1} GFLOP/s", self.gflops()))),
            right,
        );
        self.draw_models(frame, bottom);
    }

    fn gflops(&self) -> f64 {
        self.report
            .processes
            .iter()
            .flat_map(|process| &process.models)
            .fold(0.0, |sum, model| sum + model.gflops)
    }

    fn draw_cores(&self, frame: &mut Frame, area: Rect, columns: usize) {
        let block = panel("Cores");
        let width = usize::from(block.inner(area).width) / columns;
        let cell = |core: &CoreReport| {
            if width < LEAST_CORE_WIDTH {
                return vec![level(core)];
            }
            // In a narrow cell there is room only for a mark.
            let holder = match core.claimed_by {
                Some(pid) if width >= 36 => format!(" pid {pid:<8}"),
                None if width >= 36 => " ".repeat(13),
                holder => if holder.is_some() { "* " } else { "  " }.into(),
            };
            let color = if core.utilization > 0.9 {
                Color::LightGreen
            } else {
                Color::Green
            };
            let meter = bar(
                &[(core.utilization, color)],
                width.saturating_sub(9 + holder.len()),
            );
            let share = format!(" {:3.0}%", core.utilization * 100.0);
            [
                vec![format!("{:3} ", core.core).dim()],
                meter,
                vec![share.into(), holder.dim()],
            ]
            .concat()
        };
        let lines = self
            .report
            .cores
            .chunks(columns)
            .map(|row| Line::from_iter(row.iter().flat_map(cell)));
        frame.render_widget(Paragraph::new(lines.collect::<Vec<_>>()).block(block), area);
    }

    fn draw_memory(&self, frame: &mut Frame, area: Rect) {
        let Report {
            memory, processes, ..
        } = &self.report;
        let block = panel(format!(
            "Memory: {} of {} in use",
            table::bytes(memory.used_bytes),
            table::bytes(memory.total_bytes)
        ));
        let known = CATEGORIES.map(|(category, name, color)| {
            (
                name,
                processes
                    .iter()
                    .map(|process| process.bytes(category))
                    .sum::<u64>(),
                color,
            )
        });
        let resident: u64 = processes
            .iter()
            .filter_map(|process| process.resident_bytes)
            .sum();
        let other = (
            "other",
            resident.saturating_sub(known.iter().map(|part| part.1).sum()),
            Color::Gray,
        );
        let parts: Vec<_> = known.into_iter().chain([other]).collect();
        let all = parts.iter().map(|part| part.1).sum::<u64>().max(1) as f64;
        let shares: Vec<_> = parts
            .iter()
            .map(|&(_, bytes, color)| (bytes as f64 / all, color))
            .collect();
        let legend = parts.iter().map(|&(name, bytes, color)| {
            Line::from(vec![
                "■ ".fg(color),
                format!("{name:9}{:>10}", table::bytes(bytes)).into(),
            ])
        });
        let lines = [Line::from(bar(&shares, block.inner(area).width.into()))]
            .into_iter()
            .chain(legend);
        frame.render_widget(Paragraph::new(lines.collect::<Vec<_>>()).block(block), area);
    }

    fn draw_models(&mut self, frame: &mut Frame, area: Rect) {
        const COLUMNS: [(&str, u16); 9] = [
            ("runs", 9),
            ("failed", 6),
            ("runs/s", 7),
            ("GFLOP/s", 7),
            ("p50", 9),
            ("p99", 9),
            ("memory", 9),
            ("cores", 9),
            ("precision", 14),
        ];
        const NAME_WIDTH: u16 = 20;
        let block =
            panel("Models").title_bottom(Line::from(" ↑↓ scroll  q quit ").dim().right_aligned());
        if self.report.processes.is_empty() {
            return frame.render_widget(Paragraph::new(NO_MODELS.dim()).block(block), area);
        }
        let inner = block.inner(area);
        let ends = COLUMNS.iter().scan(NAME_WIDTH, |end, (_, width)| {
            Some(*end + 1 + width).inspect(|next| *end = *next)
        });
        let shown = ends.take_while(|&end| end <= inner.width).count();
        let row = |name: Line<'static>, cells: [String; 9]| {
            let cells = cells
                .into_iter()
                .take(shown)
                .map(|text| Cell::from(Line::from(printable(&text)).right_aligned()));
            Row::new([Cell::from(name)].into_iter().chain(cells))
        };
        let rows = self.report.processes.iter().flat_map(|process| {
            let models = process.models.iter().map(|model| {
                row(
                    format!("  {}", printable(&model.state.info.name)).into(),
                    of_model(model),
                )
            });
            [row(heading_of(process), of_process(process))]
                .into_iter()
                .chain(models)
        });
        let rows: Vec<Row> = rows.collect();
        self.offset = self.offset.min(
            rows.len()
                .saturating_sub(usize::from(inner.height).saturating_sub(1)),
        );
        let widths = COLUMNS[..shown]
            .iter()
            .map(|&(_, width)| Constraint::Length(width));
        let table = Table::new(
            rows.into_iter().skip(self.offset),
            [Constraint::Fill(1)].into_iter().chain(widths),
        );
        frame.render_widget(
            table
                .header(row("".into(), COLUMNS.map(|(name, _)| name.into())).dim())
                .block(block),
            area,
        );
    }
}

/// A column as high as the core is busy, in the colour of a process if one has claimed it.
fn level(core: &CoreReport) -> Span<'static> {
    const LEVELS: [&str; 8] = ["▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"];
    let color = if core.claimed_by.is_some() {
        Color::Cyan
    } else {
        Color::Green
    };
    LEVELS[(core.utilization * (LEVELS.len() - 1) as f64).round() as usize].fg(color)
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

fn heading_of(process: &ProcessReport) -> Line<'static> {
    let name = printable(process_name(&process.info));
    Line::from(vec![format!("{} ", process.info.pid).cyan(), name.bold()])
}

fn of_process(process: &ProcessReport) -> [String; 9] {
    let memory = process.resident_bytes.map(table::bytes).unwrap_or_default();
    let cores = process
        .cpu_usage
        .map(|cores| format!("{cores:.1} busy"))
        .unwrap_or_default();
    ["", "", "", "", "", "", &memory, &cores, ""].map(String::from)
}

fn of_model(model: &ModelReport) -> [String; 9] {
    let latency = |percentile: &str| {
        model
            .latency_seconds
            .get(percentile)
            .map_or("-".into(), |&seconds| table::time(seconds))
    };
    [
        model.state.completed_runs().to_string(),
        model.state.failed_runs().to_string(),
        format!(
            "{:.*}",
            usize::from(model.runs_per_second < 1000.0),
            model.runs_per_second
        ),
        format!("{:.1}", model.gflops),
        latency("p50"),
        latency("p99"),
        table::bytes(model.state.total_bytes()),
        cores_of(&model.state).into(),
        model.state.info.precision.clone(),
    ]
}

fn panel(title: impl std::fmt::Display) -> Block<'static> {
    let block = Block::bordered()
        .border_type(BorderType::Rounded)
        .border_style(Color::DarkGray);
    block
        .title(format!(" {title} ").bold().fg(Color::Reset))
        .padding(Padding::horizontal(1))
}

/// `width` cells, of which each part fills its share.
fn bar(parts: &[(f64, Color)], width: usize) -> Vec<Span<'static>> {
    let mut share = 0.0;
    let mut filled = 0;
    let part = |&(own, color): &(f64, Color)| {
        share += own;
        let start = std::mem::replace(
            &mut filled,
            ((share * width as f64).round() as usize).min(width),
        );
        "━".repeat(filled - start).fg(color)
    };
    let mut spans: Vec<_> = parts.iter().map(part).collect();
    spans.push("─".repeat(width - filled).dark_gray());
    spans
}

#[cfg(test)]
mod tests {
    use ratatui::Terminal;
    use ratatui::backend::TestBackend;

    use super::*;

    #[test]
    fn every_core_of_a_large_machine_fits_a_small_terminal() {
        for count in [2, 48, 64, 384] {
            let cores = (0..count)
                .map(|core| CoreReport {
                    core,
                    utilization: 1.0,
                    claimed_by: None,
                })
                .collect();
            let memory = Default::default();
            let totals = Default::default();
            let mut screen = Screen::new(Report {
                time: 0.0,
                period: 1.0,
                cores,
                memory,
                processes: Vec::new(),
                totals,
            });
            let mut terminal = Terminal::new(TestBackend::new(80, 24)).unwrap();
            terminal.draw(|frame| screen.draw(frame)).unwrap();
            let text = terminal.backend().to_string();
            assert_eq!(
                text.matches("100%").count() + text.matches('█').count(),
                count,
                "{text}"
            );
            assert!(text.contains("No process"), "{text}");
        }
    }
}
