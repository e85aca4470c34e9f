//! What passes between the stages of a pipeline: activations one way, and the loss and their
//! gradients the other.

use schwann_compiler::Excerpts;
use schwann_decompose::reduce::sum;
use schwann_decompose::widen;
use schwann_ir::ops::{BinaryFn, Receive, SendTo};
use schwann_ir::{Builder, DType, Expr, Graph, Name, Op, Port, Type, TypeError, Value};

use crate::Mesh;

/// Outputs that only make sure that messages are sent.
pub(crate) const SENT_ON: &str = "%sent_on";
pub(crate) const SENT_BACK: &str = "%sent_back";
const LOSS: &str = "%loss";

pub(crate) struct Relay<'g> {
    builder: &'g Builder,
    before: Option<usize>,
    after: Option<usize>,
    sent_back: Vec<Expr<'g>>,
}

fn gradient_channel(channel: &str) -> Name {
    format!("{channel}:gradient").into()
}

impl<'g> Relay<'g> {
    pub fn new(builder: &'g Builder, mesh: &Mesh) -> Self {
        let [before, after] = mesh.neighbours();
        Self {
            builder,
            before,
            after,
            sent_back: Vec::new(),
        }
    }

    /// The floats that `stage` gets from the one before, with their channels.
    pub fn received(&self, stage: &Graph) -> Vec<(Name, Expr<'g>)> {
        let floats = stage.nodes().iter().filter_map(|node| match &node.op {
            Op::Receive(receive) if receive.ty.dtype.is_float() => Some((
                receive.channel.clone(),
                self.builder.apply(receive.clone(), &[]),
            )),
            _ => None,
        });
        floats.collect()
    }

    /// Sends `passed` to the next stage, if there is one. Gives the loss, which comes back from
    /// there; and a sum that has the gradients of that loss.
    pub fn pass_on(&self, passed: &[(&Port, Expr<'g>)]) -> Option<[Expr<'g>; 2]> {
        let builder = self.builder;
        let to = self.after?;
        self.output_all(
            SENT_ON,
            passed.iter().map(|&(port, x)| {
                builder.apply(
                    SendTo {
                        to,
                        channel: port.name.clone(),
                    },
                    &[x],
                )
            }),
        );
        let receive = |channel, ty| {
            builder.apply(
                Receive {
                    from: to,
                    channel,
                    ty,
                },
                &[],
            )
        };
        let terms = passed
            .iter()
            .filter(|(_, x)| x.dtype().is_float())
            .map(|&(port, x)| {
                let products = widen(x * receive(gradient_channel(&port.name), x.ty()));
                sum(products, &(0..x.rank()).collect::<Vec<_>>())
                    .reshape(&[])
                    .cast(DType::F32)
            });
        Some([
            receive(LOSS.into(), Type::new(DType::F32, [])),
            terms.fold(builder.scalar(DType::F32, 0.0), |all, term| all + term),
        ])
    }

    pub fn return_loss(&mut self, loss: Expr<'g>) {
        self.send_back(LOSS.into(), loss.reshape(&[]).cast(DType::F32));
    }

    pub fn return_gradient(&mut self, channel: &str, gradient: Expr<'g>) {
        self.send_back(gradient_channel(channel), gradient);
    }

    fn send_back(&mut self, channel: Name, x: Expr<'g>) {
        self.sent_back.extend(
            self.before
                .map(|to| self.builder.apply(SendTo { to, channel }, &[x])),
        );
    }

    pub fn finish(self) {
        self.output_all(SENT_BACK, self.sent_back.iter().copied());
    }

    fn output_all(&self, name: &str, flags: impl Iterator<Item = Expr<'g>>) {
        if let Some(all) = flags.reduce(|all, flag| all.binary(BinaryFn::And, flag)) {
            self.builder.output(name, all);
        }
    }
}

/// The forward pass of a stage's `step`, and the rest, so that other batches can go between the
/// two. The second takes the same inputs, and then all that the first gives after [`SENT_ON`].
pub(crate) fn halves(step: &Graph) -> Result<[Graph; 2], TypeError> {
    let (sent, others): (Vec<&Port>, Vec<&Port>) = step
        .outputs()
        .iter()
        .partition(|port| &*port.name == SENT_ON);
    let excerpts = Excerpts::new(step);
    let wanted: Vec<Value> = others.iter().map(|port| port.value).collect();
    let [early, _] = excerpts.reach([sent[0].value], |_| false);
    let [_, saved] = excerpts.reach(wanted.iter().copied(), |value| early.contains(&value));
    let name = |value: Value| format!("%saved.{}", value.index());

    let forward = Builder::new();
    let given: Vec<Value> = [sent[0].value]
        .into_iter()
        .chain(saved.iter().copied())
        .collect();
    let built = excerpts.build(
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
    let built = excerpts.build(&backward, &inputs, saved, &wanted)?;
    for (port, x) in others.into_iter().zip(built) {
        backward.output(port.name.clone(), x);
    }
    Ok([forward.finish()?, backward.finish()?])
}
