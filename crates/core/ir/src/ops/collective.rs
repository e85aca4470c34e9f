//! Collectives and point-to-point communication between ranks.
//!
//! Each rank has a graph of its own. A `group` lists the ranks that take part, including the
//! graph's own. All of them must run the group's collectives in the same order. Sums are taken in
//! the order of the group, so every rank gets the same bits.

use super::{Context, Primitive, exactly};
use crate::requirement::Requirements;
use crate::text::{Attr, Parser, attrs};
use crate::types::ensure;
use crate::{DType, Dim, EvalError, List, Name, ParseError, Tensor, Type, TypeError};

/// A process group, as seen from one of its ranks.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Group {
    /// The distinct ranks that take part.
    pub ranks: Vec<usize>,
    /// The index in `ranks` of the rank that owns the graph.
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
    Err(EvalError::WrongValue(
        "a collective needs the other ranks".into(),
    ))
}

fn resized(
    x: &Type,
    axis: usize,
    from: &Dim,
    to: &Dim,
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
    /// The ranks that take part.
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

/// All ranks' operands, concatenated along an axis.
#[derive(Clone, Debug, PartialEq)]
pub struct AllGather {
    /// The ranks that take part.
    pub group: Group,
    /// The axis.
    pub axis: usize,
    /// The size of that axis on each rank.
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
            &self.parts[self.group.place],
            &total,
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
    /// The ranks that take part.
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
            &total,
            &self.parts[self.group.place],
            requirements,
        )
    }

    fn eval(&self, _: &[&Tensor], _: &Context) -> Result<Tensor, EvalError> {
        needs_others()
    }
}

/// Exchanges the entries of the first axis, which has one for each rank. Entry `i` of the result is
/// the entry that rank `i` held for this rank.
#[derive(Clone, Debug, PartialEq)]
pub struct AllToAll {
    /// The ranks that take part.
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
        let ranks = Dim::from(self.group.size());
        resized(x, 0, &ranks, &ranks, requirements)
    }

    fn eval(&self, _: &[&Tensor], _: &Context) -> Result<Tensor, EvalError> {
        needs_others()
    }
}

/// Gives every rank the operand of the group's first rank.
#[derive(Clone, Debug, PartialEq)]
pub struct CollectiveBroadcast {
    /// The ranks that take part.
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

/// Marks where a replicated value enters a tensor-parallel region, as Megatron's
/// `copy_to_tensor_model_parallel_region` does. The forward pass is the identity, and the backward
/// pass all-reduces the gradient.
#[derive(Clone, Debug, PartialEq)]
pub struct CopyToParallelRegion {
    /// The ranks that the value is replicated on.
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

/// Sends its operand without waiting. The result is a `bool[]` token that is true. It must reach an
/// output, or the node is removed as dead.
#[derive(Clone, Debug, PartialEq)]
pub struct SendTo {
    /// The destination rank.
    pub to: usize,
    /// Messages on one channel keep their order.
    pub channel: Name,
}
attrs!(SendTo "send" { to, channel });

impl Primitive for SendTo {
    fn infer(&self, operands: &[&Type], _: &mut Requirements) -> Result<Type, TypeError> {
        exactly(operands).map(|[_]| Type::new(DType::Bool, []))
    }

    fn eval(&self, _: &[&Tensor], _: &Context) -> Result<Tensor, EvalError> {
        needs_others()
    }
}

/// Receives the tensor that another rank's [`SendTo`] has sent.
#[derive(Clone, Debug, PartialEq)]
pub struct Receive {
    /// The source rank.
    pub from: usize,
    /// The channel that the sender uses.
    pub channel: Name,
    /// The type of the tensor.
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
