//! Works out a CSV file's separator and its column of text from its first lines, and then reads
//! that column.

use anyhow::{Context, Result, ensure};

use super::column::{self, HEAD};
use super::lines::{self, Lines};
use super::records::{Record, Splitter};
use super::title::{self, Row, usual_width};
use super::{Hints, Labelled, chat, label_of, text_of};
use crate::{table, terminal};

/// The later ones are rarer in text, so they win a tie.
const SEPARATORS: [u8; 4] = *b",|;\t";

pub struct Table {
    splitter: Splitter,
    names: Vec<String>,
    column: usize,
    label_column: Option<usize>,
    keeps_repeated_headers: bool,
}

impl Table {
    /// Leaves `lines` after the header.
    pub fn open(source: &str, lines: &mut Lines, hints: &Hints) -> Result<Self> {
        let mut table = Self::find_text(source, lines, hints)?;
        table.keeps_repeated_headers = hints.keeps_repeated_headers;
        if let Some(wanted) = &hints.label_column {
            let found = column::find(&table.names, wanted)?.filter(|&found| found != table.column);
            table.label_column =
                Some(found.ok_or_else(|| column::missing_labels(wanted, &table.names))?);
        }
        Ok(table)
    }

    fn find_text(source: &str, lines: &mut Lines, hints: &Hints) -> Result<Self> {
        let separators =
            take_stated_separator(lines).map_or(SEPARATORS.into(), |separator| vec![separator]);
        let mut splitters: Vec<_> = separators
            .into_iter()
            .map(|separator| Splitter::new(Some(separator)))
            .collect();
        // A spreadsheet saves an empty row as separators.
        while splitters
            .iter_mut()
            .any(|splitter| splitter.peek(lines, 0).is_some_and(|row| row.is_blank()))
        {
            lines.advance(1);
        }
        if !hints.lacks_header
            && let Some((place, names, column)) =
                pass_named_header(source, lines, &mut splitters, hints)?
        {
            if hints.refuses_chat(false) {
                chat::refuse_columns(&names)?;
            }
            return Ok(Self::new(splitters.swap_remove(place), names, column));
        }
        let heads = splitters.into_iter().map(|mut splitter| {
            let rows = title::head(lines, &mut splitter, usize::MAX);
            let title_length = if hints.lacks_header {
                0
            } else {
                title::length(&rows)
            };
            (rows, title_length, splitter)
        });
        let widest =
            heads.max_by_key(|(rows, title_length, _)| usual_width(&rows[*title_length..]));
        let (rows, title_length, mut splitter) = widest.expect("there are separators");
        let rows = &rows[title_length..];
        if title_length > 0 {
            lines.advance(rows[0].distance);
        }
        let first = splitter.peek(lines, 0).context("it holds no text")?;
        let names = if hints.lacks_header {
            (1..=usual_width(rows))
                .map(|number| number.to_string())
                .collect()
        } else {
            Row::new(lines, &splitter, 0, first.span, &first.cells?).cells
        };
        if let Some(wanted) = &hints.column {
            let column =
                column::find(&names, wanted)?.ok_or_else(|| column::missing(wanted, &names))?;
            return Ok(Self::new(splitter, names, column));
        }
        if hints.refuses_chat(true) {
            chat::refuse_columns(&names)?;
        }
        let data = rows
            .iter()
            .skip(usize::from(!hints.lacks_header))
            .filter(|row| row.cells.len() == names.len());
        let cells: Vec<_> = data
            .flat_map(|row| row.cells.iter().cloned().enumerate())
            .collect();
        if hints.refuses_chat(true) {
            chat::refuse_cells(&names, &cells)?;
        }
        let column = if names.len() == 1 {
            Ok(0)
        } else {
            column::infer(&names, &cells, hints)
        };
        if hints.lacks_header {
            return Ok(Self::new(splitter, names, column?));
        }
        ensure!(
            usual_width(rows) == names.len() && could_be_header(&names, column.as_ref().ok()),
            "line {} does not look like a header; name the column of text with `--column`, or give `--no-header`",
            lines.number()
        );
        ensure!(
            !may_be_title(rows),
            "line {} may be the header or a title above it; name the column of text with `--column`",
            lines.number()
        );
        let column = column?;
        let name = table::excerpt(&names[column]);
        let line = lines.number();
        terminal::note(&format!(
            "note: {source}: reading the column `{name}`, as the header on line {line} names it"
        ));
        lines.advance(first.span);
        Ok(Self::new(splitter, names, column))
    }

    fn new(splitter: Splitter, names: Vec<String>, column: usize) -> Self {
        Self {
            splitter: if names.len() == 1 {
                Splitter::new(None)
            } else {
                splitter
            },
            names,
            column,
            label_column: None,
            keeps_repeated_headers: false,
        }
    }

    /// Passes the next row, and gives its text unless it is blank or the header again.
    pub fn read(&mut self, lines: &mut Lines) -> Option<Result<Labelled>> {
        let record = self.splitter.peek(lines, 0)?;
        lines.advance(record.span);
        let is_data = self.keeps_repeated_headers || !self.is_header(&record);
        (!record.is_blank() && is_data).then(|| self.text_in(record))
    }

    /// Files that were joined with `cat` have it at each seam.
    fn is_header(&self, record: &Record) -> bool {
        let names = || self.names.iter().map(String::as_bytes);
        let has_names = record
            .cells
            .as_ref()
            .is_ok_and(|cells| cells.iter().map(|cell| cell.trim_ascii()).eq(names()));
        // A table without a header has numbers for names.
        has_names && self.names.len() > 1 && could_be_header(&self.names, None)
    }

    fn text_in(&self, record: Record) -> Result<Labelled> {
        let cells = record.cells?;
        let width = self.names.len();
        // Writers differ in whether they keep the separators of empty columns at the end.
        let named = self
            .names
            .iter()
            .rposition(|name| !name.is_empty())
            .map_or(0, |last| last + 1);
        let has_blank_end = cells
            .get(named..)
            .is_some_and(|rest| rest.iter().all(|cell| lines::is_blank(cell)));
        ensure!(
            cells.len() == width || has_blank_end && self.column < named,
            "the table has {width} columns, but this row has {}; put a text in quotes if it holds the separator or a line break",
            cells.len()
        );
        let label = self
            .label_column
            .map(|column| label_of(cells.get(column).map_or(&[], Vec::as_slice)));
        Ok((text_of(&cells[self.column])?, label.transpose()?))
    }
}

/// Names with separators between them, and no space after those as in prose.
pub fn looks_like_header(line: &[u8]) -> bool {
    let is_name = |cell: &[u8]| {
        cell.len() <= 30
            && cell
                .first()
                .is_some_and(|&c| c.is_ascii_alphabetic() || c == b'"')
    };
    let separates = |separator: &u8| {
        line.contains(separator) && line.split(|byte| byte == separator).all(is_name)
    };
    SEPARATORS.iter().any(separates)
}

/// Excel's `sep=;`.
fn take_stated_separator(lines: &mut Lines) -> Option<u8> {
    let line = lines.peek(0)?;
    let ([b's' | b'S', b'e' | b'E', b'p' | b'P', b'=', separator]
    | [
        b'"',
        b's' | b'S',
        b'e' | b'E',
        b'p' | b'P',
        b'=',
        separator,
        b'"',
    ]) = *line
    else {
        return None;
    };
    lines.advance(1);
    Some(separator)
}

/// Looks for a row that names the wanted column. Gives the splitter that shows it, the names, and
/// that column.
fn pass_named_header(
    source: &str,
    lines: &mut Lines,
    splitters: &mut [Splitter],
    hints: &Hints,
) -> Result<Option<(usize, Vec<String>, usize)>> {
    let wanted = hints.column.as_deref().unwrap_or(column::USUAL);
    for distance in 0..HEAD {
        let Some((place, header, column)) = row_naming(wanted, lines, splitters, distance)? else {
            continue;
        };
        // A title may be the column's name. Only the next row is waited for, which any answer
        // needs.
        if header.filled() == 1 {
            let is_filled = |&next: &usize| {
                !splitters[place]
                    .peek(lines, next)
                    .is_some_and(|row| row.is_blank())
            };
            let next = (distance + header.span..distance + HEAD)
                .find(is_filled)
                .unwrap_or(distance);
            if row_naming(wanted, lines, splitters, next)?
                .is_some_and(|(_, row, _)| row.filled() > 1)
            {
                continue;
            }
        }
        // It may as well be a cell that says "text", and the rows above it would be lost.
        if distance > 0 && hints.column.is_none() {
            let line = lines.number() + distance as u64;
            let names_labels = hints
                .label_column
                .iter()
                .any(|name| matches!(column::find(&header.cells, name), Ok(Some(_))));
            ensure!(
                names_labels
                    || title::is_above_named(
                        &title::head(lines, &mut splitters[place], distance),
                        &header
                    ),
                "if the header is on line {line}, give `--column {wanted}`; if not, give `--column` another name"
            );
            terminal::note(&format!(
                "note: {source}: passing over what is above the header on line {line}"
            ));
        }
        lines.advance(distance + header.span);
        return Ok(Some((place, header.cells, column)));
    }
    Ok(None)
}

/// The row that is `distance` lines ahead, if a cell of it says `wanted`; with the splitter that
/// shows that, and the column.
fn row_naming(
    wanted: &str,
    lines: &mut Lines,
    splitters: &mut [Splitter],
    distance: usize,
) -> Result<Option<(usize, Row, usize)>> {
    for (place, splitter) in splitters.iter_mut().enumerate() {
        let Some(Record {
            cells: Ok(cells),
            span,
        }) = splitter.peek(lines, distance)
        else {
            continue;
        };
        let row = Row::new(lines, splitter, distance, span, &cells);
        if let Some(column) = column::find(&row.cells, wanted)? {
            return Ok(Some((place, row, column)));
        }
    }
    Ok(None)
}

/// With one column, a blank line and then a single word may be a header as well as a text.
fn may_be_title(rows: &[Row]) -> bool {
    let [first, second, third, ..] = rows else {
        return false;
    };
    first.filled() == 1
        && title::is_apart(&rows[..1], second)
        && !title::is_apart(&rows[..2], third)
        && !second.cells[0].contains(' ')
}

/// Names are no numbers, and that of the text is a few words.
fn could_be_header(names: &[String], column: Option<&usize>) -> bool {
    let is_number = |name: &String| name.parse::<f64>().is_ok_and(f64::is_finite);
    let is_name = |&column: &usize| (1..=3).contains(&names[column].split_whitespace().count());
    !names.iter().any(is_number) && column.is_none_or(is_name)
}
