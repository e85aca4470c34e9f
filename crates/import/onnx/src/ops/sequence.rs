//! Sequences and optionals.
//!
//! - A container whose tensors are known while importing is looked through, so it costs nothing at
//!   run time.
//! - The IR has no optional sequence. One that is present is the sequence itself; an absent one is
//!   refused.

use schwann_decompose::region::{collect, container_type, is_empty_sequence};
use schwann_ir::ops::{
    Comparison, ConcatFromSequence, SequenceAppend, SequenceAt, SequenceErase, SequenceInsert,
    SequenceLength, SplitToSequence,
};
use schwann_ir::{Container, DType, Dim, Expr, MAX_RANK, Type};

use super::axes;
use super::loops::{Iteration, build_loop};
use super::region::Subgraph;
use super::slice::part;
use crate::error::{Outcome, ensure};
use crate::node::{Node, missing};
use crate::proto::{AttributeType, TypeProto};
use crate::scope::Shared;
use crate::tensor;

/// The most tensors that are tracked one by one. It keeps a long chain of insertions from taking
/// quadratic time.
const MAX_TRACKED: usize = 256;

/// The type of the container that the file declares.
pub fn declared_container(declared: &TypeProto) -> Outcome<Type> {
    let (container, wrapper) = match (&declared.sequence_type, &declared.optional_type) {
        (Some(wrapper), _) => (Container::Sequence, wrapper),
        (_, Some(wrapper)) => (Container::Optional, wrapper),
        _ => {
            return Err(
                "values other than tensors, sequences and optionals are not supported".into(),
            );
        }
    };
    let element = wrapper
        .elem_type
        .as_ref()
        .ok_or("the type of its elements is not given")?;
    if container == Container::Optional && element.sequence_type.is_some() {
        return declared_container(element);
    }
    let item = element
        .tensor_type
        .as_ref()
        .ok_or("containers of values other than tensors are not supported")?;
    let rank = item
        .shape
        .as_ref()
        .ok_or("the rank of its tensors is not given; export the model with shapes")?
        .dim
        .len();
    ensure!(
        rank <= MAX_RANK,
        "its tensors have more than {MAX_RANK} axes"
    );
    Ok(container_type(
        container,
        tensor::dtype(item.elem_type.into())?,
        rank,
    ))
}

/// A sequence of `items`, which has the type of `like` if there are none.
fn sequence_of<'g>(items: &[Expr<'g>], like: Expr<'g>) -> Expr<'g> {
    let rank = items.first().unwrap_or(&like).rank();
    collect(
        like.builder(),
        &container_type(Container::Sequence, like.dtype(), rank),
        items,
    )
}

fn known_items(container: Expr<'_>) -> Option<Vec<Expr<'_>>> {
    let (op, items) = container.definition()?;
    (matches!(op, schwann_ir::Op::SequenceConstruct(_)) && items.len() <= MAX_TRACKED)
        .then_some(items)
}

/// The tensors of `container`, and the index among them that `position` names, if both are
/// known.
fn known_index<'g>(container: Expr<'g>, position: Expr<'g>) -> Option<(Vec<Expr<'g>>, usize)> {
    let items = known_items(container)?;
    let position = position.as_scalar()? as i64;
    let location = usize::try_from(if position < 0 {
        position + items.len() as i64
    } else {
        position
    })
    .ok()?;
    Some((items, location))
}

fn position<'g>(node: &Node<'_, 'g>, index: usize) -> Option<Expr<'g>> {
    node.optional_input(index)
        .map(|position| position.reshape(&[]).cast(DType::I64))
}

fn item<'g>(shared: &Shared<'_>, container: Expr<'g>, position: Expr<'g>) -> Expr<'g> {
    known_index(container, position)
        .and_then(|(items, location)| items.get(location).copied())
        .unwrap_or_else(|| {
            let shape = (0..container.rank())
                .map(|_| shared.symbols.fresh_size("item"))
                .collect();
            container
                .builder()
                .apply(SequenceAt { shape }, &[container, position])
        })
}

pub fn length(container: Expr<'_>) -> Expr<'_> {
    match known_items(container) {
        Some(items) => container.builder().size(&items.len().into()),
        None => container.builder().apply(SequenceLength {}, &[container]),
    }
}

pub fn empty<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    Ok(collect(
        node.builder,
        &container_type(
            Container::Sequence,
            tensor::dtype(node.int("dtype", 1)?)?,
            0,
        ),
        &[],
    ))
}

pub fn construct<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    Ok(sequence_of(&node.all_inputs()?, node.input(0)?))
}

pub fn at<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    Ok(item(
        node.scope.shared,
        node.input(0)?,
        position(node, 1).ok_or("the position is missing")?,
    ))
}

pub fn insert<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let sequence = node.input(0)?;
    let new = node.input(1)?;
    let position = position(node, 2);
    ensure!(
        new.ty().container.is_none(),
        "expected a tensor to insert, found {}",
        new.ty()
    );
    let known = match position {
        Some(position) => {
            known_index(sequence, position).filter(|(items, location)| *location <= items.len())
        }
        None => known_items(sequence).map(|items| (items.clone(), items.len())),
    };
    if let Some((mut items, location)) = known {
        items.insert(location, new);
        return Ok(sequence_of(&items, sequence));
    }
    let sequence = if is_empty_sequence(sequence) {
        sequence_of(&[], new)
    } else {
        sequence
    };
    let held = sequence.rank();
    let rank = new.rank();
    ensure!(
        held == rank,
        "a sequence that mixes the ranks {held} and {rank} is not supported; reshape its tensors"
    );
    Ok(match position {
        Some(position) => node
            .builder
            .apply(SequenceInsert {}, &[sequence, new, position]),
        None => node.builder.apply(SequenceAppend {}, &[sequence, new]),
    })
}

pub fn erase<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let sequence = node.input(0)?;
    let position = position(node, 1).unwrap_or(node.builder.scalar(DType::I64, -1.0));
    Ok(
        match known_index(sequence, position).filter(|(items, location)| *location < items.len()) {
            Some((mut items, location)) => {
                items.remove(location);
                sequence_of(&items, sequence)
            }
            None => node.builder.apply(SequenceErase {}, &[sequence, position]),
        },
    )
}

pub fn split<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let x = node.input(0)?;
    let builder = node.builder;
    let given = node.optional_input(1);
    let axis = axes::resolve(node.int("axis", 0)?, x.rank())?;
    let unstacks = !node.flag("keepdims", true)? && given.is_none();
    let lengths = match given {
        Some(lengths) if lengths.rank() > 0 => lengths.cast(DType::I64),
        _ => {
            let chunk = if given.is_some() {
                node.sizes(1)?.pop().unwrap_or_default()
            } else {
                Dim::ONE
            };
            ensure!(
                chunk.as_const().is_none_or(|chunk| chunk > 0),
                "the parts cannot have length {chunk}"
            );
            let count = (&(x.dim(axis) - Dim::ONE) + &chunk).floor_div(&chunk);
            (builder.size(&x.dim(axis)) - builder.iota(&count) * builder.size(&chunk))
                .min(builder.size(&chunk))
        }
    };
    let covers = |lengths: &Vec<Dim>| {
        lengths.iter().fold(Dim::ZERO, |total, len| &total + len) == x.dim(axis)
    };
    let Some(known) = lengths
        .as_sizes()
        .filter(|lengths| !lengths.is_empty() && covers(lengths))
    else {
        return Ok(builder.apply(SplitToSequence { axis, unstacks }, &[x, lengths]));
    };
    let mut start = Dim::ZERO;
    let parts = known.iter().map(|len| {
        let taken = part(x, axis, &start, len);
        start = &start + len;
        if unstacks {
            taken.reshape(&axes::without(&x.shape(), &[axis]))
        } else {
            taken
        }
    });
    Ok(sequence_of(&parts.collect::<Vec<_>>(), x))
}

pub fn concat<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let sequence = node.input(0)?;
    let stacks = node.flag("new_axis", false)?;
    let rank = sequence.rank() + usize::from(stacks);
    let axis = axes::resolve(node.required_int("axis")?, rank)?;
    if let Some(items) = known_items(sequence) {
        let parts: Vec<Expr> = items
            .into_iter()
            .map(|item| if stacks { item.unsqueeze(axis) } else { item })
            .collect();
        return Ok(node.builder.concat(&parts, axis));
    }
    let shape = (0..rank).map(|axis| node.fresh_size(0, axis)).collect();
    Ok(node.builder.apply(
        ConcatFromSequence {
            axis,
            stacks,
            shape,
        },
        &[sequence],
    ))
}

pub fn map<'g>(node: &Node<'_, 'g>) -> Outcome<Vec<Expr<'g>>> {
    let body = Subgraph::of(node, "body")?;
    let inputs = node.all_inputs()?;
    // The longest, so that a shorter sequence is an error rather than the end.
    let lengths = inputs
        .iter()
        .filter(|input| input.ty().container.is_some())
        .map(|&sequence| length(sequence));
    let limit = lengths
        .reduce(Expr::max)
        .ok_or("none of its inputs is a sequence")?;
    let finished = build_loop(
        &body.shared.symbols,
        limit,
        None,
        &[],
        |region, number, _| {
            let arguments = inputs.iter().zip(&node.proto.input).map(|(&outer, name)| {
                let input = region.capture(name, outer);
                if input.ty().container.is_some() {
                    item(body.shared, input, number)
                } else {
                    input
                }
            });
            let arguments: Vec<Expr> = arguments.collect();
            Ok(Iteration {
                condition: None,
                carried: Vec::new(),
                scan_outputs: body.inside(region).lower(region.builder, &arguments)?,
            })
        },
    )?;
    Ok(finished.sequences)
}

pub fn optional<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let declared = node
        .attribute("type", AttributeType::TypeProto)?
        .and_then(|attribute| attribute.tp.as_ref());
    match node.optional_input(0) {
        Some(sequence) if sequence.ty().container.is_some() => Ok(sequence),
        Some(x) => Ok(collect(
            node.builder,
            &container_type(Container::Optional, x.dtype(), x.rank()),
            &[x],
        )),
        None => {
            let item = declared
                .ok_or_else(|| missing("type"))?
                .tensor_type
                .as_ref();
            let item = item.ok_or("an absent value other than a tensor is not supported")?;
            let rank = item.shape.as_ref().map_or(0, |shape| shape.dim.len());
            Ok(collect(
                node.builder,
                &container_type(
                    Container::Optional,
                    tensor::dtype(item.elem_type.into())?,
                    rank,
                ),
                &[],
            ))
        }
    }
}

fn is_optional(value: Expr<'_>) -> bool {
    value.ty().container == Some(Container::Optional)
}

pub fn has_element<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    Ok(match node.optional_input(0) {
        Some(x) if is_optional(x) => node
            .builder
            .size(&Dim::ZERO)
            .compare(Comparison::Less, length(x)),
        given => node.builder.scalar(DType::Bool, given.is_some().into()),
    })
}

pub fn get_element<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let x = node.input(0)?;
    Ok(if is_optional(x) {
        item(node.scope.shared, x, node.builder.size(&Dim::ZERO))
    } else {
        x
    })
}
