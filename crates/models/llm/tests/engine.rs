//! Requests that join, leave and fail, with a model that only records how many tokens each step
//! computes.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use schwann_checkpoint::{ModelConfig, PAGE_SIZE};
use schwann_ir::Tensor;
use schwann_llm::{
    Cancellation, Engine, Error, KvCacheConfig, KvTensorSize, PageCopy, SamplingParams, Scheduler,
    Stream,
};

const VOCAB_SIZE: usize = 4;
/// Prompts with these tokens make a step fail, and panic.
const FAILING: u32 = 2;
const PANICKING: u32 = 3;

#[derive(Clone, Default)]
struct Steps(Arc<Mutex<Vec<usize>>>);

impl Steps {
    fn take(&self) -> Vec<usize> {
        std::mem::take(&mut self.0.lock().unwrap())
    }
}

fn engine() -> (Engine, Steps) {
    let steps = Steps::default();
    let record = steps.clone();
    let forward =
        move |inputs: Vec<(&'static str, Tensor)>, _: &mut [&mut [u8]], _: &[PageCopy]| {
            let inputs: HashMap<_, _> = inputs
                .into_iter()
                .map(|(name, values)| (name, values.ints()))
                .collect();
            assert!(!inputs["tokens"].contains(&PANICKING.into()));
            if inputs["tokens"].contains(&FAILING.into()) {
                return Err("it failed".into());
            }
            record.0.lock().unwrap().push(inputs["tokens"].len());
            let rows = inputs["wanted"].len();
            Ok(vec![
                Tensor::new(
                    &[rows, VOCAB_SIZE],
                    [1.0_f32, 0.0, -99.0, -99.0].repeat(rows),
                )
                .unwrap(),
            ])
        };
    let model_config = ModelConfig {
        architecture: "test".into(),
        context_length: 4096,
        vocab_size: VOCAB_SIZE,
        ..ModelConfig::default()
    };
    let cache = KvCacheConfig {
        tensors: vec![KvTensorSize {
            heads: 1,
            page_bytes: PAGE_SIZE,
        }],
        tokens: 4096,
        prefix_caching: false,
    };
    (
        Engine::new(Scheduler::new(model_config, Box::new(forward), &cache, None).unwrap())
            .unwrap(),
        steps,
    )
}

fn start(engine: &Engine, prompt: &[u32], params: SamplingParams) -> Stream {
    engine.stream(prompt.into(), &params).unwrap()
}

#[track_caller]
fn assert_is_idle(engine: &Engine, steps: &Steps) {
    steps.take();
    start(
        engine,
        &[0; 5],
        SamplingParams {
            max_tokens: Some(3),
            ..Default::default()
        },
    )
    .complete()
    .unwrap();
    assert_eq!(steps.take(), [5, 1, 1], "nothing else is computed");
}

#[test]
fn a_caller_that_finds_a_step_taken_lets_the_others_have_the_lock_first() {
    let (engine, steps) = engine();
    let turns = AtomicUsize::new(0);
    let has_one_turn = SamplingParams {
        cancellation: Some(Cancellation(Arc::new(move || {
            turns.fetch_add(1, Ordering::Relaxed) > 0
        }))),
        ..Default::default()
    };
    let mut first = start(&engine, &[0; 5], SamplingParams::default());
    let mut waiting = start(&engine, &[0; 999], has_one_turn);
    first.next();
    assert!(matches!(waiting.next(), Some(Err(Error::Cancelled))));
    assert_eq!(steps.take().len(), 1);
}

#[test]
fn a_new_request_joins_the_batch() {
    let (engine, steps) = engine();
    let mut first = start(
        &engine,
        &[0; 5],
        SamplingParams {
            max_tokens: Some(4),
            ..Default::default()
        },
    );
    first.next();
    start(
        &engine,
        &[0; 7],
        SamplingParams {
            max_tokens: Some(2),
            outputs: Some(3),
            ..Default::default()
        },
    )
    .complete()
    .unwrap();
    assert_eq!(first.count(), 3);
    assert_eq!(steps.take(), [5, 1 + 7, 1 + 3, 1]);
}

#[test]
fn dropping_a_stream_stops_its_work() {
    let (engine, steps) = engine();
    drop(start(&engine, &[0; 9], SamplingParams::default()));
    assert_is_idle(&engine, &steps);

    let mut decoding = start(
        &engine,
        &[0; 9],
        SamplingParams {
            outputs: Some(3),
            ..Default::default()
        },
    );
    let searching = start(
        &engine,
        &[0],
        SamplingParams {
            beams: Some(2),
            ..Default::default()
        },
    );
    let prefilling = start(&engine, &[0; 4000], SamplingParams::default());
    decoding.nth(4).unwrap().unwrap();
    assert!(
        (100..4000).contains(&steps.take().iter().sum::<usize>()),
        "the long prompt is partly prefilled"
    );
    drop((decoding, searching, prefilling));
    assert_is_idle(&engine, &steps);
}

#[test]
fn a_caller_can_cancel_during_prefill() {
    let (engine, steps) = engine();
    let watched = steps.clone();
    let mut stream = start(
        &engine,
        &[0; 4000],
        SamplingParams {
            cancellation: Some(Cancellation(Arc::new(move || !watched.take().is_empty()))),
            ..Default::default()
        },
    );
    assert!(matches!(stream.next(), Some(Err(Error::Cancelled))));
    assert!(stream.next().is_none());
    assert_is_idle(&engine, &steps);
}

#[test]
fn a_failed_step_ends_its_requests_and_no_later_ones() {
    let (engine, steps) = engine();
    for stream in [0, FAILING].map(|token| start(&engine, &[token], SamplingParams::default())) {
        assert_eq!(stream.complete().unwrap_err().to_string(), "it failed");
    }
    assert_is_idle(&engine, &steps);
}

#[test]
fn nobody_waits_for_a_step_that_panicked() {
    let (engine, _) = engine();
    let [bystander, culprit] =
        [0, PANICKING].map(|token| start(&engine, &[token], SamplingParams::default()));
    assert!(catch_unwind(AssertUnwindSafe(|| culprit.complete())).is_err());
    assert!(matches!(bystander.complete(), Err(Error::Broken)));
}

#[test]
fn the_prompts_of_a_batch_are_one_request() {
    let (engine, steps) = engine();
    let prompts = (1..=100).map(|length| vec![0; 1 + length % 2].into());
    let batch = engine
        .stream_batch(
            prompts,
            &SamplingParams {
                max_tokens: Some(9),
                outputs: Some(2),
                ..Default::default()
            },
        )
        .unwrap();
    start(
        &engine,
        &[0; 7],
        SamplingParams {
            max_tokens: Some(3),
            ..Default::default()
        },
    )
    .complete()
    .unwrap();
    assert_eq!(steps.take().len(), 3);
    let completions = batch.complete_each().unwrap();
    assert_eq!(completions.len(), 100);
    for (length, completion) in (1..).zip(completions) {
        assert_eq!(
            (completion.prompt_tokens, completion.token_ids.len()),
            (1 + length % 2, 9)
        );
        assert_eq!(completion.alternatives[0].token_ids.len(), 9);
    }

    assert!(
        engine
            .stream_batch([vec![0].into(), vec![9].into()], &SamplingParams::default())
            .is_err()
    );
    assert_is_idle(&engine, &steps);
}
