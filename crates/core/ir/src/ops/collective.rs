//! Primitives through which the graphs of several ranks work together.
//!
//! Each rank has a graph of its own. A `group` lists the ranks that take part, the graph's own
//! among them, and all of them have the collectives of that group in the same order. Sums are taken
//! in the order of the group, so all get the same bits.

use super::{Context, Primitive, exactly};
use crate::requirement::Requirements;
use crate::text::{Attr, Parser, attrs};
use crate::types::ensure;
use crate::{DType, Dim, EvalError, List, Name, ParseError, Tensor, Type, TypeError};

/// Some ranks, as one of them sees them.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Group {
    /// Distinct.
    pub ranks: Vec<usize>,
    /// The place of that one among them.
    pub place: usize,
}

impl Group {
    /// The number of its ranks.
    pub fn size(&self) -> usize {
        self.ranks.len()
    }

    /// For each rank, a part of `len` that differs from the others by at most one.
    pub fn even_parts(&self, len: &Dim) -> Vec<Dim> {
        let start = |place: usize| (len * &place.into()).floor_div(&self.size().into());
        (0..self.size())
            .map(|place| start(place + 1) - start(place))
            .collect()
    }

    fn check_parts(&self, parts: &[Dim]) -> Result<Dim, TypeError> {
        ensure!(
            parts.len() == self.size(),
            "expected a part for each of the ranks {}",
            List(&self.ranks)
        );
        Ok(parts.iter().fold(Dim::ZERO, |total, part| &total + part))
    }
}

impl Attr for Group {
    fn write(&self, out: &mut String) {
        vec![self.ranks.clone(), vec![self.place]].write(out);
    }

    fn parse(parser: &mut Parser) -> Result<Self, ParseError> {
        match &Vec::<Vec<usize>>::parse(parser)?[..] {
            [ranks, own] if own.len() == 1 && own[0] < ranks.len() => Ok(Self {
                ranks: ranks.clone(),
                place: own[0],
            }),
            _ => Err(parser.error("expected some ranks, and a place among them")),
        }
    }
}

/// Whether ranks can add up values of this type.
pub fn is_summable(dtype: DType) -> bool {
    matches!(dtype, DType::F32 | DType::F16 | DType::BF16)
}

fn expect_summable(x: &Type) -> Result<(), TypeError> {
    ensure!(is_summable(x.dtype), "ranks cannot sum {x}; use float32");
    Ok(())
}

fn needs_others() -> Result<Tensor, EvalError> {
    Err(EvalError::Ranks(
        "a collective needs the other ranks".into(),
    ))
}

fn resized(
    x: &Type,
    axis: usize,
    [from, to]: [&Dim; 2],
    requirements: &mut Requirements,
) -> Result<Type, TypeError> {
    requirements.equal(x.dim(axis)?, from)?;
    let mut result = x.clone();
    result.shape[axis] = to.clone();
    Ok(result)
}

/// The sum of all ranks' operands.
#[derive(Clone, Debug, PartialEq)]
pub struct AllReduce {
    /// Who takes part.
    pub group: Group,
}
attrs!(AllReduce "all_reduce" { group });

impl Primitive for AllReduce {
    fn infer(&self, operands: &[&Type], _: &mut Requirements) -> Result<Type, TypeError> {
        let [x] = exactly(operands)?;
        expect_summable(x)?;
        Ok(x.clone())
    }

    fn eval(&self, _: &[&Tensor], _: &Context) -> Result<Tensor, EvalError> {
        needs_others()
    }
}

/// All ranks' operands, joined along an axis.
#[derive(Clone, Debug, PartialEq)]
pub struct AllGather {
    /// Who takes part.
    pub group: Group,
    /// The axis.
    pub axis: usize,
    /// Its size on each rank.
    pub parts: Vec<Dim>,
}
attrs!(AllGather "all_gather" { group, axis, parts });

impl Primitive for AllGather {
    fn infer(
        &self,
        operands: &[&Type],
        requirements: &mut Requirements,
    ) -> Result<Type, TypeError> {
        let [x] = exactly(operands)?;
        let total = self.group.check_parts(&self.parts)?;
        resized(
            x,
            self.axis,
            [&self.parts[self.group.place], &total],
            requirements,
        )
    }

    fn eval(&self, _: &[&Tensor], _: &Context) -> Result<Tensor, EvalError> {
        needs_others()
    }
}

/// This rank's part of the sum of all ranks' operands.
#[derive(Clone, Debug, PartialEq)]
pub struct ReduceScatter {
    /// Who takes part.
    pub group: Group,
    /// The axis that is divided.
    pub axis: usize,
    /// The entries that each rank gets.
    pub parts: Vec<Dim>,
}
attrs!(ReduceScatter "reduce_scatter" { group, axis, parts });

impl Primitive for ReduceScatter {
    fn infer(
        &self,
        operands: &[&Type],
        requirements: &mut Requirements,
    ) -> Result<Type, TypeError> {
        let [x] = exactly(operands)?;
        let total = self.group.check_parts(&self.parts)?;
        expect_summable(x)?;
        resized(
            x,
            self.axis,
            [&total, &self.parts[self.group.place]],
            requirements,
        )
    }

    fn eval(&self, _: &[&Tensor], _: &Context) -> Result<Tensor, EvalError> {
        needs_others()
    }
}

/// The operand has an entry for each rank along its first axis. The result has those that each had
/// for this one.
#[derive(Clone, Debug, PartialEq)]
pub struct AllToAll {
    /// Who takes part.
    pub group: Group,
}
attrs!(AllToAll "all_to_all" { group });

impl Primitive for AllToAll {
    fn infer(
        &self,
        operands: &[&Type],
        requirements: &mut Requirements,
    ) -> Result<Type, TypeError> {
        let [x] = exactly(operands)?;
        resized(x, 0, [&self.group.size().into(); 2], requirements)
    }

    fn eval(&self, _: &[&Tensor], _: &Context) -> Result<Tensor, EvalError> {
        needs_others()
    }
}

/// A broadcast between ranks: the operand of the first of the group.
#[derive(Clone, Debug, PartialEq)]
pub struct CollectiveBroadcast {
    /// Who takes part.
    pub group: Group,
}
attrs!(CollectiveBroadcast "collective_broadcast" { group });

impl Primitive for CollectiveBroadcast {
    fn infer(&self, operands: &[&Type], _: &mut Requirements) -> Result<Type, TypeError> {
        exactly(operands).map(|[x]| x.clone())
    }

    fn eval(&self, _: &[&Tensor], _: &Context) -> Result<Tensor, EvalError> {
        needs_others()
    }
}

/// Its operand, which all ranks have alike and each now uses in a way of its own. So its gradient
/// is the sum of theirs.
#[derive(Clone, Debug, PartialEq)]
pub struct CopyToParallelRegion {
    /// Those ranks.
    pub group: Group,
}
attrs!(CopyToParallelRegion "copy_to_parallel_region" { group });

impl Primitive for CopyToParallelRegion {
    fn infer(&self, operands: &[&Type], _: &mut Requirements) -> Result<Type, TypeError> {
        exactly(operands).map(|[x]| x.clone())
    }

    fn eval(&self, operands: &[&Tensor], _: &Context) -> Result<Tensor, EvalError> {
        Ok(operands[0].clone())
    }
}

/// Sends its operand without waiting. The result is a `bool[]` that holds, and has to reach an
/// output for this to happen.
#[derive(Clone, Debug, PartialEq)]
pub struct Transmit {
    /// The rank.
    pub to: usize,
    /// Messages on one channel keep their order.
    pub channel: Name,
}
attrs!(Transmit "send" { to, channel });

impl Primitive for Transmit {
    fn infer(&self, operands: &[&Type], _: &mut Requirements) -> Result<Type, TypeError> {
        exactly(operands).map(|[_]| Type::new(DType::Bool, []))
    }

    fn eval(&self, _: &[&Tensor], _: &Context) -> Result<Tensor, EvalError> {
        needs_others()
    }
}

/// What a [`Transmit`] has sent.
#[derive(Clone, Debug, PartialEq)]
pub struct Receive {
    /// The rank.
    pub from: usize,
    /// As there.
    pub channel: Name,
    /// That of its operand.
    pub ty: Type,
}
attrs!(Receive "receive" { from, channel, ty });

impl Primitive for Receive {
    fn infer(&self, operands: &[&Type], _: &mut Requirements) -> Result<Type, TypeError> {
        ensure!(
            self.ty.container.is_none(),
            "expected a tensor, found {}",
            self.ty
        );
        exactly(operands).map(|[]| self.ty.clone())
    }

    fn eval(&self, _: &[&Tensor], _: &Context) -> Result<Tensor, EvalError> {
        needs_others()
    }
}
