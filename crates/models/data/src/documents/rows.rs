//! The documents of a file that has one in each line or row.

use std::io::BufRead;

use super::csv::{self, Table};
use super::json_lines::{self, Fields};
use super::lines::Lines;
use super::{Content, Document, DocumentError, DocumentReader, Example, Format, Result, text_of};

pub struct Rows {
    source: String,
    lines: Lines,
    layout: Layout,
    has_given_any: bool,
}

enum Layout {
    Plain,
    Table(Box<Table>),
    Json(Fields),
}

impl Rows {
    pub fn new(
        source: &str,
        text: Box<dyn BufRead + Send>,
        format: Option<Format>,
        reader: &DocumentReader,
    ) -> Result<Self> {
        let mut lines = Lines::new(text);
        lines.skip_blanks();
        let format = lines
            .peek(0)
            .map(|first| format.unwrap_or_else(|| guess_format(source, first, reader)));
        let layout = match format {
            Some(Format::Csv) => Layout::Table(Table::open(source, &mut lines, reader)?.into()),
            Some(Format::Jsonl) => Layout::Json(Fields::choose(source, &mut lines, reader)?),
            _ => Layout::Plain,
        };
        Ok(Self {
            source: source.into(),
            lines,
            layout,
            has_given_any: false,
        })
    }

    fn next_row(&mut self) -> Option<Document> {
        let mut blanks_before = 0;
        loop {
            blanks_before += self.lines.skip_blanks();
            let number = self.lines.number();
            let line = self.lines.peek(0)?;
            let example = match &mut self.layout {
                Layout::Plain => Some(text_of(line).map(|text| Example { text, label: None })),
                Layout::Json(fields) => Some(fields.read(line)),
                Layout::Table(table) => table.read(&mut self.lines),
            };
            // A table's row may span lines, so the table passes them itself.
            if !matches!(self.layout, Layout::Table(_)) {
                self.lines.advance(1);
            }
            let (content, label) = match example {
                Some(Ok(Example { text, label })) => (Ok(Content::Text(text)), label),
                Some(Err(error)) => (Err(error), None),
                None => {
                    blanks_before += 1;
                    continue;
                }
            };
            return Some(Document {
                label,
                blanks_before,
                ..Document::new(&self.source, Some(number), content)
            });
        }
    }

    /// The error that follows the last row, if reading broke off or there were no rows.
    fn final_error(&mut self) -> Option<Document> {
        let (line, error) = match self.lines.take_failure() {
            Some(error) => (
                Some(self.lines.number()),
                DocumentError::ReadInterrupted(error),
            ),
            None if self.has_given_any => return None,
            None => (None, DocumentError::NoText),
        };
        Some(Document::new(&self.source, line, Err(error)))
    }
}

impl Iterator for Rows {
    type Item = Document;

    fn next(&mut self) -> Option<Document> {
        let document = self.next_row().or_else(|| self.final_error());
        self.has_given_any = true;
        document
    }
}

fn guess_format(source: &str, first_line: &[u8], reader: &DocumentReader) -> Format {
    if json_lines::is_object(first_line) {
        return Format::Jsonl;
    }
    if reader.options.column.is_some() || reader.label_column.is_some() || reader.options.no_header
    {
        return Format::Csv;
    }
    if csv::looks_like_header(first_line) {
        reader.note(&format!(
            "{source}: reading whole lines; if it is a table, give `--format csv`"
        ));
    }
    Format::Lines
}
