//! Chooses the shapes of the kernel for matmuls with few rows, `cu/matvec.cu`.

use schwann_gpu::shaders::{Gemm, coalesce, has_aligned_rows, level_words, parts};
use schwann_ir::DType;
use schwann_plan::{Contraction, Format, Storage, View};

use super::{CHUNK, Generator, HandWritten, Variant, WARP, operand_dtype};

/// The columns and the rows of one `mma`.
const TILE_COLUMNS: usize = 16;
const TILE_ROWS: usize = 8;
/// The chunks of each column that a warp loads with one instruction.
const STEP_CHUNKS: usize = 4;
/// The steps that a warp loads at once, for one tile of columns. More would spill registers.
const MOST_STEPS_IN_FLIGHT: usize = 4;
/// The warps on each multiprocessor that keep memory busy.
const BUSY_WARPS: usize = 16;

/// A matmul that the kernel can compute.
struct Matvec<'a> {
    gemm: &'a Gemm<'a>,
    contraction: &'a Contraction,
    operands: &'a [View],
    /// The left operand and the weights, with K as one last axis.
    left: View,
    weights: View,
    /// The bits of each weight.
    bits: usize,
    columns: usize,
    /// The chunks in the weights of one column.
    chunks: usize,
}

/// The work of one block.
struct Shape {
    row_tiles: usize,
    column_tiles: usize,
    /// The most rows for which the shape is used.
    most_rows: usize,
}

impl Generator<'_> {
    /// The variants for few rows, if the weights are frozen and the format has 16 bits.
    pub(super) fn matvecs(
        &self,
        gemm: &Gemm,
        contraction: &Contraction,
        operands: &[View],
    ) -> Vec<Variant> {
        let matvec = Matvec::new(gemm, contraction, operands);
        let Some(matvec) = matvec.filter(|own| self.is_constant(&own.weights)) else {
            return Vec::new();
        };
        // With more rows, cuBLASLt is faster, unless it would need the weights dequantized.
        let most_rows = if matvec.bits == 16 { 16 } else { 128 };
        let shapes = [(1, 1, 8), (2, 1, 16), (4, 2, most_rows)];
        let mut variants = Vec::new();
        for (row_tiles, column_tiles, own_rows) in shapes {
            let shape = Shape {
                row_tiles,
                column_tiles,
                most_rows: own_rows.min(most_rows),
            };
            variants.push(self.matvec(&matvec, &shape));
            if own_rows >= most_rows {
                break;
            }
        }
        variants
    }

    fn matvec(&self, matvec: &Matvec, shape: &Shape) -> Variant {
        let Matvec {
            gemm,
            contraction,
            bits,
            ..
        } = *matvec;
        let column_blocks = matvec.columns.div_ceil(TILE_COLUMNS * shape.column_tiles);
        let steps = matvec.chunks.div_ceil(STEP_CHUNKS);
        // The warps of a block divide K, and their partial sums meet in shared memory.
        let wanted = BUSY_WARPS * self.card.multiprocessors as usize / column_blocks;
        let most_warps = 16 / shape.column_tiles;
        let warps = wanted.next_power_of_two().clamp(4, most_warps).min(steps);
        let unroll = steps
            .div_ceil(warps)
            .min(MOST_STEPS_IN_FLIGHT / shape.column_tiles);

        let name = contraction.name_as("matvec", contraction.format.name());
        let mut writer = gemm.writer(name, None);
        writer.constant("WEIGHT_BITS", bits);
        writer.constant("CHUNKS", matvec.chunks);
        writer.constant("WARPS", warps);
        writer.constant("UNROLL", unroll);
        writer.constant("ROW_TILES", shape.row_tiles);
        writer.constant("COLUMN_TILES", shape.column_tiles);
        let zero_point = self.exact_zero_point(matvec);
        writer.flag("HAS_EXACT_CODES", zero_point.is_some());
        writer.constant("ZERO_POINT", zero_point.unwrap_or(0));
        writer.flag("HAS_LEVELS", contraction.weight_levels.is_some());
        let table = contraction.weight_levels.map(level_words);
        for (index, word) in table.unwrap_or_default().into_iter().enumerate() {
            writer.constant(&format!("TABLE_{index}"), word as usize);
        }

        let mut kernel = HandWritten {
            files: vec![include_str!("cu/matvec.cu")],
            call: "matvec(*this, block, thread);".into(),
            waits: true,
            ..HandWritten::default()
        };
        kernel.half_type(operand_dtype(contraction.format));
        kernel.address(&mut writer, "row", &matvec.left, &[matvec.left.rank() - 1]);
        kernel.address(&mut writer, "column", &matvec.weights, &[1]);
        let blocks = parts(&gemm.rows, TILE_ROWS * shape.row_tiles) * column_blocks.into();
        let shader = writer.finish(warps * WARP, blocks);
        self.variant(
            shader.limited(gemm.rows.clone(), shape.most_rows.into()),
            Some(kernel),
        )
    }

    /// The zero point of all blocks, if 4-bit codes can be dequantized in `bfloat16` with one
    /// rounding: it and the levels must fit the mantissa, and the scales must be `bfloat16`.
    fn exact_zero_point(&self, matvec: &Matvec) -> Option<usize> {
        const MANTISSA_BITS: usize = 7;
        let codes = matvec.contraction.weight_codes()?;
        if codes.bits != 4
            || codes.level_bits() > MANTISSA_BITS
            || matvec.contraction.format != Format::Bf16
            || matvec.operands[3].dtype != DType::BF16
        {
            return None;
        }
        let Storage::Constant(zeros) = self.storage(matvec.operands[4].buffer)? else {
            return None;
        };
        let zeros = zeros.floats();
        (0..1 << MANTISSA_BITS).find(|&level| zeros.iter().all(|&zero| zero == level as f64))
    }
}

impl<'a> Matvec<'a> {
    fn new(gemm: &'a Gemm<'a>, contraction: &'a Contraction, operands: &'a [View]) -> Option<Self> {
        let half = operand_dtype(contraction.format);
        let bits = contraction.weight_bits.unwrap_or(16);
        let terms = CHUNK * 8 / bits;
        let k_len = gemm
            .k_len
            .as_size()
            .filter(|len| len.is_multiple_of(terms))?;

        let mut left = operands[1].clone();
        let k_axes = operands[0].rank() - 1..left.rank();
        let has_rows = coalesce(&mut [&mut left], k_axes) == 1
            && left.dtype == half
            && has_aligned_rows(&left, CHUNK / half.size());

        let mut weights = operands[2].clone();
        let has_whole_blocks = if bits == 16 {
            weights = weights.select(&Vec::from_iter(gemm.batch_axes()..weights.rank()));
            weights.dtype == half
        } else {
            weights.shape[2].as_size()?.is_multiple_of(CHUNK)
        };
        let k_axes = 1..weights.rank();
        let has_columns = coalesce(&mut [&mut weights], k_axes) == 1
            && has_aligned_rows(&weights, CHUNK / weights.dtype.size());

        let suits = half.bits() == 16 && gemm.batches.is(1);
        (suits && has_rows && has_columns && has_whole_blocks).then_some(Self {
            gemm,
            contraction,
            operands,
            left,
            weights,
            bits,
            columns: gemm.columns.as_size().filter(|&columns| columns > 0)?,
            chunks: k_len / terms,
        })
    }
}
