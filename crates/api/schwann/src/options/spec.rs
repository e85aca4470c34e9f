//! Describes options to the front ends, which build their flags and keywords from the description.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use schwann_runtime::topology::Cores;

use crate::error::Cause;
use crate::{Error, Samples};

/// One option of [`Options`](crate::Options) or [`Decoding`](crate::Decoding), for programs that
/// offer them all to their own users.
///
/// ```
/// let threads = schwann::Options::specs().find(|spec| spec.name == "threads").unwrap();
/// let options = schwann::Options::new().set(threads.name, "2")?;
/// # Ok::<(), schwann::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct OptionSpec {
    /// The name in Python and C, such as `max_error`. The command line spells it `--max-error`.
    pub name: &'static str,
    /// The subject that the option belongs to.
    pub group: OptionGroup,
    /// The values that the option takes.
    pub value_type: OptionType,
    /// The word for the value in a usage line, such as `N`.
    pub value_name: &'static str,
    /// Whether setting the option again adds a value, and does not replace the earlier one.
    pub is_repeatable: bool,
    /// What the option does, in a sentence or two.
    pub help: String,
    /// What holds if the option is not set, in words.
    pub default: Option<&'static str>,
}

/// The subject of an option.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum OptionGroup {
    /// The device, the cores and the threads that a model runs on.
    Placement,
    /// The behaviour of each run.
    Run,
    /// Custom operators.
    Operators,
    /// What is compiled, and where it is kept.
    Compilation,
    /// Narrow arithmetic and weight quantization.
    Precision,
    /// The preparation of texts and the pooling of embeddings.
    Text,
    /// A language model's KV cache.
    KvCache,
    /// When generation ends.
    Stopping,
    /// How each token is chosen.
    Sampling,
    /// Structured output.
    Constraint,
    /// How many outputs are generated, and what is reported of them.
    Outputs,
    /// A language model's speculative decoding.
    Speculation,
}

impl OptionGroup {
    /// Whether only opening a language model follows the options of this group.
    pub fn is_for_llm(self) -> bool {
        matches!(self, Self::KvCache | Self::Speculation)
    }
}

/// The values that an option takes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum OptionType {
    /// `true` or `false`. The field is the default, unless the model decides that.
    Bool(Option<bool>),
    /// A whole number from 0.
    Integer,
    /// A real number.
    Number,
    /// A time, as a number of seconds.
    Seconds,
    /// Any text.
    Text,
    /// One of these names.
    Choice(Vec<&'static str>),
    /// The text of a JSON document.
    Json,
    /// The path of a file.
    Path,
    /// A list of cores, such as `0-3,6`.
    Cores,
    /// An axis and its sizes, as `NAME=SIZE` or `NAME=LOWEST..HIGHEST`.
    Dim,
    /// [`Samples`], or the path of a file or a folder of them.
    Samples,
}

/// The value of an option. Text serves for every [`OptionType`], and is parsed as that type.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum OptionValue {
    /// For [`OptionType::Bool`].
    Bool(bool),
    /// For [`OptionType::Integer`].
    Integer(usize),
    /// For [`OptionType::Number`].
    Number(f64),
    /// For [`OptionType::Seconds`].
    Seconds(Duration),
    /// For any type.
    Text(String),
    /// For [`OptionType::Path`] and [`OptionType::Samples`].
    Path(PathBuf),
    /// For [`OptionType::Cores`].
    Cores(Vec<usize>),
    /// For [`OptionType::Dim`].
    Dim(String, RangeInclusive<usize>),
    /// For [`OptionType::Samples`].
    Samples(Samples),
}

impl From<&str> for OptionValue {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

impl From<String> for OptionValue {
    fn from(text: String) -> Self {
        Self::Text(text)
    }
}

impl OptionType {
    /// Reads a value as the command line and C write it. The error says what to give instead.
    /// Whether the value makes sense, as the name of a choice must, is checked when it is used.
    pub fn parse(&self, text: &str) -> Result<OptionValue, &'static str> {
        let value = match self {
            Self::Bool(_) => text.parse().ok().map(OptionValue::Bool),
            Self::Integer => text.parse().ok().map(OptionValue::Integer),
            Self::Number => text.parse().ok().map(OptionValue::Number),
            Self::Seconds => parse_seconds(text).map(OptionValue::Seconds),
            Self::Text | Self::Choice(_) | Self::Json => Some(text.into()),
            Self::Path | Self::Samples => Some(OptionValue::Path(text.into())),
            Self::Cores => Cores::parse(text).map(|cores| OptionValue::Cores(cores.to_vec())),
            Self::Dim => parse_dim(text),
        };
        value.ok_or(self.remedy())
    }

    fn remedy(&self) -> &'static str {
        match self {
            Self::Bool(_) => "give true or false",
            Self::Integer => "give a whole number from 0",
            Self::Number => "give a number",
            Self::Seconds => "give a positive number of seconds, up to 1000000",
            Self::Text | Self::Choice(_) | Self::Json => "give text",
            Self::Path | Self::Samples => "give a path",
            Self::Cores => "give numbers and ranges, such as 0-3,6",
            Self::Dim => "give NAME=SIZE or NAME=LOWEST..HIGHEST, such as batch=1..64",
        }
    }
}

fn parse_seconds(text: &str) -> Option<Duration> {
    let seconds: f64 = text.parse().ok()?;
    (seconds > 0.0 && seconds <= 1e6).then(|| Duration::from_secs_f64(seconds))
}

fn parse_dim(text: &str) -> Option<OptionValue> {
    let (name, sizes) = text.rsplit_once('=')?;
    let (lowest, highest) = sizes.split_once("..").unwrap_or((sizes, sizes));
    let sizes = lowest.parse().ok()?..=highest.parse().ok()?;
    Some(OptionValue::Dim(name.into(), sizes))
}

impl OptionSpec {
    /// Turns text into this option's type, and a path into samples if the option takes those.
    pub(crate) fn convert(&self, mut value: OptionValue) -> Result<OptionValue, Error> {
        if let OptionValue::Text(text) = &value {
            let parsed = self.value_type.parse(text);
            value = parsed.map_err(|_| self.refuse(&value))?;
        }
        match (&self.value_type, value) {
            #[cfg(not(feature = "data"))]
            (OptionType::Samples, OptionValue::Path(_)) => {
                let message = crate::features::lacking("data", "reading samples from a path");
                Err(Cause::of_kind(crate::ErrorKind::Option, message).into())
            }
            #[cfg(feature = "data")]
            (OptionType::Samples, OptionValue::Path(path)) => {
                Samples::open(path).map(OptionValue::Samples)
            }
            (_, value) => Ok(value),
        }
    }

    /// The error for a value that is not of this option's type.
    pub(crate) fn refuse(&self, value: &OptionValue) -> Error {
        let found = match value {
            OptionValue::Text(text) => text.clone(),
            other => format!("{other:?}"),
        };
        Error::from(Cause::OptionValue {
            name: self.name,
            found,
            remedy: self.value_type.remedy(),
        })
    }
}
