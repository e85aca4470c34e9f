//! Which products of `f32` may round their operands, and to what.

use std::collections::{BTreeMap, HashSet};

use schwann_cpu::Target;
use schwann_ir::{DType, Graph, LIVE_WEIGHT, Name, Node, Op, Value};

use crate::Abilities;

/// Weights are prepared in a few steps; a longer search for them would make compiling quadratic.
const MAX_NODES: usize = 64;

/// What the operands of a product are rounded to. Sums always have 32 bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Format {
    /// Nothing.
    #[default]
    F32,
    /// `bfloat16`.
    Bf16,
    /// `float16`.
    Fp16,
    /// 16-bit integers, with a step for each row.
    Int16,
    /// 8-bit integers, with a step for each row, after a rotation.
    Int8,
    /// Whichever of `Int16` and `F32` is faster, for the layer and the CPU. No CPU that there are
    /// kernels for is faster in `bfloat16`, which is less accurate.
    Auto,
}

impl Format {
    /// Every format.
    pub const ALL: [Format; 6] = [
        Self::F32,
        Self::Bf16,
        Self::Fp16,
        Self::Int16,
        Self::Int8,
        Self::Auto,
    ];

    /// The name that users write.
    pub fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::Bf16 => "bf16",
            Self::Fp16 => "fp16",
            Self::Int16 => "int16",
            Self::Int8 => "int8",
            Self::Auto => "auto",
        }
    }

    /// The inverse of [`Format::name`].
    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|format| format.name() == name)
    }

    /// What a GPU makes of it. Integers would be no faster there, so those products stay exact.
    #[must_use]
    pub fn on_gpu(self, gpu: Abilities) -> Self {
        match self {
            Self::Auto if gpu.tensor_cores => Self::Fp16,
            Self::Auto | Self::Int16 | Self::Int8 => Self::F32,
            Self::F32 | Self::Bf16 | Self::Fp16 => self,
        }
    }
}

/// The format of each product. By default all are `f32`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Precision {
    /// For matrix products and convolutions with weights, frozen or live.
    pub weighted: Format,
    /// For products of two computed tensors.
    pub computed: Format,
    /// Layers that have a format of their own.
    pub exceptions: BTreeMap<Name, Format>,
}

/// A product that can be narrowed.
#[derive(Clone, Debug, PartialEq)]
pub struct Layer {
    /// That of its weight, or else that of its source node.
    pub name: Name,
    /// Whether one operand is a weight, frozen or live.
    pub is_weighted: bool,
    /// Whether it multiplies enough for each row to repay quantizing that.
    repays: bool,
}

impl Layer {
    /// `node`, if it is a product of floats that is large enough to gain from narrow operands. That
    /// leaves out the outer products of positions and angles, which could not bear the rounding.
    pub fn of(graph: &Graph, node: &Node) -> Option<Self> {
        const LEAST: usize = 16;
        /// Quantizing a row takes as long as this many multiply-adds, and each of its elements as
        /// long as these.
        const ROW_COST: usize = 2048;
        const ELEMENT_COST: usize = 24;
        let right = graph.ty(*node.operands.get(1)?);
        // `passes` is how many rows of `len` are gone through for each row of the result.
        let (len, taps, passes, columns) = match &node.op {
            Op::MatMul(_) => (
                right.shape[right.rank() - 2].as_size(),
                1,
                1,
                right.shape[right.rank() - 1].as_size(),
            ),
            Op::Conv(conv) => {
                let shape = right.static_shape()?;
                let taps = shape[2..].iter().product();
                let places = conv
                    .strides
                    .iter()
                    .fold(1_usize, |all, &stride| all.saturating_mul(stride));
                (
                    Some(shape[1]),
                    taps,
                    if taps == 1 {
                        1
                    } else {
                        places.saturating_mul(2)
                    },
                    Some(shape[0] / conv.groups),
                )
            }
            _ => return None,
        };
        // A matrix times a vector has its outputs in rows.
        let left = graph.ty(node.operands[0]);
        let is_left_weighted =
            matches!(node.op, Op::MatMul(_)) && weight_behind(graph, node.operands[0]).is_some();
        let outputs = if is_left_weighted {
            left.shape[left.rank() - 2].as_size()
        } else {
            columns
        };
        let is_small = [len.map(|len| len * taps), outputs]
            .into_iter()
            .flatten()
            .any(|size| size < LEAST);
        if is_small || !matches!(right.dtype, DType::F32 | DType::F16 | DType::BF16) {
            return None;
        }
        let repays = len.zip(columns).is_none_or(|(len, columns)| {
            len / 2 * taps * columns / passes > ROW_COST + len * ELEMENT_COST
        });
        let weight = node
            .operands
            .iter()
            .rev()
            .find_map(|&operand| weight_behind(graph, operand));
        let is_weighted = weight.is_some()
            || node
                .operands
                .iter()
                .any(|&operand| is_live_weight(graph, operand));
        Some(Self {
            is_weighted,
            repays,
            name: weight.unwrap_or(&node.origin).clone(),
        })
    }
}

impl Precision {
    /// The format of `layer` on `target`, or on a `gpu`. It is never `Auto`.
    pub fn format_of(&self, layer: &Layer, target: Target, gpu: Option<Abilities>) -> Format {
        match (self.asked_for(layer), gpu) {
            (format, Some(gpu)) => format.on_gpu(gpu),
            (Format::Auto, _) if layer.repays && target.has_fast_pairs() => Format::Int16,
            (Format::Auto, _) => Format::F32,
            (format, _) => format,
        }
    }

    /// The format of `layer` as the user has named it.
    pub(crate) fn asked_for(&self, layer: &Layer) -> Format {
        let usual = if layer.is_weighted {
            self.weighted
        } else {
            self.computed
        };
        self.exceptions.get(&layer.name).copied().unwrap_or(usual)
    }

    pub(crate) fn format_for(&self, graph: &Graph, node: &Node, target: Target) -> Format {
        let layer = (*self != Self::default()).then(|| Layer::of(graph, node));
        layer
            .flatten()
            .map_or(Format::F32, |layer| self.format_of(&layer, target, None))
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
pub(crate) fn weight_behind(graph: &Graph, value: Value) -> Option<&Name> {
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
