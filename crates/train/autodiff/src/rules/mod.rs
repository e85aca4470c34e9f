//! The backward rule (vector-Jacobian product) of each operator.
//!
//! Throughout, `g` is the cotangent of the result, `x` an operand and `y` the result.

mod collective;
mod composite;
mod elementwise;
mod matmul;
mod movement;
mod reduce;

use schwann_ir::ops::Comparison;
use schwann_ir::{Expr, Op};

use crate::{BackwardPass, NoGradient, pull_back};

/// A node of the forward graph, as its backward rule sees it.
pub(crate) struct BackwardNode<'s, 'g> {
    pub pass: &'s mut BackwardPass<'g>,
    pub result: Expr<'g>,
    pub operands: &'s [Expr<'g>],
    /// The cotangent of the result.
    pub cotangent: Expr<'g>,
}

impl<'g> BackwardNode<'_, 'g> {
    /// The forward value of an operand. With checkpointing it may be recomputed, so rules read only
    /// types and definitions from the field `operands`.
    fn operand(&mut self, index: usize) -> Expr<'g> {
        self.pass.saved(self.operands[index])
    }

    /// The forward value of the result, which checkpointing may recompute.
    fn result(&mut self) -> Expr<'g> {
        self.pass.saved(self.result)
    }

    /// Adds to the cotangent of an operand. `contribution` is built only if the operand needs a
    /// gradient.
    fn accumulate(&mut self, index: usize, contribution: impl FnOnce(&mut Self) -> Expr<'g>) {
        self.accumulate_into(self.operands[index], contribution);
    }

    fn accumulate_into(&mut self, x: Expr<'g>, contribution: impl FnOnce(&mut Self) -> Expr<'g>) {
        if self.pass.needs_gradient(x) {
            let contribution = contribution(self);
            self.pass.accumulate(x, contribution);
        }
    }
}

/// Passes the cotangent of `node`, whose operator is `op`, on to its operands.
pub(crate) fn apply(op: &Op, node: &mut BackwardNode) -> Result<(), NoGradient> {
    let g = node.cotangent;
    match op {
        Op::Unary(unary) => node.accumulate(0, |node| elementwise::unary(unary.function, node)),
        Op::Binary(binary) => {
            for index in 0..2 {
                node.accumulate(index, |node| {
                    elementwise::binary(binary.function, index, node)
                });
            }
        }
        Op::Select(_) => {
            node.accumulate(1, |node| only_where(node.operand(0), g));
            node.accumulate(2, |node| node.operand(0).select(g.scalar(0.0), g));
        }
        Op::Cast(_) => node.accumulate(0, |node| g.cast(node.operands[0].dtype())),
        Op::Reshape(_) => node.accumulate(0, |node| g.reshape(&node.operands[0].shape())),
        Op::Transpose(transpose) => {
            node.accumulate(0, |_| matmul::transposed(g, &transpose.inverse()))
        }
        Op::Broadcast(_) => {
            node.accumulate(0, |node| movement::summed_to(g, &node.operands[0].shape()))
        }
        Op::Slice(slice) => {
            if let Some(cotangent) = node.pass.cotangent_of(node.operands[0]) {
                cotangent.add_slice(slice.clone(), g);
            }
        }
        Op::Windows(windows) => node.accumulate(0, |node| movement::windows(windows, node)),
        Op::Pad(pad) => node.accumulate(0, |node| movement::pad(pad, node)),
        Op::Concat(concat) => movement::concat(concat.axis, node),
        Op::Gather(gather) => node.accumulate(0, |node| movement::gather(gather.axis, node)),
        Op::Scatter(scatter) => reduce::scatter(scatter, node),
        Op::Reduce(reduce) => node.accumulate(0, |node| reduce::reduce(reduce, node)),
        Op::Scan(scan) => node.accumulate(0, |node| reduce::scan(scan, node)),
        Op::MatMul(_) => matmul::matmul(node),
        Op::Conv(conv) => matmul::conv(conv, node),
        Op::AllReduce(_) => node.accumulate(0, |_| g),
        Op::CopyToParallelRegion(copy) => node.accumulate(0, |_| g.all_reduce(&copy.group)),
        Op::AllGather(gather) => node.accumulate(0, |_| collective::all_gather(gather, g)),
        Op::ReduceScatter(scatter) => {
            node.accumulate(0, |_| collective::reduce_scatter(scatter, g))
        }
        Op::AllToAll(_) => node.accumulate(0, |_| g.builder().apply(op.clone(), &[g])),
        Op::Gelu(gelu) => node.accumulate(0, |node| composite::gelu(gelu, node)),
        Op::Swish(swish) => node.accumulate(0, |node| composite::swish(swish, node)),
        Op::Softmax(_) => node.accumulate(0, composite::softmax),
        Op::Norm(norm) => composite::norm(norm, node),
        Op::CrossEntropy(_) => node.accumulate(0, composite::cross_entropy),
        Op::Attention(attention) if composite::has_fused_gradient(attention, node) => {
            composite::attention(attention, node)
        }
        _ => return through_expansion(op, node),
    }
    Ok(())
}

/// The default rule of a composite: differentiates its expansion.
fn through_expansion(op: &Op, node: &mut BackwardNode) -> Result<(), NoGradient> {
    // Detaching makes each operand a leaf of its cotangent, even if one is computed from another.
    let operands: Vec<Expr> = (0..node.operands.len())
        .map(|index| node.operand(index).detach())
        .collect();
    let Some(expansion) = op.expand(&operands) else {
        return Err(NoGradient {
            operator: op.name().into(),
            origin: node.result.origin(),
        });
    };
    for (index, contribution) in pull_back(expansion, node.cotangent, &operands)?
        .into_iter()
        .enumerate()
    {
        if let Some(contribution) = contribution {
            node.accumulate(index, |_| contribution);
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

/// `contribution`, but zero where `cotangent` is zero. A branch that `select` did not take may well
/// hold an infinity.
fn guarded<'g>(cotangent: Expr<'g>, contribution: Expr<'g>) -> Expr<'g> {
    is_zero(cotangent).select(contribution.scalar(0.0), contribution)
}
