//! Divides a kernel's epilogue between its registers and the formula interpreter.

use std::sync::Arc;

use schwann_ir::ops::{Attention, BinaryFn};
use schwann_ir::{DType, Op};

use crate::simd::Vector;
use crate::{F32, Formula, Instruction, Layout, Source};

/// Work on the finished sums while they are still in registers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Stage {
    /// Adds the operand with this index, whose rows are contiguous.
    Add(usize),
    /// As `Add`, but where the operand is below [`Attention::MASKED`] it
    /// replaces the sum.
    Mask(usize),
    /// Multiplies by the operand with this index, whose rows are contiguous.
    Mul(usize),
    /// Multiplies each row by its one element of the operand with this index.
    ScaleRows(usize),
    Scale(f32),
    AtLeast(f32),
    AtMost(f32),
}

/// The result of [`Stage::Mask`].
#[inline(always)]
pub(crate) fn mask<V: Vector>(sum: V, bias: V) -> V {
    bias.if_less(bias.splat(Attention::MASKED as f32), bias, sum + bias)
}

/// One way to divide an epilogue: a chain of stages, and the formula that finishes it.
#[derive(Debug)]
pub(crate) struct Epilogue {
    pub stages: Vec<Stage>,
    pub tail: Formula,
}

/// Every division of a formula, from the one with no stages to the one with the most.
#[derive(Debug)]
pub(crate) struct Divisions(Vec<Arc<Epilogue>>);

impl Divisions {
    pub fn new(formula: &Formula) -> Self {
        let instructions = formula.instructions();
        let mut stages = Vec::new();
        let mut divisions = vec![Epilogue { stages: Vec::new(), tail: formula.clone() }];
        for (index, instruction) in instructions.iter().enumerate() {
            let sums = index.checked_sub(1).map_or(Source::Operand(0), Source::Result);
            let rest = &instructions[index + 1..];
            // A stage overwrites the sums, so nothing later may need them.
            let overwrites = rest.iter().flat_map(|later| &later.sources).any(|(source, _)| *source == sums);
            let Some(stage) = stage(instruction, &sums).filter(|_| !overwrites) else { break };
            stages.push(stage);
            let tail = Formula::new(rest.iter().map(|later| renumbered(later, index)).collect());
            divisions.push(Epilogue { stages: stages.clone(), tail });
        }
        Self(divisions.into_iter().map(Arc::new).collect())
    }

    pub fn name_after(&self, kernel: &str) -> String {
        self.0[0].tail.name_after(kernel)
    }

    /// The division with the most stages whose operands have the contiguous rows that a stage needs.
    pub fn best_for(&self, operands: &[Layout]) -> Arc<Epilogue> {
        self.0[0].tail.assert_fits(operands);
        let fits = |stage: &Stage| match *stage {
            Stage::Add(operand) | Stage::Mul(operand) => {
                operands[operand].stride_from_end(1) == F32 || operands[operand].size_from_end(1) == 1
            }
            _ => true,
        };
        self.0.iter().rfind(|epilogue| epilogue.stages.iter().all(fits)).expect("one has no stages").clone()
    }
}

fn stage(instruction: &Instruction, sums: &Source) -> Option<Stage> {
    let (Op::Binary(binary), [(a, DType::F32), (b, _)]) = (&instruction.op, &instruction.sources[..]) else {
        return None;
    };
    let other = if a == sums { b } else { Some(a).filter(|_| b == sums)? };
    match (binary.function, other) {
        (_, Source::Operand(0) | Source::Result(_)) => None,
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

/// `instruction` in a formula that starts after instruction `last`, whose result is then in the output.
fn renumbered(instruction: &Instruction, last: usize) -> Instruction {
    let mut renumbered = instruction.clone();
    for (source, _) in &mut renumbered.sources {
        if let Source::Result(index) = *source {
            *source = index.checked_sub(last + 1).map_or(Source::Operand(0), Source::Result);
        }
    }
    renumbered
}
