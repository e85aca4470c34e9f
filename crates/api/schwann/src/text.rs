//! Tables and quantities as text, in the style of the command line's reports.
//!
//! ```
//! use schwann::text::{self, Align, Table};
//!
//! let mut table = Table::new([("model", Align::Left), ("size", Align::Right)]);
//! table.push(["digits".into(), text::bytes(1500)]);
//! assert_eq!(table.lines(), ["model     size", "digits  1.5 kB"]);
//! ```

use std::fmt::Display;

use serde::Serialize;
use serde_json::Value;

/// The side of its column that a cell keeps to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Align {
    /// For words.
    Left,
    /// For numbers.
    Right,
}

/// Rows under a line of headings.
#[derive(Clone, Debug)]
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

    /// Appends a row.
    pub fn push(&mut self, row: [String; N]) {
        self.rows.push(row);
    }

    /// The headings and the rows, with each column as wide as its widest cell.
    pub fn lines(self) -> Vec<String> {
        Columns::new(self.aligns).lay_out(self.rows)
    }
}

/// Aligns rows that need no headings, or that arrive in groups. A column never gets narrower than
/// it was for an earlier group.
#[derive(Clone, Debug)]
pub struct Columns {
    aligns: Vec<Align>,
    widths: Vec<usize>,
}

impl Columns {
    /// One column for each of `aligns`.
    pub fn new(aligns: impl Into<Vec<Align>>) -> Self {
        let aligns = aligns.into();
        Self {
            widths: vec![0; aligns.len()],
            aligns,
        }
    }

    /// One line for each of `rows`, whose cells are made [`printable`].
    pub fn lay_out(&mut self, rows: impl IntoIterator<Item = impl AsRef<[String]>>) -> Vec<String> {
        let rows: Vec<Vec<String>> = rows
            .into_iter()
            .map(|row| row.as_ref().iter().map(|cell| printable(cell)).collect())
            .collect();
        for row in &rows {
            for (width, cell) in self.widths.iter_mut().zip(row) {
                *width = cell.chars().count().max(*width);
            }
        }
        rows.iter().map(|row| self.line(row)).collect()
    }

    fn line(&self, row: &[String]) -> String {
        let mut line = String::new();
        for ((cell, align), &width) in row.iter().zip(&self.aligns).zip(&self.widths) {
            line += &match align {
                Align::Left => format!("{cell:<width$}  "),
                Align::Right => format!("{cell:>width$}  "),
            };
        }
        line.trim_end().into()
    }
}

/// A label and a value on each line. A label that repeats is shown once.
pub fn fields<'a>(fields: impl IntoIterator<Item = (&'a str, String)>) -> Vec<String> {
    let mut rows = Vec::new();
    let mut previous = "";
    for (label, value) in fields {
        let shown = if label == previous { "" } else { label };
        rows.push([shown.into(), value]);
        previous = label;
    }
    Columns::new([Align::Left; 2]).lay_out(rows)
}

/// The lines of all `parts`, with an empty line between each two.
pub fn paragraphs(parts: impl IntoIterator<Item = Vec<String>>) -> Vec<String> {
    Vec::from_iter(parts).join(&String::new())
}

/// CSV with one line for each of `rows`, after a line of field names.
///
/// # Panics
/// If a row does not serialize to a JSON object.
pub fn csv(rows: &[impl Serialize]) -> String {
    let mut lines = Vec::new();
    for row in rows {
        let Ok(Value::Object(row)) = serde_json::to_value(row) else {
            panic!("a row of a CSV table must have named fields");
        };
        if lines.is_empty() {
            lines.push(Vec::from_iter(row.keys().cloned()));
        }
        lines.push(row.values().map(csv_cell).collect());
    }
    lines.iter().map(|cells| cells.join(",") + "\r\n").collect()
}

fn csv_cell(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => {
            // A spreadsheet would run it as a formula, quoted or not.
            let is_formula = text.trim_start().starts_with(['=', '+', '-', '@']);
            let guard = if is_formula { "'" } else { "" };
            format!("\"{guard}{}\"", text.replace('"', "\"\""))
        }
        Value::Array(_) | Value::Object(_) => csv_cell(&value.to_string().into()),
        Value::Bool(_) | Value::Number(_) => value.to_string(),
    }
}

/// `text` on one line and safe to show in a terminal, as names from a model file must be. The
/// escapes are JSON's, so JSON keeps its meaning.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        let reorders_text = matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if c.is_control() || reorders_text {
            safe += &format!("\\u{:04x}", u32::from(c));
        } else {
            safe.push(c);
        }
    }
    safe
}

/// A shape, such as `[1, 128]`.
pub fn shape(sizes: &[impl Display]) -> String {
    schwann_ir::List(sizes).to_string()
}

/// A number with its noun, such as `1 row` or `2 rows`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// A duration, such as `1.25 ms`.
pub fn time(seconds: f64) -> String {
    match seconds {
        1.0.. => format!("{seconds:.2} s"),
        1e-3.. => format!("{:.2} ms", seconds * 1e3),
        _ => format!("{:.1} µs", seconds * 1e6),
    }
}

/// A size in decimal units, such as `1.5 MB`.
pub fn bytes(count: u64) -> String {
    match count {
        1_000_000_000.. => format!("{:.2} GB", count as f64 / 1e9),
        1_000_000.. => format!("{:.1} MB", count as f64 / 1e6),
        1_000.. => format!("{:.1} kB", count as f64 / 1e3),
        _ => format!("{count} bytes"),
    }
}

/// Reads a size: a number of bytes, or a number with a unit such as `MB` or `GiB`.
pub fn parse_bytes(text: &str) -> Option<u64> {
    schwann_artifact::cache::parse_size(text)
}
