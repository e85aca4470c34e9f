//! Stores a model's large weights in fewer bits. The graph then computes them from what is stored.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::thread;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use schwann_ir::ops::{Cast, Dequantize, Param};
use schwann_ir::{DType, Dim, Expr, Graph, Name, Node, Op, Tensor, Value};

use crate::Layer;

/// The values that share a scale.
const BLOCK: usize = 32;
/// The rows that a thread rounds at a time.
const BAND: usize = 16;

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
    /// Four bits, with a scale for each block. Tables, whose errors no sum evens out, keep eight.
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

/// What the graph does with a weight. A weight with several uses has the largest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Use {
    /// Sums run down its columns.
    Columns,
    Rows,
    Table,
}

/// `graph` with the matrices, filters and tables among its `weights` in `format`. Those change to match.
pub fn compress(graph: &Graph, weights: &mut BTreeMap<Name, Tensor>, format: WeightFormat, threads: usize) -> Graph {
    /// Smaller weights would save nothing worth their error.
    const LEAST: usize = 4096;
    let mut uses = BTreeMap::new();
    find_uses(graph, &mut uses);
    let mut stored = BTreeMap::new();
    for (name, used) in uses {
        let weight = &weights[&name];
        let is_large = weight.shape().len() >= 2 && weight.len() >= LEAST;
        if !is_large || !matches!(weight.dtype(), DType::F32 | DType::F16 | DType::BF16) {
            continue;
        }
        let is_transposed = used == Use::Columns;
        let parts = match format {
            WeightFormat::F32 => None,
            WeightFormat::Bf16 => to_bf16(weight).map(|rounded| vec![rounded]),
            WeightFormat::Int4 if used != Use::Table => to_codes(weight, is_transposed, 4, threads),
            WeightFormat::Int4 | WeightFormat::Int8 => to_codes(weight, is_transposed, 8, threads),
        };
        let Some(parts) = parts else { continue };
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
        stored.insert(name, (params.collect::<Vec<_>>(), is_transposed));
    }
    let decoded = graph.rewrite(&|expr| {
        let parts = expr.matches::<Param, 0>().and_then(|(param, [])| stored.get(&param.name));
        let decoded = parts.map(|(parts, is_transposed)| decode(expr, parts, *is_transposed));
        decoded.or_else(|| without_round_trip(expr, &|name| stored.contains_key(name))).unwrap_or(expr)
    });
    decoded.expect("the weights keep their types")
}

fn find_uses(graph: &Graph, uses: &mut BTreeMap<Name, Use>) {
    let source = |value: Value| {
        let is_view = |node: &&Node| matches!(node.op, Op::Broadcast(_) | Op::Cast(_));
        let views =
            std::iter::successors(Some(value), |&value| Some(graph.producer(value).filter(is_view)?.operands[0]));
        match &graph.producer(views.last()?)?.op {
            Op::Param(param) if param.frozen && param.ty.rank() == 2 => Some(param.name.clone()),
            _ => None,
        }
    };
    for node in graph.nodes() {
        node.op.regions().into_iter().for_each(|region| find_uses(region, uses));
        let found = match &node.op {
            Op::Gather(gather) if gather.axis == 0 => source(node.operands[0]).map(|name| (name, Use::Table)),
            _ => Layer::of(graph, node).filter(|layer| layer.is_weighted).map(|layer| {
                let used = if source(node.operands[1]).is_some() { Use::Columns } else { Use::Rows };
                (layer.name, used)
            }),
        };
        if let Some((name, used)) = found {
            uses.entry(name).and_modify(|earlier| *earlier = used.max(*earlier)).or_insert(used);
        }
    }
}

/// `None` if that saves nothing, or would make a finite value infinite.
fn to_bf16(weight: &Tensor) -> Option<Tensor> {
    let values = weight.to_vec::<f32>().ok()?;
    let rounded: Vec<bf16> = values.iter().copied().map(bf16::from_f32).collect();
    let fits = values.iter().zip(&rounded).all(|(value, rounded)| value.is_finite() == rounded.is_finite());
    fits.then(|| Tensor::new(weight.shape(), rounded).expect("as many values"))
}

/// The codes and the scales, for blocks that run along the rows. `None` unless all values are finite.
fn to_codes(weight: &Tensor, is_transposed: bool, bits: usize, threads: usize) -> Option<Vec<Tensor>> {
    let values = match weight.dtype() {
        DType::BF16 => weight.to_vec::<bf16>().ok()?.to_f32_vec(),
        DType::F16 => weight.to_vec::<f16>().ok()?.to_f32_vec(),
        _ => weight.to_vec::<f32>().ok()?,
    };
    values.iter().all(|value| value.is_finite()).then_some(())?;
    let (first, rest) = (weight.shape()[0], weight.len() / weight.shape()[0]);
    let ([rows, len], [row_stride, stride]) =
        if is_transposed { ([rest, first], [1, rest]) } else { ([first, rest], [rest, 1]) };
    let (blocks, bytes) = (len.div_ceil(BLOCK), BLOCK * bits / 8);
    let (mut codes, mut scales) = (vec![0_u8; rows * blocks * bytes], vec![bf16::ZERO; rows * blocks]);
    // A few rows at a time, which keeps the reads of a transposed weight in the cache.
    let bands = codes.chunks_mut(BAND * blocks * bytes).zip(scales.chunks_mut(BAND * blocks)).enumerate();
    let round_band = |(band, (codes, scales)): (usize, (&mut [u8], &mut [bf16]))| {
        for (place, (codes, scale)) in codes.chunks_mut(bytes).zip(scales).enumerate() {
            let (row, first) = (band * BAND + place / blocks, place % blocks * BLOCK);
            let mut block = [0.0; BLOCK];
            let source = values[row * row_stride + first * stride..].iter().step_by(stride).take(len - first);
            block.iter_mut().zip(source).for_each(|(slot, value)| *slot = *value);
            let steps;
            (*scale, steps) = round_block(&block, zero_code(bits));
            for (byte, steps) in codes.iter_mut().zip(steps.chunks(8 / bits)) {
                *byte = steps.iter().rev().fold(0, |high, step| high << bits | (step + zero_code(bits)) as u32) as u8;
            }
        }
    };
    let bands = Mutex::new(bands);
    thread::scope(|scope| {
        let work = || std::iter::from_fn(|| bands.lock().ok()?.next()).for_each(round_band);
        // Without another thread, this one does it all.
        (1..threads).for_each(|_| _ = thread::Builder::new().spawn_scoped(scope, work));
        work();
    });
    Some(vec![Tensor::new(&[rows, blocks, bytes], codes).ok()?, Tensor::new(&[rows, blocks], scales).ok()?])
}

fn zero_code(bits: usize) -> f32 {
    f32::from(1_u8 << (bits - 1))
}

/// A scale, and whole numbers of it in `-half..half`: the closest of a few tries.
fn round_block(values: &[f32; BLOCK], half: f32) -> (bf16, [f32; BLOCK]) {
    /// Adding and subtracting this rounds a small number, with instructions that every CPU has for vectors.
    const ROUNDER: f32 = 1.5 * (1 << 23) as f32;
    // The extreme takes the negative end, which has one more step.
    let extreme = values.iter().copied().fold(0.0_f32, |extreme, x| if x.abs() > extreme.abs() { x } else { extreme });
    let tries = [-1.0, -0.5, 0.0, 0.4, 0.8].map(|beyond| {
        let scale = bf16::from_f32(extreme / -(half + beyond));
        let factor = Some(scale.to_f32().recip()).filter(|factor| factor.is_finite()).unwrap_or(0.0);
        let steps = values.map(|x| (x * factor).clamp(-half, half - 1.0) + ROUNDER - ROUNDER);
        // Four sums side by side, which the compiler can make a vector.
        let mut errors = [0.0_f32; 4];
        for (at, (x, step)) in values.iter().zip(steps).enumerate() {
            errors[at % 4] += (x * factor - step).powi(2);
        }
        (errors.iter().sum::<f32>() * scale.to_f32().powi(2), scale, steps)
    });
    let (_, scale, steps) = tries.into_iter().min_by(|a, b| a.0.total_cmp(&b.0)).expect("there are some");
    (scale, steps)
}

/// What stands for `weight`, given the `parts` that are stored of it.
fn decode<'g>(weight: Expr<'g>, parts: &[Param], is_transposed: bool) -> Expr<'g> {
    let part = |index: usize| weight.builder().apply(parts[index].clone(), &[]);
    let [codes, _] = parts else { return part(0).cast(weight.dtype()) };
    let bits = codes.ty.shape[2].as_size().expect("a weight has a fixed shape") * 8 / BLOCK;
    let scales = part(1).cast(DType::F32);
    let zeros = scales.scalar(zero_code(bits).into()).broadcast(&scales.shape());
    let padded = weight.builder().apply(Dequantize { bits }, &[part(0), scales, zeros]);
    let rows = padded.slice(1, &Dim::ZERO, &weight.ty().count().floor_div(&padded.dim(0)), 1);
    if is_transposed { rows.transpose_matrix() } else { rows.reshape(&weight.shape()) }.cast(weight.dtype())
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
