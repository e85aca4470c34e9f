//! Moves a matmul into a basis that suits quantization.
//!
//! The activations are multiplied by a factor for each channel, and the weights divided by it.
//! Both then go through the same Hadamard rotation, a block at a time. The products stay the same.
//! The factors give the channels with large activations a smaller share of the weights' error, and
//! the rotation leaves no outliers on either side.

use std::collections::BTreeMap;
use std::ops::Range;

use schwann_ir::ops::{Gather, Hadamard, Reduction};
use schwann_ir::{Builder, DType, Dim, Expr, Graph, Name, Node, Op, Port, Type, Value};

use super::uses::Use;
use super::{QuantizationPlan, frozen};
use crate::weight_behind;

/// The rotation of one input, which all matmuls that read it share.
pub struct Rotation {
    /// The weights of those matmuls.
    pub weights: Vec<Name>,
    /// The channels of the input.
    pub len: usize,
    /// The channels that are rotated together, which are also a block of the weights.
    pub block_len: usize,
}

/// What has been measured of the input of a [`Rotation`], before its factors.
#[derive(Default)]
pub struct InputStatistics {
    /// The number of rows.
    pub rows: usize,
    /// The sum of squares of each channel.
    pub squares: Vec<f32>,
    /// The Gram matrix of each of [`Rotation::windows`], or of none.
    pub grams: Vec<Vec<f32>>,
}

impl Rotation {
    /// A rotation that has no weights yet, if there is one for so many channels.
    pub(super) fn new(len: usize) -> Option<Self> {
        // Longer blocks are smaller and faster, but tensor parallelism divides whole ones.
        const RANKS: usize = 4;
        let block_len = match len {
            _ if len.is_multiple_of(RANKS * 128) => 128,
            _ if len.is_multiple_of(64) => 64,
            _ if len.is_multiple_of(32) => 32,
            _ => return None,
        };
        Some(Self {
            weights: Vec::new(),
            len,
            block_len,
        })
    }

    /// The shape of the factors.
    pub fn shape(&self) -> [usize; 2] {
        [self.len / self.block_len, self.block_len]
    }

    /// The ranges of channels within which one weight's rounding error can be made up for by
    /// others. Wider ones gain little, and need more memory and more samples.
    pub fn windows(&self) -> impl Iterator<Item = Range<usize>> {
        const WIDTH: usize = 512;
        let starts = (0..self.len).step_by(WIDTH);
        starts.map(|start| start..self.len.min(start + WIDTH))
    }
}

/// The input of each weight that can be rotated: a matrix that is the right operand of one matmul,
/// and that is otherwise only used as an embedding table.
pub(super) fn inputs(graph: &Graph, uses: &BTreeMap<Name, Use>) -> BTreeMap<Name, Value> {
    if graph.all_nodes().len() > graph.nodes().len() {
        return BTreeMap::new();
    }
    let users = graph.users();
    let mut found = BTreeMap::<Name, Vec<Option<Value>>>::new();
    for node in graph.nodes() {
        let Op::Param(param) = &node.op else { continue };
        let Some(used) = uses.get(&param.name).filter(|_| param.ty.rank() == 2) else {
            continue;
        };
        let inputs = found.entry(param.name.clone()).or_default();
        // Views of the weight, each with whether its last axis is K.
        let mut pending = vec![(node.results[0], !used.is_by_columns())];
        while let Some((view, ends_in_k)) = pending.pop() {
            let ty = graph.ty(view);
            let is_f32 = ty.dtype == DType::F32;
            for user in &users[view.index()] {
                let result = user.results[0];
                match &user.op {
                    Op::Cast(_) | Op::Broadcast(_) => pending.push((result, ends_in_k)),
                    Op::Transpose(transpose) if transpose.perm == [1, 0] => {
                        pending.push((result, !ends_in_k));
                    }
                    Op::Gather(gather)
                        if gather.axis == 0 && ty.rank() == 2 && ends_in_k && is_f32 => {}
                    Op::MatMul(_) | Op::GroupedMatMul(_)
                        if user.operands[0] != view && !ends_in_k && is_f32 =>
                    {
                        inputs.push(Some(user.operands[0]));
                    }
                    _ => inputs.push(None),
                }
            }
        }
    }
    let only_input = |(name, inputs): (Name, Vec<_>)| match inputs[..] {
        [Some(input)] => Some((name, input)),
        _ => None,
    };
    found.into_iter().filter_map(only_input).collect()
}

impl QuantizationPlan {
    /// The name of the factors of the weight that `node` multiplies by or looks rows up in.
    fn factors_for(&self, graph: &Graph, node: &Node) -> Option<&Name> {
        let weight = match node.op {
            Op::MatMul(_) | Op::GroupedMatMul(_) => node.operands[1],
            Op::Gather(_) => node.operands[0],
            _ => return None,
        };
        let planned = self.weights.get(weight_behind(graph, weight)?)?;
        planned.rotation.as_ref()
    }

    /// What replaces `expr`, if it reads a weight that is rotated.
    pub(super) fn rotated<'g>(&self, expr: Expr<'g>) -> Option<Expr<'g>> {
        let name = expr.with_node(|graph, node| self.factors_for(graph, node))??;
        let (op, mut operands) = expr.definition()?;
        let builder = expr.builder();
        let shape = self.rotations[name].shape().map(Dim::from);
        let factors = Type::new(DType::F32, shape.clone());
        let factors = builder.apply(frozen(name.clone(), factors), &[]);
        let in_blocks = |x: Expr<'g>| x.reshape(&[&x.shape()[..x.last_axis()], &shape].concat());
        if let Op::Gather(_) = op {
            let rows = builder.apply(Hadamard {}, &[in_blocks(expr)]) * factors;
            return Some(rows.reshape(&expr.shape()));
        }
        let rotate = |x: Expr<'g>| {
            let blocks = in_blocks(x);
            let rotated = builder.apply(Hadamard {}, &[blocks, factors.broadcast(&blocks.shape())]);
            rotated.reshape(&x.shape())
        };
        operands[0] = match (&op, operands[0].matches::<Gather, 2>()) {
            // A token is rotated once, and not for each of its experts.
            (Op::GroupedMatMul(_), Some((Gather { axis: 0 }, [tokens, indices])))
                if tokens.rank() == 2 =>
            {
                rotate(tokens).gather(0, indices)
            }
            _ => rotate(operands[0]),
        };
        Some(builder.apply(op, &operands))
    }

    /// `graph` with further outputs, whose sums over some runs are the [`InputStatistics`]. For each
    /// rotation in turn come the squares, and then any Gram matrices.
    pub fn with_statistics(&self, graph: &Graph, has_grams: bool) -> Graph {
        let mut inputs = BTreeMap::new();
        for node in graph.nodes() {
            if let (Op::MatMul(_) | Op::GroupedMatMul(_), Some(name)) =
                (&node.op, self.factors_for(graph, node))
            {
                inputs.insert(name.clone(), node.operands[0]);
            }
        }
        let ports = inputs.into_iter().map(|(name, value)| Port { name, value });
        let tapped = graph.clone().with_outputs(ports);

        let builder = Builder::new();
        let outputs = tapped.inline(&builder, &tapped.declare_inputs(&builder));
        let outputs = outputs.expect("a copy is well typed");
        let (own, taps) = outputs.split_at(graph.outputs().len());
        for (port, &output) in graph.outputs().iter().zip(own) {
            builder.output(port.name.clone(), output);
        }
        for ((name, rotation), x) in self.rotations.iter().zip(taps) {
            let rows = Dim::product(&x.shape()[..x.last_axis()]);
            let x = x.reshape(&[rows, rotation.len.into()]);
            builder.output(
                format!("{name}.squares"),
                (x * x).reduce(Reduction::Sum, &[0]),
            );
            for window in rotation.windows().filter(|_| has_grams) {
                let part = x.slice(1, &window.start.into(), &window.len().into(), 1);
                let gram = part.transpose_matrix().matmul(part);
                builder.output(format!("{name}.gram.{}", window.start), gram);
            }
        }
        builder.finish().expect("the statistics are well typed")
    }
}
