//! The scheduler, with a model whose logits tell exactly which tokens it found in the cache.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use fastrand::Rng;
use schwann_checkpoint::{ModelConfig, PAGE_SIZE};
use schwann_ir::Tensor;
use schwann_llm::{
    DeviceConfig, KvCacheConfig, KvTensorSize, PageCopy, Prediction, Scheduler, SchedulerError,
    SequenceId,
};

const VOCAB_SIZE: usize = 3;
const CONTEXT: usize = 700;

fn digest(tokens: impl Iterator<Item = u32>) -> f32 {
    tokens.fold(1, |sum, token| (sum * 31 + token + 1) % 100_003) as f32
}

fn scheduler(
    tokens: usize,
    prefix_caching: bool,
    decoder_start: Option<u32>,
) -> (Scheduler, Arc<AtomicUsize>) {
    scheduler_on(None, tokens, prefix_caching, decoder_start)
}

/// Its cache holds each token as a byte. The counter has the tokens that it has computed.
fn scheduler_on(
    device: Option<DeviceConfig>,
    tokens: usize,
    prefix_caching: bool,
    decoder_start: Option<u32>,
) -> (Scheduler, Arc<AtomicUsize>) {
    let counter = Arc::new(AtomicUsize::new(0));
    let computed = counter.clone();
    let forward = move |inputs: Vec<(&'static str, Tensor)>,
                        cache: &mut [&mut [u8]],
                        copies: &[PageCopy]| {
        for copy in copies.iter().filter(|_| device.is_some()) {
            let from = copy.from * PAGE_SIZE;
            cache[0].copy_within(from..from + PAGE_SIZE, copy.to * PAGE_SIZE);
        }
        let inputs: HashMap<_, Vec<usize>> = inputs
            .into_iter()
            .map(|(name, values)| {
                (
                    name,
                    values.ints().into_iter().map(|x| x as usize).collect(),
                )
            })
            .collect();
        computed.fetch_add(inputs["tokens"].len(), Relaxed);
        for (tokens, slots) in [("tokens", "slots"), ("source_tokens", "source_slots")] {
            let new = inputs
                .get(tokens)
                .into_iter()
                .flat_map(|tokens| tokens.iter().zip(&inputs[slots]));
            for (&token, &slot) in new {
                cache[0][slot] = token as u8;
            }
        }
        let rows = inputs["wanted"].iter().flat_map(|&row| {
            let offsets = &inputs["query_offsets"];
            let cache = &cache[0];
            let sequence = offsets.partition_point(|&offset| offset <= row) - 1;
            let found = |table: &str, len: usize| {
                let pages = &inputs[table][sequence * inputs[table].len() / (offsets.len() - 1)..];
                digest(
                    (0..len)
                        .map(|at| cache[pages[at / PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE].into()),
                )
            };
            let source = inputs
                .get("memory_offsets")
                .map(|ends| found("memory_table", ends[sequence + 1] - ends[sequence]));
            [
                found("page_table", inputs["positions"][row] + 1),
                source.unwrap_or(1.0),
                0.0,
            ]
        });
        Ok(vec![
            Tensor::new(&[inputs["wanted"].len(), VOCAB_SIZE], rows.collect()).unwrap(),
        ])
    };
    let model_config = ModelConfig {
        architecture: "test".into(),
        context_length: CONTEXT,
        vocab_size: VOCAB_SIZE,
        decoder_start,
        ..ModelConfig::default()
    };
    let cache = KvCacheConfig {
        tensors: vec![KvTensorSize {
            heads: 1,
            page_bytes: PAGE_SIZE,
        }],
        tokens,
        prefix_caching,
    };
    (
        Scheduler::new(model_config, Box::new(forward), &cache, device).unwrap(),
        counter,
    )
}

/// Starts a request of one sequence.
fn add(scheduler: &mut Scheduler, prompt: &[u32]) -> Result<SequenceId, SchedulerError> {
    Ok(scheduler.add_request(&[prompt])?[0])
}

#[derive(Clone)]
struct Client {
    source: Vec<u32>,
    tokens: Vec<u32>,
    is_idle: bool,
}

#[test]
fn sequences_that_arrive_fork_idle_and_leave_see_only_their_own_tokens() {
    for seed in 0..100 {
        let mut rng = Rng::with_seed(seed);
        let capacity = rng.choice([48, 96, 400, 4000]).unwrap();
        let start = (seed % 3 == 0).then_some(2);
        let device = (seed >= 60).then_some(DeviceConfig {
            prefill_tokens: 512,
            has_sampling_head: false,
        });
        let (mut scheduler, _) = scheduler_on(device, capacity, seed % 4 != 0, start);
        let mut clients = BTreeMap::<SequenceId, Client>::new();
        let mut answers = 0;
        for _ in 0..150 {
            let some = rng.choice(clients.keys().copied());
            match (rng.usize(..8), some) {
                (0, Some(id)) => _ = clients.insert(scheduler.fork(id), clients[&id].clone()),
                (1 | 2, Some(id)) => scheduler.remove(clients.remove_entry(&id).unwrap().0),
                (3, _) | (_, None) => {
                    // Mostly zeros, so that prompts begin alike.
                    let len = rng.usize(1..=(capacity - PAGE_SIZE).min(600));
                    let prompt: Vec<u32> =
                        (0..len).map(|_| u32::from(rng.usize(..30) == 0)).collect();
                    let (source, tokens) = start.map_or((Vec::new(), prompt.clone()), |start| {
                        (prompt.clone(), vec![start])
                    });
                    clients.insert(
                        add(&mut scheduler, &prompt).unwrap(),
                        Client {
                            source,
                            tokens,
                            is_idle: false,
                        },
                    );
                }
                _ => {}
            }
            for (&id, client) in &mut clients {
                if client.is_idle && scheduler.remaining_tokens(id) > 0 && rng.usize(..8) > 0 {
                    client.tokens.push(rng.u32(..2));
                    client.is_idle = false;
                    scheduler.push(id, client.tokens[client.tokens.len() - 1]);
                }
            }
            for (id, prediction) in scheduler.step(|_| None).unwrap() {
                let Prediction::Logits(logits) = prediction else {
                    panic!("there is no sampler")
                };
                let client = clients.get_mut(&id).unwrap();
                let expected =
                    [&client.tokens, &client.source].map(|tokens| digest(tokens.iter().copied()));
                assert!(
                    logits[..2] == expected && !std::mem::replace(&mut client.is_idle, true),
                    "seed {seed}"
                );
                answers += 1;
            }
        }
        assert!(answers > 40, "seed {seed}: only {answers} answers");
    }
}

fn finish(scheduler: &mut Scheduler, prompt: &[u32]) {
    let id = add(scheduler, prompt).unwrap();
    while scheduler.step(|_| None).unwrap().is_empty() {}
    scheduler.remove(id);
}

#[test]
fn a_prompt_that_began_like_an_earlier_one_is_not_prefilled_again() {
    for (prefix_caching, expected) in [(true, 100 + 100 % PAGE_SIZE + 5), (false, 100 + 105)] {
        let (mut scheduler, computed) = scheduler(4000, prefix_caching, None);
        finish(&mut scheduler, &[1; 100]);
        finish(&mut scheduler, &[1; 105]);
        assert_eq!(computed.load(Relaxed), expected);
    }
}

#[test]
fn a_long_prompt_does_not_hold_up_the_others_and_can_be_cancelled() {
    let (mut scheduler, computed) = scheduler(4000, false, None);
    let short = add(&mut scheduler, &[0; 3]).unwrap();
    let long = add(&mut scheduler, &[0; CONTEXT]).unwrap();
    for _ in 0..2 {
        assert_eq!(
            scheduler
                .step(|_| None)
                .unwrap()
                .iter()
                .map(|(id, _)| *id)
                .collect::<Vec<_>>(),
            [short]
        );
        scheduler.push(short, 1);
    }
    scheduler.remove(long);
    let before = computed.load(Relaxed);
    scheduler.step(|_| None).unwrap();
    assert_eq!(computed.load(Relaxed), before + 1);
}

#[test]
fn logits_come_for_every_token() {
    let tokens: Vec<u32> = (0..300).map(|at| at % 3).collect();
    let logits = scheduler(304, true, None).0.logits(&[], &tokens).unwrap();
    let expected = (1..=tokens.len()).map(|len| digest(tokens[..len].iter().copied()));
    assert!(logits.into_iter().step_by(VOCAB_SIZE).eq(expected));
}

#[test]
fn impossible_prompts_are_refused() {
    let (mut scheduler, _) = scheduler(64, true, None);
    assert_eq!(add(&mut scheduler, &[]), Err(SchedulerError::Empty));
    assert_eq!(
        add(&mut scheduler, &[0, 3]),
        Err(SchedulerError::UnknownToken {
            token: 3,
            vocab_size: VOCAB_SIZE
        })
    );
    assert_eq!(
        add(&mut scheduler, &[0; 701]),
        Err(SchedulerError::BeyondContext {
            tokens: 701,
            limit: CONTEXT
        })
    );
    assert_eq!(
        add(&mut scheduler, &[0; 80]),
        Err(SchedulerError::BeyondCache {
            tokens: 80,
            limit: 64
        })
    );
}

/// Continues every sequence that has room, and counts the tokens that each gets.
struct Load {
    scheduler: Scheduler,
    tokens: BTreeMap<SequenceId, usize>,
}

impl Load {
    fn new(cache_tokens: usize, prefix_caching: bool) -> Self {
        Self {
            scheduler: scheduler(cache_tokens, prefix_caching, None).0,
            tokens: BTreeMap::new(),
        }
    }

    fn run(&mut self, steps: usize) {
        for _ in 0..steps {
            for (id, _) in self.scheduler.step(|_| None).unwrap() {
                *self.tokens.entry(id).or_default() += 1;
                if self.scheduler.remaining_tokens(id) > 0 {
                    self.scheduler.push(id, 1);
                }
            }
        }
    }

    /// The steps that a new request takes for `count` tokens.
    fn steps_for(&mut self, prompt: &[u32], count: usize) -> usize {
        let id = add(&mut self.scheduler, prompt).unwrap();
        let steps = (1..1000).find(|_| {
            self.run(1);
            self.tokens.get(&id) == Some(&count)
        });
        self.scheduler.remove(id);
        steps.expect("it starves")
    }
}

#[test]
fn a_small_request_gets_a_token_in_each_step_whatever_one_other_asks_for() {
    let others: [(usize, &[&[u32]]); 5] = [
        (100_000, &[&[0; 2][..]; 128]),
        (100_000, &[&[0; 2][..]; 1000]),
        (100_000, &[&[0; 600][..]; 128]),
        // These fill the cache.
        (2048, &[&[0; 10][..]; 128]),
        (CONTEXT, &[&[0; CONTEXT - 10][..]]),
    ];
    for (cache_tokens, prompts) in others {
        for head_start in [0, 1, 5] {
            let mut load = Load::new(cache_tokens, false);
            load.scheduler.add_request(prompts).unwrap();
            load.run(head_start);
            assert_eq!(
                load.steps_for(&[2; 20], 8),
                8,
                "{} prompts in {cache_tokens}",
                prompts.len()
            );
        }
    }
}

#[test]
fn forks_share_the_slots_of_their_request() {
    let mut load = Load::new(100_000, true);
    for _ in 0..2 {
        let id = add(&mut load.scheduler, &[0; 5]).unwrap();
        load.run(1);
        for _ in 1..128 {
            load.scheduler.fork(id);
        }
    }
    assert_eq!(load.steps_for(&[2; 20], 8), 8);
}

#[test]
fn more_requests_than_a_step_holds_go_round_robin() {
    let mut load = Load::new(100_000, true);
    for length in [2, 600] {
        for _ in 0..200 {
            add(&mut load.scheduler, &vec![0; length]).unwrap();
        }
        load.run(4);
        assert!(load.steps_for(&[2; 20], 1) == 1 && load.steps_for(&[2; 20], 5) <= 20);
    }
    assert!(load.tokens.values().take(200).all(|&count| count >= 4));
}

#[test]
fn a_request_of_many_sequences_makes_room_for_another_large_one() {
    let mut load = Load::new(800, true);
    load.scheduler.add_request(&[&[0; 10][..]; 128]).unwrap();
    load.run(3);
    assert!(load.steps_for(&[2; 600], 4) <= 8);
}

#[test]
fn a_stream_of_small_requests_does_not_starve_one_that_needs_the_whole_cache() {
    for prefix_caching in [false, true] {
        let mut load = Load::new(CONTEXT, prefix_caching);
        let large = add(&mut load.scheduler, &[0; CONTEXT - 10]).unwrap();
        for _ in 0..40 {
            assert!(load.steps_for(&[2; 20], 3) < 20);
            load.run(1);
        }
        assert_eq!(load.tokens[&large], 11);
    }
}

#[test]
fn a_stream_of_short_prompts_leaves_a_long_one_its_share() {
    let mut load = Load::new(100_000, false);
    let long = add(&mut load.scheduler, &[0; 600]).unwrap();
    for _ in 0..16 {
        load.scheduler.add_request(&[&[2; 100][..]; 2]).unwrap();
        load.run(1);
    }
    assert!(load.tokens.contains_key(&long));
}

#[test]
fn requests_that_come_together_prefill_their_common_prefix_once() {
    let (mut scheduler, computed) = scheduler(100_000, true, None);
    for own in 1..=8 {
        add(&mut scheduler, &[vec![0; 640], vec![1; own]].concat()).unwrap();
    }
    let mut finished = 0;
    while finished < 8 {
        finished += scheduler.step(|_| None).unwrap().len();
    }
    assert!(computed.load(Relaxed) < 640 + 8 * 140, "{computed:?}");
}

#[test]
fn a_request_can_be_held_to_fewer_decodes() {
    let (mut scheduler, _) = scheduler(4000, true, None);
    let ids = scheduler.add_request(&[&[0][..]; 9]).unwrap();
    scheduler.set_max_decodes(ids[0], 2);
    for (id, _) in scheduler.step(|_| None).unwrap() {
        scheduler.push(id, 0);
    }
    assert_eq!(scheduler.step(|_| None).unwrap().len(), 2);
}
