//! Operators that the user brings. A graph holds only their names; the code comes from whoever runs
//! it.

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
    /// Its name there.
    pub name: Name,
    /// The names of the node's attributes.
    pub keys: Vec<Name>,
    /// Their values.
    pub values: Vec<Tensor>,
    /// Sizes that do not follow from the operands' are new symbols.
    pub results: Vec<Type>,
}
attrs!(Custom "custom" { domain, name, keys, values, results });

/// An element type, and sizes of which the negative ones are not known yet.
pub type Outline = (DType, Vec<i64>);

/// The code of a [`Custom`] operator. A failure is a message for the user.
pub trait Implementation: Send + Sync {
    /// What `call` gives for `inputs`. Its `results` are not filled in yet; there must be `count`.
    fn outline(
        &self,
        call: &Custom,
        inputs: &[Outline],
        count: usize,
    ) -> Result<Vec<Outline>, String>;

    /// Computes the results, on up to `threads`.
    fn run(&self, call: &Custom, inputs: &[Tensor], threads: usize) -> Result<Vec<Tensor>, String>;
}

/// Implementations by their domain and name.
#[derive(Clone, Default)]
pub struct Operators(BTreeMap<[String; 2], Arc<dyn Implementation>>);

impl Operators {
    /// Adds one, in place of any of that name. An empty domain is the standard one.
    pub fn insert(&mut self, domain: &str, name: &str, implementation: Arc<dyn Implementation>) {
        self.0.insert(
            [if domain.is_empty() { "ai.onnx" } else { domain }, name].map(String::from),
            implementation,
        );
    }

    /// The one of this name.
    pub fn get(&self, domain: &str, name: &str) -> Option<&dyn Implementation> {
        self.0
            .get(&[domain, name].map(String::from))
            .map(Arc::as_ref)
    }

    /// Whether there are none.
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
    /// A shape function works on plain numbers, so each symbolic size goes in as a negative number
    /// of its own. Those that come back unchanged stand for the same size; any other is left for
    /// the run to tell.
    pub fn infer_results(
        &self,
        implementation: &dyn Implementation,
        operands: &[Type],
        count: usize,
        mut fresh: impl FnMut(usize, usize) -> Dim,
    ) -> Result<Vec<Type>, String> {
        // Far apart and unevenly so, so that arithmetic does not make one of another; and the
        // product of two is no size.
        let stand_in = |place: usize| -1_000_000_007 - (place * place) as i64 * 1_000_003;
        let dims: Vec<&Dim> = operands.iter().flat_map(|ty| &ty.shape).collect();
        let number = |dim: &Dim| {
            dim.as_const()
                .unwrap_or_else(|| stand_in(dims.iter().take_while(|&&other| other != dim).count()))
        };
        let inputs: Vec<Outline> = operands
            .iter()
            .map(|ty| (ty.dtype, ty.shape.iter().map(number).collect()))
            .collect();
        let outlines = implementation.outline(self, &inputs, count)?;
        if outlines.len() != count {
            return Err(format!(
                "it describes {} outputs, and the node has {count}",
                outlines.len()
            ));
        }
        let types = outlines
            .into_iter()
            .enumerate()
            .map(|(result, (dtype, shape))| {
                let dim = |(axis, size): (usize, i64)| match dims
                    .iter()
                    .find(|dim| number(dim) == size)
                {
                    Some(&dim) => dim.clone(),
                    None if (0..=MAX_SIZE).contains(&size) => size.into(),
                    None => fresh(result, axis),
                };
                Type::new(dtype, shape.into_iter().enumerate().map(dim))
            });
        Ok(types.collect())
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
