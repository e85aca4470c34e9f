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
// So that what is `pub` here is what users can name.
#![warn(unreachable_pub)]

pub mod analyze;
pub mod cache;
pub mod capture;
mod context;
mod counters;
mod custom;
pub mod data;
mod defaults;
mod describe;
pub mod distributed;
mod error;
pub mod estimate;
pub mod hub;
mod language;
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
mod tasks;
mod tensor;
mod tensor_parallel;
mod tensorboard;
pub mod text;
pub mod train;
mod value;

use std::path::Path;

use bytes::Bytes;
pub use cache::lookup::CacheInfo;
pub use custom::{Call, Operator, OperatorError};
pub use describe::{ArtifactInfo, Description, Piece, TensorInfo};
use error::Cause;
pub use error::{Error, ErrorKind};
pub use llm::{Chunk, Completion, Decoding, Finish, LLM, Logprob, Message, Prompt, Stream};
pub use model::Model;
pub use options::{OptionGroup, OptionSpec, OptionType, OptionValue, Options};
pub use precision::{Accuracy, LayerError, PrecisionInfo, Samples};
pub use profile::recorder::{Profile, Profiler, RunProfile, StepProfile, Temporary};
pub use running::Pending;
pub use schwann_ir::{DType, Element};
use source::Source;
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
