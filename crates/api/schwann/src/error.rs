//! The one error type of the public interface, and every cause that it can have.

use std::any::Any;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;
use std::{fmt, io};

use schwann_compiler::WeightFormat;
use schwann_ir::{DType, EvalError, List, Name, TensorError, TypeError};
use schwann_runtime::RunError;
use schwann_runtime::topology::Cores;

/// Anything that can go wrong. Its message names the cause and, where there is one, the remedy.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct Error(Box<Cause>);

/// What an [`Error`] is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An option or an environment variable has a value that cannot be used.
    Option,
    /// The model or artifact is missing, damaged or unsupported.
    Model,
    /// The inputs do not suit the model.
    Input,
    /// A prompt does not fit a language model's context or cache.
    TooLong,
    /// A run took longer than its timeout.
    Timeout,
    /// An output holds NaN, and that is checked.
    NotANumber,
    /// The system refused memory, a file or cores.
    System,
    /// The caller asked for the work to stop.
    Cancelled,
    /// schwann or a custom operator panicked.
    Bug,
    /// A file of the model was overwritten in place while it was in use, so the model has to be
    /// opened again.
    Overwritten,
}

impl Error {
    /// The error of kind [`ErrorKind::Bug`] for a panic that [`std::panic::catch_unwind`] caught,
    /// as a binding to another language must. Its message asks for a report.
    pub fn from_panic(payload: &(dyn Any + Send)) -> Self {
        let message = payload
            .downcast_ref::<String>()
            .map(String::as_str)
            .or(payload.downcast_ref::<&str>().copied());
        Cause::Bug(message.unwrap_or("it panicked").into()).into()
    }

    /// What the error is about.
    pub fn kind(&self) -> ErrorKind {
        use Cause::*;
        match &*self.0 {
            // The kind of these causes depends on the error that they hold.
            Claim(
                schwann_runtime::topology::Error::Taken { .. }
                | schwann_runtime::topology::Error::Registry { .. },
            ) => ErrorKind::System,
            Ranks(schwann_comm::Error::Setting(_)) => ErrorKind::Option,
            Collective(error) => error.kind(),
            CompileCache(error) => error.kind(),
            Classified(error) => error.kind,
            Prepare(RunError::Eval(EvalError::OutOfMemory(_)) | RunError::Device(_)) => {
                ErrorKind::System
            }
            Run {
                error:
                    RunError::Eval(EvalError::OutOfMemory(_)) | RunError::Device(_) | RunError::Ranks(_),
                ..
            } => ErrorKind::System,

            Ranks(_) | NoThread(_) | Write { .. } => ErrorKind::System,
            RankCount(_)
            | OtherDegree { .. }
            | SecondModel
            | OtherModel(_)
            | NothingToSplit
            | NotWithRanks(_)
            | UnknownReportFormat(_)
            | Threads(_)
            | Claim(_)
            | NoSuchCores { .. }
            | Indivisible { .. }
            | NotForLanguage
            | NotOnGpu
            | CacheSetting(_)
            | NamedLikeSource(_)
            | UnknownOption { .. }
            | OptionValue { .. }
            | UnknownChoice(_)
            | TypeWithoutCast
            | LanguageBudget
            | Budget(_)
            | BudgetWithoutSamples
            | AlreadyQuantized(_)
            | UnknownAxis { .. }
            | EmptyRange { .. }
            | Contradiction { .. } => ErrorKind::Option,
            Timeout(_) => ErrorKind::Timeout,
            NotANumber { .. } => ErrorKind::NotANumber,
            Import(_)
            | Artifact { .. }
            | Invalid(_)
            | Prepare(_)
            | SourceChanged(_)
            | OverBudget { .. }
            | IsLanguage
            | PlainFolder(_)
            | ArtifactBytes(_)
            | Library { .. }
            | NotLoaded(_) => ErrorKind::Model,
            Tensor(_)
            | UnknownInput { .. }
            | RepeatedInput(_)
            | MissingInput { .. }
            | WrongType { .. }
            | UnknownOutput { .. }
            | NoRoom { .. }
            | Inseparable { .. }
            | NoSamples
            | BlankSamples
            | Unrepeatable
            | Sample { .. }
            | WrongKind { .. }
            | NoSample(_)
            | WrongShape { .. }
            | OutsideLimit { .. }
            | Run { .. } => ErrorKind::Input,
            Panicked | Bug(_) => ErrorKind::Bug,
            Overwritten(_) => ErrorKind::Overwritten,
        }
    }
}

impl From<Cause> for Error {
    fn from(cause: Cause) -> Self {
        Self(Box::new(cause))
    }
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Cause {
    #[error(transparent)]
    Classified(Classified),
    #[error("cannot use {0} threads; choose from 1 to {max}", max = crate::context::MAX_THREADS)]
    Threads(usize),
    #[error(transparent)]
    Claim(schwann_runtime::topology::Error),
    #[error("cannot use cores `{asked}`; this process has {own}, which count from 0")]
    NoSuchCores { asked: Cores, own: usize },
    #[error(
        "cannot divide {cores} cores by replicas = {replicas} and stages = {stages}; each needs a core, and `schwann ls` shows any that others have claimed"
    )]
    Indivisible {
        cores: usize,
        replicas: usize,
        stages: usize,
    },
    #[error(
        "replicas, stages and ranks divide the cores of CPUs; leave them out, or use the device `cpu`"
    )]
    NotOnGpu,
    #[error(
        "a language model has no replicas, stages or timeout; open it several times, each on its own cores"
    )]
    NotForLanguage,
    #[error(transparent)]
    Ranks(schwann_comm::Error),
    #[error("cannot use {0} ranks; choose from 1 to {max}", max = crate::context::MAX_RANKS)]
    RankCount(usize),
    #[error(
        "the job has {ranks} processes, but the tensor-parallel degree is {degree}; make the two the same"
    )]
    OtherDegree { degree: usize, ranks: usize },
    #[error("the other processes of this job serve a model already; start a job for each")]
    SecondModel,
    #[error(
        "rank {0} has other weights or another precision; give every host the same files and options"
    )]
    OtherModel(usize),
    #[error("the model has no linear layer or table that ranks could share; use replicas instead")]
    NothingToSplit,
    #[error(
        "{0} for a model on one rank; leave out the tensor-parallel degree, which any artifact takes when it is loaded"
    )]
    NotWithRanks(&'static str),
    #[error("cannot start a thread: {0}")]
    NoThread(io::Error),
    #[error(transparent)]
    Collective(crate::distributed::BenchmarkError),
    #[error(transparent)]
    CompileCache(crate::cache::CacheError),
    #[error(
        "cannot write `{}`; give a .html, .json or .csv file, or a folder for TensorBoard",
        .0.display()
    )]
    UnknownReportFormat(PathBuf),
    #[error(transparent)]
    CacheSetting(schwann_artifact::cache::SettingError),
    #[error("there is no option `{name}`; the options are `{}`", known.join("`, `"))]
    UnknownOption {
        name: String,
        known: Vec<&'static str>,
    },
    #[error("`{name}` cannot be `{found}`; {remedy}")]
    OptionValue {
        name: &'static str,
        found: String,
        remedy: &'static str,
    },
    #[error(transparent)]
    UnknownChoice(#[from] crate::options::UnknownChoice),
    #[error("an auto-cast type has no effect while auto-cast is `none`; choose `matmult` or `all`")]
    TypeWithoutCast,
    #[error("the largest error cannot be {0}; give a number above zero, such as 0.01")]
    Budget(f64),
    #[error("an error budget needs samples to be checked on")]
    BudgetWithoutSamples,
    #[error("this artifact has its weights only as {}; compile the source model instead", .0.name())]
    AlreadyQuantized(WeightFormat),
    #[error(
        "the model has no free input axis named `{name}`; {}",
        choices("its free axes are", known)
    )]
    UnknownAxis { name: String, known: Vec<String> },
    #[error("axis `{name}` cannot have the sizes {}..{}; the range must ascend and stay below 2^31", range.start(), range.end())]
    EmptyRange {
        name: String,
        range: RangeInclusive<usize>,
    },
    #[error("the model cannot run with the sizes that its axes are fixed to: {0}")]
    Contradiction(TypeError),
    #[error("cannot save to `{}`: an artifact is not an ONNX file, and must not replace one; name it `.schwann`", .0.display())]
    NamedLikeSource(PathBuf),

    #[error(transparent)]
    Import(schwann_onnx::ImportError),
    #[error("cannot open `{}`: {error}", path.display())]
    Artifact {
        path: PathBuf,
        error: schwann_artifact::ReadError,
    },
    #[error("`{}` is a folder without a `config.json`, so no checkpoint; name the model's file in it", .0.display())]
    PlainFolder(PathBuf),
    #[error("cannot open these bytes: {0}")]
    ArtifactBytes(schwann_artifact::ReadError),
    #[error("cannot load operators from `{}`: {problem}", path.display())]
    Library { path: PathBuf, problem: String },
    #[error("the model needs the custom operators `{}`; name the library that has them", .0.join("`, `"))]
    NotLoaded(Vec<String>),
    #[error("the model is invalid: {0}")]
    Invalid(TypeError),
    #[error("cannot prepare the model's weights: {0}")]
    Prepare(RunError),
    #[error("cannot override an input's default: `{}` has changed or gone; compile the model again", .0.display())]
    SourceChanged(PathBuf),
    #[error(transparent)]
    Overwritten(schwann_os::Overwritten),
    #[error("cannot write `{}`: {error}", path.display())]
    Write { path: PathBuf, error: io::Error },

    #[error(
        "this is a language model, which takes a prompt and not arrays; use `schwann generate` or `schwann.LLM`"
    )]
    IsLanguage,
    #[error(
        "a language model takes no error budget; leave `max_error` out, and read the KL divergence that samples give"
    )]
    LanguageBudget,

    #[error("there are no samples; give at least one")]
    NoSamples,
    #[error(
        "on these samples the model gives only zeros, NaN or nothing, which shows no error; give real inputs"
    )]
    BlankSamples,
    #[error(
        "the model draws random numbers, so its error cannot be measured; compile it without samples"
    )]
    Unrepeatable,
    #[error("sample {index} cannot be used: {problem}")]
    Sample { index: usize, problem: String },
    #[error(
        "weights in {} alone give an error of {error:.1e}, which leaves no margin within {budget:.1e}; store them wider, or allow more",
        weights.name()
    )]
    OverBudget {
        budget: f64,
        error: f64,
        weights: WeightFormat,
    },

    #[error(transparent)]
    Tensor(TensorError),
    #[error(
        "the model has no input `{name}`; {}",
        choices("its inputs are", known)
    )]
    UnknownInput { name: String, known: Vec<String> },
    #[error("input `{0}` is given twice")]
    RepeatedInput(Name),
    #[error("input `{name}` is missing; the model needs it as {expected}")]
    MissingInput { name: Name, expected: String },
    #[error("input `{name}` is {found}, but the model needs it as {expected}")]
    WrongKind {
        name: Name,
        found: &'static str,
        expected: String,
    },
    #[error("input `{0}` is a sequence or an optional, for which there is no sample")]
    NoSample(Name),
    #[error("input `{name}` is {found}, but the model needs {expected}; convert it first")]
    WrongType {
        name: Name,
        found: DType,
        expected: DType,
    },
    #[error(
        "input `{name}` has shape {}, but the model needs {expected}",
        List(found)
    )]
    WrongShape {
        name: Name,
        found: Vec<usize>,
        expected: String,
    },
    #[error(
        "input `{input}` has {axis} = {found}, but the model allows {low}..{high}; compile or load it with `--dim {axis}={}..{}`",
        low.min(found), high.max(found)
    )]
    OutsideLimit {
        input: Name,
        axis: String,
        found: usize,
        low: usize,
        high: usize,
    },
    #[error("the model cannot run on {inputs}: {error}")]
    Run { inputs: String, error: RunError },
    #[error(
        "input `{name}` has {found} rows, but the model needs {expected}, and its rows might affect each other or the sizes of its outputs; \
         export it with a free batch axis"
    )]
    Inseparable {
        name: Name,
        found: usize,
        expected: usize,
    },
    #[error(
        "the model has no output `{name}`; {}",
        choices("its outputs are", known)
    )]
    UnknownOutput { name: String, known: Vec<String> },
    #[error("output `{name}` needs {needed} bytes, and its memory has {found}")]
    NoRoom {
        name: Name,
        needed: usize,
        found: usize,
    },
    #[error("the run was given up after {0:?}; give it less to do, or a longer timeout")]
    Timeout(Duration),
    #[error("output `{output}` holds NaN; {cause}")]
    NotANumber { output: Name, cause: String },
    #[error("schwann or a custom operator has a bug: the run panicked")]
    Panicked,
    #[error("schwann has a bug; please report this: {0}")]
    Bug(String),
}

/// Lists `names` after `introduction`, or says that there are none.
impl Cause {
    /// An error whose type this module does not know, such as that of an optional feature.
    pub(crate) fn of_kind(kind: ErrorKind, error: impl Into<BoxedError>) -> Self {
        let error = error.into();
        Self::Classified(Classified { kind, error })
    }

    /// As [`Cause::of_kind`], for a model that is missing, damaged or unsupported.
    pub(crate) fn model(error: impl Into<BoxedError>) -> Self {
        Self::of_kind(ErrorKind::Model, error)
    }
}

type BoxedError = Box<dyn std::error::Error + Send + Sync>;

/// An error of any type, with its kind.
#[derive(Debug)]
pub(crate) struct Classified {
    kind: ErrorKind,
    error: BoxedError,
}

impl fmt::Display for Classified {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl std::error::Error for Classified {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.error.source()
    }
}

fn choices(introduction: &str, names: &[String]) -> String {
    if names.is_empty() {
        "it has none".into()
    } else {
        format!("{introduction} `{}`", names.join("`, `"))
    }
}
