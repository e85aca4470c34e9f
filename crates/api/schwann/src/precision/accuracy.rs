//! How far a model's outputs are from those in `f32`.

use schwann_ir::ops::BinaryFn;
use schwann_ir::probe::distance;
use schwann_ir::{Datum, Graph, Op, Value};
use serde::{Deserialize, Serialize};

use crate::{Outputs, Tensor};

/// What was measured on samples, against the same model in `f32`. Artifacts store it, so its fields
/// keep their names.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Accuracy {
    /// The number of samples.
    pub samples: usize,
    /// The relative L2 distance of the worst float output of the worst sample. It is 1 for an
    /// output that differs in its shape, or in what is not finite.
    pub error: f64,
    /// The share of differing elements in the worst integer or boolean output of the worst sample,
    /// if the model has such outputs.
    pub mismatch_rate: Option<f64>,
    /// The share of rows whose largest score is in the same place, if an output looks like scores.
    pub top1_agreement: Option<f64>,
    /// For a language model, the mean KL divergence of its next-token probabilities from those in
    /// `f32`, in nats.
    #[serde(default)]
    pub kl_divergence: Option<f64>,
    /// The time of a run in `f32`, divided by the time at the chosen precision.
    pub speedup: f64,
    /// The layers that do most harm in the type that was asked for, the worst first.
    pub worst_layers: Vec<LayerError>,
    /// The budget that was kept to.
    pub max_error: Option<f64>,
    /// The instruction set that all this was measured with.
    pub isa: String,
    /// The release of schwann that measured it.
    pub release: String,
}

/// The error of a model in which only one layer is narrow.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LayerError {
    /// The name of the layer's weight, or else of its node.
    pub layer: String,
    /// The relative L2 distance from the outputs with no narrow layer.
    pub error: f64,
}

/// The differences in the samples so far.
#[derive(Default)]
pub(super) struct ErrorStats {
    pub error: f64,
    pub mismatch_rate: Option<f64>,
    /// The number of rows of scores.
    rows: usize,
    /// The rows whose argmax is that of the reference.
    agreeing: usize,
}

impl ErrorStats {
    /// Adds the outputs of one sample. `graph` is the graph of the reference model.
    pub(crate) fn add(&mut self, graph: &Graph, actual: Outputs, expected: Outputs) {
        let pairs = actual.into_values().zip(expected.into_values());
        for (port, ((_, actual), (_, expected))) in graph.outputs().iter().zip(pairs) {
            let actual = actual.into_tensors();
            let expected = expected.into_tensors();
            if actual.len() != expected.len() {
                self.error = self.error.max(1.0);
            }
            for (actual, expected) in actual.iter().zip(&expected) {
                if actual.shape() != expected.shape() {
                    self.error = self.error.max(1.0);
                } else if expected.dtype().is_float() {
                    self.add_floats(actual, expected, are_scores(graph, port.value));
                } else {
                    self.add_integers(actual, expected);
                }
            }
        }
    }

    fn add_integers(&mut self, actual: &Tensor, expected: &Tensor) {
        let pairs = actual.0.ints().into_iter().zip(expected.0.ints());
        let differing = pairs.filter(|(a, b)| a != b).count();
        let rate = differing as f64 / expected.0.len().max(1) as f64;
        self.mismatch_rate = Some(self.mismatch_rate.map_or(rate, |worst| worst.max(rate)));
    }

    fn add_floats(&mut self, actual: &Tensor, expected: &Tensor, are_scores: bool) {
        let error = distance(
            &Datum::Tensor(actual.0.clone()),
            &Datum::Tensor(expected.0.clone()),
        );
        self.error = self.error.max(if error.is_finite() { error } else { 1.0 });
        let Some(&classes @ 2..) = expected.shape().last().filter(|_| are_scores) else {
            return;
        };
        let argmax = |row: &[f64]| (0..classes).max_by(|&a, &b| row[a].total_cmp(&row[b]));
        let actual = actual.0.floats();
        let expected = expected.0.floats();
        for (actual, expected) in actual.chunks(classes).zip(expected.chunks(classes)) {
            self.rows += 1;
            self.agreeing += usize::from(argmax(actual) == argmax(expected));
        }
    }

    /// The error that a budget limits: the larger of the distance and the mismatch rate.
    pub(crate) fn worst(&self) -> f64 {
        self.error.max(self.mismatch_rate.unwrap_or(0.0))
    }

    pub(crate) fn top1_agreement(&self) -> Option<f64> {
        (self.rows > 0).then(|| self.agreeing as f64 / self.rows as f64)
    }
}

/// Whether `value` comes from a softmax, or straight from a linear layer.
fn are_scores(graph: &Graph, mut value: Value) -> bool {
    while let Some(node) = graph.producer(value) {
        match &node.op {
            Op::Softmax(_) | Op::MatMul(_) => return true,
            Op::Reshape(_) | Op::Cast(_) => value = node.operands[0],
            Op::Binary(binary) if binary.function == BinaryFn::Add => {
                let is_bias = |&x: &Value| {
                    graph
                        .producer(x)
                        .is_some_and(|node| matches!(node.op, Op::Broadcast(_)))
                };
                let Some(bias) = node.operands.iter().position(is_bias) else {
                    return false;
                };
                value = node.operands[1 - bias];
            }
            _ => return false,
        }
    }
    false
}
