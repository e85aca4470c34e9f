//! Weights that are quantized in a rotated basis, which is fitted to their inputs.

use std::collections::BTreeMap;

use schwann_compiler::{Format, InputStatistics, QuantizationPlan, WeightFormat};
use schwann_cpu::quantize_weights;
use schwann_ir::probe::distance;
use schwann_ir::{DType, Datum, Dim, Graph, Tensor, evaluate, ops};

use crate::contexts;
use crate::harness::{Case, Sample, for_each_case};

#[test]
fn rows_are_scaled_and_rotated() {
    for_each_case("hadamard", 20, |case| {
        let block = [3, case.pick(&[6_usize, 32, 64, 384])].map(Dim::from);
        let x = case.floats(&[&[case.dim(case.pick(&[1, 5]))], &block[..]].concat());
        let factors = case.weight(DType::F32, &block).broadcast(&x.shape());
        case.builder.apply(ops::Hadamard {}, &[x, factors])
    });
}

const TOKENS: usize = 200;
const K: usize = 128;

/// Correlated inputs with a few large channels go into a matrix in each layout, and into a table
/// that also gives embeddings.
fn model() -> Sample {
    let case = Case::new(0);
    let weight = |shape: [usize; 2]| case.weight(DType::F32, &shape.map(Dim::from));
    let gains = (0..K).map(|channel| if channel % 37 == 5 { 30.0 } else { 1.0 });
    let gains = case
        .builder
        .constant(Tensor::from_floats(DType::F32, &[K], gains));
    let tokens = case.symbol(TOKENS);
    let causes = case.input(DType::F32, &[tokens, 16_usize.into()]);
    let x = causes.matmul(weight([16, K])) * gains;
    let table = weight([70, K]);
    let ids = case.input(DType::I64, &[case.symbol(5)]);
    case.builder.output("columns", x.matmul(weight([K, 50])));
    case.builder
        .output("rows", x.matmul(weight([40, K]).transpose_matrix()));
    case.builder
        .output("logits", x.matmul(table.transpose_matrix()));
    case.builder.output("embeddings", table.gather(0, ids));
    case.finish()
}

fn answers(graph: &Graph, sample: &Sample) -> Vec<Datum> {
    evaluate(graph, &sample.inputs, &sample.sizes, &sample.weights).unwrap()
}

fn calibrated(format: WeightFormat, has_grams: bool, threads: usize) -> Sample {
    let mut sample = model();
    let plan = QuantizationPlan::calibrated(&sample.graph, format);
    let outputs = answers(&plan.with_statistics(&sample.graph, has_grams), &sample);
    let floats = |output: &Datum| output.tensor().unwrap().to_vec().unwrap();
    let measured = InputStatistics {
        rows: 100 * TOKENS,
        squares: floats(&outputs[4]),
        grams: outputs[5..].iter().map(floats).collect(),
    };
    let [name] = &Vec::from_iter(plan.rotations.keys().cloned())[..] else {
        panic!("all three matmuls share one rotation");
    };
    let statistics = [(name.clone(), measured)].into();
    let machine = contexts::best(threads).machine;
    sample.graph = quantize_weights(
        &sample.graph,
        &mut sample.weights,
        plan,
        statistics,
        machine,
    );
    sample
}

fn errors(sample: &Sample) -> Vec<f64> {
    let exact = model();
    let pairs = answers(&sample.graph, sample)
        .into_iter()
        .zip(answers(&exact.graph, &exact));
    pairs.map(|(own, exact)| distance(&own, &exact)).collect()
}

#[test]
fn calibration_and_feedback_each_lessen_the_error() {
    let mut plain = model();
    let plan = QuantizationPlan::plain(&plain.graph, WeightFormat::Int8);
    let machine = contexts::best(1).machine;
    plain.graph = quantize_weights(
        &plain.graph,
        &mut plain.weights,
        plan,
        BTreeMap::new(),
        machine,
    );
    let plain = errors(&plain);
    let rotated = errors(&calibrated(WeightFormat::Int8, false, 1));
    let fed_back = errors(&calibrated(WeightFormat::Int8, true, 1));
    for product in 0..3 {
        assert!(
            rotated[product] < 0.7 * plain[product],
            "{rotated:?} {plain:?}"
        );
        assert!(
            fed_back[product] < 0.7 * rotated[product],
            "{fed_back:?} {rotated:?}"
        );
    }
    assert!(rotated[3] < 0.02, "the embeddings: {rotated:?}");
}

#[test]
fn rotated_weights_run_and_do_not_depend_on_the_threads() {
    for (format, error) in [(WeightFormat::Int8, 0.03), (WeightFormat::Int4, 0.12)] {
        let mut sample = calibrated(format, true, 1);
        assert!(sample.weights == calibrated(format, true, 3).weights);
        assert!(
            errors(&sample).iter().all(|&own| own < error),
            "{:?}",
            errors(&sample)
        );
        sample.check(format.name());
        (sample.precision.weighted, sample.tolerance) = (Format::Auto, 3e-2);
        let kernels = sample.check(format.name());
        let rotations = kernels.iter().filter(|name| name.starts_with("hadamard"));
        assert_eq!(rotations.count(), 2, "{kernels:?}");
    }
}
