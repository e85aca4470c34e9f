//! The tensors of a checkpoint, as its files store them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use schwann_ir::{DType, Dim, List, Tensor};

use crate::error::{Error, Result};
use crate::gguf::Quantization;

/// How the elements of a tensor are stored.
#[derive(Clone, PartialEq)]
pub enum Encoding {
    /// Floats of this type.
    Float(DType),
    /// GGUF blocks of this type.
    Quantized(Quantization),
    /// The name of a type that is not supported. It is an error only in a tensor that the model
    /// uses, since files also hold masks and counters.
    Unsupported(String),
}

/// A tensor as a checkpoint stores it.
#[derive(Clone, PartialEq)]
pub struct StoredTensor {
    /// Its dimensions, the outermost first.
    pub shape: Vec<usize>,
    /// Its element type.
    pub encoding: Encoding,
    /// Its mapped bytes. They fill the shape, unless the encoding is unsupported.
    pub data: Bytes,
}

/// All tensors of a checkpoint.
pub struct Tensors {
    /// The checkpoint, for errors.
    pub path: PathBuf,
    /// The tensors, by the names that the files give them.
    pub stored: BTreeMap<String, StoredTensor>,
    /// Translates a name of transformers into the name that the files use.
    pub(crate) stored_name: fn(&Self, &str) -> String,
}

impl Tensors {
    /// No tensors, for the config at `path`, which comes without weights.
    pub fn none(path: &Path) -> Self {
        Self {
            path: path.into(),
            stored: BTreeMap::new(),
            stored_name: |_, name| name.into(),
        }
    }

    /// The tensor that transformers calls `name`.
    pub fn get(&self, name: &str) -> Option<&StoredTensor> {
        self.stored.get(&(self.stored_name)(self, name))
    }

    /// The tensor that transformers calls `name`, with the name that the files use. Fails if it is
    /// missing or does not have `shape`.
    pub fn with_shape(&self, name: &str, shape: &[Dim]) -> Result<(String, &StoredTensor)> {
        let name = (self.stored_name)(self, name);
        let mismatch = |found: &str| {
            self.error(
                &name,
                format!("{found}; check that the settings belong to these weights"),
            )
        };
        let stored = self
            .stored
            .get(&name)
            .ok_or_else(|| mismatch("is missing"))?;
        let fits = |(&size, dim): (&usize, &Dim)| dim.as_size() == Some(size);
        if stored.shape.len() != shape.len() || !stored.shape.iter().zip(shape).all(fits) {
            return Err(mismatch(&format!(
                "has the shape {}, not {}",
                List(&stored.shape),
                List(shape)
            )));
        }
        Ok((name, stored))
    }

    /// `stored` as a tensor of its own float type. Fails for any other encoding.
    pub fn as_floats(&self, stored_name: &str, stored: &StoredTensor) -> Result<Tensor> {
        let kind = match &stored.encoding {
            Encoding::Float(dtype) => {
                let tensor = Tensor::from_bytes(*dtype, &stored.shape, stored.data.clone());
                return Ok(tensor.expect("the data fills the shape"));
            }
            Encoding::Quantized(_) => "of quantized blocks",
            Encoding::Unsupported(kind) => kind,
        };
        let problem =
            format!("has the type {kind}, which is not supported; use a copy with 16-bit floats");
        Err(self.error(stored_name, problem))
    }

    /// Whether any tensor is quantized.
    pub fn is_quantized(&self) -> bool {
        self.stored
            .values()
            .any(|tensor| matches!(tensor.encoding, Encoding::Quantized(_)))
    }

    /// An error about the tensor that the files call `stored_name`.
    pub fn error(&self, stored_name: &str, problem: impl ToString) -> Error {
        Error::Weight {
            path: self.path.clone(),
            name: stored_name.into(),
            problem: problem.to_string(),
        }
    }
}
