//! Lays out reports, as tables or as JSON.

use std::fmt::Display;

use anyhow::Result;
pub use schwann::data::excerpt;
pub use schwann::text::{Align, Columns, Table, bytes, count, fields, paragraphs, shape, time};
use serde::Serialize;

/// One line for each row, with each column as wide as its widest cell.
pub fn columns<const N: usize>(
    aligns: [Align; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> Vec<String> {
    Columns::new(aligns).lay_out(rows)
}

/// The lines of `report` as indented JSON.
pub fn json(report: &impl Serialize) -> Result<Vec<String>> {
    let text = serde_json::to_string_pretty(report)?;
    Ok(text.lines().map(String::from).collect())
}

/// A tensor's name and type, such as `mask: int64[1, 128]`.
pub fn signature(name: &str, dtype: impl Display, sizes: &[impl Display]) -> String {
    format!("{name}: {dtype}{}", shape(sizes))
}

pub fn yes_or_no(answer: bool) -> String {
    if answer { "yes" } else { "no" }.into()
}
