//! Divides a kernel's epilogue between its registers and the formula interpreter.

use std::sync::Arc;

use schwann_ir::ops::{Attention, BinaryFn};
use schwann_ir::{DType, Op};

use crate::simd::Vector;
use crate::{F32, Formula, Instruction, Layout, Source};

/// Work on the finished sums while they are still in registers. An operand is named by its index,
/// and has contiguous rows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Stage {
    Add(usize),
    /// As `Add`, but where the operand is below [`Attention::MASKED`] it replaces the sum.
    Mask(usize),
    Mul(usize),
    /// Multiplies each row by its one element of the operand.
    ScaleRows(usize),
    Scale(f32),
    AtLeast(f32),
    AtMost(f32),
    /// As `Add`, for sums and an operand of `i32`.
    AddIntegers(usize),
    /// From `i32` to `f32`.
    Convert,
}

/// Carries out a stage. `$each!(operand, |sum, at, lanes| ..)` must visit each sum, with the place
/// of its vector in that operand and the number of its valid lanes;
/// `$each!(operand, row: |sum, at| ..)` with the start of its row.
macro_rules! with_stage {
    ($simd:ident, $stage:expr, $each:ident) => {{
        use $crate::simd::Vector as _;
        match $stage {
            Stage::Add(operand) => $each!(operand, |sum, at, lanes| *sum = *sum + $simd.load_upto(at, lanes)),
            Stage::Mul(operand) => $each!(operand, |sum, at, lanes| *sum = *sum * $simd.load_upto(at, lanes)),
            Stage::Mask(operand) => {
                $each!(operand, |sum, at, lanes| *sum = $crate::epilogue::mask(*sum, $simd.load_upto(at, lanes)))
            }
            Stage::ScaleRows(operand) => {
                $each!(operand, row: |sum, at| *sum = *sum * $simd.splat(at.read_unaligned()))
            }
            Stage::Scale(by) => $each!(0, row: |sum, _at| *sum = *sum * $simd.splat(by)),
            Stage::AtLeast(floor) => $each!(0, row: |sum, _at| *sum = sum.at_least($simd.splat(floor))),
            Stage::AtMost(ceiling) => $each!(0, row: |sum, _at| *sum = sum.at_most($simd.splat(ceiling))),
            Stage::AddIntegers(operand) => {
                $each!(operand, |sum, at, lanes| *sum = sum.add_integers($simd.load_upto(at, lanes)))
            }
            Stage::Convert => $each!(0, row: |sum, _at| *sum = sum.integers_as_floats()),
        }
    }};
}
pub(crate) use with_stage;

/// The result of [`Stage::Mask`].
#[inline(always)]
pub(crate) fn mask<V: Vector>(sum: V, bias: V) -> V {
    bias.if_less(bias.splat(Attention::MASKED as f32), bias, sum + bias)
}

/// One way to divide an epilogue: a chain of stages, and the formula that finishes it.
#[derive(Debug)]
pub(crate) struct Epilogue {
    pub stages: Vec<Stage>,
    pub tail: Arc<Formula>,
}

/// Every division of a formula, from the one with no stages to the one with the most.
#[derive(Debug)]
pub(crate) struct Divisions(Vec<Epilogue>);

impl Divisions {
    pub fn new(formula: &Formula) -> Self {
        let instructions = formula.instructions();
        let mut stages = Vec::new();
        let mut divisions = vec![Epilogue {
            stages: Vec::new(),
            tail: formula.clone().into(),
        }];
        for (index, instruction) in instructions.iter().enumerate() {
            let sums = index
                .checked_sub(1)
                .map_or(Source::Operand(0), Source::Result);
            let rest = &instructions[index + 1..];
            // A stage overwrites the sums, so nothing later may need them.
            let overwrites = rest
                .iter()
                .flat_map(|later| &later.sources)
                .any(|(source, _)| *source == sums);
            let Some(stage) = stage(instruction, &sums).filter(|_| !overwrites) else {
                break;
            };
            stages.push(stage);
            let tail = Formula::new(rest.iter().map(|later| renumbered(later, index)).collect());
            divisions.push(Epilogue {
                stages: stages.clone(),
                tail: tail.into(),
            });
        }
        Self(divisions)
    }

    /// `kernel`, followed by the names of the instructions after the first `skipped`.
    pub fn name_after(&self, kernel: &str, skipped: usize) -> String {
        let names = self.0[0].tail.instructions()[skipped..]
            .iter()
            .map(|instruction| instruction.op.mnemonic());
        [kernel]
            .into_iter()
            .chain(names)
            .collect::<Vec<_>>()
            .join("+")
    }

    /// The division with the most stages that suit the layouts of their operands.
    pub fn best_for(&self, operands: &[Layout]) -> Epilogue {
        self.0[0].tail.assert_fits(operands);
        let has_rows = |operand: usize| {
            operands[operand].stride_from_end(1) == F32 || operands[operand].size_from_end(1) == 1
        };
        let fitted = |stage: &Stage| match *stage {
            Stage::Mul(operand) if operands[operand].stride_from_end(1) == 0 => {
                Some(Stage::ScaleRows(operand))
            }
            Stage::Add(operand) | Stage::Mul(operand) | Stage::AddIntegers(operand)
                if !has_rows(operand) =>
            {
                None
            }
            stage => Some(stage),
        };
        let stages: Vec<Stage> = self.0[self.0.len() - 1]
            .stages
            .iter()
            .map_while(fitted)
            .collect();
        Epilogue {
            tail: self.0[stages.len()].tail.clone(),
            stages,
        }
    }
}

fn stage(instruction: &Instruction, sums: &Source) -> Option<Stage> {
    let (binary, a, b, dtype) = match (&instruction.op, &instruction.sources[..]) {
        (Op::Cast(cast), [(x, DType::I32)]) if x == sums && cast.to == DType::F32 => {
            return Some(Stage::Convert);
        }
        (Op::Binary(binary), [(a, dtype), (b, _)]) => (binary, a, b, *dtype),
        _ => return None,
    };
    let other = if a == sums {
        b
    } else {
        Some(a).filter(|_| b == sums)?
    };
    match (binary.function, other) {
        (_, Source::Operand(0) | Source::Result(_)) => None,
        (BinaryFn::Add, &Source::Operand(operand)) if dtype == DType::I32 => {
            Some(Stage::AddIntegers(operand))
        }
        _ if dtype != DType::F32 => None,
        (BinaryFn::Add, &Source::Operand(operand)) => Some(Stage::Add(operand)),
        (BinaryFn::Mul, &Source::Operand(operand)) => Some(Stage::Mul(operand)),
        (function, Source::Constant(value)) => {
            let value = Some(value.floats()[0] as f32).filter(|value| !value.is_nan())?;
            match function {
                BinaryFn::Mul => Some(Stage::Scale(value)),
                BinaryFn::Max => Some(Stage::AtLeast(value)),
                BinaryFn::Min => Some(Stage::AtMost(value)),
                _ => None,
            }
        }
        _ => None,
    }
}

/// `instruction` in a formula that starts after instruction `last`, whose result is then in the
/// output.
fn renumbered(instruction: &Instruction, last: usize) -> Instruction {
    let mut renumbered = instruction.clone();
    for (source, _) in &mut renumbered.sources {
        if let Source::Result(index) = *source {
            *source = index
                .checked_sub(last + 1)
                .map_or(Source::Operand(0), Source::Result);
        }
    }
    renumbered
}
