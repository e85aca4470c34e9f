//! The documents of a file that has one in each line or row.

use std::io::BufRead;

use anyhow::{Result, anyhow};

use super::csv::{self, Table};
use super::json_lines::{self, Field};
use super::lines::Lines;
use super::{Content, Document, Format, Hints, text_of};
use crate::terminal;

pub struct Rows {
    source: String,
    lines: Lines,
    layout: Layout,
    label_column: Option<String>,
    has_given_any: bool,
}

enum Layout {
    Plain,
    Table(Box<Table>),
    Json(Field),
}

impl Rows {
    pub fn new(
        source: &str,
        text: Box<dyn BufRead>,
        format: Option<Format>,
        hints: &Hints,
    ) -> Result<Self> {
        let mut lines = Lines::new(text);
        lines.skip_blanks();
        let has_columns =
            hints.column.is_some() || hints.label_column.is_some() || hints.lacks_header;
        let format = lines.peek(0).map(|first| match format {
            Some(format) => format,
            None if json_lines::is_object(first) => Format::Jsonl,
            None if has_columns => Format::Csv,
            None => {
                if csv::looks_like_header(first) {
                    terminal::note(&format!(
                        "note: {source}: reading whole lines; if it is a table, give `--format csv`"
                    ));
                }
                Format::Lines
            }
        });
        let layout = match format {
            Some(Format::Csv) => Layout::Table(Table::open(source, &mut lines, hints)?.into()),
            Some(Format::Jsonl) => Layout::Json(Field::choose(source, &mut lines, hints)?),
            _ => Layout::Plain,
        };
        Ok(Self {
            source: source.into(),
            lines,
            layout,
            label_column: hints.label_column.clone(),
            has_given_any: false,
        })
    }

    fn next_row(&mut self) -> Option<Document> {
        let mut blanks_before = 0;
        loop {
            blanks_before += self.lines.skip_blanks();
            let number = self.lines.number();
            let line = self.lines.peek(0)?;
            let text = match &mut self.layout {
                Layout::Plain => Some(text_of(line).map(|text| (text, None))),
                Layout::Json(field) => {
                    let label = self
                        .label_column
                        .as_ref()
                        .map(|name| json_lines::label(line, name))
                        .transpose();
                    Some(field.read(line).and_then(|text| Ok((text, label?))))
                }
                Layout::Table(table) => table.read(&mut self.lines),
            };
            if !matches!(self.layout, Layout::Table(_)) {
                self.lines.advance(1);
            }
            if let Some(text) = text {
                let label = text.as_ref().ok().and_then(|(_, label)| label.clone());
                let document = Document::new(
                    &self.source,
                    Some(number),
                    text.map(|(text, _)| Content::Text(text)),
                );
                return Some(Document {
                    label,
                    blanks_before,
                    ..document
                });
            }
            blanks_before += 1;
        }
    }
}

impl Iterator for Rows {
    type Item = Document;

    fn next(&mut self) -> Option<Document> {
        let document = self.next_row().or_else(|| match self.lines.take_failure() {
            Some(error) => {
                let error = anyhow!("cannot read on from here: {error}");
                Some(Document::new(
                    &self.source,
                    Some(self.lines.number()),
                    Err(error),
                ))
            }
            None => (!self.has_given_any)
                .then(|| Document::new(&self.source, None, Err(anyhow!("it holds no text")))),
        });
        self.has_given_any = true;
        document
    }
}
