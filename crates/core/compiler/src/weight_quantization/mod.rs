//! Weight-only quantization: which of a model's weights are stored in fewer bits, and the graph
//! that reads them so. Rounding their values is the CPU back end's work.
//!
//! `uses` finds how the graph reads each weight, `bits` gives each its format, and `rotation` moves
//! a matmul into a basis that suits quantization.

mod bits;
mod rotation;
mod uses;

use std::collections::BTreeMap;

use bits::Sizes;
pub use rotation::{InputStatistics, Rotation};
use schwann_ir::ops::{Cast, Dequantize, Param, Variant};
use schwann_ir::{DType, Dim, Expr, Graph, Name, Op, Type};
use uses::{Use, find_uses};

/// What weights are stored as.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum WeightFormat {
    /// As the model has them.
    #[default]
    F32,
    /// `bfloat16`.
    Bf16,
    /// Eight bits, with a scale for each block.
    Int8,
    /// Four bits, with a scale for each block. Embedding tables, whose errors no sum averages out,
    /// and the smallest matrices get more.
    Int4,
}

impl WeightFormat {
    /// Every format.
    pub const ALL: [Self; 4] = [Self::F32, Self::Bf16, Self::Int8, Self::Int4];

    /// The name that users write.
    pub fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::Bf16 => "bf16",
            Self::Int8 => "int8",
            Self::Int4 => "int4",
        }
    }

    /// The inverse of [`WeightFormat::name`].
    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|format| format.name() == name)
    }
}

/// Which weights of a graph are stored in fewer bits, and how.
pub struct QuantizationPlan {
    /// The weights that change. One that is taken out stays as it is.
    pub weights: BTreeMap<Name, QuantizedWeight>,
    /// The rotations that some of them are in, by the name of the weight with their factors.
    pub rotations: BTreeMap<Name, Rotation>,
}

/// How one weight is stored.
pub struct QuantizedWeight {
    /// The weights that replace it: `bfloat16` values, or codes and their `bfloat16` scales.
    pub parts: Vec<Param>,
    /// How its values are cut into blocks of codes, unless they become `bfloat16`.
    pub blocks: Option<Blocks>,
    /// The rotation that it is in.
    pub rotation: Option<Name>,
}

/// A weight as a matrix, with blocks of symmetric codes along its rows. The last block of a row is
/// filled up with zeros.
#[derive(Clone, Copy)]
pub struct Blocks {
    /// The number of rows.
    pub rows: usize,
    /// The values in a row.
    pub row_len: usize,
    /// Whether the weight holds the matrix column by column.
    pub is_transposed: bool,
    /// The values that share a scale.
    pub block_len: usize,
    /// The format of the codes.
    pub codes: Dequantize,
}

impl Blocks {
    /// The shape of the codes. The scales lack its last axis.
    pub fn shape(self) -> [usize; 3] {
        let blocks = self.row_len.div_ceil(self.block_len);
        [self.rows, blocks, self.block_len * self.codes.bits / 8]
    }
}

impl QuantizationPlan {
    /// A plan that rounds each matrix, filter and embedding table of `graph` by itself.
    pub fn plain(graph: &Graph, format: WeightFormat) -> Self {
        Self::new(graph, format, false)
    }

    /// A plan with less error in fewer bytes, for a model whose [`InputStatistics`] can be measured
    /// and whose matmuls multiply bytes.
    pub fn calibrated(graph: &Graph, format: WeightFormat) -> Self {
        Self::new(graph, format, true)
    }

    fn new(graph: &Graph, format: WeightFormat, is_calibrated: bool) -> Self {
        /// Smaller weights would save nothing worth their error.
        const MIN_ELEMENTS: usize = 4096;
        const BLOCK_LEN: usize = 32;
        let nodes = graph.all_nodes();
        let params = nodes.iter().filter_map(|node| Param::of(&node.op));
        let types: BTreeMap<&Name, &Type> = params.map(|param| (&param.name, &param.ty)).collect();
        let count = |ty: &Type| ty.count().as_size().unwrap_or(0);
        let bytes = |ty: &Type| count(ty) * ty.dtype.size();
        let unused_name = |name: &Name, suffix: &str| {
            let mut names = (1..).map(|more| Name::from(format!("{name}{}", suffix.repeat(more))));
            let unused = names.find(|name| !types.contains_key(name));
            unused.expect("there are only so many weights")
        };
        let mut uses = BTreeMap::new();
        find_uses(graph, &mut uses);
        uses.retain(|name, _| {
            let ty = types[name];
            format != WeightFormat::F32
                && ty.rank() >= 2
                && count(ty) >= MIN_ELEMENTS
                && matches!(ty.dtype, DType::F32 | DType::F16 | DType::BF16)
        });
        let matrices = uses.iter().filter(|(_, used)| **used != Use::Table);
        let sizes = Sizes::new(matrices.map(|(name, _)| count(types[name])).collect());
        let inputs = rotation::inputs(graph, &uses);

        let mut weights = BTreeMap::new();
        let mut rotations = BTreeMap::new();
        let mut rotation_of_input = BTreeMap::new();
        for (name, used) in uses {
            let ty = types[&name];
            let mut weight = QuantizedWeight {
                parts: vec![frozen(name.clone(), ty.with_dtype(DType::BF16))],
                blocks: None,
                rotation: None,
            };
            if let Some(shape) = ty.static_shape().filter(|_| format != WeightFormat::Bf16) {
                let (rows, row_len) = used.matrix(&shape);
                let mut blocks = Blocks {
                    rows,
                    row_len,
                    is_transposed: used.is_by_columns(),
                    block_len: BLOCK_LEN,
                    codes: match format {
                        WeightFormat::Int4 if is_calibrated => sizes.calibrated(used, count(ty)),
                        WeightFormat::Int4 => sizes.plain(used, count(ty)),
                        _ => Dequantize::even(8),
                    },
                };
                let input = inputs.get(&name).filter(|_| is_calibrated);
                if let Some((&input, rotation)) = input.zip(Rotation::new(row_len)) {
                    blocks.block_len = rotation.block_len;
                    let factors = rotation_of_input
                        .entry(input)
                        .or_insert_with(|| unused_name(&name, ".factors"));
                    let rotation = rotations.entry(factors.clone()).or_insert(rotation);
                    rotation.weights.push(name.clone());
                    weight.rotation = Some(factors.clone());
                }
                let shape = blocks.shape().map(Dim::from);
                let scales = Type::new(DType::BF16, shape[..2].to_vec());
                weight.parts = vec![
                    frozen(name.clone(), Type::new(DType::U8, shape)),
                    frozen(unused_name(&name, ".scales"), scales),
                ];
                weight.blocks = Some(blocks);
            }
            let stored: usize = weight.parts.iter().map(|part| bytes(&part.ty)).sum();
            if stored < bytes(ty) {
                weights.insert(name, weight);
            }
        }
        Self { weights, rotations }
    }

    /// `graph`, reading its weights as they are planned.
    pub fn apply(&self, graph: &Graph) -> Graph {
        let is_quantized = |name: &Name| self.weights.contains_key(name);
        let rewritten = graph.rewrite(&|expr| {
            let param = expr.matches::<Param, 0>();
            match param.and_then(|(param, [])| self.weights.get(&param.name)) {
                Some(stored) => dequantize(expr, stored),
                None => without_round_trip(expr, &is_quantized)
                    .or_else(|| self.rotated(expr))
                    .unwrap_or(expr),
            }
        });
        rewritten.expect("the weights keep their types")
    }
}

fn frozen(name: Name, ty: Type) -> Param {
    Param {
        name,
        ty,
        frozen: true,
    }
}

/// The expression that computes `weight` from its stored parts.
fn dequantize<'g>(weight: Expr<'g>, stored: &QuantizedWeight) -> Expr<'g> {
    let part = |index: usize| weight.builder().apply(stored.parts[index].clone(), &[]);
    let Some(blocks) = stored.blocks else {
        return part(0).cast(weight.dtype());
    };
    let scales = part(1).cast(DType::F32);
    let zeros = scales
        .scalar(blocks.codes.middle().into())
        .broadcast(&scales.shape());
    let padded = weight
        .builder()
        .apply(blocks.codes, &[part(0), scales, zeros]);
    let rows = padded.slice(1, &Dim::ZERO, &blocks.row_len.into(), 1);
    let values = if blocks.is_transposed {
        rows.transpose_matrix()
    } else {
        rows
    };
    values.reshape(&weight.shape()).cast(weight.dtype())
}

/// A weight of 16 bits that the graph widens at once need not be rounded to those bits on the way.
fn without_round_trip<'g>(
    expr: Expr<'g>,
    is_quantized: &dyn Fn(&Name) -> bool,
) -> Option<Expr<'g>> {
    let (_, [narrow]) = expr.matches::<Cast, 1>()?;
    let (_, [wide]) = narrow
        .matches::<Cast, 1>()
        .filter(|(_, [wide])| wide.ty() == expr.ty())?;
    let mut source = wide;
    loop {
        match source.definition()? {
            (Op::Transpose(_) | Op::Reshape(_) | Op::Slice(_) | Op::Dequantize(_), operands) => {
                source = operands[0]
            }
            (Op::Param(codes), _) => return is_quantized(&codes.name).then_some(wide),
            _ => return None,
        }
    }
}
