//! Compile a machine-learning model once, then run it fast on the hardware you own.
//!
//! ```
//! use schwann::{Options, Tensor};
//!
//! # std::env::set_current_dir("../..").unwrap();
//! let model = schwann::compile("examples/digits/model.onnx", &Options::new().threads(2))?;
//! let blank = Tensor::new(&[1, 1, 8, 8], vec![0.0_f32; 64])?;
//! let outputs = model.run([("image", &blank)])?;
//! let probabilities = outputs.get("probabilities").expect("the model has this output");
//! assert_eq!(probabilities.to_vec::<f32>()?.len(), 10);
//! # Ok::<(), schwann::Error>(())
//! ```
//!
//! This crate is the whole public Rust interface. The crates below it may change in any release.
#![forbid(unsafe_code)]

mod defaults;
mod describe;
mod error;
mod language;
mod llm;
mod model;
mod options;
mod precision;
mod profile;
mod signature;
mod tasks;
mod tensor;
mod value;

use std::path::Path;

use bytes::Bytes;
use defaults::Source;

pub use describe::{ArtifactInfo, Batching, Description, TensorInfo};
pub use error::{Error, ErrorKind};
pub use llm::{Chunk, Completion, Decoding, Finish, LLM, Logprob, Message, Prompt, Stream};
pub use model::Model;
pub use options::Options;
pub use precision::{Accuracy, LayerError, PrecisionInfo, Samples};
pub use profile::{Profile, StepProfile};
pub use schwann_ir::{DType, Element};
pub use tasks::{Input, Task};
pub use tensor::Tensor;
pub use value::{Outputs, Value};

/// The version of this release.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Compiles an ONNX file, a Hugging Face checkpoint folder or a GGUF file for this machine, in memory. An artifact is opened as by [`load`].
pub fn compile(path: impl AsRef<Path>, options: &Options) -> Result<Model, Error> {
    let path = path.as_ref();
    if schwann_artifact::is_artifact(path) || path.extension().is_some_and(|extension| extension == "schwann") {
        return load(path, options);
    }
    if schwann_models::is_encoder(path) {
        return Model::from_encoder(path, options);
    }
    if schwann_models::is_checkpoint(path) {
        return language::compile(path, options);
    }
    Model::from_onnx(Source::File(path.into()), options)
}

/// Compiles a serialized ONNX model that has no external data.
pub fn compile_bytes(model: impl AsRef<[u8]> + Send + 'static, options: &Options) -> Result<Model, Error> {
    Model::from_onnx(Source::Bytes(Bytes::from_owner(model)), options)
}

/// Opens an artifact that [`Model::save`] wrote. The file is mapped, so replace it only by renaming another over it.
pub fn load(path: impl AsRef<Path>, options: &Options) -> Result<Model, Error> {
    Model::from_artifact(path.as_ref(), options)
}
