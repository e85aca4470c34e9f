//! Programs that the Python package captures from a framework.

use std::hash::{Hash, Hasher};

use schwann_ir::Module;

use crate::error::Cause;
use crate::source::Source;
use crate::{Error, Model, Options, Tensor, cache, with_context};

/// What a program is written in.
#[derive(Clone, Copy, Hash)]
pub enum Dialect {
    /// PyTorch's operators, as JSON.
    Aten,
    /// StableHLO text, whose first arguments are the weights.
    StableHlo,
}

/// A program with its frozen weights.
#[derive(Clone)]
pub struct Captured {
    /// What the text is written in.
    pub dialect: Dialect,
    /// The program.
    pub text: String,
    /// Each with its name. The model keeps no reference to them.
    pub weights: Vec<(String, Tensor)>,
}

impl Captured {
    /// Like [`compile`](crate::compile). It shares the packed weights of those `siblings` that have
    /// equal ones by the same names.
    pub fn compile(self, options: &Options, siblings: &[&Model]) -> Result<Model, Error> {
        let mut options = options.clone();
        let whole = siblings
            .iter()
            .filter(|sibling| sibling.usual.shared.is_none());
        options.siblings = whole.map(|sibling| sibling.store()).collect();
        with_context(None, &options, |context| {
            cache::compile(&Source::Captured(self), &options, context)
        })
    }

    pub(crate) fn import(&self) -> Result<Module, Cause> {
        let weights = self
            .weights
            .iter()
            .map(|(name, tensor)| (name.as_str().into(), tensor.0.clone()))
            .collect();
        Ok(match self.dialect {
            Dialect::Aten => schwann_torch::import(&self.text, weights)?,
            Dialect::StableHlo => schwann_stablehlo::import(&self.text, weights)?,
        })
    }
}

impl Hash for Captured {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        (self.dialect, &self.text).hash(hasher);
        for (name, tensor) in &self.weights {
            (
                name,
                tensor.dtype().name(),
                tensor.shape(),
                tensor.as_bytes(),
            )
                .hash(hasher);
        }
    }
}
