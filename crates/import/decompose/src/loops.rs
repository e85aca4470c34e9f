//! Builds the IR's loop from a function that lowers one iteration, and works out the types of what
//! it carries.

use schwann_ir::ops::{ConcatFromSequence, Loop, SequenceAppend};
use schwann_ir::{Builder, Container, DType, Dim, Expr, Graph, Op, Type};

use crate::region::{Region, collect, container_type, is_empty_sequence};
use crate::symbols::Symbols;
use crate::{Outcome, ensure};

/// The outputs of a loop body.
pub struct Iteration<'r> {
    /// Whether another iteration may follow; `None` for always.
    pub condition: Option<Expr<'r>>,
    /// The loop-carried values for the next iteration.
    pub carried: Vec<Expr<'r>>,
    /// Tensors that are kept from every iteration.
    pub scan_outputs: Vec<Expr<'r>>,
}

/// The results of a loop.
pub struct LoopResults<'g> {
    /// The final loop-carried values.
    pub carried: Vec<Expr<'g>>,
    /// For each scan output, the sequence of all iterations.
    pub sequences: Vec<Expr<'g>>,
    /// For each scan output, the sizes that are known outside the loop.
    item_shapes: Vec<Vec<Option<Dim>>>,
    trip_count: Dim,
}

impl<'g> LoopResults<'g> {
    /// The scan outputs, each with the iterations along a new first axis.
    pub fn stacked(&self, symbols: &Symbols) -> Vec<Expr<'g>> {
        let stack = |(&sequence, item): (&Expr<'g>, &Vec<Option<Dim>>)| {
            let shape = |first: &Dim, unknown: &dyn Fn() -> Dim| -> Vec<Dim> {
                [first.clone()]
                    .into_iter()
                    .chain(item.iter().map(|size| size.clone().unwrap_or_else(unknown)))
                    .collect()
            };
            let if_empty = sequence
                .scalar(0.0)
                .broadcast(&shape(&Dim::ZERO, &|| Dim::ZERO));
            let join = ConcatFromSequence {
                axis: 0,
                stacks: true,
                shape: shape(&self.trip_count, &|| symbols.fresh_size("emitted")),
            };
            sequence.builder().apply(join, &[sequence, if_empty])
        };
        self.sequences
            .iter()
            .zip(&self.item_shapes)
            .map(stack)
            .collect()
    }
}

/// Builds a loop that runs at most `limit` times if `start` holds. `lower_body` takes the
/// iteration's number and the carried values.
pub fn build_loop<'g>(
    symbols: &Symbols,
    limit: Expr<'g>,
    start: Option<Expr<'g>>,
    initial: &[Expr<'g>],
    lower_body: impl for<'r> Fn(&Region<'r, 'g>, Expr<'r>, &[Expr<'r>]) -> Outcome<Iteration<'r>>,
) -> Outcome<LoopResults<'g>> {
    let outer = limit.builder();
    outer.check().map_err(|error| error.0)?;
    let sizes = LoopSizes {
        symbols,
        outer_symbols: symbols.count(),
    };
    let mut slots: Vec<CarriedType> = initial
        .iter()
        .map(|&value| CarriedType::new(value))
        .collect();
    let (body, captured) = infer_body(&sizes, &mut slots, lower_body)?;

    let start = start.unwrap_or_else(|| outer.scalar(DType::Bool, 1.0));
    let runs_to_limit = [start.as_scalar(), body.scalar(body.outputs()[0].value)] == [Some(1.0); 2];
    let known_limit = limit
        .as_sizes()
        .and_then(|mut sizes| sizes.pop())
        .filter(|_| runs_to_limit);
    ensure!(
        !known_limit.as_ref().is_some_and(|limit| limit.is(i64::MAX)),
        "the loop never ends"
    );
    let trip_count = known_limit.map_or_else(
        || symbols.fresh_size("rounds"),
        |limit| limit.larger(&Dim::ZERO),
    );

    let mut operands = vec![limit, start];
    for (&value, slot) in initial.iter().zip(&slots) {
        operands.push(if is_empty_sequence(value) {
            collect(outer, &slot.ty, &[])
        } else {
            value
        });
    }
    operands.extend(captured);
    let mut results: Vec<Type> = slots.iter().map(|slot| sizes.outside(&slot.ty)).collect();
    let mut item_shapes = Vec::new();
    for item in body.outputs()[1 + slots.len()..]
        .iter()
        .map(|port| body.ty(port.value))
    {
        ensure!(
            item.container.is_none(),
            "only tensors can be kept from every round, not {item}"
        );
        item_shapes.push(
            item.shape
                .iter()
                .map(|size| sizes.is_outer(size).then(|| size.clone()))
                .collect(),
        );
        results.push(container_type(Container::Sequence, item.dtype, item.rank()));
    }
    let mut carried = outer
        .apply_all(Loop { results, body }, &operands)
        .into_vec();
    outer.check().map_err(|error| error.0)?;

    let mut sequences = carried.split_off(slots.len());
    for (sequence, _) in carried
        .iter_mut()
        .zip(&slots)
        .filter(|(_, slot)| slot.only_grows)
        .rev()
    {
        *sequence = outer.apply(
            SequenceAppend {},
            &[*sequence, sequences.pop().expect("its tensors are emitted")],
        );
    }
    Ok(LoopResults {
        carried,
        sequences,
        item_shapes,
        trip_count,
    })
}

/// Tells the sizes that are known before a loop from those that differ by iteration.
struct LoopSizes<'a> {
    symbols: &'a Symbols,
    outer_symbols: usize,
}

impl LoopSizes<'_> {
    fn is_outer(&self, size: &Dim) -> bool {
        size.symbols()
            .iter()
            .all(|symbol| self.symbols.is_among_first(symbol, self.outer_symbols))
    }

    /// The type that a carried value has after the loop.
    fn outside(&self, ty: &Type) -> Type {
        let is_kept = |size| ty.container.is_some() || self.is_outer(size);
        let shape = ty.shape.iter().map(|size| {
            if is_kept(size) {
                size.clone()
            } else {
                self.symbols.fresh_size("final")
            }
        });
        Type {
            shape: shape.collect(),
            ..ty.clone()
        }
    }
}

/// What is known of a carried value.
struct CarriedType {
    ty: Type,
    /// An empty sequence has no rank until an iteration has put something into it.
    is_unranked: bool,
    /// A sequence that iterations append to and never read. Its tensors become scan outputs
    /// instead, which takes linear time.
    only_grows: bool,
}

impl CarriedType {
    fn new(initial: Expr<'_>) -> Self {
        Self {
            ty: initial.ty(),
            is_unranked: is_empty_sequence(initial),
            only_grows: false,
        }
    }

    /// Makes the type wide enough for `next` too, and says whether that changed it.
    fn widen(&mut self, next: &Type, sizes: &LoopSizes<'_>) -> Outcome<bool> {
        let ty = &mut self.ty;
        let mut has_changed = std::mem::take(&mut self.is_unranked);
        if has_changed {
            *ty = container_type(Container::Sequence, ty.dtype, next.rank());
        }
        let is_alike =
            (ty.dtype, ty.rank(), ty.container) == (next.dtype, next.rank(), next.container);
        ensure!(
            is_alike,
            "a carried value cannot change from {ty} to {next}; only its sizes may differ"
        );
        for (size, next_size) in ty
            .shape
            .iter_mut()
            .zip(&next.shape)
            .filter(|_| next.container.is_none())
        {
            if size != next_size && sizes.is_outer(size) {
                *size = sizes.symbols.fresh_size("carried");
                has_changed = true;
            }
        }
        Ok(has_changed)
    }
}

/// The body, and the outer values that it reads. The body is first lowered for the initial sizes,
/// and then again until the types of the carried values reach a fixed point.
fn infer_body<'g>(
    sizes: &LoopSizes<'_>,
    slots: &mut [CarriedType],
    lower_body: impl for<'r> Fn(&Region<'r, 'g>, Expr<'r>, &[Expr<'r>]) -> Outcome<Iteration<'r>>,
) -> Outcome<(Graph, Vec<Expr<'g>>)> {
    loop {
        let builder = Builder::new();
        let region = Region::new(&builder);
        let number = builder.input("round", Type::new(DType::I64, []));
        let mut inputs = Vec::new();
        for (index, slot) in slots.iter().enumerate() {
            inputs.push(if slot.is_unranked {
                collect(&builder, &slot.ty, &[])
            } else {
                builder.input(format!("carried{index}"), slot.ty.clone())
            });
        }
        let outcome = lower_body(&region, number, &inputs);
        builder.check().map_err(|error| error.0)?;
        let Iteration {
            condition,
            mut carried,
            mut scan_outputs,
        } = outcome?;

        let mut has_changed = false;
        for (slot, next) in slots.iter_mut().zip(&mut carried) {
            has_changed |= slot.widen(&next.ty(), sizes)?;
            if slot.only_grows {
                let (SequenceAppend {}, [sequence, item]) =
                    next.matches().expect("it is lowered as it was before");
                *next = sequence;
                scan_outputs.push(item);
            }
        }
        if has_changed {
            continue;
        }
        let condition = condition.map_or(builder.scalar(DType::Bool, 1.0), |condition| {
            condition.reshape(&[])
        });
        for (index, &value) in [condition]
            .iter()
            .chain(&carried)
            .chain(&scan_outputs)
            .enumerate()
        {
            builder.output(format!("result{index}"), value);
        }
        let captured = region.into_operands();
        let body = builder.finish().map_err(|error| error.0)?;
        let growing = only_growing(&body, slots.len());
        if growing.is_empty() {
            return Ok((body, captured));
        }
        for index in growing {
            slots[index].only_grows = true;
        }
    }
}

/// The carried sequences to which `body` appends one tensor, and does nothing else.
fn only_growing(body: &Graph, carried: usize) -> Vec<usize> {
    let mut uses: Vec<usize> = body.users().iter().map(|users| users.len()).collect();
    for port in body.outputs().iter() {
        uses[port.value.index()] += 1;
    }
    let only_grows = |&index: &usize| {
        let before = body.inputs()[1 + index].value;
        let after = body.outputs()[1 + index].value;
        let append = body
            .producer(after)
            .filter(|node| matches!(node.op, Op::SequenceAppend(_)));
        append.is_some_and(|node| {
            node.operands[0] == before && body.ty(node.operands[1]).container.is_none()
        }) && [uses[before.index()], uses[after.index()]] == [1, 1]
    };
    (0..carried).filter(only_grows).collect()
}
