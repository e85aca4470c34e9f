//! Brings the operands of a GEMM into 32-bit words of narrow elements, by casting or quantizing.

use std::collections::HashMap;

use schwann_compiler::lower::Epilogue;
use schwann_ir::ops::{self, BinaryFn, Reduction, UnaryFn};
use schwann_ir::{DType, Dim, Node, Op, Tensor, Type};
use schwann_plan::{
    ByteBlocks, Compute, DotType, Format, Grid, Instruction, PackedMatMul, QuantizeMode, Reduce,
    RightLayout, Source, View, row_major, with_innermost,
};

use super::Lowering;
use super::matmul::PackedRight;
use crate::Target;
use crate::quantize::ROTATIONS;

/// What becomes of the elements of one operand.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Encoding {
    Cast(DType),
    /// Rounded to a type that the target cannot multiply, and back to `f32`.
    RoundTrip(DType),
    /// Rounded to TF32, whose values are stored as `f32`.
    Tf32,
    Quantized(Grid),
    /// Bytes, with their scales among them.
    Blocks(ByteBlocks),
}

impl Encoding {
    /// A row is padded to a multiple of this many elements.
    fn block(self) -> usize {
        match self {
            Self::Cast(dtype) => 4 / dtype.size(),
            Self::RoundTrip(_) | Self::Tf32 => 1,
            Self::Quantized(grid) => grid.rotation.max(4 / grid.stored.size()),
            Self::Blocks(format) => format.len,
        }
    }

    fn integers(highest: u16, stored: DType, rotation: usize) -> Self {
        Self::Quantized(Grid {
            highest,
            stored,
            rotation,
            terms: 1,
        })
    }
}

/// How a GEMM multiplies.
#[derive(Clone, Copy)]
pub(super) struct Arithmetic {
    pub dot_type: DotType,
    pub left: Encoding,
    pub right: Encoding,
}

impl Arithmetic {
    const F32: Self = Self::symmetric(DotType::F32, Encoding::Cast(DType::F32));

    const fn symmetric(dot_type: DotType, encoding: Encoding) -> Self {
        Self {
            dot_type,
            left: encoding,
            right: encoding,
        }
    }

    pub fn is_f32(&self) -> bool {
        self.left == Self::F32.left
    }
}

/// An operand in words.
#[derive(Clone)]
pub(super) struct Encoded {
    pub words: View,
    /// The scales, if it was quantized. The axis of the words has size 1, as have all axes along
    /// which a scale is shared.
    pub scales: Option<View>,
}

impl Encoded {
    pub fn plain(words: View) -> Self {
        Self {
            words,
            scales: None,
        }
    }

    /// From `rows` that hold `count` words from `start` on, and then their scale.
    fn from_rows(rows: &View, start: &Dim, count: &Dim) -> Self {
        let axis = rows.rank() - 1;
        let scales = View {
            dtype: DType::F32,
            ..rows.slice(axis, &(start + count), &Dim::ONE, 1)
        };
        Self {
            words: rows.slice(axis, start, count, 1),
            scales: Some(scales),
        }
    }
}

/// Operands that were encoded for one GEMM, for others to share.
type EncodedCache = HashMap<(View, Encoding), Encoded>;

/// The operands that [`Lowering::apply_scales`] adds to a GEMM in `format`.
pub(super) fn extra_operands(format: Format, target: Target) -> usize {
    match format {
        Format::Int8 if target.multiplies(DotType::Bytes) => 3,
        Format::Int8 | Format::Int16 => 2,
        Format::F32
        | Format::Bf16
        | Format::Fp16
        | Format::Tf32
        | Format::Fp8E4M3
        | Format::Auto => 0,
    }
}

/// The element type of the left operand of an 8-bit dot product.
fn left_byte(dot_type: DotType) -> DType {
    if dot_type == DotType::Bytes {
        DType::U8
    } else {
        DType::I8
    }
}

impl Lowering<'_, '_> {
    /// The format of the matmul or convolution `node`.
    pub(super) fn format(&self, node: &Node) -> Format {
        let graph = self.builder.graph();
        self.builder
            .precision()
            .format_for(graph, node, &self.target)
    }

    /// The arithmetic for `node`, whose operands have contiguous runs of `len` elements along K.
    pub(super) fn arithmetic(&self, node: &Node, len: &Dim) -> Arithmetic {
        let left = self.builder.graph().ty(node.operands[0]).dtype;
        let right = self.builder.graph().ty(node.operands[1]).dtype;
        if left != DType::F32 {
            return match self.target.int8_dot_type() {
                Some(dot_type) if left == left_byte(dot_type) && right == DType::I8 => Arithmetic {
                    dot_type,
                    left: Encoding::Cast(left),
                    right: Encoding::Cast(right),
                },
                _ => Arithmetic::symmetric(DotType::I16, Encoding::Cast(DType::I16)),
            };
        }
        let int8 = |stored| Encoding::integers(i8::MAX as u16, stored, rotation_for(len));
        match self.format(node) {
            // In `Fp8E4M3` the operands come rounded.
            Format::F32 | Format::Fp8E4M3 | Format::Auto => Arithmetic::F32,
            Format::Tf32 => Arithmetic::symmetric(DotType::F32, Encoding::Tf32),
            Format::Bf16 if self.target.multiplies(DotType::Bf16) => {
                Arithmetic::symmetric(DotType::Bf16, Encoding::Cast(DType::BF16))
            }
            Format::Bf16 => Arithmetic::symmetric(DotType::F32, Encoding::RoundTrip(DType::BF16)),
            Format::Fp16 => Arithmetic::symmetric(DotType::F32, Encoding::RoundTrip(DType::F16)),
            Format::Int16 => {
                let int16 = Encoding::integers(i16::MAX as u16, DType::I16, 1);
                Arithmetic::symmetric(DotType::I16, int16)
            }
            Format::Int8 => match self.target.int8_dot_type() {
                Some(dot_type) => Arithmetic {
                    dot_type,
                    left: int8(left_byte(dot_type)),
                    right: int8(DType::I8),
                },
                None => Arithmetic::symmetric(DotType::I16, int8(DType::I16)),
            },
        }
    }

    /// `view` with its last axis in words. Axes that are broadcast stay so.
    pub(super) fn encode(&mut self, view: &View, encoding: Encoding) -> Encoded {
        let axis = view.rank() - 1;
        let key = (view.without_repeats(axis), encoding);
        let cached = self.builder.cache::<EncodedCache>().get(&key).cloned();
        let encoded = cached.unwrap_or_else(|| self.encode_anew(&key.0, encoding));
        self.builder
            .cache::<EncodedCache>()
            .insert(key, encoded.clone());
        let repeat =
            |rows: View| rows.broadcast(&[&view.shape[..axis], &rows.shape[axis..]].concat());
        Encoded {
            words: repeat(encoded.words),
            scales: encoded.scales.map(repeat),
        }
    }

    fn encode_anew(&mut self, x: &View, encoding: Encoding) -> Encoded {
        match encoding {
            Encoding::Cast(dtype) => Encoded::plain(self.cast_to_words(x, dtype)),
            Encoding::RoundTrip(dtype) => {
                let ty = x.ty().with_dtype(DType::F32);
                let words = self.builder.temporary_in_order(&ty, &with_rows(x));
                self.builder.cast(&words, x, &[dtype, DType::F32]);
                Encoded::plain(words)
            }
            Encoding::Tf32 => Encoded::plain(self.round_to_tf32(x)),
            Encoding::Blocks(format) => {
                let axis = x.rank() - 1;
                let x = self.builder.with_contiguous(x, axis);
                let count = blocks(&x.shape[axis], format.len) * format.left_words().into();
                let words = self.words_like(&x, count);
                Encoded::plain(
                    self.builder
                        .emit(Compute::QuantizeBlocks(format), vec![words, x]),
                )
            }
            Encoding::Quantized(grid) if is_by_columns(x, grid) => self.quantize_columns(x, grid),
            Encoding::Quantized(grid) => {
                let axis = x.rank() - 1;
                let x = self.builder.with_contiguous(x, axis);
                let count = word_count(&x.shape[axis], grid);
                let rows = self.words_like(&x, &count + &Dim::ONE);
                let quantize = Compute::Quantize(QuantizeMode::Rows, grid);
                self.builder.emit(quantize, vec![rows.clone(), x]);
                Encoded::from_rows(&rows, &Dim::ZERO, &count)
            }
        }
    }

    /// Rounds as NVIDIA's `cvt.rna.tf32.f32` does: to the nearest, ties away from zero.
    fn round_to_tf32(&mut self, x: &View) -> View {
        use Source::{Operand, Result};
        /// The value of the last bit that is kept.
        const UNIT: i128 = 1 << 13;
        let as_bits = |floats: &View| View {
            dtype: DType::I32,
            ..floats.clone()
        };
        let integer = |value| Source::Constant(Tensor::from_ints(DType::I32, &[], [value]));
        let comparison = ops::Comparison::Equal;
        let expression = vec![
            Instruction::binary(BinaryFn::Add, DType::I32, Operand(1), integer(UNIT / 2)),
            Instruction::binary(BinaryFn::And, DType::I32, Result(0), integer(-UNIT)),
            // A NaN stays as it is, since the carry could make a number of it.
            Instruction {
                op: ops::Compare { comparison }.into(),
                sources: vec![(Operand(2), DType::F32); 2],
            },
            Instruction {
                op: ops::Select {}.into(),
                sources: vec![
                    (Result(2), DType::Bool),
                    (Result(1), DType::I32),
                    (Operand(1), DType::I32),
                ],
            },
        ];
        let rounded = self.builder.temporary_in_order(&x.ty(), &with_rows(x));
        let operands = vec![as_bits(&rounded), as_bits(x), x.clone()];
        self.builder.emit(Compute::Fused(expression), operands);
        rounded
    }

    /// Quantizes a transposed matrix as it lies, so the words are transposed too.
    fn quantize_columns(&mut self, x: &View, grid: Grid) -> Encoded {
        let axis = x.rank() - 1;
        let count = word_count(&x.shape[axis], grid);
        let order = with_innermost(&row_major(x.rank()), axis - 1);
        let shape = [&x.shape[..axis], &[&count + &Dim::ONE]].concat();
        let rows = self
            .builder
            .temporary_in_order(&Type::new(DType::I32, shape), &order);
        self.builder.emit(
            Compute::Quantize(QuantizeMode::Columns, grid),
            vec![rows.select(&order), x.select(&order)],
        );
        let Encoded { words, scales } = Encoded::from_rows(&rows, &Dim::ZERO, &count);
        // The scales get a buffer of their own, so that the words need not outlive their packed
        // copy.
        let scales = scales.map(|scales| self.builder.copy_in_order(&scales, &order));
        Encoded { words, scales }
    }

    /// Lowers the norm `node` so that it also quantizes its result, if a matmul will need that.
    pub(super) fn quantizing_norm(&mut self, node: &Node, norm: &ops::Norm) -> Option<View> {
        const WORDS_IN_LINE: usize = 16;
        let result = node.results[0];
        let ty = self.builder.result_type(node);
        let axis = ty.rank() - 1;
        let len = &ty.shape[axis];
        let uses = self.builder.uses();
        let matmul = uses
            .readers(result)
            .iter()
            .find(|reader| matches!(reader.op, Op::MatMul(_)) && reader.operands[0] == result)?;
        let encoding = self.arithmetic(matmul, len).left;
        let Encoding::Quantized(grid) = encoding else {
            return None;
        };
        if uses.is_output(result) || self.block_weight(self.builder.graph(), matmul).is_some() {
            return None;
        }

        // Each row holds the floats, the words and the scale.
        let count = word_count(len, grid);
        let used = len + &count + Dim::ONE;
        let shape = [&ty.shape[..axis], &[round_up(&used, WORDS_IN_LINE)]].concat();
        let rows = self.builder.temporary(&Type::new(DType::I32, shape));
        let rows = rows.slice(axis, &Dim::ZERO, &used, 1);
        let operands = [vec![rows.clone()], self.row_operands(node)].concat();
        let mode = QuantizeMode::NormalizedRows(norm.clone());
        self.builder.emit(Compute::Quantize(mode, grid), operands);
        let floats = View {
            dtype: DType::F32,
            ..rows.slice(axis, &Dim::ZERO, len, 1)
        };
        self.builder.cache::<EncodedCache>().insert(
            (floats.without_repeats(axis), encoding),
            Encoded::from_rows(&rows, len, &count),
        );
        Some(floats)
    }

    /// Encodes `[group, batch, space.., channels]` for windows of `taps` pixels. The pixels that go
    /// into one sum must share their scale, so each image has one.
    pub(super) fn encode_images(
        &mut self,
        images: &View,
        encoding: Encoding,
        taps: usize,
    ) -> Encoded {
        let (Encoding::Quantized(mut grid), 2..) = (encoding, taps) else {
            return self.encode(images, encoding);
        };
        grid.terms = taps;
        let axis = images.rank() - 1;
        let x = self.builder.with_contiguous(images, axis);
        let scales_type = |axes: usize| {
            let mut shape = x.shape.clone();
            shape[axes..].fill(Dim::ONE);
            Type::new(DType::F32, shape)
        };
        let pixel_scales = self.builder.temporary(&scales_type(axis));
        let scales = self.builder.temporary(&scales_type(2));
        self.builder.emit(
            Compute::Quantize(QuantizeMode::Scales, grid),
            vec![pixel_scales.clone(), x.clone()],
        );

        let pixels = Dim::product(&x.shape[2..axis]);
        let by_image = [x.shape[0].clone(), x.shape[1].clone(), pixels.clone()];
        let by_image = View::dense(pixel_scales.buffer, DType::F32, &by_image);
        self.builder.emit(
            Compute::Reduce(Reduce::new(Reduction::Max, DType::F32, pixels)),
            vec![scales.select(&[0, 1]), by_image],
        );

        let words = self.words_like(&x, word_count(&x.shape[axis], grid));
        self.builder.emit(
            Compute::Quantize(QuantizeMode::WithScales, grid),
            vec![words.clone(), x, scales.broadcast(&pixel_scales.shape)],
        );
        Encoded {
            words,
            scales: Some(scales),
        }
    }

    /// Encodes `[group, filters, taps.., channels]` as `[group, filters, words]`, where each tap
    /// starts a block of its own.
    pub(super) fn encode_filters(&mut self, filters: &View, encoding: Encoding) -> Encoded {
        let order = row_major(filters.rank());
        let padded = self.zero_padded(filters, filters.dtype, encoding.block(), &order);
        let rows = [&padded.shape[..2], &[Dim::product(&padded.shape[2..])]].concat();
        self.encode(&View::dense(padded.buffer, padded.dtype, &rows), encoding)
    }

    /// Lets `epilogue` begin by scaling the sums of a GEMM whose output has this `shape`. They are
    /// integers if there are `row_scales`. `column_scales` is `[batch.., N]`.
    pub(super) fn apply_scales(
        &mut self,
        epilogue: &mut Epilogue,
        shape: &[Dim],
        row_scales: Option<&View>,
        column_scales: &View,
        right: &PackedRight,
    ) {
        use Source::{Operand, Result};
        let batch_axes = column_scales.rank() - 1;
        let for_each_row = |mut columns: View| {
            for rows in &shape[batch_axes..shape.len() - 1] {
                columns = columns.insert(columns.rank() - 1, rows, Dim::ZERO);
            }
            columns
        };
        let correction = (right.form == RightLayout::Panels(DotType::Bytes))
            .then(|| self.zero_point_correction(&column_scales.shape, &right.operands[0]));
        let column_scales = self.builder.with_contiguous(column_scales, batch_axes);

        let Some(row_scales) = row_scales.map(|scales| scales.broadcast(shape)) else {
            let scale = Instruction::binary(BinaryFn::Mul, DType::F32, Operand(0), Operand(1));
            return epilogue.prepend(vec![scale], vec![for_each_row(column_scales)]);
        };
        let scale = vec![
            Instruction::cast(Operand(0), DType::I32, DType::F32),
            Instruction::binary(BinaryFn::Mul, DType::F32, Result(0), Operand(1)),
            Instruction::binary(BinaryFn::Mul, DType::F32, Result(1), Operand(2)),
        ];
        epilogue.prepend(scale, vec![row_scales, for_each_row(column_scales)]);
        if let Some(correction) = correction {
            let add = Instruction::binary(BinaryFn::Add, DType::I32, Operand(0), Operand(1));
            epilogue.prepend(vec![add], vec![for_each_row(correction)]);
        }
    }

    /// For each column of the packed `right`, minus what the zero point of unsigned bytes on the
    /// left adds to its sums. `columns` is the shape `[batch.., N]`.
    fn zero_point_correction(&mut self, columns: &[Dim], right: &View) -> View {
        let correction = self
            .builder
            .temporary(&Type::new(DType::I32, columns.to_vec()));
        let word = i32::from_le_bytes([Grid::OFFSET; 4]);
        let zero_points = self
            .builder
            .constant(Tensor::from_ints(DType::I32, &[], [word.into()]));
        let mut row = columns.to_vec();
        row[columns.len() - 1] = right.shape[columns.len()].clone();
        let matmul = PackedMatMul {
            epilogue: vec![Instruction::unary(
                UnaryFn::Neg,
                DType::I32,
                Source::Operand(0),
            )],
            ..PackedMatMul::new("column_sums", DotType::Bytes)
        };
        let operands = vec![correction, zero_points.broadcast(&row), right.clone()];
        self.builder.emit(Compute::PackedMatMul(matmul), operands)
    }

    fn cast_to_words(&mut self, view: &View, dtype: DType) -> View {
        if dtype == DType::F32 {
            return self.builder.with_contiguous(view, view.rank() - 1);
        }
        if view.dtype == dtype
            && let Some(in_place) = view.retyped(DType::I32)
        {
            return in_place;
        }
        let padded = self.zero_padded(view, dtype, 4 / dtype.size(), &with_rows(view));
        padded
            .retyped(DType::I32)
            .expect("its rows are whole words")
    }

    /// A copy of `view` as `dtype` in `order`, whose rows are padded with zeros to a multiple of
    /// `block`.
    fn zero_padded(&mut self, view: &View, dtype: DType, block: usize, order: &[usize]) -> View {
        let axis = view.rank() - 1;
        let len = &view.shape[axis];
        let mut ty = view.ty().with_dtype(dtype);
        ty.shape[axis] = round_up(len, block);
        let padded = self.builder.temporary_in_order(&ty, order);
        let padding = padded.slice(axis, len, &(&ty.shape[axis] - len), 1);
        self.builder.fill(&padding, 0.0);
        let elements = padded.slice(axis, &Dim::ZERO, len, 1);
        if view.dtype == dtype {
            self.builder.copy(&elements, view);
        } else {
            self.builder.cast(&elements, view, &[dtype]);
        }
        padded
    }

    /// A temporary with `count` words in place of each row of `x`.
    pub(super) fn words_like(&mut self, x: &View, count: Dim) -> View {
        let shape = [&x.shape[..x.rank() - 1], &[count]].concat();
        self.builder
            .temporary_in_order(&Type::new(DType::I32, shape), &with_rows(x))
    }
}

/// Whether `x` is a transposed matrix that can be quantized as it lies.
fn is_by_columns(x: &View, grid: Grid) -> bool {
    let rank = x.rank();
    grid.stored == DType::I16
        && grid.rotation == 1
        && rank >= 2
        && !x.is_contiguous(rank - 1)
        && x.strides[rank - 2].is(1)
}

/// The order of `view` in memory, but with its last axis innermost.
fn with_rows(view: &View) -> Vec<usize> {
    with_innermost(&view.order(), view.rank() - 1)
}

fn blocks(len: &Dim, block: usize) -> Dim {
    (len + &(block - 1).into()).floor_div(&block.into())
}

fn round_up(len: &Dim, block: usize) -> Dim {
    blocks(len, block) * block.into()
}

/// The words that hold `len` integers of `grid`.
pub(super) fn word_count(len: &Dim, grid: Grid) -> Dim {
    let block = Encoding::Quantized(grid).block();
    blocks(len, block) * (block * grid.stored.size() / 4).into()
}

/// The widest rotation for rows of `len` that does not lengthen them by much.
fn rotation_for(len: &Dim) -> usize {
    let narrowest = *ROTATIONS.start();
    let Some(len) = len.as_size() else {
        return narrowest;
    };
    let fits = |&width: &usize| {
        let most_padding = if width == narrowest {
            len / 2
        } else {
            len / 16
        };
        width.is_power_of_two() && len.next_multiple_of(width) - len <= most_padding
    };
    ROTATIONS.filter(fits).max().unwrap_or(1)
}
