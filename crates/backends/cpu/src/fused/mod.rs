//! The interpreter of fused elementwise expressions.
//!
//! It runs one instruction at a time over a tile that stays in L1, so memory is read and written
//! once, and the cost of interpreting is spread over the tile. Each intermediate value of the tile
//! lives in a *slot* of the scratch memory.

mod convert;
mod scalar;
mod vector;

use std::fmt;
use std::iter::zip;

use schwann_ir::{DType, EvalError, Op};

use crate::copy::{Matrix, copy};
use crate::loop_nest::{Axis, Pointers};
use crate::simd::{Isa, MAX_LANES, prefetch_l2};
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

/// The operands of one instruction, for one tile. The output has contiguous rows. So has each
/// source, unless its column stride is 0: it then points at [`MAX_LANES`] copies of one element.
struct Arguments {
    isa: Isa,
    rows: usize,
    columns: usize,
    output: Matrix,
    sources: [Matrix; 3],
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

/// An instruction with its code and its slot.
#[derive(Clone)]
struct Compiled {
    routine: Routine,
    /// The slot of the result, counted from the end of the operands' slots.
    slot: usize,
    /// For each constant source, its repeated bytes.
    constants: [[u8; MAX_LANES * 8]; 3],
}

/// A list of instructions, of which the last gives the output. If it is empty, the output stays as
/// it is.
#[derive(Clone, Default)]
pub struct FusedExpression {
    instructions: Vec<Instruction>,
    compiled: Vec<Compiled>,
    /// The element size of each operand that is read.
    reads: [Option<usize>; MAX_OPERANDS],
}

impl FusedExpression {
    /// # Panics
    /// If an instruction is not supported, or reads a result that does not precede it.
    pub fn new(instructions: Vec<Instruction>) -> Self {
        let mut compiled = Vec::<Compiled>::new();
        let mut reads = [None; MAX_OPERANDS];
        let mut last_reader = vec![0; instructions.len()];
        for (index, instruction) in instructions.iter().enumerate() {
            for (source, _) in &instruction.sources {
                if let Source::Result(earlier) = source {
                    last_reader[*earlier] = index;
                }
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
            // Slots are reused, so that they stay in L1. A result may overwrite a source whose
            // elements have its size.
            let is_taken = |slot: usize| {
                zip(&compiled, &last_reader).any(|(earlier, &last)| {
                    let has_same_size = earlier.routine.result_size == routine.result_size;
                    earlier.slot == slot && (last > index || last == index && !has_same_size)
                })
            };
            let mut slot = 0;
            while is_taken(slot) {
                slot += 1;
            }
            compiled.push(Compiled {
                routine,
                slot,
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

    /// The bytes of scratch that [`Self::apply`] needs.
    pub(crate) fn scratch(&self) -> usize {
        let result_slots = self.compiled.iter().map(|compiled| compiled.slot + 1).max();
        (MAX_OPERANDS + result_slots.unwrap_or(0)) * SLOT
    }

    /// Checks that [`FusedExpression::apply`] takes elements of the sizes that `operands` have.
    pub(crate) fn assert_fits(&self, operands: &[Layout]) {
        for (operand, size) in self.reads.into_iter().enumerate() {
            if let Some(size) = size {
                assert_eq!(operands[operand].dtype.size(), size);
            }
        }
        if let Some(last) = self.compiled.last() {
            assert_eq!(operands[0].dtype.size(), last.routine.result_size);
        }
    }

    /// Computes a block of the output, which starts at `at`.
    ///
    /// # Safety
    /// The operands must have passed [`FusedExpression::assert_fits`] and hold the block, and
    /// `scratch` must be [`FusedExpression::scratch`] bytes.
    pub(crate) unsafe fn apply(
        &self,
        isa: Isa,
        at: &Pointers,
        rows: &Axis,
        columns: &Axis,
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
        let elements = if needs_slots { TILE } else { 8 * TILE };
        let height = elements / columns.len.clamp(MAX_LANES, TILE);
        for row in (0..rows.len).step_by(height) {
            for column in (0..columns.len).step_by(TILE) {
                let at = at
                    .advance(&rows.strides, row)
                    .advance(&columns.strides, column);
                let blocks = std::array::from_fn(|operand| Matrix {
                    start: at.0[operand],
                    row_stride: rows.strides[operand],
                    column_stride: columns.strides[operand],
                });
                let tile = Tile {
                    isa,
                    rows: height.min(rows.len - row),
                    columns: TILE.min(columns.len - column),
                    scratch,
                };
                // SAFETY: the tile lies within the block.
                unsafe { self.apply_to_tile(tile, blocks)? };
            }
        }
        Ok(())
    }

    /// Runs all instructions on a tile, which `operands` must hold.
    unsafe fn apply_to_tile(
        &self,
        tile: Tile,
        mut operands: [Matrix; MAX_OPERANDS],
    ) -> Result<(), EvalError> {
        let Tile {
            isa, rows, columns, ..
        } = tile;
        let output = operands[0];
        for (index, (operand, size)) in zip(&mut operands, self.reads).enumerate() {
            if let Some(size) = size
                && operand.column_stride != size as isize
            {
                // SAFETY: the operand holds the tile, and has a slot of its own.
                *operand = unsafe { tile.gather_into_slot(index, *operand, size) };
            }
        }
        let result = |index: usize| {
            let compiled = &self.compiled[index];
            tile.slot(MAX_OPERANDS + compiled.slot, compiled.routine.result_size)
        };
        let last = self.instructions.len() - 1;
        let writes_directly = output.column_stride == result(last).column_stride;
        for (index, (instruction, compiled)) in zip(&self.instructions, &self.compiled).enumerate()
        {
            if columns == TILE && last > 0 {
                self.prefetch_next_tile(&operands, index);
            }
            let mut sources = [output; 3];
            for (place, (source, _)) in instruction.sources.iter().enumerate() {
                sources[place] = match source {
                    Source::Operand(operand) => operands[*operand],
                    Source::Constant(_) => Matrix {
                        start: compiled.constants[place].as_ptr().cast_mut(),
                        row_stride: 0,
                        column_stride: 0,
                    },
                    Source::Result(earlier) => result(*earlier),
                };
            }
            let output = if index == last && writes_directly {
                output
            } else {
                result(index)
            };
            let arguments = Arguments {
                isa,
                rows,
                columns,
                output,
                sources,
            };
            // SAFETY: every matrix now has the form that `Arguments` describes.
            unsafe { (compiled.routine.run)(&arguments)? };
        }
        if !writes_directly {
            let size = self.compiled[last].routine.result_size;
            // SAFETY: both matrices hold the tile.
            unsafe { copy(isa, output, result(last), [rows, columns], size) };
        }
        Ok(())
    }

    /// Prefetches the share of the next tile that falls to `instruction`. Memory would otherwise
    /// stand idle while the slots are worked on.
    #[inline(always)]
    fn prefetch_next_tile(&self, operands: &[Matrix; MAX_OPERANDS], instruction: usize) {
        let share = |instruction: usize| TILE + instruction * TILE / self.instructions.len();
        let columns = share(instruction)..share(instruction + 1);
        for (operand, size) in zip(operands, self.reads) {
            if operand.column_stride == F32 && size.is_some() {
                for column in columns.clone().step_by(FLOATS_IN_LINE) {
                    prefetch_l2(operand.at(0, column));
                }
            }
        }
    }
}

/// The size of a tile, and the scratch memory that holds its slots.
#[derive(Clone, Copy)]
struct Tile {
    isa: Isa,
    rows: usize,
    columns: usize,
    scratch: *mut u8,
}

impl Tile {
    /// Slot number `index`, for elements of `size` bytes.
    #[inline(always)]
    fn slot(self, index: usize, size: usize) -> Matrix {
        Matrix {
            start: self.scratch.wrapping_add(index * SLOT),
            row_stride: (self.columns.max(MAX_LANES) * size) as isize,
            column_stride: size as isize,
        }
    }

    /// Copies a strided or broadcast `operand` into slot `index`, in the form that [`Arguments`]
    /// describes.
    #[inline(always)]
    unsafe fn gather_into_slot(self, index: usize, operand: Matrix, size: usize) -> Matrix {
        let mut slot = self.slot(index, size);
        let is_broadcast = operand.column_stride == 0;
        let columns = if is_broadcast {
            MAX_LANES
        } else {
            self.columns
        };
        // SAFETY: a slot holds a tile whose rows are widened to `MAX_LANES`.
        unsafe { copy(self.isa, slot, operand, [self.rows, columns], size) };
        if is_broadcast {
            slot.column_stride = 0;
        }
        slot
    }
}

impl fmt::Debug for FusedExpression {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.instructions.fmt(f)
    }
}
