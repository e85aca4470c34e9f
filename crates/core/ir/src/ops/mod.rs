//! The operators. Each has one home, which holds its attributes, its type rule and its meaning.
//!
//! - A *primitive* gives one tensor whose shape follows from the sizes.
//! - A *composite* is defined by its expansion, which is also its fallback and the oracle for its
//!   kernel.
//! - A *dynamic* operator holds regions, works on containers, gives sizes that depend on data, or
//!   is the user's own.
//!
//! Operands never broadcast by themselves. Artifacts store the operators' names and attributes, so
//! changing or adding one takes a new artifact format, with a migration in `schwann-artifact`.

mod assert;
mod attention;
mod bind_dims;
mod collective;
mod composite;
mod control;
mod custom;
mod dequantize;
mod elementwise;
mod grouped_matmul;
mod hadamard;
mod kv_cache;
mod matmul;
mod movement;
mod properties;
mod random;
mod reduce;
mod sequence;
mod sort_scatter;
mod source;
mod training;

use std::fmt;

pub use assert::Assert;
pub use attention::{Attention, EmptyRows, Sequences};
pub use bind_dims::BindDims;
pub use collective::{
    AllGather, AllReduce, AllToAll, CollectiveBroadcast, CopyToParallelRegion, Group, Receive,
    ReduceScatter, SendTo, is_summable,
};
pub use composite::{Gelu, Norm, Softmax, Swish};
pub use control::{If, Loop, NonZero};
pub use custom::{Custom, Implementation, Operators, ShapeAndType};
pub use dequantize::{Dequantize, Levels};
pub use elementwise::{
    Binary, BinaryFn, Cast, Compare, Comparison, Reinterpret, Select, Unary, UnaryFn,
};
pub use grouped_matmul::GroupedMatMul;
pub use hadamard::Hadamard;
pub use kv_cache::QuantizeRows;
pub use matmul::{Conv, MatMul};
pub use movement::{Broadcast, Concat, Detach, Gather, Pad, Reshape, Slice, Transpose, Windows};
pub use properties::{HalfFloats, Kind};
pub use random::{Random, RandomStream, RngCounter};
pub use reduce::{Reduce, Reduction, Scan, ScanReduction};
pub use sequence::{
    ConcatFromSequence, SequenceAppend, SequenceAt, SequenceConstruct, SequenceErase,
    SequenceInsert, SequenceLength, SplitToSequence,
};
pub use sort_scatter::{ArgSort, NonMaxSuppression, Scatter, Update};
pub use source::{Const, Iota, Param, SizeValues};
pub use training::{AttentionBackward, CrossEntropy, GeluDerivative, NormBackward};

use crate::requirement::Requirements;
use crate::text::{Attrs, ParseError, Parser};
use crate::types::ensure;
use crate::{
    DType, Datum, Dim, EvalError, Expr, Graph, Sizes, Tensor, Type, TypeError, Weights, limits,
};

pub(crate) trait Primitive {
    fn infer(&self, operands: &[&Type], requirements: &mut Requirements)
    -> Result<Type, TypeError>;
    /// May assume that the operands passed `infer` and that its requirements hold.
    fn eval(&self, operands: &[&Tensor], context: &Context) -> Result<Tensor, EvalError>;
}

pub(crate) trait Composite {
    fn infer(&self, operands: &[&Type], requirements: &mut Requirements)
    -> Result<Type, TypeError>;
    fn expand<'g>(&self, operands: &[Expr<'g>]) -> Expr<'g>;
}

/// Runs the region of a dynamic operator with this index on the given inputs.
pub type RunRegion<'a, E = EvalError> = dyn FnMut(usize, &[Datum]) -> Result<Vec<Datum>, E> + 'a;

pub(crate) trait Dynamic {
    fn infer(
        &self,
        operands: &[&Type],
        requirements: &mut Requirements,
    ) -> Result<Vec<Type>, TypeError>;
    fn eval(&self, operands: &[Datum], run: &mut RunRegion) -> Result<Vec<Datum>, EvalError>;

    fn regions(&self) -> Vec<&Graph> {
        Vec::new()
    }
}

pub(crate) enum Class<'a> {
    Primitive(&'a dyn Primitive),
    Composite(&'a dyn Composite),
    Dynamic(&'a dyn Dynamic),
}

/// What a primitive is evaluated in: the type of its result, and the run.
pub(crate) struct Context<'a> {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub sizes: &'a Sizes,
    pub weights: &'a dyn Weights,
}

impl Context<'_> {
    fn value_of(&self, dim: &Dim) -> Result<i64, EvalError> {
        dim.eval(self.sizes)
            .ok_or_else(|| EvalError::SizeMismatch(format!("{dim} has no value")))
    }

    fn floats(&self, values: impl IntoIterator<Item = f64>) -> Tensor {
        Tensor::from_floats(self.dtype, &self.shape, values)
    }

    fn ints(&self, values: impl IntoIterator<Item = i128>) -> Tensor {
        Tensor::from_ints(self.dtype, &self.shape, values)
    }
}

/// The operands of an operator that takes exactly `N`.
fn exactly<T: Copy, const N: usize>(operands: &[T]) -> Result<[T; N], TypeError> {
    operands
        .try_into()
        .map_err(|_| TypeError(format!("expected {N} operands, found {}", operands.len())))
}

/// One of the operators inside [`Op`].
pub trait Variant: Clone {
    /// `op`, if it is this operator.
    fn of(op: &Op) -> Option<&Self>;
}

macro_rules! operators {
    ($($class:ident: $($op:ident),*;)*) => {
        /// Any operator.
        #[derive(Clone, Debug, PartialEq, Hash)]
        pub enum Op {
            $($(#[doc = concat!("See [`", stringify!($op), "`].")] $op($op),)*)*
        }

        impl Op {
            /// The name in the text form.
            pub fn name(&self) -> &'static str {
                match self { $($(Self::$op(_) => $op::NAME,)*)* }
            }

            pub(crate) fn class(&self) -> Class<'_> {
                match self { $($(Self::$op(op) => Class::$class(op),)*)* }
            }

            pub(crate) fn write_attrs(&self, out: &mut String) {
                match self { $($(Self::$op(op) => op.write(out),)*)* }
            }

            pub(crate) fn parse_attrs(name: &str, parser: &mut Parser) -> Result<Self, ParseError> {
                match name {
                    $($($op::NAME => $op::parse(parser).map(Self::$op),)*)*
                    _ => Err(parser.error(format!("unknown operator `{name}`"))),
                }
            }

            pub(crate) fn map_dims(&mut self, map: &dyn Fn(&Dim) -> Dim) {
                match self { $($(Self::$op(op) => op.map_dims(map),)*)* }
            }
        }

        $($(
            impl From<$op> for Op {
                fn from(op: $op) -> Self {
                    Self::$op(op)
                }
            }

            impl Variant for $op {
                fn of(op: &Op) -> Option<&Self> {
                    if let Op::$op(op) = op { Some(op) } else { None }
                }
            }
        )*)*
    };
}

operators! {
    Primitive: Const, Param, SizeValues, Iota, Unary, Binary, Compare, Select, Cast, Reinterpret,
        Reshape, Transpose, Broadcast, Slice, Windows, Pad, Concat, Gather, Reduce, Scan, MatMul,
        Conv, ArgSort, Scatter, NonMaxSuppression, Random, Detach, Assert, AllReduce, AllGather,
        ReduceScatter, AllToAll, CollectiveBroadcast, CopyToParallelRegion, SendTo, Receive;
    Composite: Gelu, Swish, Softmax, Norm, Attention, Dequantize, CrossEntropy, GeluDerivative,
        NormBackward, AttentionBackward, Hadamard, QuantizeRows, GroupedMatMul;
    Dynamic: If, Loop, NonZero, BindDims, RngCounter, SequenceConstruct, SequenceAppend,
        SequenceInsert, SequenceErase, SequenceAt, SequenceLength, ConcatFromSequence,
        SplitToSequence, Custom;
}

impl Op {
    /// The ranks that take part, if it is a collective.
    pub fn group(&self) -> Option<&Group> {
        match self {
            Self::AllReduce(AllReduce { group })
            | Self::AllGather(AllGather { group, .. })
            | Self::ReduceScatter(ReduceScatter { group, .. })
            | Self::AllToAll(AllToAll { group })
            | Self::CollectiveBroadcast(CollectiveBroadcast { group }) => Some(group),
            _ => None,
        }
    }

    /// The definition of a composite, applied to `operands`; `None` for any other operator.
    pub fn expand<'g>(&self, operands: &[Expr<'g>]) -> Option<Expr<'g>> {
        match self.class() {
            Class::Composite(op) => Some(op.expand(operands)),
            _ => None,
        }
    }

    /// The results of a dynamic operator, whose regions `run` executes; `None` for any other
    /// operator.
    pub fn run_dynamic<E: From<EvalError>>(
        &self,
        operands: &[Datum],
        run: &mut RunRegion<E>,
    ) -> Option<Result<Vec<Datum>, E>> {
        match (self, self.class()) {
            (Self::If(op), _) => Some(op.run(operands, run)),
            (Self::Loop(op), _) => Some(op.run(operands, run)),
            (_, Class::Dynamic(op)) => {
                let mut no_region = |_, _: &[Datum]| unreachable!("`{self}` has no regions");
                Some(op.eval(operands, &mut no_region).map_err(E::from))
            }
            _ => None,
        }
    }

    /// The graphs inside it.
    pub fn regions(&self) -> Vec<&Graph> {
        match self.class() {
            Class::Dynamic(op) => op.regions(),
            _ => Vec::new(),
        }
    }

    pub(crate) fn regions_mut(&mut self) -> Vec<&mut Graph> {
        match self {
            Self::If(op) => vec![&mut op.if_true, &mut op.if_false],
            Self::Loop(op) => vec![&mut op.body],
            _ => Vec::new(),
        }
    }

    pub(crate) fn infer(
        &self,
        operands: &[&Type],
        requirements: &mut Requirements,
    ) -> Result<Vec<Type>, TypeError> {
        if let Some(container) = operands.iter().find(|ty| ty.container.is_some()) {
            ensure!(self.is_dynamic(), "expected a tensor, found {container}");
        }
        let results = match self.class() {
            Class::Primitive(op) => vec![op.infer(operands, requirements)?],
            Class::Composite(op) => vec![op.infer(operands, requirements)?],
            Class::Dynamic(op) => op.infer(operands, requirements)?,
        };
        results
            .iter()
            .try_for_each(|ty| limits::check_shape(&ty.shape))?;
        Ok(results)
    }
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut attrs = String::new();
        self.write_attrs(&mut attrs);
        write!(f, "{}({})", self.name(), attrs.trim_start_matches(", "))
    }
}
