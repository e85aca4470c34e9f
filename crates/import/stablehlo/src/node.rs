//! An operation as its lowering sees it. It notes which attributes were read, so that none is
//! silently ignored.

use std::cell::RefCell;

use schwann_ir::ops::BindDims;
use schwann_ir::{Builder, DType, Dim, Expr, List, MAX_RANK, MAX_SIZE};

use crate::error::{Outcome, ensure};
use crate::scope::{Body, Scope, Shared};
use crate::syntax::{Attribute, Declared, Operation, lookup};

/// Attributes that are ignored: they only permit a faster or less exact result, or describe a
/// calling convention.
const HINTS: [&str; 14] = [
    "api_version",
    "has_side_effect",
    "indices_are_sorted",
    "is_stable",
    "known_expanding_dimensions",
    "known_nonexpanding_dimensions",
    "no_inline",
    "precision_config",
    "result_accuracy",
    "sharding",
    "unique_indices",
    "version",
    "result_layout",
    "xla_shape",
];

pub struct Node<'n, 'g> {
    pub operation: &'n Operation<'n>,
    pub operands: Vec<Expr<'g>>,
    pub builder: &'g Builder,
    pub shared: &'n Shared<'n>,
    /// One for each region.
    pub bodies: Vec<Body<'n, 'g>>,
    read: RefCell<Vec<&'static str>>,
}

impl<'n, 'g> Node<'n, 'g> {
    pub fn new(scope: &Scope<'n, 'g>, operation: &'n Operation<'n>) -> Outcome<Self> {
        Ok(Self {
            operation,
            operands: scope.get_all(&operation.operands)?,
            builder: scope.builder,
            shared: scope.shared,
            bodies: operation
                .regions
                .iter()
                .map(|block| Body::of_region(scope, block))
                .collect::<Outcome<_>>()?,
            read: RefCell::default(),
        })
    }

    /// Makes this operation the origin of the next IR nodes.
    pub fn set_origin(&self) {
        let name = self
            .shared
            .program
            .name_at(&self.operation.location)
            .unwrap_or(self.operation.name);
        self.builder
            .set_origin(format!("{name}:{}", self.operation.line));
    }

    pub fn exactly<const N: usize>(&self) -> Outcome<[Expr<'g>; N]> {
        let count = self.operands.len();
        Ok(self.operands[..]
            .try_into()
            .map_err(|_| format!("expected {N} operands, found {count}"))?)
    }

    pub fn regions<const N: usize>(&self) -> Outcome<&[Body<'n, 'g>; N]> {
        let count = self.bodies.len();
        Ok(self.bodies[..]
            .try_into()
            .map_err(|_| format!("expected {N} regions, found {count}"))?)
    }

    /// The declared type of the first result.
    pub fn result(&self) -> Outcome<&'n Declared> {
        Ok(self
            .operation
            .result_types
            .first()
            .ok_or("it has no result")?)
    }

    pub fn static_shape(&self) -> Outcome<Vec<Dim>> {
        let shape = self
            .result()?
            .static_shape()
            .ok_or("its result must have a fixed shape")?;
        Ok(shape.into_iter().map(Dim::from).collect())
    }

    /// The elements of an integer vector as sizes. Those that depend on data are bound to new
    /// symbols in each run.
    pub fn bind_dims(&self, vector: Expr<'g>) -> Outcome<Vec<Dim>> {
        if let Some(sizes) = vector.as_sizes() {
            return Ok(sizes);
        }
        let count = vector
            .ty()
            .count()
            .as_size()
            .filter(|&count| count <= MAX_RANK && vector.dtype().is_integer());
        let count = count.ok_or_else(|| format!("{} cannot be a list of sizes", vector.ty()))?;
        let sizes: Vec<Dim> = (0..count)
            .map(|_| self.shared.symbols.fresh_size("measured"))
            .collect();
        self.builder.apply_all(
            BindDims {
                sizes: sizes.clone(),
            },
            &[vector.cast(DType::I64).reshape(&[count.into()])],
        );
        Ok(sizes)
    }

    /// The shape of the result, whose free sizes are in `vector`.
    pub fn dynamic_shape(&self, vector: Expr<'g>) -> Outcome<Vec<Dim>> {
        let declared = &self.result()?.shape;
        let sizes = self.static_shape().or_else(|_| self.bind_dims(vector))?;
        ensure!(
            sizes.len() == declared.len(),
            "expected {} sizes, found {}",
            declared.len(),
            sizes.len()
        );
        Ok(sizes
            .into_iter()
            .zip(declared)
            .map(|(size, fixed)| fixed.map_or(size, Dim::from))
            .collect())
    }

    pub fn optional(&self, name: &'static str) -> Option<&'n Attribute<'n>> {
        self.read.borrow_mut().push(name);
        lookup(&self.operation.attributes, name)
    }

    pub fn attribute(&self, name: &'static str) -> Outcome<&'n Attribute<'n>> {
        Ok(self
            .optional(name)
            .ok_or_else(|| format!("the attribute `{name}` is missing"))?)
    }

    pub fn text(&self, name: &'static str) -> Outcome<&'n str> {
        Ok(self
            .attribute(name)?
            .as_text()
            .ok_or_else(|| format!("`{name}` must be a name"))?)
    }

    /// The function that an attribute names.
    pub fn function(&self, name: &str) -> Outcome<Body<'n, 'g>> {
        let function = self
            .shared
            .program
            .functions
            .get(name)
            .ok_or_else(|| format!("nothing defines `@{name}`"))?;
        Ok(Body::of_function(self.shared, function))
    }

    /// The integers of an attribute; none if it is missing.
    pub fn ints(&self, name: &'static str) -> Outcome<Vec<i64>> {
        let values = self
            .optional(name)
            .map_or(Some(Vec::new()), Attribute::as_ints);
        let in_range = |values: &Vec<i64>| {
            values
                .iter()
                .all(|value| (-MAX_SIZE..=MAX_SIZE).contains(value))
        };
        Ok(values
            .filter(in_range)
            .ok_or_else(|| format!("`{name}` must hold integers of at most 32 bits"))?)
    }

    /// `len` integers, which are all `default` if the attribute is missing.
    pub fn listed(
        &self,
        name: &'static str,
        len: usize,
        default: Option<i64>,
    ) -> Outcome<Vec<Dim>> {
        let values = self.ints(name)?;
        let values = default
            .filter(|_| values.is_empty())
            .map_or(values, |default| vec![default; len]);
        ensure!(
            values.len() == len,
            "`{name}` must have {len} entries, not {}",
            values.len()
        );
        Ok(values.into_iter().map(Dim::from).collect())
    }

    /// Distinct axes of a tensor of `rank`.
    pub fn axes(&self, name: &'static str, rank: usize) -> Outcome<Vec<usize>> {
        let values = self.ints(name)?;
        let is_valid = |(at, axis): (usize, &i64)| {
            (0..rank as i64).contains(axis) && !values[..at].contains(axis)
        };
        let are_valid = values.iter().enumerate().all(is_valid);
        ensure!(
            are_valid,
            "`{name}` must be distinct axes below {rank}, not {}",
            List(&values)
        );
        Ok(values.into_iter().map(|axis| axis as usize).collect())
    }

    pub fn axis(&self, name: &'static str, rank: usize) -> Outcome<usize> {
        let [axis] = self.axes(name, rank)?[..] else {
            return Err(format!("`{name}` must be one axis").into());
        };
        Ok(axis)
    }

    /// Attributes with a dot belong to other dialects, and by MLIR's rules cannot change what an
    /// operation means.
    pub fn expect_all_read(&self) -> Outcome<()> {
        for (name, _) in &self.operation.attributes {
            let is_known =
                name.contains('.') || HINTS.contains(name) || self.read.borrow().contains(name);
            ensure!(is_known, "the attribute `{name}` is not supported");
        }
        Ok(())
    }
}
