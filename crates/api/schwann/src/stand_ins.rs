//! Inputs that stand in for real ones.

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

    fn sample_sizes(&self) -> Sizes {
        const USUAL_LENGTH: i64 = 128;
        let graph = &self.usual.graph;
        let signature = Signature(&self.definition);
        let with_length = |length: i64| {
            let mut sizes = Sizes::default();
            for (axis, dim) in graph
                .inputs()
                .iter()
                .rev()
                .flat_map(|port| graph.ty(port.value).shape.iter().enumerate())
            {
                for symbol in Dim::symbols(dim) {
                    let unlimited = if axis == 0 { 1 } else { length };
                    sizes.set(
                        symbol,
                        signature
                            .limit(symbol)
                            .map_or(unlimited, |range| *range.end() as i64),
                    );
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
        // If none fits, the run says what is wrong with the usual one.
        (1..=USUAL_LENGTH)
            .rev()
            .map(with_length)
            .find(fit)
            .unwrap_or_else(|| with_length(USUAL_LENGTH))
    }
}
