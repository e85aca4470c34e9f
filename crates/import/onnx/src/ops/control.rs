//! Control flow: If, Loop and Scan.

use schwann_ir::ops::If;
use schwann_ir::{Builder, Container, DType, Dim, Expr, Tensor, Type};

use super::axes;
use super::loops::{Iteration, build_loop};
use super::region::{Region, Subgraph, collect, is_empty_sequence};
use crate::error::{Outcome, ensure};
use crate::node::Node;

pub fn branch<'g>(node: &Node<'_, 'g>) -> Outcome<Vec<Expr<'g>>> {
    let condition = node.input(0)?.reshape(&[]);
    let then_branch = Subgraph::of(node, "then_branch")?;
    let else_branch = Subgraph::of(node, "else_branch")?;
    // The other branch is not even typed: exporters guard what would be invalid for these shapes
    // with such an `If`.
    if let Some(constant) = condition.as_scalar() {
        return if constant != 0.0 {
            then_branch
        } else {
            else_branch
        }
        .lower(node.builder, &[]);
    }

    let if_true = Builder::new();
    let if_false = Builder::new();
    let true_region = Region::new(&if_true);
    let false_region = Region::new(&if_false);
    let true_outputs = then_branch.inside(&true_region).lower(&if_true, &[])?;
    let false_outputs = else_branch.inside(&false_region).lower(&if_false, &[])?;
    ensure!(
        true_outputs.len() == false_outputs.len(),
        "the branches differ in their number of outputs"
    );
    let mut results = Vec::new();
    for (index, (a, b)) in true_outputs.into_iter().zip(false_outputs).enumerate() {
        let a = adapted(a, &b.ty());
        let b = adapted(b, &a.ty());
        if_true.output(then_branch.proto.output[index].name.as_str(), a);
        if_false.output(else_branch.proto.output[index].name.as_str(), b);
        results.push(merged_type(node, index, &a.ty(), &b.ty())?);
    }
    // Both branches capture the same values.
    let operands = [vec![condition], true_region.into_operands()].concat();
    let finish = |builder: Builder| builder.finish().map_err(|error| error.0);
    let op = If {
        results,
        if_true: finish(if_true)?,
        if_false: finish(if_false)?,
    };
    Ok(node.builder.apply_all(op, &operands).into_vec())
}

/// An empty sequence takes its rank from the other branch.
fn adapted<'g>(value: Expr<'g>, other: &Type) -> Expr<'g> {
    let adapts = is_empty_sequence(value) && other.container == Some(Container::Sequence);
    if adapts {
        collect(value.builder(), &other.with_dtype(value.dtype()), &[])
    } else {
        value
    }
}

/// The type of a result, with a new symbol wherever the branches differ in size.
fn merged_type(node: &Node<'_, '_>, output: usize, a: &Type, b: &Type) -> Outcome<Type> {
    ensure!(
        (a.dtype, a.container) == (b.dtype, b.container),
        "one branch gives {a} and the other {b}"
    );
    ensure!(
        a.rank() == b.rank(),
        "branches that differ in rank, as {a} and {b} do, are not supported yet"
    );
    let size = |axis: usize| {
        if a.shape[axis] == b.shape[axis] {
            a.shape[axis].clone()
        } else {
            node.fresh_size(output, axis)
        }
    };
    Ok(Type {
        shape: (0..a.rank()).map(size).collect(),
        ..a.clone()
    })
}

pub fn while_loop<'g>(node: &Node<'_, 'g>) -> Outcome<Vec<Expr<'g>>> {
    let body = Subgraph::of(node, "body")?;
    let unlimited = || {
        node.builder
            .constant(Tensor::from_ints(DType::I64, &[], [i64::MAX.into()]))
    };
    let limit = node
        .optional_input(0)
        .map_or_else(unlimited, |limit| limit.reshape(&[]));
    let start = node.optional_input(1).map(|start| start.reshape(&[]));
    let initial = (2..node.proto.input.len())
        .map(|index| node.input(index))
        .collect::<Outcome<Vec<_>>>()?;
    // The body says whether it takes the iteration's number and the condition as scalars or as
    // vectors.
    let declared_shape = |index: usize| {
        let ty = body
            .proto
            .input
            .get(index)
            .and_then(|input| input.r#type.as_ref()?.tensor_type.as_ref());
        let is_vector = ty
            .and_then(|ty| ty.shape.as_ref())
            .is_some_and(|shape| !shape.dim.is_empty());
        vec![Dim::ONE; is_vector.into()]
    };

    let finished = build_loop(
        &body.shared.symbols,
        limit,
        start,
        &initial,
        |region, number, carried| {
            let condition = region
                .builder
                .scalar(DType::Bool, 1.0)
                .reshape(&declared_shape(1));
            let inputs = [&[number.reshape(&declared_shape(0)), condition], carried].concat();
            let outputs = body.inside(region).lower(region.builder, &inputs)?;
            let (&keep_going, rest) = outputs.split_first().ok_or("its body gives no condition")?;
            Ok(Iteration {
                condition: Some(keep_going),
                ..iteration_of(rest, carried.len())?
            })
        },
    )?;
    Ok([
        finished.carried.clone(),
        finished.stacked(&body.shared.symbols),
    ]
    .concat())
}

fn iteration_of<'r>(outputs: &[Expr<'r>], carried: usize) -> Outcome<Iteration<'r>> {
    let (carried, scan_outputs) = outputs
        .split_at_checked(carried)
        .ok_or("its body gives too few outputs")?;
    Ok(Iteration {
        condition: None,
        carried: carried.to_vec(),
        scan_outputs: scan_outputs.to_vec(),
    })
}

pub fn scan<'g>(node: &Node<'_, 'g>) -> Outcome<Vec<Expr<'g>>> {
    let body = Subgraph::of(node, "body")?;
    let is_batched = node.opset < 9;
    let inputs = (is_batched.into()..node.proto.input.len()).map(|index| node.input(index));
    let inputs = inputs.collect::<Outcome<Vec<_>>>()?;
    let count = node.required_int("num_scan_inputs")?;
    ensure!(
        (1..=inputs.len() as i64).contains(&count),
        "it cannot scan {count} of its {} inputs",
        inputs.len()
    );
    let (states, scanned) = inputs.split_at(inputs.len() - count as usize);
    let listed = |name: &str, count: usize| -> Outcome<Vec<i64>> {
        let values = node
            .ints(name)?
            .map_or_else(|| vec![0; count], <[i64]>::to_vec);
        ensure!(values.len() == count, "`{name}` must have {count} entries");
        Ok(values)
    };

    if is_batched {
        let scanned = scanned
            .iter()
            .zip(listed("directions", scanned.len())?)
            .map(|(&x, back)| directed(x, 1, back));
        let inputs: Vec<Expr> = states.iter().copied().chain(scanned).collect();
        let finished = build_loop(
            &body.shared.symbols,
            common_length(&inputs),
            None,
            &[],
            |region, number, _| {
                let rows = entries(region, &inputs, number);
                let (states, scanned) = rows.split_at(states.len());
                iteration_of(&scan_first_axis(&body.inside(region), states, scanned)?, 0)
            },
        )?;
        return Ok(finished.stacked(&body.shared.symbols));
    }

    let mut ordered = Vec::new();
    let input_axes = listed("scan_input_axes", scanned.len())?;
    let directions = listed("scan_input_directions", scanned.len())?;
    for ((&x, axis), back) in scanned.iter().zip(input_axes).zip(directions) {
        ordered.push(directed(
            x.move_axis(axes::resolve(axis, x.rank())?, 0),
            0,
            back,
        ));
    }
    let mut results = scan_first_axis(&body, states, &ordered)?;
    let stacked = &mut results[states.len()..];
    let output_axes = listed("scan_output_axes", stacked.len())?;
    let directions = listed("scan_output_directions", stacked.len())?;
    for ((x, axis), back) in stacked.iter_mut().zip(output_axes).zip(directions) {
        *x = directed(*x, 0, back).move_axis(0, axes::resolve(axis, x.rank())?);
    }
    Ok(results)
}

/// The final states, then the stacked outputs.
fn scan_first_axis<'g>(
    body: &Subgraph<'_, 'g>,
    states: &[Expr<'g>],
    scanned: &[Expr<'g>],
) -> Outcome<Vec<Expr<'g>>> {
    let finished = build_loop(
        &body.shared.symbols,
        common_length(scanned),
        None,
        states,
        |region, number, carried| {
            let inputs = [carried, &entries(region, scanned, number)].concat();
            iteration_of(
                &body.inside(region).lower(region.builder, &inputs)?,
                carried.len(),
            )
        },
    )?;
    Ok([
        finished.carried.clone(),
        finished.stacked(&body.shared.symbols),
    ]
    .concat())
}

/// The longest first axis of one or more tensors, so that a shorter one is an error rather than the
/// end.
fn common_length<'g>(tensors: &[Expr<'g>]) -> Expr<'g> {
    tensors[0].builder().size(
        &tensors
            .iter()
            .fold(Dim::ZERO, |longest, x| longest.larger(&x.dim(0))),
    )
}

fn entries<'r, 'g>(
    region: &Region<'r, 'g>,
    tensors: &[Expr<'g>],
    number: Expr<'r>,
) -> Vec<Expr<'r>> {
    let entry = |(index, &x)| {
        region
            .capture(&format!("scanned{index}"), x)
            .gather(0, number)
    };
    tensors.iter().enumerate().map(entry).collect()
}

/// `x`, reversed along `axis` unless `direction` is 0.
fn directed(x: Expr<'_>, axis: usize, direction: i64) -> Expr<'_> {
    if direction == 0 {
        x
    } else {
        axes::reversed(x, axis)
    }
}
