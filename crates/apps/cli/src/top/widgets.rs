//! What the panels have in common.

use std::fmt::Display;

use ratatui::style::{Color, Stylize};
use ratatui::text::Span;
use ratatui::widgets::{Block, BorderType, Padding};

/// The lines that the border of a [`panel`] takes.
pub const BORDER_HEIGHT: u16 = 2;

pub fn panel(title: impl Display) -> Block<'static> {
    Block::bordered()
        .border_type(BorderType::Rounded)
        .border_style(Color::DarkGray)
        .title(format!(" {title} ").bold().fg(Color::Reset))
        .padding(Padding::horizontal(1))
}

/// A stacked bar of `width` cells, in which each of the `parts` fills its share in its color.
pub fn bar(parts: &[(f64, Color)], width: usize) -> Vec<Span<'static>> {
    let mut spans = Vec::new();
    let mut total_share = 0.0;
    let mut filled = 0;
    for &(share, color) in parts {
        total_share += share;
        let end = ((total_share * width as f64).round() as usize).min(width);
        spans.push("━".repeat(end - filled).fg(color));
        filled = end;
    }
    spans.push("─".repeat(width - filled).dark_gray());
    spans
}
