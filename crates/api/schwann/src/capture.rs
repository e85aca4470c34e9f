//! Compiles programs that were captured from a framework. The Python package's front ends for
//! PyTorch, JAX and TensorFlow build on this.

use std::hash::{Hash, Hasher};

use schwann_ir::Module;

use crate::error::Cause;
use crate::source::Source;
use crate::{Error, Model, Options, Tensor, cache, with_context};

/// The language of a [`Program`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Dialect {
    /// A graph of PyTorch's ATen operators, in the JSON that the Python package of the same release
    /// writes.
    Aten,
    /// StableHLO text, whose first arguments are the weights.
    StableHlo,
}

/// A captured program with its frozen weights.
#[derive(Clone, Debug)]
pub struct Program {
    /// The language of `text`.
    pub dialect: Dialect,
    /// The program's source.
    pub text: String,
    /// The weights, each with its name. The compiled model keeps no reference to them.
    pub weights: Vec<(String, Tensor)>,
}

/// The names of the ATen operators that can be imported.
pub fn aten_operators() -> Vec<&'static str> {
    schwann_torch::supported_operators()
}

/// For each node of a graph in [`Dialect::Aten`], why it cannot be imported, or `None` if it can.
pub fn aten_obstacles(text: &str) -> Result<Vec<Option<String>>, Error> {
    Ok(schwann_torch::obstacles(text).map_err(Cause::model)?)
}

/// Calls `work`, whose runs use the threads of OpenMP instead of schwann's own thread pool, if the
/// process has loaded OpenMP and it has enough threads. Between PyTorch's operators, this keeps two
/// pools from competing for the cores.
pub fn on_openmp<T>(work: impl FnOnce() -> T) -> T {
    schwann_runtime::on_openmp(work)
}

impl Program {
    /// Compiles the program, or finds it in the compile cache. Where one of the `siblings` has an
    /// equal weight of the same name, the two models share its packed copy.
    pub fn compile(self, options: &Options, siblings: &[&Model]) -> Result<Model, Error> {
        let mut options = options.clone();
        let whole = siblings
            .iter()
            .filter(|sibling| sibling.usual.sharded.is_none());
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
        match self.dialect {
            Dialect::Aten => schwann_torch::import(&self.text, weights).map_err(Cause::model),
            Dialect::StableHlo => {
                schwann_stablehlo::import(&self.text, weights).map_err(Cause::model)
            }
        }
    }
}

impl Hash for Program {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.dialect.hash(hasher);
        self.text.hash(hasher);
        for (name, tensor) in &self.weights {
            name.hash(hasher);
            tensor.dtype().name().hash(hasher);
            tensor.shape().hash(hasher);
            tensor.as_bytes().hash(hasher);
        }
    }
}
