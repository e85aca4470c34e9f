//! Merges the matmuls that apply different frozen weights to one operand, such as the projections
//! of queries, keys and values, into one matmul on their concatenated weights.

use std::collections::{BTreeMap, HashMap};

use schwann_ir::ops::{BinaryFn, Kind};
use schwann_ir::{Builder, DType, Dim, Expr, Graph, Node, Op, Value};

use crate::{Backend, Precision, weight_behind};

/// With more, all their results would be alive from the first one's use to the last one's.
const MOST_MERGED: usize = 4;

/// A matmul with a frozen weight, and the bias that is added to it, if one is.
#[derive(Clone, Copy)]
struct Projection<'a> {
    matmul: &'a Node,
    bias: Option<Value>,
    /// The result, after the bias.
    result: Value,
}

/// `graph` with its projections merged, if any can be.
pub(crate) fn merge_matmuls(
    graph: &Graph,
    backend: &dyn Backend,
    precision: &Precision,
) -> Option<Graph> {
    let groups = siblings(graph, backend, precision);
    if groups.is_empty() {
        return None;
    }
    let group_at: HashMap<Value, &[Projection]> = groups
        .iter()
        .map(|group| (group[0].matmul.results[0], &group[..]))
        .collect();

    let builder = Builder::new();
    let mut copier = Copier {
        graph,
        builder: &builder,
        copies: vec![None; graph.value_count()],
    };
    for (port, input) in graph.inputs().iter().zip(graph.declare_inputs(&builder)) {
        copier.copies[port.value.index()] = Some(input);
    }
    for node in graph.nodes() {
        if let Some(group) = group_at.get(&node.results[0]) {
            copier.merge(group);
        }
        copier.copy(node.results[0]);
    }
    for port in graph.outputs() {
        builder.output(port.name.clone(), copier.copy(port.value));
    }
    Some(builder.finish().expect("merging keeps a graph well typed"))
}

/// The groups of projections that can be merged, each in the graph's order.
fn siblings<'a>(
    graph: &'a Graph,
    backend: &dyn Backend,
    precision: &Precision,
) -> Vec<Vec<Projection<'a>>> {
    let users = graph.users();
    let mut alike = BTreeMap::<_, Vec<Projection>>::new();
    for matmul in graph.nodes() {
        let (Op::MatMul(_), &[left, right]) = (&matmul.op, &matmul.operands[..]) else {
            continue;
        };
        let product = matmul.results[0];
        let is_layer = graph.ty(product).dtype == DType::F32
            && is_frozen(graph, right, 2)
            && weight_behind(graph, left).is_none();
        if !is_layer {
            continue;
        }
        let mut projection = Projection {
            matmul,
            bias: None,
            result: product,
        };
        if let [add] = users[product.index()][..]
            && matches!(&add.op, Op::Binary(binary) if binary.function == BinaryFn::Add)
            && let Some(&bias) = add.operands.iter().find(|&&own| is_frozen(graph, own, 1))
        {
            projection.bias = Some(bias);
            projection.result = add.results[0];
        }
        let format = precision.format_for(graph, matmul, backend).name();
        let key = (left, format, projection.bias.is_some(), form(graph, right));
        alike.entry(key).or_default().push(projection);
    }
    let groups = alike.values().flat_map(|all| all.chunks(MOST_MERGED));
    groups
        .filter(|group| group.len() > 1)
        .map(<[_]>::to_vec)
        .collect()
}

/// Whether `value` is a frozen tensor of this `rank`, or one that is broadcast over leading axes.
fn is_frozen(graph: &Graph, mut value: Value, rank: usize) -> bool {
    let shape = &graph.ty(value).shape;
    if let Some(node) = graph.producer(value)
        && let Op::Broadcast(_) = node.op
    {
        value = node.operands[0];
    }
    let own = graph.ty(value);
    own.rank() == rank
        && shape.ends_with(&own.shape)
        && own.static_shape().is_some()
        && weight_behind(graph, value).is_some()
}

/// How a weight is stored, without its sizes. Only weights that are stored alike stay as narrow
/// when they are concatenated.
fn form(graph: &Graph, value: Value) -> String {
    let dtype = graph.ty(value).dtype;
    let Some(node) = graph.producer(value) else {
        return dtype.to_string();
    };
    let mut form = format!("{dtype} {}", node.op.mnemonic());
    if let Op::Dequantize(dequantize) = &node.op {
        let blocks = &graph.ty(node.operands[0]).shape[1..];
        form += &format!(" {dequantize:?} {blocks:?}");
    }
    if node.op.kind() == Kind::View || matches!(node.op, Op::Cast(_) | Op::Dequantize(_)) {
        for &operand in &node.operands {
            form += &format!("({})", self::form(graph, operand));
        }
    }
    form
}

/// Copies a graph into a builder.
struct Copier<'a, 'g> {
    graph: &'a Graph,
    builder: &'g Builder,
    copies: Vec<Option<Expr<'g>>>,
}

impl<'g> Copier<'_, 'g> {
    /// The copy of `value`. Only weights are asked for ahead of their turn, so this never recurses
    /// far.
    fn copy(&mut self, value: Value) -> Expr<'g> {
        if let Some(copy) = self.copies[value.index()] {
            return copy;
        }
        let node = self.graph.producer(value).expect("inputs have copies");
        let operands: Vec<Expr> = node.operands.iter().map(|&own| self.copy(own)).collect();
        self.builder.set_origin(node.origin.clone());
        let results = self.builder.apply_all(node.op.clone(), &operands);
        for (old, new) in node.results.iter().zip(results) {
            self.copies[old.index()] = Some(new);
        }
        self.copy(value)
    }

    /// The copy of `value` from before its broadcast, whose sizes may not be bound yet.
    fn copy_unbroadcast(&mut self, value: Value) -> Expr<'g> {
        match self.graph.producer(value) {
            Some(node) if matches!(node.op, Op::Broadcast(_)) => self.copy(node.operands[0]),
            _ => self.copy(value),
        }
    }

    /// Defines the results of `group` as slices of one matmul.
    fn merge(&mut self, group: &[Projection]) {
        let left = self.copy(group[0].matmul.operands[0]);
        let mut weights = Vec::new();
        let mut biases = Vec::new();
        for projection in group {
            weights.push(self.copy_unbroadcast(projection.matmul.operands[1]));
            if let Some(bias) = projection.bias {
                biases.push(self.copy_unbroadcast(bias));
            }
        }

        self.builder.set_origin(group[0].matmul.origin.clone());
        let mut merged = left.matmul(concat(&weights, 1));
        if !biases.is_empty() {
            merged = merged + concat(&biases, 0);
        }
        let mut start = Dim::ZERO;
        for (projection, weight) in group.iter().zip(weights) {
            let part = merged.slice(merged.last_axis(), &start, &weight.dim(1), 1);
            self.copies[projection.result.index()] = Some(part);
            start = start + weight.dim(1);
        }
    }
}

/// `parts` joined along `axis`, as near to their stored form as possible.
fn concat<'g>(parts: &[Expr<'g>], axis: usize) -> Expr<'g> {
    concat_operands(parts, axis).unwrap_or_else(|| parts[0].builder().concat(parts, axis))
}

/// `parts` joined by joining their operands, if one operator makes them all and allows that.
fn concat_operands<'g>(parts: &[Expr<'g>], axis: usize) -> Option<Expr<'g>> {
    if let Some(value) = parts[0].as_scalar()
        && parts.iter().all(|part| part.as_scalar() == Some(value))
    {
        let mut shape = parts[0].shape();
        shape[axis] = parts.iter().fold(Dim::ZERO, |len, own| len + own.dim(axis));
        return Some(parts[0].scalar(value).broadcast(&shape));
    }

    let (op, first) = parts[0].definition()?;
    let source_axis = match &op {
        Op::Transpose(transpose) => transpose.perm[axis],
        Op::Slice(slice) if slice.axis != axis => axis,
        Op::Dequantize(_) if axis < parts[0].last_axis() => axis,
        Op::Cast(_) => axis,
        _ => return None,
    };
    let without_axis = |x: Expr| {
        let mut ty = x.ty();
        ty.shape.remove(source_axis);
        ty
    };
    let mut sources = vec![Vec::new(); first.len()];
    for part in parts {
        let (_, operands) = part.definition().filter(|(own, _)| *own == op)?;
        for (index, operand) in operands.into_iter().enumerate() {
            if without_axis(operand) != without_axis(first[index]) {
                return None;
            }
            sources[index].push(operand);
        }
    }
    let joined: Vec<Expr> = sources.iter().map(|own| concat(own, source_axis)).collect();
    Some(parts[0].builder().apply(op, &joined))
}
