//! Builds the graph of a step from that of its objective.

use schwann_autodiff::Sweep;
use schwann_decompose::widen;
use schwann_ir::ops::BinaryFn;
use schwann_ir::{Builder, DType, Expr, Graph, Name, Port, Type};

use crate::buckets::Buckets;
use crate::optimizer::{COEFFICIENTS, Rule};
use crate::relay::Relay;
use crate::update::{Updater, is_finite};
use crate::{Axis, Error, Objective};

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
    /// Not zero if nothing may change, because an earlier batch of the update has failed.
    pub const VETO: usize = 2;
    pub const COUNT: usize = 3;
}

/// The name of something that is kept for each element of `parameter`.
pub(crate) fn companion(parameter: &str, what: &str) -> Name {
    format!("{parameter}:{what}").into()
}

pub(crate) const SUM: &str = "gradient_sum";
pub(crate) const SAMPLED: &str = "gradient";
/// Outputs.
pub(crate) const IS_TAKEN: &str = "%is_taken";
pub(crate) const NORM: &str = "%norm";

pub(crate) const ROUNDING: &str = "%rounding";

/// The inputs are the objective's, a key for rounding, and the settings. The outputs are the
/// objective's and those above.
pub(crate) fn build(objective: &Objective, phase: &Phase) -> Result<Graph, Error> {
    let builder = Builder::new();
    let graph = &objective.portion.graph;
    let mesh = &objective.recipe.mesh;
    let outputs = graph.inline(&builder, &graph.declare_inputs(&builder))?;
    let mut outputs: Vec<(&Port, Expr)> = graph.outputs().iter().zip(outputs).collect();
    let passed: Vec<_> = outputs.drain(..objective.portion.passed).collect();
    let groups = if let Phase::Update { rules, .. } = phase {
        rules.len()
    } else {
        0
    };
    builder.set_origin("optimizer");
    builder.input(ROUNDING, Type::new(DType::I64, []));
    let settings = builder.input(
        "%settings",
        Type::new(
            DType::F32,
            [(setting::COUNT + groups * COEFFICIENTS).into()],
        ),
    );
    let mut updater = Updater::new(objective, phase, settings);
    let mut relay = Relay::new(&builder, mesh);
    let replicas = mesh.group(&[Axis::Data]);
    let learns = *phase != Phase::Evaluate;

    let ([loss, root], seed) = match relay.pass_on(&passed) {
        Some(from_later_stages) => (from_later_stages, settings.scalar(1.0)),
        None => {
            let own = outputs.remove(0).1;
            let weight = updater.setting(setting::SEED);
            let mean = || {
                let terms = [own.reshape(&[]).cast(DType::F32) * weight, weight]
                    .map(|term| term.unsqueeze(0));
                let sums = builder.concat(&terms, 0).all_reduce(&replicas);
                let [sum, weight] =
                    [0_usize, 1].map(|place| sums.gather(0, builder.size(&place.into())));
                (sum / weight).cast(own.dtype())
            };
            (
                [
                    if learns && replicas.size() > 1 {
                        mean()
                    } else {
                        own
                    },
                    own,
                ],
                weight,
            )
        }
    };
    relay.return_loss(loss);
    builder.output("%loss", loss);
    updater.is_taken = updater.is_taken.binary(BinaryFn::And, is_finite(loss));
    if learns {
        descend(
            &mut updater,
            &mut relay,
            [root, seed.cast(root.dtype()).broadcast(&root.shape())],
        )?;
    }
    relay.finish();

    builder.output(IS_TAKEN, updater.is_taken);
    let buffers = graph.variables();
    for (port, output) in outputs {
        // The replicas stay alike, although each has the statistics of its own examples.
        let is_shared = learns && replicas.size() > 1 && output.dtype().is_float();
        let agreed =
            || (widen(output).all_reduce(&replicas) / replicas.size() as f64).cast(output.dtype());
        match buffers
            .iter()
            .find(|buffer| buffer.name == port.name && buffer.update.is_some())
        {
            Some(buffer) => {
                _ = updater.advance(buffer.name.clone(), &buffer.ty, |_| {
                    if is_shared { agreed() } else { output }
                })
            }
            None => builder.output(port.name.clone(), output),
        }
    }
    Ok(builder.finish()?)
}

/// Takes the gradients of `root`, and saves them up or updates by them.
fn descend<'g>(
    updater: &mut Updater<'_, 'g>,
    relay: &mut Relay<'g>,
    [root, seed]: [Expr<'g>; 2],
) -> Result<(), Error> {
    let objective = updater.objective;
    let builder = root.builder();
    let updates = matches!(updater.phase, Phase::Update { .. });
    let recipe = &objective.recipe;
    let mesh = &objective.recipe.mesh;
    let received = relay.received(&objective.portion.graph);
    let parameters = objective
        .parameters
        .iter()
        .map(|own| builder.variable(own.name.clone(), own.ty.clone()));
    let leaves: Vec<Expr> = parameters.chain(received.iter().map(|&(_, x)| x)).collect();
    let sweep = Sweep::new(root, &leaves);
    let reached = sweep.reached();
    let sweep = if recipe.recomputes {
        sweep.recomputing()
    } else {
        sweep
    };

    // Waiting for all stages would stall a pipeline, and an overflow stays in the sums.
    let is_pipelined = mesh.size(Axis::Pipeline) > 1;
    let measures =
        updates && recipe.clip.is_some() || objective.scales_loss && (updates || !is_pipelined);
    let mut buckets = (updates && mesh.size(Axis::Data) > 1)
        .then(|| Buckets::new(mesh.group(&[Axis::Data]), mesh.divides_optimizer));
    let mut waiting = Vec::new();
    let mut take = |place: usize, gradient: Expr<'g>| {
        if let Some(input) = place.checked_sub(objective.parameters.len()) {
            return relay.return_gradient(&received[input].0, gradient);
        }
        let gradient = updater.whole(place, gradient);
        match &mut buckets {
            Some(buckets) => buckets.add(place, gradient),
            None if measures || updates && is_pipelined => waiting.push((place, gradient)),
            // Unless all must be known first, each gradient is used at once, so they never exist
            // together.
            None => updater.apply(place, gradient),
        }
    };
    sweep.run(seed, &objective.host.operators, &mut take)?;
    // Other stages may count on these.
    for (place, leaf) in leaves
        .iter()
        .enumerate()
        .filter(|(place, _)| reached.binary_search(place).is_err())
    {
        take(place, leaf.scalar(0.0).broadcast(&leaf.shape()));
    }
    updater.finish(buckets, waiting, measures);
    Ok(())
}
