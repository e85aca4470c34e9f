//! The reference evaluator: slow, plain, and the definition of what a graph means.

use std::collections::BTreeMap;

use crate::ops::{Class, Composite, Context};
use crate::{Builder, Graph, Name, Node, Op, Sizes, Tensor, Type};

/// A value at run time.
#[derive(Clone, Debug, PartialEq)]
pub enum Datum {
    /// A tensor.
    Tensor(Tensor),
    /// The contents of a sequence, or of an optional, which holds at most one.
    Container(Vec<Tensor>),
}

impl Datum {
    /// The tensor that this is.
    pub fn tensor(&self) -> Result<&Tensor, EvalError> {
        match self {
            Self::Tensor(tensor) => Ok(tensor),
            Self::Container(_) => Err(EvalError::WrongValue(
                "expected a tensor, found a container".into(),
            )),
        }
    }

    /// Whether any element is NaN.
    pub fn has_nan(&self) -> bool {
        self.contents().iter().any(Tensor::has_nan)
    }

    pub(crate) fn contents(&self) -> &[Tensor] {
        match self {
            Self::Tensor(tensor) => std::slice::from_ref(tensor),
            Self::Container(tensors) => tensors,
        }
    }

    /// Checks this against `ty`, binding the symbols that `ty` introduces.
    pub fn unify(&self, ty: &Type, sizes: &mut Sizes) -> Result<(), EvalError> {
        let mut fits = |tensor: &Tensor| match ty.container {
            None => sizes.unify(&ty.shape, tensor.shape()),
            Some(_) => tensor.shape().len() == ty.rank(),
        };
        let is_container = matches!(self, Self::Container(_));
        if is_container == ty.container.is_some()
            && self
                .contents()
                .iter()
                .all(|t| t.dtype() == ty.dtype && fits(t))
        {
            return Ok(());
        }
        let found = self
            .contents()
            .first()
            .map_or("an empty container".into(), |tensor| {
                tensor.ty().to_string()
            });
        Err(EvalError::WrongValue(format!(
            "expected {ty}, found {found}"
        )))
    }
}

/// Why a graph has no result for the given inputs.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum EvalError {
    /// A requirement does not hold.
    #[error("the sizes do not fit: {0}")]
    SizeMismatch(String),
    /// A size is negative, or the tensor could not be addressed.
    #[error("a tensor of type {0} would have a negative or absurdly large size")]
    ImpossibleShape(String),
    /// An index lies outside its axis.
    #[error(
        "{} is out of range for an axis of size {size}",
        if *index == i64::MIN { "a negative index".into() } else { format!("index {index}") }
    )]
    IndexOutOfRange {
        /// The index. Where negative ones do not count from the end, a graph replaces them by
        /// `i64::MIN`.
        index: i64,
        /// The size of the axis.
        size: usize,
    },
    /// An integer is divided by zero.
    #[error("an integer is divided by zero")]
    DivisionByZero,
    /// A `param` has no value.
    #[error("weight `{0}` is missing")]
    MissingWeight(Name),
    /// A value does not have its declared type, or is outside what an operator accepts.
    #[error("{0}")]
    WrongValue(String),
    /// Memory could not be allocated.
    #[error("cannot allocate {0} bytes of memory; use smaller inputs")]
    OutOfMemory(usize),
    /// A custom operator failed.
    #[error("operator `{name}` failed: {problem}")]
    Custom {
        /// The operator.
        name: Name,
        /// The operator's own message.
        problem: String,
    },
    /// Another error, with the node of the source model at which it arose.
    #[error("at node `{origin}`: {error}")]
    At {
        /// The node.
        origin: Name,
        /// The error.
        error: Box<EvalError>,
    },
}

impl EvalError {
    /// Attributes the error to a source node, unless it names one already.
    pub fn at(self, origin: &Name) -> Self {
        match self {
            Self::At { .. } => self,
            _ if origin.is_empty() => self,
            _ => Self::At {
                origin: origin.clone(),
                error: Box::new(self),
            },
        }
    }
}

/// Where the values of `param` nodes come from.
pub trait Weights {
    /// The weight of this name.
    fn weight(&self, name: &Name) -> Result<Tensor, EvalError>;
}

impl Weights for BTreeMap<Name, Tensor> {
    fn weight(&self, name: &Name) -> Result<Tensor, EvalError> {
        self.get(name)
            .cloned()
            .ok_or_else(|| EvalError::MissingWeight(name.clone()))
    }
}

/// The outputs of `graph` for `inputs`. `sizes` holds the symbols that are bound outside the graph.
pub fn evaluate(
    graph: &Graph,
    inputs: &[Datum],
    sizes: &Sizes,
    weights: &dyn Weights,
) -> Result<Vec<Datum>, EvalError> {
    if inputs.len() != graph.inputs().len() {
        return Err(EvalError::WrongValue(format!(
            "expected {} inputs, found {}",
            graph.inputs().len(),
            inputs.len()
        )));
    }
    let mut sizes = sizes.clone();
    let mut values = vec![Datum::Container(Vec::new()); graph.value_count()];
    for (port, input) in graph.inputs().iter().zip(inputs) {
        input.unify(graph.ty(port.value), &mut sizes)?;
        values[port.value.index()] = input.clone();
    }
    for node in graph.nodes() {
        let operands: Vec<Datum> = node
            .operands
            .iter()
            .map(|operand| values[operand.index()].clone())
            .collect();
        let results = evaluate_node(graph, node, &operands, &mut sizes, weights)?;
        for (value, result) in node.results.iter().zip(results) {
            values[value.index()] = result;
        }
    }
    Ok(graph
        .outputs()
        .iter()
        .map(|port| values[port.value.index()].clone())
        .collect())
}

/// The results of one node of `graph`. Sizes that depend on data are added to `sizes`.
pub fn evaluate_node(
    graph: &Graph,
    node: &Node,
    operands: &[Datum],
    sizes: &mut Sizes,
    weights: &dyn Weights,
) -> Result<Vec<Datum>, EvalError> {
    graph
        .requirements_of(node)
        .iter()
        .try_for_each(|requirement| requirement.check(sizes, &node.origin))?;
    let types: Vec<&Type> = node
        .results
        .iter()
        .map(|&result| graph.ty(result))
        .collect();
    evaluate_op(&node.op, operands, &types, sizes, weights).map_err(|error| error.at(&node.origin))
}

/// Applies `op`, whose requirements hold.
pub(crate) fn evaluate_op(
    op: &Op,
    operands: &[Datum],
    types: &[&Type],
    sizes: &mut Sizes,
    weights: &dyn Weights,
) -> Result<Vec<Datum>, EvalError> {
    let tensors = || {
        operands
            .iter()
            .map(Datum::tensor)
            .collect::<Result<Vec<_>, _>>()
    };
    let results = match op.class() {
        Class::Primitive(op) => {
            let context = Context {
                dtype: types[0].dtype,
                shape: types[0].eval_shape(sizes)?,
                sizes,
                weights,
            };
            vec![Datum::Tensor(op.eval(&tensors()?, &context)?)]
        }
        Class::Composite(op) => evaluate(&expansion(op, &tensors()?)?, operands, sizes, weights)?,
        Class::Dynamic(op) => op.eval(operands, &mut |region, inputs| {
            evaluate(op.regions()[region], inputs, sizes, weights)
        })?,
    };
    results
        .iter()
        .zip(types)
        .try_for_each(|(result, ty)| result.unify(ty, sizes))?;
    Ok(results)
}

fn expansion(op: &dyn Composite, operands: &[&Tensor]) -> Result<Graph, EvalError> {
    let builder = Builder::new();
    let inputs: Vec<_> = operands
        .iter()
        .map(|operand| builder.input("operand", operand.ty()))
        .collect();
    builder.output("result", op.expand(&inputs));
    builder
        .finish()
        .map_err(|error| EvalError::SizeMismatch(error.0))
}
