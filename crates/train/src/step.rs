//! Builds the graph of a step from that of its objective.

use schwann_formulas::random::Draws;
use schwann_formulas::reduce::sum;
use schwann_formulas::{axes, widen};
use schwann_grad::Sweep;
use schwann_ir::ops::{BinaryFn, Comparison, UnaryFn};
use schwann_ir::{Builder, DType, Dim, Expr, Graph, Name, Type};

use crate::optimizer::{COEFFICIENTS, Rule};
use crate::{Error, Objective};

/// What a step does with its gradients.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Phase {
    /// It has none.
    Evaluate,
    /// Adds them to their sums.
    Accumulate,
    /// Updates the parameters, by a rule for each group.
    Update {
        rules: Vec<Rule>,
        /// Whether there are sums from earlier steps, which it then clears.
        has_sums: bool,
    },
}

/// The first numbers among the settings of a step. The coefficients of each group follow.
pub(crate) mod setting {
    /// What the loss is multiplied by before its gradients are taken.
    pub const SEED: usize = 0;
    /// And what those are multiplied by, to undo the loss scale.
    pub const UNSCALE: usize = 1;
    pub const COUNT: usize = 2;
}

/// The most elements of a gradient that are given out as a sample.
const SAMPLE: usize = 1024;

/// The name of something that is kept for each element of `parameter`.
pub(crate) fn companion(parameter: &str, what: &str) -> Name {
    format!("{parameter}:{what}").into()
}

pub(crate) const SUM: &str = "gradient_sum";
pub(crate) const SAMPLED: &str = "gradient";
/// Outputs.
pub(crate) const IS_TAKEN: &str = "%is_taken";
pub(crate) const NORM: &str = "%norm";

/// The inputs are the objective's, a key for rounding, and the settings. The outputs are the objective's and those above.
pub(crate) fn build(objective: &Objective, phase: &Phase) -> Result<Graph, Error> {
    let (builder, graph, recipe) = (Builder::new(), &objective.graph, &objective.recipe);
    let outputs = graph.inline(&builder, &graph.declare_inputs(&builder))?;
    let (rules, has_sums) = match phase {
        Phase::Update { rules, has_sums } => (&rules[..], *has_sums),
        Phase::Evaluate | Phase::Accumulate => (&[][..], false),
    };
    builder.set_origin("optimizer");
    let draws = Draws::new(&builder, "%rounding", 0);
    let settings =
        builder.input("%settings", Type::new(DType::F32, [(setting::COUNT + rules.len() * COEFFICIENTS).into()]));
    let mut step = Step { objective, builder: &builder, settings, draws, is_taken: is_finite(outputs[0]) };

    if *phase != Phase::Evaluate {
        let parameters: Vec<Expr> =
            objective.trained.iter().map(|own| builder.variable(own.name.clone(), own.ty.clone())).collect();
        let sweep = Sweep::new(outputs[0], &parameters);
        let sweep = if recipe.recomputes { sweep.recomputing() } else { sweep };
        let seed = step.setting(setting::SEED).cast(outputs[0].dtype()).broadcast(&outputs[0].shape());
        let clip = recipe.clip.filter(|_| *phase != Phase::Accumulate);
        let mut waiting = Vec::new();
        sweep.run(seed, &objective.host.operators, |place, gradient| {
            builder.set_origin(format!("{} (update)", objective.trained[place].name));
            let gradient = step.whole(place, gradient, has_sums || *phase == Phase::Accumulate);
            // Unless all must be known first, each gradient is used at once, so they never exist together.
            if clip.is_some() || objective.scales_loss {
                waiting.push((place, gradient));
            } else {
                step.apply(place, [parameters[place], gradient], phase);
            }
        })?;
        if !waiting.is_empty() {
            builder.set_origin("optimizer");
            let norm = norm(waiting.iter().map(|&(_, gradient)| gradient));
            builder.output(NORM, norm);
            step.is_taken = step.is_taken.binary(BinaryFn::And, is_finite(norm));
            let factor = clip.map(|most| (norm.scalar(most) / (norm + 1e-6)).min(norm.scalar(1.0)));
            for (place, gradient) in waiting {
                builder.set_origin(format!("{} (update)", objective.trained[place].name));
                step.apply(
                    place,
                    [parameters[place], factor.map_or(gradient, |factor| gradient * factor.cast(gradient.dtype()))],
                    phase,
                );
            }
        }
    }

    builder.output(IS_TAKEN, step.is_taken);
    let buffers = graph.variables();
    for (port, output) in graph.outputs().iter().zip(outputs) {
        match buffers.iter().find(|buffer| buffer.name == port.name && buffer.update.is_some()) {
            Some(buffer) => _ = step.advance(buffer.name.clone(), &buffer.ty, |_| output),
            None => builder.output(port.name.clone(), output),
        }
    }
    Ok(builder.finish()?)
}

struct Step<'o, 'g> {
    objective: &'o Objective,
    builder: &'g Builder,
    settings: Expr<'g>,
    draws: Draws<'g>,
    /// Whether anything changes.
    is_taken: Expr<'g>,
}

impl<'g> Step<'_, 'g> {
    fn setting(&self, place: usize) -> Expr<'g> {
        self.settings.slice(0, &place.into(), &Dim::ONE, 1).reshape(&[])
    }

    /// Updates a variable, if the step is taken, and gives what it then holds.
    fn advance(&self, name: Name, ty: &Type, next: impl FnOnce(Expr<'g>) -> Expr<'g>) -> Expr<'g> {
        let last = self.builder.variable(name.clone(), ty.clone());
        // Kernels choose only between whole words.
        let next = self.is_taken.select(widen(next(last)), widen(last)).cast(ty.dtype);
        self.builder.output(name, next);
        next
    }

    /// The gradient of parameter `place` without the loss scale, and perhaps with the sum of the earlier ones.
    fn whole(&self, place: usize, gradient: Expr<'g>, has_sum: bool) -> Expr<'g> {
        let mut gradient = widen(gradient);
        if self.objective.scales_loss {
            gradient = gradient * self.setting(setting::UNSCALE).cast(gradient.dtype());
        }
        let name = companion(&self.objective.trained[place].name, SUM);
        if has_sum { self.builder.variable(name, gradient.ty()) + gradient } else { gradient }
    }

    fn apply(&self, place: usize, [parameter, gradient]: [Expr<'g>; 2], phase: &Phase) {
        let (own, wide) = (&self.objective.trained[place], gradient.ty());
        let Phase::Update { rules, has_sums } = phase else {
            self.advance(companion(&own.name, SUM), &wide, |_| gradient);
            return;
        };
        if self.objective.recipe.samples {
            self.builder.output(companion(&own.name, SAMPLED), sample(gradient));
        }
        let (rule, first) = (rules[own.group], setting::COUNT + own.group * COEFFICIENTS);
        let coefficients = std::array::from_fn(|index| self.setting(first + index).cast(wide.dtype));
        let next = rule.apply([widen(parameter), gradient], coefficients, &mut |moment, next| {
            self.advance(companion(&own.name, rule.moments()[moment]), &wide, next)
        });
        let next = if own.ty.dtype == DType::BF16 { self.rounded_at_random(next) } else { next };
        self.advance(own.name.clone(), &own.ty, |_| next);
        if *has_sums {
            self.advance(companion(&own.name, SUM), &wide, |sum| sum.scalar(0.0).broadcast(&wide.shape));
        }
    }

    /// One of the two `bfloat16` around `x`, with `x` as the expected value. Rounding to the nearest would lose every
    /// update that is below half a unit.
    fn rounded_at_random(&self, x: Expr<'g>) -> Expr<'g> {
        /// Times a number, this is 0.6 to 1.2 of the distance to either neighbour, and so rounds to that neighbour.
        const TO_NEIGHBOUR: f64 = 0.6 / 128.0;
        let round = |x: Expr<'g>| x.cast(DType::BF16).cast(DType::F32);
        let (nearest, abs) = (round(x), |x: Expr<'g>| x.unary(UnaryFn::Abs));
        let unit = abs(nearest) * TO_NEIGHBOUR;
        let other = round(nearest + x.compare(Comparison::Less, nearest).select(-unit, unit));
        (self.draws.uniform(&x.shape()) * abs(other - nearest))
            .compare(Comparison::Less, abs(x - nearest))
            .select(other, nearest)
    }
}

fn is_finite(x: Expr<'_>) -> Expr<'_> {
    let x = widen(x.reshape(&[]));
    x.unary(UnaryFn::Abs).compare(Comparison::Less, x.scalar(f64::INFINITY))
}

/// The length of all `gradients` as one vector.
fn norm<'g>(gradients: impl Iterator<Item = Expr<'g>>) -> Expr<'g> {
    let squares = gradients.map(|gradient| {
        // Rows first, which the threads can share.
        let rows = sum(gradient * gradient, &(1..gradient.rank()).collect::<Vec<_>>());
        sum(axes::merge(rows, 0..rows.rank()), &[0]).cast(DType::F32)
    });
    let squares: Vec<Expr> = squares.collect();
    sum(squares[0].builder().concat(&squares, 0), &[0]).reshape(&[]).unary(UnaryFn::Sqrt)
}

/// Evenly spaced elements.
fn sample(x: Expr<'_>) -> Expr<'_> {
    let count = x.ty().count().as_size().expect("a weight has a fixed size");
    // An odd step, so that it does not stay in one column.
    let step = count.div_ceil(SAMPLE) | 1;
    x.reshape(&[count.into()]).slice(0, &Dim::ZERO, &count.div_ceil(step).into(), step as i64)
}
