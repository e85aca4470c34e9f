//! Builds the graph of a training step from the graph of its objective: the forward pass, the
//! backward pass, the communication between ranks and the update.

mod buckets;
pub(crate) mod pipeline;
mod update;

use buckets::Buckets;
use pipeline::PipelineTransfer;
use schwann_autodiff::BackwardPass;
use schwann_decompose::widen;
use schwann_ir::ops::Group;
use schwann_ir::{Builder, DType, Expr, Graph, Name, Port, Type};
use update::Updater;

use crate::optimizer::{COEFFICIENTS, UpdateRule};
use crate::{Error, MeshAxis, Objective};

/// What a step does with its gradients. Each phase is compiled separately.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Phase {
    /// Runs only the forward pass.
    Evaluate,
    /// Adds the gradients to their accumulators.
    Accumulate,
    /// Updates the parameters.
    Update {
        /// The rule of each parameter group.
        rules: Vec<UpdateRule>,
        /// Whether earlier steps have accumulated gradients, which this one adds and clears.
        has_accumulated: bool,
    },
}

/// Indices into the step's input of scalars. The coefficients of each parameter group follow these.
pub(crate) mod scalar {
    /// The cotangent of the loss: the weight of the batch times the loss scale.
    pub const LOSS_WEIGHT: usize = 0;
    /// The reciprocal of the loss scale, which the gradients are multiplied by.
    pub const UNSCALE: usize = 1;
    /// Not zero if the step must change nothing, because an earlier batch of the update was not
    /// finite.
    pub const SKIP: usize = 2;
    pub const COUNT: usize = 3;
}

/// The name of a tensor that belongs to `parameter`, such as one of its moments.
pub(crate) fn state_name(parameter: &str, state: &str) -> Name {
    format!("{parameter}:{state}").into()
}

/// The state in which a parameter's gradients accumulate.
pub(crate) const ACCUMULATOR: &str = "gradient_sum";
/// The output, named like a state, that holds a sample of a parameter's gradient.
pub(crate) const GRADIENT_SAMPLE: &str = "gradient";
/// The output that says whether the step changed the variables.
pub(crate) const IS_APPLIED: &str = "%is_applied";
/// The output that holds the global gradient norm.
pub(crate) const GRAD_NORM: &str = "%grad_norm";
/// The input that holds the random key of stochastic rounding.
const ROUNDING_KEY: &str = "%rounding";

/// A tensor that goes with one parameter: its gradient, or its next value.
#[derive(Clone, Copy)]
struct ParamTensor<'g> {
    /// The index in [`Objective::parameters`].
    parameter: usize,
    value: Expr<'g>,
}

/// The loss of a step, and where its backward pass starts.
struct Loss<'g> {
    /// The loss that the step returns.
    reported: Expr<'g>,
    /// The value that is differentiated.
    root: Expr<'g>,
    /// The cotangent of `root`, as an `f32` scalar.
    weight: Expr<'g>,
}

/// Builds the step of `objective` for `phase`.
///
/// Its inputs are the objective's, the rounding key and the [scalars](scalar). Its outputs are the
/// objective's, the next values of the variables, and the outputs that this module names.
pub(crate) fn build(objective: &Objective, phase: &Phase) -> Result<Graph, Error> {
    let builder = Builder::new();
    let graph = &objective.shard.graph;
    let mesh = &objective.config.mesh;
    let outputs = graph.inline(&builder, &graph.declare_inputs(&builder))?;
    let mut outputs: Vec<(&Port, Expr)> = graph.outputs().iter().zip(outputs).collect();
    let activations: Vec<_> = outputs.drain(..objective.shard.sent_outputs).collect();

    let groups = match phase {
        Phase::Update { rules, .. } => rules.len(),
        _ => 0,
    };
    let scalar_count = scalar::COUNT + groups * COEFFICIENTS;
    builder.set_origin("optimizer");
    builder.input(ROUNDING_KEY, Type::new(DType::I64, []));
    let scalars = builder.input("%scalars", Type::new(DType::F32, [scalar_count.into()]));
    let mut updater = Updater::new(objective, phase, scalars);
    let mut transfer = PipelineTransfer::new(&builder, mesh);
    let replicas = mesh.group(&[MeshAxis::Data]);
    let trains = *phase != Phase::Evaluate;
    let syncs_replicas = trains && replicas.size() > 1;

    let loss = match transfer.send_forward(&activations) {
        Some(loss) => loss,
        None => {
            let root = outputs.remove(0).1;
            let weight = updater.scalar(scalar::LOSS_WEIGHT);
            let reported = if syncs_replicas {
                weighted_mean(root, weight, &replicas)
            } else {
                root
            };
            Loss {
                reported,
                root,
                weight,
            }
        }
    };
    transfer.send_loss(loss.reported);
    builder.output("%loss", loss.reported);
    updater.require_finite(loss.reported);
    if trains {
        backward(&mut updater, &mut transfer, &loss)?;
    }
    transfer.finish();

    builder.output(IS_APPLIED, updater.is_applied);
    let variables = graph.variables();
    for (port, mut output) in outputs {
        let buffer = variables
            .iter()
            .find(|variable| variable.name == port.name && variable.update.is_some());
        let Some(buffer) = buffer else {
            builder.output(port.name.clone(), output);
            continue;
        };
        updater.advance(buffer.name.clone(), &buffer.ty, |_| {
            // Each replica has the statistics of its own examples. Their mean keeps the replicas
            // equal.
            if syncs_replicas && output.dtype().is_float() {
                let sum = widen(output).all_reduce(&replicas);
                output = (sum / replicas.size() as f64).cast(output.dtype());
            }
            output
        });
    }
    Ok(builder.finish()?)
}

/// The mean of the `replicas`' losses by their weights, in one all-reduce.
fn weighted_mean<'g>(loss: Expr<'g>, weight: Expr<'g>, replicas: &Group) -> Expr<'g> {
    let builder = loss.builder();
    let weighted = loss.reshape(&[]).cast(DType::F32) * weight;
    let sums = builder
        .concat(&[weighted.unsqueeze(0), weight.unsqueeze(0)], 0)
        .all_reduce(replicas);
    let total = sums.gather(0, builder.size(&0_usize.into()));
    let total_weight = sums.gather(0, builder.size(&1_usize.into()));
    (total / total_weight).cast(loss.dtype())
}

/// Builds the backward pass. The gradients of the parameters go to `updater`, and those of the
/// received activations back to the previous stage.
fn backward<'g>(
    updater: &mut Updater<'_, 'g>,
    transfer: &mut PipelineTransfer<'g>,
    loss: &Loss<'g>,
) -> Result<(), Error> {
    let objective = updater.objective;
    let config = &objective.config;
    let mesh = &config.mesh;
    let builder = loss.root.builder();
    let cotangent = loss
        .weight
        .cast(loss.root.dtype())
        .broadcast(&loss.root.shape());

    let received = transfer.received(&objective.shard.graph);
    let mut leaves = Vec::new();
    for parameter in &objective.parameters {
        leaves.push(builder.variable(parameter.name.clone(), parameter.ty.clone()));
    }
    leaves.extend(received.iter().map(|&(_, activation)| activation));
    let mut pass = BackwardPass::new(loss.root, &leaves);
    let reached = pass.reached();
    if config.checkpointing {
        pass = pass.with_checkpointing();
    }

    let updates = matches!(updater.phase, Phase::Update { .. });
    let is_pipelined = mesh.size(MeshAxis::Pipeline) > 1;
    let clips = updates && config.max_grad_norm.is_some();
    // A pipeline looks for overflow only in the update. The norm needs all stages, which would
    // stall it, and an overflow stays in the accumulators anyway.
    let checks_overflow = objective.scales_loss && (updates || !is_pipelined);
    let needs_norm = clips || checks_overflow;
    let defers = needs_norm || (updates && is_pipelined);
    let mut buckets = None;
    if updates && mesh.size(MeshAxis::Data) > 1 {
        buckets = Some(Buckets::new(mesh.group(&[MeshAxis::Data]), mesh.zero1));
    }

    let mut deferred = Vec::new();
    let mut on_gradient = |leaf: usize, gradient: Expr<'g>| {
        if let Some(activation) = leaf.checked_sub(objective.parameters.len()) {
            return transfer.send_gradient(&received[activation].0, gradient);
        }
        let gradient = updater.total_gradient(leaf, gradient);
        match &mut buckets {
            Some(buckets) => buckets.add(gradient),
            None if defers => deferred.push(gradient),
            // Each gradient is consumed at once, so they are never all in memory.
            None => updater.apply(gradient),
        }
    };
    pass.run(cotangent, &objective.context.operators, &mut on_gradient)?;
    // Other stages may wait for the gradients of leaves that this stage's loss does not reach.
    for (index, leaf) in leaves.iter().enumerate() {
        if reached.binary_search(&index).is_err() {
            on_gradient(index, leaf.scalar(0.0).broadcast(&leaf.shape()));
        }
    }
    updater.finish(buckets, deferred, needs_norm);
    Ok(())
}
