//! The tensors of a checkpoint, as its files store them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use schwann_ir::{DType, Dim, List, Tensor};

use crate::error::{Error, Result};
use crate::gguf::Quantization;

#[derive(Clone, PartialEq)]
pub enum Encoding {
    Float(DType),
    Quantized(Quantization),
    /// By name. It is an error only in a tensor that the model reads: files also hold masks and
    /// counters.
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
    /// Those of a config at `path` that has no weights.
    pub fn none(path: &Path) -> Self {
        Self {
            path: path.into(),
            stored: BTreeMap::new(),
            stored_name: |_, name| name.into(),
        }
    }

    /// The tensor to which transformers gives this name.
    pub fn get(&self, name: &str) -> Option<&Stored> {
        self.stored.get(&(self.stored_name)(self, name))
    }

    /// As [`Tensors::get`], with what the files call it, if it is there and has this shape.
    pub fn with_shape(&self, name: &str, shape: &[Dim]) -> Result<(String, &Stored)> {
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

    /// `stored` in its own type, if that is a float.
    pub fn as_floats(&self, stored_name: &str, stored: &Stored) -> Result<Tensor> {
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

    pub fn is_quantized(&self) -> bool {
        self.stored
            .values()
            .any(|tensor| matches!(tensor.encoding, Encoding::Quantized(_)))
    }

    pub fn error(&self, stored_name: &str, problem: impl ToString) -> Error {
        Error::Weight {
            path: self.path.clone(),
            name: stored_name.into(),
            problem: problem.to_string(),
        }
    }
}
