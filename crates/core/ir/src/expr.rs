//! Expressions: values of a graph under construction, with methods to build and to match nodes.
//!
//! Methods with several operands broadcast them as NumPy does, by adding explicit `broadcast`
//! nodes.

use std::ops::{Add, Div, Mul, Neg, Sub};

use crate::ops::{self, BinaryFn, Comparison, Reduction, UnaryFn, Variant};
use crate::{Builder, DType, Dim, Graph, List, Name, Node, Op, Tensor, Type, Value, fold};

/// A value in a [`Builder`]. Two expressions are equal if they are the same value.
#[derive(Clone, Copy)]
pub struct Expr<'g> {
    builder: &'g Builder,
    value: Value,
}

impl PartialEq for Expr<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.value == other.value
    }
}

/// Reading an expression.
impl<'g> Expr<'g> {
    pub(crate) fn new(builder: &'g Builder, value: Value) -> Self {
        Self { builder, value }
    }

    /// The builder that it lives in.
    pub fn builder(self) -> &'g Builder {
        self.builder
    }

    /// Its value. Values are numbered in the order in which they are made.
    pub fn value(self) -> Value {
        self.value
    }

    /// Its type.
    pub fn ty(self) -> Type {
        self.builder.state.borrow().graph.ty(self.value).clone()
    }

    /// The source node that it comes from, or an empty name.
    pub fn origin(self) -> Name {
        self.builder
            .state
            .borrow()
            .graph
            .producer(self.value)
            .map(|node| node.origin.clone())
            .unwrap_or_default()
    }

    /// Its element type.
    pub fn dtype(self) -> DType {
        self.builder.state.borrow().graph.ty(self.value).dtype
    }

    /// Its number of axes.
    pub fn rank(self) -> usize {
        self.builder.state.borrow().graph.ty(self.value).rank()
    }

    /// Its shape.
    pub fn shape(self) -> Vec<Dim> {
        self.ty().shape
    }

    /// The size of `axis`. A missing axis is a type error.
    pub fn dim(self, axis: usize) -> Dim {
        self.ty().dim(axis).cloned().unwrap_or_else(|error| {
            self.builder.fail(error.0);
            Dim::ONE
        })
    }

    /// The index of the last axis; 0 for a scalar.
    pub fn last_axis(self) -> usize {
        self.rank().saturating_sub(1)
    }

    /// The operator and operands that define it; `None` for an input.
    pub fn definition(self) -> Option<(Op, Vec<Expr<'g>>)> {
        let state = self.builder.state.borrow();
        let node = state.graph.producer(self.value)?;
        Some((
            node.op.clone(),
            node.operands
                .iter()
                .map(|&value| Expr { value, ..self })
                .collect(),
        ))
    }

    /// What `query` says of the node that defines it, in the graph so far; `None` for an input.
    /// `query` must not add nodes.
    pub fn with_node<T>(self, query: impl FnOnce(&Graph, &Node) -> T) -> Option<T> {
        let graph = &self.builder.state.borrow().graph;
        graph.producer(self.value).map(|node| query(graph, node))
    }

    /// The operator and operands, if it is defined by a `T` with `N` operands.
    pub fn matches<T: Variant, const N: usize>(self) -> Option<(T, [Expr<'g>; N])> {
        let state = self.builder.state.borrow();
        let node = state.graph.producer(self.value)?;
        let op = T::of(&node.op)?;
        let operands: [Value; N] = node.operands[..].try_into().ok()?;
        Some((op.clone(), operands.map(|value| Expr { value, ..self })))
    }

    /// The operand, if this is `function` of something.
    pub fn as_unary(self, function: UnaryFn) -> Option<Expr<'g>> {
        self.matches::<ops::Unary, 1>()
            .filter(|(op, _)| op.function == function)
            .map(|(_, [x])| x)
    }

    /// The operands, if this is `function` of two things.
    pub fn as_binary(self, function: BinaryFn) -> Option<[Expr<'g>; 2]> {
        self.matches::<ops::Binary, 2>()
            .filter(|(op, _)| op.function == function)
            .map(|(_, operands)| operands)
    }

    /// The operands in both orders, if this is the commutative `function` of two things.
    pub fn as_either_order(self, function: BinaryFn) -> impl Iterator<Item = [Expr<'g>; 2]> {
        self.as_binary(function)
            .into_iter()
            .flat_map(|[a, b]| [[a, b], [b, a]])
    }

    /// The operand and the axis, if this is that `reduction` along one axis.
    pub fn as_reduced(self, reduction: Reduction) -> Option<(Expr<'g>, usize)> {
        let (reduce, [x]) = self.matches::<ops::Reduce, 1>()?;
        (reduce.reduction == reduction && reduce.axes.len() == 1).then(|| (x, reduce.axes[0]))
    }

    /// What was broadcast to give this; itself if nothing was.
    pub fn unbroadcast(self) -> Expr<'g> {
        self.matches::<ops::Broadcast, 1>()
            .map_or(self, |(_, [source])| source.unbroadcast())
    }

    /// The result of [`Expr::unbroadcast`], with leading axes of size 1 up to the rank of this
    /// expression.
    pub fn without_repeats(self) -> Expr<'g> {
        self.unbroadcast().with_rank(self.rank())
    }

    /// The elements, if this is a constant in the graph.
    pub fn as_const(self) -> Option<Tensor> {
        self.matches::<ops::Const, 0>().map(|(op, [])| op.value)
    }

    /// The one number that all elements are known to hold.
    pub fn as_scalar(self) -> Option<f64> {
        let state = self.builder.state.borrow();
        state.graph.scalar(self.value)
    }

    /// The elements, if they are integers that follow from the sizes alone.
    pub fn as_sizes(self) -> Option<Vec<Dim>> {
        fold::known_sizes(&self.builder.state.borrow().graph, self.value)
    }
}

/// Moving elements.
impl<'g> Expr<'g> {
    /// The same elements, in the same order, in `shape`.
    pub fn reshape(self, shape: &[Dim]) -> Self {
        if self.shape() == shape {
            self
        } else {
            self.builder.apply(
                ops::Reshape {
                    shape: shape.to_vec(),
                },
                &[self],
            )
        }
    }

    /// The same elements, without a gradient.
    pub fn detach(self) -> Self {
        self.builder.apply(ops::Detach {}, &[self])
    }

    /// Inserts an axis of size 1 before `axis`.
    pub fn unsqueeze(self, axis: usize) -> Self {
        let mut shape = self.shape();
        if axis > shape.len() {
            self.builder
                .fail(format!("cannot insert axis {axis} into {}", self.ty()));
            return self.builder.placeholder(shape.len() + 1);
        }
        shape.insert(axis, Dim::ONE);
        self.reshape(&shape)
    }

    /// With leading axes of size 1 up to `rank`.
    pub fn with_rank(self, rank: usize) -> Self {
        self.reshape(
            &[
                vec![Dim::ONE; rank.saturating_sub(self.rank())],
                self.shape(),
            ]
            .concat(),
        )
    }

    /// Axis `i` of the result is axis `perm[i]` of this.
    pub fn transpose(self, perm: &[usize]) -> Self {
        if perm.iter().copied().eq(0..self.rank()) {
            return self;
        }
        self.builder.apply(
            ops::Transpose {
                perm: perm.to_vec(),
            },
            &[self],
        )
    }

    /// Moves axis `from` to position `to`, keeping the order of the others.
    pub fn move_axis(self, from: usize, to: usize) -> Self {
        if from.max(to) >= self.rank() {
            self.builder
                .fail(format!("{} has no axis {}", self.ty(), from.max(to)));
            return self;
        }
        let mut perm: Vec<usize> = (0..self.rank()).filter(|&axis| axis != from).collect();
        perm.insert(to, from);
        self.transpose(&perm)
    }

    /// Swaps the last two axes.
    pub fn transpose_matrix(self) -> Self {
        self.move_axis(self.last_axis().max(1), self.last_axis().saturating_sub(1))
    }

    /// Repeats this along new leading axes and along axes of size 1, to fill `shape`.
    pub fn broadcast(self, shape: &[Dim]) -> Self {
        if self.shape() == shape {
            self
        } else {
            self.builder.apply(
                ops::Broadcast {
                    shape: shape.to_vec(),
                },
                &[self],
            )
        }
    }

    /// The shape that this and `shape` broadcast to.
    pub fn common_shape(self, shape: &[Dim]) -> Vec<Dim> {
        broadcast_shapes(&self.shape(), shape)
    }

    /// `len` elements along `axis`, from `start`, `step` apart.
    pub fn slice(self, axis: usize, start: &Dim, len: &Dim, step: i64) -> Self {
        self.builder.apply(
            ops::Slice {
                axis,
                start: start.clone(),
                len: len.clone(),
                step,
            },
            &[self],
        )
    }

    /// Slides a window along `axis`; see [`ops::Windows`].
    pub fn windows(self, axis: usize, size: usize, stride: usize, dilation: usize) -> Self {
        self.builder.apply(
            ops::Windows {
                axis,
                size,
                stride,
                dilation,
            },
            &[self],
        )
    }

    /// Surrounds this with `fill`; the amounts are given for every axis.
    pub fn pad(self, before: &[Dim], after: &[Dim], fill: f64) -> Self {
        if before.iter().chain(after).all(|amount| amount.is(0)) {
            return self;
        }
        self.builder.apply(
            ops::Pad {
                before: before.to_vec(),
                after: after.to_vec(),
                fill,
            },
            &[self],
        )
    }

    /// Picks entries of `axis`; see [`ops::Gather`].
    pub fn gather(self, axis: usize, indices: Self) -> Self {
        self.builder
            .apply(ops::Gather { axis }, &[self, indices.cast(DType::I64)])
    }
}

/// Computing.
impl<'g> Expr<'g> {
    /// A scalar of the same element type.
    pub fn scalar(self, value: f64) -> Self {
        self.builder.scalar(self.dtype(), value)
    }

    /// Converts the elements.
    pub fn cast(self, to: DType) -> Self {
        if self.dtype() == to {
            self
        } else {
            self.builder.apply(ops::Cast { to }, &[self])
        }
    }

    /// `function` of each element.
    pub fn unary(self, function: UnaryFn) -> Self {
        self.builder.apply(ops::Unary { function }, &[self])
    }

    /// `function` of each pair of elements.
    pub fn binary(self, function: BinaryFn, other: Self) -> Self {
        self.elementwise(ops::Binary { function }, [self, other])
    }

    /// Compares each pair of elements.
    pub fn compare(self, comparison: Comparison, other: Self) -> Self {
        self.elementwise(ops::Compare { comparison }, [self, other])
    }

    /// `if_true` where this holds, else `if_false`.
    pub fn select(self, if_true: Self, if_false: Self) -> Self {
        self.elementwise(ops::Select {}, [self, if_true, if_false])
    }

    /// The larger of each pair.
    pub fn max(self, other: Self) -> Self {
        self.binary(BinaryFn::Max, other)
    }

    /// The smaller of each pair.
    pub fn min(self, other: Self) -> Self {
        self.binary(BinaryFn::Min, other)
    }

    /// Whether each element is NaN.
    pub fn is_nan(self) -> Self {
        self.compare(Comparison::Equal, self).unary(UnaryFn::Not)
    }

    /// Reduces `axes`, which keep a size of 1.
    pub fn reduce(self, reduction: Reduction, axes: &[usize]) -> Self {
        let mut axes = axes.to_vec();
        axes.sort_unstable();
        if axes.is_empty() {
            self
        } else {
            self.builder.apply(ops::Reduce { reduction, axes }, &[self])
        }
    }

    /// The inclusive cumulative sum along `axis`.
    pub fn cumsum(self, axis: usize) -> Self {
        self.builder.apply(
            ops::Scan {
                reduction: ops::ScanReduction::Sum,
                axis,
            },
            &[self],
        )
    }

    /// The mean over `axes`, which keep a size of 1.
    pub fn mean(self, axes: &[usize]) -> Self {
        let count = axes
            .iter()
            .fold(Dim::ONE, |count, &axis| count * self.dim(axis));
        self.reduce(Reduction::Sum, axes) / self.builder.size(&count).cast(self.dtype())
    }

    /// The sum over the ranks of `group`.
    pub fn all_reduce(self, group: &ops::Group) -> Self {
        if group.size() == 1 {
            self
        } else {
            self.builder.apply(
                ops::AllReduce {
                    group: group.clone(),
                },
                &[self],
            )
        }
    }

    /// Matrix multiplication over the last two axes, broadcasting the others.
    pub fn matmul(self, other: Self) -> Self {
        let left = self.shape();
        let right = other.shape();
        let (Some((a, rows)), Some((b, columns))) =
            (left.split_last_chunk::<2>(), right.split_last_chunk::<2>())
        else {
            self.builder.fail(format!(
                "cannot multiply {} by {} as matrices",
                List(&left),
                List(&right)
            ));
            return self.builder.placeholder(left.len().max(right.len()).max(2));
        };
        let batch = broadcast_shapes(a, b);
        let operands = [
            self.broadcast(&[&batch, &rows[..]].concat()),
            other.broadcast(&[&batch, &columns[..]].concat()),
        ];
        self.builder.apply(ops::MatMul {}, &operands)
    }

    fn elementwise<const N: usize>(self, op: impl Into<Op>, operands: [Self; N]) -> Self {
        let shape = operands
            .iter()
            .fold(Vec::new(), |shape, operand| operand.common_shape(&shape));
        self.builder
            .apply(op, &operands.map(|operand| operand.broadcast(&shape)))
    }
}

fn broadcast_shapes(a: &[Dim], b: &[Dim]) -> Vec<Dim> {
    let (long, short) = if a.len() >= b.len() { (a, b) } else { (b, a) };
    let (leading, shared) = long.split_at(long.len() - short.len());
    leading
        .iter()
        .cloned()
        .chain(shared.iter().zip(short).map(|(a, b)| a.broadcast(b)))
        .collect()
}

macro_rules! arithmetic {
    ($($function:ident $method:ident),*) => {$(
        impl<'g> $function for Expr<'g> {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                self.binary(BinaryFn::$function, other)
            }
        }

        impl<'g> $function<f64> for Expr<'g> {
            type Output = Self;

            fn $method(self, other: f64) -> Self {
                self.binary(BinaryFn::$function, self.scalar(other))
            }
        }
    )*};
}

arithmetic!(Add add, Sub sub, Mul mul, Div div);

impl Neg for Expr<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.unary(UnaryFn::Neg)
    }
}
