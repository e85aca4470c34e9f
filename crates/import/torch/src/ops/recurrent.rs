//! `nn.RNN`, `nn.GRU` and `nn.LSTM`, which the capture keeps whole as one operator of its own. The
//! inputs of all steps are projected by one product; a loop then does only what recurs.

use schwann_decompose::recur::recur;
use schwann_decompose::slice::part;
use schwann_decompose::{Outcome, axes, ensure};
use schwann_ir::ops::UnaryFn;
use schwann_ir::{Dim, Expr};

use crate::call::Call;

#[derive(Clone, Copy, PartialEq)]
enum Cell {
    Tanh,
    Relu,
    Gru,
    Lstm,
}

/// The weights of one direction of one layer.
struct Weights<'g> {
    input: Expr<'g>,
    hidden: Expr<'g>,
    /// For the input and for the hidden state.
    biases: Option<[Expr<'g>; 2]>,
    /// Narrows the hidden state of an LSTM.
    projection: Option<Expr<'g>>,
}

/// The input is `[steps, batch, width]`, and each state `[layers * directions, batch, size]`. The
/// results are the outputs of the last layer, and the final states.
pub fn layers<'g>(call: &Call<'_, 'g>) -> Outcome<Vec<Expr<'g>>> {
    let cells = [
        ("rnn_tanh", Cell::Tanh),
        ("rnn_relu", Cell::Relu),
        ("gru", Cell::Gru),
        ("lstm", Cell::Lstm),
    ];
    let cell = call.choice("cell", &cells)?;
    let has_biases = call.flag("has_biases");
    let widened = |name| -> Outcome<Vec<_>> {
        Ok(call
            .tensors(name)?
            .iter()
            .map(|x| x.cast(call.arithmetic()))
            .collect())
    };
    let mut x = call.operand("input")?;
    let states = widened("states")?;
    let weights = widened("weights")?;
    ensure!(
        states.len() == 1 + usize::from(cell == Cell::Lstm),
        "it cannot have {} states",
        states.len()
    );
    let count = states[0].dim(0).as_size().unwrap_or(0);
    let directions = 1 + usize::from(call.flag("bidirectional"));
    let each = weights.len().checked_div(count).unwrap_or(0);
    let least = if has_biases { 4 } else { 2 };
    ensure!(
        each >= least && count.is_multiple_of(directions),
        "it lacks weights"
    );

    let mut outputs = Vec::new();
    let mut finals = vec![Vec::new(); states.len()];
    for (index, own) in weights.chunks_exact(each).enumerate() {
        let biases = has_biases.then(|| [own[2], own[3]]);
        let weights = Weights {
            input: own[0],
            hidden: own[1],
            biases,
            projection: own.get(least).copied(),
        };
        let initial = states
            .iter()
            .map(|&all| axes::merge(part(all, 0, &index.into(), &Dim::ONE), 0..2));
        let (output, last) = sweep(
            call,
            cell,
            &weights,
            x,
            &initial.collect::<Vec<_>>(),
            index % directions == 1,
        )?;
        for (all, state) in finals.iter_mut().zip(last) {
            all.push(state.unsqueeze(0));
        }
        outputs.push(output);
        if outputs.len() == directions {
            x = join(&std::mem::take(&mut outputs), 2);
        }
    }
    Ok([x]
        .into_iter()
        .chain(finals.iter().map(|states| join(states, 0)))
        .collect())
}

fn join<'g>(parts: &[Expr<'g>], axis: usize) -> Expr<'g> {
    if let [only] = *parts {
        only
    } else {
        parts[0].builder().concat(parts, axis)
    }
}

/// The hidden state after each step of `x`, and the last states.
fn sweep<'g>(
    call: &Call<'_, 'g>,
    cell: Cell,
    weights: &Weights<'g>,
    x: Expr<'g>,
    initial: &[Expr<'g>],
    goes_back: bool,
) -> Outcome<(Expr<'g>, Vec<Expr<'g>>)> {
    let mut projected = x.matmul(weights.input.transpose_matrix());
    let mut hidden_bias = None;
    match weights.biases {
        // A GRU resets its hidden state together with the bias.
        Some([input, hidden]) if cell == Cell::Gru => {
            projected = projected + input;
            hidden_bias = Some(hidden);
        }
        Some([input, hidden]) => projected = projected + (input + hidden),
        None => {}
    }
    recur(
        call.symbols(),
        &[projected],
        goes_back,
        initial,
        |region, inputs, states| {
            let recurrent =
                states[0].matmul(region.capture("weights", weights.hidden).transpose_matrix());
            let recurrent =
                hidden_bias.map_or(recurrent, |bias| recurrent + region.capture("bias", bias));
            let mut carried = step(cell, inputs[0], recurrent, states);
            if let Some(projection) = weights.projection {
                carried[0] =
                    carried[0].matmul(region.capture("projection", projection).transpose_matrix());
            }
            (carried[0], carried)
        },
    )
}

/// The next states, from the shares that the input and the hidden state have in all gates.
fn step<'r>(
    cell: Cell,
    input: Expr<'r>,
    recurrent: Expr<'r>,
    states: &[Expr<'r>],
) -> Vec<Expr<'r>> {
    let size = states[states.len() - 1].dim(1);
    let gate = |all: Expr<'r>, at: usize| part(all, 1, &(&size * &at.into()), &size);
    match cell {
        Cell::Tanh => vec![(input + recurrent).unary(UnaryFn::Tanh)],
        Cell::Relu => vec![(input + recurrent).max(input.scalar(0.0))],
        Cell::Gru => {
            let [reset, update] =
                [0, 1].map(|at| (gate(input, at) + gate(recurrent, at)).unary(UnaryFn::Sigmoid));
            let candidate = (gate(input, 2) + reset * gate(recurrent, 2)).unary(UnaryFn::Tanh);
            vec![candidate + update * (states[0] - candidate)]
        }
        Cell::Lstm => {
            let [admit, keep, show] =
                [0, 1, 3].map(|at| gate(input + recurrent, at).unary(UnaryFn::Sigmoid));
            let memory = keep * states[1] + admit * gate(input + recurrent, 2).unary(UnaryFn::Tanh);
            vec![show * memory.unary(UnaryFn::Tanh), memory]
        }
    }
}
