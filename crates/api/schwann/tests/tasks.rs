//! What only Rust's interface to texts and images has. `tests/test_encoders.py` compares the
//! answers with the real libraries.

use std::convert::Infallible;
use std::path::{Path, PathBuf};

use schwann::{ErrorKind, Input, Model, Options, PredictionKind, Samples, Task};

const TEXTS: [&str; 3] = ["the cat", "a cat on the mat, in the sun.", ""];

fn path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../../../tests")
        .join(name)
}

fn open(name: &str) -> Model {
    schwann::compile(path(&format!("encoders/{name}")), &Options::new()).unwrap()
}

#[test]
fn a_model_knows_its_tasks() {
    use Task::*;
    let cases: [(_, &[_], _); 6] = [
        ("encoders/bert", &[Embed], false),
        ("encoders/bert-reranker", &[Classify, Rerank], false),
        ("encoders/resnet", &[Classify], true),
        ("encoders/vit-base", &[Embed], true),
        ("checkpoints/gpt2", &[Generate], false),
        ("exported/bert.onnx", &[], false),
    ];
    for (name, tasks, reads_images) in cases {
        let model = schwann::compile(path(name), &Options::new()).unwrap();
        let able: Vec<_> = [Generate, Embed, Classify, Rerank]
            .into_iter()
            .filter(|&task| model.can(task))
            .collect();
        assert_eq!(
            (&able[..], model.reads_images()),
            (tasks, reads_images),
            "{name}"
        );
    }
}

#[test]
fn prepared_inputs_count_their_tokens_and_give_the_same_answers() {
    let model = open("bert");
    let prepared = TEXTS.map(|text| model.prepare(text).unwrap());
    assert_eq!(prepared.each_ref().map(Input::tokens), [4, 18, 2]);
    assert_eq!(model.embed(&prepared).unwrap(), model.embed(TEXTS).unwrap());
}

#[test]
fn a_text_over_the_limit_is_marked_or_refused() {
    let model = schwann::compile(path("encoders/bert"), &Options::new().max_length(4)).unwrap();
    let prepared = model.prepare_all(["the cat", "the cat a"]).unwrap();
    assert_eq!(
        prepared.iter().map(Input::is_truncated).collect::<Vec<_>>(),
        [false, true]
    );
    for long in [Input::from("the cat a"), prepared[1].clone()] {
        let error = model
            .embed([Input::from("the cat"), long].map(|input| input.truncate(false)))
            .unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Input);
        assert!(
            error
                .to_string()
                .starts_with("input 1 cannot be used: the text has more than the limit of 4")
        );
    }
}

#[test]
fn an_input_that_another_model_prepared_is_refused() {
    let error = open("mpnet")
        .embed([open("bert").prepare("the cat").unwrap()])
        .unwrap_err();
    assert!(
        error.kind() == ErrorKind::Input && error.to_string().contains("another model"),
        "{error}"
    );
}

#[test]
fn an_error_counts_from_the_first_input_of_a_long_call() {
    let photo = Input::pixels(1, 1, vec![0; 3]).unwrap();
    let inputs = std::iter::repeat_n(photo, 1000).chain([Input::image(*b"text")]);
    let error = open("vit").classify(inputs, 1).unwrap_err();
    assert!(
        error.kind() == ErrorKind::Input && error.to_string().starts_with("input 1000 "),
        "{error}"
    );
}

#[test]
fn pairs_of_different_queries_share_a_call() {
    let model = open("bert-reranker");
    let apart = [
        model.rerank("cat", ["the cat"]).unwrap(),
        model.rerank("dog", ["a mat"]).unwrap(),
    ]
    .concat();
    assert_eq!(
        model
            .score([Input::pair("cat", "the cat"), Input::pair("dog", "a mat")])
            .unwrap(),
        apart
    );
    assert!(
        model
            .score(["cat"])
            .unwrap_err()
            .to_string()
            .contains("pair")
    );
}

#[test]
fn pixels_must_fill_their_size() {
    for (width, height, bytes) in [(2, 2, 11), (0, 0, 0), (usize::MAX, 2, 6)] {
        assert_eq!(
            Input::pixels(width, height, vec![0; bytes])
                .unwrap_err()
                .kind(),
            ErrorKind::Input
        );
    }
}

#[test]
fn samples_of_texts_measure_the_error_of_the_embedding() {
    let samples = Samples::of_inputs(TEXTS.len(), |index| {
        Ok::<_, Infallible>(TEXTS[index].into())
    });
    let narrow = schwann::compile(
        path("encoders/bert"),
        &Options::new().auto_cast_type("bf16").samples(samples),
    )
    .unwrap();
    let [exact, rounded] =
        [&open("bert"), &narrow].map(|model| model.embed(TEXTS).unwrap().to_vec::<f32>().unwrap());
    // The vectors have a length of one.
    let squares: Vec<f32> = exact
        .iter()
        .zip(rounded)
        .map(|(a, b)| (a - b).powi(2))
        .collect();
    let worst = squares
        .chunks(16)
        .map(|row| row.iter().sum::<f32>().sqrt())
        .fold(0.0, f32::max);
    let measured = narrow.describe().precision.accuracy.unwrap().error;
    assert!(
        worst > 0.0 && (measured / f64::from(worst) - 1.0).abs() < 1e-3,
        "{measured} {worst}"
    );
}

#[test]
fn submitted_and_streamed_inputs_give_the_bits_of_a_blocking_call() {
    let model = open("bert");
    let texts: Vec<_> = (0..600).map(|index| "a cat ".repeat(index % 7)).collect();
    let expected = model.embed(&texts).unwrap().to_vec::<f32>().unwrap();

    let submitted: Vec<_> = texts
        .chunks(50)
        .map(|request| {
            model
                .submit_inputs(PredictionKind::Embedding, request)
                .unwrap()
        })
        .collect();
    let predictions = submitted
        .into_iter()
        .flat_map(|pending| pending.wait().unwrap());
    assert_eq!(
        predictions.flat_map(|one| one.values).collect::<Vec<_>>(),
        expected
    );

    let inputs = texts
        .into_iter()
        .map(|text| Ok(Input::from(text)))
        .enumerate();
    let stream = model
        .predict_stream(PredictionKind::Embedding, inputs)
        .unwrap();
    let mut streamed = Vec::new();
    for (count, (tag, prediction)) in stream.flat_map(Result::unwrap).enumerate() {
        assert_eq!(tag, count);
        streamed.extend(prediction.unwrap().values);
    }
    assert_eq!(streamed, expected);
}

#[test]
fn a_bad_input_of_a_stream_fails_alone() {
    let model = open("bert-reranker");
    let inputs = [
        Input::pair("cat", "a cat"),
        "no pair".into(),
        Input::pair("cat", "a mat"),
    ];
    let stream = model.predict_stream(
        PredictionKind::Relevance,
        inputs.into_iter().map(|input| ((), Ok(input))),
    );
    let outcomes = stream.unwrap().flat_map(Result::unwrap);
    assert_eq!(
        outcomes
            .map(|((), outcome)| outcome.is_ok())
            .collect::<Vec<_>>(),
        [true, false, true]
    );
}

#[test]
fn threads_that_call_at_once_get_their_own_answers() {
    let model = open("bert");
    let expected = TEXTS.map(|text| model.embed([text]).unwrap());
    std::thread::scope(|scope| {
        for (text, expected) in TEXTS.into_iter().zip(&expected) {
            let model = &model;
            scope.spawn(move || {
                for _ in 0..20 {
                    assert_eq!(&model.embed([text]).unwrap(), expected);
                }
            });
        }
    });
}
