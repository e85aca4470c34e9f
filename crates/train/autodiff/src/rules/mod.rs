//! The rule of each operator.

mod collective;
mod composite;
mod elementwise;
mod movement;
mod product;
mod reduce;

use schwann_ir::ops::Comparison;
use schwann_ir::{Expr, Op};

use crate::{NoGradient, Sweep, pull_back};

/// One node on the way back.
pub(crate) struct Step<'s, 'g> {
    pub sweep: &'s mut Sweep<'g>,
    pub result: Expr<'g>,
    pub operands: &'s [Expr<'g>],
    /// That of the result.
    pub cotangent: Expr<'g>,
}

impl<'g> Step<'_, 'g> {
    /// The value of an operand. Only its type and its definition may be read from the field, since
    /// it may not be kept.
    fn operand(&mut self, index: usize) -> Expr<'g> {
        self.sweep.saved(self.operands[index])
    }

    /// Likewise the value of the result.
    fn result(&mut self) -> Expr<'g> {
        self.sweep.saved(self.result)
    }

    /// Adds to the cotangent of an operand. `share` is built only if that counts.
    fn give(&mut self, index: usize, share: impl FnOnce(&mut Self) -> Expr<'g>) {
        self.give_to(self.operands[index], share);
    }

    fn give_to(&mut self, x: Expr<'g>, share: impl FnOnce(&mut Self) -> Expr<'g>) {
        if self.sweep.wants(x) {
            let share = share(self);
            self.sweep.give(x, || share);
        }
    }
}

pub(crate) fn apply(op: &Op, step: &mut Step) -> Result<(), NoGradient> {
    let g = step.cotangent;
    match op {
        Op::Unary(unary) => step.give(0, |step| elementwise::unary(unary.function, step)),
        Op::Binary(binary) => {
            for side in 0..2 {
                step.give(side, |step| {
                    elementwise::binary(binary.function, side, step)
                });
            }
        }
        Op::Select(_) => {
            step.give(1, |step| only_where(step.operand(0), g));
            step.give(2, |step| step.operand(0).select(g.scalar(0.0), g));
        }
        Op::Cast(_) => step.give(0, |step| g.cast(step.operands[0].dtype())),
        Op::Reshape(_) => step.give(0, |step| g.reshape(&step.operands[0].shape())),
        Op::Transpose(transpose) => step.give(0, |_| product::transposed(g, &transpose.inverse())),
        Op::Broadcast(_) => step.give(0, |step| movement::summed_to(g, &step.operands[0].shape())),
        Op::Slice(slice) => {
            if let Some(own) = step.sweep.cotangent_of(step.operands[0]) {
                own.add_part(slice.clone(), g);
            }
        }
        Op::Windows(windows) => step.give(0, |step| movement::windows(windows, step)),
        Op::Pad(pad) => step.give(0, |step| movement::pad(pad, step)),
        Op::Concat(concat) => movement::concat(concat.axis, step),
        Op::Gather(gather) => step.give(0, |step| movement::gather(gather.axis, step)),
        Op::Scatter(scatter) => reduce::scatter(scatter, step),
        Op::Reduce(reduce) => step.give(0, |step| reduce::reduce(reduce, step)),
        Op::Scan(scan) => step.give(0, |step| reduce::scan(scan, step)),
        Op::MatMul(_) => product::matmul(step),
        Op::Conv(conv) => product::conv(conv, step),
        Op::AllReduce(_) => step.give(0, |_| g),
        Op::CopyToParallelRegion(diverge) => step.give(0, |_| g.all_reduce(&diverge.group)),
        Op::AllGather(gather) => step.give(0, |_| collective::all_gather(gather, g)),
        Op::ReduceScatter(scatter) => step.give(0, |_| collective::reduce_scatter(scatter, g)),
        Op::AllToAll(_) => step.give(0, |_| g.builder().apply(op.clone(), &[g])),
        Op::Gelu(gelu) => step.give(0, |step| composite::gelu(gelu, step)),
        Op::Swish(swish) => step.give(0, |step| composite::swish(swish, step)),
        Op::Softmax(_) => step.give(0, composite::softmax),
        Op::Norm(norm) => composite::norm(norm, step),
        Op::CrossEntropy(_) => step.give(0, composite::cross_entropy),
        Op::Attention(attention) if composite::has_fused_gradient(attention, step) => {
            composite::attention(attention, step)
        }
        _ => return through_expansion(op, step),
    }
    Ok(())
}

fn through_expansion(op: &Op, step: &mut Step) -> Result<(), NoGradient> {
    // Detached, an operand is a leaf that no other is made from.
    let operands: Vec<Expr> = (0..step.operands.len())
        .map(|index| step.operand(index).detach())
        .collect();
    let Some(expansion) = op.expand(&operands) else {
        return Err(NoGradient {
            operator: op.name().into(),
            origin: step.result.origin(),
        });
    };
    for (index, share) in pull_back(expansion, step.cotangent, &operands)?
        .into_iter()
        .enumerate()
    {
        if let Some(share) = share {
            step.give(index, |_| share);
        }
    }
    Ok(())
}

fn only_where<'g>(condition: Expr<'g>, x: Expr<'g>) -> Expr<'g> {
    condition.select(x, x.scalar(0.0))
}

fn is_zero(x: Expr<'_>) -> Expr<'_> {
    x.compare(Comparison::Equal, x.scalar(0.0))
}

/// `share`, but zero where `cotangent` is. A branch that `select` did not take may well hold an
/// infinity.
fn guarded<'g>(cotangent: Expr<'g>, share: Expr<'g>) -> Expr<'g> {
    is_zero(cotangent).select(share.scalar(0.0), share)
}
