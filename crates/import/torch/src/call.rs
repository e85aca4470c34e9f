//! A node as its lowering sees it: checked access to the arguments, by the names of the operator's
//! schema.
//!
//! An argument that the lowering never asked for is an error unless it has its default, so that
//! what a later PyTorch adds to an operator cannot be silently ignored.

use std::cell::Cell;

use schwann_decompose::random::RandomSource;
use schwann_decompose::symbols::Symbols;
use schwann_decompose::{Outcome, axes, ensure};
use schwann_ir::{Builder, DType, Dim, Expr, MAX_SIZE, Type};

use crate::program::{Node, Value};
use crate::scope::Scope;

pub struct Call<'n, 'g> {
    node: &'n Node,
    scope: &'n Scope<'g>,
    pub builder: &'g Builder,
    /// The declared types of the results; at least one.
    results: Vec<Type>,
    is_read: Vec<Cell<bool>>,
}

impl<'n, 'g> Call<'n, 'g> {
    pub fn new(scope: &'n Scope<'g>, node: &'n Node) -> Outcome<Self> {
        let results: Vec<Type> = node
            .results
            .iter()
            .map(|result| result.ty())
            .collect::<Outcome<_>>()?;
        ensure!(!results.is_empty(), "it has no results");
        let is_read = node
            .arguments
            .iter()
            .map(|argument| Cell::new(argument.is_default))
            .collect();
        Ok(Self {
            node,
            scope,
            builder: scope.builder,
            results,
            is_read,
        })
    }

    /// The types of the results, if no argument was overlooked.
    pub fn finish(self) -> Outcome<Vec<Type>> {
        for (argument, is_read) in self.node.arguments.iter().zip(&self.is_read) {
            ensure!(
                is_read.get(),
                "its argument `{}` is not supported",
                argument.name
            );
        }
        Ok(self.results)
    }

    pub fn symbols(&self) -> &'g Symbols {
        self.scope.symbols
    }

    pub fn draws(&self) -> Outcome<&'n RandomSource<'g>> {
        self.scope
            .draws
            .as_ref()
            .ok_or_else(|| "it must draw from PyTorch's generator".into())
    }

    /// Accepts arguments whose whole effect shows in the result's type, or that have none on the
    /// result.
    pub fn allow(&self, names: &[&str]) {
        for name in names.iter() {
            _ = self.optional(name);
        }
    }

    /// Whether this overload has the argument, and it is not `None`.
    pub fn has(&self, name: &str) -> bool {
        self.optional(name).is_some()
    }

    fn optional(&self, name: &str) -> Option<&'n Value> {
        let position = self
            .node
            .arguments
            .iter()
            .position(|argument| argument.name == name)?;
        self.is_read[position].set(true);
        Some(&self.node.arguments[position].value).filter(|value| !matches!(value, Value::None))
    }

    /// What `read` makes of an argument that may be `None`.
    pub fn if_given<T>(
        &self,
        name: &str,
        read: impl FnOnce(&Self, &str) -> Outcome<T>,
    ) -> Outcome<Option<T>> {
        self.has(name).then(|| read(self, name)).transpose()
    }

    fn read<T>(
        &self,
        name: &str,
        expected: &str,
        convert: impl FnOnce(&'n Value) -> Option<T>,
    ) -> Outcome<T> {
        self.optional(name)
            .and_then(convert)
            .ok_or_else(|| format!("its argument `{name}` must be {expected}"))
    }

    /// A single value counts as a list of one.
    fn list<T>(
        &self,
        name: &str,
        expected: &str,
        convert: impl Fn(&'n Value) -> Option<T>,
    ) -> Outcome<Vec<T>> {
        self.read(name, expected, |value| match value {
            Value::List(items) => items.iter().map(convert).collect(),
            single => Some(vec![convert(single)?]),
        })
    }
}

/// The results.
impl<'g> Call<'_, 'g> {
    pub fn results(&self) -> &[Type] {
        &self.results
    }

    /// The shape of the first result.
    pub fn shape(&self) -> &[Dim] {
        &self.results[0].shape
    }

    pub fn dim(&self, axis: usize) -> Outcome<Dim> {
        self.shape()
            .get(axis)
            .cloned()
            .ok_or_else(|| format!("its result has no axis {axis}"))
    }

    pub fn dtype(&self) -> DType {
        self.results[0].dtype
    }

    /// The element type to compute the result in. As in PyTorch, 16-bit floats are rounded once;
    /// and booleans have no arithmetic.
    pub fn arithmetic(&self) -> DType {
        match self.dtype() {
            DType::Bool => DType::I64,
            narrow if narrow.is_float() && narrow.size() < 4 => DType::F32,
            dtype => dtype,
        }
    }
}

/// Tensors.
impl<'g> Call<'_, 'g> {
    fn as_tensor(&self, value: &Value) -> Option<Expr<'g>> {
        let Value::Tensor(name) = value else {
            return None;
        };
        self.scope.get(name).ok()
    }

    pub fn tensor(&self, name: &str) -> Outcome<Expr<'g>> {
        self.read(name, "a tensor", |value| self.as_tensor(value))
    }

    pub fn tensors(&self, name: &str) -> Outcome<Vec<Expr<'g>>> {
        self.list(name, "tensors", |value| self.as_tensor(value))
    }

    pub fn optional_tensors(&self, name: &str) -> Outcome<Vec<Option<Expr<'g>>>> {
        self.list(name, "tensors", |value| match value {
            Value::None => Some(None),
            value => self.as_tensor(value).map(Some),
        })
    }

    /// A tensor in its own type, or a number in the widest of its kind.
    pub fn value(&self, name: &str) -> Outcome<Expr<'g>> {
        self.read(name, "a tensor or a number", |value| match value {
            Value::Bool(flag) => Some(self.builder.scalar(DType::Bool, f64::from(*flag))),
            Value::Size(size) => Some(self.builder.size(&size.dim())),
            Value::Float(text) => Some(self.builder.scalar(DType::F64, text.parse().ok()?)),
            value => self.as_tensor(value),
        })
    }

    /// A tensor or a number, in the type of the [arithmetic](Self::arithmetic).
    pub fn operand(&self, name: &str) -> Outcome<Expr<'g>> {
        Ok(self.value(name)?.cast(self.arithmetic()))
    }

    /// A tensor or a number, in the type of the result.
    pub fn stored(&self, name: &str) -> Outcome<Expr<'g>> {
        let value = self.value(name)?;
        // A float beyond the range of a narrow integer wraps around in PyTorch, where a cast would
        // saturate.
        let wraps =
            value.dtype().is_float() && matches!(self.dtype(), DType::U8 | DType::I8 | DType::I16);
        Ok(if wraps { value.cast(DType::I32) } else { value }.cast(self.dtype()))
    }

    pub fn is_tensor(&self, name: &str) -> bool {
        matches!(self.optional(name), Some(Value::Tensor(_)))
    }
}

/// Numbers and words.
impl<'n> Call<'n, '_> {
    pub fn size(&self, name: &str) -> Outcome<Dim> {
        self.read(name, "an integer", as_size)
    }

    pub fn sizes(&self, name: &str) -> Outcome<Vec<Dim>> {
        self.list(name, "integers", as_size)
    }

    pub fn int(&self, name: &str) -> Outcome<i64> {
        self.read(name, "a fixed integer", |value| as_size(value)?.as_const())
    }

    pub fn ints(&self, name: &str) -> Outcome<Vec<i64>> {
        self.list(name, "fixed integers", |value| as_size(value)?.as_const())
    }

    /// One number of `least` or more for each of `count` axes. A single one stands for all.
    pub fn for_each_axis(&self, name: &str, count: usize, least: i64) -> Outcome<Vec<usize>> {
        let given = self.ints(name)?;
        let all = if given.len() == 1 {
            given.repeat(count)
        } else {
            given
        };
        let is_valid =
            all.len() == count && all.iter().all(|value| (least..=MAX_SIZE).contains(value));
        ensure!(
            is_valid,
            "its argument `{name}` must be {count} numbers from {least} to {MAX_SIZE}"
        );
        Ok(all.into_iter().map(|value| value as usize).collect())
    }

    /// One axis of `x`.
    pub fn axis(&self, name: &str, x: Expr<'_>) -> Outcome<usize> {
        axes::resolve(self.int(name)?, x.rank())
    }

    pub fn float(&self, name: &str) -> Outcome<f64> {
        self.read(name, "a fixed number", as_float)
    }

    pub fn floats(&self, name: &str) -> Outcome<Vec<f64>> {
        self.list(name, "fixed numbers", as_float)
    }

    pub fn word(&self, name: &str) -> Outcome<&'n str> {
        self.read(name, "a word", |value| {
            if let Value::Text(word) = value {
                Some(word.as_str())
            } else {
                None
            }
        })
    }

    /// False if this overload lacks it.
    pub fn flag(&self, name: &str) -> bool {
        matches!(self.optional(name), Some(Value::Bool(true)))
    }

    /// The meaning of a word.
    pub fn choice<T: Copy>(&self, name: &str, choices: &[(&str, T)]) -> Outcome<T> {
        let word = self.word(name)?;
        let chosen = choices
            .iter()
            .find(|(own, _)| *own == word)
            .map(|&(_, meaning)| meaning);
        chosen.ok_or_else(|| format!("{name} `{word}` is not supported"))
    }
}

fn as_size(value: &Value) -> Option<Dim> {
    if let Value::Size(size) = value {
        Some(size.dim())
    } else {
        None
    }
}

fn as_float(value: &Value) -> Option<f64> {
    match value {
        Value::Float(text) => text.parse().ok(),
        Value::Bool(flag) => Some(f64::from(*flag)),
        value => Some(as_size(value)?.as_const()? as f64),
    }
}
