//! Reading block-quantized codes.

use schwann_ir::Dim;
use schwann_ir::ops::{Dequantize, Levels};
use schwann_plan::{View, row_major};

use super::writer::{Writer, wgsl};
use super::{Shader, for_each, for_each_vector};

/// The shader for a dequantization, whose operands each have a row for every block.
pub(super) fn dequantize(mut writer: Writer, op: Dequantize, operands: &[View]) -> Shader {
    let [output, codes] = [&operands[0], &operands[1]];
    let block_axes = output.rank() - 1;
    let block_bytes = codes.shape[block_axes].as_size();
    let block_bytes = block_bytes.expect("a block has a fixed size");
    for (name, view) in ["scales", "zeros"].into_iter().zip(&operands[2..]) {
        writer.reader(name, &view.select(&row_major(block_axes)), &[block_axes]);
    }
    define_levels(&mut writer, op);
    if op.has_groups() {
        writer.reader("codes", codes, &[codes.rank()]);
        writer.output(output, &[output.rank()]);
        writer.constant("BLOCK", block_bytes * 8 / op.bits);
        let count = Dim::product(&output.shape);
        return for_each(writer, &count, wgsl!("dequantize_groups"));
    }
    // The bytes of eight codes, if those divide a block.
    let bytes = op.bits.min(1 << block_bytes.trailing_zeros());
    let width = bytes * 8 / op.bits;
    writer.vector_reader("codes", codes, &[codes.rank()], bytes);
    writer.constant("WIDTH", width);
    writer.constant("VECTORS_PER_BLOCK", block_bytes / bytes);
    for_each_vector(writer, output, width, wgsl!("dequantize_vectors"))
}

/// Defines `dequantized(row, k)`, and the readers of a dequantization's operands. Its codes must
/// have 2, 4 or 8 bits.
pub(super) fn define_dequantized(writer: &mut Writer, op: Dequantize, operands: &[View]) {
    let rows = operands[1].rank() - 1;
    let block_len = op.block_len(&operands[0].shape[rows + 1]).as_size();
    writer.reader("codes", &operands[0], &[rows, 1, 1]);
    writer.reader("scales", &operands[1], &[rows, 1]);
    writer.reader("zeros", &operands[2], &[rows, 1]);
    writer.constant("BLOCK", block_len.expect("a block has a fixed size"));
    define_levels(writer, op);
    writer.add(wgsl!("dequantize"));
}

/// A table of levels as four words, with the first level in the lowest byte.
pub fn level_words(levels: Levels) -> [u32; 4] {
    let table = levels.table();
    std::array::from_fn(|word| u32::from_le_bytes(table.as_chunks().0[word]))
}

/// Defines `BITS`, and `level(code)`.
fn define_levels(writer: &mut Writer, op: Dequantize) {
    writer.constant("BITS", op.bits);
    let Some(levels) = op.levels else {
        return writer.add("fn level(code: u32) -> f32 { return f32(code); }");
    };
    for (index, word) in level_words(levels).into_iter().enumerate() {
        writer.constant(&format!("LEVELS_{index}"), word as usize);
    }
    writer.add(wgsl!("levels"));
}
