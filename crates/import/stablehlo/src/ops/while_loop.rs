//! Loops. What an iteration passes on unchanged is not carried, so a weight stays frozen.

use schwann_decompose::region::Region;
use schwann_ir::ops::Loop;
use schwann_ir::{Builder, DType, Expr, Graph, Type};

use super::scan::ScanMatch;
use crate::error::{Outcome, ensure};
use crate::node::Node;
use crate::scope::Body;

pub fn while_loop<'g>(node: &Node<'_, 'g>) -> Outcome<Vec<Expr<'g>>> {
    let [condition, body] = node.regions()?;
    let count = node.operands.len();
    let arguments = &body.block.arguments;
    let returned = body.block.returned();
    ensure!(
        [arguments.len(), returned.len()] == [count; 2],
        "its body must take and return {count} values"
    );
    let changing: Vec<usize> = (0..count)
        .filter(|&index| arguments[index].value != returned[index])
        .collect();
    let initial: Vec<Expr> = changing.iter().map(|&index| node.operands[index]).collect();
    let (loop_body, captured) = lower_body(node, &changing)?;

    let start = lower_condition(condition, node.builder, &node.operands)?;
    node.set_origin();
    let finished = match ScanMatch::of(&loop_body, &initial, &captured, start)? {
        Some(scan) => scan.run(node)?,
        None => {
            let operands = [
                vec![node.builder.scalar(DType::I64, f64::INFINITY), start],
                initial.clone(),
                captured,
            ]
            .concat();
            let results = initial.iter().map(|value| value.ty()).collect();
            node.builder
                .apply_all(
                    Loop {
                        results,
                        body: loop_body,
                    },
                    &operands,
                )
                .into_vec()
        }
    };
    let mut results = node.operands.clone();
    for (index, value) in changing.into_iter().zip(finished) {
        results[index] = value;
    }
    Ok(results)
}

fn lower_condition<'g>(
    condition: &Body<'_, 'g>,
    builder: &'g Builder,
    state: &[Expr<'g>],
) -> Outcome<Expr<'g>> {
    match condition.lower(builder, state)?[..] {
        [holds] if holds.ty() == Type::new(DType::Bool, []) => Ok(holds),
        _ => Err("its condition must give one boolean".into()),
    }
}

/// The body of the IR's loop, and the outer values that it reads.
fn lower_body<'g>(node: &Node<'_, 'g>, changing: &[usize]) -> Outcome<(Graph, Vec<Expr<'g>>)> {
    let [condition, body] = node.regions()?;
    let builder = Builder::new();
    builder.input("round", Type::new(DType::I64, []));
    let mut carried = vec![None; node.operands.len()];
    for &index in changing {
        carried[index] = Some(builder.input(format!("carried{index}"), node.operands[index].ty()));
    }
    let region = Region::new(&builder);
    let state: Vec<Expr> = carried
        .into_iter()
        .zip(&node.operands)
        .map(|(own, &outer)| own.unwrap_or_else(|| region.capture("unchanged", outer)))
        .collect();
    let next = body.inside(&region).lower(&builder, &state)?;
    builder.output(
        "go_on",
        lower_condition(&condition.inside(&region), &builder, &next)?,
    );
    for &index in changing.iter() {
        builder.output(format!("next{index}"), next[index]);
    }
    let captured = region.into_operands();
    Ok((builder.finish()?, captured))
}
