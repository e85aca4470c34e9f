//! The screen of `schwann top`.

mod cards;
mod cores;
mod memory;
mod models;
mod widgets;

use std::collections::VecDeque;

pub use models::{NO_MODELS, cores_of, process_name};
use ratatui::Frame;
use ratatui::layout::{Constraint, Layout};
use ratatui::style::Stylize;
use ratatui::text::Line;
use ratatui::widgets::{RenderDirection, Sparkline};
use schwann::text::{self, printable};
use schwann_telemetry::Report;
use widgets::{BORDER_HEIGHT, panel};

/// The samples that the chart of GFLOP/s keeps, which is more than any terminal is wide.
const HISTORY_LEN: usize = 1000;

pub struct Screen {
    cpu: String,
    report: Report,
    /// MFLOP/s of all models, the latest first.
    history: VecDeque<u64>,
    /// The first row of the table of models that is shown.
    first_row: usize,
}

impl Screen {
    pub fn new(report: Report) -> Self {
        Self {
            cpu: schwann::system::cpu_name(),
            report,
            history: VecDeque::new(),
            first_row: 0,
        }
    }

    pub fn update(&mut self, report: Report) {
        self.report = report;
        self.history.push_front((self.gflops() * 1e3) as u64);
        self.history.truncate(HISTORY_LEN);
    }

    pub fn scroll(&mut self, rows: isize) {
        self.first_row = self.first_row.saturating_add_signed(rows);
    }

    pub fn draw(&mut self, frame: &mut Frame) {
        let report = &self.report;
        let core_columns = cores::column_count(report.cores.len(), frame.area());
        let core_rows = report.cores.len().div_ceil(core_columns);
        let layout = Layout::vertical([
            Constraint::Length(1),
            Constraint::Length(core_rows as u16 + BORDER_HEIGHT),
            Constraint::Length(cards::height(&report.cuda_cards)),
            Constraint::Length(memory::HEIGHT),
            Constraint::Fill(1),
        ]);
        let [title, top, gpus, middle, bottom] = layout.areas(frame.area());
        let [left, right] = Layout::horizontal([Constraint::Fill(1); 2]).areas(middle);

        frame.render_widget(self.title(), title);
        cores::draw(frame, top, &report.cores, core_columns);
        cards::draw(frame, gpus, &report.cuda_cards);
        memory::draw(frame, left, report);
        frame.render_widget(self.chart(), right);
        models::draw(frame, bottom, &report.processes, &mut self.first_row);
    }

    fn title(&self) -> Line<'static> {
        let runs: u64 = self.report.totals.runs.values().sum();
        Line::from(vec![
            " schwann top ".bold().reversed(),
            format!(" {}", printable(&self.cpu)).into(),
            format!("  {} so far", text::count(runs as usize, "run")).dim(),
        ])
    }

    fn chart(&self) -> Sparkline<'static> {
        Sparkline::default()
            .data(&self.history)
            .direction(RenderDirection::RightToLeft)
            .cyan()
            .block(panel(format!("{:.1} GFLOP/s", self.gflops())))
    }

    fn gflops(&self) -> f64 {
        let mut total = 0.0;
        for process in &self.report.processes {
            for model in &process.models {
                total += model.gflops;
            }
        }
        total
    }
}

#[cfg(test)]
mod tests {
    use ratatui::Terminal;
    use ratatui::backend::TestBackend;
    use schwann_telemetry::CoreReport;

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
                cuda_cards: Vec::new(),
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
