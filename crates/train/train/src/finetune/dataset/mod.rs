//! Describes the data of a run, and loads it.

mod files;
mod load;
mod splits;

use std::path::PathBuf;

pub use load::{ClassCount, LoadedData, Notice, load};
use schwann_data::documents::ReadOptions;

use super::{RawExample, RawInput};

/// The examples that a model is fine-tuned on, and how they are read.
#[derive(Clone, Debug)]
#[must_use]
pub struct Dataset {
    source: DataSource,
    validation: Option<Validation>,
    read_options: ReadOptions,
    label_column: Option<String>,
    kept_labels: Vec<String>,
    max_length: Option<usize>,
    truncates: bool,
    skips_bad: bool,
}

#[derive(Clone, Debug)]
enum DataSource {
    Path(PathBuf),
    Memory(Vec<RawExample>),
}

/// Where the held-out examples come from, if the user has said.
#[derive(Clone, Debug)]
enum Validation {
    Fraction(f64),
    Path(PathBuf),
}

impl Dataset {
    /// The data in a file or a folder.
    ///
    /// An image classifier takes a folder with a folder of images for each label. A text classifier
    /// takes CSV or JSON Lines with a column of labels. A language model takes text files, or the
    /// texts of CSV or JSON Lines. Folders and files with names such as `train`, `val` and `test`
    /// are splits.
    pub fn from_path(path: impl Into<PathBuf>) -> Self {
        Self::new(DataSource::Path(path.into()))
    }

    /// Documents for a language model.
    pub fn from_texts(texts: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self::in_memory(texts.into_iter().map(|text| (text.into(), None)))
    }

    /// Pairs of a text and its label, for a text classifier.
    pub fn from_labeled_texts(
        pairs: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
    ) -> Self {
        let pairs = pairs.into_iter();
        Self::in_memory(pairs.map(|(text, label)| (text.into(), Some(label.into()))))
    }

    fn in_memory(pairs: impl Iterator<Item = (String, Option<String>)>) -> Self {
        let mut examples = Vec::new();
        for (index, (text, label)) in pairs.enumerate() {
            examples.push(RawExample {
                origin: format!("example {index}"),
                input: RawInput::Text(text),
                label,
            });
        }
        Self::new(DataSource::Memory(examples))
    }

    fn new(source: DataSource) -> Self {
        Self {
            source,
            validation: None,
            read_options: ReadOptions::default(),
            label_column: None,
            kept_labels: Vec::new(),
            max_length: None,
            truncates: true,
            skips_bad: false,
        }
    }

    /// Holds out this fraction of the examples, from 0 up to 1, to evaluate on after each epoch. By
    /// default the data's validation split is used, or else 0.1.
    pub fn validation_fraction(mut self, fraction: f64) -> Self {
        self.validation = Some(Validation::Fraction(fraction));
        self
    }

    /// Evaluates on the data at `path` after each epoch. It is read like the training data.
    pub fn validation_path(mut self, path: impl Into<PathBuf>) -> Self {
        self.validation = Some(Validation::Path(path.into()));
        self
    }

    /// Sets the format, the text column and the encoding of text files. By default these are worked
    /// out from each file.
    pub fn read_options(mut self, options: ReadOptions) -> Self {
        self.read_options = options;
        self
    }

    /// Names the column or JSON field that holds the labels. The default is `label`.
    pub fn label_column(mut self, name: impl Into<String>) -> Self {
        self.label_column = Some(name.into());
        self
    }

    /// Takes `label`, such as `NA`, as a class and not as a missing value. Call it once for each.
    pub fn keep_label(mut self, label: impl Into<String>) -> Self {
        self.kept_labels.push(label.into());
        self
    }

    /// Sets the tokens that a classifier's texts are truncated to, by default the model's limit; or
    /// the tokens in an example of a language model, by default 256.
    pub fn max_length(mut self, tokens: usize) -> Self {
        self.max_length = Some(tokens);
        self
    }

    /// Whether a text over a classifier's length limit is truncated, which is the default, or is a
    /// bad example.
    pub fn truncate(mut self, truncates: bool) -> Self {
        self.truncates = truncates;
        self
    }

    /// Whether bad examples are left out. By default they stop the run before it begins.
    pub fn skip_bad(mut self, skips: bool) -> Self {
        self.skips_bad = skips;
        self
    }
}
