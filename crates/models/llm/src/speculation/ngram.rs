//! N-gram lookup, also called prompt lookup: finds where the end of a sequence occurred before, and
//! proposes what followed it there.
//!
//! A guess is compared with the tokens that come even if it was too unlikely to verify. So a
//! sequence whose guesses fail costs no rows, and gets drafts again as soon as they would succeed.

use std::collections::HashMap;

use super::acceptance::{AcceptanceRate, outcomes};
use super::draft::MAX_DRAFT_TOKENS;
use super::{DraftRequest, Drafter};
use crate::{SchedulerError, SequenceId};

/// A longer match predicts no better.
const MAX_MATCH: usize = 32;
/// Matches are classed by their length. Each class has its shortest length, and the prior of the
/// chance that the next token matches too.
const CLASSES: [(usize, f32); 7] = [
    (1, 0.15),
    (2, 0.3),
    (3, 0.45),
    (4, 0.6),
    (6, 0.75),
    (10, 0.87),
    (20, 0.95),
];

/// Drafts from the prompt and the output so far. It needs no model.
#[derive(Default)]
pub struct NgramDrafter {
    sequences: HashMap<SequenceId, History>,
}

struct History {
    rates: [AcceptanceRate; CLASSES.len()],
    last_guess: Option<Guess>,
}

struct Guess {
    /// The position of the first of `tokens` in the sequence.
    position: usize,
    match_length: usize,
    tokens: Vec<u32>,
}

impl Drafter for NgramDrafter {
    fn propose(&mut self, requests: &mut [DraftRequest]) -> Result<(), SchedulerError> {
        for request in requests {
            let history = self
                .sequences
                .entry(request.sequence)
                .or_insert_with(History::new);
            history.learn(request.tokens);
            let Some(guess) = guess(request.encoder_tokens, request.tokens) else {
                continue;
            };
            for (match_length, &token) in (guess.match_length..).zip(&guess.tokens) {
                let chance = history.rates[class_of(match_length)].get();
                if !request.draft.offer(token, chance) {
                    break;
                }
            }
            history.last_guess = Some(guess);
        }
        Ok(())
    }

    fn remove(&mut self, sequence: SequenceId) {
        self.sequences.remove(&sequence);
    }
}

impl History {
    fn new() -> Self {
        Self {
            rates: CLASSES.map(|(_, prior)| AcceptanceRate::new(prior)),
            last_guess: None,
        }
    }

    /// Compares the last guess with what the sequence has become.
    fn learn(&mut self, tokens: &[u32]) {
        let Some(guess) = self.last_guess.take() else {
            return;
        };
        let outcomes = outcomes(&guess.tokens, &tokens[guess.position..]);
        for (match_length, is_right) in (guess.match_length..).zip(outcomes) {
            self.rates[class_of(match_length)].record(is_right);
        }
    }
}

fn class_of(match_length: usize) -> usize {
    CLASSES.partition_point(|&(shortest, _)| shortest <= match_length) - 1
}

/// What followed the longest earlier match of the end of `tokens`, there or in the encoder's input.
fn guess(encoder_tokens: &[u32], tokens: &[u32]) -> Option<Guess> {
    let own = longest_match(tokens, tokens);
    let in_encoder = longest_match(encoder_tokens, tokens);
    let (match_length, following) = if in_encoder.length > own.length {
        let following = encoder_tokens[in_encoder.end..].iter();
        let following = following.take(MAX_DRAFT_TOKENS);
        (in_encoder.length, following.copied().collect())
    } else {
        // A match near the end means that the text repeats with that period.
        let following = tokens[own.end..].iter().cycle().take(MAX_DRAFT_TOKENS);
        (own.length, following.copied().collect())
    };
    (match_length > 0).then_some(Guess {
        position: tokens.len(),
        match_length,
        tokens: following,
    })
}

#[derive(Default)]
struct Match {
    length: usize,
    /// The index of the token after the match.
    end: usize,
}

/// The longest suffix of `tokens` that occurs in `text` with a token after it, and of those the
/// latest. A scan needs no index, and costs far less than attention over the same tokens.
fn longest_match(text: &[u32], tokens: &[u32]) -> Match {
    let mut best = Match::default();
    for end in (1..text.len()).rev() {
        let pairs = text[..end].iter().rev().zip(tokens.iter().rev());
        let length = pairs.take(MAX_MATCH).take_while(|(a, b)| a == b).count();
        if length > best.length {
            best = Match { length, end };
            if length == MAX_MATCH {
                break;
            }
        }
    }
    best
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_match_wins_and_then_the_latest() {
        let longest = guess(&[], &[1, 2, 7, 0, 2, 8, 1, 2]).unwrap();
        assert_eq!((longest.match_length, longest.tokens[0]), (2, 7));
        assert_eq!(guess(&[], &[2, 7, 2, 8, 2]).unwrap().tokens[0], 8);
        assert!(guess(&[], &[1, 2, 3]).is_none());
    }

    #[test]
    fn a_period_goes_on() {
        let tokens = guess(&[], &[9, 1, 2, 1]).unwrap().tokens;
        assert_eq!(tokens[..5], [2, 1, 2, 1, 2]);
    }

    #[test]
    fn the_input_of_an_encoder_is_searched_too() {
        assert_eq!(guess(&[4, 5, 6, 7], &[0, 4, 5]).unwrap().tokens, [6, 7]);
    }
}
