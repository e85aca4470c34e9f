//! Loops that count their rounds, as `jax.lax.scan` and `fori_loop` do.
//!
//! Such a loop writes one row of its outputs in each round, and carrying them would copy all rows
//! every time. They are gathered instead. A short loop is unrolled, so that the weights which each
//! round picks are packed only once.

use schwann_decompose::axes::reversed;
use schwann_decompose::region::holding;
use schwann_ir::ops::{BinaryFn, Compare, Comparison, ConcatFromSequence, Loop, Scatter, Update};
use schwann_ir::{Builder, Container, DType, Dim, Expr, Graph, Type};

use super::slice::{as_size, clamped};
use crate::error::Outcome;
use crate::node::Node;

/// More than a model has layers.
const MAX_UNROLLED_ROUNDS: usize = 48;
const MAX_UNROLLED_NODES: usize = 20_000;

/// What a value that changes is to the loop.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    Counter,
    Carried,
    Stacked { backwards: bool },
}

pub struct ScanMatch<'g> {
    rounds: Dim,
    /// For each value that changes.
    roles: Vec<Role>,
    initial: Vec<Expr<'g>>,
    captured: Vec<Expr<'g>>,
    /// A body for the IR's loop: it carries the carried values, and ends in a row of each stacked
    /// one.
    round: Graph,
}

impl<'g> ScanMatch<'g> {
    /// `round` is the body of a loop that carries all of `initial`, and `start` says whether it has
    /// a first round.
    pub fn of(
        round: &Graph,
        initial: &[Expr<'g>],
        captured: &[Expr<'g>],
        start: Expr<'g>,
    ) -> Outcome<Option<Self>> {
        let Some((counter, rounds)) = count(round, initial, start) else {
            return Ok(None);
        };
        let roles = roles(round, counter, &rounds)?;
        let builder = Builder::new();
        let number = builder.input("round", Type::new(DType::I64, []));
        let mut inputs = vec![number];
        for (index, port) in round.inputs().iter().skip(1).enumerate() {
            let ty = round.ty(port.value);
            inputs.push(match roles.get(index) {
                Some(Role::Counter) => number.cast(ty.dtype),
                Some(Role::Stacked { .. }) => builder.scalar(ty.dtype, 0.0).broadcast(&ty.shape),
                Some(Role::Carried) | None => builder.input(port.name.clone(), ty.clone()),
            });
        }
        let next = round.inline(&builder, &inputs)?;
        builder.output("go_on", builder.scalar(DType::Bool, 1.0));
        for index in having(&roles, |role| role == Role::Carried) {
            builder.output(format!("next{index}"), next[1 + index]);
        }
        for index in having(&roles, |role| matches!(role, Role::Stacked { .. })) {
            let Some((Scatter { .. }, [_, _, row])) = next[1 + index].matches() else {
                return Ok(None);
            };
            builder.output(format!("row{index}"), row);
        }
        Ok(Some(Self {
            rounds,
            roles,
            initial: initial.to_vec(),
            captured: captured.to_vec(),
            round: builder.finish()?,
        }))
    }

    /// The values that change, at the end.
    pub fn run(self, node: &Node<'_, 'g>) -> Outcome<Vec<Expr<'g>>> {
        let carried = having(&self.roles, |role| role == Role::Carried);
        let stacked = having(&self.roles, |role| matches!(role, Role::Stacked { .. }));
        let [state, stacks] = [&carried, &stacked]
            .map(|indices| indices.iter().map(|&at| self.initial[at]).collect());
        // A copy of a dynamic operator would bind its symbols a second time.
        let can_unroll = |&rounds: &usize| {
            (1..=MAX_UNROLLED_ROUNDS).contains(&rounds)
                && rounds * self.round.nodes().len() <= MAX_UNROLLED_NODES
                && !self.round.nodes().iter().any(|step| step.op.is_dynamic())
        };
        let finished = match self.rounds.as_size().filter(can_unroll) {
            Some(rounds) => self.unroll(node, rounds, state, stacks.len())?,
            None => self.repeat(node.builder, state, stacks),
        };
        let mut results: Vec<Expr> = self
            .initial
            .iter()
            .map(|x| node.builder.size(&self.rounds).cast(x.dtype()))
            .collect();
        for (index, value) in carried.into_iter().chain(stacked).zip(finished) {
            let is_reversed = self.roles[index] == Role::Stacked { backwards: true };
            results[index] = if is_reversed {
                reversed(value, 0)
            } else {
                value
            };
        }
        Ok(results)
    }

    fn unroll(
        &self,
        node: &Node<'_, 'g>,
        rounds: usize,
        mut state: Vec<Expr<'g>>,
        stacks: usize,
    ) -> Outcome<Vec<Expr<'g>>> {
        node.shared
            .spend(rounds * (self.round.value_count() + self.round.outputs().len()))?;
        let mut rows = vec![Vec::new(); stacks];
        for number in 0..rounds {
            let inputs = [
                &[node.builder.size(&number.into())],
                &state[..],
                &self.captured,
            ]
            .concat();
            let outputs = self.round.inline(node.builder, &inputs)?;
            for (rows, &row) in rows.iter_mut().zip(&outputs[1 + state.len()..]) {
                rows.push(row);
            }
            for (value, &next) in state.iter_mut().zip(&outputs[1..]) {
                *value = next.reshape(&value.shape());
            }
        }
        node.claim_origin();
        Ok(state
            .into_iter()
            .chain(rows.iter().map(|rows| node.builder.concat(rows, 0)))
            .collect())
    }

    fn repeat(
        &self,
        builder: &'g Builder,
        state: Vec<Expr<'g>>,
        stacks: Vec<Expr<'g>>,
    ) -> Vec<Expr<'g>> {
        let sequence = |stack: &Expr| holding(Container::Sequence, stack.dtype(), stack.rank());
        let results = state
            .iter()
            .map(|value| value.ty())
            .chain(stacks.iter().map(sequence))
            .collect();
        let operands = [
            &[builder.size(&self.rounds), builder.scalar(DType::Bool, 1.0)],
            &state[..],
            &self.captured,
        ]
        .concat();
        let mut finished = builder
            .apply_all(
                Loop {
                    results,
                    body: self.round.clone(),
                },
                &operands,
            )
            .into_vec();
        for (rows, stack) in finished.iter_mut().skip(state.len()).zip(stacks) {
            *rows = builder.apply(
                ConcatFromSequence {
                    axis: 0,
                    stacks: false,
                    shape: stack.shape(),
                },
                &[*rows, stack],
            );
        }
        finished
    }
}

fn having(roles: &[Role], wanted: impl Fn(Role) -> bool) -> Vec<usize> {
    (0..roles.len())
        .filter(|&index| wanted(roles[index]))
        .collect()
}

/// The value that goes from 0 up by 1 while it is below a size, and the number of rounds.
fn count<'g>(round: &Graph, initial: &[Expr<'g>], start: Expr<'g>) -> Option<(usize, Dim)> {
    let builder = Builder::new();
    let inputs = round.declare_inputs(&builder);
    let outputs = round.inline(&builder, &inputs).ok()?;
    let (
        Compare {
            comparison: Comparison::Less,
        },
        [next, limit],
    ) = outputs[0].matches()?
    else {
        return None;
    };
    let index = outputs[1..].iter().position(|&output| output == next)?;
    let [counter, step] = next.as_binary(BinaryFn::Add)?;
    let counts = counter == inputs[1 + index]
        && [initial[index], step].map(Expr::as_scalar) == [Some(0.0), Some(1.0)];
    let rounds =
        as_size(limit).filter(|_| counts && matches!(counter.dtype(), DType::I32 | DType::I64))?;
    let is_begun = initial[index].compare(
        Comparison::Less,
        start.builder().size(&rounds).cast(counter.dtype()),
    );
    (start == is_begun).then(|| (index, rounds.larger(&Dim::ZERO)))
}

/// With a symbol for the counter, the row that a round writes folds into a formula.
fn roles(round: &Graph, counter: usize, rounds: &Dim) -> Outcome<Vec<Role>> {
    let builder = Builder::new();
    let number = Dim::symbol("round");
    let mut inputs = round.declare_inputs(&builder);
    inputs[1 + counter] = builder.size(&number).cast(inputs[1 + counter].dtype());
    let outputs = round.inline(&builder, &inputs)?;
    let mut reads: Vec<usize> = round.users().iter().map(|users| users.len()).collect();
    for port in round.outputs().iter() {
        reads[port.value.index()] += 1;
    }
    let stacked = |index: usize| {
        let (
            Scatter {
                axis: 0,
                update: Update::Replace,
            },
            [stack, place, _],
        ) = outputs[index].matches()?
        else {
            return None;
        };
        let is_unread = [round.inputs(), round.outputs()]
            .iter()
            .all(|ports| reads[ports[index].value.index()] == 1);
        let place = as_size(place)
            .filter(|_| is_unread && stack == inputs[index] && stack.dim(0) == *rounds)?;
        let rows = [
            (false, number.clone()),
            (true, &(rounds - &Dim::ONE) - &number),
        ];
        let writes = |row: &Dim| {
            as_size(clamped(builder.size(row), &Dim::ONE, rounds)).as_ref() == Some(&place)
        };
        rows.into_iter()
            .find(|(_, row)| writes(row))
            .map(|(backwards, _)| Role::Stacked { backwards })
    };
    let role = |index: usize| {
        if index == counter {
            Role::Counter
        } else {
            stacked(1 + index).unwrap_or(Role::Carried)
        }
    };
    Ok((0..outputs.len() - 1).map(role).collect())
}
