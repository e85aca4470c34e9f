//! The tensors of a checkpoint, as its files store them.

use std::collections::BTreeMap;
use std::path::PathBuf;

use bytes::Bytes;
use schwann_ir::DType;

use crate::error::Error;
use crate::gguf::Quantization;

#[derive(Clone, PartialEq)]
pub enum Encoding {
    Float(DType),
    Quantized(Quantization),
    /// By name. It is an error only in a tensor that the model reads: files also hold masks and counters.
    Unsupported(String),
}

/// Unless the encoding is unsupported, `data` has the length that the shape implies.
#[derive(Clone, PartialEq)]
pub struct Stored {
    pub shape: Vec<usize>,
    pub encoding: Encoding,
    pub data: Bytes,
}

pub struct Tensors {
    /// The checkpoint.
    pub path: PathBuf,
    pub stored: BTreeMap<String, Stored>,
    /// What these files call the tensor to which transformers gives a name.
    pub stored_name: fn(&Self, &str) -> String,
}

impl Tensors {
    /// The tensor to which transformers gives this name.
    pub fn get(&self, name: &str) -> Option<&Stored> {
        self.stored.get(&(self.stored_name)(self, name))
    }

    pub fn is_quantized(&self) -> bool {
        self.stored.values().any(|tensor| matches!(tensor.encoding, Encoding::Quantized(_)))
    }

    pub fn error(&self, stored_name: &str, problem: impl ToString) -> Error {
        Error::Weight { path: self.path.clone(), name: stored_name.into(), problem: problem.to_string() }
    }
}
