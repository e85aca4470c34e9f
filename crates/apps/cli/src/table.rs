//! Lays out reports: columns, quantities and JSON.

use std::fmt::Display;

use anyhow::Result;
pub use schwann::data::excerpt;
use schwann::report::Roof;
use serde::Serialize;

use crate::terminal::printable;

#[derive(Clone, Copy)]
pub enum Align {
    Left,
    Right,
}

/// Rows under a line of headings.
pub struct Table<const N: usize> {
    aligns: [Align; N],
    rows: Vec<[String; N]>,
}

impl<const N: usize> Table<N> {
    /// A table with the heading and the alignment of each of its `columns`.
    pub fn new(columns: [(&str, Align); N]) -> Self {
        Self {
            aligns: columns.map(|(_, align)| align),
            rows: vec![columns.map(|(heading, _)| heading.into())],
        }
    }

    pub fn push(&mut self, row: [String; N]) {
        self.rows.push(row);
    }

    pub fn lines(self) -> Vec<String> {
        columns(self.aligns, self.rows)
    }
}

/// The lines of all `parts`, with an empty line between each two.
pub fn paragraphs(parts: impl IntoIterator<Item = Vec<String>>) -> Vec<String> {
    Vec::from_iter(parts).join(&String::new())
}

/// One line for each row, with each column as wide as its widest cell.
pub fn columns<const N: usize>(
    aligns: [Align; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> Vec<String> {
    Columns::new(aligns).lay_out(rows)
}

/// The same for a number of columns that varies.
pub fn columns_of(aligns: &[Align], rows: impl IntoIterator<Item = Vec<String>>) -> Vec<String> {
    lay_out(aligns, &mut vec![0; aligns.len()], rows)
}

/// For rows that come in groups. A column never gets narrower than it was.
pub struct Columns<const N: usize> {
    aligns: [Align; N],
    widths: [usize; N],
}

impl<const N: usize> Columns<N> {
    pub fn new(aligns: [Align; N]) -> Self {
        Self {
            aligns,
            widths: [0; N],
        }
    }

    pub fn lay_out(&mut self, rows: impl IntoIterator<Item = [String; N]>) -> Vec<String> {
        lay_out(&self.aligns, &mut self.widths, rows)
    }
}

fn lay_out(
    aligns: &[Align],
    widths: &mut [usize],
    rows: impl IntoIterator<Item = impl AsRef<[String]>>,
) -> Vec<String> {
    let rows: Vec<Vec<String>> = rows
        .into_iter()
        .map(|row| row.as_ref().iter().map(|cell| printable(cell)).collect())
        .collect();
    for (column, width) in widths.iter_mut().enumerate() {
        *width = rows
            .iter()
            .map(|row| row[column].chars().count())
            .fold(*width, usize::max);
    }
    let line = |row: &Vec<String>| {
        let cells =
            row.iter()
                .zip(aligns)
                .zip(&*widths)
                .map(|((cell, align), &width)| match align {
                    Align::Left => format!("{cell:<width$}"),
                    Align::Right => format!("{cell:>width$}"),
                });
        cells.collect::<Vec<_>>().join("  ").trim_end().to_string()
    };
    rows.iter().map(line).collect()
}

/// A label and a value on each line. A label that repeats is shown once.
pub fn fields<'a>(fields: impl IntoIterator<Item = (&'a str, String)>) -> Vec<String> {
    let mut previous = "";
    let rows = fields.into_iter().map(|(label, value)| {
        let repeats = std::mem::replace(&mut previous, label) == label;
        [if repeats { String::new() } else { label.into() }, value]
    });
    columns([Align::Left; 2], rows)
}

pub fn json(report: &impl Serialize) -> Result<Vec<String>> {
    Ok(serde_json::to_string_pretty(report)?
        .lines()
        .map(String::from)
        .collect())
}

/// Such as `[1, 128]`.
pub fn shape(sizes: &[impl Display]) -> String {
    format!(
        "[{}]",
        sizes
            .iter()
            .map(ToString::to_string)
            .collect::<Vec<_>>()
            .join(", ")
    )
}

/// Such as `mask: int64[1, 128]`.
pub fn signature(name: &str, dtype: impl Display, sizes: &[impl Display]) -> String {
    format!("{name}: {dtype}{}", shape(sizes))
}

pub fn yes_or_no(answer: bool) -> String {
    if answer { "yes" } else { "no" }.into()
}

/// Such as `1 row` or `2 rows`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

pub fn roof(roof: Roof) -> String {
    format!(
        "{:.0} GFLOP/s in float32, {:.1} GB/s from memory",
        roof.peak_gflops, roof.bandwidth_gb_per_second
    )
}

pub fn time(seconds: f64) -> String {
    match seconds {
        1.0.. => format!("{seconds:.2} s"),
        1e-3.. => format!("{:.2} ms", seconds * 1e3),
        _ => format!("{:.1} µs", seconds * 1e6),
    }
}

pub fn bytes(count: u64) -> String {
    match count {
        1_000_000_000.. => format!("{:.2} GB", count as f64 / 1e9),
        1_000_000.. => format!("{:.1} MB", count as f64 / 1e6),
        1_000.. => format!("{:.1} kB", count as f64 / 1e3),
        _ => format!("{count} bytes"),
    }
}
