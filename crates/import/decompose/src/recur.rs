//! Takes a recurrent cell through a sequence.

use std::ops::Range;

use schwann_ir::{Dim, Expr};

use crate::region::Region;
use crate::repeat::{Round, repeat};
use crate::slice::part;
use crate::symbols::Symbols;
use crate::{Outcome, axes};

/// Starting a round and gathering its threads takes a good part of the time of a small cell's step.
const STEPS_IN_ROUND: usize = 8;

/// Runs `step` along the first axis of `inputs`. It takes an entry of each and the states, and
/// gives its output and the next states. The results are the outputs, in the order of the entries,
/// and the last states.
pub fn recur<'g>(
    symbols: &Symbols,
    inputs: &[Expr<'g>],
    goes_back: bool,
    initial: &[Expr<'g>],
    step: impl for<'r> Fn(&Region<'r, 'g>, &[Expr<'r>], &[Expr<'r>]) -> (Expr<'r>, Vec<Expr<'r>>),
) -> Outcome<(Expr<'g>, Vec<Expr<'g>>)> {
    let builder = inputs[0].builder();
    let steps = inputs[0].dim(0);
    let directed = |x: Expr<'g>| if goes_back { axes::reversed(x, 0) } else { x };
    let sweep = |span: Range<&Dim>, stride: usize, states: &[Expr<'g>]| -> Outcome<_> {
        let rounds = builder.size(&(span.end - span.start).floor_div(&stride.into()));
        let finished = repeat(symbols, rounds, None, states, |region, round, states| {
            let inner = region.builder;
            inner.set_origin(inputs[0].origin());
            let places = round * inner.size(&stride.into())
                + inner.size(span.start)
                + inner.iota(&stride.into());
            let block = |(index, &x)| {
                region
                    .capture(&format!("input{index}"), directed(x))
                    .gather(0, places)
            };
            let blocks: Vec<Expr> = inputs.iter().enumerate().map(block).collect();
            let mut carried = states.to_vec();
            let mut outputs = Vec::new();
            for place in 0..stride {
                let entry =
                    |&block| axes::regroup(part(block, 0, &place.into(), &Dim::ONE), 0..1, &[]);
                let (output, next) = step(
                    region,
                    &blocks.iter().map(entry).collect::<Vec<_>>(),
                    &carried,
                );
                outputs.push(output.unsqueeze(0));
                carried = next;
            }
            Ok(Round {
                go_on: None,
                carried,
                emitted: vec![inner.concat(&outputs, 0)],
            })
        })?;
        Ok((
            axes::merge(finished.stacked(symbols)[0], 0..2),
            finished.carried,
        ))
    };
    let whole = steps.floor_div(&STEPS_IN_ROUND.into()) * Dim::from(STEPS_IN_ROUND);
    let (early, states) = sweep(&Dim::ZERO..&whole, STEPS_IN_ROUND, initial)?;
    let (late, states) = sweep(&whole..&steps, 1, &states)?;
    Ok((
        directed(axes::regroup(
            builder.concat(&[early, late], 0),
            0..1,
            std::slice::from_ref(&steps),
        )),
        states,
    ))
}
