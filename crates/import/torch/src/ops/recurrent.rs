//! `nn.RNN`, `nn.GRU` and `nn.LSTM`, which the capture keeps whole as one operator of its own. One
//! matmul projects the inputs of all time steps, and a loop then computes only the recurrence.

use schwann_decompose::recurrent::{LstmCell, LstmGate, Recurrence, gate, scan};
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
    biases: Option<Biases<'g>>,
    /// Projects the hidden state of an LSTM to `proj_size`.
    projection: Option<Expr<'g>>,
}

struct Biases<'g> {
    input: Expr<'g>,
    hidden: Expr<'g>,
}

/// The input is `[time, batch, input size]`, and each state `[layers * directions, batch, size]`.
/// The results are the outputs of the last layer, and the final states.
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
    let weights_per_direction = weights.len().checked_div(count).unwrap_or(0);
    let without_projection = if has_biases { 4 } else { 2 };
    ensure!(
        weights_per_direction >= without_projection && count.is_multiple_of(directions),
        "it lacks weights"
    );

    let mut outputs = Vec::new();
    let mut finals = vec![Vec::new(); states.len()];
    for (index, tensors) in weights.chunks_exact(weights_per_direction).enumerate() {
        let biases = has_biases.then(|| Biases {
            input: tensors[2],
            hidden: tensors[3],
        });
        let weights = Weights {
            input: tensors[0],
            hidden: tensors[1],
            biases,
            projection: tensors.get(without_projection).copied(),
        };
        let initial: Vec<Expr> = states
            .iter()
            .map(|&all| axes::merge(part(all, 0, &index.into(), &Dim::ONE), 0..2))
            .collect();
        let reverse = index % directions == 1;
        let scanned = run_direction(call, cell, &weights, x, &initial, reverse)?;
        for (all, state) in finals.iter_mut().zip(scanned.states) {
            all.push(state.unsqueeze(0));
        }
        outputs.push(scanned.output);
        if outputs.len() == directions {
            x = concat(&std::mem::take(&mut outputs), 2);
        }
    }
    Ok([x]
        .into_iter()
        .chain(finals.iter().map(|states| concat(states, 0)))
        .collect())
}

fn concat<'g>(parts: &[Expr<'g>], axis: usize) -> Expr<'g> {
    if let [only] = *parts {
        only
    } else {
        parts[0].builder().concat(parts, axis)
    }
}

/// Scans one direction of one layer over the time steps of `x`.
fn run_direction<'g>(
    call: &Call<'_, 'g>,
    cell: Cell,
    weights: &Weights<'g>,
    x: Expr<'g>,
    initial: &[Expr<'g>],
    reverse: bool,
) -> Outcome<Recurrence<'g>> {
    let mut projected = x.matmul(weights.input.transpose_matrix());
    let mut hidden_bias = None;
    match weights.biases {
        // A GRU's reset gate scales the hidden bias too, so that bias cannot be added ahead.
        Some(Biases { input, hidden }) if cell == Cell::Gru => {
            projected = projected + input;
            hidden_bias = Some(hidden);
        }
        Some(Biases { input, hidden }) => projected = projected + (input + hidden),
        None => {}
    }
    scan(
        call.symbols(),
        &[projected],
        reverse,
        initial,
        |region, inputs, states| {
            let recurrent =
                states[0].matmul(region.capture("weights", weights.hidden).transpose_matrix());
            let recurrent =
                hidden_bias.map_or(recurrent, |bias| recurrent + region.capture("bias", bias));
            let mut carried = next_states(cell, inputs[0], recurrent, states);
            if let Some(projection) = weights.projection {
                carried[0] =
                    carried[0].matmul(region.capture("projection", projection).transpose_matrix());
            }
            Recurrence {
                output: carried[0],
                states: carried,
            }
        },
    )
}

/// The next states, from the projections of the input and of the hidden state onto all gates.
fn next_states<'r>(
    cell: Cell,
    input: Expr<'r>,
    recurrent: Expr<'r>,
    states: &[Expr<'r>],
) -> Vec<Expr<'r>> {
    let size = states[states.len() - 1].dim(1);
    let sigmoid = |x: Expr<'r>| x.unary(UnaryFn::Sigmoid);
    let tanh = |x: Expr<'r>| x.unary(UnaryFn::Tanh);
    match cell {
        Cell::Tanh => vec![tanh(input + recurrent)],
        Cell::Relu => vec![(input + recurrent).max(input.scalar(0.0))],
        Cell::Gru => {
            let reset = sigmoid(gate(input, 0, &size) + gate(recurrent, 0, &size));
            let update = sigmoid(gate(input, 1, &size) + gate(recurrent, 1, &size));
            let candidate = tanh(gate(input, 2, &size) + reset * gate(recurrent, 2, &size));
            vec![candidate + update * (states[0] - candidate)]
        }
        Cell::Lstm => {
            let sums = input + recurrent;
            let lstm_gate = |index| LstmGate {
                sum: gate(sums, index, &size),
                peephole: None,
            };
            let lstm = LstmCell {
                input: lstm_gate(0),
                forget: Some(lstm_gate(1)),
                candidate: tanh(gate(sums, 2, &size)),
                output: lstm_gate(3),
                gate_activation: &sigmoid,
                cell_activation: &tanh,
            };
            lstm.next_states(states[1])
        }
    }
}
