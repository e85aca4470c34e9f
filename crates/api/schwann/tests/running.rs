//! What only Rust offers: operators as a trait, the caller's memory for outputs, and runs that stop
//! when dropped.

use std::error::Error;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Arc, Mutex};

use schwann::{Call, DType, ErrorKind, Model, Operator, Options, Tensor, Value};

type Outcome<T> = Result<T, Box<dyn Error + Send + Sync>>;

fn digits(options: &Options) -> Model {
    schwann::compile("../../../examples/digits/model.onnx", options).unwrap()
}

fn images(batch: usize) -> Tensor {
    Tensor::new(
        &[batch, 1, 8, 8],
        (0..batch * 64).map(|at| (at % 11) as f32 / 10.0).collect(),
    )
    .unwrap()
}

fn assert_reads_digits(model: &Model) {
    let [found, expected] = [model, &digits(&Options::new())].map(|model| {
        model
            .run([("image", &images(9))])
            .unwrap()
            .get("probabilities")
            .unwrap()
            .to_vec::<f32>()
            .unwrap()
    });
    assert!(
        found
            .iter()
            .zip(expected)
            .all(|(a, b)| (a - b).abs() < 1e-5)
    );
}

/// Takes the place of the standard operator, after calling its function.
struct Relu<F>(F);

impl<F: Fn() + Send + Sync + 'static> Operator for Relu<F> {
    fn shapes(&self, inputs: &[(DType, Vec<i64>)], call: &Call) -> Outcome<Vec<(DType, Vec<i64>)>> {
        assert!(call.attribute("alpha").is_none());
        Ok(inputs.into())
    }

    fn compute(&self, inputs: &[Tensor], call: &Call) -> Outcome<Vec<Tensor>> {
        let mut values = inputs[0].to_vec::<f32>()?;
        self.0();
        call.for_each(values.chunks_mut(7), |chunk| {
            chunk.iter_mut().for_each(|x| *x = x.max(0.0))
        });
        Ok(vec![Tensor::new(inputs[0].shape(), values)?])
    }
}

fn with_relu(before: impl Fn() + Send + Sync + 'static) -> Options {
    Options::new().operator("", "Relu", Relu(before))
}

/// The file is the model of the first line, saved for `avx2`, and never changes.
#[test]
fn an_operator_replaces_a_standard_one_and_a_stored_model_still_calls_it() {
    assert_reads_digits(&digits(&with_relu(|| ())));
    let stored = "tests/data/custom-format-1.schwann";
    assert_reads_digits(&schwann::load(stored, &with_relu(|| ())).unwrap());
    let error = schwann::load(stored, &Options::new()).unwrap_err();
    assert!(
        error.kind() == ErrorKind::Model && error.to_string().contains("`ai.onnx.Relu`"),
        "{error}"
    );
}

#[test]
fn a_panic_in_a_submitted_run_is_its_error() {
    let model = Arc::new(digits(&with_relu(|| panic!("on purpose"))));
    for _ in 0..2 {
        assert!(
            model
                .submit([("image", Value::Tensor(images(1)))])
                .wait()
                .unwrap_err()
                .to_string()
                .contains("panicked")
        );
    }
}

#[test]
fn dropping_a_submission_stops_its_run() {
    let (tell, calls): (SyncSender<()>, _) = sync_channel(8);
    let (resume, resumed) = sync_channel::<()>(0);
    let resumed = Mutex::new(resumed);
    let model = Arc::new(digits(&with_relu(move || {
        tell.send(()).unwrap();
        _ = resumed.lock().unwrap().recv();
    })));
    assert!(model.graph_text().matches("custom(").count() > 1);
    let pending = model.submit([("image", Value::Tensor(images(1)))]);
    calls.recv().unwrap();
    drop((pending, model, resume));
    assert_eq!(calls.iter().count(), 0, "it went on to the next operator");
}

#[test]
fn outputs_land_in_the_callers_memory() {
    let model = digits(&Options::new());
    let images = images(3);
    let memory = vec![0_u8; 200];
    let start = memory.as_ptr();
    let outputs = model
        .run_into([("image", &images)], [("probabilities", memory)])
        .unwrap();
    assert_eq!(
        outputs.get("probabilities").unwrap().as_bytes().as_ptr(),
        start
    );
    assert_eq!(outputs, model.run([("image", &images)]).unwrap());
    let error = model
        .run_into([("image", &images)], [("probabilities", [0; 8])])
        .unwrap_err();
    assert_eq!(
        error.to_string(),
        "output `probabilities` needs 120 bytes, and its memory has 8"
    );
}
