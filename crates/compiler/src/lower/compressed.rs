//! Lowers the work on weights that are stored in fewer bits than they are used in.

use schwann_ir::ops::{Slice, Transpose};
use schwann_ir::{DType, Dim, Graph, Node, Op};
use schwann_kernels::{Compression, Dequantize};

use super::Lowering;
use crate::View;
use crate::precision::weight_behind;
use crate::view::row_major;

/// The right operand of a matrix product, as it is stored.
pub(super) struct Compressed<'a> {
    pub compression: Compression,
    /// What makes `f32` of it.
    decoder: &'a Node,
    is_transposed: bool,
}

impl<'a> Compressed<'a> {
    pub fn right_of(graph: &'a Graph, product: &Node) -> Option<Self> {
        let right = *product.operands.get(1).filter(|_| matches!(product.op, Op::MatMul(_)))?;
        let (mut decoder, mut is_transposed) = (graph.producer(right)?, false);
        let compression = loop {
            let source = graph.ty(*decoder.operands.first()?);
            match decoder.op {
                Op::Broadcast(_)
                    if source.rank() == 2 && graph.ty(decoder.results[0]).shape.ends_with(&source.shape) => {}
                Op::Transpose(Transpose { ref perm }) if *perm == [1, 0] => is_transposed = !is_transposed,
                // The last block may be longer than the depth.
                Op::Slice(Slice { axis: 1, ref start, step: 1, .. }) if start.is(0) && is_transposed => {}
                Op::Cast(_) if source.dtype == DType::BF16 && source.rank() == 2 => break Compression::Bf16,
                Op::Dequantize(ref op) if source.rank() == 3 && is_transposed => {
                    break Compression::Codes { bits: op.bits, block: source.shape[2].as_size()? * 8 / op.bits };
                }
                _ => return None,
            }
            decoder = graph.producer(decoder.operands[0])?;
        };
        // Otherwise it would be fused with the cast, and exist nowhere.
        let is_stored = !graph.producer(decoder.operands[0])?.op.is_elementwise() || compression != Compression::Bf16;
        let is_frozen = weight_behind(graph, right).is_some() && graph.ty(right).dtype == DType::F32;
        (is_stored && is_frozen).then_some(Self { compression, decoder, is_transposed })
    }
}

impl Lowering<'_> {
    /// The operands that stand for `right` in a product over `depth`.
    pub(super) fn pack_compressed(&mut self, right: &Compressed, depth: &Dim) -> Vec<View> {
        let stored = self.operand(right.decoder, 0);
        if right.compression == Compression::Bf16 {
            let matrix = stored.select(if right.is_transposed { &[1, 0] } else { &[0, 1] });
            return vec![self.pack(&matrix.slice(0, &Dim::ZERO, depth, 1), 0)];
        }
        let mut operands = vec![self.pack(&stored.select(&[1, 2, 0]), 0)];
        for index in [1, 2] {
            let blocks = self.operand(right.decoder, index).select(&[1, 0]);
            let packed = self.pack(&blocks.without_repeats(1), 0);
            operands.push(packed.broadcast(&[
                packed.shape[0].clone(),
                blocks.shape[0].clone(),
                packed.shape[2].clone(),
            ]));
        }
        operands
    }

    pub(super) fn dequantize(&mut self, node: &Node, bits: usize) -> View {
        let [codes, scales, zeros] = [0, 1, 2].map(|index| self.operand(node, index));
        let (rank, output) = (scales.rank(), self.destination_with_rows(node.results[0], &row_major(scales.rank())));
        let blocks = output.split(rank - 1, &codes.shape[rank - 1], &(&codes.shape[rank] * &(8 / bits).into()));
        let [scales, zeros] = [scales, zeros].map(|view| view.insert(rank, &Dim::ONE, Dim::ZERO));
        let codes = self.with_contiguous(&codes, rank);
        self.emit(Dequantize { bits }, vec![blocks, codes, scales, zeros]);
        output
    }
}
