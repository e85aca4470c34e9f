//! Relations between sizes that a type rule needs and cannot prove.

use std::fmt;

use crate::types::ensure;
use crate::{Dim, EvalError, List, Name, Sizes, Type, TypeError};

/// How the left size of a [`Requirement`] relates to the right.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Relation {
    /// They are equal.
    Equal,
    /// The left is 1, or they are equal.
    BroadcastsTo,
    /// The left is no greater.
    AtMost,
}

/// A relation that must hold at run time for a graph to be meaningful.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Requirement {
    /// The left size.
    pub left: Dim,
    /// The relation.
    pub relation: Relation,
    /// The right size.
    pub right: Dim,
}

impl Requirement {
    /// Whether it holds, if that is the same for all values of the symbols.
    pub fn decide(&self) -> Option<bool> {
        let left = &self.left;
        let right = &self.right;
        let below = |a: &Dim, b: &Dim| (a + &Dim::ONE).is_at_most(b);
        let differ = |a: &Dim, b: &Dim| below(a, b) || below(b, a);
        if left == right {
            return Some(true);
        }
        match self.relation {
            Relation::Equal => differ(left, right).then_some(false),
            Relation::BroadcastsTo if left.is(1) => Some(true),
            Relation::BroadcastsTo => {
                (differ(left, right) && differ(left, &Dim::ONE)).then_some(false)
            }
            Relation::AtMost if left.is_at_most(right) => Some(true),
            Relation::AtMost => below(right, left).then_some(false),
        }
    }

    /// Whether it holds under `sizes`; `None` if they do not settle it.
    pub fn holds(&self, sizes: &Sizes) -> Option<bool> {
        let left = self.left.eval(sizes)?;
        let right = self.right.eval(sizes)?;
        Some(match self.relation {
            Relation::Equal => left == right,
            Relation::BroadcastsTo => left == right || left == 1,
            Relation::AtMost => left <= right,
        })
    }

    /// Fails, naming the node that needs it, unless it holds under `sizes`.
    pub fn check(&self, sizes: &Sizes, origin: &Name) -> Result<(), EvalError> {
        if self.holds(sizes) == Some(true) {
            return Ok(());
        }
        let show = |dim: &Dim| match dim.eval(sizes) {
            Some(value) if dim.as_const().is_none() => format!("{dim} = {value}"),
            _ => dim.to_string(),
        };
        let unmet = format!(
            "{} {} {}",
            show(&self.left),
            self.relation,
            show(&self.right)
        );
        Err(EvalError::SizeMismatch(unmet).at(origin))
    }
}

impl fmt::Display for Relation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Equal => "must equal",
            Self::BroadcastsTo => "must be 1 or equal",
            Self::AtMost => "must be at most",
        })
    }
}

/// Collects the requirements of a type rule, and rejects those that can never hold.
#[derive(Default)]
pub(crate) struct Requirements(pub Vec<Requirement>);

impl Requirements {
    pub fn require(
        &mut self,
        left: &Dim,
        relation: Relation,
        right: &Dim,
    ) -> Result<(), TypeError> {
        let requirement = Requirement {
            left: left.clone(),
            relation,
            right: right.clone(),
        };
        match requirement.decide() {
            Some(holds) => ensure!(holds, "size {left} {relation} {right}"),
            None => self.0.push(requirement),
        }
        Ok(())
    }

    pub fn equal(&mut self, left: &Dim, right: &Dim) -> Result<(), TypeError> {
        self.require(left, Relation::Equal, right)
    }

    pub fn at_most(&mut self, left: &Dim, right: &Dim) -> Result<(), TypeError> {
        self.require(left, Relation::AtMost, right)
    }

    pub fn same_shape(&mut self, left: &[Dim], right: &[Dim]) -> Result<(), TypeError> {
        let agree = left.len() == right.len()
            && left
                .iter()
                .zip(right)
                .all(|(a, b)| self.equal(a, b).is_ok());
        ensure!(
            agree,
            "shapes {} and {} must be the same",
            List(left),
            List(right)
        );
        Ok(())
    }

    pub fn same_type(&mut self, left: &Type, right: &Type) -> Result<(), TypeError> {
        ensure!(
            left.dtype == right.dtype && left.container == right.container,
            "{left} and {right} must be alike"
        );
        if left.container.is_some() {
            ensure!(
                left.rank() == right.rank(),
                "{left} and {right} must hold tensors of one rank"
            );
            return Ok(());
        }
        self.same_shape(&left.shape, &right.shape)
    }
}
