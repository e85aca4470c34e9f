//! The batcher, with a model whose logits tell exactly which tokens it found in the cache.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use fastrand::Rng;
use schwann_ir::Tensor;
use schwann_llm::{BatchError, Batcher, CacheSettings, SequenceId};
use schwann_models::{Card, PAGE};

const VOCABULARY: usize = 3;
const CONTEXT: usize = 700;

fn digest(tokens: impl Iterator<Item = u32>) -> f32 {
    tokens.fold(1, |sum, token| (sum * 31 + token + 1) % 100_003) as f32
}

/// Its cache holds each token as a byte. The counter has the tokens that it has read.
fn batcher(tokens: usize, shares_prefixes: bool, decoder_start: Option<u32>) -> (Batcher, Arc<AtomicUsize>) {
    let counter = Arc::new(AtomicUsize::new(0));
    let read = counter.clone();
    let forward = move |inputs: Vec<(&'static str, Tensor)>, cache: &mut [&mut [u8]], _: &[[usize; 2]]| {
        let inputs: HashMap<_, Vec<usize>> = inputs
            .into_iter()
            .map(|(name, values)| (name, values.ints().into_iter().map(|x| x as usize).collect()))
            .collect();
        read.fetch_add(inputs["tokens"].len(), Relaxed);
        for (tokens, slots) in [("tokens", "slots"), ("source_tokens", "source_slots")] {
            let new = inputs.get(tokens).into_iter().flat_map(|tokens| tokens.iter().zip(&inputs[slots]));
            new.for_each(|(&token, &slot)| cache[0][slot] = token as u8);
        }
        let rows = inputs["wanted"].iter().flat_map(|&row| {
            let (offsets, cache) = (&inputs["query_offsets"], &cache[0]);
            let sequence = offsets.partition_point(|&offset| offset <= row) - 1;
            let found = |table: &str, len: usize| {
                let pages = &inputs[table][sequence * inputs[table].len() / (offsets.len() - 1)..];
                digest((0..len).map(|at| cache[pages[at / PAGE] * PAGE + at % PAGE].into()))
            };
            let source =
                inputs.get("memory_offsets").map(|ends| found("memory_table", ends[sequence + 1] - ends[sequence]));
            [found("page_table", inputs["positions"][row] + 1), source.unwrap_or(1.0), 0.0]
        });
        Ok(Tensor::new(&[inputs["wanted"].len(), VOCABULARY], rows.collect()).unwrap())
    };
    let card = Card {
        architecture: "test".into(),
        context_length: CONTEXT,
        vocabulary: VOCABULARY,
        end_tokens: Vec::new(),
        decoder_start,
        tokenizer: None,
        chat_template: None,
        special_tokens: BTreeMap::new(),
    };
    let cache =
        CacheSettings { states: vec![schwann_llm::StateSize { heads: 1, page_bytes: PAGE }], tokens, shares_prefixes };
    (Batcher::new(card, Box::new(forward), &cache).unwrap(), counter)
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
        let (capacity, start) = (rng.choice([48, 96, 400, 4000]).unwrap(), (seed % 3 == 0).then_some(2));
        let (mut batcher, _) = batcher(capacity, seed % 4 != 0, start);
        let (mut clients, mut answers) = (BTreeMap::<SequenceId, Client>::new(), 0);
        for _ in 0..150 {
            let some = rng.choice(clients.keys().copied());
            match (rng.usize(..8), some) {
                (0, Some(id)) => _ = clients.insert(batcher.fork(id), clients[&id].clone()),
                (1 | 2, Some(id)) => batcher.remove(clients.remove_entry(&id).unwrap().0),
                (3, _) | (_, None) => {
                    // Mostly zeros, so that prompts begin alike.
                    let len = rng.usize(1..=(capacity - PAGE).min(600));
                    let prompt: Vec<u32> = (0..len).map(|_| u32::from(rng.usize(..30) == 0)).collect();
                    let (source, tokens) =
                        start.map_or((Vec::new(), prompt.clone()), |start| (prompt.clone(), vec![start]));
                    clients.insert(batcher.add(&prompt).unwrap(), Client { source, tokens, is_resting: false });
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
                let expected = [&client.tokens, &client.source].map(|tokens| digest(tokens.iter().copied()));
                assert!(logits[..2] == expected && !std::mem::replace(&mut client.is_resting, true), "seed {seed}");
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
    for (shares_prefixes, expected) in [(true, 100 + 100 % PAGE + 5), (false, 100 + 105)] {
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
        assert_eq!(batcher.step().unwrap().iter().map(|(id, _)| *id).collect::<Vec<_>>(), [short]);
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
    assert_eq!(batcher.add(&[0, 3]), Err(BatchError::UnknownToken { token: 3, vocabulary: VOCABULARY }));
    assert_eq!(batcher.add(&[0; 701]), Err(BatchError::BeyondContext { tokens: 701, limit: CONTEXT }));
    assert_eq!(batcher.add(&[0; 80]), Err(BatchError::BeyondCache { tokens: 80, limit: 64 }));
}
