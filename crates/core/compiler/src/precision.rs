//! Which matmuls and convolutions of `f32` may round their operands, and to what.

use std::collections::{BTreeMap, HashSet};

use schwann_ir::{DType, Graph, LIVE_WEIGHT, Name, Node, Op, Value};
use schwann_plan::Format;

use crate::Backend;

/// Weights are prepared in a few steps; a longer search for them would make compiling quadratic.
const MAX_NODES: usize = 64;

/// The format of each matmul and convolution. By default all are `f32`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Precision {
    /// For matmuls and convolutions with weights, frozen or live.
    pub weighted: Format,
    /// For matmuls of two computed tensors.
    pub computed: Format,
    /// Layers that have a format of their own.
    pub exceptions: BTreeMap<Name, Format>,
}

/// A matmul or a convolution whose operands can be narrowed.
#[derive(Clone, Debug, PartialEq)]
pub struct Layer {
    /// The name of its weight, or else of its node in the source model.
    pub name: Name,
    /// Whether one operand is a weight, frozen or live.
    pub is_weighted: bool,
    /// Whether it multiplies enough for each row to repay quantizing that row.
    pub repays_quantizing: bool,
}

/// A layer's sizes as a GEMM. `None` stands for a symbolic size.
struct GemmSizes {
    /// The length of a contiguous row of the left operand.
    row_len: Option<usize>,
    /// How many such rows go into one sum.
    taps: usize,
    /// How many rows are quantized, counting each pass over them, for each row of the result.
    passes: usize,
    columns: Option<usize>,
}

impl GemmSizes {
    fn of(graph: &Graph, node: &Node) -> Option<Self> {
        let right = graph.ty(*node.operands.get(1)?);
        match &node.op {
            Op::MatMul(_) => Some(Self {
                row_len: right.shape[right.rank() - 2].as_size(),
                taps: 1,
                passes: 1,
                columns: right.shape[right.rank() - 1].as_size(),
            }),
            Op::GroupedMatMul(op) => Some(Self {
                row_len: right.shape[0].as_size(),
                taps: 1,
                passes: 1,
                columns: right.shape[1].as_size().map(|columns| columns / op.groups),
            }),
            Op::Conv(conv) => {
                let shape = right.static_shape()?;
                let taps = shape[2..].iter().product();
                // An image is read twice: for its scale, and to round it.
                let passes = conv.strides.iter().copied().fold(2, usize::saturating_mul);
                Some(Self {
                    row_len: Some(shape[1]),
                    taps,
                    passes: if taps == 1 { 1 } else { passes },
                    columns: Some(shape[0] / conv.groups),
                })
            }
            _ => None,
        }
    }

    fn repays_quantizing(&self) -> bool {
        /// Quantizing a row takes as long as this many multiply-adds.
        const ROW_COST: usize = 2048;
        /// Each of its elements adds this many.
        const ELEMENT_COST: usize = 24;
        let (Some(len), Some(columns)) = (self.row_len, self.columns) else {
            return true;
        };
        len / 2 * self.taps * columns / self.passes > ROW_COST + len * ELEMENT_COST
    }
}

impl Layer {
    /// `node`, if it is a matmul or convolution of floats that is large enough to gain from narrow
    /// operands. That leaves out the outer products of RoPE, which could not bear the rounding.
    pub fn of(graph: &Graph, node: &Node) -> Option<Self> {
        const LEAST: usize = 16;
        let sizes = GemmSizes::of(graph, node)?;
        let left = graph.ty(node.operands[0]);
        let right = graph.ty(node.operands[1]);
        // A matrix times a vector has its outputs in rows.
        let is_left_weighted =
            matches!(node.op, Op::MatMul(_)) && weight_behind(graph, node.operands[0]).is_some();
        let outputs = if is_left_weighted {
            left.shape[left.rank() - 2].as_size()
        } else {
            sizes.columns
        };
        let is_small = sizes.row_len.is_some_and(|len| len * sizes.taps < LEAST)
            || outputs.is_some_and(|outputs| outputs < LEAST);
        if is_small || !matches!(right.dtype, DType::F32 | DType::F16 | DType::BF16) {
            return None;
        }
        let mut operands = node.operands.iter().copied().rev();
        let weight = operands
            .clone()
            .find_map(|value| weight_behind(graph, value));
        Some(Self {
            name: weight.unwrap_or(&node.origin).clone(),
            is_weighted: weight.is_some() || operands.any(|value| is_live_weight(graph, value)),
            repays_quantizing: sizes.repays_quantizing(),
        })
    }
}

impl Precision {
    /// The format that the user has asked for `layer`, which may be `Auto`.
    pub fn requested(&self, layer: &Layer) -> Format {
        let usual = if layer.is_weighted {
            self.weighted
        } else {
            self.computed
        };
        self.exceptions.get(&layer.name).copied().unwrap_or(usual)
    }

    /// The format that `layer` gets on `backend`. It is never `Auto`.
    pub fn format_of(&self, layer: &Layer, backend: &dyn Backend) -> Format {
        backend.matmul_format(self.requested(layer), layer.repays_quantizing)
    }

    /// The format that the matmul or convolution `node` gets on `backend`.
    pub fn format_for(&self, graph: &Graph, node: &Node, backend: &dyn Backend) -> Format {
        if *self == Self::default() {
            return Format::F32;
        }
        Layer::of(graph, node).map_or(Format::F32, |layer| self.format_of(&layer, backend))
    }
}

/// Whether `value` is made from live weights, and from no other input.
fn is_live_weight(graph: &Graph, value: Value) -> bool {
    let mut seen = HashSet::from([value]);
    let mut pending = vec![value];
    let mut has_weight = false;
    while let Some(value) = pending.pop() {
        match graph.producer(value) {
            Some(node) if node.op.is_dynamic() || seen.len() > MAX_NODES => return false,
            Some(node) => pending.extend(
                node.operands
                    .iter()
                    .filter(|&&operand| seen.insert(operand)),
            ),
            None if graph
                .inputs()
                .iter()
                .any(|port| port.value == value && port.name.starts_with(LIVE_WEIGHT)) =>
            {
                has_weight = true;
            }
            None => return false,
        }
    }
    has_weight
}

/// The largest weight that `value` is made from, if it is made from nothing but frozen weights and
/// constants.
pub fn weight_behind(graph: &Graph, value: Value) -> Option<&Name> {
    let mut seen = HashSet::from([value]);
    let mut pending = vec![value];
    let mut weights = Vec::new();
    while let Some(value) = pending.pop() {
        let node = graph
            .producer(value)
            .filter(|node| !node.op.is_dynamic() && seen.len() <= MAX_NODES)?;
        if let Op::Param(param) = &node.op {
            weights.push(Some(param).filter(|param| param.frozen)?);
        }
        pending.extend(
            node.operands
                .iter()
                .filter(|&&operand| seen.insert(operand)),
        );
    }
    weights
        .into_iter()
        .max_by_key(|weight| weight.ty.count().as_size())
        .map(|weight| &weight.name)
}
