//! RNN, GRU and LSTM. The inputs of all steps are projected by one product; a loop then does only
//! what recurs.

use schwann_decompose::recur::recur;
use schwann_ir::ops::{Comparison, UnaryFn};
use schwann_ir::{DType, Dim, Expr};

use super::heads::shape_of;
use super::math::is_negative;
use super::slice::part;
use super::{activation, widen};
use crate::error::{Outcome, ensure};
use crate::node::Node;
use crate::proto::AttributeType;

#[derive(Clone, Copy)]
enum Cell {
    Plain,
    Gru { linear_before_reset: bool },
    Lstm { couples_input_and_forget: bool },
}

pub fn rnn<'g>(node: &Node<'_, 'g>) -> Outcome<Vec<Expr<'g>>> {
    layer(node, Cell::Plain)
}

pub fn gru<'g>(node: &Node<'_, 'g>) -> Outcome<Vec<Expr<'g>>> {
    layer(
        node,
        Cell::Gru {
            linear_before_reset: node.flag("linear_before_reset", false)?,
        },
    )
}

pub fn lstm<'g>(node: &Node<'_, 'g>) -> Outcome<Vec<Expr<'g>>> {
    layer(
        node,
        Cell::Lstm {
            couples_input_and_forget: node.flag("input_forget", false)?,
        },
    )
}

/// A function of a gate, with its two parameters.
#[derive(Clone, Copy)]
struct Activation {
    function: for<'g> fn(Expr<'g>, f64, f64) -> Expr<'g>,
    alpha: f64,
    beta: f64,
}

impl Activation {
    fn apply(self, x: Expr<'_>) -> Expr<'_> {
        (self.function)(x, self.alpha, self.beta)
    }
}

/// The activations of all directions. Only those that have a parameter take the next entry of its
/// list.
fn activations(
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
    ensure!(
        names.len() >= defaults.len() * directions,
        "expected {} activations",
        defaults.len() * directions
    );
    let list = |name| -> Outcome<_> {
        Ok(node
            .attribute(name, AttributeType::Floats)?
            .into_iter()
            .flat_map(|list| &list.floats)
            .copied())
    };
    let mut alphas = list("activation_alpha")?;
    let mut betas = list("activation_beta")?;
    let activation = |name: &String| {
        let (function, alpha, beta): (for<'g> fn(Expr<'g>, f64, f64) -> Expr<'g>, _, _) =
            match name.as_str() {
                "relu" => (|x, _, _| x.max(x.scalar(0.0)), None, None),
                "tanh" => (|x, _, _| x.unary(UnaryFn::Tanh), None, None),
                "sigmoid" => (|x, _, _| x.unary(UnaryFn::Sigmoid), None, None),
                "softsign" => (|x, _, _| x / (x.unary(UnaryFn::Abs) + 1.0), None, None),
                "softplus" => (|x, _, _| activation::softplus(x), None, None),
                "affine" => (|x, alpha, beta| x * alpha + beta, Some(1.0), Some(0.0)),
                "scaledtanh" => (
                    |x, alpha, beta| (x * beta).unary(UnaryFn::Tanh) * alpha,
                    Some(1.0),
                    Some(1.0),
                ),
                "hardsigmoid" => (activation::ramp, Some(0.2), Some(0.5)),
                "leakyrelu" => (
                    |x, alpha, _| is_negative(x).select(x * alpha, x),
                    Some(0.01),
                    None,
                ),
                "elu" => (
                    |x, alpha, _| activation::exponential_linear(x, alpha, 1.0),
                    Some(1.0),
                    None,
                ),
                "thresholdedrelu" => (
                    |x, alpha, _| {
                        x.scalar(alpha)
                            .compare(Comparison::Less, x)
                            .select(x, x.scalar(0.0))
                    },
                    Some(1.0),
                    None,
                ),
                _ => return Err(format!("activation `{name}` is not supported")),
            };
        let alpha = alpha
            .map_or(0.0, |default| alphas.next().unwrap_or(default))
            .into();
        let beta = beta
            .map_or(0.0, |default| betas.next().unwrap_or(default))
            .into();
        Ok(Activation {
            function,
            alpha,
            beta,
        })
    };
    names.iter().map(activation).collect()
}

fn layer<'g>(node: &Node<'_, 'g>, cell: Cell) -> Outcome<Vec<Expr<'g>>> {
    let (gates, state_count, defaults): (usize, usize, &[&str]) = match cell {
        Cell::Plain => (1, 1, &["tanh"]),
        Cell::Gru { .. } => (3, 1, &["sigmoid", "tanh"]),
        Cell::Lstm { .. } => (4, 2, &["sigmoid", "tanh", "tanh"]),
    };
    // Whether each goes back.
    let choices: [(_, &[bool]); 3] = [
        ("forward", &[false]),
        ("reverse", &[true]),
        ("bidirectional", &[false, true]),
    ];
    let directions = node.choice("direction", &choices)?;
    let activations = activations(node, defaults, directions.len())?;
    let clip = node.optional_float("clip")?;
    let is_batch_first = node.flag("layout", false)?;
    let swap_batch = |x: Expr<'g>| if is_batch_first { x.move_axis(1, 0) } else { x };

    let dtype = node.input(0)?.dtype();
    let x = swap_batch(widen(node.input(0)?));
    let [steps, batch, width] = shape_of(x)?;
    let [_, _, stored_hidden] = shape_of(node.input(2)?)?;
    let hidden = node
        .optional_int("hidden_size")?
        .map_or(stored_hidden, Dim::from);
    let rows = &hidden * &gates.into();
    let lengths = node
        .optional_input(4)
        .map(|lengths| lengths.cast(DType::I64).reshape(&[batch.clone(), Dim::ONE]));
    let times = node
        .builder
        .iota(&steps)
        .reshape(&[steps, Dim::ONE, Dim::ONE]);
    let is_active = lengths.map(|lengths| times.compare(Comparison::Less, lengths));

    let mut results = vec![Vec::new(); 1 + state_count];
    for (index, (&goes_back, activations)) in directions
        .iter()
        .zip(activations.chunks(defaults.len()))
        .enumerate()
    {
        let own = |all: Expr<'g>, shape: &[Dim]| {
            let all = widen(all).broadcast(&[&[directions.len().into()], shape].concat());
            part(all, 0, &index.into(), &Dim::ONE).reshape(shape)
        };
        let input_weights = own(node.input(1)?, &[rows.clone(), width.clone()]);
        let weights = own(node.input(2)?, &[rows.clone(), hidden.clone()]);
        let mut projected = x.matmul(input_weights.transpose_matrix());
        // What a cell needs besides its weights: the bias that a GRU resets, or the peepholes of an
        // LSTM.
        let mut extra = None;
        if let Some(biases) = node
            .optional_input(3)
            .map(|biases| own(biases, &[&rows + &rows]))
        {
            let mut recurrent = part(biases, 0, &rows, &rows);
            if let Cell::Gru {
                linear_before_reset: true,
            } = cell
            {
                let gated = &hidden + &hidden;
                extra = Some(part(recurrent, 0, &gated, &hidden));
                recurrent = part(recurrent, 0, &Dim::ZERO, &gated).pad(
                    &[Dim::ZERO],
                    std::slice::from_ref(&hidden),
                    0.0,
                );
            }
            projected = projected + (part(biases, 0, &Dim::ZERO, &rows) + recurrent);
        }
        if let Cell::Lstm { .. } = cell {
            extra = node
                .optional_input(7)
                .map(|peepholes| own(peepholes, &[&rows - &hidden]));
        }
        let state_shape = [batch.clone(), hidden.clone()];
        let initial = (0..state_count).map(|state| match node.optional_input(5 + state) {
            Some(given) => own(swap_batch(given), &state_shape),
            None => x.scalar(0.0).broadcast(&state_shape),
        });
        let initial: Vec<Expr> = initial.collect();

        let inputs: Vec<Expr> = [projected].into_iter().chain(is_active).collect();
        let (outputs, last) = recur(
            &node.scope.shared.symbols,
            &inputs,
            goes_back,
            &initial,
            |region, inputs, states| {
                let step = Step {
                    projected: inputs[0],
                    weights: region.capture("weights", weights),
                    extra: extra.map(|extra| region.capture("extra", extra)),
                    hidden: &hidden,
                    activations,
                    clip,
                };
                let mut carried = step.next(cell, states);
                let mut output = carried[0];
                if let Some(is_active) = inputs.get(1) {
                    output = is_active.select(output, output.scalar(0.0));
                    for (next, &old) in carried.iter_mut().zip(states) {
                        *next = is_active.select(*next, old);
                    }
                }
                (output, carried)
            },
        )?;
        results[0].push(outputs.unsqueeze(1));
        for (parts, state) in results[1..].iter_mut().zip(last) {
            // As in ONNX Runtime, an empty sequence ends in zeros, not in its initial state.
            let if_any =
                |lengths: Expr<'g>| lengths.cast(DType::Bool).select(state, state.scalar(0.0));
            parts.push(lengths.map_or(state, if_any).unsqueeze(0));
        }
    }

    let join = |parts: &[Expr<'g>], axis: usize| {
        let joined = if let [only] = *parts {
            only
        } else {
            node.builder.concat(parts, axis)
        }
        .cast(dtype);
        if is_batch_first {
            joined.move_axis(axis + 1, 0)
        } else {
            joined
        }
    };
    Ok([join(&results[0], 1)]
        .into_iter()
        .chain(results[1..].iter().map(|parts| join(parts, 0)))
        .collect())
}

/// One time step of one direction.
struct Step<'a, 'r> {
    /// The input's share of all gates, with the biases.
    projected: Expr<'r>,
    weights: Expr<'r>,
    extra: Option<Expr<'r>>,
    hidden: &'a Dim,
    activations: &'a [Activation],
    clip: Option<f64>,
}

impl<'r> Step<'_, 'r> {
    fn next(&self, cell: Cell, states: &[Expr<'r>]) -> Vec<Expr<'r>> {
        match cell {
            Cell::Plain => vec![self.activate(0, self.projected + self.recur(states[0], 0, 1))],
            Cell::Gru {
                linear_before_reset,
            } => vec![self.gru(states[0], linear_before_reset)],
            Cell::Lstm {
                couples_input_and_forget,
            } => self.lstm(states[0], states[1], couples_input_and_forget),
        }
    }

    fn gru(&self, state: Expr<'r>, linear_before_reset: bool) -> Expr<'r> {
        let recurrent = self.recur(state, 0, if linear_before_reset { 3 } else { 2 });
        let [update, reset] = [0, 1]
            .map(|at| self.activate(0, self.gate(self.projected, at) + self.gate(recurrent, at)));
        let remembered = if linear_before_reset {
            reset
                * self
                    .extra
                    .into_iter()
                    .fold(self.gate(recurrent, 2), |sum, bias| sum + bias)
        } else {
            self.recur(reset * state, 2, 1)
        };
        let candidate = self.activate(1, self.gate(self.projected, 2) + remembered);
        (update.scalar(1.0) - update) * candidate + update * state
    }

    /// The gates are stored in the order input, output, forget, candidate.
    fn lstm(
        &self,
        state: Expr<'r>,
        memory: Expr<'r>,
        couples_input_and_forget: bool,
    ) -> Vec<Expr<'r>> {
        let sums = self.projected + self.recur(state, 0, 4);
        let gate = |at, memory: Expr<'r>| {
            let sum = self.gate(sums, at);
            self.activate(
                0,
                self.extra
                    .map_or(sum, |peepholes| sum + self.gate(peepholes, at) * memory),
            )
        };
        let input = gate(0, memory);
        let forget = if couples_input_and_forget {
            input.scalar(1.0) - input
        } else {
            gate(2, memory)
        };
        let memory = forget * memory + input * self.activate(1, self.gate(sums, 3));
        vec![gate(1, memory) * self.activations[2].apply(memory), memory]
    }

    /// The share of `state` in `count` gates from `first`.
    fn recur(&self, state: Expr<'r>, first: usize, count: usize) -> Expr<'r> {
        let rows = part(
            self.weights,
            0,
            &(self.hidden * &first.into()),
            &(self.hidden * &count.into()),
        );
        state.matmul(rows.transpose_matrix())
    }

    fn gate(&self, all: Expr<'r>, at: usize) -> Expr<'r> {
        part(
            all,
            all.last_axis(),
            &(self.hidden * &at.into()),
            self.hidden,
        )
    }

    fn activate(&self, activation: usize, x: Expr<'r>) -> Expr<'r> {
        self.activations[activation].apply(
            self.clip
                .map_or(x, |clip| x.max(x.scalar(-clip)).min(x.scalar(clip))),
        )
    }
}
