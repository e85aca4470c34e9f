//! Custom operators.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use schwann_ir::ops::{Custom, Implementation, Operators, ShapeAndType};
use schwann_ir::{self as ir, DType, Graph, Op};

use crate::Tensor;
use crate::error::Cause;

/// Why an [`Operator`] failed.
pub type OperatorError = Box<dyn std::error::Error + Send + Sync>;

/// An operator of your own, for [`Options::operator`](crate::Options::operator). Its results must
/// depend only on its inputs and attributes.
///
/// ```
/// use schwann::{Call, DType, Operator, OperatorError, Tensor};
///
/// struct Cube;
///
/// impl Operator for Cube {
///     fn shapes(
///         &self,
///         inputs: &[(DType, Vec<i64>)],
///         _: &Call,
///     ) -> Result<Vec<(DType, Vec<i64>)>, OperatorError> {
///         Ok(inputs.to_vec())
///     }
///
///     fn compute(&self, inputs: &[Tensor], call: &Call) -> Result<Vec<Tensor>, OperatorError> {
///         let mut values = inputs[0].to_vec::<f32>()?;
///         call.for_each(values.chunks_mut(4096), |chunk| chunk.iter_mut().for_each(|x| *x = x.powi(3)));
///         Ok(vec![Tensor::new(inputs[0].shape(), values)?])
///     }
/// }
///
/// let options = schwann::Options::new().operator("com.example", "Cube", Cube);
/// ```
pub trait Operator: Send + Sync + 'static {
    /// The element type and the sizes of each output, for those of the inputs.
    ///
    /// It is called while compiling, when a size that is not known yet is negative. An output size
    /// that is a copy of such a one stays equal to it. For any other size that is not known yet,
    /// even one that depends on data, give -1.
    fn shapes(
        &self,
        inputs: &[(DType, Vec<i64>)],
        call: &Call,
    ) -> Result<Vec<(DType, Vec<i64>)>, OperatorError>;

    /// The outputs.
    fn compute(&self, inputs: &[Tensor], call: &Call) -> Result<Vec<Tensor>, OperatorError>;
}

/// The node that an [`Operator`] is called for, and the threads of its run.
#[derive(Debug)]
pub struct Call<'a> {
    op: &'a Custom,
    outputs: usize,
    threads: usize,
}

impl Call<'_> {
    /// The number of the node's outputs.
    pub fn outputs(&self) -> usize {
        self.outputs
    }

    /// An attribute of the node: floats as `f32`, integers as `i64`, a string as its bytes.
    pub fn attribute(&self, name: &str) -> Option<Tensor> {
        let place = self.op.keys.iter().position(|key| **key == *name)?;
        Some(Tensor(self.op.values[place].clone()))
    }

    /// Gives each of `items` to `work`, on the model's threads.
    pub fn for_each<T>(&self, items: impl Iterator<Item = T> + Send, work: impl Fn(T) + Sync) {
        schwann_runtime::for_each(self.threads, items, work);
    }
}

struct Native<T>(T);

impl<T: Operator> Implementation for Native<T> {
    fn infer_shapes(
        &self,
        op: &Custom,
        inputs: &[ShapeAndType],
        outputs: usize,
    ) -> Result<Vec<ShapeAndType>, String> {
        self.0
            .shapes(
                inputs,
                &Call {
                    op,
                    outputs,
                    threads: 1,
                },
            )
            .map_err(|error| error.to_string())
    }

    fn run(
        &self,
        op: &Custom,
        inputs: &[ir::Tensor],
        threads: usize,
    ) -> Result<Vec<ir::Tensor>, String> {
        let inputs: Vec<Tensor> = inputs.iter().cloned().map(Tensor).collect();
        let outputs = self
            .0
            .compute(
                &inputs,
                &Call {
                    op,
                    outputs: op.results.len(),
                    threads,
                },
            )
            .map_err(|error| error.to_string())?;
        Ok(outputs.into_iter().map(|output| output.0).collect())
    }
}

/// The operators that the options name. Of two with one name, the later counts, and a library's
/// comes last.
#[derive(Clone, Default)]
pub(crate) struct OperatorRegistry {
    native: Operators,
    pub libraries: Vec<PathBuf>,
}

impl OperatorRegistry {
    pub(crate) fn add(&mut self, domain: &str, name: &str, operator: impl Operator) {
        self.native.insert(domain, name, Arc::new(Native(operator)));
    }

    pub(crate) fn load(&self) -> Result<Operators, Cause> {
        let mut operators = self.native.clone();
        for path in &self.libraries {
            crate::plugin::load(path, &mut operators).map_err(|problem| Cause::Library {
                path: path.clone(),
                problem,
            })?;
        }
        Ok(operators)
    }
}

impl fmt::Debug for OperatorRegistry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list()
            .entry(&self.native)
            .entries(&self.libraries)
            .finish()
    }
}

/// Fails unless `operators` has all that `graph` calls.
pub(crate) fn expect_loaded(graph: &Graph, operators: &Operators) -> Result<(), Cause> {
    let missing = graph
        .all_nodes()
        .into_iter()
        .filter_map(|node| match &node.op {
            Op::Custom(op) if operators.get(&op.domain, &op.name).is_none() => {
                Some(format!("{}.{}", op.domain, op.name))
            }
            _ => None,
        });
    let missing: std::collections::BTreeSet<String> = missing.collect();
    if missing.is_empty() {
        Ok(())
    } else {
        Err(Cause::NotLoaded(missing.into_iter().collect()))
    }
}
