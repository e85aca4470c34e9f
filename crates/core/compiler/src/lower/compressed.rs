//! Lowers the work on weights that are stored in fewer bits than they are used in.

use schwann_cpu::{Compression, Dequantize, Formula, Grid, Instruction, Map, Quantize, Source};
use schwann_ir::ops::{Binary, BinaryFn, Slice, Transpose, Unary, UnaryFn};
use schwann_ir::{DType, Dim, Graph, Node, Op, Tensor, Type};

use super::Lowering;
use super::narrow::word_count;
use crate::precision::weight_behind;
use crate::view::row_major;
use crate::{Format, Storage, View};

/// The right operand of a matrix product, as it is stored.
pub(super) struct Compressed<'a> {
    pub compression: Compression,
    /// What makes `f32` of it.
    pub decoder: &'a Node,
    pub is_transposed: bool,
}

impl<'a> Compressed<'a> {
    /// If a product in `format` can read it like that.
    pub fn right_of(graph: &'a Graph, product: &Node, format: Format) -> Option<Self> {
        let stored = Self::find(graph, product)?;
        match (format, stored.compression) {
            (Format::F32, _) => Some(stored),
            (
                Format::Int16,
                Compression::Codes {
                    bits: bits @ (4 | 8),
                    block,
                },
            ) if (block * bits).is_multiple_of(32) => {
                let has_offsets = graph.scalar(stored.decoder.operands[2]) != Some(middle(bits));
                Some(Self {
                    compression: Compression::Pairs {
                        bits,
                        block: block / 2,
                        has_offsets,
                    },
                    ..stored
                })
            }
            _ => None,
        }
    }

    fn find(graph: &'a Graph, product: &Node) -> Option<Self> {
        let right = *product
            .operands
            .get(1)
            .filter(|_| matches!(product.op, Op::MatMul(_)))?;
        let mut decoder = graph.producer(right)?;
        let mut is_transposed = false;
        let compression = loop {
            let source = graph.ty(*decoder.operands.first()?);
            match decoder.op {
                Op::Broadcast(_)
                    if source.rank() == 2
                        && graph.ty(decoder.results[0]).shape.ends_with(&source.shape) => {}
                Op::Transpose(Transpose { ref perm }) if *perm == [1, 0] => {
                    is_transposed = !is_transposed
                }
                // The last block may be longer than the depth.
                Op::Slice(Slice {
                    axis: 1,
                    ref start,
                    step: 1,
                    ..
                }) if start.is(0) && is_transposed => {}
                Op::Cast(_) if source.dtype == DType::BF16 && source.rank() == 2 => {
                    break Compression::Bf16;
                }
                Op::Cast(_) if source.dtype == DType::F16 && source.rank() == 2 => {
                    break Compression::F16;
                }
                Op::Dequantize(ref op) if source.rank() == 3 && is_transposed => {
                    break Compression::Codes {
                        bits: op.bits,
                        block: source.shape[2].as_size()? * 8 / op.bits,
                    };
                }
                _ => return None,
            }
            decoder = graph.producer(decoder.operands[0])?;
        };
        // Otherwise it would be fused with the cast, and exist nowhere.
        let is_stored = !graph.producer(decoder.operands[0])?.op.is_elementwise()
            || !matches!(decoder.op, Op::Cast(_));
        let is_frozen =
            weight_behind(graph, right).is_some() && graph.ty(right).dtype == DType::F32;
        (is_stored && is_frozen).then_some(Self {
            compression,
            decoder,
            is_transposed,
        })
    }
}

impl Lowering<'_> {
    /// The operands that stand for `right` in a product over `depth`; and if they make integers,
    /// the step of each column.
    pub(super) fn pack_compressed(
        &mut self,
        right: &Compressed,
        depth: &Dim,
    ) -> (Vec<View>, Option<View>) {
        let stored = self.operand(right.decoder, 0);
        if matches!(right.compression, Compression::Bf16 | Compression::F16) {
            let matrix = stored.select(if right.is_transposed {
                &[1, 0]
            } else {
                &[0, 1]
            });
            return (
                vec![self.pack_widely(&matrix.slice(0, &Dim::ZERO, depth, 1))],
                None,
            );
        }
        if let Compression::Pairs {
            bits,
            block,
            has_offsets,
        } = right.compression
        {
            let entries = self
                .densify(&stored)
                .retyped(DType::I32)
                .expect("a block is whole entries");
            let (factors, steps) =
                self.integer_factors(right.decoder, bits, 2 * block, has_offsets);
            let parts = [entries.select(&[1, 2, 0])]
                .into_iter()
                .chain(factors.iter().map(|factor| factor.select(&[1, 0])));
            return (
                parts.map(|part| self.pack_widely(&part)).collect(),
                Some(steps),
            );
        }
        let mut operands = vec![self.pack_widely(&stored.select(&[1, 2, 0]))];
        for index in [1, 2] {
            let blocks = self.operand(right.decoder, index).select(&[1, 0]);
            let packed = self.pack_widely(&blocks.without_repeats(1));
            operands.push(packed.broadcast(&[
                packed.shape[0].clone(),
                blocks.shape[0].clone(),
                packed.shape[2].clone(),
            ]));
        }
        (operands, None)
    }

    fn pack_widely(&mut self, part: &View) -> View {
        self.pack_by(part, 0, self.goal.target.panel_width().into())
    }

    /// The scales and perhaps the offsets of [`Compression::Pairs`], `[columns, blocks]`, and the
    /// steps that they count. A step is fit for the largest values that the codes could stand for,
    /// so no sum can overflow.
    fn integer_factors(
        &mut self,
        decoder: &Node,
        bits: usize,
        block: usize,
        has_offsets: bool,
    ) -> (Vec<View>, View) {
        let [scales, zeros] = [1, 2].map(|index| self.operand(decoder, index));
        let scale = Source::Operand(1);
        let zero = Source::Operand(2);
        let result = Source::Result;
        let half = Source::Constant(Tensor::from_floats(DType::F32, &[], [middle(bits)]));
        let apply = |op: Op, sources: &[Source]| Instruction {
            op,
            sources: sources
                .iter()
                .map(|source| (source.clone(), DType::F32))
                .collect(),
        };
        let binary = |function, a: &Source, b: &Source| {
            apply(Binary { function }.into(), &[a.clone(), b.clone()])
        };
        let magnitude = |x: Source| {
            apply(
                Unary {
                    function: UnaryFn::Abs,
                }
                .into(),
                &[x],
            )
        };
        let program = [
            binary(BinaryFn::Mul, &scale, &half),
            binary(BinaryFn::Sub, &half, &zero),
            binary(BinaryFn::Mul, &scale, &result(1)),
            magnitude(result(0)),
            magnitude(result(2)),
            binary(BinaryFn::Add, &result(3), &result(4)),
        ];
        let [spread, offset, largest] = [1, 3, 6].map(|len| {
            let output = self.whole(
                Storage::Temporary,
                &Type::new(DType::F32, scales.shape.clone()),
            );
            self.emit(
                Map::Formula(Formula::new(program[..len].to_vec()).into()),
                vec![output, scales.clone(), zeros.clone()],
            )
        });

        // Both limits leave room for rounding twice.
        let grid = Grid {
            highest: i16::MAX as u16 - 2,
            stored: DType::I16,
            rotation: 1,
            terms: block + block / 4,
        };
        let steps = self.whole(
            Storage::Temporary,
            &Type::new(DType::F32, [scales.shape[0].clone(), Dim::ONE]),
        );
        self.emit(Quantize::Steps(grid), vec![steps.clone(), largest]);
        let factors = [spread]
            .into_iter()
            .chain(has_offsets.then_some(offset))
            .map(|floats| {
                let words = self.words_like(&floats, word_count(&floats.shape[1], grid));
                let words = self.emit(Quantize::By(grid), vec![words, floats, steps.clone()]);
                words
                    .retyped(DType::I16)
                    .expect("a word is two halves")
                    .slice(1, &Dim::ZERO, &scales.shape[1], 1)
            });
        (factors.collect(), steps.select(&[0]))
    }

    pub(super) fn dequantize(&mut self, node: &Node, bits: usize) -> View {
        let [codes, scales, zeros] = [0, 1, 2].map(|index| self.operand(node, index));
        let rank = scales.rank();
        let output = self.destination_with_rows(node.results[0], &row_major(scales.rank()));
        let blocks = output.split(
            rank - 1,
            &codes.shape[rank - 1],
            &(&codes.shape[rank] * &(8 / bits).into()),
        );
        let [scales, zeros] = [scales, zeros].map(|view| view.insert(rank, &Dim::ONE, Dim::ZERO));
        let codes = self.with_contiguous(&codes, rank);
        self.emit(Dequantize { bits }, vec![blocks, codes, scales, zeros]);
        output
    }
}

/// The code that stands for zero, if the codes are symmetric.
fn middle(bits: usize) -> f64 {
    f64::from(1 << (bits - 1))
}
