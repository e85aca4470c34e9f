//! Divides a product's epilogue between the register tile and the formula interpreter.

use schwann_ir::ops::BinaryFn;
use schwann_ir::{DType, Op};

use super::tile::Stage;
use crate::{F32, Formula, Instruction, Layout, Source};

/// One way to divide an epilogue: a chain of stages, and the formula that finishes it.
#[derive(Debug)]
pub(super) struct Epilogue {
    pub stages: Vec<Stage>,
    pub tail: Formula,
}

impl Epilogue {
    /// Every division of `formula`, from the one with no stages to the one with the most.
    pub fn divisions(formula: &Formula) -> Vec<Epilogue> {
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
        divisions
    }

    /// Whether the operands of its stages have the contiguous rows that a tile needs.
    pub fn fits(&self, operands: &[Layout]) -> bool {
        self.stages.iter().all(|stage| match *stage {
            Stage::Add(operand) | Stage::Mul(operand) => {
                operands[operand].stride_from_end(1) == F32 || operands[operand].size_from_end(1) == 1
            }
            _ => true,
        })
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
