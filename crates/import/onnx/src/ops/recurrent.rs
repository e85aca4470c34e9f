//! RNN, GRU and LSTM. One matmul projects the inputs of all time steps, and a loop then computes
//! only the recurrence.

use schwann_decompose::recurrent::{LstmCell, LstmGate, Recurrence, gate, scan};
use schwann_decompose::region::Region;
use schwann_ir::ops::{Comparison, UnaryFn};
use schwann_ir::{DType, Dim, Expr};

use super::math::is_negative;
use super::multi_head::shape_of;
use super::slice::part;
use super::{activation, widen};
use crate::error::{Outcome, ensure};
use crate::node::Node;
use crate::proto::AttributeType;

// The inputs of all three operators.
const X: usize = 0;
const INPUT_WEIGHTS: usize = 1;
const RECURRENT_WEIGHTS: usize = 2;
const BIASES: usize = 3;
const LENGTHS: usize = 4;
/// The initial hidden state, which in an LSTM the initial cell state follows.
const INITIAL_STATES: usize = 5;
const PEEPHOLES: usize = 7;

#[derive(Clone, Copy)]
enum Cell {
    Rnn,
    Gru { linear_before_reset: bool },
    Lstm { couples_input_and_forget: bool },
}

impl Cell {
    fn gate_count(self) -> usize {
        match self {
            Self::Rnn => 1,
            Self::Gru { .. } => 3,
            Self::Lstm { .. } => 4,
        }
    }

    fn state_count(self) -> usize {
        match self {
            Self::Rnn | Self::Gru { .. } => 1,
            Self::Lstm { .. } => 2,
        }
    }

    fn default_activations(self) -> &'static [&'static str] {
        match self {
            Self::Rnn => &["tanh"],
            Self::Gru { .. } => &["sigmoid", "tanh"],
            Self::Lstm { .. } => &["sigmoid", "tanh", "tanh"],
        }
    }
}

pub fn rnn<'g>(node: &Node<'_, 'g>) -> Outcome<Vec<Expr<'g>>> {
    lower_layer(node, Cell::Rnn)
}

pub fn gru<'g>(node: &Node<'_, 'g>) -> Outcome<Vec<Expr<'g>>> {
    let linear_before_reset = node.flag("linear_before_reset", false)?;
    lower_layer(
        node,
        Cell::Gru {
            linear_before_reset,
        },
    )
}

pub fn lstm<'g>(node: &Node<'_, 'g>) -> Outcome<Vec<Expr<'g>>> {
    let couples_input_and_forget = node.flag("input_forget", false)?;
    lower_layer(
        node,
        Cell::Lstm {
            couples_input_and_forget,
        },
    )
}

/// The hidden states of all time steps, and then the final states.
fn lower_layer<'g>(node: &Node<'_, 'g>, cell: Cell) -> Outcome<Vec<Expr<'g>>> {
    let directions = read_directions(node, cell)?;
    let layer = Layer::new(node, cell, directions.len())?;
    let mut outputs = Vec::new();
    let mut final_states = vec![Vec::new(); cell.state_count()];
    for direction in &directions {
        let scanned = layer.run(direction)?;
        outputs.push(scanned.output.unsqueeze(1));
        for (parts, state) in final_states.iter_mut().zip(scanned.states) {
            parts.push(layer.zeroed_if_empty(state).unsqueeze(0));
        }
    }
    let mut results = vec![layer.concat_directions(&outputs, 1)];
    for parts in &final_states {
        results.push(layer.concat_directions(parts, 0));
    }
    Ok(results)
}

/// One of the one or two passes of a layer over its sequence.
struct Direction {
    /// Its entry along the first axis of the weights and the states.
    index: usize,
    reverse: bool,
    activations: Vec<Activation>,
}

fn read_directions(node: &Node<'_, '_>, cell: Cell) -> Outcome<Vec<Direction>> {
    let choices: [(_, &[bool]); 3] = [
        ("forward", &[false]),
        ("reverse", &[true]),
        ("bidirectional", &[false, true]),
    ];
    let are_reversed = node.choice("direction", &choices)?;
    let defaults = cell.default_activations();
    let activations = read_activations(node, defaults, are_reversed.len())?;
    let mut directions = Vec::new();
    for (&reverse, activations) in are_reversed.iter().zip(activations.chunks(defaults.len())) {
        directions.push(Direction {
            index: directions.len(),
            reverse,
            activations: activations.to_vec(),
        });
    }
    Ok(directions)
}

/// What the directions of a layer share.
struct Layer<'a, 'n, 'g> {
    node: &'a Node<'n, 'g>,
    cell: Cell,
    direction_count: usize,
    clip: Option<f64>,
    is_batch_first: bool,
    /// The element type of the node's input and outputs.
    dtype: DType,
    /// The input, as `[time, batch, input size]`.
    x: Expr<'g>,
    hidden_size: Dim,
    /// `[batch, 1]`: the length of each sequence, if the sequences are padded.
    lengths: Option<Expr<'g>>,
    /// `[time, batch, 1]`: whether a time step lies within `lengths`.
    is_active: Option<Expr<'g>>,
}

/// The weights that the cell of one direction reads in every time step.
struct CellWeights<'g> {
    recurrent: Expr<'g>,
    /// The recurrent bias of a GRU's candidate, if the reset gate scales it.
    candidate_bias: Option<Expr<'g>>,
    peepholes: Option<Expr<'g>>,
}

impl<'g> CellWeights<'g> {
    fn capture<'r>(&self, region: &Region<'r, 'g>) -> CellWeights<'r> {
        CellWeights {
            recurrent: region.capture("weights", self.recurrent),
            candidate_bias: self.candidate_bias.map(|bias| region.capture("bias", bias)),
            peepholes: self
                .peepholes
                .map(|peepholes| region.capture("peepholes", peepholes)),
        }
    }
}

impl<'a, 'n, 'g> Layer<'a, 'n, 'g> {
    fn new(node: &'a Node<'n, 'g>, cell: Cell, direction_count: usize) -> Outcome<Self> {
        let clip = node.optional_float("clip")?;
        let is_batch_first = node.flag("layout", false)?;
        let input = node.input(X)?;
        let mut x = widen(input);
        if is_batch_first {
            x = x.move_axis(1, 0);
        }
        let [steps, batch, _] = shape_of(x)?;
        let [_, _, stored_size] = shape_of(node.input(RECURRENT_WEIGHTS)?)?;
        let hidden_size = node
            .optional_int("hidden_size")?
            .map_or(stored_size, Dim::from);
        let lengths = node
            .optional_input(LENGTHS)
            .map(|lengths| lengths.cast(DType::I64).reshape(&[batch, Dim::ONE]));
        let times = node
            .builder
            .iota(&steps)
            .reshape(&[steps, Dim::ONE, Dim::ONE]);
        Ok(Self {
            node,
            cell,
            direction_count,
            clip,
            is_batch_first,
            dtype: input.dtype(),
            x,
            hidden_size,
            lengths,
            is_active: lengths.map(|lengths| times.compare(Comparison::Less, lengths)),
        })
    }

    fn run(&self, direction: &Direction) -> Outcome<Recurrence<'g>> {
        let (projected, weights) = self.project(direction)?;
        let initial = self.initial_states(direction);
        let mut inputs = vec![projected];
        inputs.extend(self.is_active);
        let symbols = &self.node.scope.shared.symbols;
        scan(
            symbols,
            &inputs,
            direction.reverse,
            &initial,
            |region, inputs, previous| {
                let step = TimeStep {
                    projected: inputs[0],
                    weights: weights.capture(region),
                    hidden_size: &self.hidden_size,
                    activations: &direction.activations,
                    clip: self.clip,
                };
                let mut states = step.next_states(self.cell, previous);
                let mut output = states[0];
                // Past the end of its sequence, a row outputs zeros and keeps its states.
                if let Some(is_active) = inputs.get(1) {
                    output = is_active.select(output, output.scalar(0.0));
                    for (next, &old) in states.iter_mut().zip(previous) {
                        *next = is_active.select(*next, old);
                    }
                }
                Recurrence { output, states }
            },
        )
    }

    /// The input's projection onto all gates for all time steps, with every bias that can be added
    /// ahead of the loop; and the weights that the loop still needs.
    fn project(&self, direction: &Direction) -> Outcome<(Expr<'g>, CellWeights<'g>)> {
        let node = self.node;
        let hidden = &self.hidden_size;
        let rows = hidden * &self.cell.gate_count().into();
        let input_weights = self.select(
            direction,
            node.input(INPUT_WEIGHTS)?,
            &[rows.clone(), self.x.dim(2)],
        );
        let mut weights = CellWeights {
            recurrent: self.select(
                direction,
                node.input(RECURRENT_WEIGHTS)?,
                &[rows.clone(), hidden.clone()],
            ),
            candidate_bias: None,
            peepholes: None,
        };
        let mut projected = self.x.matmul(input_weights.transpose_matrix());
        if let Some(biases) = node.optional_input(BIASES) {
            let biases = self.select(direction, biases, &[&rows + &rows]);
            let mut recurrent_bias = part(biases, 0, &rows, &rows);
            if let Cell::Gru {
                linear_before_reset: true,
            } = self.cell
            {
                let gate_rows = hidden + hidden;
                weights.candidate_bias = Some(part(recurrent_bias, 0, &gate_rows, hidden));
                let gate_biases = part(recurrent_bias, 0, &Dim::ZERO, &gate_rows);
                recurrent_bias = gate_biases.pad(&[Dim::ZERO], std::slice::from_ref(hidden), 0.0);
            }
            projected = projected + (part(biases, 0, &Dim::ZERO, &rows) + recurrent_bias);
        }
        if let Cell::Lstm { .. } = self.cell
            && let Some(peepholes) = node.optional_input(PEEPHOLES)
        {
            weights.peepholes = Some(self.select(direction, peepholes, &[&rows - hidden]));
        }
        Ok((projected, weights))
    }

    fn initial_states(&self, direction: &Direction) -> Vec<Expr<'g>> {
        let shape = [self.x.dim(1), self.hidden_size.clone()];
        let mut states = Vec::new();
        for state in 0..self.cell.state_count() {
            states.push(match self.node.optional_input(INITIAL_STATES + state) {
                Some(given) if self.is_batch_first => {
                    self.select(direction, given.move_axis(1, 0), &shape)
                }
                Some(given) => self.select(direction, given, &shape),
                None => self.x.scalar(0.0).broadcast(&shape),
            });
        }
        states
    }

    /// The entry for `direction` of `all`, which is `[directions, shape..]`.
    fn select(&self, direction: &Direction, all: Expr<'g>, shape: &[Dim]) -> Expr<'g> {
        let all = widen(all).broadcast(&[&[self.direction_count.into()], shape].concat());
        part(all, 0, &direction.index.into(), &Dim::ONE).reshape(shape)
    }

    /// As in ONNX Runtime, an empty sequence ends in zeros, not in its initial state.
    fn zeroed_if_empty(&self, state: Expr<'g>) -> Expr<'g> {
        match self.lengths {
            Some(lengths) => lengths.cast(DType::Bool).select(state, state.scalar(0.0)),
            None => state,
        }
    }

    /// An output of the node, from one part for each direction. The batch axis follows `axis`.
    fn concat_directions(&self, parts: &[Expr<'g>], axis: usize) -> Expr<'g> {
        let all = match *parts {
            [only] => only,
            _ => self.node.builder.concat(parts, axis),
        };
        let all = all.cast(self.dtype);
        if self.is_batch_first {
            all.move_axis(axis + 1, 0)
        } else {
            all
        }
    }
}

/// One time step of one direction.
struct TimeStep<'a, 'r> {
    /// The input's projection onto all gates, with the biases.
    projected: Expr<'r>,
    weights: CellWeights<'r>,
    hidden_size: &'a Dim,
    activations: &'a [Activation],
    clip: Option<f64>,
}

impl<'r> TimeStep<'_, 'r> {
    fn next_states(&self, cell: Cell, states: &[Expr<'r>]) -> Vec<Expr<'r>> {
        match cell {
            Cell::Rnn => {
                vec![self.activate(0, self.projected + self.project_hidden(states[0], 0, 1))]
            }
            Cell::Gru {
                linear_before_reset,
            } => vec![self.gru(states[0], linear_before_reset)],
            Cell::Lstm {
                couples_input_and_forget,
            } => self.lstm(states[0], states[1], couples_input_and_forget),
        }
    }

    /// The gates are stored in the order update, reset, candidate.
    fn gru(&self, hidden: Expr<'r>, linear_before_reset: bool) -> Expr<'r> {
        let size = self.hidden_size;
        let recurrent = self.project_hidden(hidden, 0, if linear_before_reset { 3 } else { 2 });
        let update = self.activate(0, gate(self.projected, 0, size) + gate(recurrent, 0, size));
        let reset = self.activate(0, gate(self.projected, 1, size) + gate(recurrent, 1, size));
        let after_reset = if linear_before_reset {
            let mut sum = gate(recurrent, 2, size);
            if let Some(bias) = self.weights.candidate_bias {
                sum = sum + bias;
            }
            reset * sum
        } else {
            self.project_hidden(reset * hidden, 2, 1)
        };
        let candidate = self.activate(1, gate(self.projected, 2, size) + after_reset);
        (update.scalar(1.0) - update) * candidate + update * hidden
    }

    /// The gates are stored in the order input, output, forget, candidate.
    fn lstm(
        &self,
        hidden: Expr<'r>,
        cell: Expr<'r>,
        couples_input_and_forget: bool,
    ) -> Vec<Expr<'r>> {
        let size = self.hidden_size;
        let sums = self.projected + self.project_hidden(hidden, 0, 4);
        let lstm_gate = |index| LstmGate {
            sum: gate(sums, index, size),
            peephole: self.weights.peepholes.map(|all| gate(all, index, size)),
        };
        let lstm = LstmCell {
            input: lstm_gate(0),
            output: lstm_gate(1),
            forget: (!couples_input_and_forget).then(|| lstm_gate(2)),
            candidate: self.activate(1, gate(sums, 3, size)),
            gate_activation: &|x| self.activate(0, x),
            cell_activation: &|x| self.activations[2].apply(x),
        };
        lstm.next_states(cell)
    }

    /// The projection of `hidden` onto `count` gates from `first`.
    fn project_hidden(&self, hidden: Expr<'r>, first: usize, count: usize) -> Expr<'r> {
        let start = self.hidden_size * &first.into();
        let len = self.hidden_size * &count.into();
        hidden.matmul(part(self.weights.recurrent, 0, &start, &len).transpose_matrix())
    }

    /// Clips `x`, and applies activation number `index`.
    fn activate(&self, index: usize, mut x: Expr<'r>) -> Expr<'r> {
        if let Some(clip) = self.clip {
            x = x.max(x.scalar(-clip)).min(x.scalar(clip));
        }
        self.activations[index].apply(x)
    }
}

#[derive(Clone, Copy)]
enum Activation {
    Relu,
    Tanh,
    Sigmoid,
    Softsign,
    Softplus,
    Affine { alpha: f64, beta: f64 },
    ScaledTanh { alpha: f64, beta: f64 },
    HardSigmoid { alpha: f64, beta: f64 },
    LeakyRelu { alpha: f64 },
    Elu { alpha: f64 },
    ThresholdedRelu { alpha: f64 },
}

impl Activation {
    fn apply(self, x: Expr<'_>) -> Expr<'_> {
        match self {
            Self::Relu => x.max(x.scalar(0.0)),
            Self::Tanh => x.unary(UnaryFn::Tanh),
            Self::Sigmoid => x.unary(UnaryFn::Sigmoid),
            Self::Softsign => x / (x.unary(UnaryFn::Abs) + 1.0),
            Self::Softplus => activation::softplus(x),
            Self::Affine { alpha, beta } => x * alpha + beta,
            Self::ScaledTanh { alpha, beta } => (x * beta).unary(UnaryFn::Tanh) * alpha,
            Self::HardSigmoid { alpha, beta } => activation::ramp(x, alpha, beta),
            Self::LeakyRelu { alpha } => is_negative(x).select(x * alpha, x),
            Self::Elu { alpha } => activation::exponential_linear(x, alpha, 1.0),
            Self::ThresholdedRelu { alpha } => x
                .scalar(alpha)
                .compare(Comparison::Less, x)
                .select(x, x.scalar(0.0)),
        }
    }
}

/// The activations of all directions. Only an activation that has an alpha or a beta takes the next
/// entry of that list.
fn read_activations(
    node: &Node<'_, '_>,
    defaults: &[&str],
    directions: usize,
) -> Outcome<Vec<Activation>> {
    let names: Vec<String> = match node.attribute("activations", AttributeType::Strings)? {
        Some(list) => list
            .strings
            .iter()
            .map(|name| String::from_utf8_lossy(name).to_lowercase())
            .collect(),
        None => defaults
            .repeat(directions)
            .into_iter()
            .map(String::from)
            .collect(),
    };
    let count = defaults.len() * directions;
    ensure!(names.len() >= count, "expected {count} activations");
    let mut alphas = node.floats("activation_alpha")?.unwrap_or_default().iter();
    let mut betas = node.floats("activation_beta")?.unwrap_or_default().iter();
    let mut alpha = |default: f32| f64::from(alphas.next().copied().unwrap_or(default));
    let mut beta = |default: f32| f64::from(betas.next().copied().unwrap_or(default));
    let mut activations = Vec::new();
    for name in names {
        activations.push(match name.as_str() {
            "relu" => Activation::Relu,
            "tanh" => Activation::Tanh,
            "sigmoid" => Activation::Sigmoid,
            "softsign" => Activation::Softsign,
            "softplus" => Activation::Softplus,
            "affine" => Activation::Affine {
                alpha: alpha(1.0),
                beta: beta(0.0),
            },
            "scaledtanh" => Activation::ScaledTanh {
                alpha: alpha(1.0),
                beta: beta(1.0),
            },
            "hardsigmoid" => Activation::HardSigmoid {
                alpha: alpha(0.2),
                beta: beta(0.5),
            },
            "leakyrelu" => Activation::LeakyRelu { alpha: alpha(0.01) },
            "elu" => Activation::Elu { alpha: alpha(1.0) },
            "thresholdedrelu" => Activation::ThresholdedRelu { alpha: alpha(1.0) },
            _ => return Err(format!("activation `{name}` is not supported")),
        });
    }
    Ok(activations)
}
