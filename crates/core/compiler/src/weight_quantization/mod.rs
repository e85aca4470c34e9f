//! Weight-only quantization: stores a model's large weights in fewer bits, and makes the graph
//! dequantize them.

mod rounding;
mod uses;

use std::collections::BTreeMap;

use rounding::{Matrix, to_bf16, zero_point};
use schwann_ir::ops::{Cast, Dequantize, Param, Variant};
use schwann_ir::{DType, Dim, Expr, Graph, Name, Op, Tensor, Type};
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
    /// and the smallest matrices keep eight.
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

/// A parallel loop: `parallel_for(count, work)` calls `work` once for each index below `count`, on
/// any threads.
pub type ParallelFor<'a> = &'a dyn Fn(usize, &(dyn Fn(usize) + Sync));

/// Converts the matrices, filters and embedding tables among `weights` to `format`, and returns the
/// graph that reads them so. A weight that would not stay finite is left as it is.
pub fn quantize_weights(
    graph: &Graph,
    weights: &mut BTreeMap<Name, Tensor>,
    format: WeightFormat,
    parallel_for: ParallelFor,
) -> Graph {
    let mut chosen = choose(graph, format);
    chosen.retain(|name, stored| {
        let weight = &weights[name];
        let rounded = match format {
            WeightFormat::Bf16 => to_bf16(weight).map(|rounded| vec![rounded]),
            _ => stored.matrix.quantize(weight, stored.bits, parallel_for),
        };
        schwann_os::release(weight.bytes());
        let Some(rounded) = rounded else { return false };
        for (part, tensor) in stored.parts.iter().zip(rounded) {
            weights.insert(part.name.clone(), tensor.off_heap());
        }
        true
    });
    with_dequantization(graph, &chosen)
}

/// The graph that [`quantize_weights`] returns if all weights are finite. It needs no weights.
pub fn quantized_graph(graph: &Graph, format: WeightFormat) -> Graph {
    with_dequantization(graph, &choose(graph, format))
}

/// The weights that are worth storing in `format`, and how.
fn choose(graph: &Graph, format: WeightFormat) -> BTreeMap<Name, QuantizedWeight> {
    /// Smaller weights would save nothing worth their error.
    const MIN_ELEMENTS: usize = 4096;
    let params = graph
        .all_nodes()
        .into_iter()
        .filter_map(|node| Param::of(&node.op));
    let types: BTreeMap<&Name, &Type> = params.map(|param| (&param.name, &param.ty)).collect();
    let count = |ty: &Type| ty.count().as_size().unwrap_or(0);
    let mut uses = BTreeMap::new();
    find_uses(graph, &mut uses);
    uses.retain(|name, _| {
        let ty = types[name];
        ty.rank() >= 2
            && count(ty) >= MIN_ELEMENTS
            && matches!(ty.dtype, DType::F32 | DType::F16 | DType::BF16)
    });
    let matrices = uses
        .iter()
        .filter(|(_, used)| **used != Use::Table)
        .map(|(name, _)| count(types[name]));
    let least_for_four_bits = least_for_four_bits(matrices.collect());
    let stored = uses.into_iter().filter_map(|(name, used)| {
        let ty = types[&name];
        // As a matrix, with the sums running along its rows or down its columns.
        let (split, is_transposed) = if let Use::Columns { first } = used {
            (first, true)
        } else {
            (1, false)
        };
        let matrix = Matrix::new(&ty.static_shape()?, split, is_transposed);
        let bears_four_bits = used != Use::Table && count(ty) >= least_for_four_bits;
        let bits = if format == WeightFormat::Int4 && bears_four_bits {
            4
        } else {
            8
        };
        let parts = match format {
            WeightFormat::F32 => return None,
            WeightFormat::Bf16 => vec![ty.with_dtype(DType::BF16)],
            WeightFormat::Int4 | WeightFormat::Int8 => matrix.types(bits).into(),
        };
        let bytes = |ty: &Type| count(ty) * ty.dtype.size();
        let saves = parts.iter().map(bytes).sum::<usize>() < bytes(ty);
        // The first part takes the place of the weight.
        let mut unused = (1..).map(|more| Name::from(format!("{name}{}", ".scales".repeat(more))));
        let names = [name.clone()]
            .into_iter()
            .chain(unused.find(|name| !types.contains_key(name)));
        let parts = names
            .zip(parts)
            .map(|(name, ty)| Param {
                name,
                ty,
                frozen: true,
            })
            .collect();
        saves.then_some((
            name,
            QuantizedWeight {
                parts,
                bits,
                matrix,
            },
        ))
    });
    stored.collect()
}

fn with_dequantization(graph: &Graph, stored: &BTreeMap<Name, QuantizedWeight>) -> Graph {
    let dequantized = graph.rewrite(&|expr| {
        let parts = expr
            .matches::<Param, 0>()
            .and_then(|(param, [])| stored.get(&param.name));
        let dequantized = parts.map(|stored| dequantize(expr, stored));
        dequantized
            .or_else(|| without_round_trip(expr, &|name| stored.contains_key(name)))
            .unwrap_or(expr)
    });
    dequantized.expect("the weights keep their types")
}

/// The fewest elements of a matrix that gets four bits, given the `sizes` of all.
///
/// A small matrix causes as much error as a large one, and costs far less to keep wide: in a
/// language model, the key and value projections are a sixteenth of the weights and a third of the
/// error. So the smallest twelfth keeps eight bits.
fn least_for_four_bits(mut sizes: Vec<usize>) -> usize {
    sizes.sort_unstable();
    let allowance = sizes.iter().sum::<usize>() / 12;
    let mut spent = 0;
    let exceeds = |size: &usize| {
        spent += size;
        spent > allowance
    };
    sizes.into_iter().find(exceeds).unwrap_or(0)
}

/// How a weight is stored: as `bfloat16` values, or as codes of `bits` and their scales.
struct QuantizedWeight {
    parts: Vec<Param>,
    bits: usize,
    matrix: Matrix,
}

/// The expression that computes `weight` from its stored parts.
fn dequantize<'g>(weight: Expr<'g>, stored: &QuantizedWeight) -> Expr<'g> {
    let QuantizedWeight {
        ref parts,
        bits,
        matrix,
    } = *stored;
    let part = |index: usize| weight.builder().apply(parts[index].clone(), &[]);
    if parts.len() == 1 {
        return part(0).cast(weight.dtype());
    }
    let scales = part(1).cast(DType::F32);
    let zeros = scales
        .scalar(zero_point(bits).into())
        .broadcast(&scales.shape());
    let padded = weight
        .builder()
        .apply(Dequantize { bits }, &[part(0), scales, zeros]);
    let rows = padded.slice(
        1,
        &Dim::ZERO,
        &weight.ty().count().floor_div(&padded.dim(0)),
        1,
    );
    let values = if matrix.is_transposed {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_classes_of_small_matrices_keep_eight_bits() {
        assert_eq!(least_for_four_bits([9, 3, 3, 9, 24, 24, 24].repeat(30)), 9);
        assert_eq!(least_for_four_bits([9, 9, 9, 9, 24, 24, 24].repeat(30)), 9);
        assert_eq!(least_for_four_bits(vec![5]), 5);
    }
}
