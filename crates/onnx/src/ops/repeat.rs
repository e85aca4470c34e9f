//! Builds the IR's loop from a function that lowers one round, and works out the types of what it carries.

use schwann_ir::ops::{Join, Loop};
use schwann_ir::{Builder, Container, DType, Dim, Expr, Type};

use super::region::Region;
use super::sequence::{collect, holding, is_empty_sequence};
use crate::error::{Outcome, ensure};
use crate::scope::Shared;

/// What one round gives.
pub struct Round<'r> {
    /// Whether another may follow; `None` for always.
    pub go_on: Option<Expr<'r>>,
    pub carried: Vec<Expr<'r>>,
    /// Tensors that are kept from every round.
    pub emitted: Vec<Expr<'r>>,
}

/// What a loop gives.
pub struct Finished<'g> {
    pub carried: Vec<Expr<'g>>,
    /// For each emitted tensor, the sequence of all rounds.
    pub sequences: Vec<Expr<'g>>,
    /// For each emitted tensor, the sizes that are known outside the loop.
    item_shapes: Vec<Vec<Option<Dim>>>,
    rounds: Dim,
}

impl<'g> Finished<'g> {
    /// The emitted tensors, each with the rounds along a new first axis.
    pub fn stacked(&self, shared: &Shared<'_>) -> Vec<Expr<'g>> {
        let stack = |(&sequence, item): (&Expr<'g>, &Vec<Option<Dim>>)| {
            let shape = |first: &Dim, unknown: &dyn Fn() -> Dim| -> Vec<Dim> {
                [first.clone()]
                    .into_iter()
                    .chain(item.iter().map(|size| size.clone().unwrap_or_else(unknown)))
                    .collect()
            };
            let if_empty = sequence.scalar(0.0).broadcast(&shape(&Dim::ZERO, &|| Dim::ZERO));
            let join = Join { axis: 0, stacks: true, shape: shape(&self.rounds, &|| shared.fresh_size("emitted")) };
            sequence.builder().apply(join, &[sequence, if_empty])
        };
        self.sequences.iter().zip(&self.item_shapes).map(stack).collect()
    }
}

/// Runs `round`, which takes its number and the carried values, at most `limit` times if `start` holds.
///
/// A round is first lowered for the initial sizes. Each size that it changes becomes a symbol, and it is lowered again.
pub fn repeat<'g>(
    shared: &Shared<'_>,
    limit: Expr<'g>,
    start: Option<Expr<'g>>,
    initial: &[Expr<'g>],
    round: impl for<'r> Fn(&Region<'r, 'g>, Expr<'r>, &[Expr<'r>]) -> Outcome<Round<'r>>,
) -> Outcome<Finished<'g>> {
    let outer = limit.builder();
    outer.check().map_err(|error| error.0)?;
    let outer_symbols = shared.symbols.borrow().count();
    let is_outer =
        |size: &Dim| size.symbols().iter().all(|&symbol| shared.symbols.borrow().is_among_first(symbol, outer_symbols));
    let mut types: Vec<Type> = initial.iter().map(|value| value.ty()).collect();
    // An empty sequence has no rank until a round has put something into it.
    let mut is_unranked: Vec<bool> = initial.iter().map(|&value| is_empty_sequence(value)).collect();

    let (body, captured, never_stops) = loop {
        let builder = Builder::new();
        let region = Region::new(&builder);
        let number = builder.input("round", Type::new(DType::I64, []));
        let inputs = types.iter().zip(&is_unranked).enumerate().map(|(index, (ty, &is_unranked))| {
            if is_unranked { collect(&builder, ty, &[]) } else { builder.input(format!("carried{index}"), ty.clone()) }
        });
        let outcome = round(&region, number, &inputs.collect::<Vec<_>>());
        builder.check().map_err(|error| error.0)?;
        let Round { go_on, carried, emitted } = outcome?;

        let mut is_settled = true;
        for ((ty, next), is_unranked) in types.iter_mut().zip(&carried).zip(&mut is_unranked) {
            let next = next.ty();
            if std::mem::take(is_unranked) {
                (*ty, is_settled) = (holding(Container::Sequence, ty.dtype, next.rank()), false);
            }
            let is_alike = (ty.dtype, ty.rank(), ty.container) == (next.dtype, next.rank(), next.container);
            ensure!(is_alike, "a carried value cannot change from {ty} to {next}; only its sizes may differ");
            for (size, next_size) in ty.shape.iter_mut().zip(&next.shape).filter(|_| next.container.is_none()) {
                if size != next_size && is_outer(size) {
                    (*size, is_settled) = (shared.fresh_size("carried"), false);
                }
            }
        }
        if is_settled {
            let go_on = go_on.map_or(builder.scalar(DType::Bool, 1.0), |go_on| go_on.reshape(&[]));
            let never_stops = go_on.as_scalar() == Some(1.0);
            for (index, &value) in [go_on].iter().chain(&carried).chain(&emitted).enumerate() {
                builder.output(format!("result{index}"), value);
            }
            let captured = region.into_operands();
            break (builder.finish().map_err(|error| error.0)?, captured, never_stops);
        }
    };

    let start = start.unwrap_or_else(|| outer.scalar(DType::Bool, 1.0));
    let runs_to_limit = never_stops && start.as_scalar() == Some(1.0);
    let known_limit = limit.as_sizes().and_then(|mut sizes| sizes.pop()).filter(|_| runs_to_limit);
    ensure!(!known_limit.as_ref().is_some_and(|limit| limit.is(i64::MAX)), "the loop never ends");
    let rounds = known_limit.map_or_else(|| shared.fresh_size("rounds"), |limit| limit.larger(&Dim::ZERO));

    let mut operands = vec![limit, start];
    for (&value, ty) in initial.iter().zip(&mut types) {
        operands.push(if is_empty_sequence(value) { collect(outer, ty, &[]) } else { value });
        if ty.container.is_none() {
            ty.shape.iter_mut().filter(|size| !is_outer(size)).for_each(|size| *size = shared.fresh_size("final"));
        }
    }
    operands.extend(captured);
    let mut item_shapes = Vec::new();
    for item in body.outputs()[1 + initial.len()..].iter().map(|port| body.ty(port.value)) {
        ensure!(item.container.is_none(), "only tensors can be kept from every round, not {item}");
        item_shapes.push(item.shape.iter().map(|size| is_outer(size).then(|| size.clone())).collect());
        types.push(holding(Container::Sequence, item.dtype, item.rank()));
    }
    let mut carried = outer.apply_all(Loop { results: types, body }, &operands).into_vec();
    outer.check().map_err(|error| error.0)?;
    let sequences = carried.split_off(initial.len());
    Ok(Finished { carried, sequences, item_shapes, rounds })
}
