//! Stores a model's large weights in fewer bits. The graph then computes them from what is stored.

mod rounding;
mod uses;

use std::collections::BTreeMap;

use rounding::{Matrix, to_bf16, zero_code};
use schwann_ir::ops::{Cast, Dequantize, Param};
use schwann_ir::{DType, Dim, Expr, Graph, Name, Op, Tensor};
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
    /// Four bits, with a scale for each block. Tables, whose errors no sum evens out, and the smallest matrices keep eight.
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

/// `graph` with the matrices, filters and tables among its `weights` in `format`. Those change to match.
pub fn compress(graph: &Graph, weights: &mut BTreeMap<Name, Tensor>, format: WeightFormat, threads: usize) -> Graph {
    /// Smaller weights would save nothing worth their error.
    const LEAST: usize = 4096;
    let mut uses = BTreeMap::new();
    find_uses(graph, &mut uses);
    uses.retain(|name, _| {
        let weight = &weights[name];
        weight.shape().len() >= 2
            && weight.len() >= LEAST
            && matches!(weight.dtype(), DType::F32 | DType::F16 | DType::BF16)
    });
    let matrices = uses.iter().filter(|(_, used)| **used != Use::Table).map(|(name, _)| weights[name].len());
    let (least_for_four_bits, mut stored) = (least_for_four_bits(matrices.collect()), BTreeMap::new());
    for (name, used) in uses {
        let weight = &weights[&name];
        // As a matrix, with the sums running along its rows or down its columns.
        let (split, is_transposed) = if let Use::Columns { first } = used { (first, true) } else { (1, false) };
        let matrix = Matrix::new(weight, split, is_transposed);
        let bears_four_bits = used != Use::Table && weight.len() >= least_for_four_bits;
        let bits = if format == WeightFormat::Int4 && bears_four_bits { 4 } else { 8 };
        let parts = match format {
            WeightFormat::F32 => None,
            WeightFormat::Bf16 => to_bf16(weight).map(|rounded| vec![rounded]),
            WeightFormat::Int4 | WeightFormat::Int8 => matrix.to_codes(bits, threads),
        };
        let saves =
            |parts: &Vec<Tensor>| parts.iter().map(|part| part.bytes().len()).sum::<usize>() < weight.bytes().len();
        let Some(parts) = parts.filter(saves) else { continue };
        // The first part takes the place of the weight.
        let scales = (1..)
            .map(|more| Name::from(format!("{name}{}", ".scales".repeat(more))))
            .find(|name| !weights.contains_key(name));
        let names = [name.clone()].into_iter().chain(scales);
        let params = names.zip(parts).map(|(name, part)| {
            let param = Param { name: name.clone(), ty: part.ty(), frozen: true };
            weights.insert(name, part);
            param
        });
        stored.insert(name, Stored { parts: params.collect(), bits, is_transposed });
    }
    let decoded = graph.rewrite(&|expr| {
        let parts = expr.matches::<Param, 0>().and_then(|(param, [])| stored.get(&param.name));
        let decoded = parts.map(|stored| decode(expr, stored));
        decoded.or_else(|| without_round_trip(expr, &|name| stored.contains_key(name))).unwrap_or(expr)
    });
    decoded.expect("the weights keep their types")
}

/// A small matrix passes on as much error as a large one, and costs far less to keep wide: in a language model, the
/// keys and values are a sixteenth of the weights and a third of the error. So the smallest twelfth keeps eight bits.
fn least_for_four_bits(mut sizes: Vec<usize>) -> usize {
    sizes.sort_unstable();
    let (allowance, mut spent) = (sizes.iter().sum::<usize>() / 12, 0);
    let exceeds = |size: &usize| {
        spent += size;
        spent > allowance
    };
    sizes.into_iter().find(exceeds).unwrap_or(0)
}

/// What is stored of a weight: its values, or else codes of `bits` and their scales.
struct Stored {
    parts: Vec<Param>,
    bits: usize,
    is_transposed: bool,
}

/// What stands for `weight`.
fn decode<'g>(weight: Expr<'g>, stored: &Stored) -> Expr<'g> {
    let Stored { ref parts, bits, is_transposed } = *stored;
    let part = |index: usize| weight.builder().apply(parts[index].clone(), &[]);
    if parts.len() == 1 {
        return part(0).cast(weight.dtype());
    }
    let scales = part(1).cast(DType::F32);
    let zeros = scales.scalar(zero_code(bits).into()).broadcast(&scales.shape());
    let padded = weight.builder().apply(Dequantize { bits }, &[part(0), scales, zeros]);
    let rows = padded.slice(1, &Dim::ZERO, &weight.ty().count().floor_div(&padded.dim(0)), 1);
    if is_transposed { rows.transpose_matrix() } else { rows }.reshape(&weight.shape()).cast(weight.dtype())
}

/// A weight of 16 bits that the graph widens at once need not be rounded to those bits on the way.
fn without_round_trip<'g>(expr: Expr<'g>, is_compressed: &dyn Fn(&Name) -> bool) -> Option<Expr<'g>> {
    let (_, [narrow]) = expr.matches::<Cast, 1>()?;
    let (_, [wide]) = narrow.matches::<Cast, 1>().filter(|(_, [wide])| wide.ty() == expr.ty())?;
    let mut source = wide;
    loop {
        match source.definition()? {
            (Op::Transpose(_) | Op::Reshape(_) | Op::Slice(_) | Op::Dequantize(_), operands) => source = operands[0],
            (Op::Param(codes), _) => return is_compressed(&codes.name).then_some(wide),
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
