//! Works out a CSV file's separator and its column of text from its first lines, and then reads
//! that column.

use super::column::{self, SNIFFED_LINES};
use super::lines::{self, Lines};
use super::records::{Record, Splitter};
use super::title::{self, Row, usual_width};
use super::{DocumentError, DocumentReader, Example, Result, chat, excerpt, label_of, text_of};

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
    /// Works out the layout of the table, and leaves `lines` after its header.
    pub fn open(source: &str, lines: &mut Lines, reader: &DocumentReader) -> Result<Self> {
        let mut table = Self::find_text(source, lines, reader)?;
        table.keeps_repeated_headers = reader.keeps_repeated_headers;
        if let Some(wanted) = &reader.label_column {
            let found = column::find(&table.names, wanted)?.filter(|&found| found != table.column);
            table.label_column =
                Some(found.ok_or_else(|| column::missing_labels(wanted, &table.names))?);
        }
        Ok(table)
    }

    fn find_text(source: &str, lines: &mut Lines, reader: &DocumentReader) -> Result<Self> {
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
        if !reader.options.no_header
            && let Some(header) = take_named_header(source, lines, &mut splitters, reader)?
        {
            if reader.refuses_chat() {
                chat::refuse_columns(&header.row.cells)?;
            }
            let splitter = splitters.swap_remove(header.splitter);
            return Ok(Self::new(splitter, header.row.cells, header.column));
        }
        Self::infer(source, lines, splitters, reader)
    }

    /// Infers the separator, the header and the text column from the shapes of the first rows.
    fn infer(
        source: &str,
        lines: &mut Lines,
        splitters: Vec<Splitter>,
        reader: &DocumentReader,
    ) -> Result<Self> {
        let no_header = reader.options.no_header;
        let candidates = splitters.into_iter().map(|mut splitter| {
            let rows = title::head(lines, &mut splitter, usize::MAX);
            let title_length = if no_header { 0 } else { title::length(&rows) };
            (rows, title_length, splitter)
        });
        let widest =
            candidates.max_by_key(|(rows, title_length, _)| usual_width(&rows[*title_length..]));
        let (rows, title_length, mut splitter) = widest.expect("there are separators");
        let rows = &rows[title_length..];
        if title_length > 0 {
            lines.advance(rows[0].distance);
        }
        let first = splitter.peek(lines, 0).ok_or(DocumentError::NoText)?;
        let names = if no_header {
            (1..=usual_width(rows))
                .map(|number| number.to_string())
                .collect()
        } else {
            Row::new(lines, &splitter, 0, first.span, &first.cells?).cells
        };
        if let Some(wanted) = &reader.options.column {
            let column =
                column::find(&names, wanted)?.ok_or_else(|| column::missing(wanted, &names))?;
            return Ok(Self::new(splitter, names, column));
        }
        let cells: Vec<_> = rows
            .iter()
            .skip(usize::from(!no_header))
            .filter(|row| row.cells.len() == names.len())
            .flat_map(|row| row.cells.iter().cloned().enumerate())
            .collect();
        if reader.refuses_chat_when_inferring() {
            chat::refuse_columns(&names)?;
            chat::refuse_cells(&names, &cells)?;
        }
        let column = if names.len() == 1 {
            Ok(0)
        } else {
            column::infer(&names, &cells, reader.label_column.as_deref())
        };
        if no_header {
            return Ok(Self::new(splitter, names, column?));
        }
        let line = lines.number();
        if usual_width(rows) != names.len() || !could_be_header(&names, column.as_ref().ok()) {
            return Err(DocumentError::NotAHeader { line });
        }
        if may_be_title(rows) {
            return Err(DocumentError::HeaderOrTitle { line });
        }
        let column = column?;
        let name = excerpt(&names[column]);
        reader.note(&format!(
            "{source}: reading the column `{name}`, as the header on line {line} names it"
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

    /// Consumes the next row, and returns its text unless it is blank or the header again.
    pub fn read(&mut self, lines: &mut Lines) -> Option<Result<Example>> {
        let record = self.splitter.peek(lines, 0)?;
        lines.advance(record.span);
        let is_data = self.keeps_repeated_headers || !self.is_header(&record);
        (!record.is_blank() && is_data).then(|| self.example_in(record))
    }

    /// Whether `record` repeats the header, as in files that were joined with `cat`.
    fn is_header(&self, record: &Record) -> bool {
        let names = || self.names.iter().map(String::as_bytes);
        let has_names = record
            .cells
            .as_ref()
            .is_ok_and(|cells| cells.iter().map(|cell| cell.trim_ascii()).eq(names()));
        // A table without a header has numbers for names.
        has_names && self.names.len() > 1 && could_be_header(&self.names, None)
    }

    fn example_in(&self, record: Record) -> Result<Example> {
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
        let fits = cells.len() == width || has_blank_end && self.column < named;
        if !fits {
            return Err(DocumentError::RowWidth {
                expected: width,
                found: cells.len(),
            });
        }
        let label = self
            .label_column
            .map(|column| label_of(cells.get(column).map_or(&[], Vec::as_slice)));
        Ok(Example {
            text: text_of(&cells[self.column])?,
            label: label.transpose()?,
        })
    }
}

/// Whether `line` has names with separators between them, and no space after those as in prose.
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

/// Consumes a first line such as Excel's `sep=;`, and returns the separator that it states.
fn take_stated_separator(lines: &mut Lines) -> Option<u8> {
    let line = lines.peek(0)?;
    let ([b'"', statement @ .., b'"'] | statement) = line;
    let (&separator, key) = statement.split_last()?;
    if !key.eq_ignore_ascii_case(b"sep=") {
        return None;
    }
    lines.advance(1);
    Some(separator)
}

/// A row in which one cell is the name of the text column.
struct Header {
    /// The index of the splitter that cuts the row so.
    splitter: usize,
    row: Row,
    column: usize,
}

/// Looks among the first lines for a row that names the text column, and leaves `lines` after it.
fn take_named_header(
    source: &str,
    lines: &mut Lines,
    splitters: &mut [Splitter],
    reader: &DocumentReader,
) -> Result<Option<Header>> {
    let wanted = reader.options.column.as_deref().unwrap_or(column::DEFAULT);
    for distance in 0..SNIFFED_LINES {
        let Some(header) = header_at(wanted, lines, splitters, distance)? else {
            continue;
        };
        // A title may be the column's name. Only the next row is waited for, which any answer
        // needs.
        if header.row.filled() == 1 {
            let splitter = &mut splitters[header.splitter];
            let next = (distance + header.row.span..distance + SNIFFED_LINES)
                .find(|&next| !splitter.peek(lines, next).is_some_and(|row| row.is_blank()))
                .unwrap_or(distance);
            if header_at(wanted, lines, splitters, next)?.is_some_and(|next| next.row.filled() > 1)
            {
                continue;
            }
        }
        // It may as well be a cell that says "text", and the rows above it would be lost.
        if distance > 0 && reader.options.column.is_none() {
            let line = lines.number() + distance as u64;
            let names_labels = reader
                .label_column
                .as_ref()
                .is_some_and(|name| matches!(column::find(&header.row.cells, name), Ok(Some(_))));
            if !names_labels {
                let above = title::head(lines, &mut splitters[header.splitter], distance);
                if !title::is_above_named(&above, &header.row) {
                    return Err(DocumentError::HeaderOrData {
                        line,
                        column: wanted.into(),
                    });
                }
            }
            reader.note(&format!(
                "{source}: passing over what is above the header on line {line}"
            ));
        }
        lines.advance(distance + header.row.span);
        return Ok(Some(header));
    }
    Ok(None)
}

/// The row that is `distance` lines ahead, if one of `splitters` finds a cell `wanted` in it.
fn header_at(
    wanted: &str,
    lines: &mut Lines,
    splitters: &mut [Splitter],
    distance: usize,
) -> Result<Option<Header>> {
    for (index, splitter) in splitters.iter_mut().enumerate() {
        let Some(Record {
            cells: Ok(cells),
            span,
        }) = splitter.peek(lines, distance)
        else {
            continue;
        };
        let row = Row::new(lines, splitter, distance, span, &cells);
        if let Some(column) = column::find(&row.cells, wanted)? {
            return Ok(Some(Header {
                splitter: index,
                row,
                column,
            }));
        }
    }
    Ok(None)
}

/// Whether the first row may be a title. With one column, a blank line and then a single word may
/// be a header as well as a text.
fn may_be_title(rows: &[Row]) -> bool {
    let [first, second, third, ..] = rows else {
        return false;
    };
    first.filled() == 1
        && title::is_apart(&rows[..1], second)
        && !title::is_apart(&rows[..2], third)
        && !second.cells[0].contains(' ')
}

/// Whether no name is a number, and the text column's name has at most three words.
fn could_be_header(names: &[String], column: Option<&usize>) -> bool {
    let is_number = |name: &String| name.parse::<f64>().is_ok_and(f64::is_finite);
    let is_name = |&column: &usize| (1..=3).contains(&names[column].split_whitespace().count());
    !names.iter().any(is_number) && column.is_none_or(is_name)
}
