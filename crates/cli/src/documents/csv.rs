//! Works out a CSV file's separator and its column of text from its first lines, and then reads that column.

use anyhow::{Context, Result, bail, ensure};

use super::column::{self, HEAD};
use super::lines::{self, Lines};
use super::records::{Cells, Record, Splitter};
use super::{Hints, Labelled, label_of, text_of};
use crate::{table, terminal};

/// The later ones are rarer in text, so they win a tie.
const SEPARATORS: [u8; 4] = *b",|;\t";

pub struct Table {
    splitter: Splitter,
    names: Vec<String>,
    column: usize,
    label_column: Option<usize>,
}

impl Table {
    /// Leaves `lines` after the header.
    pub fn open(source: &str, lines: &mut Lines, hints: &Hints) -> Result<Self> {
        let mut table = Self::find_text(source, lines, hints)?;
        if let Some(wanted) = &hints.label_column {
            let found = column::find(&table.names, wanted)?.filter(|&found| found != table.column);
            table.label_column = Some(found.ok_or_else(|| column::missing_labels(wanted, &table.names))?);
        }
        Ok(table)
    }

    fn find_text(source: &str, lines: &mut Lines, hints: &Hints) -> Result<Self> {
        let separators = take_stated_separator(lines).map_or(SEPARATORS.into(), |separator| vec![separator]);
        let mut splitters: Vec<_> = separators.into_iter().map(|separator| Splitter::new(Some(separator))).collect();
        // A spreadsheet saves an empty row as separators.
        while splitters.iter_mut().any(|splitter| splitter.peek(lines, 0).is_some_and(|row| row.is_blank())) {
            lines.advance(1);
        }
        if !hints.lacks_header
            && let Some((place, names, column)) = pass_named_header(lines, &mut splitters, hints)?
        {
            return Ok(Self::new(splitters.swap_remove(place), names, column));
        }
        let heads = splitters.into_iter().map(|mut splitter| (head(lines, &mut splitter), splitter));
        let (rows, mut splitter) = heads.max_by_key(|(rows, _)| usual_width(rows)).expect("there are separators");
        let first = splitter.peek(lines, 0).context("it holds no text")?;
        let names = if hints.lacks_header {
            (1..=usual_width(&rows)).map(|number| number.to_string()).collect()
        } else {
            names_in(&first.cells?)
        };
        if let Some(wanted) = &hints.column {
            let column = column::find(&names, wanted)?.ok_or_else(|| column::missing(wanted, &names))?;
            return Ok(Self::new(splitter, names, column));
        }
        let data = rows.iter().skip(usize::from(!hints.lacks_header)).filter(|row| row.len() == names.len());
        let cells: Vec<_> = data.flat_map(|row| names_in(row).into_iter().enumerate()).collect();
        let column = if names.len() == 1 { Ok(0) } else { column::infer(&names, &cells) };
        if hints.lacks_header {
            return Ok(Self::new(splitter, names, column?));
        }
        ensure!(
            usual_width(&rows) == names.len() && could_be_header(&names, column.as_ref().ok()),
            "line {} does not look like a header; name the column of text with `--column`, or give `--no-header`",
            lines.number()
        );
        let column = column?;
        let (name, line) = (table::excerpt(&names[column]), lines.number());
        terminal::note(&format!("note: {source}: reading the column `{name}`, as the header on line {line} names it"));
        lines.advance(first.span);
        Ok(Self::new(splitter, names, column))
    }

    fn new(splitter: Splitter, names: Vec<String>, column: usize) -> Self {
        Self {
            splitter: if names.len() == 1 { Splitter::new(None) } else { splitter },
            names,
            column,
            label_column: None,
        }
    }

    /// Passes the next row, and gives its text unless it is blank.
    pub fn read(&mut self, lines: &mut Lines) -> Option<Result<Labelled>> {
        let record = self.splitter.peek(lines, 0)?;
        lines.advance(record.span);
        (!record.is_blank()).then(|| self.text_in(record))
    }

    fn text_in(&self, record: Record) -> Result<Labelled> {
        let (cells, width) = (record.cells?, self.names.len());
        // Writers differ in whether they keep the separators of empty columns at the end.
        let named = self.names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
        let has_blank_end = cells.get(named..).is_some_and(|rest| rest.iter().all(|cell| lines::is_blank(cell)));
        ensure!(
            cells.len() == width || has_blank_end && self.column < named,
            "the table has {width} columns, but this row has {}; put a text in quotes if it holds the separator or a line break",
            cells.len()
        );
        let label = self.label_column.map(|column| label_of(cells.get(column).map_or(&[], Vec::as_slice)));
        Ok((text_of(&cells[self.column])?, label.transpose()?))
    }
}

/// Names with separators between them, and no space after those as in prose.
pub fn looks_like_header(line: &[u8]) -> bool {
    let is_name = |cell: &[u8]| cell.len() <= 30 && cell.first().is_some_and(|&c| c.is_ascii_alphabetic() || c == b'"');
    let separates = |separator: &u8| line.contains(separator) && line.split(|byte| byte == separator).all(is_name);
    SEPARATORS.iter().any(separates)
}

/// Excel's `sep=;`.
fn take_stated_separator(lines: &mut Lines) -> Option<u8> {
    let line = lines.peek(0)?;
    let ([b's' | b'S', b'e' | b'E', b'p' | b'P', b'=', separator]
    | [b'"', b's' | b'S', b'e' | b'E', b'p' | b'P', b'=', separator, b'"']) = *line
    else {
        return None;
    };
    lines.advance(1);
    Some(separator)
}

/// Looks for a row that names the wanted column. Gives the splitter that shows it, the names, and that column.
fn pass_named_header(
    lines: &mut Lines,
    splitters: &mut [Splitter],
    hints: &Hints,
) -> Result<Option<(usize, Vec<String>, usize)>> {
    let wanted = hints.column.as_deref().unwrap_or(column::USUAL);
    for distance in 0..HEAD {
        for (place, splitter) in splitters.iter_mut().enumerate() {
            let Some(Record { cells: Ok(cells), span }) = splitter.peek(lines, distance) else { continue };
            let names = names_in(&cells);
            let Some(column) = column::find(&names, wanted)? else { continue };
            // It may as well be a cell that says "text", and the rows above it would be lost.
            if distance > 0 && hints.column.is_none() {
                let line = lines.number() + distance as u64;
                bail!(
                    "if the header is on line {line}, give `--column {wanted}`; if not, give `--column` another name"
                );
            }
            lines.advance(distance + span);
            return Ok(Some((place, names, column)));
        }
    }
    Ok(None)
}

/// The first rows that are not blank.
fn head(lines: &mut Lines, splitter: &mut Splitter) -> Vec<Cells> {
    let (mut rows, mut distance) = (Vec::new(), 0);
    for _ in 0..HEAD {
        let Some(record) = splitter.peek(lines, distance) else { break };
        distance += record.span;
        if !record.is_blank() {
            rows.extend(record.cells);
        }
    }
    rows
}

/// The median, and of two the narrower, since a separator in a text only ever widens a row.
fn usual_width(rows: &[Cells]) -> usize {
    let mut widths: Vec<_> = rows.iter().map(Vec::len).collect();
    widths.sort_unstable();
    widths.get(widths.len().saturating_sub(1) / 2).copied().unwrap_or(0)
}

fn names_in(cells: &Cells) -> Vec<String> {
    cells.iter().map(|cell| String::from_utf8_lossy(cell).trim().into()).collect()
}

/// Names are no numbers, and that of the text is a few words.
fn could_be_header(names: &[String], column: Option<&usize>) -> bool {
    let is_number = |name: &String| name.parse::<f64>().is_ok_and(f64::is_finite);
    let is_name = |&column: &usize| (1..=3).contains(&names[column].split_whitespace().count());
    !names.iter().any(is_number) && column.is_none_or(is_name)
}
