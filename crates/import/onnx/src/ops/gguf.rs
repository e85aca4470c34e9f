//! DequantizePacked: the common block formats of GGUF files.

use std::ops::Range;

use schwann_ir::ops::{BinaryFn, Reinterpret};
use schwann_ir::{DType, Dim, Expr, Tensor};

use super::slice::part;
use super::{axes, reduce};
use crate::error::{Outcome, ensure};
use crate::node::Node;
use crate::tensor;

/// The elements in a block, its bytes, and how to get the one from the other.
type Format = (i64, usize, for<'g> fn(Blocks<'g>) -> Expr<'g>);

const FORMATS: &[(&str, Format)] = &[
    (
        "gguf:q4_0",
        (32, 18, |b| (b.codes(2..18, 4, 16) - 8.0) * b.half(0)),
    ),
    (
        "gguf:q4_1",
        (32, 20, |b| b.codes(4..20, 4, 16) * b.half(0) + b.half(2)),
    ),
    (
        "gguf:q5_0",
        (32, 22, |b| (b.five_bit_codes(2) - 16.0) * b.half(0)),
    ),
    (
        "gguf:q5_1",
        (32, 24, |b| b.five_bit_codes(4) * b.half(0) + b.half(2)),
    ),
    ("gguf:q8_0", (32, 34, |b| b.signed(2..34) * b.half(0))),
    ("gguf:q8_1", (32, 36, |b| b.signed(4..36) * b.half(0))),
    ("gguf:q2_k", (256, 84, q2_k)),
    ("gguf:q3_k", (256, 110, q3_k)),
    (
        "gguf:q4_k",
        (256, 144, |b| {
            with_six_bit_scales(b, b.codes(16..144, 4, 32))
        }),
    ),
    (
        "gguf:q5_k",
        (256, 176, |b| {
            with_six_bit_scales(b, b.codes(48..176, 4, 32) + b.codes(16..48, 1, 32) * 16.0)
        }),
    ),
    ("gguf:q6_k", (256, 210, q6_k)),
    (
        "gguf:q8_k",
        (256, 292, |b| {
            b.signed(4..260) * b.float(0, DType::U32, DType::F32)
        }),
    ),
    (
        "gguf:iq4_nl",
        (32, 18, |b| nonlinear(b.codes(2..18, 4, 16)) * b.half(0)),
    ),
    ("gguf:iq4_xs", (256, 136, iq4_xs)),
    ("gguf:mxfp4", (32, 17, mxfp4)),
];

pub fn dequantize<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let x = node.input(0)?;
    ensure!(x.dtype() == DType::U8, "expected bytes, found {}", x.ty());
    let (elements, bytes, decode) = node.required_choice("format", FORMATS)?;
    let shape = node.required_ints("shape")?;
    let is_whole = shape.last().is_some_and(|row| row % elements == 0);
    ensure!(
        is_whole,
        "the last size in `shape` must be a multiple of {elements}, the elements in a block"
    );
    let shape: Vec<Dim> = shape.iter().map(|&size| size.into()).collect();
    let blocks = Blocks(x.reshape(&[
        Dim::product(&shape).floor_div(&elements.into()),
        bytes.into(),
    ]));
    Ok(decode(blocks)
        .reshape(&shape)
        .cast(tensor::dtype(node.int("output_dtype", 1)?)?))
}

/// `uint8[blocks, bytes]`. Its fields are read as `float32[blocks, entries]`.
#[derive(Clone, Copy)]
struct Blocks<'g>(Expr<'g>);

impl<'g> Blocks<'g> {
    fn bytes(self, range: Range<usize>) -> Expr<'g> {
        part(self.0, 1, &range.start.into(), &range.len().into())
    }

    /// A little-endian float, and the integer type that is as wide.
    fn float(self, at: usize, word: DType, dtype: DType) -> Expr<'g> {
        let builder = self.0.builder();
        let positions = Tensor::from_ints(
            word,
            &[word.size()],
            (0..word.size()).map(|byte| 1 << (8 * byte)),
        );
        let bits = reduce::sum(
            self.bytes(at..at + word.size()).cast(word) * builder.constant(positions),
            &[1],
        );
        builder
            .apply(Reinterpret { to: dtype }, &[bits])
            .cast(DType::F32)
    }

    fn half(self, at: usize) -> Expr<'g> {
        self.float(at, DType::U16, DType::F16)
    }

    fn signed(self, range: Range<usize>) -> Expr<'g> {
        self.0
            .builder()
            .apply(Reinterpret { to: DType::I8 }, &[self.bytes(range)])
            .cast(DType::F32)
    }

    /// Numbers of a few `bits`. Each `run` of bytes gives the lowest number of every byte, then the
    /// next, and so on.
    fn codes(self, range: Range<usize>, bits: usize, run: usize) -> Expr<'g> {
        let shape = [range.len() / run, 1, run].map(Dim::from);
        let runs = axes::regroup(self.bytes(range), 1..2, &shape);
        let positions = Tensor::from_ints(
            DType::U8,
            &[8 / bits, 1],
            (0..8).step_by(bits).map(|bit| 1 << bit),
        );
        let shifted = runs / runs.builder().constant(positions);
        axes::merge(
            shifted.binary(BinaryFn::And, runs.scalar(f64::from((1 << bits) - 1))),
            1..4,
        )
        .cast(DType::F32)
    }

    /// 32 high bits, and then the low four bits of each code.
    fn five_bit_codes(self, at: usize) -> Expr<'g> {
        self.codes(at + 4..at + 20, 4, 16) + self.codes(at..at + 4, 1, 1) * 16.0
    }
}

/// Cuts each block into as many groups as it has `scales`, and applies them:
/// `[blocks, groups, entries]`.
fn scaled<'g>(codes: Expr<'g>, scales: Expr<'g>) -> Expr<'g> {
    axes::regroup(
        codes,
        1..2,
        &[scales.dim(1), codes.dim(1).floor_div(&scales.dim(1))],
    ) * scales.unsqueeze(2)
}

fn q2_k(b: Blocks<'_>) -> Expr<'_> {
    let [scales, offsets] =
        [0_usize, 16].map(|at| part(b.codes(0..16, 4, 16), 1, &at.into(), &16_usize.into()));
    scaled(b.codes(16..80, 2, 32), scales * b.half(80)) - (offsets * b.half(82)).unsqueeze(2)
}

fn q3_k(b: Blocks<'_>) -> Expr<'_> {
    let scales = b.codes(96..104, 4, 8) + b.codes(104..108, 2, 4) * 16.0 - 32.0;
    scaled(
        b.codes(32..96, 2, 32) + b.codes(0..32, 1, 32) * 4.0 - 4.0,
        scales * b.half(108),
    )
}

/// Four scales and four offsets take the low six bits of a byte each. The other four of either kind
/// are made of the two bits left over and half of a third byte.
fn with_six_bit_scales<'g>(b: Blocks<'g>, codes: Expr<'g>) -> Expr<'g> {
    let [scales, offsets] = [0_usize, 4].map(|kind| {
        let own = b.bytes(4 + kind..8 + kind);
        let [low, high] = [own.binary(BinaryFn::And, own.scalar(63.0)), own / 64.0]
            .map(|bits| bits.cast(DType::F32));
        let halves = part(b.codes(12..16, 4, 4), 1, &kind.into(), &4_usize.into());
        own.builder().concat(&[low, high * 16.0 + halves], 1)
    });
    scaled(codes, scales * b.half(0)) - (offsets * b.half(2)).unsqueeze(2)
}

fn q6_k(b: Blocks<'_>) -> Expr<'_> {
    scaled(
        b.codes(0..128, 4, 64) + b.codes(128..192, 2, 32) * 16.0 - 32.0,
        b.signed(192..208) * b.half(208),
    )
}

fn iq4_xs(b: Blocks<'_>) -> Expr<'_> {
    let scales = b.codes(4..8, 4, 1) + b.codes(2..4, 2, 1) * 16.0 - 32.0;
    scaled(nonlinear(b.codes(8..136, 4, 16)), scales * b.half(0))
}

fn nonlinear(codes: Expr<'_>) -> Expr<'_> {
    levels(
        codes,
        [
            -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113,
        ],
    )
}

/// The levels are doubled and the scale is halved, so that the largest exponent is finite.
fn mxfp4(b: Blocks<'_>) -> Expr<'_> {
    let exponents = b.bytes(0..1).cast(DType::F64) - 128.0;
    let scales = exponents
        .scalar(2.0)
        .binary(BinaryFn::Pow, exponents)
        .cast(DType::F32);
    levels(
        b.codes(1..17, 4, 16),
        [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12],
    ) * scales
}

fn levels(codes: Expr<'_>, table: [i128; 16]) -> Expr<'_> {
    codes
        .builder()
        .constant(Tensor::from_ints(DType::F32, &[16], table))
        .gather(0, codes)
}
