//! The arguments that say how to read users' files, and how to prepare their texts for a model.

use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use schwann::Options;

use schwann::data::{DocumentReader, Encoding, Format, ReadOptions};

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

#[derive(Args)]
#[command(next_help_heading = "Text")]
pub struct PreparationArguments {
    /// How an embedding is made of the tokens' vectors, such as mean or cls [default: the model's]
    #[arg(long, value_name = "MODE")]
    pooling: Option<String>,
    /// Scale each embedding to length 1, or with `=false` do not [default: the model's]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    normalize: Option<bool>,
    /// Cut each input to this many tokens [default: the model's limit]
    #[arg(long, value_name = "N")]
    max_length: Option<usize>,
    /// Put this before each text, such as 'query: ' [default: the model's]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prefix: Option<String>,
}

impl PreparationArguments {
    pub fn add_to(&self, mut options: Options) -> Options {
        options = self
            .pooling
            .as_deref()
            .into_iter()
            .fold(options, Options::pooling);
        options = self.normalize.into_iter().fold(options, Options::normalize);
        options = self
            .max_length
            .into_iter()
            .fold(options, Options::max_length);
        self.prefix
            .as_deref()
            .into_iter()
            .fold(options, Options::prefix)
    }
}
