//! The panel of the utilization and the memory of NVIDIA's cards.

use ratatui::Frame;
use ratatui::layout::Rect;
use ratatui::style::{Color, Stylize};
use ratatui::text::Line;
use ratatui::widgets::Paragraph;
use schwann::system::CudaCard;
use schwann::text::{self, printable};

use super::widgets::{BORDER_HEIGHT, bar, panel};

/// The lines that the panel takes, which is none without a card.
pub fn height(cards: &[CudaCard]) -> u16 {
    match cards.len() {
        0 => 0,
        count => count as u16 + BORDER_HEIGHT,
    }
}

pub fn draw(frame: &mut Frame, area: Rect, cards: &[CudaCard]) {
    let block = panel("GPUs");
    let bar_width = usize::from(block.inner(area).width) / 8;
    let lines: Vec<Line> = cards.iter().map(|card| line(card, bar_width)).collect();
    frame.render_widget(Paragraph::new(lines).block(block), area);
}

fn line(card: &CudaCard, bar_width: usize) -> Line<'static> {
    let busy = card.utilization.unwrap_or(0.0);
    let full = card.used_bytes.unwrap_or(0) as f64 / card.total_bytes.max(1) as f64;
    let percent = match card.utilization {
        Some(share) => format!("{:.0}%", share * 100.0),
        None => "-".into(),
    };
    let used = card.used_bytes.map_or("-".into(), text::bytes);

    let mut spans = vec![format!("cuda:{:<2} ", card.index).dim()];
    spans.extend(bar(&[(busy, Color::Green)], bar_width));
    spans.push(format!(" {percent:>4}  ").into());
    spans.extend(bar(&[(full, Color::Blue)], bar_width));
    spans.push(format!(" {used:>9} of {}  ", text::bytes(card.total_bytes)).into());
    spans.push(printable(&card.name).dim());
    Line::from(spans)
}
