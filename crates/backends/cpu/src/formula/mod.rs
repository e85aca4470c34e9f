//! Fused chains of elementwise operators.
//!
//! A formula runs one instruction at a time over a tile that stays in the first cache, so memory is
//! read and written once, and the cost of interpreting is spread over the tile.

mod convert;
mod scalar;
mod vector;

use std::fmt;
use std::iter::zip;

use schwann_ir::{DType, EvalError, Op};

use crate::copy::{Block, copy};
use crate::simd::{Isa, MAX_LANES, prefetch_far};
use crate::space::{Axis, Pointers};
use crate::{F32, Instruction, Layout, MAX_OPERANDS, Source};

/// The most elements in a tile.
const TILE: usize = 1024;
/// The bytes for one value of a tile. The extra line keeps slots from sharing cache sets.
const SLOT: usize = TILE * 8 + 64;
const FLOATS_IN_LINE: usize = 16;

/// Whether there is code for `op` on operands of these types.
pub(crate) fn is_supported(op: &Op, dtypes: &[DType]) -> bool {
    routine(op, dtypes).is_some()
}

/// The blocks of one instruction's run. The output has contiguous rows. So has each source, unless
/// its column stride is 0: it then points at [`MAX_LANES`] copies of one element.
struct Arguments {
    isa: Isa,
    rows: usize,
    columns: usize,
    output: Block,
    sources: [Block; 3],
}

/// The code for one operator on one type. Its caller vouches for the [`Arguments`].
#[derive(Clone, Copy)]
struct Routine {
    run: unsafe fn(&Arguments) -> Result<(), EvalError>,
    result_size: usize,
}

fn routine(op: &Op, dtypes: &[DType]) -> Option<Routine> {
    vector::routine(op, dtypes)
        .or_else(|| convert::routine(op, dtypes))
        .or_else(|| scalar::routine(op, dtypes))
}

#[derive(Clone)]
struct Compiled {
    routine: Routine,
    /// Where its result goes, counted from the slots of the operands.
    slot: usize,
    /// For each constant source, its repeated bytes.
    constants: [[u8; MAX_LANES * 8]; 3],
}

/// Instructions whose last gives the output. Without any, the output stays as it is.
#[derive(Clone, Default)]
pub struct Formula {
    instructions: Vec<Instruction>,
    compiled: Vec<Compiled>,
    /// The element size of each operand that is read.
    reads: [Option<usize>; MAX_OPERANDS],
}

impl Formula {
    /// # Panics
    /// If an instruction is not supported, or reads a result that does not precede it.
    pub fn new(instructions: Vec<Instruction>) -> Self {
        let mut compiled = Vec::<Compiled>::new();
        let mut reads = [None; MAX_OPERANDS];
        let mut last_reader = vec![0; instructions.len()];
        for (index, (source, _)) in instructions
            .iter()
            .enumerate()
            .flat_map(|(at, x)| x.sources.iter().map(move |s| (at, s)))
        {
            if let Source::Result(earlier) = source {
                last_reader[*earlier] = index;
            }
        }
        for (index, Instruction { op, sources }) in instructions.iter().enumerate() {
            let mut constants = [[0; MAX_LANES * 8]; 3];
            for ((source, dtype), constant) in sources.iter().zip(&mut constants) {
                match source {
                    Source::Operand(operand) => reads[*operand] = Some(dtype.size()),
                    Source::Constant(value) => {
                        *constant = std::array::from_fn(|at| value.bytes()[at % dtype.size()])
                    }
                    Source::Result(earlier) => {
                        assert_eq!(compiled[*earlier].routine.result_size, dtype.size())
                    }
                }
            }
            let dtypes: Vec<DType> = sources.iter().map(|&(_, dtype)| dtype).collect();
            let routine = routine(op, &dtypes).expect("a supported operator");
            // Few slots stay in the first cache. A result may overwrite a source whose elements
            // have its size.
            let blocks = |(earlier, last): (&Compiled, &usize), slot: usize| {
                earlier.slot == slot
                    && (*last > index
                        || *last == index && earlier.routine.result_size != routine.result_size)
            };
            let slot = (0..).find(|&slot| {
                !compiled
                    .iter()
                    .zip(&last_reader)
                    .any(|earlier| blocks(earlier, slot))
            });
            compiled.push(Compiled {
                routine,
                slot: slot.expect("the slots do not end"),
                constants,
            });
        }
        Self {
            instructions,
            compiled,
            reads,
        }
    }

    pub(crate) fn instructions(&self) -> &[Instruction] {
        &self.instructions
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.instructions.is_empty()
    }

    pub(crate) fn scratch(&self) -> usize {
        (MAX_OPERANDS
            + self
                .compiled
                .iter()
                .map(|compiled| compiled.slot + 1)
                .max()
                .unwrap_or(0))
            * SLOT
    }

    /// Checks that [`Formula::apply`] takes elements of the sizes that `operands` have.
    pub(crate) fn assert_fits(&self, operands: &[Layout]) {
        let size_of = |operand: usize| operands[operand].dtype.size();
        assert!(
            self.reads
                .iter()
                .enumerate()
                .all(|(operand, size)| size.is_none_or(|size| size == size_of(operand)))
        );
        assert!(
            self.compiled
                .last()
                .is_none_or(|last| last.routine.result_size == size_of(0))
        );
    }

    /// Computes a block of the output, which starts at `at`.
    ///
    /// # Safety
    /// The operands must have passed [`Formula::assert_fits`] and hold the block, and `scratch`
    /// must be [`Formula::scratch`] bytes.
    pub(crate) unsafe fn apply(
        &self,
        isa: Isa,
        at: &Pointers,
        [rows, columns]: [&Axis; 2],
        scratch: *mut u8,
    ) -> Result<(), EvalError> {
        if self.is_empty() {
            return Ok(());
        }
        // Very short rows, such as the colours of a pixel, would leave every vector nearly empty.
        let [rows, columns] = if columns.len <= MAX_LANES / 4 && rows.len > MAX_LANES {
            [columns, rows]
        } else {
            [rows, columns]
        };
        // One instruction on contiguous rows needs no slots, so its tiles can be taller.
        let is_direct = |operand: usize, size: usize| columns.strides[operand] == size as isize;
        let needs_slots = self.compiled.len() > 1
            || !is_direct(0, self.compiled[0].routine.result_size)
            || self
                .reads
                .iter()
                .enumerate()
                .any(|(operand, size)| size.is_some_and(|size| !is_direct(operand, size)));
        let height = if needs_slots { TILE } else { 8 * TILE } / columns.len.clamp(MAX_LANES, TILE);
        for row in (0..rows.len).step_by(height) {
            for column in (0..columns.len).step_by(TILE) {
                let at = at
                    .advance(&rows.strides, row)
                    .advance(&columns.strides, column);
                let blocks = std::array::from_fn(|operand| Block {
                    start: at.0[operand],
                    row: rows.strides[operand],
                    column: columns.strides[operand],
                });
                let shape = [height.min(rows.len - row), TILE.min(columns.len - column)];
                // SAFETY: the tile lies within the block.
                unsafe { self.apply_to_tile(isa, blocks, shape, scratch)? };
            }
        }
        Ok(())
    }

    unsafe fn apply_to_tile(
        &self,
        isa: Isa,
        mut operands: [Block; MAX_OPERANDS],
        [rows, columns]: [usize; 2],
        scratch: *mut u8,
    ) -> Result<(), EvalError> {
        let output = operands[0];
        let slot = |index: usize, size: usize| Block {
            start: scratch.wrapping_add(index * SLOT),
            row: (columns.max(MAX_LANES) * size) as isize,
            column: size as isize,
        };
        let result = |index: usize| {
            slot(
                MAX_OPERANDS + self.compiled[index].slot,
                self.compiled[index].routine.result_size,
            )
        };

        for (index, (operand, size)) in operands.iter_mut().zip(self.reads).enumerate() {
            let Some(size) = size.filter(|&size| operand.column != size as isize) else {
                continue;
            };
            let staged = slot(index, size);
            let is_uniform = operand.column == 0;
            // SAFETY: a slot holds a tile whose rows are widened to `MAX_LANES`.
            unsafe {
                copy(
                    isa,
                    staged,
                    *operand,
                    [rows, if is_uniform { MAX_LANES } else { columns }],
                    size,
                )
            };
            *operand = if is_uniform {
                Block {
                    column: 0,
                    ..staged
                }
            } else {
                staged
            };
        }

        let last = self.instructions.len() - 1;
        let in_place = output.column == result(last).column;
        for (index, (instruction, compiled)) in
            self.instructions.iter().zip(&self.compiled).enumerate()
        {
            // Memory would idle while the slots are worked on, so each instruction asks for a part
            // of the next tile.
            if columns == TILE && last > 0 {
                let part = TILE + index * TILE / (last + 1)..TILE + (index + 1) * TILE / (last + 1);
                for (block, _) in zip(&operands, self.reads)
                    .filter(|(block, size)| block.column == F32 && size.is_some())
                {
                    part.clone()
                        .step_by(FLOATS_IN_LINE)
                        .for_each(|column| prefetch_far(block.at(0, column)));
                }
            }
            let mut sources = [output; 3];
            for (place, (source, _)) in instruction.sources.iter().enumerate() {
                sources[place] = match source {
                    Source::Operand(operand) => operands[*operand],
                    Source::Constant(_) => Block {
                        start: compiled.constants[place].as_ptr().cast_mut(),
                        row: 0,
                        column: 0,
                    },
                    Source::Result(earlier) => result(*earlier),
                };
            }
            let output = if index == last && in_place {
                output
            } else {
                result(index)
            };
            // SAFETY: every block now has the form that `Arguments` describes.
            unsafe {
                (compiled.routine.run)(&Arguments {
                    isa,
                    rows,
                    columns,
                    output,
                    sources,
                })?
            };
        }
        if !in_place {
            // SAFETY: both blocks hold the tile.
            unsafe {
                copy(
                    isa,
                    output,
                    result(last),
                    [rows, columns],
                    self.compiled[last].routine.result_size,
                )
            };
        }
        Ok(())
    }
}

impl fmt::Debug for Formula {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.instructions.fmt(f)
    }
}
