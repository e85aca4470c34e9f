//! A node as its lowering sees it: checked access to inputs and attributes.
//!
//! Every access is recorded. An input or attribute that the lowering never asked for is an error,
//! so that what a later opset adds to an operator cannot be silently ignored.

use std::cell::Cell;
use std::rc::Rc;

use schwann_ir::ops::BindDims;
use schwann_ir::{Builder, DType, Dim, Expr, MAX_SIZE, Op, Tensor};

use crate::error::{Outcome, ensure};
use crate::proto::{AttributeProto, AttributeType, GraphProto, NodeProto};
use crate::scope::Scope;

/// One node that is being lowered.
pub struct Node<'n, 'g> {
    pub proto: &'n NodeProto,
    pub opset: i64,
    pub scope: &'n Scope<'n, 'g>,
    pub builder: &'g Builder,
    inputs: Vec<Option<Expr<'g>>>,
    input_is_read: Vec<Cell<bool>>,
    attribute_is_read: Rc<[Cell<bool>]>,
}

impl<'n, 'g> Node<'n, 'g> {
    pub fn new(scope: &'n Scope<'n, 'g>, proto: &'n NodeProto, opset: i64) -> Outcome<Self> {
        let inputs = proto
            .input
            .iter()
            .map(|name| (!name.is_empty()).then(|| scope.get(name)).transpose());
        Ok(Self {
            proto,
            opset,
            scope,
            builder: scope.builder,
            inputs: inputs.collect::<Outcome<_>>()?,
            input_is_read: proto
                .input
                .iter()
                .map(|name| Cell::new(name.is_empty()))
                .collect(),
            attribute_is_read: proto.attribute.iter().map(|_| Cell::new(false)).collect(),
        })
    }

    /// The same node with other inputs, for an operator that wraps another and shares its
    /// attributes.
    pub fn with_inputs(&self, inputs: Vec<Option<Expr<'g>>>) -> Self {
        let input_is_read = vec![Cell::new(false); inputs.len()];
        Self {
            inputs,
            input_is_read,
            attribute_is_read: Rc::clone(&self.attribute_is_read),
            ..*self
        }
    }

    pub fn expect_all_read(&self) -> Outcome<()> {
        for (index, is_read) in self.input_is_read.iter().enumerate() {
            ensure!(
                is_read.get(),
                "input {index} (`{}`) is not supported",
                self.proto.input[index]
            );
        }
        for (attribute, is_read) in self.proto.attribute.iter().zip(&*self.attribute_is_read) {
            ensure!(
                is_read.get(),
                "attribute `{}` is not supported",
                attribute.name
            );
        }
        Ok(())
    }

    /// A table that comes from its attributes. A large one becomes a weight.
    pub fn table(&self, role: &str, values: Tensor) -> Expr<'g> {
        self.scope.shared.store.borrow_mut().weights.define(
            self.builder,
            &format!("{}.{role}", self.proto.label()),
            values,
        )
    }

    /// A new symbol for a size of one of its outputs that depends on data.
    pub fn fresh_size(&self, output: usize, axis: usize) -> Dim {
        let name = self.proto.output.get(output).unwrap_or(&self.proto.op_type);
        self.scope
            .shared
            .symbols
            .fresh(&format!("{name}.{axis}"))
            .into()
    }
}

/// Inputs.
impl<'g> Node<'_, 'g> {
    pub fn optional_input(&self, index: usize) -> Option<Expr<'g>> {
        self.input_is_read.get(index)?.set(true);
        self.inputs[index]
    }

    pub fn input(&self, index: usize) -> Outcome<Expr<'g>> {
        self.optional_input(index)
            .ok_or_else(|| format!("input {index} is missing"))
    }

    /// The inputs of an operator that takes one or more.
    pub fn all_inputs(&self) -> Outcome<Vec<Expr<'g>>> {
        (0..self.inputs.len().max(1))
            .map(|index| self.input(index))
            .collect()
    }

    /// The elements of an integer input, if they follow from the sizes alone.
    pub fn known_sizes(&self, index: usize) -> Outcome<Option<Vec<Dim>>> {
        let input = self.input(index)?;
        ensure!(
            !input.dtype().is_float(),
            "input {index} must hold integers, not {}",
            input.dtype()
        );
        if input.ty().count().is(0) {
            return Ok(Some(Vec::new()));
        }
        let stored = || {
            let values = self
                .scope
                .shared
                .store
                .borrow()
                .weights
                .value_of(input)?
                .ints();
            values
                .into_iter()
                .map(|value| i64::try_from(value).ok().map(Dim::from))
                .collect()
        };
        Ok(input.as_sizes().or_else(stored))
    }

    /// The elements of an input that holds sizes. Those that depend on data are bound to new
    /// symbols at run time, and cannot be negative.
    pub fn sizes(&self, index: usize) -> Outcome<Vec<Dim>> {
        self.known_sizes(index)?
            .map_or_else(|| self.bind_dims(self.input(index)?), Ok)
    }

    /// The elements of an input as symbolic dims of either sign.
    pub fn offsets(&self, index: usize) -> Outcome<Vec<Dim>> {
        self.known_sizes(index)?
            .map_or_else(|| self.bind_signed_dims(self.input(index)?), Ok)
    }

    /// Sizes that equal the elements of `values`: new symbols, where they depend on data.
    pub fn bind_dims(&self, values: Expr<'g>) -> Outcome<Vec<Dim>> {
        let count = crate::ops::length(values)?;
        let known = known_entries(values);
        let mut sizes = Vec::new();
        let mut unknown_entries = Vec::new();
        let mut symbols = Vec::new();
        for entry in 0..count {
            if let Some(Some(size)) = known.get(entry) {
                sizes.push(size.clone());
                continue;
            }
            let symbol = self.fresh_size(0, entry);
            unknown_entries.push(Dim::from(entry));
            symbols.push(symbol.clone());
            sizes.push(symbol);
        }
        if !symbols.is_empty() {
            let indices = self.builder.sizes(&unknown_entries);
            let unknown = values
                .reshape(&[count.into()])
                .cast(DType::I64)
                .gather(0, indices);
            self.builder
                .apply_all(BindDims { sizes: symbols }, &[unknown]);
        }
        Ok(sizes)
    }

    /// The dim that equals the one element of `value`: a new symbol, if it depends on data.
    pub fn bind_dim(&self, value: Expr<'g>) -> Outcome<Dim> {
        Ok(self
            .bind_dims(value.reshape(&[Dim::ONE]))?
            .pop()
            .unwrap_or_default())
    }

    /// Dims of either sign that equal the elements of `values`, clamped to [`MAX_SIZE`].
    pub fn bind_signed_dims(&self, values: Expr<'g>) -> Outcome<Vec<Dim>> {
        let known = known_entries(values);
        let values = values.reshape(&[values.ty().count()]).cast(DType::I64);
        let values = values
            .max(values.scalar(-MAX_SIZE as f64))
            .min(values.scalar(MAX_SIZE as f64));
        let parts = self.bind_dims(
            self.builder
                .concat(&[values, -values], 0)
                .max(values.scalar(0.0)),
        )?;
        let (positive, negative) = parts.split_at(parts.len() / 2);
        let entry = |entry: usize| {
            known
                .get(entry)
                .cloned()
                .flatten()
                .unwrap_or_else(|| &positive[entry] - &negative[entry])
        };
        Ok((0..positive.len()).map(entry).collect())
    }

    /// The elements of an input, if they are constant.
    pub fn known_constants(&self, index: usize) -> Outcome<Option<Vec<i64>>> {
        Ok(self
            .known_sizes(index)?
            .and_then(|sizes| sizes.iter().map(Dim::as_const).collect()))
    }

    /// The elements of an input that has to be constant.
    pub fn constants(&self, index: usize) -> Outcome<Vec<i64>> {
        self.known_constants(index)?
            .ok_or_else(|| self.not_static(index))
    }

    /// The input, if it is present and its elements are not constant.
    pub fn varying_input(&self, index: usize) -> Outcome<Option<Expr<'g>>> {
        let Some(input) = self.optional_input(index) else {
            return Ok(None);
        };
        Ok(self.known_constants(index)?.is_none().then_some(input))
    }

    /// The elements of an input that has to be constant if it is present.
    pub fn optional_constants(&self, index: usize) -> Outcome<Option<Vec<i64>>> {
        self.optional_input(index)
            .map(|_| self.constants(index))
            .transpose()
    }

    /// Numbers that are the attribute `name` in older opsets and an input in newer ones.
    pub fn sizes_either_way(&self, name: &str, index: usize) -> Outcome<Option<Vec<Dim>>> {
        match self.ints(name)? {
            Some(values) => Ok(Some(values.iter().map(|&value| value.into()).collect())),
            None => self
                .optional_input(index)
                .map(|_| self.offsets(index))
                .transpose(),
        }
    }

    /// The attribute `axes` of older opsets, or the input that replaced it.
    pub fn axes_either_way(&self, index: usize) -> Outcome<Option<Vec<i64>>> {
        self.ints("axes")?.map_or_else(
            || self.optional_constants(index),
            |axes| Ok(Some(axes.to_vec())),
        )
    }

    /// The message for an input whose elements the lowering needs and cannot know.
    pub fn not_static(&self, index: usize) -> String {
        let name = &self.proto.input[index];
        format!(
            "input {index} (`{name}`) depends on data at run time, which is not supported yet; make it a constant"
        )
    }
}

/// Attributes.
impl<'n> Node<'n, '_> {
    /// Accepts attributes that have no bearing on the result.
    pub fn allow(&self, names: &[&str]) {
        for (attribute, is_read) in self.proto.attribute.iter().zip(&*self.attribute_is_read) {
            is_read.set(is_read.get() || names.contains(&attribute.name.as_str()));
        }
    }

    pub fn attribute(
        &self,
        name: &str,
        expected: AttributeType,
    ) -> Outcome<Option<&'n AttributeProto>> {
        let Some(index) = self
            .proto
            .attribute
            .iter()
            .position(|attribute| attribute.name == name)
        else {
            return Ok(None);
        };
        self.attribute_is_read[index].set(true);
        let attribute = &self.proto.attribute[index];
        ensure!(
            attribute.r#type() == expected,
            "attribute `{name}` must be of type {expected:?}"
        );
        Ok(Some(attribute))
    }

    pub fn optional_int(&self, name: &str) -> Outcome<Option<i64>> {
        Ok(self
            .attribute(name, AttributeType::Int)?
            .map(|attribute| attribute.i))
    }

    pub fn required_int(&self, name: &str) -> Outcome<i64> {
        self.optional_int(name)?.ok_or_else(|| missing(name))
    }

    pub fn int(&self, name: &str, default: i64) -> Outcome<i64> {
        Ok(self.optional_int(name)?.unwrap_or(default))
    }

    pub fn flag(&self, name: &str, default: bool) -> Outcome<bool> {
        Ok(self.int(name, default.into())? != 0)
    }

    pub fn ints(&self, name: &str) -> Outcome<Option<&'n [i64]>> {
        Ok(self
            .attribute(name, AttributeType::Ints)?
            .map(|attribute| &attribute.ints[..]))
    }

    pub fn required_ints(&self, name: &str) -> Outcome<&'n [i64]> {
        self.ints(name)?.ok_or_else(|| missing(name))
    }

    pub fn floats(&self, name: &str) -> Outcome<Option<&'n [f32]>> {
        Ok(self
            .attribute(name, AttributeType::Floats)?
            .map(|attribute| &attribute.floats[..]))
    }

    pub fn optional_float(&self, name: &str) -> Outcome<Option<f64>> {
        Ok(self
            .attribute(name, AttributeType::Float)?
            .map(|attribute| attribute.f.into()))
    }

    pub fn float(&self, name: &str, default: f32) -> Outcome<f64> {
        Ok(self.optional_float(name)?.unwrap_or(default.into()))
    }

    /// The meaning of a string attribute. The first choice is its default.
    pub fn choice<T: Copy>(&self, name: &str, choices: &[(&str, T)]) -> Outcome<T> {
        Ok(self.optional_choice(name, choices)?.unwrap_or(choices[0].1))
    }

    pub fn required_choice<T: Copy>(&self, name: &str, choices: &[(&str, T)]) -> Outcome<T> {
        self.optional_choice(name, choices)?
            .ok_or_else(|| missing(name))
    }

    pub fn optional_choice<T: Copy>(
        &self,
        name: &str,
        choices: &[(&str, T)],
    ) -> Outcome<Option<T>> {
        let Some(attribute) = self.attribute(name, AttributeType::String)? else {
            return Ok(None);
        };
        let chosen = choices
            .iter()
            .find(|(word, _)| word.as_bytes() == attribute.s)
            .map(|&(_, meaning)| Some(meaning));
        chosen.ok_or_else(|| {
            format!(
                "{name} `{}` is not supported",
                String::from_utf8_lossy(&attribute.s)
            )
        })
    }

    pub fn tensor(&self, name: &str) -> Outcome<Option<Tensor>> {
        let Some(attribute) = self.attribute(name, AttributeType::Tensor)? else {
            return Ok(None);
        };
        let proto = attribute.t.as_ref().ok_or_else(|| missing(name))?;
        self.scope.shared.store.borrow_mut().read(proto).map(Some)
    }

    pub fn graph(&self, name: &str) -> Outcome<&'n GraphProto> {
        let attribute = self.attribute(name, AttributeType::Graph)?;
        attribute
            .and_then(|attribute| attribute.g.as_deref())
            .ok_or_else(|| missing(name))
    }
}

/// For each element of a short integer vector, its size if that is known. Shapes are often joined
/// from parts of which only one depends on data. Empty if the vector is not short.
pub fn known_entries(vector: Expr) -> Vec<Option<Dim>> {
    let own = |part: Expr| match part.as_sizes() {
        Some(sizes) => sizes.into_iter().map(Some).collect(),
        None => vec![None; crate::ops::length(part).unwrap_or(0)],
    };
    match vector.definition() {
        Some((Op::Concat(_), parts))
            if vector.rank() == 1 && crate::ops::length(vector).is_ok() =>
        {
            parts.into_iter().flat_map(own).collect()
        }
        _ => own(vector),
    }
}

/// The message for a required attribute that is absent.
pub fn missing(name: &str) -> String {
    format!("attribute `{name}` is missing")
}
