//! The arguments that say how to read users' files, and how to prepare their texts for a model.

use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use schwann::data::{DocumentReader, Encoding, Format, ReadOptions};
use schwann::{OptionGroup, OptionSpec};

use crate::flags::{Flags, Selection};
use crate::terminal;

#[derive(Args)]
#[command(next_help_heading = "Reading")]
pub struct ReadingArguments {
    /// One text for each line, whole file, row or JSON object [default: by their extension, or else
    /// lines]
    #[arg(long, value_parser = format_parser())]
    format: Option<Format>,
    /// The column or JSON field that holds the text [default: `text`, or the only one with text]
    #[arg(long, value_name = "NAME")]
    column: Option<String>,
    /// The first row of a table is data, and the columns are named 1, 2 and so on
    #[arg(long)]
    no_header: bool,
    /// The encoding of files without a byte-order mark, such as windows-1252 or shift_jis [default:
    /// utf-8]
    #[arg(long, value_name = "NAME", value_parser = parse_encoding)]
    encoding: Option<Encoding>,
}

impl ReadingArguments {
    pub fn options(&self) -> ReadOptions {
        ReadOptions {
            format: self.format,
            column: self.column.clone(),
            no_header: self.no_header,
            encoding: self.encoding,
        }
    }
}

/// Has `reader` print its notes on standard error, above any progress bar.
pub fn with_notes(reader: DocumentReader) -> DocumentReader {
    reader.on_note(|note| terminal::note(&format!("note: {note}")))
}

fn format_parser() -> impl TypedValueParser<Value = Format> {
    PossibleValuesParser::new(["lines", "document", "csv", "jsonl"]).map(|name| match &*name {
        "lines" => Format::Lines,
        "document" => Format::Document,
        "csv" => Format::Csv,
        _ => Format::Jsonl,
    })
}

fn parse_encoding(name: &str) -> Result<Encoding, &'static str> {
    Encoding::from_name(name)
        .ok_or("choose a name that browsers know, such as utf-16le, windows-1252, macintosh, shift_jis or gbk")
}

/// The options that prepare texts and pool embeddings.
pub struct TextOptions;

impl Selection for TextOptions {
    const HEADING: Option<&str> = Some("Text");

    fn includes(spec: &OptionSpec) -> bool {
        spec.group == OptionGroup::Text
    }
}

pub type PreparationArguments = Flags<TextOptions>;
