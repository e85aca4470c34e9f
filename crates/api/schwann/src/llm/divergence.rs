//! Measures how far a language model's predictions are from those in `f32`.

use std::sync::Arc;
use std::time::{Duration, Instant};

use schwann_artifact::Definition;
use schwann_runtime::Store;

use super::reader::Reader;
use crate::language::KvCacheType;
use crate::{Accuracy, Error, Model, Samples};

/// The differences in the tokens so far.
#[derive(Default)]
struct Differences {
    tokens: usize,
    divergence: f64,
    /// The tokens after which both models find the same one likeliest.
    agreeing: usize,
    /// The relative L2 distance of the logits, in the worst passage.
    error: f64,
}

/// Compares `model` on the held-out passages of `samples` with the model that it was made from,
/// which is `exact` with the weights in `store`.
pub(crate) fn measure(
    model: Model,
    mut exact: Definition,
    store: Store,
    samples: &Samples,
) -> Result<(Model, Accuracy), Error> {
    KvCacheType::F32.store_in(&mut exact)?;
    let exact = Arc::new(Model::assemble(exact, store, &model.context)?);
    let model = Arc::new(model);
    let readers = [Reader::new(&model, |_| {})?, Reader::new(&exact, |_| {})?];
    let passages = readers[0].sample_passages(samples)?.held_out;

    let mut differences = Differences::default();
    let mut times = [Duration::from_nanos(1); 2];
    for passage in &passages {
        let mut logits = Vec::new();
        for (reader, time) in readers.iter().zip(&mut times) {
            let start = Instant::now();
            logits.push(reader.logits(passage)?);
            *time += start.elapsed();
        }
        differences.add(&logits[0], &logits[1], readers[0].vocab_size());
    }
    drop(readers);

    let tokens = differences.tokens as f64;
    let accuracy = Accuracy {
        samples: passages.len(),
        error: differences.error,
        mismatch_rate: None,
        top1_agreement: Some(differences.agreeing as f64 / tokens),
        kl_divergence: Some(differences.divergence / tokens).filter(|mean| mean.is_finite()),
        speedup: times[1].div_duration_f64(times[0]),
        worst_layers: Vec::new(),
        max_error: None,
        isa: model.context.processor(),
        release: crate::VERSION.into(),
    };
    let model = Arc::into_inner(model).expect("its reader is gone");
    Ok((model, accuracy))
}

impl Differences {
    /// Adds the logits of one passage.
    fn add(&mut self, actual: &[f32], expected: &[f32], vocab_size: usize) {
        let mut squared_error = 0.0;
        let mut squared_size = 0.0;
        for (actual, expected) in actual.chunks(vocab_size).zip(expected.chunks(vocab_size)) {
            let (actual_best, actual_total) = best_and_log_total(actual);
            let (expected_best, expected_total) = best_and_log_total(expected);
            self.tokens += 1;
            self.agreeing += usize::from(actual_best == expected_best);
            for (&actual, &expected) in actual.iter().zip(expected) {
                let [actual, expected] = [actual, expected].map(f64::from);
                let truth = expected - expected_total;
                self.divergence += truth.exp() * (truth - (actual - actual_total));
                squared_error += (actual - expected).powi(2);
                squared_size += expected.powi(2);
            }
        }
        let error = (squared_error / squared_size).sqrt();
        self.error = self.error.max(if error.is_finite() { error } else { 1.0 });
    }
}

/// The likeliest token, and the logarithm of the softmax's denominator.
fn best_and_log_total(logits: &[f32]) -> (usize, f64) {
    let best = (0..logits.len()).max_by(|&a, &b| logits[a].total_cmp(&logits[b]));
    let best = best.expect("a vocabulary has tokens");
    let largest = f64::from(logits[best]);
    let shares = logits
        .iter()
        .map(|&logit| (f64::from(logit) - largest).exp());
    (best, largest + shares.sum::<f64>().ln())
}
