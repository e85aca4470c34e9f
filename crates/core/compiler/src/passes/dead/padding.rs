//! Leaves out the padding of a batch of sequences.
//!
//! A token is live if some attention sees it as a key, or an output reads it. The live tokens of
//! all sequences are packed into one long sequence, and stay packed through every operator that
//! treats tokens separately. Liveness follows from the attention bias as the model computes it, so
//! the result is right for any mask.

use std::collections::HashSet;

use schwann_ir::ops::{Attention, BinaryFn, Comparison, Reduction, Sequences, Slice, UnaryFn};
use schwann_ir::{Builder, DType, Dim, Expr, Graph, Node, Op, TypeError, Value};

use super::tokens::{Axes, LiveCounts, LiveTokens};
use super::{Copies, Demand, demands};
use crate::axes::{as_slice, repeats, resized, sources};

/// A node that needs only some tokens of an operand, and how to tell which.
enum TokenReader {
    /// Attention, with its bias.
    Keys(Value),
    /// A multiplication by a weight for each token, as in a masked mean.
    Weighted(Value),
    Slice(Slice),
}

/// `graph` on packed tokens, or `None` unless some attention has dead queries.
pub(super) fn pack(graph: &Graph, counts: LiveCounts) -> Result<Option<Graph>, TypeError> {
    let Some(batch) = Batch::of(graph) else {
        return Ok(None);
    };
    let mut readers = Vec::new();
    let mut has_dead_queries = false;
    let demands = demands(graph, |node, needed| {
        let (demand, reader) = batch.demand(node, needed);
        has_dead_queries |=
            matches!(reader, Some(TokenReader::Keys(_))) && demand.operands[0].is_some();
        readers.extend(reader);
        demand
    });
    if !has_dead_queries {
        return Ok(None);
    }

    // The nodes that decide which tokens are live come first.
    let builder = Builder::new();
    let mut copies = Copies::of_inputs(graph, &builder);
    let deciding = ancestors(graph, readers.iter().filter_map(TokenReader::source));
    let (early, late): (Vec<_>, Vec<_>) = graph
        .nodes()
        .iter()
        .zip(demands)
        .partition(|(node, _)| deciding.contains(&node.results[0]));
    for (node, _) in early {
        builder.set_origin(node.origin.clone());
        copies.keep(
            node,
            &node
                .operands
                .iter()
                .map(|&operand| copies.get(operand).0)
                .collect::<Vec<_>>(),
        )?;
    }
    builder.set_origin("");
    let mut read: Vec<Expr> = readers
        .iter()
        .map(|reader| reader.tokens_read(&copies, &batch.shape))
        .collect();
    read.sort_by_key(|flags| flags.value());
    read.dedup();
    let live = read
        .into_iter()
        .reduce(|a, b| a.binary(BinaryFn::Or, b))
        .expect("an attention reads some");
    let tokens = LiveTokens::new(counts.apply(live), batch.unused_symbol());

    for (node, demand) in late {
        builder.set_origin(node.origin.clone());
        let operand =
            |index: usize, wanted: Option<Axes>| match (copies.get(node.operands[index]), wanted) {
                ((whole, None), Some(axes)) => tokens.pack(whole, axes),
                ((packed, Some(axes)), None) => tokens.unpack(packed, axes),
                ((x, _), _) => x,
            };
        let as_demanded = || {
            demand
                .operands
                .iter()
                .enumerate()
                .map(|(index, &axes)| operand(index, axes))
        };
        if let (Op::Attention(attention), true) = (&node.op, batch.has_packed_kernel(node)) {
            let operands: Vec<Expr> = as_demanded().collect();
            copies.define(
                node,
                tokens.attend(attention, &operands, demand.result.is_some()),
                demand.result,
            );
        } else if let Some(axes) = demand.result {
            let op = tokens
                .sizes(axes)
                .fold(node.op.clone(), |op, (axis, size)| resized(op, axis, &size));
            copies.define(
                node,
                builder.apply(op, &as_demanded().collect::<Vec<_>>()),
                Some(axes),
            );
        } else {
            copies.keep(
                node,
                &(0..node.operands.len())
                    .map(|index| operand(index, None))
                    .collect::<Vec<_>>(),
            )?;
        }
    }
    copies.add_outputs(graph);
    builder.finish().map(Some)
}

/// The sequences whose padding is left out: those that the first masked attention takes its keys
/// from.
struct Batch<'a> {
    graph: &'a Graph,
    /// The number of sequences, and their padded length.
    shape: [Dim; 2],
    /// For each value, whether it depends on a matmul, a convolution or an attention. Only the
    /// other values can decide which tokens are live.
    is_late: Vec<bool>,
}

impl<'a> Batch<'a> {
    fn of(graph: &'a Graph) -> Option<Self> {
        let mut is_late = vec![false; graph.value_count()];
        for node in graph.nodes() {
            // Nodes will change places, which sizes that depend on data do not allow.
            let result = node.results.first().filter(|_| !node.op.is_dynamic())?;
            let multiplies = matches!(node.op, Op::MatMul(_) | Op::Conv(_) | Op::Attention(_));
            is_late[result.index()] =
                multiplies || node.operands.iter().any(|operand| is_late[operand.index()]);
        }
        let bias = graph.ty(graph
            .nodes()
            .iter()
            .find_map(|node| mask_of(graph, node, &is_late))?);
        Some(Self {
            graph,
            shape: [bias.shape[0].clone(), bias.shape[bias.rank() - 1].clone()],
            is_late,
        })
    }

    fn demand(&self, node: &Node, needed: Option<Axes>) -> (Demand<Axes>, Option<TokenReader>) {
        let mut demand = Demand::whole(node);
        if let Some(bias) = self.mask(node) {
            let axes = Some([Some(0), Some(self.graph.ty(bias).rank() - 2)]);
            let queries = needed.filter(|_| needed == axes);
            demand.operands[..3].copy_from_slice(&[queries, axes, axes]);
            demand.result = queries.filter(|_| self.has_packed_kernel(node));
            return (demand, Some(TokenReader::Keys(bias)));
        }
        if let Some(demand) = needed.and_then(|axes| self.propagate(node, axes)) {
            return (demand, None);
        }
        let Some((operand, reader)) = self.as_reader(node) else {
            return (demand, None);
        };
        demand.operands[operand] = Some([Some(0), Some(1)]);
        (demand, Some(reader))
    }

    fn propagate(&self, node: &Node, axes: Axes) -> Option<Demand<Axes>> {
        let [sequences, places] = axes.map(|axis| sources(self.graph, node, axis?));
        let part = |((&operand, sequence), place)| match (sequence, place) {
            (None, None) => Some(None),
            (Some(a), Some(b)) => (a != b).then_some(Some([sequence, place])),
            // Such as the weights of a matmul, which all sequences share.
            (Some(axis), None) | (None, Some(axis)) => {
                repeats(self.graph, operand, axis).then_some(Some([sequence, place]))
            }
        };
        let operands = node
            .operands
            .iter()
            .zip(sequences?)
            .zip(places?)
            .map(part)
            .collect::<Option<_>>()?;
        Some(Demand {
            result: Some(axes),
            operands,
        })
    }

    /// The operand of `node` that it reads only some tokens of.
    fn as_reader(&self, node: &Node) -> Option<(usize, TokenReader)> {
        let is_tokens =
            |x: Value| self.is_late[x.index()] && self.graph.ty(x).shape.starts_with(&self.shape);
        if let Some(slice) = as_slice(self.graph, node) {
            return (slice.axis == 1 && is_tokens(node.operands[0]))
                .then_some((0, TokenReader::Slice(slice)));
        }
        let is_factor = |x: Value| {
            let ty = self.graph.ty(x);
            let is_for_each_token = ty.shape.starts_with(&self.shape) && !repeats(self.graph, x, 1);
            is_for_each_token
                && !self.is_late[x.index()]
                && (2..ty.rank()).all(|axis| repeats(self.graph, x, axis))
        };
        let multiplies = matches!(&node.op, Op::Binary(binary) if binary.function == BinaryFn::Mul);
        let operand = (0..2).find(|&at| {
            multiplies && is_tokens(node.operands[at]) && is_factor(node.operands[1 - at])
        })?;
        Some((operand, TokenReader::Weighted(node.operands[1 - operand])))
    }

    /// The bias of `node`, if it is an attention that may hide some tokens of this batch.
    fn mask(&self, node: &Node) -> Option<Value> {
        let bias = mask_of(self.graph, node, &self.is_late)?;
        let has_tokens = |operand: usize, from_end: usize| {
            let shape = &self.graph.ty(node.operands[operand]).shape;
            [&shape[0], &shape[shape.len() - from_end]] == self.shape.each_ref()
        };
        (has_tokens(1, 2) && has_tokens(2, 2) && has_tokens(3, 1)).then_some(bias)
    }

    /// Whether `node` is an attention that can run on packed tokens. Any other masked attention
    /// gets its operands unpacked.
    fn has_packed_kernel(&self, node: &Node) -> bool {
        self.mask(node)
            .is_some_and(|bias| repeats(self.graph, bias, self.graph.ty(bias).rank() - 2))
    }

    fn unused_symbol(&self) -> Dim {
        let taken: Vec<&Dim> = self
            .graph
            .inputs()
            .iter()
            .flat_map(|port| &self.graph.ty(port.value).shape)
            .collect();
        let mut candidates =
            (0..).map(|primes| Dim::symbol(&format!("live_tokens{}", "_".repeat(primes))));
        candidates
            .find(|symbol| !taken.contains(&symbol))
            .expect("the names do not end")
    }
}

/// The bias of `node`, if it is an attention whose bias is known early and can differ between keys.
fn mask_of(graph: &Graph, node: &Node, is_late: &[bool]) -> Option<Value> {
    let Op::Attention(Attention {
        causal: false,
        sequences: Sequences::Dense,
        ..
    }) = node.op
    else {
        return None;
    };
    let bias = *node.operands.get(3)?;
    let rank = graph.ty(node.results[0]).rank();
    (rank >= 3 && !is_late[bias.index()] && !repeats(graph, bias, rank - 1)).then_some(bias)
}

fn ancestors(graph: &Graph, values: impl Iterator<Item = Value>) -> HashSet<Value> {
    let mut found = HashSet::new();
    let mut pending = values.collect::<Vec<_>>();
    while let Some(value) = pending.pop() {
        if found.insert(value) {
            pending.extend(
                graph
                    .producer(value)
                    .into_iter()
                    .flat_map(|node| &node.operands),
            );
        }
    }
    found
}

impl TokenReader {
    fn source(&self) -> Option<Value> {
        match *self {
            Self::Keys(value) | Self::Weighted(value) => Some(value),
            Self::Slice(_) => None,
        }
    }

    /// The tokens that this reader needs, as `bool[sequences, length]`.
    fn tokens_read<'g>(&self, copies: &Copies<'g, Axes>, batch: &[Dim; 2]) -> Expr<'g> {
        /// A key with a bias above this leaves no weight for one that is masked.
        const VISIBLE: f64 = -1e20;
        let not = |x: Expr<'g>| x.unary(UnaryFn::Not);
        let flags = match self {
            Self::Keys(bias) => {
                let bias = copies.get(*bias).0.without_repeats().cast(DType::F32);
                let last = bias.last_axis();
                let queries: Vec<usize> = (1..bias.last_axis()).collect();
                let is_hidden = bias
                    .reduce(Reduction::Max, &queries)
                    .compare(Comparison::AtMost, bias.scalar(Attention::MASKED));
                let best = bias
                    .reduce(Reduction::Max, &[last])
                    .reduce(Reduction::Min, &queries);
                let is_dead = is_hidden.binary(
                    BinaryFn::And,
                    bias.scalar(VISIBLE).compare(Comparison::Less, best),
                );
                not(is_dead).reshape(&[bias.dim(0), bias.dim(last)])
            }
            Self::Weighted(factor) => {
                let factor = copies.get(*factor).0.without_repeats();
                not(factor.compare(Comparison::Equal, factor.scalar(0.0)))
                    .reshape(&factor.shape()[..2])
            }
            Self::Slice(Slice {
                start, len, step, ..
            }) => {
                let builder = copies.builder;
                let last = start + &((len - &Dim::ONE) * (*step).into());
                let place = builder.iota(&batch[1]);
                let ends = [start.smaller(&last), start.larger(&last)];
                let [low, high] = ends.map(|end| builder.size(&end));
                low.compare(Comparison::AtMost, place)
                    .binary(BinaryFn::And, place.compare(Comparison::AtMost, high))
            }
        };
        flags.broadcast(batch)
    }
}
