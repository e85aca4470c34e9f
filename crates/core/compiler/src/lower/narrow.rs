//! Brings the operands of a product into 32-bit words of narrow elements.

use schwann_cpu::{
    Factors, Formula, Grid, Instruction, Map, Norm, Product, Quantize, QuantizeColumns, Reduce,
    Source, Target,
};
use schwann_ir::ops::{Binary, BinaryFn, Cast, Reduction, Unary, UnaryFn};
use schwann_ir::{DType, Dim, Node, Op, Tensor, Type};

use super::Lowering;
use super::elementwise::Epilogue;
use crate::view::{row_major, with_innermost};
use crate::{Format, Storage, View};

/// What becomes of the elements of one operand.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Encoding {
    Cast(DType),
    /// Rounded to a type that no product takes, and back to `f32`.
    Through(DType),
    Quantized(Grid),
}

impl Encoding {
    /// The elements that a row is filled up to a multiple of.
    fn block(self) -> usize {
        match self {
            Self::Cast(dtype) => 4 / dtype.size(),
            Self::Through(_) => 1,
            Self::Quantized(grid) => grid.rotation.max(4 / grid.stored.size()),
        }
    }
}

/// How a product multiplies.
#[derive(Clone, Copy)]
pub(super) struct Arithmetic {
    pub factors: Factors,
    pub left: Encoding,
    pub right: Encoding,
}

impl Arithmetic {
    pub const F32: Self = Self::alike(Factors::F32, Encoding::Cast(DType::F32));

    const fn alike(factors: Factors, encoding: Encoding) -> Self {
        Self {
            factors,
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
    /// If it was quantized: what its integers count. The axis of the words has size 1, as have
    /// those that share a step.
    pub steps: Option<View>,
}

impl Encoded {
    pub fn plain(words: View) -> Self {
        Self { words, steps: None }
    }

    /// From `rows` that hold `count` words from `start` on, and then their step.
    fn from_rows(rows: &View, start: &Dim, count: &Dim) -> Self {
        let axis = rows.rank() - 1;
        let steps = View {
            dtype: DType::F32,
            ..rows.slice(axis, &(start + count), &Dim::ONE, 1)
        };
        Self {
            words: rows.slice(axis, start, count, 1),
            steps: Some(steps),
        }
    }
}

/// The operands that [`Lowering::rescaling`] adds to a product in `format`.
pub(super) fn extra_operands(format: Format, target: Target) -> usize {
    match format {
        Format::Int8 if target.multiplies(Factors::Bytes) => 3,
        Format::Int8 | Format::Int16 => 2,
        Format::F32 | Format::Bf16 | Format::Fp16 | Format::Auto => 0,
    }
}

impl Lowering<'_> {
    /// The arithmetic for the product `node`, whose operands have contiguous stretches of `len`
    /// along the depth.
    pub(super) fn arithmetic(&self, node: &Node, len: &Dim) -> Arithmetic {
        let bytes = self.goal.target.bytes().map(|factors| {
            (
                factors,
                if factors == Factors::Bytes {
                    DType::U8
                } else {
                    DType::I8
                },
            )
        });
        match (
            [0, 1].map(|index| self.graph.ty(node.operands[index]).dtype),
            bytes,
        ) {
            ([DType::F32, _], _) => {}
            (found, Some((factors, left))) if found == [left, DType::I8] => {
                let [left, right] = found.map(Encoding::Cast);
                return Arithmetic {
                    factors,
                    left,
                    right,
                };
            }
            _ => return Arithmetic::alike(Factors::I16, Encoding::Cast(DType::I16)),
        }
        let grid = |highest: u16, stored, rotation| {
            Encoding::Quantized(Grid {
                highest,
                stored,
                rotation,
                terms: 1,
            })
        };
        let byte = |stored| grid(i8::MAX as u16, stored, rotation_for(len));
        match self
            .goal
            .precision
            .format_for(self.graph, node, self.goal.target)
        {
            Format::F32 | Format::Auto => Arithmetic::F32,
            Format::Bf16 if self.goal.target.multiplies(Factors::Bf16) => {
                Arithmetic::alike(Factors::Bf16, Encoding::Cast(DType::BF16))
            }
            Format::Bf16 => Arithmetic::alike(Factors::F32, Encoding::Through(DType::BF16)),
            Format::Fp16 => Arithmetic::alike(Factors::F32, Encoding::Through(DType::F16)),
            Format::Int16 => Arithmetic::alike(Factors::I16, grid(i16::MAX as u16, DType::I16, 1)),
            Format::Int8 => match bytes {
                Some((factors, left)) => Arithmetic {
                    factors,
                    left: byte(left),
                    right: byte(DType::I8),
                },
                None => Arithmetic::alike(Factors::I16, byte(DType::I16)),
            },
        }
    }

    /// `view` with its last axis in words. Axes that repeat still do.
    pub(super) fn encode(&mut self, view: &View, encoding: Encoding) -> Encoded {
        let axis = view.rank() - 1;
        let distinct = view.without_repeats(view.rank() - 1);
        let key = (distinct.clone(), encoding);
        let Encoded { words, steps } =
            self.encoded
                .get(&key)
                .cloned()
                .unwrap_or_else(|| match encoding {
                    Encoding::Cast(dtype) => Encoded::plain(self.cast_to_words(&distinct, dtype)),
                    Encoding::Through(dtype) => {
                        let words = self.temporary(
                            &Type::new(DType::F32, distinct.shape.clone()),
                            &rows_of(&distinct),
                        );
                        self.cast(&words, &distinct, &[dtype, DType::F32]);
                        Encoded::plain(words)
                    }
                    Encoding::Quantized(grid) if is_by_columns(&distinct, grid) => {
                        self.quantize_columns(&distinct, grid)
                    }
                    Encoding::Quantized(grid) => {
                        let x = self.with_contiguous(&distinct, axis);
                        let count = word_count(&view.shape[axis], grid);
                        let rows = self.words_like(&x, &count + &Dim::ONE);
                        self.emit(Quantize::Rows(grid), vec![rows.clone(), x]);
                        Encoded::from_rows(&rows, &Dim::ZERO, &count)
                    }
                });
        self.encoded.insert(
            key,
            Encoded {
                words: words.clone(),
                steps: steps.clone(),
            },
        );
        let repeated =
            |rows: View| rows.broadcast(&[&view.shape[..axis], &rows.shape[axis..]].concat());
        Encoded {
            words: repeated(words),
            steps: steps.map(repeated),
        }
    }

    /// The words lie across their rows, as the elements of `x` do.
    fn quantize_columns(&mut self, x: &View, grid: Grid) -> Encoded {
        let axis = x.rank() - 1;
        let count = word_count(&x.shape[x.rank() - 1], grid);
        let order = with_innermost(&row_major(x.rank()), axis - 1);
        let rows = self.temporary(
            &Type::new(
                DType::I32,
                [&x.shape[..axis], &[&count + &Dim::ONE]].concat(),
            ),
            &order,
        );
        self.emit(
            QuantizeColumns(grid),
            vec![rows.select(&order), x.select(&order)],
        );
        let Encoded { words, steps } = Encoded::from_rows(&rows, &Dim::ZERO, &count);
        // In a buffer of their own, so that the words need not outlive their packed copy.
        Encoded {
            words,
            steps: steps.map(|steps| self.copy_in_order(&steps, &order)),
        }
    }

    /// Lowers `node` so that it also quantizes its result, if a product is going to need that.
    pub(super) fn quantizing_norm(&mut self, node: &Node, norm: Norm) -> Option<View> {
        /// The words in a cache line.
        const LINE: usize = 16;
        let result = node.results[0];
        let ty = self.graph.ty(node.results[0]);
        let axis = ty.rank() - 1;
        let len = &ty.shape[ty.rank() - 1];
        let mut products = self
            .uses
            .readers(result)
            .iter()
            .filter(|reader| matches!(reader.op, Op::MatMul(_)));
        let encoding = self
            .arithmetic(products.find(|product| product.operands[0] == result)?, len)
            .left;
        let (Encoding::Quantized(grid), false) = (encoding, self.uses.is_output(result)) else {
            return None;
        };

        let count = word_count(len, grid);
        let used = len + &count + Dim::ONE;
        let shape = [&ty.shape[..axis], &[blocks(&used, LINE) * LINE.into()]].concat();
        let rows = self
            .whole(Storage::Temporary, &Type::new(DType::I32, shape))
            .slice(axis, &Dim::ZERO, &used, 1);
        let operands = [vec![rows.clone()], self.row_operands(node)].concat();
        self.emit(Quantize::Normalized(norm, grid), operands);
        let floats = View {
            dtype: DType::F32,
            ..rows.slice(axis, &Dim::ZERO, len, 1)
        };
        self.encoded.insert(
            (floats.without_repeats(axis), encoding),
            Encoded::from_rows(&rows, len, &count),
        );
        Some(floats)
    }

    /// As [`Self::encode`], for `[group, batch, space.., channels]` under windows of `taps` places.
    /// The places that go into one sum must share their step, so each image has one.
    pub(super) fn encode_images(
        &mut self,
        images: &View,
        encoding: Encoding,
        taps: usize,
    ) -> Encoded {
        let (Encoding::Quantized(grid), 2..) = (encoding, taps) else {
            return self.encode(images, encoding);
        };
        let grid = Grid {
            terms: taps,
            ..grid
        };
        let axis = images.rank() - 1;
        let x = self.with_contiguous(images, axis);
        let floats = |lowering: &mut Self, shape: &[Dim]| {
            let ones = vec![Dim::ONE; x.rank() - shape.len()];
            lowering.whole(
                Storage::Temporary,
                &Type::new(DType::F32, [shape, &ones].concat()),
            )
        };
        let own_steps = floats(self, &x.shape[..axis]);
        let steps = floats(self, &x.shape[..2]);
        self.emit(Quantize::Steps(grid), vec![own_steps.clone(), x.clone()]);
        let places = [&x.shape[..2], &[Dim::product(&x.shape[2..axis])]].concat();
        self.emit(
            Reduce(Reduction::Max),
            vec![
                steps.select(&[0, 1]),
                View::dense(own_steps.buffer, DType::F32, &places),
            ],
        );
        let words = self.words_like(&x, word_count(&x.shape[axis], grid));
        self.emit(
            Quantize::By(grid),
            vec![words.clone(), x, steps.broadcast(&own_steps.shape)],
        );
        Encoded {
            words,
            steps: Some(steps),
        }
    }

    /// `[group, filters, taps.., channels]` as `[group, filters, words]`, where each tap starts a
    /// block of its own.
    pub(super) fn encode_filters(&mut self, filters: &View, encoding: Encoding) -> Encoded {
        let padded = self.padded(
            filters,
            filters.dtype,
            encoding.block(),
            &row_major(filters.rank()),
        );
        let rows = [&padded.shape[..2], &[Dim::product(&padded.shape[2..])]].concat();
        self.encode(&View::dense(padded.buffer, padded.dtype, &rows), encoding)
    }

    /// What turns the sums of quantized operands into their product, for an output of `shape` with
    /// its columns last. `row_steps` broadcasts to that shape; `column_steps` is
    /// `[batch.., columns]`, for the packed `right`.
    pub(super) fn rescaling(
        &mut self,
        factors: Factors,
        shape: &[Dim],
        [row_steps, column_steps]: [&View; 2],
        right: &View,
    ) -> (Vec<Instruction>, Vec<View>) {
        let batch_axes = column_steps.rank() - 1;
        let for_each_row = |columns: &View| {
            (batch_axes..shape.len() - 1).fold(columns.clone(), |view, axis| {
                view.insert(axis, &shape[axis], Dim::ZERO)
            })
        };
        let mut terms = Vec::new();
        if factors == Factors::Bytes {
            let excess = self.offset_excess(&column_steps.shape, right);
            terms.push((
                Op::from(Binary {
                    function: BinaryFn::Add,
                }),
                DType::I32,
                Some(for_each_row(&excess)),
            ));
        }
        let column_steps = self.with_contiguous(column_steps, batch_axes);
        let times = Binary {
            function: BinaryFn::Mul,
        };
        terms.push((Cast { to: DType::F32 }.into(), DType::I32, None));
        terms.push((
            times.clone().into(),
            DType::F32,
            Some(row_steps.broadcast(shape)),
        ));
        terms.push((times.into(), DType::F32, Some(for_each_row(&column_steps))));
        Epilogue::chain(terms)
    }

    /// For each column of `right`, minus what the offset of unsigned bytes adds to its sums.
    fn offset_excess(&mut self, columns: &[Dim], right: &View) -> View {
        let excess = self.whole(Storage::Temporary, &Type::new(DType::I32, columns.to_vec()));
        let offsets = Tensor::from_ints(
            DType::I32,
            &[],
            [i32::from_le_bytes([Grid::OFFSET; 4]).into()],
        );
        let row = [
            &columns[..columns.len() - 1],
            &right.shape[columns.len()..][..1],
        ]
        .concat();
        let offsets = self
            .whole(Storage::Constant(offsets.clone()), &offsets.ty())
            .broadcast(&row);
        let (negate, _) = Epilogue::chain([(
            Unary {
                function: UnaryFn::Neg,
            }
            .into(),
            DType::I32,
            None,
        )]);
        let product = Product::new("column_sums", Factors::Bytes, &Formula::new(negate));
        self.emit(product, vec![excess, offsets, right.clone()])
    }

    fn cast_to_words(&mut self, view: &View, dtype: DType) -> View {
        let axis = view.rank() - 1;
        if dtype == DType::F32 {
            return self.with_contiguous(view, axis);
        }
        let in_place = view.retyped(DType::I32).filter(|_| view.dtype == dtype);
        in_place.unwrap_or_else(|| {
            let padded = self.padded(view, dtype, 4 / dtype.size(), &rows_of(view));
            padded
                .retyped(DType::I32)
                .expect("its rows are whole words")
        })
    }

    /// A copy of `view` as `dtype` in `order`, whose last axis zeros fill up to a multiple of
    /// `block`.
    fn padded(&mut self, view: &View, dtype: DType, block: usize, order: &[usize]) -> View {
        let axis = view.rank() - 1;
        let mut ty = Type::new(dtype, view.shape.clone());
        let len = &view.shape[axis];
        ty.shape[axis] = blocks(len, block) * block.into();
        let padded = self.temporary(&ty, order);
        self.fill(&padded.slice(axis, len, &(&ty.shape[axis] - len), 1), 0.0);
        let elements = padded.slice(axis, &Dim::ZERO, len, 1);
        if view.dtype == dtype {
            self.copy(&elements, view);
        } else {
            self.cast(&elements, view, &[dtype]);
        }
        padded
    }

    /// Converts `from` to each of `types` in turn.
    pub(super) fn cast(&mut self, to: &View, from: &View, types: &[DType]) {
        let earlier = [(Source::Operand(1), from.dtype)]
            .into_iter()
            .chain((0..).map(Source::Result).zip(types.to_vec()));
        let casts = earlier.zip(types).map(|(source, &to)| Instruction {
            op: Cast { to }.into(),
            sources: vec![source],
        });
        self.emit(
            Map::Formula(Formula::new(casts.collect()).into()),
            vec![to.clone(), from.clone()],
        );
    }

    /// Room for `count` words in place of each row of `x`.
    pub(super) fn words_like(&mut self, x: &View, count: Dim) -> View {
        let shape = [&x.shape[..x.rank() - 1], &[count]].concat();
        self.temporary(&Type::new(DType::I32, shape), &rows_of(x))
    }
}

/// Whether `x` is a transposed matrix that can be quantized as it lies.
fn is_by_columns(x: &View, grid: Grid) -> bool {
    let [.., across, along] = &row_major(x.rank())[..] else {
        return false;
    };
    (grid.stored, grid.rotation) == (DType::I16, 1)
        && !x.is_contiguous(*along)
        && x.strides[*across].is(1)
}

/// The order of `view` in memory, but with contiguous rows.
fn rows_of(view: &View) -> Vec<usize> {
    with_innermost(&view.order(), view.rank() - 1)
}

fn blocks(len: &Dim, block: usize) -> Dim {
    (len + &(block - 1).into()).floor_div(&block.into())
}

pub(super) fn word_count(len: &Dim, grid: Grid) -> Dim {
    let block = Encoding::Quantized(grid).block();
    blocks(len, block) * (block * grid.stored.size() / 4).into()
}

/// The widest rotation for rows of `len` that does not lengthen them by much.
fn rotation_for(len: &Dim) -> usize {
    let Some(len) = len.as_size() else {
        return *Grid::ROTATIONS.start();
    };
    let widths = Grid::ROTATIONS.filter(|width| width.is_power_of_two());
    let fits = |&width: &usize| {
        len.next_multiple_of(width) - len
            <= len
                / if width == *Grid::ROTATIONS.start() {
                    2
                } else {
                    16
                }
    };
    widths.filter(fits).max().unwrap_or(1)
}
