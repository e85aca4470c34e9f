//! The optimizers of the domain `ai.onnx.preview.training`. Each node takes one step for any number
//! of tensors.

use schwann_ir::ops::{BinaryFn, Comparison, UnaryFn};
use schwann_ir::{DType, Expr};

use super::{Table, table};
use crate::error::{Outcome, ensure};
use crate::node::{Node, missing};

pub const DOMAIN: &str = "ai.onnx.preview.training";

pub const OPERATORS: Table = {
    use super::Lowering::Many;

    table! {
        "Adagrad" => Many(adagrad),
        "Adam" => Many(adam),
        "Momentum" => Many(momentum),
    }
};

/// What the update of one tensor reads, all in that tensor's type.
struct TensorUpdate<'g, const STATES: usize> {
    rate: Expr<'g>,
    /// How many steps came before.
    number: Expr<'g>,
    weights: Expr<'g>,
    /// With weight decay added.
    gradient: Expr<'g>,
    states: [Expr<'g>; STATES],
}

impl<'g, const STATES: usize> TensorUpdate<'g, STATES> {
    /// `later`, except in the first step, where it is 1.
    fn after_first(&self, later: Expr<'g>) -> Expr<'g> {
        self.number
            .scalar(0.0)
            .compare(Comparison::Less, self.number)
            .select(later, later.scalar(1.0))
    }
}

/// Inputs and outputs are ordered by role, and within a role by tensor. `update` gives the new
/// weights and states.
fn step_all<'g, const STATES: usize>(
    node: &Node<'_, 'g>,
    update: impl Fn(TensorUpdate<'g, STATES>) -> (Expr<'g>, [Expr<'g>; STATES]),
) -> Outcome<Vec<Expr<'g>>> {
    let rate = node.input(0)?;
    let number = node.input(1)?;
    let inputs = node.all_inputs()?;
    let tensors = &inputs[2..];
    let roles = 2 + STATES;
    let decay = node.float("norm_coefficient", 0.0)?;
    let count = tensors.len() / roles;
    ensure!(
        count * roles == tensors.len(),
        "expected a rate, a step number and {roles} inputs for each tensor"
    );
    let updated = (0..count).map(|index| {
        let weights = tensors[index];
        let of_role = |role: usize| tensors[role * count + index];
        let [rate, number] = [rate, number].map(|scalar| scalar.reshape(&[]).cast(weights.dtype()));
        let states = std::array::from_fn(|state| of_role(2 + state));
        update(TensorUpdate {
            rate,
            number,
            weights,
            gradient: of_role(1) + weights * decay,
            states,
        })
    });
    let (weights, states): (Vec<_>, Vec<_>) = updated.unzip();
    Ok(weights
        .into_iter()
        .chain((0..STATES).flat_map(|role| states.iter().map(move |own| own[role])))
        .collect())
}

fn adagrad<'g>(node: &Node<'_, 'g>) -> Outcome<Vec<Expr<'g>>> {
    let rate_decay = node.float("decay_factor", 0.0)?;
    let epsilon = node.float("epsilon", 1e-6)?;
    step_all(
        node,
        |TensorUpdate {
             rate,
             number,
             weights,
             gradient,
             states: [squares],
         }| {
            let rate = rate / (number * rate_decay + 1.0);
            let squares = squares + gradient * gradient;
            (
                weights - rate * gradient / (squares.unary(UnaryFn::Sqrt) + epsilon),
                [squares],
            )
        },
    )
}

fn adam<'g>(node: &Node<'_, 'g>) -> Outcome<Vec<Expr<'g>>> {
    let alpha = node.float("alpha", 0.9)?;
    let beta = node.float("beta", 0.999)?;
    let epsilon = node.float("epsilon", 1e-6)?;
    let kept = 1.0 - node.float("norm_coefficient_post", 0.0)?;
    step_all(node, |step| {
        let TensorUpdate {
            rate,
            number,
            weights,
            gradient,
            states: [mean, square],
        } = step;
        let mean = mean * alpha + gradient * (1.0 - alpha);
        let square = square * beta + gradient * gradient * (1.0 - beta);
        // In `f32`, the difference from 1 would keep only four digits in the first steps.
        let steps = number.cast(DType::F64);
        let bias_correction = |decay: f64| -steps.scalar(decay).binary(BinaryFn::Pow, steps) + 1.0;
        let rate = rate
            * step.after_first(
                (bias_correction(beta).unary(UnaryFn::Sqrt) / bias_correction(alpha))
                    .cast(rate.dtype()),
            );
        (
            (weights - rate * mean / (square.unary(UnaryFn::Sqrt) + epsilon)) * kept,
            [mean, square],
        )
    })
}

fn momentum<'g>(node: &Node<'_, 'g>) -> Outcome<Vec<Expr<'g>>> {
    let required = |name| node.optional_float(name)?.ok_or_else(|| missing(name));
    let alpha = required("alpha")?;
    let beta = required("beta")?;
    let is_nesterov = node.choice("mode", &[("standard", false), ("nesterov", true)])?;
    step_all(node, |step| {
        let TensorUpdate {
            rate,
            weights,
            gradient,
            states: [velocity],
            ..
        } = step;
        let velocity = velocity * alpha + gradient * step.after_first(gradient.scalar(beta));
        (
            weights
                - rate
                    * if is_nesterov {
                        gradient + velocity * alpha
                    } else {
                        velocity
                    },
            [velocity],
        )
    })
}
