//! Recurrent layers: the scan over time steps, and the LSTM cell.
//!
//! There is no shared GRU cell: ONNX and PyTorch write its last step in forms that round
//! differently.

use std::ops::Range;

use schwann_ir::{Dim, Expr};

use crate::loops::{Iteration, build_loop};
use crate::region::Region;
use crate::slice::part;
use crate::symbols::Symbols;
use crate::{Outcome, axes};

/// The time steps in one iteration of the loop. Starting an iteration and waking its threads would
/// otherwise take a good part of a small cell's time.
const UNROLL: usize = 8;

/// What one time step gives, or a whole [`scan`].
pub struct Recurrence<'g> {
    /// The output of the step, or the outputs of all steps along a new first axis.
    pub output: Expr<'g>,
    /// The states after the step, or after the last step.
    pub states: Vec<Expr<'g>>,
}

/// Runs `step` along the first axis of `inputs`, which is time. `step` takes an entry of each input
/// and the states. The outputs are in the order of the inputs, even if `reverse` is set.
pub fn scan<'g>(
    symbols: &Symbols,
    inputs: &[Expr<'g>],
    reverse: bool,
    initial: &[Expr<'g>],
    step: impl for<'r> Fn(&Region<'r, 'g>, &[Expr<'r>], &[Expr<'r>]) -> Recurrence<'r>,
) -> Outcome<Recurrence<'g>> {
    let builder = inputs[0].builder();
    let steps = inputs[0].dim(0);
    let directed = |x: Expr<'g>| if reverse { axes::reversed(x, 0) } else { x };
    let run = |span: Range<&Dim>, unroll: usize, states: &[Expr<'g>]| -> Outcome<_> {
        let trip_count = builder.size(&(span.end - span.start).floor_div(&unroll.into()));
        let results = build_loop(
            symbols,
            trip_count,
            None,
            states,
            |region, iteration, states| {
                let body = region.builder;
                body.set_origin(inputs[0].origin());
                let times = iteration * body.size(&unroll.into())
                    + body.size(span.start)
                    + body.iota(&unroll.into());
                let mut blocks = Vec::new();
                for (index, &x) in inputs.iter().enumerate() {
                    blocks.push(
                        region
                            .capture(&format!("input{index}"), directed(x))
                            .gather(0, times),
                    );
                }
                let mut carried = states.to_vec();
                let mut outputs = Vec::new();
                for offset in 0..unroll {
                    let entries: Vec<Expr> = blocks
                        .iter()
                        .map(|&block| {
                            axes::regroup(part(block, 0, &offset.into(), &Dim::ONE), 0..1, &[])
                        })
                        .collect();
                    let next = step(region, &entries, &carried);
                    outputs.push(next.output.unsqueeze(0));
                    carried = next.states;
                }
                Ok(Iteration {
                    condition: None,
                    carried,
                    scan_outputs: vec![body.concat(&outputs, 0)],
                })
            },
        )?;
        Ok(Recurrence {
            output: axes::merge(results.stacked(symbols)[0], 0..2),
            states: results.carried,
        })
    };
    let unrolled_steps = steps.floor_div(&UNROLL.into()) * Dim::from(UNROLL);
    let unrolled = run(&Dim::ZERO..&unrolled_steps, UNROLL, initial)?;
    let remainder = run(&unrolled_steps..&steps, 1, &unrolled.states)?;
    let outputs = builder.concat(&[unrolled.output, remainder.output], 0);
    Ok(Recurrence {
        output: directed(axes::regroup(outputs, 0..1, &[steps])),
        states: remainder.states,
    })
}

/// Gate number `index` of `gates`, which lie side by side along the last axis.
pub fn gate<'g>(gates: Expr<'g>, index: usize, hidden_size: &Dim) -> Expr<'g> {
    part(
        gates,
        gates.last_axis(),
        &(hidden_size * &index.into()),
        hidden_size,
    )
}

/// A gate of an LSTM, before its activation.
#[derive(Clone, Copy)]
pub struct LstmGate<'g> {
    /// The projections of the input and of the hidden state, plus the biases.
    pub sum: Expr<'g>,
    /// The weights with which the gate also reads the cell state.
    pub peephole: Option<Expr<'g>>,
}

/// One time step of an LSTM.
pub struct LstmCell<'a, 'g> {
    /// The input gate.
    pub input: LstmGate<'g>,
    /// The forget gate. Without one, it is coupled: 1 minus the input gate.
    pub forget: Option<LstmGate<'g>>,
    /// The output gate.
    pub output: LstmGate<'g>,
    /// The candidate for the cell state, after its activation.
    pub candidate: Expr<'g>,
    /// The activation of the three gates, usually the sigmoid.
    pub gate_activation: &'a dyn Fn(Expr<'g>) -> Expr<'g>,
    /// The activation between the cell state and the hidden state, usually tanh.
    pub cell_activation: &'a dyn Fn(Expr<'g>) -> Expr<'g>,
}

impl<'g> LstmCell<'_, 'g> {
    /// The next hidden state and the next cell state, from the previous `cell` state.
    pub fn next_states(&self, cell: Expr<'g>) -> Vec<Expr<'g>> {
        let input = self.activate(self.input, cell);
        let forget = match self.forget {
            Some(forget) => self.activate(forget, cell),
            None => input.scalar(1.0) - input,
        };
        let cell = forget * cell + input * self.candidate;
        let hidden = self.activate(self.output, cell) * (self.cell_activation)(cell);
        vec![hidden, cell]
    }

    fn activate(&self, gate: LstmGate<'g>, cell: Expr<'g>) -> Expr<'g> {
        (self.gate_activation)(match gate.peephole {
            Some(peephole) => gate.sum + peephole * cell,
            None => gate.sum,
        })
    }
}
