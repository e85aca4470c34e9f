//! Transfers between pipeline stages: activations go forward, and the loss and the gradients of the
//! activations come back.

use schwann_compiler::SubgraphExtractor;
use schwann_decompose::reduce::sum;
use schwann_decompose::widen;
use schwann_ir::ops::{BinaryFn, Receive, SendTo};
use schwann_ir::{Builder, DType, Expr, Graph, Name, Op, Port, Type, TypeError, Value};

use super::Loss;
use crate::Mesh;

/// The output that keeps a step's sends to the next stage from being removed as dead code.
pub(crate) const SENT_FORWARD: &str = "%sent_forward";
/// The output that keeps a step's sends to the previous stage from being removed as dead code.
pub(crate) const SENT_BACKWARD: &str = "%sent_backward";
const LOSS_CHANNEL: &str = "%loss";

/// Builds the sends and receives of one stage. Without a pipeline it builds nothing.
pub(super) struct PipelineTransfer<'g> {
    builder: &'g Builder,
    previous: Option<usize>,
    next: Option<usize>,
    /// The result of each send to the previous stage.
    sent_backward: Vec<Expr<'g>>,
}

fn gradient_channel(channel: &str) -> Name {
    format!("{channel}:gradient").into()
}

impl<'g> PipelineTransfer<'g> {
    pub fn new(builder: &'g Builder, mesh: &Mesh) -> Self {
        Self {
            builder,
            previous: mesh.previous_stage(),
            next: mesh.next_stage(),
            sent_backward: Vec::new(),
        }
    }

    /// The float activations that `stage` receives from the previous stage, with their channels.
    pub fn received(&self, stage: &Graph) -> Vec<(Name, Expr<'g>)> {
        let mut activations = Vec::new();
        for node in stage.nodes() {
            if let Op::Receive(receive) = &node.op
                && receive.ty.dtype.is_float()
            {
                let activation = self.builder.apply(receive.clone(), &[]);
                activations.push((receive.channel.clone(), activation));
            }
        }
        activations
    }

    /// Sends `activations` to the next stage, and returns the loss that comes back; or `None` in
    /// the last stage.
    ///
    /// The root of the backward pass is the dot product of the activations with their received
    /// gradients. Its gradients are thus those of the real loss.
    pub fn send_forward(&self, activations: &[(&Port, Expr<'g>)]) -> Option<Loss<'g>> {
        let builder = self.builder;
        let next = self.next?;
        let sends = activations
            .iter()
            .map(|&(port, x)| self.send(next, port.name.clone(), x));
        self.keep_alive(SENT_FORWARD, sends);

        let reported = self.receive(next, LOSS_CHANNEL.into(), Type::new(DType::F32, []));
        let mut root = builder.scalar(DType::F32, 0.0);
        for &(port, x) in activations {
            if x.dtype().is_float() {
                let gradient = self.receive(next, gradient_channel(&port.name), x.ty());
                let axes: Vec<usize> = (0..x.rank()).collect();
                root = root
                    + sum(widen(x * gradient), &axes)
                        .reshape(&[])
                        .cast(DType::F32);
            }
        }
        Some(Loss {
            reported,
            root,
            weight: builder.scalar(DType::F32, 1.0),
        })
    }

    /// Sends the loss to the previous stage.
    pub fn send_loss(&mut self, loss: Expr<'g>) {
        self.send_backward(LOSS_CHANNEL.into(), loss.reshape(&[]).cast(DType::F32));
    }

    /// Sends the previous stage the gradient of the activation that arrived on `channel`.
    pub fn send_gradient(&mut self, channel: &str, gradient: Expr<'g>) {
        self.send_backward(gradient_channel(channel), gradient);
    }

    pub fn finish(self) {
        self.keep_alive(SENT_BACKWARD, self.sent_backward.iter().copied());
    }

    fn send_backward(&mut self, channel: Name, x: Expr<'g>) {
        if let Some(previous) = self.previous {
            self.sent_backward.push(self.send(previous, channel, x));
        }
    }

    fn send(&self, to: usize, channel: Name, x: Expr<'g>) -> Expr<'g> {
        self.builder.apply(SendTo { to, channel }, &[x])
    }

    fn receive(&self, from: usize, channel: Name, ty: Type) -> Expr<'g> {
        self.builder.apply(Receive { from, channel, ty }, &[])
    }

    /// Adds the output `name`, which depends on all `sends`.
    fn keep_alive(&self, name: &str, sends: impl Iterator<Item = Expr<'g>>) {
        if let Some(all) = sends.reduce(|all, send| all.binary(BinaryFn::And, send)) {
            self.builder.output(name, all);
        }
    }
}

/// A step in the two parts that a pipeline schedule runs separately, with other batches in between.
pub(crate) struct SplitStep<T> {
    /// The forward pass, in a stage that is not the last. Its first output is a flag, and its other
    /// outputs are the saved activations.
    pub forward: Option<T>,
    /// The rest of the step, or all of it. It takes the step's inputs and then the saved
    /// activations.
    pub rest: T,
}

/// Splits the `step` of a stage that is not the last, after its sends to the next stage.
pub(crate) fn split(step: &Graph) -> Result<SplitStep<Graph>, TypeError> {
    let (sent, others): (Vec<&Port>, Vec<&Port>) = step
        .outputs()
        .iter()
        .partition(|port| &*port.name == SENT_FORWARD);
    let extractor = SubgraphExtractor::new(step);
    let wanted: Vec<Value> = others.iter().map(|port| port.value).collect();
    let early = extractor.dependencies([sent[0].value], |_| false).computed;
    let saved = extractor
        .dependencies(wanted.iter().copied(), |value| early.contains(&value))
        .read;
    let name = |value: Value| format!("%saved.{}", value.index());

    let forward = Builder::new();
    let mut given = vec![sent[0].value];
    given.extend(saved.iter().copied());
    let built = extractor.build(
        &forward,
        &step.declare_inputs(&forward),
        Default::default(),
        &given,
    )?;
    for (value, x) in given.into_iter().zip(built) {
        forward.output(name(value), x);
    }

    let backward = Builder::new();
    let inputs = step.declare_inputs(&backward);
    let saved = saved
        .into_iter()
        .map(|value| (value, backward.input(name(value), step.ty(value).clone())))
        .collect();
    let built = extractor.build(&backward, &inputs, saved, &wanted)?;
    for (port, x) in others.into_iter().zip(built) {
        backward.output(port.name.clone(), x);
    }
    Ok(SplitStep {
        forward: Some(forward.finish()?),
        rest: backward.finish()?,
    })
}
