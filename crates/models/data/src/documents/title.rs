//! Tells a title, or notes, above a table from the table's own first rows.

use super::column::SNIFFED_LINES;
use super::lines::Lines;
use super::records::{Cells, Splitter};

/// One of the first rows of a file.
pub struct Row {
    /// The number of lines before the row.
    pub distance: usize,
    /// The number of lines that the row takes.
    pub span: usize,
    pub cells: Vec<String>,
    /// Whether a space follows a separator, as in a sentence.
    is_spaced: bool,
}

impl Row {
    pub fn new(
        lines: &mut Lines,
        splitter: &Splitter,
        distance: usize,
        span: usize,
        cells: &Cells,
    ) -> Self {
        let line = lines.peek(distance).unwrap_or_default();
        let is_spaced = !line.contains(&b'"')
            && line
                .windows(2)
                .any(|pair| Some(pair[0]) == splitter.separator() && pair[1] == b' ');
        let cells = cells
            .iter()
            .map(|cell| String::from_utf8_lossy(cell).trim().into())
            .collect();
        Self {
            distance,
            span,
            cells,
            is_spaced,
        }
    }

    pub fn filled(&self) -> usize {
        self.cells.iter().filter(|cell| !cell.is_empty()).count()
    }

    /// The number of cells, without the empty ones that a spreadsheet adds at the end.
    fn width(&self) -> usize {
        self.cells
            .iter()
            .rposition(|cell| !cell.is_empty())
            .map_or(0, |last| last + 1)
    }

    fn has_phrase(&self) -> bool {
        self.cells.iter().any(|cell| cell.contains(' '))
    }

    /// Whether this row cannot belong to the table that has `header`. Any shorter row counts if the
    /// header `is_likely` for other reasons.
    fn is_title_of(&self, header: &Self, is_likely: bool) -> bool {
        let first = &self.cells[0];
        let is_comment = first.starts_with("# ");
        let is_key_and_value =
            first.ends_with(':') && self.cells.get(1).is_some_and(|value| !value.ends_with(':'));
        let is_sentence = self.is_spaced && self.has_phrase() && !header.is_spaced;
        let is_short = self.width() < header.width() && (is_likely || self.filled() == 1);
        is_comment || is_key_and_value || is_sentence || is_short
    }
}

/// The first rows that start within `distance` lines, but for those that are blank or broken.
pub fn head(lines: &mut Lines, splitter: &mut Splitter, distance: usize) -> Vec<Row> {
    let mut rows = Vec::new();
    let mut next = 0;
    for _ in 0..SNIFFED_LINES {
        if next >= distance {
            break;
        }
        let Some(record) = splitter.peek(lines, next) else {
            break;
        };
        if !record.is_blank()
            && let Ok(cells) = &record.cells
        {
            rows.push(Row::new(lines, splitter, next, record.span, cells));
        }
        next += record.span;
    }
    rows
}

/// The median number of cells, and of two the narrower, since a separator in a text only ever
/// widens a row.
pub fn usual_width(rows: &[Row]) -> usize {
    let mut widths: Vec<_> = rows.iter().map(|row| row.cells.len()).collect();
    widths.sort_unstable();
    widths
        .get(widths.len().saturating_sub(1) / 2)
        .copied()
        .unwrap_or(0)
}

/// Whether a blank line lies between the rows `above` and `row`.
pub fn is_apart(above: &[Row], row: &Row) -> bool {
    above
        .last()
        .is_some_and(|last| last.distance + last.span < row.distance)
}

/// Whether the rows `above` are a title, and `header`, which names the column of text, is thus no
/// row of data.
pub fn is_above_named(above: &[Row], header: &Row) -> bool {
    if above
        .last()
        .is_some_and(|last| last.distance + last.span > header.distance)
    {
        // The header lies within a quoted cell.
        return false;
    }
    // With one column, a title is as wide as the table.
    let is_set_off = is_apart(above, header) || matches!(above, [only] if only.has_phrase());
    above.iter().all(|row| {
        row.is_title_of(header, true) || header.width() == 1 && row.filled() == 1 && is_set_off
    })
}

/// How many of `rows` are a title, judged by their shapes alone.
pub fn length(rows: &[Row]) -> usize {
    let is_header = |&index: &usize| {
        let above = &rows[..index];
        let header = &rows[index];
        header.filled() > 1
            && !header.is_spaced
            && usual_width(&rows[index + 1..]) == header.cells.len()
            && above
                .iter()
                .all(|row| row.is_title_of(header, is_apart(above, header)))
    };
    (1..rows.len()).rfind(is_header).unwrap_or(0)
}
