//! Speculative decoding and parallel sampling, with a model whose logits depend on every token that
//! it finds in its KV cache.

use std::collections::HashMap;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use fastrand::Rng;
use schwann_checkpoint::{ModelConfig, PAGE_SIZE};
use schwann_ir::Tensor;
use schwann_llm::{
    Completion, DeviceConfig, Drafter, Engine, EngineOptions, Error, KvCacheConfig, KvTensorSize,
    ModelDrafter, NgramDrafter, PageCopy, SamplingParams, Scheduler, Task, ThreadPool,
};

const VOCAB_SIZE: usize = 200;
const END: u32 = 0;

#[derive(Clone, Copy)]
struct Mock {
    /// The likeliest token is the last one plus this, in a cycle of 1 to 40.
    stride: u32,
    /// How often the likeliest token is a random one instead.
    surprise: f32,
    context_length: usize,
    cache_tokens: usize,
    prefix_caching: bool,
    device: Option<DeviceConfig>,
}

const MOCK: Mock = Mock {
    stride: 1,
    surprise: 0.0,
    context_length: 1000,
    cache_tokens: 16_000,
    prefix_caching: true,
    device: None,
};

/// The number of tokens in each run of a model.
type Runs = Arc<Mutex<Vec<usize>>>;

impl Mock {
    fn logits(self, tokens: &[u32]) -> Vec<f32> {
        let digest = tokens.iter().fold(7_u64, |digest, &token| {
            digest.wrapping_mul(1_000_003).wrapping_add(token.into())
        });
        let mut rng = Rng::with_seed(digest);
        let mut logits: Vec<f32> = (0..VOCAB_SIZE).map(|_| rng.f32()).collect();
        let likeliest = if rng.f32() < self.surprise {
            rng.u32(..VOCAB_SIZE as u32)
        } else {
            (tokens[tokens.len() - 1] + self.stride - 1) % 40 + 1
        };
        logits[likeliest as usize] += 8.0;
        logits
    }

    /// Its cache holds each token as a byte.
    fn scheduler(self) -> (Scheduler, Runs) {
        let runs = Runs::default();
        let record = runs.clone();
        let forward = move |inputs: Vec<(&'static str, Tensor)>,
                            cache: &mut [&mut [u8]],
                            copies: &[PageCopy]| {
            let cache = &mut *cache[0];
            for copy in copies.iter().filter(|_| self.device.is_some()) {
                let from = copy.from * PAGE_SIZE;
                cache.copy_within(from..from + PAGE_SIZE, copy.to * PAGE_SIZE);
            }
            let indices = |tensor: Tensor| tensor.ints().into_iter().map(|x| x as usize).collect();
            let inputs: HashMap<_, Vec<usize>> = inputs
                .into_iter()
                .map(|(name, tensor)| (name, indices(tensor)))
                .collect();
            record.lock().unwrap().push(inputs["tokens"].len());
            for (&token, &slot) in inputs["tokens"].iter().zip(&inputs["slots"]) {
                cache[slot] = token as u8;
            }
            let offsets = &inputs["query_offsets"];
            let columns = inputs["page_table"].len() / (offsets.len() - 1);
            let mut logits = Vec::new();
            for &row in &inputs["wanted"] {
                let sequence = offsets.partition_point(|&offset| offset <= row) - 1;
                let pages = &inputs["page_table"][sequence * columns..];
                let tokens: Vec<u32> = (0..=inputs["positions"][row])
                    .map(|at| cache[pages[at / PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE].into())
                    .collect();
                logits.extend(self.logits(&tokens));
            }
            let shape = [inputs["wanted"].len(), VOCAB_SIZE];
            Ok(vec![Tensor::new(&shape, logits).unwrap()])
        };
        let cache = KvCacheConfig {
            tensors: vec![KvTensorSize {
                heads: 1,
                page_bytes: PAGE_SIZE,
            }],
            tokens: self.cache_tokens,
            prefix_caching: self.prefix_caching,
        };
        let scheduler = Scheduler::new(self.config(), Box::new(forward), &cache, self.device);
        (scheduler.unwrap(), runs)
    }

    fn config(self) -> ModelConfig {
        ModelConfig {
            architecture: "test".into(),
            context_length: self.context_length,
            vocab_size: VOCAB_SIZE,
            end_tokens: vec![END],
            ..ModelConfig::default()
        }
    }

    fn engine(self, drafter: Option<Box<dyn Drafter>>) -> (Engine, Runs) {
        let (scheduler, runs) = self.scheduler();
        let options = EngineOptions {
            drafter,
            thread_pool: None,
        };
        (Engine::with_options(scheduler, options).unwrap(), runs)
    }

    fn drafter(self) -> (Option<Box<dyn Drafter>>, Runs) {
        let (scheduler, runs) = self.scheduler();
        let drafter = ModelDrafter::new(scheduler, &MOCK.config(), 0.1).unwrap();
        (Some(Box::new(drafter)), runs)
    }
}

fn ngram() -> Option<Box<dyn Drafter>> {
    Some(Box::new(NgramDrafter::default()))
}

/// The mock's own cycle.
fn cycle(length: usize) -> Vec<u32> {
    (1..=40).cycle().take(length).collect()
}

fn greedy(max_tokens: usize) -> SamplingParams {
    SamplingParams {
        max_tokens: Some(max_tokens),
        ignore_eos: true,
        ..Default::default()
    }
}

fn generate(engine: &Engine, prompt: &[u32], params: &SamplingParams) -> Completion {
    let stream = engine.stream(prompt.into(), params).unwrap();
    stream.complete().unwrap()
}

fn random_params(rng: &mut Rng) -> SamplingParams {
    let common = SamplingParams {
        max_tokens: Some(rng.usize(1..90)),
        ignore_eos: rng.bool(),
        ..Default::default()
    };
    match rng.usize(..6) {
        0 => SamplingParams {
            beams: Some(2),
            ..common
        },
        1 | 2 => SamplingParams {
            seed: Some(rng.u64(..)),
            top_p: rng.bool().then_some(0.97),
            outputs: Some(rng.usize(1..4)),
            logprobs: Some(1),
            ..common
        },
        _ => SamplingParams {
            frequency_penalty: rng.bool().then_some(3.0),
            logprobs: Some(1),
            ..common
        },
    }
}

/// Runs some requests together, and then prompts that find their pages in the prefix cache.
fn answers(engine: &Engine, seed: u64) -> Vec<Completion> {
    let mut rng = Rng::with_seed(seed);
    let mut streams = Vec::new();
    for _ in 0..rng.usize(1..5) {
        let prompt = cycle(rng.usize(1..90));
        let stream = engine.stream(prompt[..].into(), &random_params(&mut rng));
        streams.push((prompt, stream.unwrap()));
    }
    let mut answers = Vec::new();
    for (mut prompt, stream) in streams {
        let answer = stream.complete().unwrap();
        prompt.extend(&answer.token_ids);
        prompt.truncate(95);
        answers.push(answer);
        answers.push(generate(engine, &prompt, &random_params(&mut rng)));
    }
    answers
}

#[test]
fn drafts_change_no_answer() {
    let mut accepted = [0; 2];
    let mut rejected = [0; 2];
    for seed in 0..150 {
        let mut rng = Rng::with_seed(seed);
        let target = Mock {
            surprise: rng.choice([0.0, 0.05, 0.3]).unwrap(),
            context_length: rng.choice([100, 1000]).unwrap(),
            cache_tokens: rng.choice([96, 160, 4000]).unwrap(),
            prefix_caching: rng.usize(..4) > 0,
            device: (seed % 5 == 0).then_some(DeviceConfig {
                prefill_tokens: 512,
                has_sampling_head: false,
            }),
            ..MOCK
        };
        let draft = Mock {
            surprise: rng.choice([0.0, 0.2]).unwrap(),
            context_length: rng.choice([60, 1000]).unwrap(),
            cache_tokens: rng.choice([64, 4000]).unwrap(),
            ..target
        };
        let expected = answers(&target.engine(None).0, seed);
        for (index, drafter) in [ngram(), draft.drafter().0].into_iter().enumerate() {
            let (engine, _) = target.engine(drafter);
            assert!(answers(&engine, seed) == expected, "{seed}, {index}");
            let stats = engine.draft_stats().unwrap();
            accepted[index] += stats.accepted_tokens;
            rejected[index] += stats.drafted_tokens - stats.accepted_tokens;
        }
    }
    let mut counts = accepted.iter().chain(&rejected);
    assert!(
        counts.all(|&count| count > 1000),
        "{accepted:?} {rejected:?}"
    );
}

#[test]
fn a_quotation_takes_few_steps_and_the_stream_counts_them() {
    let (engine, runs) = MOCK.engine(ngram());
    let mut stream = engine.stream(cycle(80).into(), &greedy(200)).unwrap();
    assert_eq!(stream.by_ref().count(), 200);
    let stats = stream.draft_stats();
    assert_eq!(stats, engine.draft_stats().unwrap());
    assert_eq!(stats.steps, runs.lock().unwrap().len());
    assert_eq!(stats.steps + stats.accepted_tokens, 200);
    assert_eq!(stats.acceptance_rate(), Some(1.0));
    assert!(stats.tokens_per_step() > 10.0, "{stats:?}");
}

#[test]
fn lookup_stops_drafting_where_it_fails() {
    // Every token has a match, and most pairs of tokens do, but none predicts anything.
    let target = Mock {
        surprise: 1.0,
        context_length: 16_000,
        ..MOCK
    };
    let mut rng = Rng::with_seed(1);
    let prompt: Vec<u32> = (0..15_000).map(|_| rng.u32(..VOCAB_SIZE as u32)).collect();
    let (engine, _) = target.engine(ngram());
    generate(&engine, &prompt, &greedy(300));
    let stats = engine.draft_stats().unwrap();
    assert!((1..10).contains(&stats.drafted_tokens), "{stats:?}");
}

#[test]
fn a_good_draft_model_computes_each_token_about_once() {
    let (drafter, draft_runs) = MOCK.drafter();
    let (engine, _) = MOCK.engine(drafter);
    generate(&engine, &[1], &greedy(39));
    let stats = engine.draft_stats().unwrap();
    assert!(stats.tokens_per_step() > 4.0, "{stats:?}");
    assert!(draft_runs.lock().unwrap().iter().sum::<usize>() <= 39);
}

#[test]
fn a_bad_draft_model_runs_only_now_and_then() {
    let (drafter, draft_runs) = Mock { stride: 2, ..MOCK }.drafter();
    let target = Mock {
        surprise: 1.0,
        ..MOCK
    };
    let (engine, _) = target.engine(drafter);
    generate(&engine, &[1], &greedy(600));
    assert!(engine.draft_stats().unwrap().drafted_tokens < 40);
    let draft_runs = draft_runs.lock().unwrap().len();
    assert!((20..70).contains(&draft_runs), "{draft_runs}");
}

#[test]
fn large_batches_and_beams_get_no_drafts() {
    let many = SamplingParams {
        outputs: Some(17),
        seed: Some(1),
        ..greedy(20)
    };
    let beams = SamplingParams {
        beams: Some(2),
        ..greedy(20)
    };
    for params in [many, beams] {
        let (drafter, draft_runs) = MOCK.drafter();
        let (engine, _) = MOCK.engine(drafter);
        generate(&engine, &cycle(80), &params);
        assert_eq!(engine.draft_stats().unwrap().drafted_tokens, 0);
        assert!(draft_runs.lock().unwrap().is_empty());
    }
}

#[test]
fn a_draft_model_needs_the_same_vocabulary() {
    let other = ModelConfig {
        vocab_size: 7,
        ..MOCK.config()
    };
    let refused = ModelDrafter::new(MOCK.scheduler().0, &other, 0.1);
    assert!(matches!(refused, Err(Error::DraftModel(_))));
}

#[test]
fn sampling_on_other_threads_changes_no_answer() {
    let target = Mock {
        surprise: 0.1,
        ..MOCK
    };
    let shared_tasks = Arc::new(AtomicUsize::new(0));
    for seed in 0..5 {
        let counter = shared_tasks.clone();
        let run = move |tasks: Vec<Task>| {
            counter.fetch_add(tasks.len(), Relaxed);
            std::thread::scope(|scope| {
                for task in tasks.into_iter().rev() {
                    scope.spawn(task);
                }
            });
        };
        let options = EngineOptions {
            drafter: ngram(),
            thread_pool: Some(ThreadPool {
                threads: 4,
                run: Box::new(run),
            }),
        };
        let engine = Engine::with_options(target.scheduler().0, options).unwrap();
        assert!(answers(&engine, seed) == answers(&target.engine(None).0, seed));
    }
    assert!(shared_tasks.load(Relaxed) > 100);
}

#[test]
fn more_threads_take_larger_steps() {
    let target = Mock {
        context_length: 4000,
        prefix_caching: false,
        ..MOCK
    };
    for (threads, prefill_tokens, sequences) in [(2, 256, 128), (64, 2048, 512)] {
        let (scheduler, runs) = target.scheduler();
        let mut scheduler = scheduler.with_threads(threads);
        let long = scheduler.add_request(&[&cycle(3000)]).unwrap()[0];
        scheduler.step(|_| None).unwrap();
        assert_eq!(*runs.lock().unwrap(), [prefill_tokens]);

        scheduler.remove(long);
        scheduler.add_request(&[&[1][..]; 600]).unwrap();
        assert_eq!(scheduler.step(|_| None).unwrap().len(), sequences);
    }
}
