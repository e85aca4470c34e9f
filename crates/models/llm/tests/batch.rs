//! The batcher, with a model whose logits tell exactly which tokens it found in the cache.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use fastrand::Rng;
use schwann_checkpoint::{ModelConfig, PAGE_SIZE};
use schwann_ir::Tensor;
use schwann_llm::{BatchError, Batcher, CacheSettings, SequenceId};

const VOCABULARY: usize = 3;
const CONTEXT: usize = 700;

fn digest(tokens: impl Iterator<Item = u32>) -> f32 {
    tokens.fold(1, |sum, token| (sum * 31 + token + 1) % 100_003) as f32
}

/// Its cache holds each token as a byte. The counter has the tokens that it has read.
fn batcher(
    tokens: usize,
    shares_prefixes: bool,
    decoder_start: Option<u32>,
) -> (Batcher, Arc<AtomicUsize>) {
    let counter = Arc::new(AtomicUsize::new(0));
    let read = counter.clone();
    let forward = move |inputs: Vec<(&'static str, Tensor)>,
                        cache: &mut [&mut [u8]],
                        _: &[[usize; 2]]| {
        let inputs: HashMap<_, Vec<usize>> = inputs
            .into_iter()
            .map(|(name, values)| {
                (
                    name,
                    values.ints().into_iter().map(|x| x as usize).collect(),
                )
            })
            .collect();
        read.fetch_add(inputs["tokens"].len(), Relaxed);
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
        Ok(Tensor::new(&[inputs["wanted"].len(), VOCABULARY], rows.collect()).unwrap())
    };
    let card = ModelConfig {
        architecture: "test".into(),
        context_length: CONTEXT,
        vocab_size: VOCABULARY,
        end_tokens: Vec::new(),
        decoder_start,
        tokenizer: None,
        chat_template: None,
        special_tokens: BTreeMap::new(),
        ..ModelConfig::default()
    };
    let cache = CacheSettings {
        states: vec![schwann_llm::StateSize {
            heads: 1,
            page_bytes: PAGE_SIZE,
        }],
        tokens,
        shares_prefixes,
    };
    (
        Batcher::new(card, Box::new(forward), &cache).unwrap(),
        counter,
    )
}

#[derive(Clone)]
struct Client {
    source: Vec<u32>,
    tokens: Vec<u32>,
    is_resting: bool,
}

#[test]
fn sequences_that_come_fork_dawdle_and_leave_see_only_their_own_tokens() {
    for seed in 0..60 {
        let mut rng = Rng::with_seed(seed);
        let capacity = rng.choice([48, 96, 400, 4000]).unwrap();
        let start = (seed % 3 == 0).then_some(2);
        let (mut batcher, _) = batcher(capacity, seed % 4 != 0, start);
        let mut clients = BTreeMap::<SequenceId, Client>::new();
        let mut answers = 0;
        for _ in 0..150 {
            let some = rng.choice(clients.keys().copied());
            match (rng.usize(..8), some) {
                (0, Some(id)) => _ = clients.insert(batcher.fork(id), clients[&id].clone()),
                (1 | 2, Some(id)) => batcher.remove(clients.remove_entry(&id).unwrap().0),
                (3, _) | (_, None) => {
                    // Mostly zeros, so that prompts begin alike.
                    let len = rng.usize(1..=(capacity - PAGE_SIZE).min(600));
                    let prompt: Vec<u32> =
                        (0..len).map(|_| u32::from(rng.usize(..30) == 0)).collect();
                    let (source, tokens) = start.map_or((Vec::new(), prompt.clone()), |start| {
                        (prompt.clone(), vec![start])
                    });
                    clients.insert(
                        batcher.add(&prompt).unwrap(),
                        Client {
                            source,
                            tokens,
                            is_resting: false,
                        },
                    );
                }
                _ => {}
            }
            for (&id, client) in &mut clients {
                if client.is_resting && batcher.room(id) > 0 && rng.usize(..8) > 0 {
                    client.tokens.push(rng.u32(..2));
                    client.is_resting = false;
                    batcher.push(id, client.tokens[client.tokens.len() - 1]);
                }
            }
            for (id, logits) in batcher.step().unwrap() {
                let client = clients.get_mut(&id).unwrap();
                let expected =
                    [&client.tokens, &client.source].map(|tokens| digest(tokens.iter().copied()));
                assert!(
                    logits[..2] == expected && !std::mem::replace(&mut client.is_resting, true),
                    "seed {seed}"
                );
                answers += 1;
            }
        }
        assert!(answers > 40, "seed {seed}: only {answers} answers");
    }
}

fn finish(batcher: &mut Batcher, prompt: &[u32]) {
    let id = batcher.add(prompt).unwrap();
    while batcher.step().unwrap().is_empty() {}
    batcher.remove(id);
}

#[test]
fn a_prompt_that_began_like_an_earlier_one_is_not_read_again() {
    for (shares_prefixes, expected) in [(true, 100 + 100 % PAGE_SIZE + 5), (false, 100 + 105)] {
        let (mut batcher, read) = batcher(4000, shares_prefixes, None);
        finish(&mut batcher, &[1; 100]);
        finish(&mut batcher, &[1; 105]);
        assert_eq!(read.load(Relaxed), expected);
    }
}

#[test]
fn a_long_prompt_does_not_hold_up_the_others_and_can_be_cancelled() {
    let (mut batcher, read) = batcher(4000, false, None);
    let [short, long] = [3, CONTEXT].map(|len| batcher.add(&vec![0; len]).unwrap());
    for _ in 0..2 {
        assert_eq!(
            batcher
                .step()
                .unwrap()
                .iter()
                .map(|(id, _)| *id)
                .collect::<Vec<_>>(),
            [short]
        );
        batcher.push(short, 1);
    }
    batcher.remove(long);
    let before = read.load(Relaxed);
    batcher.step().unwrap();
    assert_eq!(read.load(Relaxed), before + 1);
}

#[test]
fn logits_come_for_every_token() {
    let tokens: Vec<u32> = (0..300).map(|at| at % 3).collect();
    let logits = batcher(304, true, None).0.logits(&[], &tokens).unwrap();
    let expected = (1..=tokens.len()).map(|len| digest(tokens[..len].iter().copied()));
    assert!(logits.into_iter().step_by(VOCABULARY).eq(expected));
}

#[test]
fn impossible_prompts_are_refused() {
    let (mut batcher, _) = batcher(64, true, None);
    assert_eq!(batcher.add(&[]), Err(BatchError::Empty));
    assert_eq!(
        batcher.add(&[0, 3]),
        Err(BatchError::UnknownToken {
            token: 3,
            vocabulary: VOCABULARY
        })
    );
    assert_eq!(
        batcher.add(&[0; 701]),
        Err(BatchError::BeyondContext {
            tokens: 701,
            limit: CONTEXT
        })
    );
    assert_eq!(
        batcher.add(&[0; 80]),
        Err(BatchError::BeyondCache {
            tokens: 80,
            limit: 64
        })
    );
}

/// Continues every sequence that has room, and counts the tokens that each gets.
struct Load {
    batcher: Batcher,
    tokens: BTreeMap<SequenceId, usize>,
}

impl Load {
    fn new(cache_tokens: usize, shares_prefixes: bool) -> Self {
        Self {
            batcher: batcher(cache_tokens, shares_prefixes, None).0,
            tokens: BTreeMap::new(),
        }
    }

    fn run(&mut self, steps: usize) {
        for _ in 0..steps {
            for (id, _) in self.batcher.step().unwrap() {
                *self.tokens.entry(id).or_default() += 1;
                if self.batcher.room(id) > 0 {
                    self.batcher.push(id, 1);
                }
            }
        }
    }

    /// The steps that a new request takes for `count` tokens.
    fn steps_for(&mut self, prompt: &[u32], count: usize) -> usize {
        let id = self.batcher.add(prompt).unwrap();
        let steps = (1..1000).find(|_| {
            self.run(1);
            self.tokens.get(&id) == Some(&count)
        });
        self.batcher.remove(id);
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
            load.batcher.add_request(prompts).unwrap();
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
fn forks_share_the_turns_of_their_request() {
    let mut load = Load::new(100_000, true);
    for _ in 0..2 {
        let id = load.batcher.add(&[0; 5]).unwrap();
        load.run(1);
        for _ in 1..128 {
            load.batcher.fork(id);
        }
    }
    assert_eq!(load.steps_for(&[2; 20], 8), 8);
}

#[test]
fn more_requests_than_a_step_holds_take_turns() {
    let mut load = Load::new(100_000, true);
    for length in [2, 600] {
        for _ in 0..200 {
            load.batcher.add(&vec![0; length]).unwrap();
        }
        load.run(4);
        assert!(load.steps_for(&[2; 20], 1) == 1 && load.steps_for(&[2; 20], 5) <= 20);
    }
    assert!(load.tokens.values().take(200).all(|&count| count >= 4));
}

#[test]
fn a_request_of_many_sequences_makes_room_for_another_large_one() {
    let mut load = Load::new(800, true);
    load.batcher.add_request(&[&[0; 10][..]; 128]).unwrap();
    load.run(3);
    assert!(load.steps_for(&[2; 600], 4) <= 8);
}

#[test]
fn a_stream_of_small_requests_does_not_starve_one_that_needs_the_whole_cache() {
    for shares_prefixes in [false, true] {
        let mut load = Load::new(CONTEXT, shares_prefixes);
        let large = load.batcher.add(&[0; CONTEXT - 10]).unwrap();
        for _ in 0..40 {
            assert!(load.steps_for(&[2; 20], 3) < 20);
            load.run(1);
        }
        assert_eq!(load.tokens[&large], 11);
    }
}

#[test]
fn a_stream_of_short_prompts_leaves_a_long_one_its_turns() {
    let mut load = Load::new(100_000, false);
    let long = load.batcher.add(&[0; 600]).unwrap();
    for _ in 0..16 {
        load.batcher.add_request(&[&[2; 100][..]; 2]).unwrap();
        load.run(1);
    }
    assert!(load.tokens.contains_key(&long));
}

#[test]
fn requests_that_come_together_prefill_their_common_prefix_once() {
    let (mut batcher, read) = batcher(100_000, true, None);
    for own in 1..=8 {
        batcher.add(&[vec![0; 640], vec![1; own]].concat()).unwrap();
    }
    let mut finished = 0;
    while finished < 8 {
        finished += batcher.step().unwrap().len();
    }
    assert!(read.load(Relaxed) < 640 + 8 * 140, "{read:?}");
}

#[test]
fn a_request_can_be_held_to_fewer_decodes() {
    let (mut batcher, _) = batcher(4000, true, None);
    let ids = batcher.add_request(&[&[0][..]; 9]).unwrap();
    batcher.limit_decodes(ids[0], 2);
    for (id, _) in batcher.step().unwrap() {
        batcher.push(id, 0);
    }
    assert_eq!(batcher.step().unwrap().len(), 2);
}
