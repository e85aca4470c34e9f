//! A graph as `python/schwann/torch/_program.py` writes it. The two ship together, so this is no
//! stored format.

use std::collections::HashMap;

use schwann_decompose::Outcome;
use schwann_ir::{DType, Dim, Type};
use serde::Deserialize;

use crate::ImportError;

#[derive(Deserialize)]
pub struct Program {
    /// The type of every tensor, by its name.
    types: HashMap<String, Declared>,
    pub inputs: Vec<Input>,
    /// The weights that may change, each with the type that it is stored in.
    pub variables: Vec<(String, Declared)>,
    /// Whether it takes a key for random numbers, as a last input.
    pub draws: bool,
    pub nodes: Vec<Node>,
    pub outputs: Vec<Output>,
    /// The results of the nodes that are assertions.
    pub assertions: Vec<String>,
    /// What the sizes must satisfy, beyond the limits of the axes.
    pub conditions: Vec<Condition>,
}

#[derive(Deserialize)]
pub struct Output {
    pub name: String,
    pub value: String,
    /// The axes of the value in the order in which the output has them, unless that is their own.
    pub order: Option<Vec<usize>>,
}

#[derive(Deserialize)]
pub struct Condition {
    /// A size that is positive where the condition holds.
    pub margin: Size,
    pub message: String,
}

#[derive(Deserialize)]
pub struct Declared {
    dtype: String,
    shape: Vec<Size>,
}

#[derive(Deserialize)]
pub struct Input {
    pub name: String,
    /// Its sizes as plain numbers and symbols. Its declared type holds the expressions that they
    /// must equal.
    pub shape: Vec<Size>,
    /// Its axes in the order in which they are passed, unless that is their own.
    pub order: Option<Vec<usize>>,
}

#[derive(Deserialize)]
pub struct Node {
    /// With its overload, as in `aten.add.Tensor`.
    pub operator: String,
    /// The layer that it belongs to.
    pub origin: String,
    pub arguments: Vec<Argument>,
    pub results: Vec<Declared>,
    /// The names of the results that are used, by their positions.
    pub names: Vec<(usize, String)>,
}

#[derive(Deserialize)]
pub struct Argument {
    pub name: String,
    pub value: Value,
    pub is_default: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Value {
    None,
    Bool(bool),
    Size(Size),
    /// As text, since JSON has no infinities.
    Float(String),
    Text(String),
    Tensor(String),
    List(Vec<Value>),
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Size {
    Int(i64),
    Symbol(String),
    Sum(Vec<Size>),
    Product(Vec<Size>),
    /// Rounded down.
    Quotient(Box<[Size; 2]>),
    Min(Box<[Size; 2]>),
    Max(Box<[Size; 2]>),
}

impl Program {
    pub fn parse(text: &str) -> Result<Self, ImportError> {
        serde_json::from_str(text).map_err(|error| ImportError(error.to_string()))
    }

    pub fn type_of(&self, name: &str) -> Outcome<Type> {
        self.types
            .get(name)
            .ok_or_else(|| format!("`{name}` has no type"))?
            .ty()
    }
}

impl Declared {
    pub fn ty(&self) -> Outcome<Type> {
        let dtype = DType::from_name(&self.dtype)
            .ok_or_else(|| format!("{} is not supported", self.dtype))?;
        Ok(Type::new(dtype, self.shape.iter().map(Size::dim)))
    }
}

impl Value {
    /// The names of the tensors in this value.
    pub fn tensors(&self) -> Vec<&str> {
        match self {
            Self::Tensor(name) => vec![name],
            Self::List(items) => items.iter().flat_map(Self::tensors).collect(),
            _ => Vec::new(),
        }
    }
}

impl Size {
    pub fn dim(&self) -> Dim {
        match self {
            Self::Int(value) => (*value).into(),
            Self::Symbol(name) => Dim::symbol(name),
            Self::Sum(terms) => terms.iter().fold(Dim::ZERO, |sum, term| sum + term.dim()),
            Self::Product(factors) => factors
                .iter()
                .fold(Dim::ONE, |product, factor| product * factor.dim()),
            Self::Quotient(pair) => pair[0].dim().floor_div(&pair[1].dim()),
            Self::Min(pair) => pair[0].dim().smaller(&pair[1].dim()),
            Self::Max(pair) => pair[0].dim().larger(&pair[1].dim()),
        }
    }
}
