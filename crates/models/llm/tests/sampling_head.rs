//! The sampling head, run by the reference evaluator, against the host's sampler. The model's
//! logits depend only on the last token.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use schwann_checkpoint::ModelConfig;
use schwann_ir::{Builder, DType, Datum, Dim, Graph, Sizes, Tensor, Type, evaluate};
use schwann_llm::{
    DeviceConfig, Engine, Error, KvCacheConfig, PageCopy, Prompt, SamplingParams, Scheduler,
    with_sampling_head,
};

/// Two whole blocks of the head, and a part of one.
const VOCAB_SIZE: usize = 300;
/// The tokens whose logits differ. The others repeat them.
const DISTINCT: usize = 20;

fn bigram_model(table: Vec<f32>) -> Graph {
    let builder = Builder::new();
    let input = |name, size| builder.input(name, Type::new(DType::I64, [Dim::symbol(size)]));
    let last = input("tokens", "T").gather(0, input("wanted", "R"));
    let table = builder.constant(Tensor::new(&[DISTINCT, table.len() / DISTINCT], table).unwrap());
    let row = last - last / DISTINCT as f64 * DISTINCT as f64;
    builder.output("logits", table.gather(0, row));
    builder.finish().unwrap()
}

/// Logits with many ties, and some that are minus infinity.
fn random_table() -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(1);
    let logit = |_| match random.u8(..60) {
        0 => f32::NEG_INFINITY,
        level => f32::from(level) / 4.0,
    };
    (0..DISTINCT * VOCAB_SIZE).map(logit).collect()
}

/// The counter has the rows of logits that have left the model.
fn engine(table: &[f32], has_head: bool) -> (Engine, Arc<AtomicUsize>) {
    let mut graph = bigram_model(table.to_vec());
    if has_head {
        graph = with_sampling_head(&graph).unwrap();
    }
    let counter = Arc::new(AtomicUsize::new(0));
    let downloaded = counter.clone();
    let forward = move |given: Vec<(&'static str, Tensor)>, _: &mut [&mut [u8]], _: &[PageCopy]| {
        let inputs = graph.inputs().iter().map(|port| {
            let (_, input) = given.iter().find(|(name, _)| **name == *port.name).unwrap();
            Datum::Tensor(input.clone())
        });
        let inputs: Vec<Datum> = inputs.collect();
        let outputs = evaluate(&graph, &inputs, &Sizes::default(), &BTreeMap::new()).unwrap();
        let outputs = outputs
            .iter()
            .map(|output| output.tensor().unwrap().clone());
        let outputs: Vec<Tensor> = outputs.collect();
        downloaded.fetch_add(outputs[0].shape()[0], Relaxed);
        Ok(outputs)
    };
    let model_config = ModelConfig {
        context_length: 64,
        vocab_size: table.len() / DISTINCT,
        ..ModelConfig::default()
    };
    let cache = KvCacheConfig {
        tensors: Vec::new(),
        tokens: 1024,
        prefix_caching: true,
    };
    let device = has_head.then_some(DeviceConfig {
        prefill_tokens: 64,
        has_sampling_head: true,
    });
    let scheduler = Scheduler::new(model_config, Box::new(forward), &cache, device).unwrap();
    (Engine::new(scheduler).unwrap(), counter)
}

fn sampling(temperature: f32, top_p: Option<f32>, min_p: Option<f32>) -> SamplingParams {
    SamplingParams {
        temperature: Some(temperature),
        top_p,
        min_p,
        seed: Some(5),
        max_tokens: Some(12),
        ..SamplingParams::default()
    }
}

/// The tokens of requests that run together.
fn generate(engine: &Engine, requests: &[SamplingParams]) -> Result<Vec<Vec<u32>>, Error> {
    let start = |params| engine.stream(Prompt::Tokens(vec![7; 14]), params).unwrap();
    let streams: Vec<_> = requests.iter().map(start).collect();
    let tokens = streams.into_iter().map(|stream| {
        let chunks = stream.collect::<Result<Vec<_>, _>>()?;
        Ok(chunks
            .into_iter()
            .flat_map(|chunk| chunk.token_ids)
            .collect())
    });
    tokens.collect()
}

/// Checks that the head gives the host's tokens, and returns the rows of logits that it took.
#[track_caller]
fn downloaded_rows(table: &[f32], requests: &[SamplingParams]) -> usize {
    let (on_device, downloaded) = engine(table, true);
    let expected = generate(&engine(table, false).0, requests).unwrap();
    assert_eq!(generate(&on_device, requests).unwrap(), expected);
    downloaded.load(Relaxed)
}

#[test]
fn the_head_gives_the_tokens_of_the_host_without_any_logits() {
    let requests = [
        sampling(0.0, None, None),
        sampling(1.5, None, None),
        sampling(1e-44, None, None),
        sampling(f32::MAX, None, None),
        sampling(2.0, None, Some(0.3)),
        sampling(3.0, Some(0.7), None),
        sampling(3.0, Some(0.6), Some(0.1)),
    ];
    assert_eq!(downloaded_rows(&random_table(), &requests), 0);
    assert_eq!(downloaded_rows(&random_table(), &requests[..2]), 0);
}

fn top_k(count: usize, top_p: Option<f32>, min_p: Option<f32>) -> SamplingParams {
    SamplingParams {
        top_k: Some(count),
        ..sampling(4.0, top_p, min_p)
    }
}

#[test]
fn top_k_keeps_ties_and_leaves_other_rows_alone() {
    let requests = [
        top_k(1, None, None),
        top_k(20, None, None),
        sampling(4.0, None, None),
        top_k(64, Some(0.9), None),
        top_k(50, Some(0.9), Some(0.7)),
    ];
    assert_eq!(downloaded_rows(&random_table(), &requests), 0);
    assert_eq!(
        downloaded_rows(&random_table(), &[top_k(65, None, None)]),
        12
    );
}

#[test]
fn top_k_finds_its_tokens_among_more_blocks_than_it_keeps() {
    let mut random = fastrand::Rng::with_seed(2);
    let table: Vec<f32> = (0..DISTINCT * 9000).map(|_| random.f32()).collect();
    let brief = |count| SamplingParams {
        max_tokens: Some(2),
        ..top_k(count, None, None)
    };
    assert_eq!(downloaded_rows(&table, &[brief(64), brief(3)]), 0);
}

#[test]
fn a_nucleus_that_all_draws_miss_is_sampled_from_the_logits() {
    let rows = downloaded_rows(&random_table(), &[sampling(9.0, Some(0.05), None)]);
    assert!((1..12).contains(&rows), "{rows}");
}

#[test]
fn only_the_requests_that_need_logits_get_them() {
    let with_logprobs = SamplingParams {
        logprobs: Some(2),
        ..sampling(1.0, None, None)
    };
    let requests = [sampling(0.0, None, None), with_logprobs];
    assert_eq!(downloaded_rows(&random_table(), &requests), 12);
    let forked = SamplingParams {
        outputs: Some(3),
        ..sampling(1.0, None, None)
    };
    assert_eq!(downloaded_rows(&random_table(), &[forked]), 1);
}

#[test]
fn logits_that_are_not_finite_follow_the_rules_of_the_host() {
    let requests = [
        sampling(0.0, None, None),
        sampling(1.0, None, None),
        sampling(1.0, Some(0.9), None),
        top_k(5, None, None),
    ];
    let mut table = random_table();
    table[7 * VOCAB_SIZE + 200] = f32::NAN;
    assert!(downloaded_rows(&table, &requests) > 0);

    table[7 * VOCAB_SIZE + 200] = f32::INFINITY;
    for table in [table, vec![f32::NEG_INFINITY; DISTINCT * VOCAB_SIZE]] {
        for request in requests.chunks(1) {
            let outcome = generate(&engine(&table, true).0, request);
            assert!(matches!(outcome, Err(Error::NotFinite)));
        }
    }
}
