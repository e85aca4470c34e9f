//! Compile a machine-learning model once, then run it fast on the hardware you own.
//!
//! ```
//! use schwann::{Options, Tensor};
//!
//! # std::env::set_current_dir("../../..").unwrap();
//! let model = schwann::compile("examples/digits/model.onnx", &Options::new().threads(2))?;
//! let blank = Tensor::new(&[1, 1, 8, 8], vec![0.0_f32; 64])?;
//! let outputs = model.run([("image", &blank)])?;
//! let probabilities = outputs.get("probabilities").expect("the model has this output");
//! assert_eq!(probabilities.to_vec::<f32>()?.len(), 10);
//! # Ok::<(), schwann::Error>(())
//! ```
//!
//! This crate is the whole public Rust interface. The crates below it may change in any release.
//!
//! # Cargo features
//!
//! All are on by default. With `default-features = false`, the crate compiles, saves, loads, runs
//! and profiles ONNX models and artifacts on the CPU. A model or an option that needs a feature
//! that is off gives an error that names the feature.
//!
//! | Feature | What it adds | Also turns on |
//! |---|---|---|
//! | `gpu` | The [devices](Options::device) `gpu` and `cuda`, and [`system::gpus`] | |
//! | `hub` | Downloading a model by its [hub id](hub) | |
//! | `s3` | A compile [`cache`] in an S3 bucket | |
//! | `frameworks` | StableHLO files, and [`capture`] for PyTorch, JAX and TensorFlow | |
//! | `tasks` | [`Model::embed`], `classify` and `rerank`, and the checkpoints of encoders | |
//! | `images` | Decoding the files given to [`Input::image`] | `tasks` |
//! | `data` | Reading documents, NumPy files and samples: [`data`], [`Samples::open`] | `tasks` |
//! | `llm` | [`LLM`], [`estimate`], and the checkpoints and GGUF files of language models | `tasks` |
//! | `train` | [`train`], and [`analyze::training_blockers`] | `data`, `frameworks`, `images` |
// So that what is `pub` here is what users can name.
#![warn(unreachable_pub)]

pub mod analyze;
pub mod cache;
#[cfg(feature = "frameworks")]
pub mod capture;
mod context;
mod counters;
pub mod cuda;
mod custom;
#[cfg(feature = "data")]
pub mod data;
mod defaults;
mod describe;
pub mod distributed;
mod error;
#[cfg(feature = "llm")]
pub mod estimate;
mod features;
#[cfg_attr(not(feature = "gpu"), path = "no_gpu.rs")]
mod gpu;
pub mod hub;
mod language;
#[cfg(feature = "llm")]
mod llm;
mod log;
mod model;
mod options;
pub mod plugin;
mod precision;
pub mod profile;
mod queue;
mod reopen;
mod running;
mod signature;
mod source;
mod synthetic_inputs;
pub mod system;
mod task_config;
#[cfg(feature = "tasks")]
mod tasks;
mod tensor;
mod tensor_parallel;
mod tensorboard;
pub mod text;
#[cfg(feature = "train")]
pub mod train;
mod value;

use std::path::Path;

use bytes::Bytes;
pub use cache::lookup::CacheInfo;
pub use custom::{Call, Operator, OperatorError};
pub use describe::{ArtifactInfo, Description, Piece, TensorInfo};
use error::Cause;
pub use error::{Error, ErrorKind};
#[cfg(feature = "llm")]
pub use llm::{
    Chunk, Completion, Decoding, DraftStats, Finish, LLM, Logprob, Message, Prompt, Stream,
};
pub use model::Model;
pub use options::{OptionGroup, OptionSpec, OptionType, OptionValue, Options};
pub use precision::{Accuracy, LayerError, PrecisionInfo, Samples};
pub use profile::recorder::{Profile, Profiler, RunProfile, StepProfile, Temporary};
pub use running::Pending;
pub use schwann_ir::{DType, Element};
use source::Source;
#[cfg(feature = "tasks")]
pub use tasks::{Input, Prediction, PredictionKind, PredictionStream, Task};
pub use tensor::Tensor;
pub use value::{Outputs, Value};

/// The version of this release.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Compiles an ONNX, StableHLO or GGUF file, a Hugging Face checkpoint folder or a [hub id](hub)
/// for this machine, or finds it in the [cache](Options::cache). An artifact is opened as by
/// [`load`].
pub fn compile(model: impl AsRef<Path>, options: &Options) -> Result<Model, Error> {
    options.validate()?;
    let path = &*hub::resolve(model, hub::Purpose::Inference)?.path;
    if schwann_artifact::is_artifact(path)
        || path
            .extension()
            .is_some_and(|extension| extension == "schwann")
    {
        return load(path, options);
    }
    // Before the lookup, so that the answer does not depend on what another build has cached.
    features::check_model(path)?;
    with_context(Some(path), options, |context| {
        cache::compile(&Source::File(path.into()), options, context)
    })
}

/// Compiles the contents of an ONNX file that has no external data, or opens those of an artifact.
pub fn compile_bytes(
    model: impl AsRef<[u8]> + Send + 'static,
    options: &Options,
) -> Result<Model, Error> {
    let bytes = Bytes::from_owner(model);
    with_context(None, options, |context| {
        if !schwann_artifact::has_magic(&bytes) {
            return cache::compile(&Source::Bytes(bytes), options, context);
        }
        Model::from_artifact(
            schwann_artifact::read_bytes(&bytes).map_err(Cause::ArtifactBytes)?,
            options,
            context,
        )
    })
}

/// Opens an artifact that [`Model::save`] wrote. The file is mapped, so replace it by renaming
/// another over it. If it is overwritten in place, runs fail with [`ErrorKind::Overwritten`].
pub fn load(path: impl AsRef<Path>, options: &Options) -> Result<Model, Error> {
    let path = path.as_ref();
    with_context(Some(path), options, |context| {
        let artifact = schwann_artifact::read(path).map_err(|error| Cause::Artifact {
            path: path.into(),
            error,
        })?;
        Model::from_artifact(artifact, options, context)
    })
}

/// Opens a model on the cores that it will run on, so that its memory is near them.
fn with_context(
    path: Option<&Path>,
    options: &Options,
    open: impl FnOnce(&schwann_runtime::ExecutionContext) -> Result<Model, Error>,
) -> Result<Model, Error> {
    let context = options.context()?;
    let _on_its_cores = context.placement.enter();
    let (model, files) = schwann_os::watching(|| open(&context));
    // This is checked first, since an overwritten file is the cause of any other error.
    files.check().map_err(Cause::Overwritten)?;
    Ok(model?.published(path))
}
