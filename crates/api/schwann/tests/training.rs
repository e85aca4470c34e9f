//! Fine-tunes miniature checkpoints through the public interface.

use std::fs;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use schwann::train::{self, Dataset, Event, FineTuning, Parallelism, Summary, Workload};
use schwann::{ErrorKind, Options};

fn fixture(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../../../tests")
        .join(path)
}

/// A classifier of 32 texts, in 4 updates an epoch.
fn classifier(output: &Path) -> FineTuning {
    let reviews = [("a fine film", "good"), ("what a waste of time", "bad")];
    let data = Dataset::from_labeled_texts(reviews.repeat(20)).validation_fraction(0.2);
    FineTuning::new(fixture("encoders/bert"), data, output)
        .learning_rate(1e-2)
        .options(Options::new().threads(1))
}

/// Also returns the loss of each update.
fn train(run: &FineTuning) -> (Summary, Vec<f64>) {
    let mut losses = Vec::new();
    let summary = run.run_with(|event| {
        if let Event::Update(update) = event {
            losses.push(update.loss);
        }
        ControlFlow::Continue(())
    });
    (summary.unwrap(), losses)
}

#[test]
fn a_classifier_learns_its_labels_and_compiles() {
    let output = tempfile::tempdir().unwrap();
    let (summary, losses) = train(&classifier(output.path()).epochs(8));
    assert_eq!((summary.data.examples, summary.data.held_out), (32, 8));
    assert_eq!((summary.updates, losses.len()), (32, 32));
    let labels: Vec<&str> = summary
        .data
        .classes
        .iter()
        .map(|class| &*class.label)
        .collect();
    assert_eq!(labels, ["bad", "good"]);
    assert!(losses[31] < losses[0] / 4.0, "{losses:?}");
    assert_eq!(summary.validation.unwrap().accuracy, Some(1.0));
    schwann::compile(output.path(), &Options::new().cache(false)).unwrap();
}

#[test]
fn a_cancelled_run_resumes_to_the_same_bits() {
    let unbroken = tempfile::tempdir().unwrap();
    let (_, losses) = train(&classifier(unbroken.path()));

    let output = tempfile::tempdir().unwrap();
    let run = classifier(output.path());
    let cancelled = run.run_with(|event| match event {
        Event::Update(update) if update.number == 6 => ControlFlow::Break(()),
        _ => ControlFlow::Continue(()),
    });
    assert_eq!(cancelled.unwrap_err().kind(), ErrorKind::Cancelled);
    let run = run.resume(true);
    let error = run.clone().seed(1).run().unwrap_err();
    assert!(error.to_string().contains("another `seed`"), "{error}");
    // The last checkpoint is that of the first epoch.
    assert_eq!(train(&run).1, losses[4..]);
    let weights = |folder: &Path| fs::read(folder.join("model.safetensors")).unwrap();
    assert!(weights(output.path()) == weights(unbroken.path()));
}

#[test]
fn zero1_ranks_on_threads_shard_the_optimizer() {
    let alone = tempfile::tempdir().unwrap();
    let (whole, _) = train(&classifier(alone.path()).epochs(1));
    let output = tempfile::tempdir().unwrap();
    let parallelism = Parallelism::new().dp_degree(2).zero1(true);
    let (sharded, losses) = train(&classifier(output.path()).epochs(1).parallelism(parallelism));
    assert_eq!(losses.len(), whole.updates);
    assert_eq!(sharded.weight_bytes, whole.weight_bytes);
    assert!(sharded.optimizer_bytes < whole.optimizer_bytes * 6 / 10);
}

#[test]
fn unusable_settings_and_data_are_refused() {
    let output = tempfile::tempdir().unwrap();
    let run = classifier(output.path());
    for wrong in [
        run.clone().batch_size(0),
        run.clone().learning_rate(f64::NAN),
        run.clone().options(Options::new().replicas(2)),
        run.clone().parallelism(Parallelism::new().zero1(true)),
        run.clone().parallelism(Parallelism::new().tp_degree(0)),
    ] {
        assert_eq!(wrong.run().unwrap_err().kind(), ErrorKind::Option);
    }
    let unlabeled = Dataset::from_texts(["a fine film"]);
    let run = FineTuning::new(fixture("encoders/bert"), unlabeled, output.path());
    assert_eq!(run.run().unwrap_err().kind(), ErrorKind::Input);
}

#[test]
fn an_estimate_divides_the_weights_among_the_stages() {
    let model = fixture("checkpoints/llama2");
    let workload = Workload {
        batch_size: 2,
        length: 8,
        accumulation: 2,
        checkpointing: false,
    };
    let whole = train::estimate(&model, workload, &Parallelism::new()).unwrap();
    assert_eq!(whole[0].optimizer, 2 * whole[0].weights);
    let stages = train::estimate(&model, workload, &Parallelism::new().pp_degree(2)).unwrap();
    assert_eq!(stages.len(), 2);
    assert!(stages.iter().all(|stage| stage.weights < whole[0].weights));
}
