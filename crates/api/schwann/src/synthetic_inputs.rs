//! Random inputs for timing a model when the user gives none.

use schwann_ir::probe::random_tensor;
use schwann_ir::{Dim, EvalError, Sizes};

use crate::error::Cause;
use crate::signature::Signature;
use crate::{Error, Model, Tensor};

impl Model {
    /// Seeded inputs for timing: floats between -2 and 2, and integers that are 0 or 1. A free axis
    /// takes the largest size that its limits allow; without limits, 1 if it is the first axis of
    /// an input and 128 otherwise, or as many as the model can take.
    pub fn sample_inputs(&self) -> Result<Vec<(String, Tensor)>, Error> {
        /// Keeps a mistyped limit from exhausting the memory.
        const MAX_BYTES: usize = 1 << 32;
        self.expect_no_state()?;
        let graph = &self.usual.graph;
        let sizes = self.sample_sizes();
        let mut rng = fastrand::Rng::with_seed(0);
        let sample = |port: &schwann_ir::Port| {
            let ty = graph.ty(port.value);
            let fail = |error| Cause::Run {
                inputs: format!("a sample of `{}`", port.name),
                error,
            };
            if ty.container.is_some() {
                return Err(Cause::NoSample(port.name.clone()).into());
            }
            let shape = ty.eval_shape(&sizes).map_err(|error| fail(error.into()))?;
            let bytes = shape.iter().product::<usize>() * ty.dtype.size();
            if bytes > MAX_BYTES {
                return Err(fail(EvalError::OutOfMemory(bytes).into()).into());
            }
            Ok((
                port.name.to_string(),
                Tensor(random_tensor(ty.dtype, &shape, &mut rng)),
            ))
        };
        graph.inputs().iter().map(sample).collect()
    }

    /// The sizes of the free axes, at the longest length that the model's requirements allow.
    fn sample_sizes(&self) -> Sizes {
        const DEFAULT_LENGTH: i64 = 128;
        let graph = &self.usual.graph;
        let signature = Signature(&self.definition);
        let with_length = |length: i64| {
            let mut sizes = Sizes::default();
            // In reverse, so that the first input decides a symbol that several have.
            for port in graph.inputs().iter().rev() {
                for (axis, dim) in graph.ty(port.value).shape.iter().enumerate() {
                    let unlimited = if axis == 0 { 1 } else { length };
                    for symbol in Dim::symbols(dim) {
                        let largest = signature.limit(symbol).map(|range| *range.end() as i64);
                        sizes.set(symbol, largest.unwrap_or(unlimited));
                    }
                }
            }
            sizes
        };
        let requirements = graph.requirements();
        let fit = |sizes: &Sizes| {
            requirements
                .iter()
                .all(|(requirement, _)| requirement.holds(sizes) != Some(false))
        };
        // If none fits, the run says what is wrong with the default length.
        (1..=DEFAULT_LENGTH)
            .rev()
            .map(with_length)
            .find(fit)
            .unwrap_or_else(|| with_length(DEFAULT_LENGTH))
    }
}
