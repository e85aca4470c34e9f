//! Cuts lines into the records and cells of a CSV file.
//!
//! CSV parsers accept any quoting, so one stray quote silently joins rows. Here it spoils its own
//! line and no other.

use csv_core::{ReadFieldResult, ReaderBuilder, Terminator};

use super::lines::{self, Lines};
use super::{DocumentError, Result};

pub type Cells = Vec<Vec<u8>>;

pub struct Record {
    pub cells: Result<Cells>,
    /// How many lines it takes.
    pub span: usize,
}

impl Record {
    pub fn is_blank(&self) -> bool {
        self.cells
            .as_ref()
            .is_ok_and(|cells| cells.iter().all(|cell| lines::is_blank(cell)))
    }
}

enum BadQuote {
    /// A quoted cell is still open at the end of the line; the next line may close it.
    Open,
    Misplaced,
}

pub struct Splitter {
    parser: csv_core::Reader,
    separator: Option<u8>,
}

impl Splitter {
    /// A table of one column has no separator, so its commas need no quotes.
    pub fn new(separator: Option<u8>) -> Self {
        // No line holds a CR, and the LFs that join lines are text.
        let mut builder = ReaderBuilder::new();
        builder
            .delimiter(separator.unwrap_or(b'\r'))
            .terminator(Terminator::Any(b'\r'));
        Self {
            parser: builder.build(),
            separator,
        }
    }

    pub fn separator(&self) -> Option<u8> {
        self.separator
    }

    /// The record that starts `distance` lines ahead.
    pub fn peek(&mut self, lines: &mut Lines, distance: usize) -> Option<Record> {
        let mut text = lines.peek(distance)?.to_vec();
        let mut span = 1;
        let mut cells = self.split(&text);
        while matches!(cells, Err(BadQuote::Open)) && text.len() <= lines::MAX_BYTES {
            let Some(line) = lines.peek(distance + span) else {
                break;
            };
            text.push(b'\n');
            text.extend_from_slice(line);
            span += 1;
            // Pairs of quotes close nothing, and a long text has many.
            if line
                .split(|&byte| byte != b'"')
                .any(|quotes| quotes.len() % 2 == 1)
            {
                cells = self.split(&text);
            }
        }
        Some(match cells {
            Ok(cells) if span == 1 || !self.joins_rows(&text, &cells) => Record {
                cells: Ok(cells),
                span,
            },
            _ => Record {
                cells: self.split_unquoted(lines.peek(distance)?),
                span: 1,
            },
        })
    }

    fn split(&mut self, mut text: &[u8]) -> Result<Cells, BadQuote> {
        let mut cells = Vec::new();
        let mut buffer = vec![0; text.len() + 1];
        self.parser.reset();
        loop {
            // People type a space after the separator, also before a quote.
            text = &text[text.iter().take_while(|&&byte| byte == b' ').count()..];
            let (outcome, read, written) = self.parser.read_field(text, &mut buffer);
            let is_last = outcome != ReadFieldResult::Field { record_end: false };
            let raw = &text[..read - usize::from(!is_last)];
            let cell = &buffer[..written];
            if raw.starts_with(b"\"") {
                match count(raw, b'"').checked_sub(2 * count(cell, b'"')) {
                    Some(2) if raw.trim_ascii_end().ends_with(b"\"") => {}
                    Some(1) if is_last => return Err(BadQuote::Open),
                    _ => return Err(BadQuote::Misplaced),
                }
            }
            cells.push(cell.to_vec());
            if is_last {
                return Ok(cells);
            }
            text = &text[read..];
        }
    }

    /// Whether two stray quotes happen to enclose rows: a cell holds tabs, and every line has as
    /// many.
    fn joins_rows(&self, text: &[u8], cells: &Cells) -> bool {
        let mut tabs = text
            .split(|&byte| byte == b'\n')
            .map(|line| count(line, b'\t'));
        let first = tabs.next();
        self.separator == Some(b'\t')
            && cells.iter().any(|cell| cell.contains(&b'\t'))
            && tabs.all(|own| Some(own) == first)
    }

    /// Splits a line whose quoting is broken. Where no text holds the separator, many writers quote
    /// nothing, and a quote is a character like any other.
    fn split_unquoted(&self, line: &[u8]) -> Result<Cells> {
        match self.separator {
            None | Some(b'\t') => Ok(line
                .split(|&byte| Some(byte) == self.separator)
                .map(Vec::from)
                .collect()),
            _ => Err(DocumentError::UnclosedQuote),
        }
    }
}

fn count(text: &[u8], wanted: u8) -> usize {
    text.iter().filter(|&&byte| byte == wanted).count()
}
