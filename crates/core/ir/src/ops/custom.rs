//! Custom operators. A graph holds only their names; whoever runs the graph supplies the code.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use super::{Dynamic, RunRegion};
use crate::requirement::Requirements;
use crate::text::attrs;
use crate::types::ensure;
use crate::{DType, Datum, Dim, EvalError, MAX_SIZE, Name, Tensor, Type, TypeError};

/// A call of an [`Implementation`], on whole tensors. It is taken to be pure.
#[derive(Clone, Debug, PartialEq)]
pub struct Custom {
    /// Its ONNX domain.
    pub domain: Name,
    /// Its name in that domain.
    pub name: Name,
    /// The names of the node's attributes.
    pub keys: Vec<Name>,
    /// Their values.
    pub values: Vec<Tensor>,
    /// The types of the results. Sizes that do not follow from the operands are new symbols.
    pub results: Vec<Type>,
}
attrs!(Custom "custom" { domain, name, keys, values, results });

/// The element type and the shape of a tensor, in which a negative size is not known yet.
pub type ShapeAndType = (DType, Vec<i64>);

/// The code of a [`Custom`] operator. A failure is a message for the user.
pub trait Implementation: Send + Sync {
    /// The types and shapes of the `count` results of `call`, whose `results` field is not filled
    /// in yet.
    fn infer_shapes(
        &self,
        call: &Custom,
        inputs: &[ShapeAndType],
        count: usize,
    ) -> Result<Vec<ShapeAndType>, String>;

    /// Computes the results, on up to `threads`.
    fn run(&self, call: &Custom, inputs: &[Tensor], threads: usize) -> Result<Vec<Tensor>, String>;
}

/// Implementations by their domain and name.
#[derive(Clone, Default)]
pub struct Operators(BTreeMap<[String; 2], Arc<dyn Implementation>>);

impl Operators {
    /// Adds an implementation, replacing any of the same name. An empty domain is the standard one.
    pub fn insert(&mut self, domain: &str, name: &str, implementation: Arc<dyn Implementation>) {
        self.0.insert(
            [if domain.is_empty() { "ai.onnx" } else { domain }, name].map(String::from),
            implementation,
        );
    }

    /// The implementation of this name.
    pub fn get(&self, domain: &str, name: &str) -> Option<&dyn Implementation> {
        self.0
            .get(&[domain, name].map(String::from))
            .map(Arc::as_ref)
    }

    /// Whether no implementation has been added.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl fmt::Debug for Operators {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.keys()).finish()
    }
}

impl Custom {
    /// The types of `count` results, by `implementation`. `fresh(result, axis)` gives a new symbol.
    ///
    /// A shape function works on plain numbers, so each symbolic size goes in as a distinct
    /// negative placeholder. A placeholder that comes back unchanged stands for the same size; any
    /// other negative size is determined at run time.
    pub fn infer_results(
        &self,
        implementation: &dyn Implementation,
        operands: &[Type],
        count: usize,
        mut fresh: impl FnMut(usize, usize) -> Dim,
    ) -> Result<Vec<Type>, String> {
        // Placeholders are far apart and unevenly spaced, so that arithmetic does not turn one into
        // another, and the product of two exceeds any valid size.
        let placeholder = |index: usize| -1_000_000_007 - (index * index) as i64 * 1_000_003;
        let dims: Vec<&Dim> = operands.iter().flat_map(|ty| &ty.shape).collect();
        let number = |dim: &Dim| {
            dim.as_const().unwrap_or_else(|| {
                placeholder(dims.iter().take_while(|&&other| other != dim).count())
            })
        };
        let inputs: Vec<ShapeAndType> = operands
            .iter()
            .map(|ty| (ty.dtype, ty.shape.iter().map(number).collect()))
            .collect();
        let inferred = implementation.infer_shapes(self, &inputs, count)?;
        if inferred.len() != count {
            return Err(format!(
                "it describes {} outputs, and the node has {count}",
                inferred.len()
            ));
        }
        let mut types = Vec::new();
        for (result, (dtype, sizes)) in inferred.into_iter().enumerate() {
            let mut shape = Vec::new();
            for (axis, size) in sizes.into_iter().enumerate() {
                shape.push(match dims.iter().find(|dim| number(dim) == size) {
                    Some(&dim) => dim.clone(),
                    None if (0..=MAX_SIZE).contains(&size) => size.into(),
                    None => fresh(result, axis),
                });
            }
            types.push(Type::new(dtype, shape));
        }
        Ok(types)
    }

    /// Calls its implementation among `operators`.
    pub fn run(
        &self,
        operators: &Operators,
        operands: &[Datum],
        threads: usize,
    ) -> Result<Vec<Datum>, EvalError> {
        let fail = |problem: String| EvalError::Custom {
            name: self.name.clone(),
            problem,
        };
        let implementation = operators
            .get(&self.domain, &self.name)
            .ok_or_else(|| fail("it is not loaded".into()))?;
        let inputs = operands
            .iter()
            .map(|operand| operand.tensor().cloned())
            .collect::<Result<Vec<_>, _>>()?;
        let results = implementation.run(self, &inputs, threads).map_err(fail)?;
        if results.len() != self.results.len() {
            return Err(fail(format!(
                "it gave {} outputs, and the node has {}",
                results.len(),
                self.results.len()
            )));
        }
        Ok(results.into_iter().map(Datum::Tensor).collect())
    }
}

impl Dynamic for Custom {
    fn infer(&self, operands: &[&Type], _: &mut Requirements) -> Result<Vec<Type>, TypeError> {
        let are_tensors = operands
            .iter()
            .copied()
            .chain(&self.results)
            .all(|ty| ty.container.is_none());
        ensure!(
            are_tensors,
            "a custom operator takes and gives only tensors"
        );
        ensure!(
            self.keys.len() == self.values.len(),
            "expected a value for each attribute"
        );
        Ok(self.results.clone())
    }

    fn eval(&self, operands: &[Datum], _: &mut RunRegion) -> Result<Vec<Datum>, EvalError> {
        self.run(&Operators::default(), operands, 1)
    }
}
