//! Loops that count their iterations, as `jax.lax.scan` and `fori_loop` do.
//!
//! Such a loop writes one row of its outputs in each iteration, and carrying them would copy all
//! rows every time. They become scan outputs instead. A short loop is unrolled, so that the weights
//! which each iteration picks are packed only once.

use schwann_decompose::axes::reversed;
use schwann_decompose::region::container_type;
use schwann_ir::ops::{BinaryFn, Compare, Comparison, ConcatFromSequence, Loop, Scatter, Update};
use schwann_ir::{Builder, Container, DType, Dim, Expr, Graph, Type};

use super::slice::{as_size, clamped};
use crate::error::Outcome;
use crate::node::Node;

/// More than a model has layers.
const MAX_UNROLLED_ITERATIONS: usize = 48;
const MAX_UNROLLED_NODES: usize = 20_000;

/// The role of a value that changes in the loop.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    Counter,
    Carried,
    Stacked { backwards: bool },
}

pub struct ScanMatch<'g> {
    trip_count: Dim,
    /// The role of each value that changes.
    roles: Vec<Role>,
    initial: Vec<Expr<'g>>,
    captured: Vec<Expr<'g>>,
    /// A body for the IR's loop: it carries the carried values, and ends in a row of each stacked
    /// one.
    loop_body: Graph,
}

impl<'g> ScanMatch<'g> {
    /// `loop_body` is the body of a loop that carries all of `initial`, and `start` says whether it
    /// has a first iteration.
    pub fn of(
        loop_body: &Graph,
        initial: &[Expr<'g>],
        captured: &[Expr<'g>],
        start: Expr<'g>,
    ) -> Outcome<Option<Self>> {
        let Some((counter, trip_count)) = count(loop_body, initial, start) else {
            return Ok(None);
        };
        let roles = roles(loop_body, counter, &trip_count)?;
        let builder = Builder::new();
        let number = builder.input("round", Type::new(DType::I64, []));
        let mut inputs = vec![number];
        for (index, port) in loop_body.inputs().iter().skip(1).enumerate() {
            let ty = loop_body.ty(port.value);
            inputs.push(match roles.get(index) {
                Some(Role::Counter) => number.cast(ty.dtype),
                Some(Role::Stacked { .. }) => builder.scalar(ty.dtype, 0.0).broadcast(&ty.shape),
                Some(Role::Carried) | None => builder.input(port.name.clone(), ty.clone()),
            });
        }
        let next = loop_body.inline(&builder, &inputs)?;
        builder.output("go_on", builder.scalar(DType::Bool, 1.0));
        for index in indices_with(&roles, |role| role == Role::Carried) {
            builder.output(format!("next{index}"), next[1 + index]);
        }
        for index in indices_with(&roles, |role| matches!(role, Role::Stacked { .. })) {
            let Some((Scatter { .. }, [_, _, row])) = next[1 + index].matches() else {
                return Ok(None);
            };
            builder.output(format!("row{index}"), row);
        }
        Ok(Some(Self {
            trip_count,
            roles,
            initial: initial.to_vec(),
            captured: captured.to_vec(),
            loop_body: builder.finish()?,
        }))
    }

    /// The values that change, at the end.
    pub fn run(self, node: &Node<'_, 'g>) -> Outcome<Vec<Expr<'g>>> {
        let carried = indices_with(&self.roles, |role| role == Role::Carried);
        let stacked = indices_with(&self.roles, |role| matches!(role, Role::Stacked { .. }));
        let state: Vec<Expr> = carried.iter().map(|&at| self.initial[at]).collect();
        let stacks: Vec<Expr> = stacked.iter().map(|&at| self.initial[at]).collect();
        // A copy of a dynamic operator would bind its symbols a second time.
        let can_unroll = |&trip_count: &usize| {
            (1..=MAX_UNROLLED_ITERATIONS).contains(&trip_count)
                && trip_count * self.loop_body.nodes().len() <= MAX_UNROLLED_NODES
                && !self
                    .loop_body
                    .nodes()
                    .iter()
                    .any(|step| step.op.is_dynamic())
        };
        let finished = match self.trip_count.as_size().filter(can_unroll) {
            Some(trip_count) => self.unroll(node, trip_count, state, stacks.len())?,
            None => self.as_loop(node.builder, state, stacks),
        };
        let mut results: Vec<Expr> = self
            .initial
            .iter()
            .map(|x| node.builder.size(&self.trip_count).cast(x.dtype()))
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
        trip_count: usize,
        mut state: Vec<Expr<'g>>,
        stacks: usize,
    ) -> Outcome<Vec<Expr<'g>>> {
        node.shared
            .spend(trip_count * (self.loop_body.value_count() + self.loop_body.outputs().len()))?;
        let mut rows = vec![Vec::new(); stacks];
        for number in 0..trip_count {
            let inputs = [
                &[node.builder.size(&number.into())],
                &state[..],
                &self.captured,
            ]
            .concat();
            let outputs = self.loop_body.inline(node.builder, &inputs)?;
            for (rows, &row) in rows.iter_mut().zip(&outputs[1 + state.len()..]) {
                rows.push(row);
            }
            for (value, &next) in state.iter_mut().zip(&outputs[1..]) {
                *value = next.reshape(&value.shape());
            }
        }
        node.set_origin();
        Ok(state
            .into_iter()
            .chain(rows.iter().map(|rows| node.builder.concat(rows, 0)))
            .collect())
    }

    fn as_loop(
        &self,
        builder: &'g Builder,
        state: Vec<Expr<'g>>,
        stacks: Vec<Expr<'g>>,
    ) -> Vec<Expr<'g>> {
        let sequence =
            |stack: &Expr| container_type(Container::Sequence, stack.dtype(), stack.rank());
        let results = state
            .iter()
            .map(|value| value.ty())
            .chain(stacks.iter().map(sequence))
            .collect();
        let operands = [
            &[
                builder.size(&self.trip_count),
                builder.scalar(DType::Bool, 1.0),
            ],
            &state[..],
            &self.captured,
        ]
        .concat();
        let mut finished = builder
            .apply_all(
                Loop {
                    results,
                    body: self.loop_body.clone(),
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

fn indices_with(roles: &[Role], wanted: impl Fn(Role) -> bool) -> Vec<usize> {
    (0..roles.len())
        .filter(|&index| wanted(roles[index]))
        .collect()
}

/// The value that goes from 0 up by 1 while it is below a size, and the number of iterations.
fn count<'g>(loop_body: &Graph, initial: &[Expr<'g>], start: Expr<'g>) -> Option<(usize, Dim)> {
    let builder = Builder::new();
    let inputs = loop_body.declare_inputs(&builder);
    let outputs = loop_body.inline(&builder, &inputs).ok()?;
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
    let trip_count =
        as_size(limit).filter(|_| counts && matches!(counter.dtype(), DType::I32 | DType::I64))?;
    let is_begun = initial[index].compare(
        Comparison::Less,
        start.builder().size(&trip_count).cast(counter.dtype()),
    );
    (start == is_begun).then(|| (index, trip_count.larger(&Dim::ZERO)))
}

/// With a symbol for the counter, the row that an iteration writes folds into a symbolic dim.
fn roles(loop_body: &Graph, counter: usize, trip_count: &Dim) -> Outcome<Vec<Role>> {
    let builder = Builder::new();
    let number = Dim::symbol("round");
    let mut inputs = loop_body.declare_inputs(&builder);
    inputs[1 + counter] = builder.size(&number).cast(inputs[1 + counter].dtype());
    let outputs = loop_body.inline(&builder, &inputs)?;
    let mut reads: Vec<usize> = loop_body.users().iter().map(|users| users.len()).collect();
    for port in loop_body.outputs().iter() {
        reads[port.value.index()] += 1;
    }
    let stacked = |index: usize| {
        let (
            Scatter {
                axis: 0,
                update: Update::Replace,
            },
            [stack, position, _],
        ) = outputs[index].matches()?
        else {
            return None;
        };
        let is_unread = [loop_body.inputs(), loop_body.outputs()]
            .iter()
            .all(|ports| reads[ports[index].value.index()] == 1);
        let position = as_size(position)
            .filter(|_| is_unread && stack == inputs[index] && stack.dim(0) == *trip_count)?;
        let rows = [
            (false, number.clone()),
            (true, &(trip_count - &Dim::ONE) - &number),
        ];
        let writes = |row: &Dim| {
            as_size(clamped(builder.size(row), &Dim::ONE, trip_count)).as_ref() == Some(&position)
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
