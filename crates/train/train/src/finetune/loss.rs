//! From a model's logits to its loss.

use schwann_decompose::loss::cross_entropy;
use schwann_decompose::reduce::{arg_extreme, sum};
use schwann_ir::ops::{Comparison, Reduction};
use schwann_ir::{Builder, DType, Graph, Module, Type, TypeError};

/// The label of a place that is only padding.
pub const IGNORED: i64 = -100;
pub const LABELS: &str = "labels";

/// `model` with one more input for the labels, and the mean loss in place of its logits. If it
/// `counts_hits`, the next output is the number of rows whose likeliest label is the right one.
pub fn objective(model: &Graph, counts_hits: bool) -> Result<Module, TypeError> {
    let builder = Builder::new();
    let outputs = model.inline(&builder, &model.declare_inputs(&builder))?;
    let (logits, others): (Vec<_>, Vec<_>) = model
        .outputs()
        .iter()
        .zip(outputs)
        .partition(|(port, _)| &*port.name == "logits");
    let logits = logits[0].1;
    builder.set_origin("loss");
    let labels = builder.input(LABELS, Type::new(DType::I64, [logits.dim(0)]));
    let losses = cross_entropy(logits, labels, IGNORED);
    builder.output("loss", sum(losses.each, &[0]) / sum(losses.counts(), &[0]));
    if counts_hits {
        let likeliest = arg_extreme(logits, 1, Reduction::Max, false).reshape(&labels.shape());
        builder.output(
            "hits",
            sum(
                likeliest
                    .compare(Comparison::Equal, labels)
                    .cast(DType::F32),
                &[0],
            ),
        );
    }
    for (port, update) in others {
        builder.output(port.name.clone(), update);
    }
    Ok(Module {
        graph: builder.finish()?,
        ..Module::default()
    })
}
