//! Custom operators.

use std::collections::BTreeSet;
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
///         call.for_each(values.chunks_mut(4096), |chunk| {
///             for x in chunk {
///                 *x = x.powi(3);
///             }
///         });
///         Ok(vec![Tensor::new(inputs[0].shape(), values)?])
///     }
/// }
///
/// let options = schwann::Options::new().operator("com.example", "Cube", Cube);
/// ```
pub trait Operator: Send + Sync + 'static {
    /// The element type and the sizes of each output, given the types and sizes of the `inputs`.
    ///
    /// It is called while compiling, when a size that is not known yet is negative. An output size
    /// that copies such a negative size stays equal to that input axis. For any other size that is
    /// not known yet, even one that depends on data, give -1.
    fn shapes(
        &self,
        inputs: &[(DType, Vec<i64>)],
        call: &Call,
    ) -> Result<Vec<(DType, Vec<i64>)>, OperatorError>;

    /// Computes the node's outputs from its `inputs`.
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
        let index = self.op.keys.iter().position(|key| **key == *name)?;
        Some(Tensor(self.op.values[index].clone()))
    }

    /// Gives each of `items` to `work`, on the model's threads.
    pub fn for_each<T>(&self, items: impl Iterator<Item = T> + Send, work: impl Fn(T) + Sync) {
        schwann_runtime::for_each(self.threads, items, work);
    }
}

/// Adapts an [`Operator`] to the interface of the IR.
struct RustOperator<T>(T);

impl<T: Operator> Implementation for RustOperator<T> {
    fn infer_shapes(
        &self,
        op: &Custom,
        inputs: &[ShapeAndType],
        outputs: usize,
    ) -> Result<Vec<ShapeAndType>, String> {
        let call = Call {
            op,
            outputs,
            threads: 1,
        };
        let shapes = self.0.shapes(inputs, &call);
        shapes.map_err(|error| error.to_string())
    }

    fn run(
        &self,
        op: &Custom,
        inputs: &[ir::Tensor],
        threads: usize,
    ) -> Result<Vec<ir::Tensor>, String> {
        let inputs: Vec<Tensor> = inputs.iter().cloned().map(Tensor).collect();
        let call = Call {
            op,
            outputs: op.results.len(),
            threads,
        };
        let outputs = self.0.compute(&inputs, &call);
        let outputs = outputs.map_err(|error| error.to_string())?;
        Ok(outputs.into_iter().map(|output| output.0).collect())
    }
}

/// The custom operators that the options name. Of two with the same name the later wins, and those
/// of libraries count as later than those written in Rust.
#[derive(Clone, Default)]
pub(crate) struct OperatorRegistry {
    from_rust: Operators,
    pub libraries: Vec<PathBuf>,
}

impl OperatorRegistry {
    pub(crate) fn add(&mut self, domain: &str, name: &str, operator: impl Operator) {
        self.from_rust
            .insert(domain, name, Arc::new(RustOperator(operator)));
    }

    /// Loads the libraries, and gives all operators.
    pub(crate) fn load(&self) -> Result<Operators, Cause> {
        let mut operators = self.from_rust.clone();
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
            .entry(&self.from_rust)
            .entries(&self.libraries)
            .finish()
    }
}

/// Fails unless `operators` has every custom operator that `graph` calls.
pub(crate) fn expect_loaded(graph: &Graph, operators: &Operators) -> Result<(), Cause> {
    let mut missing = BTreeSet::new();
    for node in graph.all_nodes() {
        if let Op::Custom(op) = &node.op
            && operators.get(&op.domain, &op.name).is_none()
        {
            missing.insert(format!("{}.{}", op.domain, op.name));
        }
    }
    if missing.is_empty() {
        Ok(())
    } else {
        Err(Cause::NotLoaded(missing.into_iter().collect()))
    }
}
